/* Opens, loads and times the scorer's models. score.c runs them. */
#include "compress/scorer.h"

#include "base/log.h"
#include "base/macros.h"
#include "compress/scorer_internal.h"
#include "compress/signals/calibration_text.h"
#include "net/fetch.h"

enum { ASSUMED_TOKENS = 4096, SAMPLE_NOTE_TOKENS = 24, CPU_SAMPLE_NOTES = 10 };

const char *rf_signal_name(rf_signal signal)
{
    static const char *const names[RF_N_SIGNALS] = {"words", "drafter", "reranker"};
    return names[signal];
}

static bool open_drafter(rf_scorer *scorer, const char *path, rf_error *err)
{
    if (rf_is_url(path)) {
        scorer->remote = rf_remote_new(path, err);
        return scorer->remote != NULL;
    }
    scorer->drafter = rf_scoring_model_open(path, scorer->be, err);
    if (!scorer->drafter)
        return false;
    if (!rf_heads_depth(&scorer->drafter->model->config))
        return rf_fail(err, RF_ERR_UNSUPPORTED, "%s has no full attention to score with; name another --drafter", path);
    scorer->signals |= RF_SIGNAL(RF_DRAFTER);
    return true;
}

static bool open_reranker(rf_scorer *scorer, const rf_scorer_config *config, rf_error *err)
{
    scorer->reranker = rf_reranker_open(config->reranker, config->multilingual_reranker, scorer->be, err);
    if (!scorer->reranker)
        return false;
    scorer->signals |= RF_SIGNAL(RF_RERANKER);
    return true;
}

rf_scorer *rf_scorer_open(const rf_scorer_config *config, rf_backend *be, rf_error *err)
{
    rf_scorer *scorer = rf_alloc(1, sizeof *scorer, err);
    if (!scorer)
        return NULL;
    *scorer = (rf_scorer){be, config->host, .signals = RF_SIGNAL(RF_WORDS)};
    scorer->cache_dir = config->cache_dir ? strdup(config->cache_dir) : NULL;
    if (config->cache_dir && !scorer->cache_dir) {
        free(scorer);
        (void)rf_fail_memory(err);
        return NULL;
    }
    pthread_mutex_init(&scorer->cost_lock, NULL);
    rf_error problem;
    if (config->drafter && !open_drafter(scorer, config->drafter, &problem))
        scorer->problems[RF_DRAFTER] = problem;
    if (config->reranker && !open_reranker(scorer, config, &problem))
        scorer->problems[RF_RERANKER] = problem;
    scorer->profile = rf_profile_load(scorer->cache_dir, rf_scorer_drafter(scorer));
    return scorer;
}

void rf_scorer_close(rf_scorer *scorer)
{
    if (!scorer)
        return;
    rf_scoring_model_close(scorer->drafter);
    rf_reranker_close(scorer->reranker);
    rf_remote_free(scorer->remote);
    pthread_mutex_destroy(&scorer->cost_lock);
    free(scorer->cache_dir);
    free(scorer);
}

const rf_model *rf_scorer_drafter(const rf_scorer *scorer)
{
    return rf_signals_have(scorer->signals, RF_DRAFTER) ? scorer->drafter->model : NULL;
}

rf_reranker *rf_scorer_reranker(const rf_scorer *scorer)
{
    return rf_signals_have(scorer->signals, RF_RERANKER) ? scorer->reranker : NULL;
}

const rf_error *rf_scorer_problem(const rf_scorer *scorer, rf_signal signal)
{
    return scorer->problems[signal].code ? &scorer->problems[signal] : NULL;
}

rf_signals rf_scorer_signals(const rf_scorer *scorer)
{
    return scorer->signals | (scorer->remote ? RF_SIGNAL(RF_DRAFTER) : 0);
}

/* Every model's size includes at least this much workspace, but a back end has only one. */
static size_t least_workspace_bytes(const rf_scorer *scorer)
{
    enum { FEW_ROWS = 128 };
    return scorer->be->workspace_bytes(scorer->be, &(rf_max_shapes){.n_rows = FEW_ROWS,
                                                                    .hidden_size = 1,
                                                                    .n_heads = 1,
                                                                    .n_kv_heads = 1,
                                                                    .head_dim = 2,
                                                                    .n_context = 1,
                                                                    .gqa_group = 1});
}

static size_t bytes_beyond_workspace(const rf_scorer *scorer, rf_backend *host)
{
    size_t n_bytes = 0, shared_bytes = least_workspace_bytes(scorer);
    if (rf_signals_have(scorer->signals, RF_RERANKER))
        n_bytes += rf_reranker_bytes(scorer->reranker, shared_bytes);
    const rf_model *drafter = rf_scorer_drafter(scorer);
    if (!drafter)
        return n_bytes;
    int n_layers = rf_probe_layers(rf_scorer_heads(scorer));
    n_layers = n_layers ? n_layers : rf_heads_depth(&drafter->config);
    return n_bytes + rf_scoring_model_bytes(scorer->drafter, host, n_layers, RF_MAX_HEADS) - shared_bytes;
}

size_t rf_scorer_bytes(const rf_scorer *scorer)
{
    size_t n_bytes = bytes_beyond_workspace(scorer, NULL);
    return n_bytes ? n_bytes + least_workspace_bytes(scorer) : 0;
}

size_t rf_scorer_swapped_bytes(const rf_scorer *scorer)
{
    return bytes_beyond_workspace(scorer, scorer->host);
}

static void set_memory(rf_scorer *scorer, rf_scorer_memory memory)
{
    scorer->memory = memory;
    if (scorer->drafter)
        rf_scoring_model_use_host(scorer->drafter, memory.is_swapped ? scorer->host : NULL);
}

bool rf_scorer_place(rf_scorer *scorer, rf_signal signal, int n_layers, rf_error *err)
{
    if (signal == RF_DRAFTER)
        return rf_scoring_model_place(scorer->drafter, n_layers,
                                      scorer->memory.is_swapped ? 0 : scorer->memory.window_bytes, err);
    return signal != RF_RERANKER || rf_reranker_place(scorer->reranker, err);
}

void rf_scorer_park(rf_scorer *scorer, rf_signal signal)
{
    if (signal == RF_DRAFTER)
        rf_scoring_model_park(scorer->drafter);
    if (signal == RF_RERANKER)
        rf_reranker_park(scorer->reranker);
    if (signal != RF_WORDS)
        scorer->be->trim(scorer->be);
}

static void drop_signal(rf_scorer *scorer, rf_signal signal, const rf_error *problem)
{
    rf_scorer_park(scorer, signal);
    scorer->signals &= ~RF_SIGNAL(signal);
    scorer->problems[signal] = *problem;
}

static void place_resident_models(rf_scorer *scorer, int n_layers)
{
    rf_error problem;
    for (rf_signal signal = 0; signal < RF_N_SIGNALS && !scorer->memory.is_swapped; signal++)
        if (rf_signals_have(scorer->signals, signal) && !rf_scorer_place(scorer, signal, n_layers, &problem))
            drop_signal(scorer, signal, &problem);
}

void rf_scorer_note_cost(rf_scorer *scorer, rf_signal signal, double ms, double n_tokens, double placing_ms)
{
    rf_signal_cost *cost = &scorer->costs[signal];
    pthread_mutex_lock(&scorer->cost_lock);
    cost->ms = cost->ms / 2 + ms;
    cost->n_tokens = cost->n_tokens / 2 + n_tokens;
    cost->ms_per_token = cost->ms / RF_MAX(cost->n_tokens, 1);
    cost->placing_ms = placing_ms;
    pthread_mutex_unlock(&scorer->cost_lock);
}

bool rf_scorer_is_remote(const rf_scorer *scorer, rf_signals signals)
{
    return scorer->remote && rf_signals_have(signals, RF_DRAFTER);
}

double rf_scorer_cost_ms(const rf_scorer *scorer, rf_signals signals, int n_tokens)
{
    double ms = 0;
    signals = rf_scorer_is_remote(scorer, signals) ? RF_SIGNAL(RF_DRAFTER) : signals & scorer->signals;
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        if (rf_signals_have(signals, signal))
            ms += scorer->costs[signal].placing_ms + scorer->costs[signal].ms_per_token * n_tokens;
    return ms;
}

void rf_scorer_assume(rf_scorer *scorer, rf_signal signal, double tok_s)
{
    rf_signal_cost *cost = &scorer->costs[signal];
    cost->ms = cost->n_tokens = 0;
    rf_scorer_note_cost(scorer, signal, ASSUMED_TOKENS * 1e3 / tok_s, ASSUMED_TOKENS, cost->placing_ms);
}

uint64_t rf_scorer_signature(const rf_scorer *scorer, rf_signal signal)
{
    if (!rf_signals_have(scorer->signals, signal))
        return 0;
    if (signal == RF_DRAFTER)
        return rf_scorer_drafter(scorer)->fingerprint + rf_probe_layers(rf_scorer_heads(scorer));
    return signal == RF_RERANKER ? rf_reranker_signature(scorer->reranker) : 1;
}

static void calibrate(rf_scorer *scorer, const rf_model *drafter)
{
    rf_error problem;
    rf_log("finding the attention heads of %s that look at evidence; this is done once", drafter->name);
    if (!rf_heads_find(&scorer->profile.heads, scorer->drafter, &problem))
        drop_signal(scorer, RF_DRAFTER, &problem);
    else if (scorer->cache_dir && !rf_profile_save(&scorer->profile, scorer->cache_dir, drafter, &problem))
        rf_warn("the heads will have to be found again at the next start: %s", problem.message);
}

/* A GPU reaches its full speed only with full batches, and after a warm-up run. */
static void time_signals(rf_scorer *scorer)
{
    bool on_gpu = scorer->be->on_gpu;
    int n_notes = on_gpu ? 2 * scorer->be->prefill_rows / SAMPLE_NOTE_TOKENS : CPU_SAMPLE_NOTES;
    for (uint64_t round = 0; round <= on_gpu; round++) {
        rf_buf text = {0};
        for (int n = 0; n < n_notes; n += RF_CALIBRATION_NOTES)
            rf_calibration_text(&text, round << 32 | (uint64_t)n, RF_MIN(n_notes - n, RF_CALIBRATION_NOTES));
        memset(scorer->costs, 0, sizeof scorer->costs);
        rf_score_job job = {rf_buf_str(&text), rf_calibration_question(0), .signals = scorer->signals};
        rf_scores_free(rf_score(scorer, &job, &(rf_error){0}));
        rf_buf_free(&text);
    }
}

static void time_remote(rf_scorer *scorer)
{
    rf_buf text = {0};
    rf_calibration_text(&text, 0, RF_CALIBRATION_NOTES);
    rf_score_job job = {rf_buf_str(&text), rf_calibration_question(0), .signals = RF_SIGNAL(RF_DRAFTER)};
    rf_scores *scores = rf_score(scorer, &job, &(rf_error){0});
    if (scores && scores->problems[RF_DRAFTER].code)
        rf_warn("the remote drafter failed its first scoring: %s", scores->problems[RF_DRAFTER].message);
    rf_scores_free(scores);
    rf_buf_free(&text);
}

rf_scorer_memory rf_scorer_memory_alone(rf_backend *be)
{
    size_t spare_bytes = be->available_bytes(be) / 8;
    return (rf_scorer_memory){.window_bytes = RF_MIN(spare_bytes, 512 * RF_MIB)};
}

void rf_scorer_start(rf_scorer *scorer, rf_scorer_memory memory)
{
    const rf_model *drafter = rf_scorer_drafter(scorer);
    set_memory(scorer, memory);
    if (drafter && !scorer->profile.heads.n_heads)
        calibrate(scorer, drafter);
    if (rf_scorer_drafter(scorer) && rf_heads_trust(&scorer->profile.heads) < 0.5f)
        rf_warn("the attention of %s hardly follows a question, so it counts for little; try another --drafter",
                drafter->name);
    place_resident_models(scorer, rf_probe_layers(rf_scorer_heads(scorer)));
    time_signals(scorer);
    if (scorer->remote)
        time_remote(scorer);
}

static void park_all(rf_scorer *scorer)
{
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        if (rf_signals_have(scorer->signals, signal))
            rf_scorer_park(scorer, signal);
}

rf_scorer_memory rf_scorer_move(rf_scorer *scorer, rf_scorer_memory memory)
{
    int n_layers = rf_probe_layers(rf_scorer_heads(scorer));
    park_all(scorer);
    set_memory(scorer, memory);
    for (rf_signal signal = 0; signal < RF_N_SIGNALS && !scorer->memory.is_swapped; signal++) {
        rf_error problem;
        if (!rf_signals_have(scorer->signals, signal) || rf_scorer_place(scorer, signal, n_layers, &problem)) {
            scorer->costs[signal].placing_ms = 0;
            continue;
        }
        rf_warn("the %s will be loaded only while it scores: %s", rf_signal_name(signal), problem.message);
        park_all(scorer);
        set_memory(scorer, (rf_scorer_memory){.is_swapped = true});
    }
    return scorer->memory;
}
