/* bench.c: `riffle bench` times the plain path: no cache, no compression, no sampling. With --speculate it then
 * times greedy speculative decoding from the same prompt. */
#include <math.h>
#include <stdio.h>

#include "backend/pinned.h"
#include "base/macros.h"
#include "base/random.h"
#include "cli/commands.h"
#include "engine/decode.h"
#include "engine/placement_plan.h"
#include "engine/proposers.h"
#include "hub/hub.h"
#include "model/host_weights.h"
#include "os/clock.h"
#include "sample/logits.h"

enum { MAX_REPEATS = 100, WARM_UP_TOKENS = 32 };

typedef struct {
    rf_devices devices;
    rf_backend *be; /* the model's */
    int prefill_rows;
    rf_model *model;
    rf_kv_pool *kv_pool;
    rf_runner *runner;
    rf_token *tokens;
    rf_pinned logits;

    bool speculates;
    rf_engine_config config; /* of the proposers */
    rf_proposers proposers;
    rf_logits row;
    rf_token *text; /* the prompt and the generated tokens */
    int n_text;
    rf_speculation speculation; /* of the last run */
} bench;

/* What one run measures. With speculation, PLAIN is the decode rate without it, and ROUND_STEPS is the cost of one
 * speculative step in plain steps. */
enum { PREFILL, DECODE, PLAIN, ROUND_STEPS, N_FIGURES };

/* A draft model is used only if --drafter names one, so that nothing is downloaded by default. */
static void open_proposers(bench *b, const rf_engine_config *e)
{
    b->config = *e;
    b->config.n_parallel = 1;
    b->config.drafter = e->plan.chosen ? e->drafter : NULL;
    rf_proposers_open(&b->proposers, b->model, &b->config, NULL);
}

static bool load_model(bench *b, const rf_config *config, rf_error *err)
{
    const rf_engine_config *e = &config->engine;
    rf_path path;
    if (!rf_hub_resolve(e->model, &path, err))
        return false;
    b->model = rf_model_open(path.text, err);
    if (!b->model)
        return false;
    if (config->n_prompt + config->n_generate > b->model->config.n_context)
        return rf_fail(err, RF_ERR_INPUT, "this model's context holds %d tokens; lower --prompt or --generate",
                       b->model->config.n_context);
    if (!rf_devices_open_configured(&b->devices, e, err))
        return false;
    b->speculates = e->speculation.mode != RF_SPECULATE_DEFAULT && e->speculation.mode != RF_SPECULATE_OFF;
    if (b->speculates)
        open_proposers(b, e);
    return true;
}

static bool allocate_buffers(bench *b, int n_tokens, rf_error *err)
{
    int n_vocab = b->model->config.n_vocab;
    b->tokens = rf_alloc(n_tokens, sizeof *b->tokens, err);
    b->text = rf_alloc(n_tokens, sizeof *b->text, err);
    return b->tokens && b->text && rf_logits_init(&b->row, n_vocab, err) &&
           rf_pinned_alloc(&b->logits, b->be, sizeof(float) * RF_EXACT_ROWS * n_vocab, err);
}

/* Places the model as a server would for one user and this context, without a scorer. */
static bool place_model(bench *b, const rf_engine_config *e, int n_tokens, rf_error *err)
{
    rf_load_plan plan;
    size_t draft_bytes = rf_proposers_bytes(&b->proposers, b->devices.all[0]);
    if (!rf_place_alone(&plan, b->model, &b->devices, e, n_tokens, draft_bytes, err))
        return false;
    b->be = b->model->weights.be;
    b->prefill_rows = rf_main_plan(&plan)->prefill_rows;
    int n_pages = rf_count_pages(plan.layout.sliding, n_tokens, b->prefill_rows);
    b->kv_pool = rf_kv_pool_new(b->be, &plan.layout, n_pages, 1, err);
    return b->kv_pool != NULL;
}

static bool set_up(bench *b, const rf_config *config, rf_error *err)
{
    int n_tokens = RF_MAX(config->n_prompt + config->n_generate, WARM_UP_TOKENS + 1) + 2 * RF_EXACT_ROWS;
    if (!load_model(b, config, err) || !place_model(b, &config->engine, n_tokens, err))
        return false;
    b->runner = rf_runner_new(b->model, err);
    if (!b->runner || !allocate_buffers(b, n_tokens, err))
        return false;
    if (b->speculates)
        rf_proposers_start(&b->proposers, b->runner);

    /* Touch the pages now, so that page faults are not timed. */
    if (!b->be->on_gpu)
        b->be->zero(b->be, b->kv_pool->pages[0], b->kv_pool->n_pages * b->kv_pool->layout.page_bytes);
    rf_random random = {1};
    for (int i = 0; i < n_tokens; i++)
        b->tokens[i] = rf_random_below(&random, b->model->config.n_vocab);
    return true;
}

/* Runs `n_tokens` through the model, `step_rows` at a time. A step computes logits if it is the last, or a single
 * token. */
static bool time_steps(bench *b, rf_seq *seq, int n_tokens, int step_rows, double *tok_s, rf_error *err)
{
    double start_ms = rf_now_ms();
    for (int left = n_tokens, n; left > 0; left -= n) {
        n = RF_MIN(left, step_rows);
        rf_batch_item item = {seq, b->tokens + seq->n_tokens, n, .n_logits = n == left || n == 1,
                              .logits = b->logits.data};
        if (!rf_forward(b->runner, &item, 1, NULL, err))
            return false;
    }
    *tok_s = n_tokens ? 1000.0 * n_tokens / (rf_now_ms() - start_ms) : 0;
    return true;
}

static bool sample_greedily(void *context, int i, float *logits, rf_token *token)
{
    (void)i;
    bench *b = context;
    rf_logits_scan(&b->row, logits, b->model->config.n_vocab);
    *token = b->text[b->n_text++] = rf_logits_best(&b->row);
    return true;
}

/* Times speculative decoding. The last step is not shortened, so that every step drafts the same number of tokens. */
static bool time_speculation(bench *b, int n_prompt, int n_generate, double *figures, rf_error *err)
{
    rf_decode_context decoder = {&b->proposers.controller, b->runner,       b->logits.data,
                                 b->model->config.n_vocab, sample_greedily, b};
    b->speculation = (rf_speculation){0};
    b->n_text = n_prompt + 1;
    memcpy(b->text, b->tokens, b->n_text * sizeof *b->text);
    rf_seq *seq = rf_seq_new(b->kv_pool, err);
    bool ok = seq && time_steps(b, seq, n_prompt, b->prefill_rows, &figures[PREFILL], err);
    double start_ms = rf_now_ms();
    while (ok && seq->n_tokens < n_prompt + n_generate) {
        rf_decode_slot slot = {&b->speculation, seq, b->text,
                               .n_left = RF_EXACT_ROWS + n_prompt + n_generate - b->n_text};
        ok = rf_seq_reserve(seq, RF_EXACT_ROWS, err) && rf_decode_step(&decoder, &slot, 1, err);
    }
    double seconds = (rf_now_ms() - start_ms) / 1000;
    figures[PLAIN] = figures[DECODE];
    figures[DECODE] = (b->n_text - n_prompt - 1) / seconds;
    figures[ROUND_STEPS] = figures[PLAIN] * seconds / RF_MAX(b->speculation.n_steps, 1);
    rf_controller_end_reply(&b->proposers.controller, &b->speculation);
    rf_seq_free(seq);
    return ok;
}

static bool run_once(bench *b, int n_prompt, int n_generate, double *figures, rf_error *err)
{
    rf_seq *seq = rf_seq_new(b->kv_pool, err);
    bool ok = seq && time_steps(b, seq, n_prompt, b->prefill_rows, &figures[PREFILL], err) &&
              time_steps(b, seq, n_generate, 1, &figures[DECODE], err);
    rf_seq_free(seq);
    if (ok) /* as an idle server does */
        rf_rebalance_experts(b->model, INFINITY);
    if (ok && b->speculates && n_generate)
        ok = time_speculation(b, n_prompt, n_generate, figures, err);
    return ok;
}

static int compare_rates(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double runs[][N_FIGURES], int n, int figure)
{
    double rates[MAX_REPEATS];
    for (int i = 0; i < n; i++)
        rates[i] = runs[i][figure];
    qsort(rates, n, sizeof *rates, compare_rates);
    return (rates[(n - 1) / 2] + rates[n / 2]) / 2;
}

static void print_speculation(const bench *b, const double *figures)
{
    rf_buf draft_stats = {0};
    rf_draft_stats_describe(&draft_stats, b->speculation.draft_stats);
    printf("that is %.2f times the plain %.1f tok/s; a round took %.2f plain steps%s\n",
           figures[DECODE] / figures[PLAIN], figures[PLAIN], figures[ROUND_STEPS], rf_buf_str(&draft_stats).p);
    rf_buf_free(&draft_stats);
}

static json_t *speculation_json(const bench *b, const double *figures)
{
    return json_pack("{s:f, s:f, s:o}", "plain_decode_tok_s", figures[PLAIN], "round_steps", figures[ROUND_STEPS],
                     "speculation", rf_draft_stats_json(b->speculation.draft_stats));
}

static bool print_rates(const bench *b, const rf_config *config, const double *figures, rf_error *err)
{
    double prefill = figures[PREFILL], decode = figures[DECODE];
    if (!config->json) {
        printf("%s on %s (%s)\nprefill %8d tokens %10.1f tok/s\ndecode  %8d tokens %10.1f tok/s\n", b->model->name,
               b->be->name, b->be->device, config->n_prompt, prefill, config->n_generate, decode);
        if (figures[PLAIN])
            print_speculation(b, figures);
        return true;
    }
    json_t *result =
        json_pack("{s:o, s:s, s:s, s:i, s:i, s:f, s:f}", "model", rf_json_string(rf_cstr(b->model->name)), "backend",
                  b->be->name, "device", b->be->device, "prompt_tokens", config->n_prompt, "generated_tokens",
                  config->n_generate, "prefill_tok_s", prefill, "decode_tok_s", decode);
    if (!result || (figures[PLAIN] && json_object_update_new(result, speculation_json(b, figures)) != 0)) {
        json_decref(result);
        return rf_fail_memory(err);
    }
    bool ok = true;
    if (json_dumpf(result, stdout, JSON_REAL_PRECISION(6)) != 0 && !ferror(stdout)) /* main reports a failed write */
        ok = rf_fail_memory(err);
    putchar('\n');
    json_decref(result);
    return ok;
}

bool rf_command_bench(const rf_config *config, rf_error *err)
{
    bench b = {0};
    double runs[MAX_REPEATS][N_FIGURES] = {0}, figures[N_FIGURES];
    bool ok = set_up(&b, config, err);
    if (ok) { /* a GPU picks its kernels by the step's size, so it warms up on a whole step */
        int n_warm = b.be->on_gpu ? RF_MIN(config->n_prompt, b.prefill_rows) : WARM_UP_TOKENS;
        ok = run_once(&b, n_warm, config->n_generate > 0, figures, err);
    }
    for (int i = 0; ok && i < config->n_repeats; i++)
        ok = run_once(&b, config->n_prompt, config->n_generate, runs[i], err);
    for (int figure = 0; figure < N_FIGURES; figure++)
        figures[figure] = median(runs, config->n_repeats, figure);
    ok = ok && print_rates(&b, config, figures, err);

    rf_proposers_close(&b.proposers);
    rf_logits_free(&b.row);
    free(b.text);
    rf_pinned_free(&b.logits);
    free(b.tokens);
    rf_runner_free(b.runner);
    rf_kv_pool_free(b.kv_pool);
    rf_model_close(b.model);
    rf_devices_close(&b.devices);
    return ok;
}
