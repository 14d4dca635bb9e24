#include "tune/benchmark.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "backend/kv_codec.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/random.h"
#include "compress/signals/calibration_text.h"
#include "net/fetch.h"
#include "os/clock.h"
#include "os/machine.h"
#include "os/sensors.h"
#include "plan/cost.h"
#include "speculate/costs.h"

enum { N_RUNS = 3, PREFILL_MS = 6000, SCORING_MS = 2000, MIN_TOKENS = 256, MAX_TOKENS = 16384 };
enum { SAMPLE_PAGE_TOKENS = 560 }; /* the approximate length of RF_CALIBRATION_NOTES notes */

typedef struct {
    rf_instance *instance;
    const rf_engine_config *config;
    rf_backend *be;
    rf_heat heat_before; /* at the start of the current measurement */
    json_t *results;     /* NULL once memory has run out */
} benchmark;

typedef struct {
    double of[N_RUNS];
} runs;

typedef struct {
    double min, median, max;
} summary;

rf_benchmark_label rf_benchmark_scoring_name(rf_signal signal)
{
    rf_benchmark_label name;
    snprintf(name.text, sizeof name.text, "scoring_%s", rf_signal_name(signal));
    return name;
}

rf_benchmark_label rf_benchmark_draft_length_name(int length)
{
    rf_benchmark_label name;
    snprintf(name.text, sizeof name.text, "draft_width_%d", length);
    return name;
}

static rf_benchmark_label hex(uint64_t value)
{
    rf_benchmark_label label;
    snprintf(label.text, sizeof label.text, "%016" PRIx64, value);
    return label;
}

rf_benchmark_label rf_benchmark_signature(const rf_scorer *scorer, rf_signal signal)
{
    return hex(rf_scorer_signature(scorer, signal));
}

static summary summarise(runs r)
{
    _Static_assert(N_RUNS == 3, "the median is the one that is neither least nor greatest");
    double low = fmin(r.of[0], r.of[1]), high = fmax(r.of[0], r.of[1]);
    return (summary){fmin(low, r.of[2]), fmax(low, fmin(high, r.of[2])), fmax(high, r.of[2])};
}

static rf_heat heat_now(const benchmark *b)
{
    return b->be->on_gpu ? rf_gpu_heat() : rf_processor_heat("");
}

static json_t *number(double value) /* null unless it is finite */
{
    return isfinite(value) ? json_real(value) : json_null();
}

/* The conditions of the measurement that has just ended. Takes ownership of `files`. */
static json_t *describe_conditions(const benchmark *b, json_t *files, int n_tokens, const char *method)
{
    const rf_kv_pool_layout *kv = &b->instance->scheduler.kv_pool->layout;
    rf_heat before = b->heat_before, after = heat_now(b);
    double load = rf_machine_load(), throttling = after.throttling - before.throttling;
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&(time_t){time(NULL)}, &(struct tm){0}));
    json_t *hardware = json_pack("{s:s, s:s, s:o, s:i}", "backend", b->be->name, "device", b->be->device, "processor",
                                 rf_json_string(rf_cstr(rf_machine_processor().text)), "cores", rf_machine_cores());
    return json_pack("{s:o, s:o, s:i, s:s, s:[ss], s:[oo], s:o, s:o, s:s, s:s}", "files", files, "hardware", hardware,
                     "context", n_tokens, "cache", "cold", "cache_types", rf_kv_type_name(kv->k_type),
                     rf_kv_type_name(kv->v_type), "celsius", number(before.celsius), number(after.celsius), "throttled",
                     isnan(throttling) ? json_null() : json_boolean(throttling > 0), "load_average", number(load),
                     "method", method, "date", date);
}

/* Adds a result. Takes ownership of `conditions`. */
static void record(benchmark *b, const char *name, const char *unit, summary values, json_t *conditions)
{
    b->results = rf_json_with(b->results, name,
                              json_pack("{s:s, s:o, s:o, s:o, s:i, s:o}", "unit", unit, "median", number(values.median),
                                        "min", number(values.min), "max", number(values.max), "runs", N_RUNS,
                                        "conditions", conditions));
}

static json_t *target_files(const benchmark *b)
{
    return json_pack("{s:o, s:s}", "model", rf_json_string(rf_cstr(b->config->model)), "fingerprint",
                     hex(b->instance->scheduler.model->fingerprint).text);
}

/* Adds the name of the signal's model to `files`, if it has one. */
static json_t *with_scorer(json_t *files, const benchmark *b, rf_signal signal)
{
    const char *names[RF_N_SIGNALS] = {[RF_DRAFTER] = b->config->drafter, [RF_RERANKER] = b->config->reranker};
    const char *name = names[signal];
    rf_peer peer;
    if (name && rf_is_url(name)) /* it may contain a password, which rf_peer removes */
        name = rf_peer_init(&peer, name, NULL, &(rf_error){0}) ? peer.url : NULL;
    return name ? rf_json_with(files, rf_signal_name(signal), rf_json_string(rf_cstr(name))) : files;
}

/* The largest power of two of tokens that takes at most `ms`, from MIN_TOKENS to MAX_TOKENS. */
static int tokens_for(double ms, double tok_s)
{
    int n_tokens = MAX_TOKENS;
    while (n_tokens > MIN_TOKENS && n_tokens > ms / 1000 * tok_s)
        n_tokens /= 2;
    return n_tokens;
}

/* Each seed gives a new text, which is not in the window cache. */
static bool time_scoring(benchmark *b, rf_signal signal, uint64_t seed, int *n_tokens, double *tok_s, rf_error *err)
{
    rf_scorer *scorer = b->instance->runtime->scorer;
    rf_buf text = {0};
    for (int page = 0; page < RF_CEIL_DIV(*n_tokens, SAMPLE_PAGE_TOKENS); page++)
        rf_calibration_text(&text, seed << 32 | (uint64_t)page, RF_CALIBRATION_NOTES);
    rf_score_job job = {rf_buf_str(&text), rf_calibration_question(0), RF_SIGNAL(signal),
                        .counter = b->instance->scheduler.model->tokenizer};
    double start_ms = rf_now_ms();
    rf_scores *scores = rf_buf_check(&text, err) ? rf_score(scorer, &job, err) : NULL;
    double ms = rf_now_ms() - start_ms - rf_scorer_cost_ms(scorer, job.signals, 0); /* less the time to swap it in */
    bool ok = scores && !scores->problems[signal].code;
    if (ok) {
        *n_tokens = scores->n_tokens;
        *tok_s = *n_tokens * 1e3 / RF_MAX(ms, 1e-3);
    } else if (scores) {
        *err = scores->problems[signal];
    }
    rf_scores_free(scores);
    rf_buf_free(&text);
    return ok || rf_fail_in(err, "the %s", rf_signal_name(signal));
}

static bool measure_signal(benchmark *b, rf_signal signal, rf_error *err)
{
    rf_scorer *scorer = b->instance->runtime->scorer;
    double estimate_ms =
        rf_scorer_cost_ms(scorer, RF_SIGNAL(signal), 1000) - rf_scorer_cost_ms(scorer, RF_SIGNAL(signal), 0);
    int n_wanted = tokens_for(SCORING_MS, 1e6 / estimate_ms), n_tokens = 0;
    runs tok_s;
    rf_log("timing the %s signal", rf_signal_name(signal));
    b->heat_before = heat_now(b);
    for (int run = 0; run < N_RUNS; run++) {
        n_tokens = n_wanted;
        if (!time_scoring(b, signal, 100 + signal * N_RUNS + run, &n_tokens, &tok_s.of[run], err))
            return false;
    }
    rf_scorer_assume(scorer, signal, summarise(tok_s).median);
    json_t *conditions =
        describe_conditions(b, with_scorer(target_files(b), b, signal), n_tokens,
                            "this signal alone, on made-up notes in a new order, counted in the model's tokens");
    record(b, rf_benchmark_scoring_name(signal).text, "tok/s", summarise(tok_s),
           rf_json_with(conditions, "signature", json_string(rf_benchmark_signature(scorer, signal).text)));
    return true;
}

/* A remote scoring model is not measured, since its rate is another machine's. */
static bool measure_scoring(benchmark *b, rf_error *err)
{
    rf_signals signals = rf_scorer_signals(b->instance->runtime->scorer);
    if (b->config->drafter && rf_is_url(b->config->drafter))
        signals &= ~RF_SIGNAL(RF_DRAFTER);
    rf_runner_trim(b->instance->scheduler.runner); /* a swapped scorer needs the scratch's memory */
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        if (signals & RF_SIGNAL(signal) && !measure_signal(b, signal, err))
            return false;
    return true;
}

static bool time_prefill(rf_scheduler *scheduler, const rf_token *tokens, int n_tokens, double *tok_s, rf_error *err)
{
    rf_seq *seq = rf_seq_new(scheduler->kv_pool, err);
    bool ok = seq != NULL;
    double start_ms = rf_now_ms();
    while (ok && seq->n_tokens < n_tokens) {
        int n = RF_MIN(n_tokens - seq->n_tokens, scheduler->prefill_rate.max_rows);
        n = RF_MAX(rf_seq_count_fitting(seq, n), 1); /* with none, the step reports the full pool */
        rf_batch_item item = {seq, tokens + seq->n_tokens, n, seq->n_tokens + n == n_tokens,
                              .logits = scheduler->logits};
        ok = rf_forward(scheduler->runner, &item, 1, NULL, err);
    }
    *tok_s = n_tokens * 1e3 / RF_MAX(rf_now_ms() - start_ms, 1e-3);
    rf_seq_free(seq);
    return ok;
}

static void record_break_even(benchmark *b, summary prefill, int n_prefilled)
{
    const rf_planner *planner = b->instance->planner;
    const rf_plan_config *plan = &b->config->plan;
    int n_tokens[] = {rf_cost_break_even(planner, prefill.min), rf_cost_break_even(planner, prefill.median),
                      rf_cost_break_even(planner, prefill.max)};
    runs found;
    for (int i = 0; i < N_RUNS; i++)
        found.of[i] = n_tokens[i] ? n_tokens[i] : INFINITY;

    rf_buf method = {0};
    json_t *files = target_files(b);
    rf_signals signals = rf_cost_signals(planner, prefill.median, n_tokens[1] ? n_tokens[1] : plan->max_prompt);
    rf_buf_printf(&method, "from the rates: the fewest new tokens on which %g s is saved, scoring with",
                  plan->min_saving);
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        if (signals & RF_SIGNAL(signal)) {
            rf_buf_printf(&method, "%s %s", signal == RF_WORDS ? "" : " +", rf_signal_name(signal));
            files = with_scorer(files, b, signal);
        }
    record(b, "compression_pays_from", "tokens", summarise(found),
           describe_conditions(b, files, n_prefilled, method.failure ? NULL : method.p));
    rf_buf_free(&method);
}

static bool measure_prefill(benchmark *b, rf_error *err)
{
    rf_scheduler *scheduler = &b->instance->scheduler;
    int n_room = b->instance->memory.n_context;
    int n_tokens = RF_MIN(tokens_for(PREFILL_MS, rf_prefill_rate_tok_s(&scheduler->prefill_rate)), n_room);
    rf_token *tokens = rf_alloc(n_tokens, sizeof *tokens, err);
    rf_random random = {1};
    for (int i = 0; tokens && i < n_tokens; i++)
        tokens[i] = rf_random_below(&random, scheduler->model->config.n_vocab);

    rf_log("timing prefill");
    runs tok_s;
    int n_warm = RF_MIN(n_tokens, b->be->on_gpu ? scheduler->prefill_rate.max_rows : scheduler->prefill_rate.min_rows);
    bool ok = tokens && time_prefill(scheduler, tokens, n_warm, tok_s.of, err);
    b->heat_before = heat_now(b);
    for (int run = 0; ok && run < N_RUNS; run++)
        ok = time_prefill(scheduler, tokens, n_tokens, &tok_s.of[run], err);
    free(tokens);
    if (!ok)
        return false;
    record(b, "prefill", "tok/s", summarise(tok_s),
           describe_conditions(b, target_files(b), n_tokens,
                               "a prompt of random tokens, in the server's steps, after a warm-up"));
    record_break_even(b, summarise(tok_s), n_tokens);
    return true;
}

static bool measure_draft_lengths(benchmark *b, rf_error *err)
{
    rf_scheduler *scheduler = &b->instance->scheduler;
    rf_step_costs costs[N_RUNS];
    rf_log("timing each draft length");
    rf_runner_trim(scheduler->runner);
    b->heat_before = heat_now(b);
    for (int run = 0; run < N_RUNS; run++)
        if (!rf_step_costs_measure(&costs[run], scheduler->model, scheduler->kv_pool, err))
            return false;
    json_t *conditions =
        describe_conditions(b, target_files(b), 0,
                            "one step that checks so many drafted tokens, without the drafting; the better of two "
                            "in each run; some widths above 5 are interpolated");
    for (int length = 0; length < RF_EXACT_ROWS; length++) {
        runs ms;
        for (int run = 0; run < N_RUNS; run++)
            ms.of[run] = costs[run].ms[length];
        record(b, rf_benchmark_draft_length_name(length).text, "ms", summarise(ms), json_incref(conditions));
    }
    json_decref(conditions);
    return true;
}

json_t *rf_benchmark_run(rf_instance *instance, const rf_engine_config *config, rf_error *err)
{
    benchmark b = {instance, config, instance->runtime->be, .results = json_object()};
    if (measure_scoring(&b, err) && measure_prefill(&b, err) && measure_draft_lengths(&b, err) &&
        (b.results || rf_fail_memory(err)))
        return b.results;
    json_decref(b.results);
    return NULL;
}
