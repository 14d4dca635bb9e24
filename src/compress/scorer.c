#include "compress/scorer.h"

#include <pthread.h>

#include "base/clock.h"
#include "base/fetch.h"
#include "base/log.h"
#include "base/macros.h"
#include "compress/question.h"
#include "compress/reranker.h"
#include "compress/sample.h"
#include "compress/scorer_parts.h"
#include "compress/select.h"

enum {
    ASSUMED_TOKENS = 4096,
    BYTES_PER_TOKEN = 4,
    SAMPLE_NOTE_TOKENS = 24,
    CPU_SAMPLE_NOTES = 10,
    SHORTLIST_TOKENS = 3500
};

/* The smaller the budget, the more a short passage is worth beside a long one. */
static const float HASTY_BREVITY = 1.2f;

const char *rf_signal_name(rf_signal signal)
{
    static const char *const names[RF_N_SIGNALS] = {"words", "drafter", "reranker"};
    return names[signal];
}

static bool has(rf_signals signals, rf_signal signal)
{
    return signals & RF_SIGNAL(signal);
}

static bool open_drafter(rf_scorer *scorer, const char *path, rf_error *err)
{
    if (!(scorer->drafter = rf_drafter_open(path, scorer->be, err)))
        return false;
    return rf_heads_depth(&rf_drafter_model(scorer->drafter)->config) ||
           rf_fail(err, RF_ERR_UNSUPPORTED, "%s has no attention to score with; name another --drafter", path);
}

rf_scorer *rf_scorer_open(const rf_scorer_config *config, rf_backend *be, rf_error *err)
{
    rf_scorer *scorer = rf_alloc(1, sizeof *scorer, err);
    if (!scorer)
        return NULL;
    *scorer = (rf_scorer){be, .signals = RF_SIGNAL(RF_WORDS)};
    if (config->cache_dir && !(scorer->cache_dir = strdup(config->cache_dir))) {
        free(scorer);
        (void)rf_fail_memory(err);
        return NULL;
    }
    rf_error problem;
    if (config->drafter && rf_is_url(config->drafter))
        scorer->remote = rf_remote_new(config->drafter, &scorer->problems[RF_DRAFTER]);
    else if (config->drafter && open_drafter(scorer, config->drafter, &problem))
        scorer->signals |= RF_SIGNAL(RF_DRAFTER);
    else if (config->drafter)
        scorer->problems[RF_DRAFTER] = problem;
    if (config->reranker && (scorer->reranker = rf_encoder_open(config->reranker, be, &problem)))
        scorer->signals |= RF_SIGNAL(RF_RERANKER);
    else if (config->reranker)
        scorer->problems[RF_RERANKER] = problem;
    scorer->profile = rf_profile_load(scorer->cache_dir, rf_scorer_drafter(scorer));
    return scorer;
}

void rf_scorer_close(rf_scorer *scorer)
{
    if (!scorer)
        return;
    rf_drafter_close(scorer->drafter);
    rf_encoder_close(scorer->reranker);
    free(scorer->remote);
    free(scorer->cache_dir);
    free(scorer);
}

const rf_model *rf_scorer_drafter(const rf_scorer *scorer)
{
    return has(scorer->signals, RF_DRAFTER) ? rf_drafter_model(scorer->drafter) : NULL;
}

const rf_error *rf_scorer_problem(const rf_scorer *scorer, rf_signal signal)
{
    return scorer->problems[signal].code ? &scorer->problems[signal] : NULL;
}

rf_signals rf_scorer_signals(const rf_scorer *scorer)
{
    return scorer->signals | (scorer->remote ? RF_SIGNAL(RF_DRAFTER) : 0);
}

static rf_probe chosen_heads(const rf_scorer *scorer)
{
    return (rf_probe){scorer->profile.heads.heads, scorer->profile.heads.n_heads};
}

static int layers_for(rf_probe probe)
{
    return probe.n_heads ? probe.heads[probe.n_heads - 1].layer + 1 : 0;
}

size_t rf_scorer_bytes(const rf_scorer *scorer)
{
    size_t bytes = has(scorer->signals, RF_RERANKER) ? rf_encoder_bytes(scorer->reranker, !scorer->be->on_card) : 0;
    const rf_model *drafter = rf_scorer_drafter(scorer);
    if (!drafter)
        return bytes;
    int n_layers = layers_for(chosen_heads(scorer));
    return bytes +
           rf_drafter_bytes(scorer->drafter, n_layers ? n_layers : rf_heads_depth(&drafter->config), RF_MAX_HEADS);
}

static bool place(rf_scorer *scorer, rf_signal signal, int n_layers, rf_error *err)
{
    if (signal == RF_DRAFTER)
        return rf_drafter_place(scorer->drafter, n_layers, scorer->room.visiting ? 0 : scorer->room.window_bytes, err);
    return signal != RF_RERANKER || rf_encoder_place(scorer->reranker, !scorer->be->on_card, err);
}

static void park(rf_scorer *scorer, rf_signal signal)
{
    if (signal == RF_DRAFTER)
        rf_drafter_park(scorer->drafter);
    if (signal == RF_RERANKER)
        rf_encoder_park(scorer->reranker);
    if (signal != RF_WORDS)
        scorer->be->trim(scorer->be);
}

static void drop_signal(rf_scorer *scorer, rf_signal signal, const rf_error *problem)
{
    park(scorer, signal);
    scorer->signals &= ~RF_SIGNAL(signal);
    scorer->problems[signal] = *problem;
}

static void place_for_good(rf_scorer *scorer, int n_layers)
{
    rf_error problem;
    for (rf_signal signal = 0; signal < RF_N_SIGNALS && !scorer->room.visiting; signal++)
        if (has(scorer->signals, signal) && !place(scorer, signal, n_layers, &problem))
            drop_signal(scorer, signal, &problem);
}

/* One call of rf_scorer_find. */
typedef struct {
    rf_scorer *scorer;
    const rf_score_job *job;
    rf_probe probe;
    rf_findings *findings;
    rf_str short_question;
    rf_stage stage;
    double paused_ms;   /* inside the job's `progress`, which is not the signal's time */
    double fresh_share; /* of the text, that the signal had to read */
} search;

static bool report_progress(void *context, double share_done)
{
    search *s = context;
    double start = rf_now_ms();
    bool going_on = !s->job->progress || s->job->progress(s->job->context, RF_MIN(share_done, 1));
    s->paused_ms += rf_now_ms() - start;
    return going_on;
}

static bool ask_drafter(search *s, rf_error *err)
{
    rf_findings *f = s->findings;
    if (!(f->shares = rf_alloc(s->probe.n_heads * f->outline.units.n, sizeof *f->shares, err)))
        return false;
    rf_listening listening = {&f->reading, s->short_question, s->probe, s->stage, .shares = f->shares};
    if (!rf_drafter_listen(s->scorer->drafter, &listening, err))
        return false;
    s->fresh_share = 1 - listening.n_cached / (double)RF_MAX(f->reading.tokens.n, 1);
    return true;
}

static rf_scores *fuse(const rf_scorer *scorer, const rf_score_job *job, const rf_findings *findings, rf_error *err)
{
    const rf_heads *heads = &scorer->profile.heads;
    int rows[RF_MAX_HEADS];
    for (int i = 0; i < RF_MAX_HEADS; i++)
        rows[i] = i;
    rf_fusion fusion = {scorer->profile.weights, rows, heads->n_heads, rf_heads_trust(heads)};
    fusion.weights.of[RF_BREVITY] += job->hasty ? HASTY_BREVITY : 0;
    return rf_fuse(findings, &fusion, NULL, err);
}

/* Marks the passages that the signals so far would keep some of, in SHORTLIST_TOKENS. */
static bool make_shortlist(bool *shortlist, const search *s, rf_error *err)
{
    rf_scores *scores = fuse(s->scorer, s->job, s->findings, err);
    rf_spans kept = {0};
    bool ok = scores && rf_select(scores, SHORTLIST_TOKENS, NULL, &kept, err);
    for (size_t i = 0, span = 0; ok && i < (size_t)scores->n_units; i++)
        shortlist[s->findings->outline.units.items[i].passage] |= rf_unit_kept(&scores->units[i], &kept, &span);
    free(kept.items);
    rf_scores_free(scores);
    return ok;
}

static bool ask_reranker(search *s, rf_error *err)
{
    rf_findings *f = s->findings;
    size_t n_passages = f->outline.passages.n;
    bool *shortlist = NULL, ok = (f->logits = rf_alloc(n_passages, sizeof *f->logits, err));
    if (ok && s->job->hasty && has(f->signals, RF_DRAFTER)) { /* words alone would miss a reworded question */
        s->fresh_share = 0;
        ok = (shortlist = rf_alloc(n_passages, sizeof *shortlist, err)) && make_shortlist(shortlist, s, err);
    }
    ok = ok && rf_rerank(s->scorer->reranker, &f->outline, s->short_question, shortlist, &s->stage, f->logits, err);
    free(shortlist);
    return ok;
}

static bool ask_signal(search *s, rf_signal signal, rf_error *err)
{
    rf_findings *f = s->findings;
    if (!s->short_question.n)
        return rf_fail(err, RF_ERR_UNSUPPORTED, "there is no question");
    if (signal == RF_WORDS)
        return rf_words_score(&f->words, &f->outline, s->job->question, err);
    if (signal == RF_DRAFTER)
        return ask_drafter(s, err);
    return ask_reranker(s, err);
}

static double count_tokens(const rf_findings *findings)
{
    return findings->reading.unit_ends ? (double)findings->reading.tokens.n
                                       : (double)findings->text.n / BYTES_PER_TOKEN;
}

static void update_cost(rf_signal_cost *cost, double ms, double n_tokens, double placing_ms)
{
    cost->ms = cost->ms / 2 + ms;
    cost->n_tokens = cost->n_tokens / 2 + n_tokens;
    cost->ms_per_token = cost->ms / RF_MAX(cost->n_tokens, 1);
    cost->placing_ms = placing_ms;
}

static bool run_signal(search *s, rf_signal signal, rf_error *err)
{
    rf_scorer *scorer = s->scorer;
    rf_signal_cost *cost = &scorer->costs[signal];
    double start = rf_now_ms();
    if (scorer->room.visiting && !place(scorer, signal, layers_for(s->probe), err))
        return false;
    double placed = rf_now_ms();
    s->paused_ms = 0;
    s->fresh_share = 1;
    bool ok = ask_signal(s, signal, err);
    if (ok && s->fresh_share > 0.5)
        update_cost(cost, rf_now_ms() - placed - s->paused_ms, count_tokens(s->findings) * s->fresh_share,
                    placed - start);
    if (scorer->room.visiting)
        park(scorer, signal);
    return ok;
}

static bool run_signals(search *s, rf_error *err)
{
    rf_scorer *scorer = s->scorer;
    rf_signals signals = s->job->signals & scorer->signals;
    int n_tokens = (int)count_tokens(s->findings);
    double whole_ms = rf_scorer_cost_ms(scorer, signals, n_tokens);
    s->stage = (rf_stage){report_progress, .context = s};
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++) {
        rf_error problem = scorer->problems[signal];
        s->stage.start += s->stage.extent;
        s->stage.extent =
            whole_ms > 0 ? rf_scorer_cost_ms(scorer, signals & RF_SIGNAL(signal), n_tokens) / whole_ms : 0;
        if (has(signals, signal) && run_signal(s, signal, &problem))
            s->findings->signals |= RF_SIGNAL(signal);
        else if (has(s->job->signals, signal))
            s->findings->problems[signal] = problem;
        if (problem.code == RF_ERR_CANCELLED) {
            *err = problem;
            return false;
        }
    }
    return rf_stage_reach(&s->stage, 1, err);
}

bool rf_scorer_find(rf_scorer *scorer, const rf_score_job *job, rf_probe probe, rf_findings *findings, rf_error *err)
{
    const rf_model *drafter = rf_scorer_drafter(scorer);
    bool in_drafter_tokens = drafter && (has(job->signals, RF_DRAFTER) || !job->counter);
    rf_buf question = {0};
    findings->text = job->text;
    bool ok = rf_outline_make(&findings->outline, job->text, err) &&
              rf_question_shorten(&question, job->question, err) &&
              (!in_drafter_tokens || rf_reading_make(&findings->reading, &findings->outline, drafter->tokenizer, err));
    search s = {scorer, job, probe, findings, .short_question = rf_str_trim(rf_buf_str(&question))};
    ok = ok && (!findings->outline.units.n || run_signals(&s, err));
    rf_buf_free(&question);
    return ok;
}

/* The text as it was given, in the target's tokens. A thread of its own counts them while the signals run. */
typedef struct {
    const rf_score_job *job;
    rf_offsets ends;
    bool ok;
    rf_error err;
} count;

static void *count_target_tokens(void *context)
{
    count *c = context;
    rf_tokens tokens = {0};
    c->ok = rf_tokenize_offsets(c->job->counter, c->job->text, &tokens, &c->ends, &c->err);
    free(tokens.items);
    return NULL;
}

static void recount_units(rf_scores *scores, const rf_offsets *ends)
{
    size_t token = 0;
    for (rf_unit *unit = scores->units; unit < scores->units + scores->n_units; unit++)
        for (unit->n_tokens = 0; token < ends->n && ends->items[token] <= unit->span.end; token++)
            unit->n_tokens++;
    scores->n_tokens = (int)token;
}

static rf_scores *score_here(rf_scorer *scorer, const rf_score_job *job, rf_error *err)
{
    rf_findings findings = {0};
    rf_scores *scores = NULL;
    if (rf_scorer_find(scorer, job, chosen_heads(scorer), &findings, err))
        scores = fuse(scorer, job, &findings, err);
    rf_findings_free(&findings);
    return scores;
}

static bool goes_remote(const rf_scorer *scorer, rf_signals signals)
{
    return scorer->remote && has(signals, RF_DRAFTER);
}

/* If the remote is lost, the drafter has failed, and the signals that are here do without it. */
static rf_scores *score_remotely(rf_scorer *scorer, const rf_score_job *job, rf_error *err)
{
    int n_tokens = (int)(job->text.n / BYTES_PER_TOKEN);
    double start = rf_now_ms();
    rf_error problem;
    rf_scores *scores =
        rf_remote_score(scorer->remote, job, rf_scorer_cost_ms(scorer, job->signals, n_tokens), &problem);
    if (scores)
        update_cost(&scorer->costs[RF_DRAFTER], rf_now_ms() - start, n_tokens, 0);
    else if (problem.code == RF_ERR_CANCELLED)
        *err = problem;
    else if ((scores = score_here(scorer, job, err)))
        scores->problems[RF_DRAFTER] = problem;
    return scores;
}

static rf_scores *score_anywhere(rf_scorer *scorer, const rf_score_job *job, rf_error *err)
{
    bool remotely = goes_remote(scorer, job->signals) && rf_str_trim(job->question).n;
    return remotely ? score_remotely(scorer, job, err) : score_here(scorer, job, err);
}

rf_scores *rf_score(rf_scorer *scorer, const rf_score_job *job, rf_error *err)
{
    if (!job->counter)
        return score_anywhere(scorer, job, err);
    count c = {.job = job};
    pthread_t thread;
    bool beside = pthread_create(&thread, NULL, count_target_tokens, &c) == 0;
    rf_scores *scores = score_anywhere(scorer, job, err);
    if (beside)
        pthread_join(thread, NULL);
    else
        count_target_tokens(&c);

    if (scores && c.ok) {
        recount_units(scores, &c.ends);
    } else if (scores) {
        *err = c.err;
        rf_scores_free(scores);
        scores = NULL;
    }
    free(c.ends.items);
    return scores;
}

double rf_scorer_cost_ms(const rf_scorer *scorer, rf_signals signals, int n_tokens)
{
    double ms = 0;
    signals = goes_remote(scorer, signals) ? RF_SIGNAL(RF_DRAFTER) : signals & scorer->signals;
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        if (has(signals, signal))
            ms += scorer->costs[signal].placing_ms + scorer->costs[signal].ms_per_token * n_tokens;
    return ms;
}

void rf_scorer_assume(rf_scorer *scorer, rf_signal signal, double tok_s)
{
    rf_signal_cost *cost = &scorer->costs[signal];
    cost->ms = cost->n_tokens = 0;
    update_cost(cost, ASSUMED_TOKENS * 1e3 / tok_s, ASSUMED_TOKENS, cost->placing_ms);
}

uint64_t rf_scorer_signature(const rf_scorer *scorer, rf_signal signal)
{
    if (!has(scorer->signals, signal))
        return 0;
    if (signal == RF_DRAFTER)
        return rf_scorer_drafter(scorer)->fingerprint + layers_for(chosen_heads(scorer));
    return signal == RF_RERANKER ? rf_encoder_bytes(scorer->reranker, !scorer->be->on_card) : 1;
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

/* A card reaches its pace only with full steps, and after a first round in which it sets itself up. */
static void time_signals(rf_scorer *scorer)
{
    bool on_card = scorer->be->on_card;
    int n_notes = on_card ? 2 * scorer->be->prefill_rows / SAMPLE_NOTE_TOKENS : CPU_SAMPLE_NOTES;
    for (uint64_t round = 0; round <= on_card; round++) {
        rf_buf text = {0};
        for (int n = 0; n < n_notes; n += RF_SAMPLE_NOTES)
            rf_sample_text(&text, round << 32 | (uint64_t)n, RF_MIN(n_notes - n, RF_SAMPLE_NOTES));
        memset(scorer->costs, 0, sizeof scorer->costs);
        rf_score_job job = {rf_buf_str(&text), rf_sample_question(0), .signals = scorer->signals};
        rf_scores_free(rf_score(scorer, &job, &(rf_error){0}));
        rf_buf_free(&text);
    }
}

static void time_remote(rf_scorer *scorer)
{
    rf_buf text = {0};
    rf_sample_text(&text, 0, RF_SAMPLE_NOTES);
    rf_score_job job = {rf_buf_str(&text), rf_sample_question(0), .signals = RF_SIGNAL(RF_DRAFTER)};
    rf_scores *scores = rf_score(scorer, &job, &(rf_error){0});
    if (scores && scores->problems[RF_DRAFTER].code)
        rf_warn("the remote drafter is of no use so far: %s", scores->problems[RF_DRAFTER].message);
    rf_scores_free(scores);
    rf_buf_free(&text);
}

rf_scorer_room rf_scorer_room_alone(rf_backend *be)
{
    size_t spare_bytes = be->available_bytes(be) / 8;
    return (rf_scorer_room){.window_bytes = RF_MIN(spare_bytes, 512 * RF_MIB)};
}

void rf_scorer_start(rf_scorer *scorer, rf_scorer_room room)
{
    const rf_model *drafter = rf_scorer_drafter(scorer);
    scorer->room = room;
    if (drafter && !scorer->profile.heads.n_heads)
        calibrate(scorer, drafter);
    if (rf_scorer_drafter(scorer) && rf_heads_trust(&scorer->profile.heads) < 0.5f)
        rf_warn("the attention of %s hardly follows a question, so it counts for little; try another --drafter",
                drafter->name);
    place_for_good(scorer, layers_for(chosen_heads(scorer)));
    time_signals(scorer);
    if (scorer->remote)
        time_remote(scorer);
}
