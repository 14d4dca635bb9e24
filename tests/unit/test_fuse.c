/* test_fuse.c: when the signals' peaks show that some passage answers the question. */
#include "support/check.h"

#include "compress/fuse.h"

enum { N_PASSAGES = 20, PASSAGE_TOKENS = 16, BEST = 7, SECOND = 12 };

/* The reranker finds the other passages unrelated. The drafter attends most to `attended`. */
static bool is_flat(float best_logit, float second_logit, int attended)
{
    rf_error err;
    rf_buf text = {0};
    float logits[N_PASSAGES], shares[N_PASSAGES];
    int n_read[N_PASSAGES], unit_ends[N_PASSAGES];
    for (int i = 0; i < N_PASSAGES; i++) {
        rf_buf_puts(&text, "The mill stood beside the old ferry for many long years.\n\n");
        logits[i] = -11;
        shares[i] = (i == attended ? 10.0f : 1.0f) / (N_PASSAGES + 9);
        n_read[i] = PASSAGE_TOKENS;
        unit_ends[i] = PASSAGE_TOKENS * (i + 1);
    }
    logits[BEST] = best_logit;
    logits[SECOND] = second_logit;
    rf_segments segments = {0};
    rf_expect_ok(rf_segments_make(&segments, rf_buf_str(&text), &err), &err);
    assert_int_equal(segments.passages.n, N_PASSAGES);
    assert_int_equal(segments.units.n, N_PASSAGES);

    rf_signal_results results = {.text = rf_buf_str(&text),
                                 .segments = &segments,
                                 .tokenized = {.segments = &segments, .unit_ends = unit_ends},
                                 .signals = RF_SIGNAL(RF_DRAFTER) | RF_SIGNAL(RF_RERANKER),
                                 .shares = shares,
                                 .n_read = n_read,
                                 .logits = logits};
    rf_scores *scores = rf_fuse(&results, &(rf_fusion){RF_DEFAULT_WEIGHTS, &(int){0}, 1, .trust = 1}, NULL, &err);
    rf_expect_ok(scores, &err);
    bool flat = scores->flat;
    rf_scores_free(scores);
    rf_segments_free(&segments);
    rf_buf_free(&text);
    return flat;
}

static void test_a_likely_answer_stands_out(void **state)
{
    (void)state;
    assert_false(is_flat(2, 1.5f, SECOND));
}

static void test_a_weak_match_stands_out_only_if_it_is_far_ahead_or_the_drafter_agrees(void **state)
{
    (void)state;
    assert_false(is_flat(-6, -9, BEST));
    assert_false(is_flat(-6, -11, SECOND));
    assert_true(is_flat(-6, -6.5f, BEST));
    assert_true(is_flat(-6, -9, SECOND));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_likely_answer_stands_out),
        cmocka_unit_test(test_a_weak_match_stands_out_only_if_it_is_far_ahead_or_the_drafter_agrees),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
