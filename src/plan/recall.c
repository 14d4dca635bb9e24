#include "plan/recall.h"

#include <limits.h>

#include "base/macros.h"
#include "compress/select.h"
#include "plan/logs.h"
#include "plan/split.h"

enum {
    N_RECENT_PASTES = 16,      /* finding the question of each one reads the chat up to it */
    FIXED_RECALL_TOKENS = 640, /* the most that a follow-up recalls when the budget does not follow the evidence */
};

/* Adds a message to `parts`, without the question that came with it: a similar question would match that better than
 * any evidence. */
static bool add_without_request(rf_passages *parts, const rf_planning *p, rf_passage message, rf_error *err)
{
    rf_chat up_to_message = *p->chat;
    up_to_message.n_messages = message.message + 1;
    rf_question *asked = rf_question_find(&up_to_message, (rf_str){0}, err);
    bool ok = asked != NULL;
    for (size_t i = 0; ok && asked->found && i < asked->requests.n; i++) {
        rf_passage request = asked->requests.items[i];
        if (request.message != message.message || !rf_selection_contains(&p->selection, &(rf_passages){&request, 1, 1}))
            continue;
        if (request.span.start > message.span.start)
            ok = rf_passages_add(parts, message.message, message.span.start, request.span.start, err);
        message.span.start = request.span.end;
    }
    rf_question_free(asked);
    return ok && (message.span.start == message.span.end || rf_array_push(parts, message, err));
}

/* The question may be about text that is new and served whole. Without it, the scores would wrongly look flat. */
static bool add_new_text(rf_pass *pass, const rf_planning *p, int first_message, rf_error *err)
{
    rf_scope scope = {first_message, SIZE_MAX, true, RF_SHORT_TURN_BYTES};
    rf_passages parts = {0}, pins = {0};
    bool ok = rf_droppable(p->chat, p->question, scope, &parts, &pins, err) &&
              rf_passages_append(&pass->parts, &parts, err) && rf_passages_append(&pass->fixed, &parts, err);
    free(parts.items);
    free(pins.items);
    return ok;
}

/* Makes the parts of an empty pass the compressed `messages`, and any long text from `first_new_message` on. */
static bool begin_pass(rf_pass *pass, const rf_planning *p, const rf_passages *messages, int first_new_message,
                       rf_error *err)
{
    pass->recalls = true;
    int n_pastes_left = 0;
    for (size_t i = 0; i < messages->n; i++)
        n_pastes_left += messages->items[i].span.end > RF_SHORT_TURN_BYTES;
    for (size_t i = 0; i < messages->n; i++) {
        rf_passage message = messages->items[i];
        bool is_long = message.span.end > RF_SHORT_TURN_BYTES;
        bool is_paste = is_long && p->chat->messages[message.message].role == RF_USER;
        n_pastes_left -= is_long;
        bool ok = is_paste && n_pastes_left < N_RECENT_PASTES ? add_without_request(&pass->parts, p, message, err)
                                                              : rf_array_push(&pass->parts, message, err);
        if (!ok)
            return false;
    }
    return add_new_text(pass, p, first_new_message, err);
}

bool rf_recall_adopt(rf_planning *p, rf_passages *passages, bool *fits, rf_error *err)
{
    rf_prompt prompt = {0};
    bool ok = rf_planning_render(p, passages, &prompt, err);
    *fits = ok && rf_planning_fits(p, &prompt);
    if (*fits) {
        p->report.recalled_tokens += rf_prompt_length(&prompt) - rf_prompt_length(&p->prompt);
        RF_SWAP(rf_passages, p->selection.passages, *passages);
        RF_SWAP(rf_prompt, p->prompt, prompt);
    }
    rf_prompt_free(&prompt);
    return ok;
}

static bool add_if_they_fit(const rf_pass *pass, rf_planning *p, const rf_spans *excerpts, bool *fits, rf_error *err)
{
    rf_passages passages = {0};
    bool ok = rf_passages_append(&passages, &p->selection.passages, err) &&
              rf_passages_from_spans(&passages, &pass->parts, excerpts, rf_chat_newest_user(p->chat), err) &&
              rf_recall_adopt(p, &passages, fits, err);
    free(passages.items);
    return ok;
}

/* Adds the missing evidence among the scored pass's best `max_tokens`. If the prompt would no longer fit, it adds
 * nothing and clears `fits`. */
static bool add_excerpts(const rf_pass *pass, rf_planning *p, int max_tokens, bool *fits, rf_error *err)
{
    rf_spans served = {0}, missing = {0};
    *fits = true;
    bool ok = rf_selection_served(&served, &p->selection, &pass->fixed, &pass->parts, err) &&
              rf_select_missing(pass->scores, &served, max_tokens, &missing, err);
    if (ok && missing.n)
        ok = add_if_they_fit(pass, p, &missing, fits, err);
    free(served.items);
    free(missing.items);
    return ok;
}

/* Forgets how earlier turns were served, and plans as for a conversation that is new. */
static bool start_over(rf_planning *p, const rf_decision *decision, rf_shortened *done, rf_error *err)
{
    rf_selection_clear(&p->selection);
    p->report.reason[0] = '\0';
    p->report.recalled_tokens = 0;
    *done = (rf_shortened){.rebuilt = true};
    if (decision->outcome != RF_OUTCOME_WHOLE)
        return rf_shorten(p, done, err);
    rf_policy_report_whole(p, decision);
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
static bool recall_text(rf_planning *p, const rf_passages *earlier, int n_settled, rf_shortened *done, rf_error *err)
{
    rf_pass pass = {.share = p->keep ? p->keep : p->selection.keep};
    rf_decision decision;
    bool ok = begin_pass(&pass, p, earlier, done->selected ? p->chat->n_messages : n_settled, err) &&
              rf_shorten_decide(p, &pass, rf_prompt_length(p->sent), rf_planning_fits(p, p->sent), &decision, err);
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
        ok = add_excerpts(&pass, p, recall_budget(p, &pass), &can_stay, err);
    if (ok && !can_stay)
        ok = start_over(p, &decision, done, err);
    else if (ok && lacks_text)
        rf_policy_warn_of_missing_text(p, &decision);
done:
    rf_pass_free(&pass);
    return ok;
}

/* Summarised logs are too long to score again, so they are searched first and left out of the rest. */
bool rf_recall(rf_planning *p, const rf_passages *earlier, int n_settled, rf_shortened *done, rf_error *err)
{
    rf_passages others = {0};
    bool fits = true;
    bool ok = rf_passages_append(&others, earlier, err) && rf_logs_recall(&others, p, &fits, err);
    if (ok && !fits)
        ok = start_over(p, &(rf_decision){.outcome = RF_OUTCOME_COMPRESS}, done, err);
    else if (ok && others.n)
        ok = recall_text(p, &others, n_settled, done, err);
    free(others.items);
    return ok;
}
