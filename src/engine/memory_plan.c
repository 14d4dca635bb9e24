#include "engine/memory_plan.h"

#include "backend/ops.h"
#include "base/macros.h"

#define DRIVER_GROWTH_BYTES \
    (256 * RF_MIB)           /* the part of RF_DRIVER_BYTES that is allocated after free memory is measured */
#define DISPLAY_BYTES RF_GIB /* left free in place of that on a GPU that drives a display */
#define MAX_WINDOW_BYTES (8 * RF_GIB)

enum { CONTEXT_STEP = 256, MIN_CONTEXT = 2048, SHARED_CONTEXT = 65536, MAX_SPARE_SLOTS = 32 };
enum { WANTED_GPU_CONTEXT = 131072, WANTED_CPU_CONTEXT = 32768 };

/* At the end of a full context, the sliding groups have room for so many tokens beyond their window: a prefill step, or
 * the start of a reply while a snapshot keeps the prompt's window. Earlier, they borrow the context's unused pages. */
enum { SLIDING_HEADROOM_TOKENS = 512 };

/* Levels of memory use, from generous to tight. The plan uses the first that gives enough context. */
typedef struct {
    bool swaps_scorer;
    int max_rows, n_snapshots, spare_tokens;
    int enough_context; /* without --context, this level is used only if it gives so many tokens */
} memory_level;

static const memory_level levels[] = {
    {false, 1 << 20, 6, 4096, 65536},
    {true, 1 << 20, 4, 4096, 49152},
    {true, 1024, 2, 2048, 16384},
    {true, 256, 1, 0, MIN_CONTEXT},
};

static const memory_level *const tightest = &levels[RF_COUNT(levels) - 1];
static const memory_level streaming = {true, 1 << 20, 2, 2048, MIN_CONTEXT};

static const memory_level *tightest_for(const rf_memory_needs *needs)
{
    return needs->streams_weights ? &streaming : tightest;
}

static size_t subtract_or_zero(size_t bytes, size_t taken)
{
    return bytes > taken ? bytes - taken : 0;
}

size_t rf_memory_limit(const rf_memory_needs *needs)
{
    size_t left_free = needs->drives_display ? DISPLAY_BYTES : DRIVER_GROWTH_BYTES;
    size_t limit = needs->on_gpu ? subtract_or_zero(needs->free_bytes + RF_DRIVER_BYTES, left_free)
                                 : needs->free_bytes - needs->free_bytes / 20;
    return needs->cap_bytes ? RF_MIN(limit, needs->cap_bytes) : limit;
}

size_t rf_memory_plan_own_bytes(const rf_memory_plan *plan)
{
    return plan->weight_bytes + plan->kv_bytes + plan->state_bytes + plan->scratch_bytes + plan->draft_bytes;
}

static void sum_up(rf_memory_plan *plan)
{
    plan->total_bytes = rf_memory_plan_own_bytes(plan) + plan->runtime_bytes + plan->scorer_bytes + plan->window_bytes;
}

static void update_totals(rf_memory_plan *plan, const rf_memory_needs *needs)
{
    plan->kv_bytes = plan->n_pages * needs->page_bytes;
    plan->state_bytes = plan->n_slots * needs->state_bytes;
    sum_up(plan);
}

void rf_memory_plan_adopt_scorer(rf_memory_plan *plan, size_t scorer_bytes, bool is_swapped, size_t window_bytes)
{
    if (!is_swapped || !plan->swaps_scorer) /* otherwise the plan knows how much of it fits in the scratch */
        plan->scorer_bytes = scorer_bytes;
    plan->swaps_scorer = is_swapped;
    plan->window_bytes = window_bytes;
    sum_up(plan);
}

size_t rf_memory_free_when_empty(size_t before_bytes, size_t now_bytes, size_t held_bytes, bool on_gpu)
{
    size_t most_bytes = now_bytes + held_bytes + (on_gpu ? DRIVER_GROWTH_BYTES : 0);
    return RF_MAX(now_bytes, RF_MIN(before_bytes, most_bytes));
}

/* A fork copies its last, partly filled pages. So each snapshot takes one more in each group, and the sequence one. */
static int count_pages(const rf_memory_needs *needs, const memory_level *level, const rf_memory_plan *plan)
{
    int n_context_pages = rf_count_pages(needs->sliding, plan->n_context, SLIDING_HEADROOM_TOKENS);
    int n_step_pages = rf_count_pages(needs->sliding, plan->prefill_rows, plan->prefill_rows);
    int n_copies = 1 + level->n_snapshots * (1 + needs->sliding.n_groups);
    return RF_MAX(n_context_pages, n_step_pages) + n_copies + plan->n_spare_pages;
}

static rf_memory_plan make_plan(const rf_memory_needs *needs, const memory_level *level, int n_context)
{
    int n_spare_tokens = RF_MIN(level->spare_tokens, n_context / 4) / RF_PAGE_TOKENS * RF_PAGE_TOKENS;
    int n_slots = needs->has_extra_slots ? RF_MAX(level->n_snapshots, 2) : needs->n_parallel + level->n_snapshots;
    rf_memory_plan plan = {
        .n_context = n_context,
        .prefill_rows = RF_MIN(RF_MIN(needs->prefill_rows, level->max_rows), n_context),
        .n_spare_pages = rf_count_pages(needs->sliding, n_spare_tokens, 1),
        .n_slots = needs->state_bytes ? n_slots : 0,
        .is_roomy = level == levels,
        .is_tight = level == tightest,
        .swaps_scorer = level->swaps_scorer && needs->scorer_bytes && !needs->skip_park,
        .runtime_bytes = needs->on_gpu ? RF_DRIVER_BYTES : 0,
        .weight_bytes = needs->weight_bytes,
        .scorer_bytes = needs->scorer_bytes,
        .draft_bytes = needs->draft_bytes,
        .limit_bytes = rf_memory_limit(needs),
    };
    plan.n_pages = count_pages(needs, level, &plan);
    plan.scratch_bytes = needs->scratch_bytes(needs->context, RF_MAX(plan.prefill_rows, RF_EXACT_ROWS), n_context);
    size_t kept = needs->scratch_bytes(needs->context, RF_MIN(plan.prefill_rows, RF_SWAP_ROWS), n_context);
    if (needs->encoder_bytes)
        plan.scratch_bytes = RF_MAX(plan.scratch_bytes, needs->encoder_bytes + kept);
    size_t swapped_bytes = needs->swapped_scorer_bytes ? needs->swapped_scorer_bytes : needs->scorer_bytes;
    if (plan.swaps_scorer)
        plan.scorer_bytes = subtract_or_zero(swapped_bytes + kept, plan.scratch_bytes);
    update_totals(&plan, needs);
    return plan;
}

static bool fits(const rf_memory_needs *needs, const memory_level *level, int n_context)
{
    rf_memory_plan plan = make_plan(needs, level, n_context);
    return plan.total_bytes <= plan.limit_bytes;
}

/* The largest context that fits: the model's own, or else a multiple of CONTEXT_STEP. 0 if none fits. */
static int largest_context(const rf_memory_needs *needs, const memory_level *level)
{
    if (fits(needs, level, needs->model_context))
        return needs->model_context;
    int low = 0, high = (needs->model_context - 1) / CONTEXT_STEP;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (fits(needs, level, middle * CONTEXT_STEP))
            low = middle;
        else
            high = middle - 1;
    }
    return low * CONTEXT_STEP;
}

static int min_context(const rf_memory_needs *needs, const memory_level *level)
{
    return needs->n_context ? needs->n_context : RF_MIN(needs->model_context, level->enough_context);
}

/* A model that shares the memory takes the context that fits in its share, or SHARED_CONTEXT if that is more. This does
 * not depend on which models are loaded, so a conversation that fitted before a swap fits after it. */
static int choose_context(const rf_memory_needs *needs, const memory_level *level)
{
    if (needs->n_context)
        return needs->n_context;
    int n_alone = largest_context(needs, level);
    if (needs->n_sharers <= 1 || needs->keeps_context)
        return n_alone;
    rf_memory_needs share = *needs;
    share.cap_bytes = rf_memory_limit(needs) / needs->n_sharers;
    return RF_MAX(largest_context(&share, level), RF_MIN(n_alone, SHARED_CONTEXT));
}

static size_t remainder_of(const rf_memory_plan *plan, const rf_memory_needs *needs)
{
    size_t rest = plan->limit_bytes - plan->total_bytes;
    if (needs->n_sharers <= 1)
        return rest;
    return needs->keeps_context ? rest / 2 : subtract_or_zero(plan->limit_bytes / needs->n_sharers, plan->total_bytes);
}

/* The remaining memory goes to the scoring model's window cache, to snapshots, and to pages for more conversations. On
 * a GPU, a quarter of it stays free for other programs. */
static void spend_remainder(rf_memory_plan *plan, const rf_memory_needs *needs)
{
    size_t rest = remainder_of(plan, needs);
    if (needs->has_extra_slots) { /* with slots of their own, users leave the pages to the cache */
        size_t n_own = RF_MIN(rest / 2 / needs->state_bytes, (size_t)needs->n_parallel);
        plan->n_slots += n_own;
        rest -= n_own * needs->state_bytes;
    }
    rest = needs->on_gpu ? rest - rest / 4 : RF_MIN(rest, needs->cache_bytes);
    if (needs->scorer_bytes && !plan->swaps_scorer)
        plan->window_bytes = RF_MIN(rest / 4, MAX_WINDOW_BYTES);
    size_t n_slots = needs->state_bytes ? RF_MIN(rest / 3 / needs->state_bytes, MAX_SPARE_SLOTS) : 0;
    rest -= plan->window_bytes + n_slots * needs->state_bytes;

    size_t n_contexts = needs->on_gpu ? needs->n_parallel : 64;
    size_t n_pages = RF_MIN(rest / RF_MAX(needs->page_bytes, 1), n_contexts * plan->n_pages);
    plan->n_slots += n_slots;
    plan->n_pages += n_pages;
    if (needs->has_extra_slots)
        plan->n_extra_slots = RF_MAX(needs->n_parallel + levels->n_snapshots - plan->n_slots, 0);
    update_totals(plan, needs);
}

/* Lists a choice of options if the model would fit with the `changed` needs. */
static void suggest(rf_buf *out, const char *choice, const rf_memory_needs *changed)
{
    if (fits(changed, tightest_for(changed), min_context(changed, tightest_for(changed))))
        rf_buf_printf(out, "%s, or ", choice);
}

static void list_choices(rf_buf *out, const rf_memory_needs *needs, const rf_memory_plan *plan)
{
    int n_context = largest_context(needs, tightest_for(needs));
    if (n_context)
        rf_buf_printf(out, "--context %d, or ", n_context);

    rf_memory_needs changed = *needs;
    changed.page_bytes = needs->q8_page_bytes ? needs->q8_page_bytes : needs->page_bytes;
    suggest(out, "--cache-type-k q8_0 --cache-type-v q8_0", &changed);
    changed = *needs;
    changed.n_parallel = 1;
    suggest(out, "--parallel 1", &changed);
    changed = *needs;
    changed.skip_park = false;
    suggest(out, "leave out --prefill-skip-park", &changed);
    changed = *needs;
    changed.scorer_bytes = 0;
    suggest(out, "--drafter none --reranker none", &changed);
    changed = *needs;
    changed.encoder_bytes = 0;
    suggest(out, "--no-mmproj", &changed);
    changed = *needs;
    changed.cap_bytes = 0;
    suggest(out, "a higher --vram", &changed);

    if (needs->on_gpu)
        rf_buf_puts(out, "--device cpu, or ");
    size_t for_weights = subtract_or_zero(plan->limit_bytes, plan->total_bytes - plan->weight_bytes);
    if (for_weights)
        rf_buf_printf(out, "a model or quantisation of at most %s", rf_size_describe(for_weights).text);
    else
        rf_buf_puts(out, "a smaller model");
}

static bool refuse(const rf_memory_needs *needs, rf_error *err)
{
    rf_memory_plan plan = make_plan(needs, tightest_for(needs), min_context(needs, tightest_for(needs)));
    rf_buf text = {0};
    rf_memory_plan_describe(&text, &plan);
    rf_buf_puts(&text, ". To fit: ");
    list_choices(&text, needs, &plan);
    const char *limit = needs->on_gpu ? "the GPU's free memory" : "this machine's free memory";
    if (plan.limit_bytes == needs->cap_bytes)
        limit = "--vram";
    rf_error_set(err, RF_ERR_MEMORY, "the model does not fit %s: %s", limit, rf_buf_str(&text).p);
    rf_buf_free(&text);
    return false;
}

int rf_memory_wanted_context(const rf_memory_needs *needs)
{
    int n_wanted = needs->on_gpu ? WANTED_GPU_CONTEXT : WANTED_CPU_CONTEXT;
    if (needs->n_sharers > 1 && !needs->keeps_context)
        n_wanted = RF_MIN(n_wanted, SHARED_CONTEXT);
    return needs->n_context ? needs->n_context : RF_MIN(n_wanted, needs->model_context);
}

/* The first level that gives the wanted context, or else the first that gives enough; NULL if none does. */
static const memory_level *choose_level(const rf_memory_needs *needs)
{
    if (needs->streams_weights)
        return fits(needs, &streaming, min_context(needs, &streaming)) ? &streaming : NULL;
    for (const memory_level *level = levels; level < tightest; level++)
        if (fits(needs, level, rf_memory_wanted_context(needs)))
            return level;
    for (const memory_level *level = levels; level <= tightest; level++)
        if (fits(needs, level, min_context(needs, level)))
            return level;
    return NULL;
}

bool rf_memory_plan_make(rf_memory_plan *plan, const rf_memory_needs *needs, rf_error *err)
{
    const memory_level *level = choose_level(needs);
    if (!level)
        return err ? refuse(needs, err) : false;
    *plan = make_plan(needs, level, choose_context(needs, level));
    spend_remainder(plan, needs);
    plan->spare_bytes = needs->n_sharers > 1 ? 0 : plan->limit_bytes - plan->total_bytes;
    return true;
}

void rf_memory_plan_match(rf_memory_plan *plan, const rf_memory_plan *other, const rf_memory_needs *needs)
{
    plan->prefill_rows = RF_MIN(plan->prefill_rows, other->prefill_rows);
    plan->n_pages = RF_MIN(plan->n_pages, other->n_pages);
    plan->n_spare_pages = RF_MIN(plan->n_spare_pages, other->n_spare_pages);
    plan->n_slots = RF_MIN(plan->n_slots, other->n_slots);
    plan->is_roomy &= other->is_roomy;
    plan->is_tight |= other->is_tight;
    update_totals(plan, needs);
}

static void describe_part(rf_buf *out, const char *name, size_t bytes)
{
    if (bytes)
        rf_buf_printf(out, " + %s %s", name, rf_size_describe(bytes).text);
}

void rf_memory_plan_describe(rf_buf *out, const rf_memory_plan *plan)
{
    rf_buf_printf(out, "weights %s", rf_size_describe(plan->weight_bytes).text);
    describe_part(out, "KV", plan->kv_bytes);
    describe_part(out, "recurrent state", plan->state_bytes);
    describe_part(out, "scratch", plan->scratch_bytes);
    describe_part(out, "scorer", plan->scorer_bytes);
    describe_part(out, "scoring windows", plan->window_bytes);
    describe_part(out, "draft model", plan->draft_bytes);
    describe_part(out, "driver", plan->runtime_bytes);
    rf_buf_printf(out, " = %s of %s, for a context of %d tokens", rf_size_describe(plan->total_bytes).text,
                  rf_size_describe(plan->limit_bytes).text, plan->n_context);
    if (plan->swaps_scorer)
        rf_buf_puts(out, "; the scorer is loaded only while it scores, in the memory of the scratch");
}
