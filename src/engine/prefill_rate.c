#include "engine/prefill_rate.h"

#include "base/macros.h"
#include "os/clock.h"

enum { CPU_MIN_ROWS = 32, GPU_MIN_ROWS = 256, ENOUGH_MS = 40, WINDOW_TOKENS = 4096 };

static bool time_step(rf_runner *runner, rf_kv_pool *kv_pool, const rf_token *tokens, int n_rows, double *ms,
                      rf_error *err)
{
    rf_seq *seq = rf_seq_new(kv_pool, err);
    double start_ms = rf_now_ms();
    bool ok = seq && rf_forward(runner, &(rf_batch_item){seq, tokens, .n_tokens = n_rows}, 1, NULL, err);
    *ms = rf_now_ms() - start_ms;
    rf_seq_free(seq);
    return ok;
}

/* Times larger and larger steps until one takes ENOUGH_MS. Each size is run twice, since the first run pays for
 * allocation and for paging the weights in. */
static bool time_steps(rf_prefill_rate *rate, rf_runner *runner, rf_kv_pool *kv_pool, const rf_token *tokens,
                       rf_error *err)
{
    for (int n_rows = rate->min_rows; rate->ms < ENOUGH_MS && rate->n_tokens < rate->max_rows; n_rows *= 4) {
        rate->n_tokens = RF_MIN(n_rows, rate->max_rows);
        for (int run = 0; run < 2; run++)
            if (!time_step(runner, kv_pool, tokens, rate->n_tokens, &rate->ms, err))
                return false;
    }
    return true;
}

bool rf_prefill_rate_measure(rf_prefill_rate *rate, const rf_model *model, rf_kv_pool *kv_pool, int max_rows,
                             rf_error *err)
{
    int min_rows = kv_pool->be->on_gpu ? GPU_MIN_ROWS : CPU_MIN_ROWS;
    if (rf_has_host_matrices(&model->weights.placement)) /* then a short step mostly waits for the bus */
        min_rows = RF_MAX(min_rows, max_rows / 4);
    *rate = (rf_prefill_rate){.min_rows = RF_MIN(min_rows, max_rows), .max_rows = max_rows};
    /* A step without logits skips most of its last layer. So one extra layer is run, and counted as a quarter. */
    int n_layers = model->config.n_layers - model->config.n_shared_kv_layers; /* such a step skips those that share */
    int n_sampled = RF_MAX(model->config.attention_interval, 2);
    rf_model sample = *model;
    memset(sample.draft_heads, 0, sizeof sample.draft_heads);
    sample.weights.n_layers = RF_MIN(n_sampled + 1, n_layers);

    rf_token *tokens = rf_alloc(max_rows, sizeof *tokens, err);
    for (int i = 0; tokens && i < max_rows; i++)
        tokens[i] = i % model->config.n_vocab;
    rf_runner *runner = tokens ? rf_runner_new(&sample, err) : NULL;
    bool ok = runner && time_steps(rate, runner, kv_pool, tokens, err);
    rate->ms = RF_MAX(rate->ms, 1e-3) * (n_layers - 0.75) / (sample.weights.n_layers - 0.75);
    rate->tok_s = rate->n_tokens * 1e3 / rate->ms;
    rf_runner_free(runner);
    free(tokens);
    return ok;
}

void rf_prefill_rate_assume(rf_prefill_rate *rate, double tok_s)
{
    rate->n_tokens = WINDOW_TOKENS;
    rate->ms = WINDOW_TOKENS * 1e3 / tok_s;
    rate->tok_s = tok_s;
}

void rf_prefill_rate_note(rf_prefill_rate *rate, int n_rows, double ms)
{
    if (n_rows < rate->min_rows)
        return;
    double decay = RF_MIN(1, WINDOW_TOKENS / rate->n_tokens);
    rate->n_tokens = rate->n_tokens * decay + n_rows;
    rate->ms = rate->ms * decay + ms;
    rate->tok_s = rate->n_tokens * 1e3 / rate->ms;
}

double rf_prefill_rate_tok_s(const rf_prefill_rate *rate)
{
    return rate->tok_s;
}

int rf_prefill_rate_rows(const rf_prefill_rate *rate, double ms)
{
    int n_rows = rate->max_rows;
    while (n_rows / 2 >= rate->min_rows && n_rows * rate->ms > ms * rate->n_tokens)
        n_rows /= 2;
    return n_rows;
}
