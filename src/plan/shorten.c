#include "plan/shorten.h"

#include "base/macros.h"
#include "compress/evidence/evidence.h"
#include "plan/logs.h"
#include "plan/split.h"

/* A prompt that is compressed to fit takes at most this share of its room, and leaves the rest to later turns. */
static const double SHARE_OF_ROOM = 0.75;

enum { LEAST_ROOM_TOKENS = 256 };

/* A scoring model that the user named and that is broken fails the pass. One that is absent only drops out. */
static void check_scoring_model(const rf_planning *p, rf_pass *pass)
{
    const rf_error *problem = rf_scorer_problem(p->planner->scorer, RF_DRAFTER);
    if (!problem || !p->planner->config.chosen)
        return;
    pass->failure = *problem;
    rf_error_prefix(&pass->failure, "the drafter failed");
}

bool rf_shorten_decide(rf_planning *p, rf_pass *pass, int n_tokens, bool fits, rf_decision *decision, rf_error *err)
{
    if (!rf_pass_prepare(pass, p, n_tokens, err))
        return false;
    *decision = rf_policy_decide(p, pass, fits);
    if (decision->outcome == RF_OUTCOME_WHOLE)
        return true;
    if (pass->needs_all_records && rf_split_applies(p, decision)) /* no scores would change that */
        return rf_split_hand_over(p, decision, err);

    check_scoring_model(p, pass);
    bool gives_up = pass->failure.code && (fits || p->planner->config.strict);
    if (!gives_up && !rf_pass_score(pass, p, err))
        return false;
    if (pass->failure.code && p->planner->config.strict)
        return rf_fail(err, RF_ERR_DEVICE, "%s; without --fail-closed the prompt would be read whole",
                       pass->failure.message);
    if (!pass->scores && !fits) {
        *err = pass->failure;
        return false;
    }
    if (pass->failure.code && fits) /* the decision's reason says it all */
        memset(p->signal_problems, 0, sizeof p->signal_problems);
    *decision = rf_policy_decide(p, pass, fits);
    return true;
}

/* The share of the pass's text to keep, or 0 for its evidence. */
static double choose_share(const rf_planning *p, const rf_pass *pass, rf_outcome outcome)
{
    if (outcome != RF_OUTCOME_COMPRESS && !p->keep)
        return 1; /* as much as fits */
    if (pass->share)
        return pass->share;
    if (pass->scores->verdict == RF_VERDICT_FOCUSED)
        return 0;
    return rf_curve_keep(&p->planner->curve, pass->n_droppable); /* compression is forced, or a remote scorer is old */
}

static void report_compressed(rf_planning *p, const rf_pass *pass, double share, bool fits)
{
    const char *cause = p->is_forced ? "compression is on" : "it shortens the wait";
    rf_buf evidence = {0};
    if (!share) {
        rf_buf_puts(&evidence, ": ");
        rf_evidence_describe(&evidence, pass->scores);
    }
    rf_report_note(&p->report, "%s, so riffle kept %d of %d tokens of %s%.*s", fits ? cause : "the prompt does not fit",
                   RF_MAX(rf_prompt_length(&p->prompt) - pass->n_floor, 0), pass->n_droppable,
                   pass->rebuilds ? "text" : "new text", RF_STR_ARG(rf_buf_str(&evidence)));
    rf_buf_free(&evidence);
}

/* The least room for evidence that an answer can be trusted with: a passage or two. */
static int least_room(const rf_planning *p)
{
    return RF_MIN(LEAST_ROOM_TOKENS, p->max_prompt / 8);
}

/* The longest that the prompt may be after the pass. */
static int max_tokens_after(const rf_planning *p, const rf_pass *pass, bool fits)
{
    int n_room = p->max_prompt - pass->n_floor;
    if (fits || n_room < 2 * least_room(p))
        return p->max_prompt;
    return RF_MAX((int)(SHARE_OF_ROOM * p->max_prompt), pass->n_floor + n_room / 2);
}

/* Deals with evidence that was left out for lack of room. Mostly that is the weakest, and the report says so. */
static bool handle_left_out(rf_planning *p, const rf_pass *pass, rf_error *err)
{
    int n_room = p->max_prompt - pass->n_floor;
    if (n_room < 0)
        return rf_planning_fail_overflow(p, RF_PINS_TOO_LONG, err);
    if (pass->left_out.has_best || n_room < least_room(p))
        return rf_planning_fail_overflow(p, RF_PINS " leaves no room for the passages that answer the question", err);

    rf_decision decision = {RF_OUTCOME_NEEDS_ALL_TEXT,
                            .why = "the section or records that the question names do not fit"};
    bool needs_all = pass->left_out.has_key || (pass->left_out.has_section && rf_pass_is_doubtful(pass));
    if (needs_all && !p->is_forced && !pass->share && rf_split_applies(p, &decision))
        return rf_split_hand_over(p, &decision, err);
    rf_report_note(&p->report, "%d tokens of the evidence did not fit", pass->left_out.n_tokens);
    return true;
}

static bool select_from(rf_planning *p, rf_pass *pass, const rf_decision *decision, bool fits, rf_error *err)
{
    double share = choose_share(p, pass, decision->outcome);
    int max_tokens = max_tokens_after(p, pass, fits);
    if (!rf_pass_select(pass, p, share, max_tokens, err))
        return false;
    report_compressed(p, pass, share, fits);
    rf_policy_warn_of_missing_text(p, decision);

    if (decision->outcome != RF_OUTCOME_COMPRESS || pass->scores->verdict != RF_VERDICT_FOCUSED)
        return true;
    bool lacks_room = !fits && (!share || pass->n_floor + share * pass->n_droppable > max_tokens);
    if (lacks_room && pass->left_out.n_tokens)
        return handle_left_out(p, pass, err);
    return true;
}

/* Goes back no further than it must: to the new text, or else to all the long turns, or else to the short ones too. */
static bool choose_scope(rf_pass *pass, const rf_planning *p, bool fits, rf_error *err)
{
    rf_scope new_text = {p->selection.n_messages, rf_planning_uncached(p, rf_planning_prompt(p)).n_bytes, p->is_forced,
                         RF_SHORT_TURN_BYTES};
    if (!rf_pass_measure(pass, p, new_text, err))
        return false;
    if (fits) {
        bool must_cut_cached_text = p->is_forced && !pass->parts.n && !p->selection.passages.n;
        return !must_cut_cached_text || rf_pass_measure(pass, p, RF_LONG_TURNS, err);
    }
    const rf_scope wider[] = {RF_LONG_TURNS, RF_ALL_TURNS};
    for (size_t i = 0; i < RF_COUNT(wider); i++) {
        int n_wanted = RF_MIN((int)((pass->share ? pass->share : 1) * pass->n_droppable), p->max_prompt / 8);
        if (pass->n_floor + n_wanted <= p->max_prompt)
            break;
        if (!rf_pass_measure(pass, p, wider[i], err))
            return false;
    }
    return true;
}

bool rf_shorten(rf_planning *p, rf_shortened *done, rf_error *err)
{
    bool fits = rf_planning_fits(p, rf_planning_prompt(p));
    rf_pass pass = {0};
    rf_decision decision;
    bool ok = choose_scope(&pass, p, fits, err);
    if (ok && !pass.parts.n && !p->selection.passages.n)
        rf_report_note(&p->report, "there is no long text %s", p->is_forced ? "to drop from" : "that is not cached");
    if (!ok || !pass.parts.n)
        goto done;

    bool is_log = false;
    if (!fits)
        ok = rf_logs_summarise(&pass, p, max_tokens_after(p, &pass, fits), &is_log, err);
    if (!ok || is_log) {
        *done = (rf_shortened){.selected = true, .rebuilt = pass.rebuilds};
        goto done;
    }

    ok = rf_shorten_decide(p, &pass, pass.n_droppable, fits, &decision, err);
    p->planner->idle_signals = rf_scorer_signals(p->planner->scorer) & ~pass.signals;
    if (ok && decision.outcome == RF_OUTCOME_WHOLE) {
        rf_policy_report_whole(p, &decision);
    } else if (ok && rf_split_applies(p, &decision)) {
        ok = rf_split_hand_over(p, &decision, err);
    } else if (ok) {
        ok = select_from(p, &pass, &decision, fits, err);
        *done = (rf_shortened){.selected = true, .rebuilt = pass.rebuilds};
    }
done:
    rf_pass_free(&pass);
    return ok;
}
