/* driver_parts.c: gathers a choice's text, reasoning and tool calls into parts, and streams them as they grow. */
#include "base/macros.h"
#include "server/api/driver.h"
#include "server/api/reply_memory.h"

/* The part that is still growing, or NULL. */
static rf_answer_part *current_part(rf_driver *d)
{
    rf_choice *choice = d->answer.choice;
    rf_answer_part *last = choice->parts.n ? &choice->parts.items[choice->parts.n - 1] : NULL;
    return last && last->is_open ? last : NULL;
}

static void grow_part(rf_driver *d, rf_answer_part *part, rf_str text)
{
    rf_answer *answer = &d->answer;
    d->text_bytes += text.n;
    if (!answer->options.streamed && d->text_bytes > RF_MAX_GATHERED_TEXT_MIB * RF_MIB) {
        rf_error_set(&answer->error, RF_ERR_INPUT,
                     "the replies have more than %d MiB of text together; stream them, or ask for fewer",
                     RF_MAX_GATHERED_TEXT_MIB);
        return;
    }
    rf_choice *choice = answer->choice;
    rf_token_range tokens = rf_choice_loose_tokens(choice);
    choice->n_tokens_in_parts = tokens.end;
    part->tokens.end = tokens.end;
    rf_buf_put(&part->text, text);
    if (rf_buf_check(&part->text, &answer->error) && answer->options.streamed)
        d->dialect->grow_part(answer, part, text, tokens);
}

/* Replaces the JSON arguments that the model wrote for a custom tool with the text that they wrap. */
static void unwrap_custom_input(rf_driver *d, rf_answer_part *part)
{
    rf_buf input = {0};
    bool ok = rf_buf_check(&part->text, &d->answer.error) &&
              rf_custom_input(&input, rf_buf_str(&part->text), &d->answer.error);
    rf_buf_truncate(&part->text, 0);
    if (ok)
        grow_part(d, part, rf_buf_str(&input));
    rf_buf_free(&input);
}

void rf_driver_close_part(rf_driver *d, bool is_cut_short)
{
    rf_answer_part *part = current_part(d);
    if (!part)
        return;
    if (part->kind == RF_ANSWER_CUSTOM_CALL)
        unwrap_custom_input(d, part);
    part->is_open = false;
    part->is_cut_short = is_cut_short;
    if (d->answer.options.streamed && d->dialect->close_part)
        d->dialect->close_part(&d->answer, part);
}

static rf_answer_part *add_part(rf_driver *d, rf_answer_part part)
{
    rf_choice *choice = d->answer.choice;
    rf_driver_close_part(d, false);
    part.index = (int)choice->parts.n;
    part.id = rf_id_new();
    part.tokens = (rf_token_range){choice->n_tokens_in_parts, choice->n_tokens_in_parts};
    part.is_open = true;
    if (!rf_array_push(&choice->parts, part, &d->answer.error))
        return NULL;
    if (d->answer.options.streamed && d->dialect->open_part)
        d->dialect->open_part(&d->answer, current_part(d));
    return current_part(d);
}

void rf_driver_add_text(rf_driver *d, rf_answer_part_kind kind, rf_str text)
{
    if (!text.n)
        return;
    rf_answer_part *part = current_part(d);
    if (!part || part->kind != kind)
        part = add_part(d, (rf_answer_part){.kind = kind});
    if (part)
        grow_part(d, part, text);
}

void rf_driver_set_think_tags(rf_driver *d, bool is_open)
{
    if (d->is_in_think_tags != is_open)
        rf_driver_add_text(d, RF_ANSWER_TEXT, is_open ? RF_STR("<think>\n") : RF_STR("\n</think>\n\n"));
    d->is_in_think_tags = is_open;
}

void rf_driver_add_reasoning(rf_driver *d, rf_str text)
{
    bool is_inline = d->answer.options.inlines_reasoning;
    rf_driver_set_think_tags(d, is_inline);
    rf_driver_add_text(d, is_inline ? RF_ANSWER_TEXT : RF_ANSWER_REASONING, text);
}

const char *rf_driver_copy_text(rf_driver *d, rf_str text)
{
    return text.p ? rf_arena_copy(&d->arena, text, &d->answer.error).p : NULL;
}

void rf_driver_add_call(rf_driver *d, rf_str name)
{
    rf_answer_part part = {.kind = RF_ANSWER_CALL, .name = rf_driver_copy_text(d, name)};
    part.call_index = d->answer.choice->n_calls++;
    const json_t *client_tool = part.name ? json_object_get(d->answer.options.tools, part.name) : NULL;
    if (client_tool) {
        part.name = rf_driver_copy_text(d, rf_json_str(json_object_get(client_tool, "name")));
        part.tool_namespace = rf_driver_copy_text(d, rf_json_str(json_object_get(client_tool, "namespace")));
        if (json_is_true(json_object_get(client_tool, "custom")))
            part.kind = RF_ANSWER_CUSTOM_CALL;
    }
    if (!d->answer.error.code)
        add_part(d, part);
}

void rf_driver_add_arguments(rf_driver *d, rf_str text)
{
    rf_answer_part *part = current_part(d);
    if (part && part->kind == RF_ANSWER_CUSTOM_CALL)
        rf_buf_put(&part->text, text); /* nothing is sent until close_part has unwrapped them */
    else if (part && text.n)
        grow_part(d, part, text);
}

void rf_driver_add_logprob(rf_driver *d, const rf_event *event)
{
    d->n_logprobs += 1 + event->n_top;
    if (d->n_logprobs > RF_MAX_LOGPROBS)
        rf_error_set(&d->answer.error, RF_ERR_INPUT,
                     "the reply has more than %d log probabilities; ask for fewer alternatives, tokens or replies",
                     RF_MAX_LOGPROBS);
    else
        rf_choice_add_logprob(d->answer.choice, event, &d->answer.error);
}
