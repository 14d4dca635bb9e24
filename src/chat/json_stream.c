#include "chat/json_stream.h"

#include <ctype.h>

#include "chat/json_text.h"
#include "chat/schema.h"

enum { WANT_VALUE, WANT_KEY, WANT_COLON, WANT_COMMA, IN_KEY, IN_STRING, IN_WORD };

static void release(rf_json_stream *stream, size_t n, rf_buf *out)
{
    rf_buf_append(out, stream->pending.p, n);
    rf_buf_truncate(&stream->pending, 0);
}

static rf_json_stream_result hold_back(rf_json_stream *stream, char c, int state)
{
    rf_buf_putc(&stream->pending, c);
    stream->state = state;
    return RF_JSON_MORE;
}

static rf_json_stream_result emit(rf_json_stream *stream, char c, int state, rf_buf *out)
{
    hold_back(stream, c, state);
    release(stream, stream->pending.n, out);
    return stream->depth ? RF_JSON_MORE : RF_JSON_DONE;
}

/* `pending` is the unfinished escape, if there is one. */
static rf_json_stream_result in_string(rf_json_stream *stream, char c, rf_buf *out)
{
    size_t n = stream->pending.n;
    bool is_hex = isxdigit((unsigned char)c);
    bool continues_escape = (n == 1 && c == 'u') || (n > 1 && n < 5 && is_hex);
    bool completes_escape = (n == 1 && c && strchr("\"\\/bfnrt", c)) || (n == 5 && is_hex);
    if (continues_escape)
        return hold_back(stream, c, IN_STRING);
    if (completes_escape)
        return emit(stream, c, IN_STRING, out);

    /* Anything pending was not an escape after all, so its backslash is escaped. */
    rf_json_escape(out, rf_buf_str(&stream->pending));
    rf_buf_truncate(&stream->pending, 0);
    if (c == '\\')
        return hold_back(stream, c, IN_STRING);
    if (c == '"')
        return emit(stream, c, WANT_COMMA, out);
    rf_json_escape(out, (rf_str){&c, 1});
    return RF_JSON_MORE;
}

static rf_str pending_word(const rf_json_stream *stream)
{
    return rf_str_from(rf_buf_str(&stream->pending), stream->word_start);
}

static rf_json_stream_result in_key(rf_json_stream *stream, char c)
{
    hold_back(stream, c, IN_KEY);
    if (c != '"' || stream->pending.failure)
        return RF_JSON_MORE;
    rf_str key = pending_word(stream);
    size_t n_backslashes = 0;
    while (n_backslashes + 2 < key.n && key.p[key.n - 2 - n_backslashes] == '\\')
        n_backslashes++;
    if (n_backslashes % 2)
        return RF_JSON_MORE;
    if (!rf_json_type_in(&key, &stream->pending.failure)) {
        rf_buf_truncate(&stream->pending, stream->pending.n - 1);
        return RF_JSON_INVALID;
    }
    stream->key = (rf_span){stream->word_start + 1, stream->pending.n - 1};
    stream->state = WANT_COLON;
    return RF_JSON_MORE;
}

static bool is_unwanted_null(const rf_json_stream *stream, rf_str word)
{
    if (!stream->schema || stream->depth != 1 || !rf_str_is(word, "null"))
        return false;
    rf_str key = rf_str_slice(rf_buf_str(&stream->pending), stream->key.start, stream->key.end);
    return rf_schema_wants_absent_for_null(stream->schema, key);
}

static bool end_word(rf_json_stream *stream, rf_buf *out)
{
    rf_str word = pending_word(stream);
    if (!rf_json_type_in(&word, &stream->pending.failure))
        return false;
    if (is_unwanted_null(stream, word)) {
        stream->skips_comma = !rf_str_starts(rf_str_trim(rf_buf_str(&stream->pending)), ",");
    } else {
        rf_buf_append(out, stream->pending.p, stream->word_start);
        rf_buf_put(out, word);
    }
    rf_buf_truncate(&stream->pending, 0);
    stream->state = WANT_COMMA;
    return true;
}

static bool is_word_byte(char c)
{
    return isalnum((unsigned char)c) || c == '-' || c == '+' || c == '.';
}

static rf_json_stream_result take_comma(rf_json_stream *stream, int state)
{
    if (!stream->skips_comma)
        return hold_back(stream, ',', state);
    stream->skips_comma = false;
    stream->state = state;
    return RF_JSON_MORE;
}

static rf_json_stream_result begin_value(rf_json_stream *stream, char c, rf_buf *out)
{
    if (c == '"')
        return emit(stream, c, IN_STRING, out);
    if ((c == '{' || c == '[') && stream->depth < RF_JSON_STREAM_DEPTH) {
        stream->closers[stream->depth++] = c == '{' ? '}' : ']';
        return emit(stream, c, c == '{' ? WANT_KEY : WANT_VALUE, out);
    }
    stream->word_start = stream->pending.n;
    return is_word_byte(c) ? hold_back(stream, c, IN_WORD) : RF_JSON_INVALID;
}

rf_json_stream_result rf_json_stream_byte(rf_json_stream *stream, char c, rf_buf *out)
{
    if (stream->pending.failure)
        return RF_JSON_INVALID;
    if (stream->state == IN_STRING)
        return in_string(stream, c, out);
    if (stream->state == IN_KEY)
        return in_key(stream, c);
    if (stream->state == IN_WORD && is_word_byte(c))
        return hold_back(stream, c, IN_WORD);
    if (stream->state == IN_WORD && !end_word(stream, out))
        return RF_JSON_INVALID;
    if (c == ' ' || c == '\n' || c == '\t' || c == '\r')
        return hold_back(stream, c, stream->state);

    const char *closer = stream->depth ? &stream->closers[stream->depth - 1] : "";
    int item_state = *closer == '}' ? WANT_KEY : WANT_VALUE;
    if (c && c == *closer && (stream->state == WANT_COMMA || stream->state == item_state)) {
        if (rf_str_trim(rf_buf_str(&stream->pending)).n)
            rf_buf_truncate(&stream->pending, 0); /* a trailing comma */
        stream->depth--;
        return emit(stream, c, WANT_COMMA, out);
    }
    switch (stream->state) {
    case WANT_COMMA:
        return c == ',' ? take_comma(stream, item_state) : RF_JSON_INVALID;
    case WANT_COLON:
        return c == ':' ? hold_back(stream, c, WANT_VALUE) : RF_JSON_INVALID;
    case WANT_KEY:
        stream->word_start = stream->pending.n;
        return c == '"' ? hold_back(stream, c, IN_KEY) : RF_JSON_INVALID;
    default:
        return begin_value(stream, c, out);
    }
}

bool rf_json_stream_wants_key(const rf_json_stream *stream)
{
    return stream->state == WANT_KEY;
}

void rf_json_stream_close(rf_json_stream *stream, rf_buf *out)
{
    if (stream->state == IN_STRING)
        rf_buf_putc(out, '"');
    if (stream->state == IN_WORD && !stream->pending.failure)
        end_word(stream, out);
    while (stream->depth)
        rf_buf_putc(out, stream->closers[--stream->depth]);
    stream->state = WANT_VALUE;
}

/* Appends `text` with every string in double quotes. */
static void requote(rf_buf *out, rf_str text)
{
    char quote = 0;
    for (size_t i = 0; i < text.n; i++) {
        char c = text.p[i];
        if (quote && c == '\\' && i + 1 < text.n) {
            i++;
            rf_buf_puts(out, text.p[i] == '\'' ? "" : "\\");
            rf_buf_putc(out, text.p[i]);
        } else if (quote ? c == quote : c == '"' || c == '\'') {
            quote = (char)(quote ? 0 : c);
            rf_buf_putc(out, '"');
        } else {
            rf_buf_puts(out, c == '"' ? "\\" : "");
            rf_buf_putc(out, c);
        }
    }
}

bool rf_json_from_python(rf_buf *out, rf_str text)
{
    if (!rf_str_starts(text, "[") && !rf_str_starts(text, "{"))
        return false;
    rf_buf quoted = {0};
    requote(&quoted, text);
    rf_json_stream stream = {0};
    rf_json_stream_result result = RF_JSON_MORE;
    size_t at = 0;
    while (at < quoted.n && result == RF_JSON_MORE)
        result = rf_json_stream_byte(&stream, quoted.p[at++], out);
    if (quoted.failure || stream.pending.failure)
        out->failure = RF_ERR_MEMORY;
    bool is_whole = result == RF_JSON_DONE && at == quoted.n;
    rf_buf_free(&stream.pending);
    rf_buf_free(&quoted);
    return is_whole && !out->failure;
}

void rf_json_nesting_feed(rf_json_nesting *nesting, char c)
{
    if (nesting->after_backslash)
        nesting->after_backslash = false;
    else if (c == '"')
        nesting->in_string = !nesting->in_string;
    else if (nesting->in_string)
        nesting->after_backslash = c == '\\';
    else if (c == '{' || c == '[')
        nesting->depth++;
    else if ((c == '}' || c == ']') && nesting->depth)
        nesting->depth--;
}
