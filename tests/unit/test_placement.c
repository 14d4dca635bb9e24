/* Every placement of the tiny models against the whole model on one device.
 *
 *     test_placement [cuda|vulkan [PATTERN]]      on pretend GPUs, or with every stage on one real GPU */
#include <math.h>
#include <stdio.h>

#include "base/macros.h"
#include "engine/memory_estimate.h"
#include "model/draft/head.h"
#include "model/host_weights.h"
#include "support/check.h"
#include "support/pretend_gpu.h"
#include "support/rig.h"

enum { N_WORDS = 256, N_LONG = 150, N_SHORT = 18, N_TEXT = 200, N_SEQS = 2 };

typedef struct {
    const char *model, *head;
} pairing;

static const pairing pairings[] = {
    {"llama", "llama-dflash"},
    {"qwen2", NULL},
    {"qwen35", "qwen35-dflash2"},
    {"qwen35moe", NULL},
    {"qwen3moe", NULL},
    {"gpt-oss", NULL},
    {"gemma3", NULL},
    {"gemma4-e", "gemma4-e-assistant"},
    {"gemma4-moe", NULL},
    {"muse-glimmer", NULL},
};

static rf_backend *gpus[RF_N_PRETEND_GPUS], *host;
static bool is_real;
static int n_split_ffns; /* an FFN of one quantisation block cannot be split */
static rf_token text[N_TEXT];
static rf_error err;

typedef struct {
    rf_model *model;
    rf_kv_pool *kv_pool;
    rf_runner *runner;
    rf_values results;
} trial;

static rf_model *open_model(const pairing *p)
{
    rf_path path;
    rf_expect_ok(rf_path_format(&path, &err, "%s/%s", RF_TINY_MODELS, p->model), &err);
    rf_model *model = rf_model_open(path.text, &err);
    rf_expect_ok(model && rf_model_attach(model, NULL, &err), &err);
    if (p->head)
        rf_expect_ok(rf_path_format(&path, &err, "%s/%s", RF_TINY_MODELS, p->head) &&
                         rf_model_attach(model, path.text, &err),
                     &err);
    return model;
}

static trial start(rf_model *model, rf_placement placement)
{
    trial t = {.model = model};
    rf_kv_pool_layout layout;
    rf_expect_ok(rf_model_place(model, gpus[0], placement, &err) &&
                     rf_kv_pool_layout_get_grouped(&layout, gpus[0], model, RF_KV_F16, RF_KV_F16, &err),
                 &err);
    int n_pages = N_SEQS * rf_count_pages(layout.sliding, N_TEXT + RF_PAGE_TOKENS, N_LONG);
    rf_expect_ok(t.kv_pool = rf_kv_pool_new(gpus[0], &layout, n_pages, N_SEQS, &err), &err);
    rf_expect_ok(t.runner = rf_runner_new(model, &err), &err);
    return t;
}

static void stop(trial *t)
{
    free(t->results.items);
    rf_runner_free(t->runner);
    rf_kv_pool_free(t->kv_pool);
    rf_model_park(t->model);
    for (int i = 0; i < RF_N_PRETEND_GPUS; i++)
        assert_int_equal(rf_pretend[i].used_bytes, 0);
}

/* Space for `n_rows` more rows of logits. */
static float *more_results(trial *t, int n_rows)
{
    size_t n = (size_t)n_rows * t->model->config.n_vocab;
    rf_expect_ok(rf_array_reserve(&t->results, n, &err), &err);
    t->results.n += n;
    return memset(t->results.items + t->results.n - n, 0, n * sizeof(float));
}

static void feed(trial *t, rf_seq *seq, int n_tokens, int n_logits)
{
    rf_batch_item item = {seq, text + seq->n_tokens, n_tokens, n_logits, .logits = more_results(t, n_logits)};
    rf_expect_ok(rf_forward(t->runner, &item, 1, NULL, &err), &err);
}

static bool take_one(void *context, rf_token draft_token, float probability)
{
    (void)context, (void)draft_token, (void)probability;
    return false;
}

/* A streamed step, one that is too short to stream experts, a fork, speculation, drafting and decoding. */
static void converse(trial *t)
{
    rf_seq *seq = rf_seq_new(t->kv_pool, &err), *fork;
    rf_expect_ok(seq, &err);
    feed(t, seq, N_LONG, 40);
    feed(t, seq, N_SHORT, N_SHORT);
    rf_expect_ok(fork = rf_seq_fork(seq, seq->n_tokens, &err), &err);
    float *logits = more_results(t, 7);
    rf_batch_item items[] = {{seq, text + seq->n_tokens, 4, 4, .logits = logits},
                             {fork, text, 3, 3, .logits = logits + 4 * (size_t)t->model->config.n_vocab}};
    rf_expect_ok(rf_forward_speculative(t->runner, items, N_SEQS, &err) &&
                     rf_forward_commit(t->runner, items, (int[]){2, 3}, N_SEQS, &err),
                 &err);
    for (rf_draft_head_kind kind = 0; kind < RF_N_HEAD_KINDS; kind++)
        if (t->model->draft_heads[kind]) {
            rf_draft_request request = {seq, text[seq->n_tokens], 1, take_one, .logits = more_results(t, 1)};
            rf_expect_ok(rf_draft_head_propose(t->runner, kind, &request, 1, &err), &err);
        }
    feed(t, seq, 1, 1);
    feed(t, fork, 1, 1);
    rf_seq_free(fork);
    rf_seq_free(seq);
}

/* The results of reading a text in steps of `n_rows`. */
static rf_values read_in_steps(trial *t, int n_rows)
{
    rf_values before = t->results;
    t->results = (rf_values){0};
    rf_seq *seq = rf_seq_new(t->kv_pool, &err);
    rf_expect_ok(seq, &err);
    while (seq->n_tokens < 2 * RF_EXACT_ROWS)
        feed(t, seq, n_rows, n_rows);
    rf_seq_free(seq);
    rf_values values = t->results;
    t->results = before;
    return values;
}

/* A rounding error can change a row's experts, so on a real GPU a few rows may differ. */
static void expect_agreement(const trial *t, const rf_values *want, const char *what)
{
    size_t n_vocab = t->model->config.n_vocab, n_rows = want->n / n_vocab, n_differing = 0;
    double tolerance = 0;
    if (is_real || t->model->config.n_experts || t->model->weights.placement.n_host_ffn_parts)
        tolerance = is_real ? 0.03 : 2e-3;
    assert_int_equal(t->results.n, want->n);
    for (size_t row = 0; row < n_rows; row++) {
        double error = 0, size = 0;
        for (size_t i = row * n_vocab; i < (row + 1) * n_vocab; i++) {
            error += pow(t->results.items[i] - want->items[i], 2);
            size += pow(want->items[i], 2);
        }
        n_differing += !(sqrt(error / size) <= tolerance);
    }
    if (n_differing > (is_real && t->model->config.n_experts ? n_rows / 10 : 0))
        fail_msg("%s, %s: %zu of %zu rows differ", t->model->name, what, n_differing, n_rows);
}

static void check_placement(rf_model *model, rf_placement placement, const rf_values *want, const char *what)
{
    placement.host = host;
    rf_pretend[0].n_streamed = rf_pretend[1].n_streamed = 0;
    trial t = start(model, placement);
    converse(&t);
    expect_agreement(&t, want, what);
    bool must_stream = model->weights.host->n_blocks > 0;
    n_split_ffns += model->weights.layers[0].host_blocks[RF_HOST_NEURONS] != NULL;
    assert_true(is_real || must_stream == (rf_pretend[0].n_streamed + rf_pretend[1].n_streamed > 0));

    rf_values alone = read_in_steps(&t, 1), together = read_in_steps(&t, RF_EXACT_ROWS);
    assert_true(rf_values_agree(&alone, &together, 0, what));
    free(alone.items);
    free(together.items);
    stop(&t);
}

static rf_placement split(const rf_model *model, int n_stages)
{
    int n_most = rf_count_most_stages(model);
    rf_placement placement = {.n_stages = RF_MIN(n_stages, n_most)};
    for (int i = 0; i < placement.n_stages; i++)
        placement.stages[i] = (rf_stage){gpus[placement.n_stages - 1 - i], (i + 1) * n_most / placement.n_stages};
    placement.stages[placement.n_stages - 1].end_layer = model->config.n_layers;
    return placement;
}

static void every_placement_agrees_with_the_whole_model(void **state)
{
    (void)state;
    for (const pairing *p = pairings; p < pairings + RF_COUNT(pairings); p++) {
        rf_model *model = open_model(p);
        int n_layers = model->config.n_layers, n_experts = model->config.n_experts;
        trial whole = start(model, (rf_placement){0});
        converse(&whole);
        rf_values want = whole.results;
        whole.results.items = NULL;
        stop(&whole);

        check_placement(model, (rf_placement){0}, &want, "the embedding on the host");
        check_placement(model, (rf_placement){.n_host_layers = n_layers / 2}, &want, "half on the host");
        check_placement(model, (rf_placement){.n_host_layers = n_layers, .head_on_host = true}, &want,
                        "all on the host");
        check_placement(model, split(model, 3), &want, "three stages");
        rf_placement mixed = split(model, 2);
        mixed.n_host_layers = 1;
        mixed.n_host_experts = n_experts / 2;
        mixed.n_host_ffn_parts = n_experts ? 0 : RF_FFN_PARTS - 1;
        check_placement(model, mixed, &want, "two stages and the host");
        if (n_experts)
            check_placement(model, (rf_placement){.n_host_moe_layers = 1}, &want, "a layer's experts on the host");
        else
            check_placement(model, (rf_placement){.n_host_ffn_parts = 20}, &want, "a share of each FFN on the host");
        free(want.items);
        rf_model_close(model);
    }
    assert_true(n_split_ffns >= 4);
}

/* The share of the counted choices that went to the experts that are resident now. */
static double resident_share(const rf_model *model)
{
    const rf_host_weights *weights = model->weights.host;
    double resident = 0, all = 0;
    for (const rf_host_block *block = weights->blocks; block < weights->blocks + weights->n_blocks; block++)
        for (int expert = 0; expert < model->config.n_experts; expert++) {
            all += block->uses[expert];
            resident += block->positions[expert] < block->n_resident ? block->uses[expert] : 0;
        }
    return resident / all;
}

static void the_most_used_experts_become_resident(void **state)
{
    (void)state;
    static const pairing mixtures[] = {{"qwen35moe", NULL}, {"gpt-oss", NULL}, {"gemma4-moe", NULL}};
    for (const pairing *p = mixtures; p < mixtures + RF_COUNT(mixtures); p++) {
        rf_model *model = open_model(p);
        trial t = start(model, (rf_placement){.host = host, .n_host_experts = model->config.n_experts / 2});
        converse(&t);
        rf_values want = t.results;
        t.results = (rf_values){0};

        rf_token same[N_LONG] = {0}; /* one token keeps choosing the same experts */
        for (int i = 0; i < 4; i++) {
            rf_seq *seq = rf_seq_new(t.kv_pool, &err);
            rf_batch_item item = {seq, same, N_LONG, 1, .logits = more_results(&t, 1)};
            rf_expect_ok(seq && rf_forward(t.runner, &item, 1, NULL, &err), &err);
            rf_seq_free(seq);
            t.results.n = 0;
        }
        double before = resident_share(model);
        assert_true(rf_rebalance_experts(model, 0));
        assert_false(rf_rebalance_experts(model, INFINITY));
        printf("%s: the resident experts' share went from %.2f to %.2f\n", p->model, before, resident_share(model));
        assert_true(resident_share(model) > before + 0.1);

        converse(&t);
        expect_agreement(&t, &want, "after rebalancing");
        free(want.items);
        stop(&t);
        rf_model_close(model);
    }
}

/* Random sequences come and go in a pool with one slot of its own, and must give what each gives alone. */
static void extra_slots_come_out_of_the_pages(void **state)
{
    (void)state;
    enum { N_USERS = 4, N_STEPS = 7, STEP_ROWS = RF_EXACT_ROWS };
    trial t = start(open_model(&(pairing){"qwen35", NULL}), (rf_placement){0});
    size_t n_vocab = t.model->config.n_vocab;
    rf_seq *seqs[N_USERS] = {rf_seq_new(t.kv_pool, &err)};
    for (int step = 0; step < N_STEPS; step++)
        feed(&t, seqs[0], STEP_ROWS, 1);
    rf_seq_free(seqs[0]);
    seqs[0] = NULL;

    int slot_pages = rf_count_slot_pages(&t.kv_pool->layout), n_borrowed = 0;
    rf_kv_pool *kv_pool =
        rf_kv_pool_new(gpus[0], &t.kv_pool->layout, (N_USERS - 1) * slot_pages + 2 * N_USERS, 1, &err);
    rf_expect_ok(kv_pool, &err);
    rf_kv_pool_allow_extra_slots(kv_pool, N_USERS - 1);
    rf_random random = {3};
    for (int turn = 0; turn < 400; turn++) {
        rf_seq **seq = &seqs[rf_random_below(&random, N_USERS)], *other = seqs[rf_random_below(&random, N_USERS)];
        if (!*seq) {
            rf_expect_ok(*seq = other ? rf_seq_fork(other, other->n_tokens, &err) : rf_seq_new(kv_pool, &err), &err);
            n_borrowed += (*seq)->slot >= kv_pool->n_slots;
        } else if ((*seq)->n_tokens == N_STEPS * STEP_ROWS || rf_random_below(&random, 4) == 0) {
            rf_seq_free(*seq);
            *seq = NULL;
        } else {
            feed(&t, *seq, STEP_ROWS, 1);
            t.results.n -= n_vocab;
            assert_memory_equal(RF_END(&t.results), t.results.items + ((*seq)->n_tokens / STEP_ROWS - 1) * n_vocab,
                                n_vocab * sizeof(float));
        }
    }
    assert_true(n_borrowed > 20);
    for (int i = 0; i < N_USERS; i++)
        rf_seq_free(seqs[i]);
    rf_kv_pool_free(kv_pool);
    stop(&t);
    rf_model_close(t.model);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_placement_agrees_with_the_whole_model),
        cmocka_unit_test(the_most_used_experts_become_resident),
        cmocka_unit_test(extra_slots_come_out_of_the_pages),
    };
    is_real = argc > 1;
    rf_device device = is_real && strcmp(argv[1], "vulkan") == 0 ? RF_DEVICE_VULKAN : RF_DEVICE_CUDA;
    rf_pretend_reset(RF_N_PRETEND_GPUS, RF_GIB, 1);
    host = rf_cpu_open(2, NULL, &err);
    for (int i = 0; i < RF_N_PRETEND_GPUS; i++) {
        gpus[i] = is_real ? rf_backend_open(device, 0, &err) : rf_pretend_gpu_open(i, &err);
        if (!host || !gpus[i]) {
            fprintf(stderr, "%s\n", err.message);
            return 1;
        }
    }
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    rf_random random = {1};
    for (int i = 0; i < N_TEXT; i++)
        text[i] = rf_random_below(&random, N_WORDS);
    /* The last test does not apply where pages need not be adjacent, since they cannot hold a state. */
    size_t n_tests = RF_COUNT(tests) - (gpus[0]->alloc_array != NULL);
    int n_failed = _cmocka_run_group_tests(argv[0], tests, n_tests, NULL, NULL);
    for (int i = 0; i < RF_N_PRETEND_GPUS; i++)
        gpus[i]->close(gpus[i]);
    host->close(host);
    return n_failed;
}
