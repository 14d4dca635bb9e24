/* completions.c: OpenAI's /v1/completions, which continues text or token ids without a template. */
#include <math.h>

#include "base/utf8.h"
#include "server/api/openai.h"
#include "server/parse/infill.h"
#include "server/parse/prompt.h"

enum { DEFAULT_MAX_TOKENS = 16 };

static const rf_openai_names names = {"cmpl-", "text_completion", "text_completion"};

static void read_suffix(rf_reader *reader, rf_field suffix)
{
    if (reader->request->input != RF_INPUT_TEXT)
        rf_field_fail(suffix, RF_ERR_INPUT, "goes only with a prompt of text; send `prompt` as a string");
    rf_read_infill(reader, (rf_infill){suffix, reader->request->text, rf_field_text(suffix), .files.err = suffix.err});
}

void rf_completions_read_prompt(rf_reader *reader)
{
    rf_field body = reader->body, best_of = rf_field_get(body, "best_of");
    rf_request *request = reader->request;
    bool echo = rf_field_flag(rf_field_get(body, "echo"), false);
    rf_read_settings(reader);
    rf_read_prompt(reader, rf_field_need(body, "prompt"));
    if (echo) {
        rf_buf text = {0};
        rf_prompt_spell(&text, request, reader->tokenizer);
        reader->options.echo = rf_reader_keep(reader, &text);
    }

    rf_field suffix = rf_field_get(body, "suffix");
    if (rf_field_text(suffix).n && echo)
        rf_field_fail(suffix, RF_ERR_INPUT, "does not go with `echo`; leave out one of them");
    if (rf_field_text(suffix).n && reader->tokenizer) /* an upstream is sent it as it is */
        read_suffix(reader, suffix);
    if (rf_field_integer(best_of, 1, RF_MAX_CHOICES, 1) >
        rf_field_integer(rf_field_get(body, "n"), 1, RF_MAX_CHOICES, 1))
        rf_field_refuse(best_of, "ask for `n` replies with `logprobs`, and choose among them");

    rf_read_max_tokens(reader, rf_field_either(body, "max_tokens", "n_predict"));
    rf_read_stops(reader, rf_field_get(body, "stop"));
    rf_read_format(reader, rf_field_get(body, "response_format"));

    rf_field logprobs = rf_field_get(body, "logprobs");
    if (json_is_boolean(logprobs.value))
        request->top_logprobs = json_is_true(logprobs.value) ? 0 : -1;
    else
        request->top_logprobs = (int)rf_field_integer(logprobs, 0, RF_MAX_TOP_LOGPROBS, -1);
    request->prompt_logprobs = echo && request->top_logprobs >= 0;
}

static void read_completion(rf_reader *reader)
{
    if (reader->request->max_tokens < 0)
        reader->request->max_tokens = DEFAULT_MAX_TOKENS;
    rf_completions_read_prompt(reader);
}

static void read_relayed(rf_reader *reader)
{
    reader->request->is_relayed = true;
    reader->request->input = RF_INPUT_TEXT;
    reader->request->text = rf_json_str(rf_field_need(reader->body, "prompt").value);
    rf_read_relayed(reader);
}

/* Tokens are object keys here, so those that are not whole characters must stay distinct. Like OpenAI, this spells
 * out their bytes. The result is in `out`, or NULL when out of memory. */
static const char *spell_token(rf_buf *out, rf_str token)
{
    rf_buf_truncate(out, 0);
    bool has_nul = token.n && memchr(token.p, 0, token.n);
    if (rf_utf8_valid_prefix(token) == token.n && !has_nul) {
        rf_buf_put(out, token);
    } else {
        rf_buf_puts(out, "bytes:");
        for (size_t i = 0; i < token.n; i++)
            rf_buf_printf(out, "\\x%02x", (unsigned char)token.p[i]);
    }
    return out->failure ? NULL : rf_buf_str(out).p;
}

/* The items of the four parallel lists in `logprobs`. */

static json_t *token_item(const void *choice, size_t index)
{
    rf_buf spelling = {0};
    json_t *token = json_string(spell_token(&spelling, rf_choice_chosen(choice, index).text));
    rf_buf_free(&spelling);
    return token;
}

static json_t *logprob_item(const void *choice, size_t index)
{
    return rf_openai_logprob(rf_choice_chosen(choice, index).logprob);
}

/* The likeliest tokens, and the chosen one if it is not among them. */
static json_t *alternatives_item(const void *source, size_t index)
{
    const rf_choice *choice = source;
    rf_logprob chosen = rf_choice_chosen(choice, index);
    if (isnan(chosen.logprob))
        return json_null();
    json_t *top = json_object();
    rf_buf spelling = {0};
    for (size_t rank = 0; rank < choice->tokens.items[index].n_top; rank++) {
        rf_logprob entry = rf_choice_alternative(choice, index, rank);
        top = rf_json_with(top, spell_token(&spelling, entry.text), rf_openai_logprob(entry.logprob));
    }
    top = rf_json_with(top, spell_token(&spelling, chosen.text), rf_openai_logprob(chosen.logprob));
    rf_buf_free(&spelling);
    return top;
}

static json_t *offset_item(const void *source, size_t index)
{
    const rf_choice *choice = source;
    return json_integer(choice->tokens.items[index].text_offset);
}

static json_t *logprobs_json(const rf_choice *choice, rf_token_range range)
{
    json_t *lists = json_object();
    lists = rf_json_with(lists, "tokens", rf_lazy_list_json((rf_lazy_list){token_item, choice, range}));
    lists = rf_json_with(lists, "token_logprobs", rf_lazy_list_json((rf_lazy_list){logprob_item, choice, range}));
    lists = rf_json_with(lists, "top_logprobs", rf_lazy_list_json((rf_lazy_list){alternatives_item, choice, range}));
    return rf_json_with(lists, "text_offset", rf_lazy_list_json((rf_lazy_list){offset_item, choice, range}));
}

static json_t *choice_fields(const rf_choice *choice, json_t *text, rf_token_range tokens)
{
    return json_pack("{s:o, s:o}", "text", text, "logprobs",
                     choice->has_logprobs ? logprobs_json(choice, tokens) : json_null());
}

static json_t *whole_choice(const rf_choice *choice)
{
    return choice_fields(choice, rf_choice_text(choice, RF_ANSWER_TEXT), (rf_token_range){0, choice->tokens.n});
}

static json_t *whole(const rf_answer *answer)
{
    json_t *reply = rf_openai_whole(answer, &names, whole_choice);
    if (answer->has_v1)
        return reply;
    /* Without /v1, llama-server's clients take this route for its /completion. */
    return rf_json_with(reply, "content", rf_choice_text(&answer->choices[0], RF_ANSWER_TEXT));
}

static void grow_part(rf_answer *answer, const rf_answer_part *part, rf_str text, rf_token_range tokens)
{
    (void)part;
    rf_openai_chunk(answer, &names, choice_fields(answer->choice, rf_json_string(text), tokens));
}

static void end(rf_answer *answer)
{
    rf_token_range rest = rf_choice_loose_tokens(answer->choice);
    rf_openai_end(answer, &names, choice_fields(answer->choice, json_string(""), rest));
}

static void heartbeat(rf_answer *answer)
{
    grow_part(answer, NULL, RF_STR(""), (rf_token_range){0});
}

const rf_dialect rf_completions_dialect = {
    .read = read_completion,
    .read_relayed = read_relayed,
    .whole = whole,
    .grow_part = grow_part,
    .end = end,
    .fail = rf_openai_fail,
    .heartbeat = heartbeat,
};
