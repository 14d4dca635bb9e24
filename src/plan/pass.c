#include "plan/pass.h"

#include "base/log.h"
#include "base/macros.h"
#include "compress/evidence/records.h"
#include "compress/trace.h"
#include "os/clock.h"
#include "plan/client_pins.h"
#include "plan/cost.h"
#include "plan/turns.h"

void rf_pass_free(rf_pass *pass)
{
    free(pass->parts.items);
    free(pass->fixed.items);
    rf_buf_free(&pass->text);
    rf_segments_free(&pass->segments);
    rf_scores_free(pass->scores);
}

bool rf_pass_measure(rf_pass *pass, const rf_planning *p, rf_scope scope, rf_error *err)
{
    pass->rebuilds = scope.first_message == 0;
    if (!rf_droppable(p->chat, p->question, scope, &pass->parts, &pass->fixed, err))
        return false;
    if (!pass->rebuilds && !rf_passages_append(&pass->fixed, &p->selection.passages, err))
        return false;

    int n_all = rf_prompt_length(pass->rebuilds ? p->sent : rf_planning_prompt(p));
    rf_prompt floor = {0};
    bool ok = !pass->parts.n || rf_planning_render(p, &pass->fixed, &floor, err);
    pass->n_floor = pass->parts.n ? RF_MIN(rf_prompt_length(&floor), n_all) : n_all;
    pass->n_droppable = n_all - pass->n_floor;
    pass->share = p->keep ? p->keep : rf_cost_fixed_share(p->planner, pass->n_droppable);
    rf_prompt_free(&floor);
    return ok;
}

bool rf_pass_prepare(rf_pass *pass, const rf_planning *p, int n_tokens, rf_error *err)
{
    pass->signals = rf_cost_signals(p->planner, p->host->prefill_tok_s, n_tokens);
    rf_passages_join(&pass->text, p->chat, &pass->parts);
    /* The key of an earlier question does not narrow down this one. */
    rf_str own_words = rf_str_from(rf_buf_str(&p->question->query), p->question->n_borrowed_bytes);
    rf_records records = {0};
    bool ok = rf_buf_check(&pass->text, err) && rf_segments_make(&pass->segments, rf_buf_str(&pass->text), err) &&
              rf_records_find(&records, &pass->segments, own_words, err);
    pass->needs_all_records = ok && rf_records_dominate(&records, &pass->segments);
    rf_records_free(&records);
    return ok;
}

/* A signal that is absent or cannot read the text drops out. One that broke while it ran is a failure. */
static void note_signal_problems(rf_pass *pass, rf_planning *p)
{
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++) {
        const rf_error *at_start = rf_planner_problem(p->planner, signal);
        const rf_error *problem = &pass->scores->problems[signal];
        if (at_start) {
            p->signal_problems[signal] = *at_start;
        } else if (pass->signals & RF_SIGNAL(signal) && problem->code) {
            p->signal_problems[signal] = *problem;
            if (problem->code == RF_ERR_UNSUPPORTED)
                continue;
            pass->failure = *problem;
            rf_error_prefix(&pass->failure, "the %s failed", rf_signal_name(signal));
        }
    }
}

/* On failure: NULL, with `err` set. */
static rf_scores *score_for(rf_str query, const rf_pass *pass, rf_planning *p, rf_error *err)
{
    rf_score_job job = {rf_buf_str(&pass->text), query, .signals = pass->signals, .tenant = p->request->tenant,
                        .segments = &pass->segments};
    double start_ms = rf_now_ms();
    rf_scores *scores = p->host->score(p->host->context, job, err);
    p->report.score_ms += rf_now_ms() - start_ms;
    if (!scores)
        return NULL;
    p->report.signals |= scores->signals;
    rf_error problem;
    if (p->planner->config.trace && !rf_trace_append(p->planner->config.trace, scores, query, &problem))
        rf_warn("%s", problem.message);
    return scores;
}

/* Makes the evidence the union of both scorings'. */
static void merge_scores(rf_scores *scores, const rf_scores *other)
{
    if (other->verdict != RF_VERDICT_FOCUSED || other->n_units != scores->n_units)
        return;
    for (int i = 0; i < scores->n_units; i++) {
        scores->units[i].score = RF_MAX(scores->units[i].score, other->units[i].score);
        scores->units[i].reason = RF_MAX(scores->units[i].reason, other->units[i].reason);
    }
    if (scores->verdict == RF_VERDICT_FLAT)
        scores->verdict = RF_VERDICT_FOCUSED;
}

static bool score_with_previous_turn(rf_pass *pass, rf_planning *p, rf_error *err)
{
    rf_scores *other = score_for(rf_buf_str(&p->question->with_previous_turn), pass, p, err);
    if (!other)
        return err->code != RF_ERR_CANCELLED;
    merge_scores(pass->scores, other);
    rf_scores_free(other);
    return true;
}

bool rf_pass_is_doubtful(const rf_pass *pass)
{
    return pass->scores->confidence < 0.7f;
}

bool rf_pass_score(rf_pass *pass, rf_planning *p, rf_error *err)
{
    pass->scores = score_for(rf_buf_str(&p->question->query), pass, p, err);
    if (!pass->scores && err->code == RF_ERR_CANCELLED)
        return false;
    if (!pass->scores) {
        pass->failure = *err;
        rf_error_prefix(&pass->failure, "scoring failed");
        return true;
    }
    note_signal_problems(pass, p);
    /* A short follow-up may make sense only with the turn before it. */
    if (rf_pass_is_doubtful(pass) && p->question->with_previous_turn.n && !score_with_previous_turn(pass, p, err))
        return false;
    rf_turns_link(pass->scores, &pass->parts, p->chat);
    return true;
}

/* A pin may reach beyond the parts, so it is sought in the messages and then mapped to the pass's text. */
static bool find_pinned_spans(rf_spans *spans, const rf_pass *pass, const rf_planning *p, rf_error *err)
{
    rf_passages pins = {0};
    bool ok = rf_client_pins_find(&pins, p->request, err) && rf_passages_to_spans(spans, &pass->parts, &pins, err);
    free(pins.items);
    return ok;
}

/* Makes the selection the fixed passages and the `kept` spans of the pass's text, and renders it. */
static bool adopt_spans(const rf_pass *pass, rf_planning *p, const rf_spans *kept, rf_error *err)
{
    rf_passages *passages = &p->selection.passages;
    passages->n = 0;
    return rf_passages_append(passages, &pass->fixed, err) &&
           rf_passages_from_spans(passages, &pass->parts, kept, RF_IN_PLACE, err) &&
           rf_planning_render(p, passages, &p->prompt, err);
}

/* The scorer counts neither in the target's tokens nor the template's markup, so the budget is lowered for as long as
 * the prompt comes out too long. The last try keeps only the pins. */
bool rf_pass_select(rf_pass *pass, rf_planning *p, double share, int max_tokens, rf_error *err)
{
    enum { N_TRIES = 8 };
    double budget = (share ? share : 1) * pass->scores->n_tokens;
    rf_spans pins = {0}, kept = {0};
    bool ok = find_pinned_spans(&pins, pass, p, err);
    for (int try = 1; ok && try <= N_TRIES; try++) {
        int n_tokens = try < N_TRIES ? (int)budget : 0;
        ok = share ? rf_select(pass->scores, n_tokens, &pins, &kept, err)
                   : rf_select_evidence(pass->scores, n_tokens, &pins, &kept, err);
        ok = ok && adopt_spans(pass, p, &kept, err);
        if (!ok || rf_prompt_length(&p->prompt) <= max_tokens)
            break;
        int n_kept = RF_MAX(rf_prompt_length(&p->prompt) - pass->n_floor, 1);
        budget = RF_MIN(budget, rf_kept_tokens(pass->scores, &kept));
        budget *= 0.97 * (max_tokens - pass->n_floor) / n_kept;
    }
    pass->left_out = rf_evidence_left_out(pass->scores, &kept);
    free(pins.items);
    free(kept.items);
    return ok;
}
