#include "plan/planning.h"

#include "base/macros.h"

enum { REPLY_TOKENS = 1024, THINKING_REPLY_TOKENS = 32768 };

rf_planning rf_planning_begin(const rf_planner *planner, const rf_request *request, const rf_plan *plan)
{
    int n_reply = RF_MIN(REPLY_TOKENS, plan->target.n_context / 2);
    if (plan->reserves_thinking)
        n_reply = RF_MAX(n_reply, RF_MIN(THINKING_REPLY_TOKENS, plan->target.n_context / 4));
    if (request->max_tokens >= 0)
        n_reply = RF_MIN(n_reply, request->max_tokens);
    int n_room = (int)((plan->target.n_context - n_reply) * (1 - plan->target.margin));
    rf_compress_mode mode =
        request->compress.mode != RF_COMPRESS_DEFAULT ? request->compress.mode : planner->config.mode;
    return (rf_planning){
        .planner = (rf_planner *)planner,
        .target = &plan->target,
        .request = request,
        .chat = &request->chat,
        .sent = &plan->prompt,
        .question = plan->question,
        .is_off = mode == RF_COMPRESS_OFF,
        .is_forced = mode == RF_COMPRESS_ON,
        .keep = request->compress.keep ? request->compress.keep : planner->config.keep,
        .max_prompt = plan->target.max_prompt ? RF_MIN(plan->target.max_prompt, n_room) : n_room,
        .report = plan->report,
    };
}

bool rf_planning_render(const rf_planning *p, rf_passages *passages, rf_prompt *prompt, rf_error *err)
{
    rf_request served = *p->request;
    rf_arena arena = {0};
    rf_passages_normalise(passages);
    bool ok = rf_selection_apply(passages, p->chat, &served.chat, NULL, &arena, err) &&
              p->target->render(p->target->context, &served, prompt, err);
    rf_arena_free(&arena);
    return ok;
}

bool rf_planning_fail_overflow(const rf_planning *p, const char *why, rf_error *err)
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
