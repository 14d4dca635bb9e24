#include "server/api/choice.h"

json_t *rf_part_arguments(const rf_answer_part *part, rf_error *err)
{
    bool has_none = !part->text.n && !part->is_cut_short;
    json_t *arguments = rf_json_parse(has_none ? RF_STR("{}") : rf_buf_str(&part->text), err);
    if (json_is_object(arguments))
        return arguments;
    json_decref(arguments);
    return NULL;
}

bool rf_choice_has(const rf_choice *choice, rf_answer_part_kind kind)
{
    for (size_t i = 0; i < choice->parts.n; i++)
        if (choice->parts.items[i].kind == kind)
            return true;
    return false;
}

json_t *rf_choice_text(const rf_choice *choice, rf_answer_part_kind kind)
{
    rf_buf text = {0};
    for (size_t i = 0; i < choice->parts.n; i++)
        if (choice->parts.items[i].kind == kind)
            rf_buf_put(&text, rf_buf_str(&choice->parts.items[i].text));
    json_t *joined = text.failure ? NULL : rf_json_string(rf_buf_str(&text));
    rf_buf_free(&text);
    return joined;
}

static void append_logprob(rf_choice *choice, const rf_logprob *entry)
{
    choice->logprobs.items[choice->logprobs.n++] = (rf_packed_logprob){entry->token, entry->logprob};
}

bool rf_choice_add_logprob(rf_choice *choice, const rf_event *event, rf_error *err)
{
    rf_scored_token token = {choice->logprobs.n, event->n_top, choice->n_characters};
    if (!rf_array_reserve(&choice->logprobs, 1 + event->n_top, err) || !rf_array_push(&choice->tokens, token, err))
        return false;
    append_logprob(choice, &event->chosen);
    for (int i = 0; i < event->n_top; i++)
        append_logprob(choice, &event->top[i]);

    rf_str text = event->chosen.text;
    for (size_t i = 0; i < text.n; i++)
        if ((text.p[i] & 0xC0) != 0x80) /* not a UTF-8 continuation byte */
            choice->n_characters++;
    return true;
}

static rf_logprob unpack(const rf_choice *choice, size_t at)
{
    rf_packed_logprob entry = choice->logprobs.items[at];
    return (rf_logprob){entry.token, rf_token_text(choice->tokenizer, entry.token), entry.logprob};
}

rf_logprob rf_choice_chosen(const rf_choice *choice, size_t index)
{
    return unpack(choice, choice->tokens.items[index].first);
}

rf_logprob rf_choice_alternative(const rf_choice *choice, size_t index, size_t rank)
{
    return unpack(choice, choice->tokens.items[index].first + 1 + rank);
}

void rf_choice_free(rf_choice *choice)
{
    for (size_t i = 0; i < choice->parts.n; i++)
        rf_buf_free(&choice->parts.items[i].text);
    json_decref(choice->result);
    free(choice->parts.items);
    free(choice->tokens.items);
    free(choice->logprobs.items);
    *choice = (rf_choice){0};
}
