/* plan.c: admits a request, and carries out what policy.c decides for it. */
#include "plan/plan.h"

#include <limits.h>

#include "base/macros.h"
#include "compress/evidence/evidence.h"
#include "plan/client_pins.h"
#include "plan/logs.h"
#include "plan/policy.h"
#include "plan/recall.h"
#include "plan/split.h"
#include "request/stream_writer.h"

enum {
    REPLY_TOKENS = 1024,
    THINKING_REPLY_TOKENS = 32768,
    FIXED_RECALL_TOKENS = 640, /* the most that a follow-up recalls when the budget does not follow the evidence */
};

/* A prompt that is compressed to fit takes at most this share of its room, and leaves the rest to later turns. */
static const double SHARE_OF_ROOM = 0.75;

static const rf_scope LONG_TURNS = {0, SIZE_MAX, true, RF_SHORT_TURN_BYTES};
static const rf_scope ALL_TURNS = {0, SIZE_MAX, true, 0};

static const char PINS_TOO_LONG[] =
    "what must be kept (system text, tools, images, the request and pins) is too long by itself";

static rf_planning begin_planning(const rf_planner *planner, const rf_request *request, const rf_plan *plan)
{
    int n_reply = RF_MIN(REPLY_TOKENS, plan->target.n_context / 2);
    if (plan->reserves_thinking)
        n_reply = RF_MAX(n_reply, RF_MIN(THINKING_REPLY_TOKENS, plan->target.n_context / 4));
    if (request->max_tokens >= 0)
        n_reply = RF_MIN(n_reply, request->max_tokens);
    int n_room = (int)((plan->target.n_context - n_reply) * (1 - plan->target.margin));
    return (rf_planning){
        .planner = (rf_planner *)planner,
        .target = &plan->target,
        .request = request,
        .chat = &request->chat,
        .sent = &plan->prompt,
        .question = plan->question,
        .mode = request->compress.mode != RF_COMPRESS_DEFAULT ? request->compress.mode : planner->config.mode,
        .keep = request->compress.keep ? request->compress.keep : planner->config.keep,
        .max_prompt = plan->target.max_prompt ? RF_MIN(plan->target.max_prompt, n_room) : n_room,
        .report = plan->report,
    };
}

static bool is_forced(const rf_planning *p)
{
    return p->mode == RF_COMPRESS_ON;
}

static bool fail_overflow(const rf_planning *p, const char *why, rf_error *err)
{
    int n_tokens = rf_prompt_length(p->sent), n_context = p->target->n_context;
    rf_error_set(err, RF_ERR_OVERFLOW,
                 "the prompt has %d tokens, but the context of %d has room for %d and a reply, and %s; "
                 "shorten it or raise --context%s",
                 n_tokens, n_context, p->max_prompt, why,
                 rf_chat_image_tokens(p->chat) ? ", or send fewer images or lower --image-max-tokens" : "");
    err->n_tokens = n_tokens;
    err->max_tokens = n_tokens > n_context ? n_context : p->max_prompt;
    return false;
}

/* Admission */

/* For a prompt that is too long as it was sent. */
static bool check_can_fit(const rf_planning *p, rf_error *err)
{
    if (rf_chat_image_tokens(p->chat) > p->max_prompt)
        return fail_overflow(p, "its images alone take more than that", err);
    rf_decision decision = rf_policy_decide(p, NULL, false);
    /* A summary of a part would pass for one of the whole, so such a task is read in pieces or else refused. */
    bool lacks_text = decision.outcome == RF_OUTCOME_NEEDS_ALL_TEXT && !rf_split_applies(p, &decision);
    if (decision.outcome == RF_OUTCOME_OVERFLOW || lacks_text)
        return fail_overflow(p, decision.why, err);
    rf_pass pass = {0};
    bool ok = rf_pass_measure(&pass, p, ALL_TURNS, err);
    if (ok && pass.n_floor > p->max_prompt)
        ok = fail_overflow(p, PINS_TOO_LONG, err);
    rf_pass_free(&pass);
    return ok;
}

bool rf_plan_admit(const rf_planner *planner, const rf_target *target, const rf_request *request, rf_plan *plan,
                   rf_error *err)
{
    plan->target = *target;
    plan->prompt.max_tokens = planner->config.max_prompt;
    if (!target->render(target->context, request, &plan->prompt, err))
        return false;
    int n_tokens = plan->report.prompt_tokens = rf_prompt_length(&plan->prompt);
    if (n_tokens > planner->config.max_prompt) {
        rf_error_set(err, RF_ERR_OVERFLOW,
                     "the prompt has %s%d tokens, over the limit of %d; shorten it or raise --max-prompt",
                     plan->prompt.n_estimated ? "about " : "", n_tokens, planner->config.max_prompt);
        err->n_tokens = n_tokens;
        err->max_tokens = planner->config.max_prompt;
        return false;
    }
    plan->reserves_thinking = plan->prompt.reply.reasoning != RF_REASONING_NONE;
    rf_planning p = begin_planning(planner, request, plan);
    plan->may_stay_whole = !is_forced(&p) && rf_planning_fits(&p, p.sent);

    bool is_long = !plan->may_stay_whole || n_tokens >= planner->config.min_tokens;
    if (is_long && rf_policy_decide(&p, NULL, true).outcome == RF_OUTCOME_COMPRESS) {
        plan->question = rf_question_find(p.chat, request->compress.query, err);
        if (!plan->question)
            return false;
        p.question = plan->question;
    }
    if (plan->reserves_thinking && !rf_planning_fits(&p, p.sent) && !check_can_fit(&p, &(rf_error){0})) {
        plan->reserves_thinking = false; /* less room to think is better than a refusal */
        p = begin_planning(planner, request, plan);
    }
    return rf_planning_fits(&p, p.sent) || check_can_fit(&p, err);
}

/* Deciding */

static rf_uncached uncached(const rf_planning *p, const rf_prompt *prompt)
{
    return p->host->uncached(p->host->context, prompt);
}

static void clear_selection(rf_planning *p)
{
    p->selection.n_messages = 0;
    p->selection.passages.n = 0;
}

static void report_whole(rf_planning *p, const rf_decision *decision)
{
    bool is_long = is_forced(p) || rf_prompt_length(p->sent) >= p->planner->config.min_tokens;
    if (decision->fallback != RF_NOT_COUNTED && is_long)
        p->planner->fallbacks[decision->fallback]++;
    rf_report_note(&p->report, "%s", decision->why);
}

/* A scoring model that the user named and that is broken fails the pass. One that is absent only drops out. */
static void check_scoring_model(const rf_planning *p, rf_pass *pass)
{
    const rf_error *problem = rf_scorer_problem(p->planner->scorer, RF_DRAFTER);
    if (!problem || !p->planner->config.chosen)
        return;
    pass->failure = *problem;
    rf_error_prefix(&pass->failure, "the drafter failed");
}

/* Consults the policy, and scores the pass unless it is clear before that the text stays whole. */
static bool judge(rf_planning *p, rf_pass *pass, int n_tokens, bool fits, rf_decision *decision, rf_error *err)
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
    const char *cause = is_forced(p) ? "compression is on" : "it shortens the wait";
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

static void warn_of_missing_text(rf_planning *p, const rf_decision *decision)
{
    if (decision->outcome == RF_OUTCOME_NEEDS_ALL_TEXT)
        rf_report_note(&p->report, "%s, so the answer may be poor", decision->why);
}

/* The longest that the prompt may be after the pass. */
static int max_tokens_after(const rf_planning *p, const rf_pass *pass, bool fits)
{
    int n_room = p->max_prompt - pass->n_floor;
    if (!fits)
        n_room = RF_MAX((int)(SHARE_OF_ROOM * p->max_prompt) - pass->n_floor, n_room / 2);
    return pass->n_floor + n_room;
}

static bool select_from(rf_planning *p, const rf_pass *pass, const rf_decision *decision, bool fits, rf_error *err)
{
    double share = choose_share(p, pass, decision->outcome);
    if (!rf_pass_select(pass, p, share, max_tokens_after(p, pass, fits), err))
        return false;
    report_compressed(p, pass, share, fits);
    warn_of_missing_text(p, decision);
    return true;
}

/* Goes back no further than it must: to the new text, or else to all the long turns, or else to the short ones too. */
static bool choose_scope(rf_pass *pass, const rf_planning *p, bool fits, rf_error *err)
{
    rf_scope new_text = {p->selection.n_messages, uncached(p, rf_planning_prompt(p)).n_bytes, is_forced(p),
                         RF_SHORT_TURN_BYTES};
    if (!rf_pass_measure(pass, p, new_text, err))
        return false;
    if (fits) {
        bool must_cut_cached_text = is_forced(p) && !pass->parts.n && !p->selection.passages.n;
        return !must_cut_cached_text || rf_pass_measure(pass, p, LONG_TURNS, err);
    }
    const rf_scope wider[] = {LONG_TURNS, ALL_TURNS};
    for (size_t i = 0; i < RF_COUNT(wider); i++) {
        int n_wanted = RF_MIN((int)((pass->share ? pass->share : 1) * pass->n_droppable), p->max_prompt / 8);
        if (pass->n_floor + n_wanted <= p->max_prompt)
            break;
        if (!rf_pass_measure(pass, p, wider[i], err))
            return false;
    }
    return true;
}

/* What compress_text did. */
typedef struct {
    bool selected; /* it compressed some text */
    bool rebuilt;  /* and nothing of an earlier selection is left */
} progress;

/* Compresses the text that is not settled, or more if the prompt would not fit otherwise. */
static bool compress_text(rf_planning *p, progress *done, rf_error *err)
{
    bool fits = rf_planning_fits(p, rf_planning_prompt(p));
    rf_pass pass = {0};
    rf_decision decision;
    bool ok = choose_scope(&pass, p, fits, err);
    if (ok && !pass.parts.n && !p->selection.passages.n)
        rf_report_note(&p->report, "there is no long text %s", is_forced(p) ? "to drop from" : "that is not cached");
    if (!ok || !pass.parts.n)
        goto done;

    bool is_log = false;
    if (!fits)
        ok = rf_logs_summarise(&pass, p, max_tokens_after(p, &pass, fits), &is_log, err);
    if (!ok || is_log) {
        *done = (progress){.selected = true, .rebuilt = pass.rebuilds};
        goto done;
    }

    ok = judge(p, &pass, pass.n_droppable, fits, &decision, err);
    p->planner->idle_signals = rf_scorer_signals(p->planner->scorer) & ~pass.signals;
    if (ok && decision.outcome == RF_OUTCOME_WHOLE) {
        report_whole(p, &decision);
    } else if (ok && rf_split_applies(p, &decision)) {
        ok = rf_split_hand_over(p, &decision, err);
    } else if (ok) {
        ok = select_from(p, &pass, &decision, fits, err);
        *done = (progress){.selected = true, .rebuilt = pass.rebuilds};
    }
done:
    rf_pass_free(&pass);
    return ok;
}

/* Forgets how earlier turns were served, and plans as for a conversation that is new. */
static bool start_over(rf_planning *p, const rf_decision *decision, progress *done, rf_error *err)
{
    clear_selection(p);
    p->report.reason[0] = '\0';
    p->report.recalled_tokens = 0;
    *done = (progress){.rebuilt = true};
    if (decision->outcome != RF_OUTCOME_WHOLE)
        return compress_text(p, done, err);
    report_whole(p, decision);
    return true;
}

/* In the scorer's tokens, of which a text may have fewer than of the target's. */
static int recall_budget(const rf_planning *p, const rf_pass *pass)
{
    if (pass->scores->verdict == RF_VERDICT_FOCUSED && !pass->share && !p->planner->config.curve)
        return INT_MAX;
    double per_target_token = (double)pass->scores->n_tokens / rf_prompt_length(p->sent);
    return (int)(FIXED_RECALL_TOKENS * RF_MIN(RF_MAX(per_target_token, 0.25), 1));
}

/* Brings back what a follow-up needs of the `earlier` messages, which are compressed. */
static bool recall(rf_planning *p, const rf_passages *earlier, int n_settled, progress *done, rf_error *err)
{
    rf_pass pass = {.share = p->keep ? p->keep : p->selection.keep};
    rf_decision decision;
    bool ok = rf_recall_begin(&pass, p, earlier, done->selected ? p->chat->n_messages : n_settled, err) &&
              judge(p, &pass, rf_prompt_length(p->sent), rf_planning_fits(p, p->sent), &decision, err);
    if (!ok)
        goto done;

    /* If the question found its evidence in new text, the earlier text need not answer it. */
    bool lacks_text = decision.outcome != RF_OUTCOME_COMPRESS && !(done->selected && !pass.needs_all_records);
    if (lacks_text && rf_split_applies(p, &decision)) {
        ok = rf_split_hand_over(p, &decision, err);
        goto done;
    }
    bool has_much_room = rf_prompt_length(&p->prompt) < p->max_prompt / 2 && !pass.share;
    bool can_stay = !lacks_text || (decision.outcome != RF_OUTCOME_WHOLE && !has_much_room);
    if (can_stay && pass.scores && pass.scores->verdict != RF_VERDICT_FLAT)
        ok = rf_recall_add_excerpts(&pass, p, recall_budget(p, &pass), &can_stay, err);
    if (ok && !can_stay)
        ok = start_over(p, &decision, done, err);
    else if (ok && lacks_text)
        warn_of_missing_text(p, &decision);
done:
    rf_pass_free(&pass);
    return ok;
}

/* Summarised logs are too long to score again, so they are searched first and left out of the rest. */
static bool recall_logs_and_text(rf_planning *p, const rf_passages *earlier, int n_settled, progress *done,
                                 rf_error *err)
{
    rf_passages others = {0};
    bool fits = true;
    bool ok = rf_passages_append(&others, earlier, err) && rf_logs_recall(&others, p, &fits, err);
    if (ok && !fits)
        ok = start_over(p, &(rf_decision){.outcome = RF_OUTCOME_COMPRESS}, done, err);
    else if (ok && others.n)
        ok = recall(p, &others, n_settled, done, err);
    free(others.items);
    return ok;
}

/* Takes up the selection of an earlier turn, unless it lacks what the client now pins or the whole text is cheaper. */
static bool resume_selection(rf_planning *p, rf_error *err)
{
    rf_selection_store_find(p->planner->store, p->request, &p->selection);
    if (!p->selection.passages.n)
        return true;
    rf_passages pins = {0};
    bool ok = rf_client_pins_find(&pins, p->request, err);
    bool has_pins = ok && rf_selection_contains(&p->selection, &pins);
    free(pins.items);
    if (!ok || !rf_planning_render(p, &p->selection.passages, &p->prompt, err))
        return false;

    bool may_be_whole = !is_forced(p) && rf_planning_fits(p, p->sent);
    if (!has_pins || (may_be_whole && uncached(p, p->sent).n_tokens <= uncached(p, &p->prompt).n_tokens))
        clear_selection(p);
    return true;
}

/* Stores the selection for a retry and for the next turn, even if it is empty. */
static void store_selection(rf_planning *p, bool continues_earlier)
{
    p->selection.n_messages = p->chat->n_messages;
    if (p->keep || !continues_earlier)
        p->selection.keep = p->keep;
    rf_selection_store_put(p->planner->store, p->request, &p->selection);
}

static bool plan_new_turns(rf_planning *p, rf_error *err)
{
    int n_settled = p->selection.n_messages;
    bool has_new_question = rf_chat_newest_user(p->chat) >= n_settled && p->question->found;
    rf_passages earlier = {0};
    progress done = {0};
    bool ok = rf_selection_compressed(&p->selection, p->chat, &earlier, err) && compress_text(p, &done, err);
    if (ok && earlier.n && !done.rebuilt && has_new_question)
        ok = recall_logs_and_text(p, &earlier, n_settled, &done, err);
    free(earlier.items);
    if (!ok)
        return false;

    if (earlier.n && !done.rebuilt)
        rf_report_note(&p->report, "earlier text is served as it was before");
    if (p->report.recalled_tokens)
        rf_report_note(&p->report, "%d tokens of it were recalled for this question", p->report.recalled_tokens);
    if (!rf_planning_fits(p, rf_planning_prompt(p)))
        return fail_overflow(p, PINS_TOO_LONG, err);
    store_selection(p, n_settled && !done.rebuilt);
    return true;
}

static bool make_selection(rf_planning *p, rf_error *err)
{
    rf_decision decision = rf_policy_decide(p, NULL, rf_planning_fits(p, p->sent));
    if (rf_split_applies(p, &decision)) /* admission refused any other that cannot be made to fit */
        return rf_split_hand_over(p, &decision, err);
    if (decision.outcome == RF_OUTCOME_WHOLE) {
        report_whole(p, &decision);
        return true;
    }
    if (!p->question) {
        rf_report_note(&p->report, "the prompt is under the threshold of %d tokens", p->planner->config.min_tokens);
        return true;
    }
    if (!resume_selection(p, err))
        return false;
    bool is_retry = p->selection.n_messages == p->chat->n_messages;
    if (is_retry && rf_planning_fits(p, rf_planning_prompt(p))) {
        rf_report_note(&p->report, "served as it was before");
        return true;
    }
    return plan_new_turns(p, err);
}

static void report_caveats(rf_planning *p)
{
    if (p->target->caveat[0])
        rf_report_note(&p->report, "%s", p->target->caveat);
    for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++)
        if (p->signal_problems[signal].code)
            rf_report_note(&p->report, "scored without the %s: %s", rf_signal_name(signal),
                           p->signal_problems[signal].message);
}

bool rf_plan_make(rf_planner *planner, const rf_request *request, const rf_plan_host *host, rf_plan *plan,
                  rf_error *err)
{
    rf_planning p = begin_planning(planner, request, plan);
    p.host = host;
    bool ok = make_selection(&p, err) &&
              rf_selection_apply(&p.selection.passages, p.chat, &plan->chat, &plan->removed, &plan->arena, err);
    if (ok && request->compress.tells_kept)
        ok = rf_selection_kept(&p.selection, p.chat, &plan->kept, err);
    if (ok) {
        report_caveats(&p);
        p.report.compressed = !rf_str_equal(rf_buf_str(&rf_planning_prompt(&p)->text), rf_buf_str(&p.sent->text));
        if (p.report.compressed) {
            RF_SWAP(rf_prompt, plan->prompt, p.prompt);
            RF_SWAP(rf_tokens, plan->sent, p.prompt.tokens);
        }
        plan->report = p.report;
        int n_room = plan->target.n_context - (int)(rf_prompt_length(&plan->prompt) / (1 - plan->target.margin));
        plan->max_tokens = request->max_tokens < 0 ? n_room : RF_MIN(request->max_tokens, n_room);
    }
    rf_prompt_free(&p.prompt);
    free(p.selection.passages.items);
    return ok;
}

bool rf_plan_tell(const rf_plan *plan, const rf_request *request, rf_stream *stream, rf_error *err)
{
    rf_event kept = {RF_EVENT_KEPT, .spans = plan->kept.items, .n_spans = plan->kept.n};
    return !request->compress.tells_kept || rf_stream_write(stream, &kept, err);
}

void rf_plan_free(rf_plan *plan)
{
    free(plan->kept.items);
    rf_prompt_free(&plan->prompt);
    free(plan->sent.items);
    rf_question_free(plan->question);
    rf_arena_free(&plan->arena);
    *plan = (rf_plan){0};
}
