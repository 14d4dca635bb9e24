/* tokens.c: the routes that tokenise text and render templates, without running the model. */
#include "base/macros.h"
#include "base/utf8.h"
#include "chat/estimate.h"
#include "server/api/openai.h"
#include "server/respond.h"

enum { MAX_TOKENS = 2000000 }; /* for /tokenize, unless --max-prompt is higher */

/* The source of /tokenize's lazy list. */
typedef struct {
    const rf_tokenizer *tokenizer;
    rf_tokens tokens;
    bool with_pieces;
} token_list;

static json_t *token_item(const void *source, size_t index)
{
    const token_list *list = source;
    rf_token token = list->tokens.items[index];
    if (!list->with_pieces)
        return json_integer(token);
    rf_str piece = rf_token_text(list->tokenizer, token);
    bool is_utf8 = rf_utf8_valid_prefix(piece) == piece.n;
    return json_pack("{s:i, s:o}", "id", token, "piece", is_utf8 ? rf_json_string(piece) : rf_openai_bytes(piece));
}

static void free_token_list(void *owner)
{
    token_list *list = owner;
    free(list->tokens.items);
    free(list);
}

static bool require_model(const rf_call *call, rf_error *err)
{
    if (!call->lease->model)
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "%s needs a model in this server; ask the upstream itself, or serve with --model", call->route);
    return true;
}

static bool tokenize_body(const rf_call *call, token_list *list, rf_error *err)
{
    rf_field body = rf_field_root(call->body, err), content = rf_field_need(body, "content");
    rf_str text = rf_field_text(content);
    bool add_special = rf_field_flag(rf_field_get(body, "add_special"), false);
    rf_spelling spelling = rf_field_flag(rf_field_get(body, "parse_special"), true) ? RF_MARKUP : RF_PLAIN;
    list->with_pieces = rf_field_flag(rf_field_get(body, "with_pieces"), false);
    if (err->code)
        return false;

    rf_token bos = rf_tokenizer_bos(list->tokenizer);
    if (add_special && bos != RF_NO_TOKEN && !rf_array_push(&list->tokens, bos, err))
        return false;
    size_t max_tokens = RF_MAX(MAX_TOKENS, call->lease->config->plan.max_prompt);
    rf_str rest;
    if (!rf_tokenize_up_to(list->tokenizer, text, spelling, max_tokens + 1, &list->tokens, &rest, err))
        return false;
    if (list->tokens.n > max_tokens)
        rf_field_fail(content, RF_ERR_INPUT, "has more than %zu tokens; send it in parts", max_tokens);
    return !err->code;
}

bool rf_route_tokenize(const rf_call *call, rf_error *err)
{
    if (!require_model(call, err))
        return false;
    token_list *list = rf_alloc(1, sizeof *list, err);
    if (!list)
        return false;
    list->tokenizer = call->lease->tokenizer;
    if (!tokenize_body(call, list, err)) {
        free_token_list(list);
        return false;
    }
    json_t *tokens = rf_lazy_list_json((rf_lazy_list){token_item, list, {0, list->tokens.n}});
    rf_respond_lazily(call->exchange, json_pack("{s:o}", "tokens", tokens), free_token_list, list);
    return true;
}

bool rf_route_detokenize(const rf_call *call, rf_error *err)
{
    if (!require_model(call, err))
        return false;
    const rf_tokenizer *tokenizer = call->lease->tokenizer;
    rf_field list = rf_field_need(rf_field_root(call->body, err), "tokens");
    size_t n = rf_field_count(list);
    rf_token *tokens = rf_alloc(n + 1, sizeof *tokens, err);
    if (!tokens)
        return false;
    rf_read_tokens(list, tokenizer, tokens);
    rf_buf text = {.max_bytes = RF_HTTP_MAX_BODY_MIB * RF_MIB};
    for (size_t i = 0; i < n; i++)
        rf_buf_put(&text, rf_token_text(tokenizer, tokens[i]));
    if (text.failure == RF_ERR_INPUT)
        rf_field_fail(list, RF_ERR_INPUT, "spell more than %d MiB of text; send them in parts", RF_HTTP_MAX_BODY_MIB);
    if (!err->code && rf_buf_check(&text, err))
        rf_respond(call->exchange, json_pack("{s:o}", "content", rf_json_string(rf_buf_str(&text))));
    rf_buf_free(&text);
    free(tokens);
    return !err->code;
}

static bool render(const rf_call *call, void (*read)(rf_reader *reader), rf_prompt *prompt, rf_error *err)
{
    const rf_model *model = call->lease->model;
    if (model && !model->tpl) {
        *err = model->template_problem;
        return false;
    }
    rf_reply_options options = {0};
    rf_request *request = rf_read_request(read, call->body, call->lease, 0, &options, err);
    bool ok = false;
    if (request && model)
        ok = rf_template_apply(model->tpl, &request->chat, prompt, err);
    else if (request)
        ok = rf_estimate_prompt(&request->chat, prompt, err);
    rf_request_free(request);
    json_decref(options.tools);
    return ok;
}

bool rf_route_apply_template(const rf_call *call, rf_error *err)
{
    rf_prompt prompt = {.max_tokens = 1}; /* only its text is needed */
    bool ok = require_model(call, err) && render(call, rf_chat_dialect.read, &prompt, err);
    if (ok)
        rf_respond(call->exchange, json_pack("{s:o}", "prompt", rf_json_string(rf_buf_str(&prompt.text))));
    rf_prompt_free(&prompt);
    return ok;
}

static bool count_tokens(const rf_call *call, void (*read)(rf_reader *reader), rf_error *err)
{
    rf_prompt prompt = {.max_tokens = call->lease->config->plan.max_prompt};
    bool ok = render(call, read, &prompt, err);
    if (ok)
        rf_respond(call->exchange, json_pack("{s:i}", "input_tokens", rf_prompt_length(&prompt)));
    rf_prompt_free(&prompt);
    return ok;
}

bool rf_route_count_tokens(const rf_call *call, rf_error *err)
{
    return count_tokens(call, rf_messages_read_prompt, err);
}

bool rf_route_count_chat_tokens(const rf_call *call, rf_error *err)
{
    return count_tokens(call, rf_chat_dialect.read, err);
}
