/* plan.c: plans an admitted request. It resumes the selection of the previous turn, shortens the new text, recalls what
 * a follow-up lacks, and stores the result. */
#include "plan/plan.h"

#include "base/macros.h"
#include "plan/client_pins.h"
#include "plan/recall.h"
#include "plan/split.h"
#include "request/stream_writer.h"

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

    bool may_be_whole = !p->is_forced && rf_planning_fits(p, p->sent);
    if (!has_pins ||
        (may_be_whole && rf_planning_uncached(p, p->sent).n_tokens <= rf_planning_uncached(p, &p->prompt).n_tokens))
        rf_selection_clear(&p->selection);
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
    rf_shortened done = {0};
    bool ok = rf_selection_compressed(&p->selection, p->chat, &earlier, err) && rf_shorten(p, &done, err);
    if (ok && earlier.n && !done.rebuilt && has_new_question)
        ok = rf_recall(p, &earlier, n_settled, &done, err);
    free(earlier.items);
    if (!ok)
        return false;

    if (earlier.n && !done.rebuilt)
        rf_report_note(&p->report, "earlier text is served as it was before");
    if (p->report.recalled_tokens)
        rf_report_note(&p->report, "%d tokens of it were recalled for this question", p->report.recalled_tokens);
    if (!rf_planning_fits(p, rf_planning_prompt(p)))
        return rf_planning_fail_overflow(p, RF_PINS_TOO_LONG, err);
    store_selection(p, n_settled && !done.rebuilt);
    return true;
}

static bool make_selection(rf_planning *p, rf_error *err)
{
    rf_decision decision = rf_policy_decide(p, NULL, rf_planning_fits(p, p->sent));
    if (rf_split_applies(p, &decision)) /* admission refused any other that cannot be made to fit */
        return rf_split_hand_over(p, &decision, err);
    if (decision.outcome == RF_OUTCOME_WHOLE) {
        rf_policy_report_whole(p, &decision);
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

/* Makes the plan serve the selection. */
static bool finish(rf_planning *p, rf_plan *plan, rf_error *err)
{
    const rf_request *request = p->request;
    if (!rf_selection_apply(&p->selection.passages, p->chat, &plan->chat, &plan->removed, &plan->arena, err))
        return false;
    if (request->compress.tells_kept && !rf_selection_kept(&p->selection, p->chat, &plan->kept, err))
        return false;
    report_caveats(p);
    p->report.compressed = !rf_str_equal(rf_buf_str(&rf_planning_prompt(p)->text), rf_buf_str(&p->sent->text));
    if (p->report.compressed) {
        RF_SWAP(rf_prompt, plan->prompt, p->prompt);
        RF_SWAP(rf_tokens, plan->sent, p->prompt.tokens);
    }
    plan->report = p->report;
    int n_room = plan->target.n_context - (int)(rf_prompt_length(&plan->prompt) / (1 - plan->target.margin));
    plan->max_tokens = request->max_tokens < 0 ? n_room : RF_MIN(request->max_tokens, n_room);
    return true;
}

bool rf_plan_make(rf_planner *planner, const rf_request *request, const rf_plan_host *host, rf_plan *plan,
                  rf_error *err)
{
    rf_planning p = rf_planning_begin(planner, request, plan);
    p.host = host;
    bool ok = make_selection(&p, err) && finish(&p, plan, err);
    rf_prompt_free(&p.prompt);
    free(p.selection.passages.items);
    return ok;
}

bool rf_plan_is_cached_whole(const rf_planner *planner, const rf_plan *plan, int n_uncached)
{
    enum { FEW_TOKENS = 64, CACHED_PER_UNCACHED = 8 };
    int n_cached = rf_prompt_length(&plan->prompt) - n_uncached;
    bool is_rest_short = n_uncached < RF_MAX(planner->config.min_tokens, FEW_TOKENS);
    return plan->may_stay_whole && is_rest_short && n_cached / CACHED_PER_UNCACHED >= n_uncached;
}

bool rf_plan_keep_whole(const rf_planner *planner, const rf_request *request, rf_plan *plan, rf_error *err)
{
    rf_planning p = rf_planning_begin(planner, request, plan);
    rf_report_note(&p.report, "the whole text is in the cache");
    return finish(&p, plan, err);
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
