/* admit.c: renders a request, finds its question, and refuses it if no plan could make it fit. */
#include "plan/split.h"

/* For a prompt that is too long as it was sent. */
static bool check_can_fit(const rf_planning *p, rf_error *err)
{
    if (rf_chat_image_tokens(p->chat) > p->max_prompt)
        return rf_planning_fail_overflow(p, "its images alone take more than that", err);
    rf_decision decision = rf_policy_decide(p, NULL, false);
    /* A summary of a part would pass for one of the whole, so such a task is read in pieces or else refused. */
    bool lacks_text = decision.outcome == RF_OUTCOME_NEEDS_ALL_TEXT && !rf_split_applies(p, &decision);
    if (decision.outcome == RF_OUTCOME_OVERFLOW || lacks_text)
        return rf_planning_fail_overflow(p, decision.why, err);
    rf_pass pass = {0};
    bool ok = rf_pass_measure(&pass, p, RF_ALL_TURNS, err);
    if (ok && pass.n_floor > p->max_prompt)
        ok = rf_planning_fail_overflow(p, RF_PINS_TOO_LONG, err);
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
    rf_planning p = rf_planning_begin(planner, request, plan);
    plan->may_stay_whole = !p.is_forced && rf_planning_fits(&p, p.sent);

    bool is_long = !plan->may_stay_whole || n_tokens >= planner->config.min_tokens;
    if (is_long && rf_policy_decide(&p, NULL, rf_planning_fits(&p, p.sent)).outcome == RF_OUTCOME_COMPRESS) {
        plan->question = rf_question_find(p.chat, request->compress.query, err);
        if (!plan->question)
            return false;
        p.question = plan->question;
    }
    if (plan->reserves_thinking && !rf_planning_fits(&p, p.sent) && !check_can_fit(&p, &(rf_error){0})) {
        plan->reserves_thinking = false; /* less room to think is better than a refusal */
        p = rf_planning_begin(planner, request, plan);
    }
    return rf_planning_fits(&p, p.sent) || check_can_fit(&p, err);
}
