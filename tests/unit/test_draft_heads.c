/* test_draft_heads.c: draft heads on every back end: against the reference, and whatever way a sequence came by its
 * tokens. tests/test_draft_heads.py holds them to PyTorch. */
#include <assert.h>
#include <stdio.h>

#include "base/macros.h"
#include "model/draft/head.h"
#include "os/file.h"
#include "support/check.h"
#include "support/rig.h"

enum { N_SEQS = 3, N_TEXT = 150, N_VOCAB = 512, N_WANTED = 4 };

typedef struct {
    const char *model, *head;
    rf_kv_type kv_type;
} pairing;

static const pairing pairings[] = {
    {"qwen35", "qwen35-dflash", RF_KV_F16},
    {"qwen35", "qwen35-dflash2", RF_KV_F16},
    {"qwen35moe", NULL, RF_KV_Q8_0},
    {"llama", "llama-dflash", RF_KV_F16},
    {"gemma4-e", "gemma4-e-assistant", RF_KV_F16},
    {"muse-glimmer", "muse-glimmer-dflash", RF_KV_F16},
};

static rf_backend *reference, *backends[2];
static int n_backends;
static rf_token texts[N_SEQS][N_TEXT + 1];
static const int lengths[N_SEQS] = {N_TEXT, 64, 1};
static float unread_logits[N_VOCAB]; /* an assistant follows only the steps that have logits */
static rf_error err;

typedef struct {
    rf_model *model;
    rf_kv_pool *kv_pool;
    rf_runner *runner;
    rf_seq *seqs[N_SEQS];
} bench;

static rf_path tiny(const char *name)
{
    rf_path path;
    rf_expect_ok(rf_path_format(&path, &err, "%s/%s", RF_TINY_MODELS, name), &err);
    return path;
}

static rf_model *open_model(const pairing *p, bool with_heads)
{
    rf_model *model = rf_model_open(tiny(p->model).text, &err);
    rf_expect_ok(model && (!with_heads || rf_model_attach(model, NULL, &err)), &err);
    rf_expect_ok(!with_heads || !p->head || rf_model_attach(model, tiny(p->head).text, &err), &err);
    return model;
}

/* Whatever is read before it is written is NaN. */
static bench set_up(rf_backend *be, const pairing *p, bool with_heads, int n_pages)
{
    bench b = {.model = open_model(p, with_heads)};
    rf_kv_pool_layout layout;
    rf_expect_ok(rf_kv_pool_layout_get(&layout, be, b.model, 0, p->kv_type, p->kv_type, &err) &&
                     rf_model_place(b.model, be, (rf_placement){0}, &err) &&
                     (b.kv_pool = rf_kv_pool_new(be, &layout, n_pages, N_SEQS + 1, &err)) &&
                     (b.runner = rf_runner_new(b.model, &err)),
                 &err);
    void *poison = rf_alloc(n_pages, layout.page_bytes, &err);
    assert(b.kv_pool && poison);
    be->upload(be, b.kv_pool->pages[0], memset(poison, 0xFF, n_pages * layout.page_bytes), n_pages * layout.page_bytes);
    free(poison);
    for (int i = 0; i < N_SEQS; i++)
        rf_expect_ok(b.seqs[i] = rf_seq_new(b.kv_pool, &err), &err);
    return b;
}

static void tear_down(bench *b)
{
    for (int i = 0; i < N_SEQS; i++)
        rf_seq_free(b->seqs[i]);
    rf_runner_free(b->runner);
    rf_kv_pool_free(b->kv_pool);
    rf_model_close(b->model);
}

static void read_plainly(bench *b, int step_rows)
{
    for (int i = 0; i < N_SEQS; i++)
        for (rf_seq *seq = b->seqs[i]; seq->n_tokens < lengths[i];) {
            rf_batch_item item = {seq, texts[i] + seq->n_tokens,
                                  .n_tokens = RF_MIN(step_rows, lengths[i] - seq->n_tokens)};
            item.logits = unread_logits;
            item.n_logits = seq->n_tokens + item.n_tokens == lengths[i];
            rf_expect_ok(rf_forward(b->runner, &item, 1, NULL, &err), &err);
        }
}

static bool take_any(void *context, rf_token guess, float probability)
{
    (void)context;
    assert_in_range(guess, 0, N_VOCAB - 1);
    assert_true(probability > 0 && probability <= 1);
    return true;
}

/* Appends the logits of each head's drafts for each sequence. Only the first of MTP's are compared between back ends,
 * since rounding may change a guess, and with it all that follows. */
static void guess(bench *b, rf_values *values, bool together, int n_chained)
{
    for (int kind = 0; kind < RF_N_HEAD_KINDS; kind++) {
        if (!b->model->draft_heads[kind])
            continue;
        rf_draft_request orders[N_SEQS];
        rf_expect_ok(rf_array_reserve(values, N_SEQS * N_WANTED * N_VOCAB, &err), &err);
        for (int i = 0; i < N_SEQS; i++) {
            rf_seq *seq = b->seqs[i];
            int n_wanted = RF_MIN(N_WANTED - i, kind == RF_HEAD_MTP ? n_chained : N_WANTED);
            orders[i] = (rf_draft_request){seq, texts[i][seq->n_tokens], n_wanted, take_any,
                                           .logits = values->items + values->n};
            values->n += (size_t)n_wanted * N_VOCAB;
        }
        for (int i = 0, n = together ? N_SEQS : 1; i < N_SEQS; i += n)
            rf_expect_ok(rf_draft_head_propose(b->runner, kind, orders + i, n, &err), &err);
    }
}

/* The sequences share steps whose ends are wrong, guess in between, and are now and then replaced by a fork. */
static void read_with_rejections(bench *b, rf_random *random)
{
    while (b->seqs[0]->n_tokens < lengths[0] || b->seqs[1]->n_tokens < lengths[1]) {
        rf_batch_item items[N_SEQS];
        rf_token rows[RF_EXACT_ROWS];
        int n_kept[N_SEQS], n_items = 0, n_rows = 0;
        for (int i = N_SEQS - 1; i >= 0 && n_rows < RF_EXACT_ROWS; i--) {
            int at = b->seqs[i]->n_tokens, n = 1 + rf_random_below(random, RF_EXACT_ROWS - n_rows);
            if (at == lengths[i])
                continue;
            n_kept[n_items] = 1 + rf_random_below(random, RF_MIN(n, lengths[i] - at));
            for (int t = 0; t < n; t++)
                rows[n_rows + t] = t < n_kept[n_items] ? texts[i][at + t] : rf_random_below(random, N_VOCAB);
            items[n_items++] =
                (rf_batch_item){b->seqs[i], rows + n_rows, .n_tokens = n, .n_logits = 1, .logits = unread_logits};
            n_rows += n;
        }
        rf_expect_ok(rf_forward_speculative(b->runner, items, n_items, &err) &&
                         rf_forward_commit(b->runner, items, n_kept, n_items, &err),
                     &err);
        rf_seq *original = b->seqs[0];
        rf_values ignored = {0};
        rf_expect_ok(b->seqs[0] = rf_seq_fork(original, original->n_tokens, &err), &err);
        guess(b, &ignored, true, N_WANTED);
        free(ignored.items);
        rf_seq_free(original);
    }
}

static rf_values guess_after_reading(rf_backend *be, const pairing *p, int step_rows, int n_chained)
{
    bench b = set_up(be, p, true, 12);
    rf_values values = {0};
    read_plainly(&b, step_rows);
    guess(&b, &values, false, n_chained);
    tear_down(&b);
    return values;
}

static void expect_agreement(rf_values got, const rf_values *want, double tolerance, rf_backend *be, const pairing *p)
{
    char what[128];
    snprintf(what, sizeof what, "%s, %s with %s", be->name, p->model, p->head ? p->head : "MTP alone");
    assert_true(rf_values_agree(&got, want, tolerance, what));
    free(got.items);
}

static void test_every_back_end_agrees_with_the_reference(void **state)
{
    (void)state;
    static const int steps[] = {N_TEXT, 37, 5};
    for (const pairing *p = pairings; p < pairings + RF_COUNT(pairings); p++) {
        rf_values want = guess_after_reading(reference, p, N_TEXT, 1);
        for (int i = 0; i < n_backends; i++)
            for (size_t s = 0; s < RF_COUNT(steps); s++)
                expect_agreement(guess_after_reading(backends[i], p, steps[s], 1), &want,
                                 p->kv_type == RF_KV_F16 ? 5e-3 : 3e-2, backends[i], p);
        free(want.items);
    }
}

static void test_rejections_forks_and_company_leave_no_trace(void **state)
{
    (void)state;
    for (int i = 0; i < n_backends; i++)
        for (const pairing *p = pairings; p < pairings + RF_COUNT(pairings); p++) {
            rf_values want = guess_after_reading(backends[i], p, 1, N_WANTED);
            for (uint64_t seed = 1; seed <= 2; seed++) {
                bench b = set_up(backends[i], p, true, 12);
                rf_values got = {0};
                read_with_rejections(&b, &(rf_random){seed});
                guess(&b, &got, true, N_WANTED);
                expect_agreement(got, &want, 0, backends[i], p);
                tear_down(&b);
            }
            free(want.items);
        }
}

static rf_values target_logits(rf_backend *be, const pairing *p, bool with_heads)
{
    bench b = set_up(be, p, with_heads, 12);
    rf_values values = {0};
    read_plainly(&b, 40);
    guess(&b, &values, true, N_WANTED);
    rf_expect_ok(rf_array_reserve(&values, N_VOCAB, &err), &err);
    values.n = N_VOCAB;
    rf_batch_item item = {b.seqs[0], texts[0] + N_TEXT, 1, .n_logits = 1, .logits = values.items};
    rf_expect_ok(rf_forward(b.runner, &item, 1, NULL, &err), &err);
    tear_down(&b);
    return values;
}

static void test_the_target_is_untouched(void **state)
{
    (void)state;
    for (int i = 0; i < n_backends; i++)
        for (const pairing *p = pairings; p < pairings + RF_COUNT(pairings); p++) {
            rf_values want = target_logits(backends[i], p, false);
            expect_agreement(target_logits(backends[i], p, true), &want, 0, backends[i], p);
            free(want.items);
        }
}

static bool take_first(void *context, rf_token draft_token, float probability)
{
    assert_true(probability > 0);
    *(rf_token *)context = draft_token;
    return false;
}

static void test_a_short_vocabulary_gives_its_best_token(void **state)
{
    (void)state;
    for (int i = 0; i < n_backends; i++) {
        bench b = set_up(backends[i], &pairings[0], true, 12);
        int n_ids = rf_short_vocab_size(b.model->draft_heads[RF_HEAD_MTP]), n_changed = 0;
        read_plainly(&b, 40);
        for (rf_token token = 0; token < 16; token++) {
            float logits[N_VOCAB];
            rf_token of_all, got, want = 0;
            rf_draft_request whole = {b.seqs[0], token, 1, take_first, &of_all, .logits = logits};
            rf_draft_request shortened = {b.seqs[0], token, 1, take_first, &got, .uses_short_vocab = true};
            rf_expect_ok(rf_draft_head_propose(b.runner, RF_HEAD_MTP, &whole, 1, &err), &err);
            rf_expect_ok(rf_draft_head_propose(b.runner, RF_HEAD_MTP, &shortened, 1, &err), &err);
            for (rf_token id = 1; id < n_ids; id++)
                want = logits[id] > logits[want] ? id : want;
            assert_int_equal(got, want);
            n_changed += got != of_all;
        }
        assert_true(n_changed > 0);
        tear_down(&b);
    }
}

/* The pages start as NaN, which `take_any` would see as a probability of 0. */
static void test_a_paused_head_skips_its_work_and_can_draft_again(void **state)
{
    (void)state;
    for (int i = 0; i < n_backends; i++)
        for (const pairing *p = pairings; p < pairings + RF_COUNT(pairings); p++) {
            rf_values unpaused = guess_after_reading(backends[i], p, 5, N_WANTED), got = {0};
            bench b = set_up(backends[i], p, true, 12);
            for (rf_draft_head_kind kind = 0; kind < RF_N_HEAD_KINDS; kind++)
                rf_runner_pause_head(b.runner, kind, true);
            read_plainly(&b, 5);
            guess(&b, &got, false, N_WANTED);
            assert_memory_not_equal(got.items, unpaused.items, N_VOCAB * sizeof(float));
            free(got.items);
            free(unpaused.items);
            tear_down(&b);
        }
}

static void test_guessing_needs_pages(void **state)
{
    (void)state;
    bench b = set_up(backends[0], &pairings[0], true, 5);
    read_plainly(&b, N_TEXT);
    rf_draft_request order = {b.seqs[1], 0, 1, .take = take_any};
    rf_expect_error(rf_draft_head_propose(b.runner, RF_HEAD_DFLASH, &order, 1, &err), &err, "is full");
    order.seq = b.seqs[2];
    rf_expect_ok(rf_draft_head_propose(b.runner, RF_HEAD_DFLASH, &order, 1, &err), &err);
    tear_down(&b);
}

static void test_a_head_counts_only_while_it_is_attached(void **state)
{
    (void)state;
    rf_backend *be = backends[0];
    rf_model *bare = open_model(&pairings[0], false), *model = open_model(&pairings[0], true);
    uint64_t with_both = model->fingerprint;
    assert_true(with_both != bare->fingerprint);
    assert_true(rf_model_bytes(model, be, (rf_placement){0}) > rf_model_bytes(bare, be, (rf_placement){0}));
    assert_true(rf_runner_bytes(model, be, 256, 256) > rf_runner_bytes(bare, be, 256, 256));

    rf_expect_error(rf_model_attach(model, tiny("llama-dflash").text, &err), &err, "a model with 3 layers");
    assert_true(model->fingerprint == with_both);
    rf_expect_ok(rf_model_attach(model, tiny("qwen35-dflash2").text, &err), &err);
    assert_true(model->fingerprint != with_both);
    for (int kind = 0; kind < RF_N_HEAD_KINDS; kind++)
        rf_model_detach(model, kind);
    assert_true(model->fingerprint == bare->fingerprint);
    rf_model_close(bare);
    rf_model_close(model);

    assert_true(rf_is_draft_head(tiny("qwen35-dflash").text));
    assert_false(rf_is_draft_head(tiny("qwen35").text) || rf_is_draft_head(tiny("qwen35moe").text) ||
                 rf_is_draft_head(tiny("qwen3").text) || rf_is_draft_head(tiny("missing").text));
}

int main(void)
{
    rf_random random = {7};
    for (int i = 0; i < N_SEQS; i++)
        for (int t = 0; t <= N_TEXT; t++)
            texts[i][t] = rf_random_below(&random, N_VOCAB);
    if (!(reference = rf_ref_open(&err)) || !(backends[n_backends++] = rf_cpu_open(2, NULL, &err)))
        return 1;
    rf_backend *best = rf_backend_open(RF_DEVICE_AUTO, 1, &err);
    if (best && best->on_gpu) {
        backends[n_backends++] = best;
    } else if (best) {
        puts("no GPU is tested");
        best->close(best);
    }

    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_back_end_agrees_with_the_reference),
        cmocka_unit_test(test_rejections_forks_and_company_leave_no_trace),
        cmocka_unit_test(test_the_target_is_untouched),
        cmocka_unit_test(test_a_short_vocabulary_gives_its_best_token),
        cmocka_unit_test(test_a_paused_head_skips_its_work_and_can_draft_again),
        cmocka_unit_test(test_guessing_needs_pages),
        cmocka_unit_test(test_a_head_counts_only_while_it_is_attached),
    };
    int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    while (n_backends--)
        backends[n_backends]->close(backends[n_backends]);
    reference->close(reference);
    return n_failed;
}
