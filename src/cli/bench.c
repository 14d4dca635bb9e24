/* bench.c: `riffle bench` times the plain path: no cache, no compression, no sampling. */
#include <stdio.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/random.h"
#include "cli/commands.h"
#include "hub/hub.h"
#include "model/forward.h"

enum { MAX_REPEATS = 100, WARM_UP_TOKENS = 32 };

typedef struct {
    rf_backend *be;
    rf_model *model;
    rf_store *store;
    rf_runner *runner;
    rf_token *tokens;
    float *logits;
} bench;

static bool set_up(bench *b, const rf_config *config, rf_error *err)
{
    const rf_engine_config *e = &config->engine;
    int n_tokens = RF_MAX(config->n_prompt + config->n_generate, WARM_UP_TOKENS + 1);
    rf_path path;
    rf_store_layout layout;
    if (!rf_hub_resolve(e->model, &path, err) || !(b->model = rf_model_open(path.text, err)))
        return false;
    const rf_model_config *c = &b->model->config;
    if (config->n_prompt + config->n_generate > c->n_context)
        return rf_fail(err, RF_ERR_INPUT, "this model's context holds %d tokens; lower --prompt or --generate",
                       c->n_context);
    if (!(b->be = rf_backend_open(e->device, e->n_threads, err)))
        return false;
    rf_backend_take_shortcuts(b->be, e->shortcuts);
    if (!rf_store_layout_get(&layout, b->be, c, 0, e->k_type, e->v_type, err) ||
        !rf_model_place(b->model, b->be, (rf_placement){0}, err) ||
        !(b->store = rf_store_new(b->be, &layout, RF_CEIL_DIV(n_tokens, RF_PAGE_TOKENS), 1, err)) ||
        !(b->runner = rf_runner_new(b->model, err)) || !(b->tokens = rf_alloc(n_tokens, sizeof *b->tokens, err)) ||
        !(b->logits = rf_alloc(c->n_vocab, sizeof *b->logits, err)))
        return false;
    b->be->zero(b->be, b->store->pages, b->store->n_pages * layout.page_bytes); /* first touch is no part of a rate */
    rf_random random = {1};
    for (int i = 0; i < n_tokens; i++)
        b->tokens[i] = rf_random_below(&random, c->n_vocab);
    return true;
}

/* Feeds `n_tokens` in steps of `step_rows`. A step gives logits if it is the last, or a single token. */
static bool time_steps(bench *b, rf_seq *seq, int n_tokens, int step_rows, double *tok_s, rf_error *err)
{
    double start_ms = rf_now_ms();
    for (int left = n_tokens, n; left > 0; left -= n) {
        n = RF_MIN(left, step_rows);
        rf_feed feed = {seq, b->tokens + seq->n_tokens, n, .n_logits = n == left || n == 1, .logits = b->logits};
        if (!rf_forward(b->runner, &feed, 1, NULL, err))
            return false;
    }
    *tok_s = n_tokens ? 1000.0 * n_tokens / (rf_now_ms() - start_ms) : 0;
    return true;
}

static bool run_once(bench *b, int n_prompt, int n_generate, double *prefill, double *decode, rf_error *err)
{
    rf_seq *seq = rf_seq_new(b->store, err);
    bool ok = seq && time_steps(b, seq, n_prompt, b->be->prefill_rows, prefill, err) &&
              time_steps(b, seq, n_generate, 1, decode, err);
    rf_seq_free(seq);
    return ok;
}

static int compare_rates(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *rates, int n)
{
    qsort(rates, n, sizeof *rates, compare_rates);
    return (rates[(n - 1) / 2] + rates[n / 2]) / 2;
}

static bool print_rates(const bench *b, const rf_config *config, double prefill, double decode, rf_error *err)
{
    if (!config->json) {
        printf("%s on %s (%s)\nprefill %8d tokens %10.1f tok/s\ndecode  %8d tokens %10.1f tok/s\n", b->model->name,
               b->be->name, b->be->device, config->n_prompt, prefill, config->n_generate, decode);
        return true;
    }
    json_t *result =
        json_pack("{s:o, s:s, s:s, s:i, s:i, s:f, s:f}", "model", rf_json_string(rf_cstr(b->model->name)), "backend",
                  b->be->name, "device", b->be->device, "prompt_tokens", config->n_prompt, "generated_tokens",
                  config->n_generate, "prefill_tok_s", prefill, "decode_tok_s", decode);
    if (!result)
        return rf_fail_memory(err);
    json_dumpf(result, stdout, JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(result);
    return true;
}

bool rf_command_bench(const rf_config *config, rf_error *err)
{
    bench b = {0};
    double prefill[MAX_REPEATS], decode[MAX_REPEATS];
    bool ok = set_up(&b, config, err);
    if (ok) { /* a card picks its kernels by the step's size, so it warms up on a whole step */
        int n_warm = b.be->on_card ? RF_MIN(config->n_prompt, b.be->prefill_rows) : WARM_UP_TOKENS;
        ok = run_once(&b, n_warm, config->n_generate > 0, prefill, decode, err);
    }
    for (int i = 0; ok && i < config->n_repeats; i++)
        ok = run_once(&b, config->n_prompt, config->n_generate, &prefill[i], &decode[i], err);
    ok = ok && print_rates(&b, config, median(prefill, config->n_repeats), median(decode, config->n_repeats), err);

    free(b.logits);
    free(b.tokens);
    rf_runner_free(b.runner);
    rf_store_free(b.store);
    rf_model_close(b.model);
    if (b.be)
        b.be->close(b.be);
    return ok;
}
