/* asides.c: the user's own words between two pastes, such as "The next one is older".
 *
 * They have nothing to do with the question, so no score finds them. They are short paragraphs at a seam, where the
 * kind of text or its vocabulary changes. The likeliest ones are kept, within a small allowance. */
#include <math.h>

#include "base/macros.h"
#include "compress/evidence/search.h"

enum { MAX_ASIDE_BYTES = 500, MIN_ALLOWANCE_BYTES = 500, EVEN_BYTES = 60 };

static const double ALLOWANCE_SHARE = 0.01;

typedef struct {
    float cost; /* lower is likelier */
    int passage;
} candidate;

static int by_cost(const void *left, const void *right)
{
    const candidate *a = left, *b = right;
    return a->cost != b->cost ? (a->cost > b->cost) - (a->cost < b->cost) : a->passage - b->passage;
}

static size_t passage_bytes(const rf_search *search, int passage)
{
    rf_span span = rf_search_passage_span(search, passage);
    return span.end - span.start;
}

static bool is_short_paragraph(const rf_search *search, int passage)
{
    rf_unit_range range = search->segments->passages.items[passage];
    const rf_segment *first = &search->segments->units.items[range.first];
    const rf_segment *next = &search->segments->units.items[range.end];
    return first->kind == RF_BLOCK_PROSE && first->opens_block && (next->opens_block || next->kind != RF_BLOCK_PROSE) &&
           passage_bytes(search, passage) <= MAX_ASIDE_BYTES;
}

/* `cohesion` is as rf_bm25_cohesion gives it, or 0. */
static float cost_of(const rf_search *search, int passage, float cohesion)
{
    rf_unit_range range = search->segments->passages.items[passage];
    const rf_segment *units = search->segments->units.items;
    bool kind_changes = units[range.first - 1].kind != RF_BLOCK_PROSE || units[range.end].kind != RF_BLOCK_PROSE;
    float cost = (float)RF_MAX(passage_bytes(search, passage), EVEN_BYTES) * sqrtf(1 + cohesion);
    return kind_changes ? cost / 4 : cost;
}

bool rf_mark_asides(rf_search *search, rf_error *err)
{
    int n_passages = (int)search->segments->passages.n;
    float *cohesion = rf_alloc(n_passages + 1, sizeof *cohesion, err);
    candidate *candidates = cohesion ? rf_alloc(n_passages, sizeof *candidates, err) : NULL;
    bool ok = candidates != NULL;
    if (ok && search->results->signals & RF_SIGNAL(RF_WORDS))
        ok = rf_bm25_cohesion(&search->results->words, cohesion, err);

    int n_candidates = 0;
    for (int p = 1; ok && p + 1 < n_passages; p++)
        if (is_short_paragraph(search, p))
            candidates[n_candidates++] = (candidate){cost_of(search, p, cohesion[p]), p};
    if (n_candidates)
        qsort(candidates, n_candidates, sizeof *candidates, by_cost);

    size_t allowance = rf_search_allowance(search, MIN_ALLOWANCE_BYTES, ALLOWANCE_SHARE), n_bytes = 0;
    for (int i = 0; i < n_candidates; i++) {
        n_bytes += passage_bytes(search, candidates[i].passage);
        if (n_bytes > allowance)
            break;
        rf_mark_units(search, search->segments->passages.items[candidates[i].passage], RF_REASON_ASIDE);
    }
    free(cohesion);
    free(candidates);
    return ok;
}
