#include "compress/signals/short_query.h"

#include "base/macros.h"
#include "base/utf8.h"
#include "compress/segment/segments.h"

enum { MAX_QUESTION_BYTES = 420 };

static bool is_question(rf_str sentence)
{
    sentence = rf_str_trim(sentence);
    return rf_str_ends(sentence, "?") || rf_str_ends(sentence, "？") || rf_str_ends(sentence, "؟") ||
           rf_str_find(sentence, RF_STR("? "), 0) != RF_NOT_FOUND;
}

/* Takes questions in a first pass and other sentences in a second, from both ends inward. Returns their bytes. */
static size_t choose_sentences(const rf_segments *segments, bool *chosen)
{
    int n_units = (int)segments->units.n;
    size_t n_bytes = 0;
    for (int pass = 0; pass < 2; pass++)
        for (int i = 0; i < n_units; i++) {
            int unit = i % 2 ? i / 2 : n_units - 1 - i / 2;
            rf_str sentence = rf_segments_text(segments, unit, unit + 1);
            if (chosen[unit] || (pass == 0 && !is_question(sentence)) || n_bytes + sentence.n > MAX_QUESTION_BYTES)
                continue;
            chosen[unit] = true;
            n_bytes += sentence.n;
        }
    return n_bytes;
}

bool rf_query_shorten(rf_buf *out, rf_str question, rf_error *err)
{
    rf_segments segments = {0};
    bool *chosen = NULL;
    if (rf_segments_make(&segments, question, err))
        chosen = rf_alloc(segments.units.n, sizeof *chosen, err);
    bool ok = chosen != NULL;
    rf_str clean = rf_buf_str(&segments.clean.text);
    if (ok && !choose_sentences(&segments, chosen))
        rf_buf_put(out, rf_str_slice(clean, 0, rf_utf8_floor(clean, RF_MIN(clean.n, MAX_QUESTION_BYTES))));
    for (int unit = 0; ok && unit < (int)segments.units.n; unit++)
        if (chosen[unit])
            rf_buf_put(out, rf_segments_text(&segments, unit, unit + 1));
    free(chosen);
    rf_segments_free(&segments);
    return ok && rf_buf_check(out, err);
}
