/* reply.c: a state machine driven by the rules in formats.c.
 *
 * It is fed one character at a time, so the result does not depend on how the input is split into pushes. Input waits
 * in `lookahead` while it could still match a rule of the current state. Otherwise its first character is ordinary,
 * and goes to whatever the state is reading: text, reasoning or arguments. */
#include "chat/reply.h"

#include "base/macros.h"
#include "base/utf8.h"
#include "chat/reply_internal.h"

/* Ends the current block of reasoning or text. */
static void begin_block(rf_reply *r, rf_parse_state state)
{
    rf_reply_release_hold(r);
    rf_reply_flush_text(r);
    if (r->state == RF_PARSE_DONE)
        return;
    r->state = state;
    r->code = (rf_code_tracker){0};
    r->skips_newlines = !r->rules.format.reasoning_format->is_verbatim;
}

static void end_header(rf_reply *r, rf_str closing)
{
    rf_buf_put(&r->header, closing);
    rf_str header = rf_buf_str(&r->header);
    rf_str tool = rf_reply_recipient(r, header);
    if (tool.n)
        rf_reply_begin_call(r, tool, RF_PARSE_BEFORE_ARGUMENTS);
    else if (rf_str_find(header, rf_cstr(r->rules.format.reasoning_format->reasoning_header), 0) != RF_NOT_FOUND)
        begin_block(r, RF_PARSE_REASONING);
    else
        begin_block(r, RF_PARSE_FIRST_TEXT);
    rf_buf_truncate(&r->header, 0);
}

static void put_header(rf_reply *r, rf_str character)
{
    rf_buf_put(&r->header, character);
    if (r->header.n < RF_TAG_MAX_BYTES)
        return;
    r->state = RF_PARSE_TEXT; /* too long for a header */
    rf_reply_put_text(r, rf_buf_str(&r->header));
    rf_buf_truncate(&r->header, 0);
}

static void run_action(rf_reply *r, rf_parse_action action, rf_tag_match match)
{
    switch (action) {
    case RF_SKIP:
        break;
    case RF_BEGIN_HEADER:
        begin_block(r, RF_PARSE_HEADER);
        break;
    case RF_END_HEADER:
        end_header(r, match.text);
        break;
    case RF_BEGIN_REASONING:
        begin_block(r, RF_PARSE_REASONING);
        break;
    case RF_BEGIN_ANSWER:
        begin_block(r, RF_PARSE_FIRST_TEXT);
        break;
    case RF_BEGIN_JSON_CALL:
        rf_reply_begin_call(r, match.name, RF_PARSE_JSON_ARGUMENTS);
        rf_reply_begin_json_arguments(r);
        break;
    case RF_BEGIN_GEMMA_CALL:
        rf_reply_begin_call(r, match.name, RF_PARSE_GEMMA_ARGUMENTS);
        rf_reply_begin_json_arguments(r);
        break;
    case RF_BEGIN_JSON_ARGUMENTS:
        r->state = RF_PARSE_JSON_ARGUMENTS;
        rf_reply_begin_json_arguments(r);
        break;
    case RF_BEGIN_RAW_STRING:
        rf_reply_put_gemma_quote(r, RF_PARSE_RAW_STRING);
        break;
    case RF_END_RAW_STRING:
        rf_reply_put_gemma_quote(r, RF_PARSE_GEMMA_ARGUMENTS);
        break;
    case RF_BEGIN_UNTAGGED_CALL:
    case RF_BEGIN_BUFFERED_CALL:
        rf_reply_begin_buffered_call(r, match.text, action == RF_BEGIN_UNTAGGED_CALL);
        break;
    case RF_END_BUFFERED_CALL:
        rf_reply_end_buffered_call(r, match.text);
        break;
    case RF_BEGIN_XML_CALL:
        rf_reply_begin_xml_call(r, match.name);
        break;
    case RF_END_XML_CALL:
        rf_reply_end_xml_call(r);
        break;
    case RF_BEGIN_XML_VALUE:
        rf_reply_begin_xml_value(r, match.name);
        break;
    case RF_END_XML_VALUE:
    case RF_END_UNCLOSED_VALUE:
        rf_reply_end_xml_value(r);
        break;
    case RF_END_CALL:
        r->state = RF_PARSE_AFTER_CALL;
        break;
    case RF_END_LIST:
        r->state = RF_PARSE_AFTER_LIST;
        break;
    case RF_RESUME_TEXT:
        r->state = RF_PARSE_TEXT;
        break;
    }
}

static bool apply_rule(rf_reply *r, rf_rule_match found)
{
    if (found.verdict == RF_TAG_YES) {
        run_action(r, found.action, found.match);
        rf_buf_consume(&r->lookahead, found.match.text.n);
    }
    return found.verdict == RF_TAG_YES;
}

/* Handles a character that starts no rule. Returns false if it only ended the state, and must be read again. */
static bool put_ordinary(rf_reply *r, rf_str character)
{
    switch (r->state) {
    case RF_PARSE_START:
        r->state = RF_PARSE_FIRST_TEXT;
        return false;
    case RF_PARSE_FIRST_TEXT:
    case RF_PARSE_AFTER_ARGUMENTS:
    case RF_PARSE_AFTER_CALL:
    case RF_PARSE_AFTER_LIST:
        r->state = RF_PARSE_TEXT;
        return false;
    case RF_PARSE_BEFORE_ARGUMENTS:
    case RF_PARSE_AFTER_UNTAGGED:
    case RF_PARSE_XML_PARAMETERS:
        rf_reply_finish_call(r, false);
        return false;
    case RF_PARSE_JSON_ARGUMENTS:
        return rf_reply_put_json_arguments(r, character);
    case RF_PARSE_GEMMA_ARGUMENTS:
    case RF_PARSE_BARE_KEY:
    case RF_PARSE_RAW_STRING:
        return rf_reply_put_gemma_arguments(r, character);
    case RF_PARSE_HEADER:
        put_header(r, character);
        return true;
    case RF_PARSE_BUFFERED_CALL:
        rf_reply_put_buffered_call(r, character);
        return true;
    case RF_PARSE_XML_VALUE:
        rf_reply_put_xml_value(r, character);
        return true;
    default:
        rf_reply_put_prose(r, character);
        return true;
    }
}

/* Consumes the lookahead until it is empty or a rule needs more input. */
static void drain(rf_reply *r)
{
    while (r->lookahead.n && r->state != RF_PARSE_DONE) {
        rf_str lookahead = rf_buf_str(&r->lookahead);
        if (r->skips_newlines && lookahead.p[0] == '\n') {
            rf_buf_consume(&r->lookahead, 1);
            continue;
        }
        r->skips_newlines = false;

        bool is_trailing_space = r->input_ended && r->state == RF_PARSE_TEXT && rf_str_trim(lookahead).n == 0;
        if (is_trailing_space && r->n_calls)
            return;
        if (rf_reply_held_call_is_example(r, lookahead.p[0])) {
            rf_reply_release_hold(r);
            continue;
        }

        rf_rule_match found = rf_reply_find_rule(r);
        if (found.verdict == RF_TAG_MAYBE)
            return;
        if (found.hold != RF_HOLD_NONE)
            rf_reply_begin_hold(r, found.hold, found.call_start);
        else if (apply_rule(r, found))
            continue;
        size_t n_bytes = 0;
        rf_utf8_next(lookahead, &n_bytes);
        if (put_ordinary(r, rf_str_slice(lookahead, 0, n_bytes)))
            rf_buf_consume(&r->lookahead, n_bytes);
    }
}

/* A model can write bytes that are not valid UTF-8. They are dropped. */
static void feed_characters(rf_reply *r, rf_str text)
{
    size_t at = 0;
    while (at < text.n && r->state != RF_PARSE_DONE) {
        size_t start = at;
        int32_t c = rf_utf8_next(text, &at);
        bool is_invalid = c == RF_REPLACEMENT_CHARACTER && at == start + 1;
        if (is_invalid)
            continue;
        rf_utf8_put(&r->lookahead, c);
        drain(r);
    }
}

static bool finish_push(rf_reply *r, rf_error *err)
{
    rf_reply_flush_part(r);
    if (rf_reply_failed(r))
        return rf_fail_memory(err);
    return true;
}

bool rf_reply_push(rf_reply *r, rf_str bytes, rf_error *err)
{
    if (r->input_ended)
        return true;
    rf_buf_put(&r->partial_character, bytes);
    rf_str input = rf_buf_str(&r->partial_character);
    size_t n_complete = input.n - rf_utf8_unfinished(input);
    feed_characters(r, rf_str_slice(input, 0, n_complete));
    rf_buf_consume(&r->partial_character, n_complete);
    return finish_push(r, err);
}

static void end_input(rf_reply *r)
{
    r->input_ended = true;
    drain(r);
}

/* Parses the held text as an answer of its own. */
static void replay_held_call(rf_reply *r)
{
    rf_str call = rf_reply_held_call(r);
    rf_buf held = r->hold.text;
    r->hold = (rf_hold){.is_replaying = true, .text.failure = held.failure};
    r->code = (rf_code_tracker){0};
    r->state = RF_PARSE_FIRST_TEXT;
    r->input_ended = false;
    rf_buf_truncate(&r->lookahead, 0);
    feed_characters(r, call);
    end_input(r);
    rf_buf_free(&held);
}

bool rf_reply_end(rf_reply *r, bool cut_short, rf_error *err)
{
    if (r->input_ended)
        return true;
    end_input(r);
    if (cut_short || rf_reply_held_call_is_example(r, '\n'))
        rf_reply_release_hold(r);
    if (r->hold.kind != RF_HOLD_NONE)
        replay_held_call(r);
    rf_reply_finish_call(r, cut_short);
    rf_reply_flush_text(r);
    return finish_push(r, err);
}

rf_reply_status rf_reply_status_of(const rf_reply *r)
{
    return (rf_reply_status){
        .is_over = r->state == RF_PARSE_DONE,
        .stop = r->stops.found,
        .in_reasoning = r->state == RF_PARSE_REASONING,
        .n_calls = r->n_calls,
    };
}

rf_str rf_reply_bytes(const rf_tokenizer *tokenizer, rf_token token)
{
    rf_str text = rf_token_text(tokenizer, token);
    bool is_hidden = rf_token_kind_of(tokenizer, token) == RF_TOKEN_CONTROL && !rf_is_format_token(text);
    return is_hidden ? RF_STR("") : text;
}

rf_reply *rf_reply_new(const rf_reply_rules *rules, rf_reply_callback *callback, void *context, rf_error *err)
{
    static const rf_parse_state first_states[] = {
        [RF_REASONING_NONE] = RF_PARSE_FIRST_TEXT,
        [RF_REASONING_POSSIBLE] = RF_PARSE_START,
        [RF_REASONING_OPEN] = RF_PARSE_REASONING,
    };
    rf_reply *r = rf_alloc(1, sizeof *r, err);
    if (!r)
        return NULL;
    *r = (rf_reply){
        .rules = *rules, .state = first_states[rules->format.reasoning], .callback = callback, .context = context};
    if (rf_stop_matcher_init(&r->stops, rules->stops, rules->n_stops, err))
        return r;
    rf_reply_free(r);
    return NULL;
}

void rf_reply_free(rf_reply *r)
{
    if (!r)
        return;
    rf_buf_free(&r->partial_character);
    rf_buf_free(&r->lookahead);
    rf_buf_free(&r->part);
    rf_stop_matcher_free(&r->stops);
    rf_buf_free(&r->json_arguments.pending);
    rf_buf_free(&r->buffered.text);
    rf_buf_free(&r->xml_value.pending);
    rf_buf_free(&r->xml_keys);
    rf_buf_free(&r->header);
    rf_buf_free(&r->hold.text);
    free(r);
}
