#include "plan/split.h"

#include <stdio.h>

#include "base/macros.h"
#include "plan/droppable.h"

static bool has_paste(const rf_chat *chat)
{
    for (int i = 0; i < chat->n_messages; i++)
        if (chat->messages[i].role == RF_USER && chat->messages[i].content.n > RF_QUESTION_BYTES)
            return true;
    return false;
}

bool rf_split_applies(const rf_planning *p, const rf_decision *decision)
{
    if (decision->outcome != RF_OUTCOME_NEEDS_ALL_TEXT || !p->request->split)
        return false;
    if (rf_chat_uses_tools(p->chat) || rf_chat_newest_user(p->chat) < 0)
        return false;
    /* In a long chat without a paste, most new turns have flat scores. They must not each reread the history. */
    rf_whole_task task = p->question->whole;
    if (!task || p->question->self_contained)
        return has_paste(p->chat);
    /* These need the text's own words, which notes do not preserve. */
    return task != RF_WHOLE_TRANSLATION && task != RF_WHOLE_REWRITE;
}

bool rf_split_hand_over(const rf_planning *p, const rf_decision *decision, rf_error *err)
{
    const rf_target *target = p->target;
    int n_context = (int)(target->n_context * (1 - target->margin));
    rf_split *split = p->request->split;
    *split = (rf_split){
        .is_needed = true,
        .n_prompt = rf_prompt_length(p->sent),
        .n_context = target->max_prompt ? RF_MIN(n_context, target->max_prompt) : n_context,
        .max_prompt = p->max_prompt,
        .score_ms = p->report.score_ms,
        .signals = p->report.signals,
    };
    if (p->question->whole)
        snprintf(split->why, sizeof split->why, "the request asks for %s", rf_whole_task_name(p->question->whole));
    else
        snprintf(split->why, sizeof split->why, "%s", decision->why);
    return rf_fail(err, RF_ERR_OVERFLOW, "the prompt must be read in pieces");
}
