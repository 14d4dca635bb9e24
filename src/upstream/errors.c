#include "upstream/errors.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/macros.h"
#include "base/regex.h"
#include "base/utf8.h"
#include "upstream/json_fields.h"

/* How servers word a context overflow. The last two patterns end where a number begins.
 *
 *   llama-server   request (N tokens) exceeds the available context size (M tokens)
 *   vLLM, OpenAI   This model's maximum context length is M tokens. However, you requested T tokens (N in the
 *                  messages, ...) | your request has N input tokens | your messages resulted in N tokens
 *   SGLang         The input (N tokens) is longer than the model's context length (M tokens)
 *                  Input length (N tokens) exceeds the maximum allowed length (M tokens) */
static rf_builtin_regex overflow = {
    .source = "context_length_exceeded|exceed_context_size|maximum (?:context|model|allowed) length|"
              "(?:exceed|longer than|larger than|greater than|too (?:long|large)).{0,40}context|"
              "context.{0,20}(?:exceeded|overflow)|(?:prompt|input) is too long"};
static rf_builtin_regex context_size = {
    .source =
        "(?:context (?:length|size|window)|(?:allowed|model) length)(?: is| of| only)* \\(?(?=\\d)|tokens > (?=\\d)"};
static rf_builtin_regex prompt_size = {
    .source = "(?<!\\d)(?=\\d+ (?:input tokens|in the messages|tokens from the input|tokens >))|"
              "(?:(?:request|input|input length) \\(|resulted in |prompt \\(length )(?=\\d)"};

static int number_after(rf_builtin_regex *pattern, const char *text)
{
    size_t at = rf_builtin_regex_end(pattern, rf_cstr(text));
    long n = at == RF_NOT_FOUND ? 0 : strtol(text + at, NULL, 10);
    return n < INT_MAX / 8 ? (int)n : 0;
}

static void find_overflow(const json_t *error, rf_error *err)
{
    int status = err->http.status;
    const char *texts[] = {err->message, err->http.type, err->http.code};
    bool may_be_overflow = status == 400 || status == 413 || status == 422 || status >= 500;
    for (size_t i = 0; may_be_overflow && i < RF_COUNT(texts); i++)
        if (rf_builtin_regex_in(&overflow, rf_cstr(texts[i])))
            err->code = RF_ERR_OVERFLOW;
    int n_tokens = rf_count_at(error, "n_prompt_tokens"), n_context = rf_count_at(error, "n_ctx");
    err->n_tokens = n_tokens ? n_tokens : number_after(&prompt_size, err->message);
    err->max_tokens = n_context ? n_context : number_after(&context_size, err->message);
}

/* Copies an upstream's text into an error's field, without the key and cut at a character boundary. */
static void quote(char *out, size_t capacity, const rf_peer *peer, rf_str text)
{
    rf_buf quoted = {0};
    rf_peer_quote(peer, &quoted, text);
    snprintf(out, capacity, "%s", rf_buf_str(&quoted).p);
    out[rf_utf8_valid_prefix(rf_cstr(out))] = '\0';
    rf_buf_free(&quoted);
}

/* The details are under "error" or at the top level, where "error" or "detail" may be the message itself. */
static const json_t *details_of(const json_t *object)
{
    const json_t *inner = json_object_get(object, "error");
    return json_is_object(inner) ? inner : object;
}

static void read_error(const rf_peer *peer, int status, const json_t *error, rf_str raw_body, rf_error *err)
{
    static const char *const keys[] = {"message", "error", "detail"};
    rf_str given_message = {0};
    for (size_t i = 0; i < RF_COUNT(keys) && !given_message.n; i++)
        given_message = rf_text_at(error, keys[i]);
    char message[sizeof err->message - 64];
    quote(message, sizeof message, peer, given_message.n ? given_message : rf_str_trim(raw_body));

    if (status == 401 || status == 403) /* reworded, or the client would think that its own key is wrong */
        rf_error_set(err, RF_ERR_UPSTREAM, "the upstream refused riffle (%s); check --upstream-key", message);
    else if (given_message.n && *message)
        rf_error_set(err, RF_ERR_UPSTREAM, "%s", message);
    else
        rf_error_set(err, RF_ERR_UPSTREAM, "the upstream answered HTTP %d: %s", status,
                     *message ? message : "no reason");
    err->http.status = status >= 400 && status < 600 ? status : 502;
    quote(err->http.type, sizeof err->http.type, peer, rf_text_at(error, "type"));
    quote(err->http.code, sizeof err->http.code, peer, rf_text_at(error, "code"));
    quote(err->http.param, sizeof err->http.param, peer, rf_text_at(error, "param"));
    find_overflow(error, err);
}

bool rf_upstream_error_of_response(const rf_peer *peer, const rf_fetch *fetch, rf_error *err)
{
    json_t *object = rf_json_parse(rf_buf_str(&fetch->content), err);
    if (!object && err->code == RF_ERR_MEMORY)
        return false;
    read_error(peer, fetch->status, details_of(object), rf_buf_str(&fetch->content), err);
    memcpy(err->http.retry_after, fetch->retry_after, sizeof fetch->retry_after);
    json_decref(object);
    return false;
}

bool rf_upstream_error_of_object(const rf_peer *peer, const json_t *object, rf_error *err)
{
    int status = rf_count_at(details_of(object), "code");
    read_error(peer, status >= 400 ? status : 502, details_of(object), RF_STR(""), err);
    return false;
}

bool rf_is_upstream_error(const json_t *object)
{
    const json_t *error = json_object_get(object, "error");
    return json_is_object(error) || json_string_length(error) || rf_str_is(rf_text_at(object, "object"), "error");
}

bool rf_upstream_error_blames_model(const rf_error *err, const char *model)
{
    static rf_builtin_regex unknown_model = {.source = "model.*(?:not found|not exist|is required)"};
    return err->code == RF_ERR_UPSTREAM && (err->http.status == 404 || err->http.status == 400) &&
           rf_builtin_regex_in(&unknown_model, rf_cstr(err->message)) && (!model || strstr(err->message, model));
}

bool rf_upstream_error_blames_history(const rf_error *err)
{
    static rf_builtin_regex history_error = {
        .source = "template|jinja|role|system message|user (?:query|message)|arguments|"
                  "unterminated string|expecting (?:value|property|')"}; /* the last two are Python's JSON errors */
    int status = err->http.status;
    return err->code == RF_ERR_UPSTREAM && (status == 400 || status == 404 || status == 422 || status == 500) &&
           rf_builtin_regex_in(&history_error, rf_cstr(err->message));
}

bool rf_upstream_error_blames_images(const rf_error *err)
{
    static rf_builtin_regex image_error = {.source = "image|multi-?modal|vision|content type"};
    return err->code == RF_ERR_UPSTREAM && rf_builtin_regex_in(&image_error, rf_cstr(err->message));
}
