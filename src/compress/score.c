/* One scoring: the text is cut, each signal runs here or on a remote, and their results are fused.
 *
 * The reranker goes first, while a second thread tokenises the text and runs BM25. If those two signals find a clear
 * answer in a long text, the drafter reads only a shortlist. Each model's steps are one task. */
#include "base/macros.h"
#include "compress/evidence/evidence.h"
#include "compress/scorer_internal.h"
#include "compress/signals/reranker.h"
#include "compress/signals/short_query.h"
#include "os/thread.h"

enum {
    BYTES_PER_TOKEN = 4,
    MIN_SHORTLIST_TOKENS = 32768,
};

static const double SHORTLIST_SHARE = 0.25; /* of the text's tokens */

/* Work that runs beside the caller's. If no thread can be started, it is done when it is joined. */
typedef struct {
    void *(*run)(void *context);
    void *context;
    pthread_t thread;
    bool is_threaded;
} side_work;

static side_work start_beside(void *(*run)(void *context), void *context)
{
    side_work work = {run, .context = context};
    work.is_threaded = rf_thread_start(&work.thread, run, context, &(rf_error){0});
    return work;
}

static void join(side_work work)
{
    if (work.is_threaded)
        pthread_join(work.thread, NULL);
    else
        work.run(work.context);
}

/* One run of the signals. */
typedef struct {
    rf_scorer *scorer;
    const rf_score_job *job;
    rf_probe probe;
    rf_signal_results *results;
    bool may_shortlist;
    rf_str short_question;
    double share_before, signal_share; /* of the whole scoring: what is done, and what the current signal takes */

    rf_error problems[RF_N_SIGNALS];
    rf_error tokenizer_failure;
    double ms[RF_N_SIGNALS], reranker_placing_ms; /* what BM25 and the main reranker took, or 0 */
} scoring;

static int estimate_tokens(const rf_score_job *job)
{
    return (int)(job->text.n / BYTES_PER_TOKEN);
}

static double count_tokens(const rf_signal_results *results)
{
    return results->tokenized.unit_ends ? (double)results->tokenized.tokens.n
                                        : (double)results->text.n / BYTES_PER_TOKEN;
}

/* False if the caller cancels the scoring. */
static bool report_progress(const scoring *s, double share_done)
{
    return !s->job->progress || s->job->progress(s->job->context, RF_MIN(share_done, 1));
}

/* The steps of one signal's model. */
typedef struct {
    rf_task task;
    const scoring *scoring;
    rf_signal signal;
    rf_probe_pass *probe; /* one of these two is set */
    rf_rerank_pass *rerank;
    double placing_ms, stepping_ms;
} model_task;

/* A swapped model is loaded when the first task that needs it begins, and unloaded when the last one ends. */
static bool begin_task(rf_task *task, rf_error *err)
{
    model_task *t = (model_task *)task;
    rf_scorer *scorer = t->scoring->scorer;
    t->placing_ms = scorer->costs[t->signal].placing_ms;
    if (scorer->memory.is_swapped && !scorer->n_tasks[t->signal]) {
        double start_ms = rf_now_ms();
        if (!rf_scorer_place(scorer, t->signal, rf_probe_layers(t->scoring->probe), err))
            return false;
        t->placing_ms = rf_now_ms() - start_ms;
    }
    scorer->n_tasks[t->signal]++;
    return true;
}

static bool step_task(rf_task *task, rf_error *err)
{
    model_task *t = (model_task *)task;
    double start_ms = rf_now_ms();
    bool ok = t->probe ? rf_probe_pass_step(t->probe, &task->share_done, err)
                       : rf_rerank_pass_step(t->rerank, &task->share_done, err);
    task->is_mid_batch = t->probe && rf_probe_pass_is_mid_group(t->probe);
    t->stepping_ms += rf_now_ms() - start_ms;
    return ok;
}

static void end_task(rf_task *task)
{
    model_task *t = (model_task *)task;
    rf_scorer *scorer = t->scoring->scorer;
    if (t->probe)
        rf_probe_pass_stop(t->probe);
    scorer->n_tasks[t->signal]--;
    if (scorer->memory.is_swapped && !scorer->n_tasks[t->signal])
        rf_scorer_park(scorer, t->signal);
}

static bool report_task_progress(rf_task *task, double share_done)
{
    const scoring *s = ((model_task *)task)->scoring;
    return report_progress(s, s->share_before + s->signal_share * share_done);
}

static bool run_task(model_task *t, double n_tokens, rf_error *err)
{
    const scoring *s = t->scoring;
    t->task = (rf_task){begin_task, step_task, end_task, report_task_progress,
                        .expected_ms = rf_scorer_cost_ms(s->scorer, RF_SIGNAL(t->signal), (int)n_tokens)};
    return rf_task_run(s->job->executor, &t->task, err);
}

static rf_scores *fuse(const rf_scorer *scorer, const rf_score_job *job, const rf_signal_results *results,
                       rf_error *err)
{
    const rf_heads *heads = &scorer->profile.heads;
    int rows[RF_MAX_HEADS];
    for (int i = 0; i < RF_MAX_HEADS; i++)
        rows[i] = i;
    rf_fusion fusion = {scorer->profile.weights, rows, heads->n_heads, rf_heads_trust(heads)};
    rf_scores *scores = rf_fuse(results, &fusion, NULL, err);
    if (scores && rf_evidence_mark(scores, results, job->question, err))
        return scores;
    rf_scores_free(scores);
    return NULL;
}

/* Gives the job a shortlist, if the text is long and the reranker is sure that a passage answers the question. The
 * drafter is then needed only to rank the likely text. Free `job->priorities` afterwards. */
static bool make_shortlist(const scoring *s, rf_probe_job *job, rf_error *err)
{
    const rf_signal_results *f = s->results;
    job->max_tokens = RF_MAX((int)(SHORTLIST_SHARE * count_tokens(f)), MIN_SHORTLIST_TOKENS);
    bool has_cheap_signals = rf_signals_have(f->signals, RF_WORDS) && rf_signals_have(f->signals, RF_RERANKER);
    if (!s->may_shortlist || !has_cheap_signals || count_tokens(f) <= job->max_tokens)
        return true;
    rf_scores *scores = rf_fuse(f, &(rf_fusion){.weights = s->scorer->profile.weights}, NULL, err);
    bool ok = scores != NULL;
    if (ok && scores->confidence >= 1) {
        float *priorities = rf_alloc(scores->n_units, sizeof *priorities, err);
        ok = priorities != NULL;
        for (int i = 0; ok && i < scores->n_units; i++)
            priorities[i] = scores->units[i].score;
        job->priorities = priorities;
    }
    rf_scores_free(scores);
    return ok;
}

static bool run_drafter(scoring *s, rf_error *err)
{
    rf_signal_results *f = s->results;
    f->shares = rf_alloc(s->probe.n_heads * f->segments->units.n, sizeof *f->shares, err);
    f->n_read = rf_alloc(f->segments->units.n, sizeof *f->n_read, err);
    rf_probe_job job = {&f->tokenized,  s->short_question,   s->probe,
                        s->job->tenant, .shares = f->shares, .n_read = f->n_read};
    if (!f->shares || !f->n_read || !make_shortlist(s, &job, err))
        return false;
    model_task t = {.scoring = s, .signal = RF_DRAFTER, .probe = rf_probe_pass_new(s->scorer->drafter, &job, err)};
    double n_tokens = job.priorities ? job.max_tokens : count_tokens(f);
    bool ok = t.probe && run_task(&t, n_tokens, err) && rf_probe_pass_finish(t.probe, err);
    if (ok && job.n_fresh > job.n_cached) /* otherwise the time says little about reading a text afresh */
        rf_scorer_note_cost(s->scorer, RF_DRAFTER, t.stepping_ms, job.n_fresh, t.placing_ms);
    rf_probe_pass_free(t.probe);
    free(job.priorities);
    return ok;
}

static bool run_reranker(scoring *s, rf_error *err)
{
    rf_signal_results *f = s->results;
    f->logits = rf_alloc(f->segments->passages.n, sizeof *f->logits, err);
    if (!f->logits)
        return false;
    double start_ms = rf_now_ms();
    model_task t = {.scoring = s, .signal = RF_RERANKER};
    t.rerank = rf_rerank_pass_new(s->scorer->reranker, f->segments, s->short_question, f->logits, err);
    double tokenising_ms = rf_now_ms() - start_ms;
    bool ok = t.rerank && run_task(&t, estimate_tokens(s->job), err) && rf_rerank_pass_finish(t.rerank, err);
    if (ok && rf_rerank_pass_is_main(t.rerank)) { /* the multilingual model's time includes loading it */
        s->ms[RF_RERANKER] = tokenising_ms + t.stepping_ms;
        s->reranker_placing_ms = t.placing_ms;
    }
    rf_rerank_pass_free(t.rerank);
    return ok;
}

bool rf_scorer_rerank(rf_scorer *scorer, rf_rerank_pass *pass, size_t n_tokens, const rf_score_job *job, rf_error *err)
{
    scoring s = {scorer, job, .signal_share = 1};
    model_task t = {.scoring = &s, .signal = RF_RERANKER, .rerank = pass};
    return run_task(&t, (double)n_tokens, err) && rf_rerank_pass_finish(pass, err);
}

static bool run_bm25(scoring *s, rf_error *err)
{
    double start_ms = rf_now_ms();
    if (!rf_bm25_score(&s->results->words, s->results->segments, s->job->question, err))
        return false;
    s->ms[RF_WORDS] = rf_now_ms() - start_ms;
    return true;
}

static rf_signals usable_signals(const scoring *s)
{
    return s->job->signals & s->scorer->signals;
}

/* Runs a signal if it is wanted and available, and notes any problem. */
static void run_signal(scoring *s, rf_signal signal, bool (*run)(scoring *s, rf_error *err))
{
    rf_error problem;
    if (!rf_signals_have(usable_signals(s), signal))
        s->problems[signal] = s->scorer->problems[signal];
    else if (!s->short_question.n)
        rf_error_set(&s->problems[signal], RF_ERR_UNSUPPORTED, "there is no question");
    else if (!run(s, &problem))
        s->problems[signal] = problem;
}

/* Enters a signal's outcome in the results. False if it was cancelled. */
static bool record_signal(const scoring *s, rf_signal signal, rf_error *err)
{
    const rf_error *problem = &s->problems[signal];
    if (rf_signals_have(usable_signals(s), signal) && !problem->code)
        s->results->signals |= RF_SIGNAL(signal);
    else if (rf_signals_have(s->job->signals, signal))
        s->results->problems[signal] = *problem;
    if (s->ms[signal] > 0)
        rf_scorer_note_cost(s->scorer, signal, s->ms[signal], count_tokens(s->results),
                            signal == RF_RERANKER ? s->reranker_placing_ms : 0);
    if (problem->code == RF_ERR_CANCELLED)
        *err = *problem;
    return problem->code != RF_ERR_CANCELLED;
}

static void *tokenize_and_run_bm25(void *context)
{
    scoring *s = context;
    const rf_model *drafter = rf_scorer_drafter(s->scorer);
    bool in_drafter_tokens = drafter && (rf_signals_have(s->job->signals, RF_DRAFTER) || !s->job->counter);
    rf_error problem;
    if (in_drafter_tokens &&
        !rf_tokenized_text_make(&s->results->tokenized, s->results->segments, drafter->tokenizer, &problem))
        s->tokenizer_failure = problem;
    run_signal(s, RF_WORDS, run_bm25);
    return NULL;
}

/* Moves the progress on to a model's signal. */
static void begin_share(scoring *s, rf_signal signal)
{
    double whole_ms = rf_scorer_cost_ms(s->scorer, usable_signals(s), estimate_tokens(s->job));
    double signal_ms = rf_scorer_cost_ms(s->scorer, usable_signals(s) & RF_SIGNAL(signal), estimate_tokens(s->job));
    s->share_before += s->signal_share;
    s->signal_share = whole_ms > 0 ? signal_ms / whole_ms : 0;
}

static bool run_signals(scoring *s, rf_error *err)
{
    side_work beside = start_beside(tokenize_and_run_bm25, s);
    begin_share(s, RF_RERANKER);
    run_signal(s, RF_RERANKER, run_reranker);
    join(beside);
    if (s->tokenizer_failure.code) {
        *err = s->tokenizer_failure;
        return false;
    }
    if (!record_signal(s, RF_WORDS, err) || !record_signal(s, RF_RERANKER, err))
        return false;

    begin_share(s, RF_DRAFTER);
    run_signal(s, RF_DRAFTER, run_drafter);
    return record_signal(s, RF_DRAFTER, err) && (report_progress(s, 1) || rf_fail_cancelled(err));
}

static bool segment_and_run_signals(scoring *s, rf_error *err)
{
    rf_signal_results *results = s->results;
    rf_buf question = {0};
    results->text = s->job->text;
    results->segments = s->job->segments ? s->job->segments : &results->own_segments;
    bool ok = (s->job->segments || rf_segments_make(&results->own_segments, results->text, err)) &&
              rf_query_shorten(&question, s->job->question, err);
    s->short_question = rf_str_trim(rf_buf_str(&question));
    ok = ok && (!results->segments->units.n || run_signals(s, err));
    rf_buf_free(&question);
    return ok;
}

bool rf_scorer_run_signals(rf_scorer *scorer, const rf_score_job *job, rf_probe probe, rf_signal_results *results,
                           rf_error *err)
{
    return segment_and_run_signals(&(scoring){scorer, job, probe, .results = results}, err);
}

/* The text in the target's tokens, whatever its line ends. A thread of its own counts them while the signals run. */
typedef struct {
    const rf_score_job *job;
    rf_offsets ends;
    bool ok;
    rf_error err;
} token_count;

static void *count_target_tokens(void *context)
{
    token_count *c = context;
    rf_tokens tokens = {0};
    rf_clean clean = {0};
    c->ok = rf_clean_characters(&clean, c->job->text, &c->err) &&
            rf_tokenize_offsets(c->job->counter, rf_buf_str(&clean.text), &tokens, &c->ends, &c->err);
    for (size_t i = 0; c->ok && i < c->ends.n; i++)
        c->ends.items[i] = rf_clean_source_offset(&clean, c->ends.items[i]);
    rf_clean_free(&clean);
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

static rf_scores *score_locally(rf_scorer *scorer, const rf_score_job *job, rf_error *err)
{
    rf_signal_results results = {0};
    rf_scores *scores = NULL;
    scoring s = {scorer, job, rf_scorer_heads(scorer), &results, .may_shortlist = true};
    if (segment_and_run_signals(&s, err))
        scores = fuse(scorer, job, &results, err);
    rf_signal_results_free(&results);
    return scores;
}

/* If the remote fails, that counts as the drafter's failure, and the local signals are used. */
static rf_scores *score_remotely(rf_scorer *scorer, const rf_score_job *job, rf_error *err)
{
    int n_tokens = estimate_tokens(job);
    double start = rf_now_ms();
    double expected_ms = rf_scorer_cost_ms(scorer, job->signals, n_tokens);
    rf_error problem;
    bool was_alone;
    rf_scores *scores = rf_remote_score(scorer->remote, job, expected_ms, &was_alone, &problem);
    if (scores) {
        if (was_alone)
            rf_scorer_note_cost(scorer, RF_DRAFTER, rf_now_ms() - start, n_tokens, 0);
        return scores;
    }
    if (problem.code == RF_ERR_CANCELLED) {
        *err = problem;
        return NULL;
    }
    scores = score_locally(scorer, job, err);
    if (scores)
        scores->problems[RF_DRAFTER] = problem;
    return scores;
}

static rf_scores *score_anywhere(rf_scorer *scorer, const rf_score_job *job, rf_error *err)
{
    bool remotely = rf_scorer_is_remote(scorer, job->signals) && rf_str_trim(job->question).n;
    return remotely ? score_remotely(scorer, job, err) : score_locally(scorer, job, err);
}

rf_scores *rf_score(rf_scorer *scorer, const rf_score_job *job, rf_error *err)
{
    if (!job->counter)
        return score_anywhere(scorer, job, err);
    token_count c = {.job = job};
    side_work counting = start_beside(count_target_tokens, &c);
    rf_scores *scores = score_anywhere(scorer, job, err);
    join(counting);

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
