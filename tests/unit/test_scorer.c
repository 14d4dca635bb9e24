/* The drafter's signal on tiny random models, through a CPU back end that counts what it is asked to do. */
#include "support/check.h"

#include <assert.h>
#include <math.h>

#include "base/macros.h"
#include "compress/scorer.h"
#include "compress/signals/calibration_text.h"
#include "model/model.h"

static const char *const DRAFTERS[] = {RF_TINY_MODELS "/llama", RF_TINY_MODELS "/qwen35"};

static rf_backend plain;
static struct {
    int n_held;    /* blocks and weights */
    int n_rows;    /* run so far, */
    int most_rows; /* and in one step */
    bool spoil, out_of_memory;
} spy;

static void *spy_alloc(rf_backend *be, size_t bytes, rf_error *err)
{
    void *memory = spy.out_of_memory && !rf_fail_memory(err) ? NULL : plain.alloc(be, bytes, err);
    spy.n_held += memory != NULL;
    return memory;
}

static void spy_free(rf_backend *be, void *memory)
{
    spy.n_held -= memory != NULL;
    plain.free(be, memory);
}

static rf_weight *spy_weight_load(rf_backend *be, const rf_matrix *matrix, rf_error *err)
{
    spy.n_held++;
    return plain.weight_load(be, matrix, err);
}

static void spy_weight_free(rf_backend *be, rf_weight *weight)
{
    spy.n_held -= weight != NULL;
    plain.weight_free(be, weight);
}

static void spy_embed(rf_backend *be, rf_tensor out, const rf_weight *table, const int32_t *ids, float scale)
{
    spy.n_rows += out.n_rows;
    spy.most_rows = RF_MAX(spy.most_rows, out.n_rows);
    plain.embed(be, out, table, ids, scale);
}

static void spy_mass(rf_backend *be, rf_tensor out, rf_tensor q, const rf_attention *attention, const int *heads)
{
    plain.attention_probe(be, out, q, attention, heads);
    for (int i = 0; spy.spoil && i < out.n_cols; i++)
        out.data[i] = NAN;
}

typedef struct {
    rf_backend *be;
    rf_scorer *scorer;
} fixture;

static fixture open_fixture(const char *drafter, int prefill_rows, rf_scorer_memory room)
{
    rf_error err;
    fixture f = {.be = rf_cpu_open(1, NULL, &err)};
    rf_expect_ok(f.be, &err);
    assert(f.be);
    plain = *f.be;
    memset(&spy, 0, sizeof spy);
    f.be->alloc = spy_alloc;
    f.be->free = spy_free;
    f.be->weight_load = spy_weight_load;
    f.be->weight_free = spy_weight_free;
    f.be->embed = spy_embed;
    f.be->attention_probe = spy_mass;
    f.be->prefill_rows = prefill_rows;
    rf_expect_ok(f.scorer = rf_scorer_open(&(rf_scorer_config){.drafter = drafter}, f.be, &err), &err);
    rf_scorer_start(f.scorer, room);
    assert_int_equal(rf_scorer_signals(f.scorer), RF_SIGNAL(RF_WORDS) | RF_SIGNAL(RF_DRAFTER));
    return f;
}

static void close_fixture(fixture f)
{
    rf_scorer_close(f.scorer);
    assert_int_equal(spy.n_held, 0);
    f.be->close(f.be);
}

/* About 1,500 tokens a round. */
static rf_buf make_text(uint64_t seed, int n_rounds, int edited_round)
{
    rf_buf text = {0};
    for (int round = 0; round < n_rounds; round++) {
        rf_buf_puts(&text, round == edited_round ? "This paragraph was added to the text later.\n\n" : "");
        rf_calibration_text(&text, seed + round, RF_CALIBRATION_NOTES);
    }
    return text;
}

static rf_scores *score(fixture f, const rf_buf *text, int question)
{
    rf_error err;
    spy.n_rows = 0;
    rf_score_job job = {rf_buf_str(text), rf_calibration_question(question), .signals = RF_ALL_SIGNALS};
    rf_scores *scores = rf_score(f.scorer, &job, &err);
    rf_expect_ok(scores, &err);
    return scores;
}

static int rows_to_score(fixture f, const rf_buf *text, int question)
{
    rf_scores_free(score(f, text, question));
    return spy.n_rows;
}

static void expect_same(rf_scores *got, const rf_scores *want)
{
    assert_true(got->signals & RF_SIGNAL(RF_DRAFTER));
    assert_int_equal(got->n_units, want->n_units);
    for (int i = 0; i < got->n_units; i++) {
        assert_true(got->units[i].score == want->units[i].score);
        assert_true(got->units[i].by_signal[RF_DRAFTER] == want->units[i].by_signal[RF_DRAFTER]);
    }
    assert_true(got->units[0].by_signal[RF_DRAFTER] != got->units[1].by_signal[RF_DRAFTER]);
    rf_scores_free(got);
}

static void test_scores_do_not_depend_on_steps_or_cache(void **state)
{
    (void)state;
    rf_buf text = make_text(10, 3, -1), other = make_text(20, 1, -1);
    for (size_t i = 0; i < RF_COUNT(DRAFTERS); i++) {
        fixture f = open_fixture(DRAFTERS[i], 4096, (rf_scorer_memory){.is_swapped = true});
        assert_int_equal(spy.n_held, 0);
        rf_scores *cold = score(f, &text, 1);
        int n_cold_rows = spy.n_rows;
        assert_int_equal(spy.n_held, 0);
        close_fixture(f);

        f = open_fixture(DRAFTERS[i], 200, (rf_scorer_memory){.window_bytes = 2 * RF_MIB}); /* part of the text fits */
        rows_to_score(f, &other, 0);
        rows_to_score(f, &text, 0);
        expect_same(score(f, &text, 1), cold);
        assert_in_range(spy.n_rows, n_cold_rows / 5, n_cold_rows * 4 / 5);
        assert_true(spy.most_rows <= 200);
        close_fixture(f);
        rf_scores_free(cold);
    }
    rf_buf_free(&text);
    rf_buf_free(&other);
}

static void test_an_edit_costs_a_few_windows(void **state)
{
    (void)state;
    rf_buf text = make_text(10, 8, -1), edited = make_text(10, 8, 1);
    fixture f = open_fixture(DRAFTERS[1], 512, (rf_scorer_memory){.window_bytes = 64 * RF_MIB});
    int n_cold_rows = rows_to_score(f, &text, 0), n_question_rows = rows_to_score(f, &text, 0);
    assert_true(n_question_rows < n_cold_rows / 8);
    assert_in_range(rows_to_score(f, &edited, 0) - n_question_rows, 300, n_cold_rows / 4);

    rf_error problem;
    rf_score_job job = {rf_buf_str(&text), rf_calibration_question(0), RF_ALL_SIGNALS, .tenant = {{1}}};
    spy.n_rows = 0;
    rf_scores_free(rf_score(f.scorer, &job, &problem));
    assert_int_equal(spy.n_rows, n_cold_rows); /* another tenant finds none of these windows */
    close_fixture(f);
    rf_buf_free(&text);
    rf_buf_free(&edited);
}

static void expect_dropped(fixture f, const rf_buf *text, rf_status code)
{
    rf_scores *scores = score(f, text, 0);
    assert_int_equal(scores->signals, RF_SIGNAL(RF_WORDS));
    assert_int_equal(scores->problems[RF_DRAFTER].code, code);
    for (int i = 0; i < scores->n_units; i++)
        assert_true(isfinite(scores->units[i].score));
    rf_scores_free(scores);
}

static bool cancel_halfway(void *context, double share_done)
{
    assert_true(share_done >= *(double *)context && share_done <= 1);
    *(double *)context = share_done;
    return share_done < 0.5;
}

static void test_a_failure_does_no_lasting_harm(void **state)
{
    (void)state;
    rf_error err;
    rf_buf text = make_text(10, 2, -1);
    fixture f = open_fixture(DRAFTERS[0], 256, (rf_scorer_memory){.is_swapped = true});
    rf_scores *want = score(f, &text, 0);
    int n_whole_rows = spy.n_rows;

    spy.spoil = true;
    expect_dropped(f, &text, RF_ERR_DEVICE);
    spy.spoil = false;
    spy.out_of_memory = true;
    expect_dropped(f, &text, RF_ERR_MEMORY);
    spy.out_of_memory = false;
    spy.n_rows = 0;
    rf_score_job job = {.text = rf_buf_str(&text),
                        .question = RF_STR("Who?"),
                        .signals = RF_ALL_SIGNALS,
                        .progress = cancel_halfway,
                        .context = &(double){0}};
    rf_expect_error(rf_score(f.scorer, &job, &err), &err, "cancelled");
    assert_true(spy.n_rows < n_whole_rows * 3 / 4);
    assert_int_equal(spy.n_held, 0);

    expect_same(score(f, &text, 0), want);
    rf_scores_free(want);
    close_fixture(f);
    rf_buf_free(&text);
}

static void test_units_count_the_targets_tokens_whatever_the_line_ends(void **state)
{
    (void)state;
    rf_error err;
    rf_model *target = rf_model_open(DRAFTERS[1], &err);
    rf_expect_ok(target, &err);
    assert(target);
    fixture f = open_fixture(DRAFTERS[0], 256, (rf_scorer_memory){0});
    rf_str text = RF_STR("\uFEFFThe ferry leaves at six.\r\n\r\nIt is back by noon.\r\n");
    rf_scores *scores =
        rf_score(f.scorer, &(rf_score_job){text, RF_STR("When?"), RF_ALL_SIGNALS, .counter = target->tokenizer}, &err);
    rf_expect_ok(scores, &err);
    assert(scores);
    assert_int_equal(scores->n_units, 2);
    for (const rf_unit *unit = scores->units; unit < scores->units + 2; unit++) {
        rf_tokens tokens = {0};
        rf_str own = unit == scores->units ? RF_STR("The ferry leaves at six.\n\n") : RF_STR("It is back by noon.\n");
        rf_expect_ok(rf_tokenize(target->tokenizer, own, RF_PLAIN, &tokens, &err), &err);
        assert_int_equal(unit->n_tokens, tokens.n);
        free(tokens.items);
    }
    rf_scores_free(scores);
    close_fixture(f);
    rf_model_close(target);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_scores_do_not_depend_on_steps_or_cache),
        cmocka_unit_test(test_an_edit_costs_a_few_windows),
        cmocka_unit_test(test_a_failure_does_no_lasting_harm),
        cmocka_unit_test(test_units_count_the_targets_tokens_whatever_the_line_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
