#include "server/parse/prompt.h"

rf_prompt rf_prompt_begin(const rf_reader *reader)
{
    return (rf_prompt){.max_tokens = reader->lease->config->plan.max_prompt};
}

void rf_prompt_add_token(rf_reader *reader, rf_prompt *prompt, rf_token token)
{
    if (token != RF_NO_TOKEN && !reader->body.err->code)
        (void)rf_array_push(&prompt->tokens, token, reader->body.err);
}

void rf_prompt_add_text(rf_reader *reader, rf_prompt *prompt, rf_str text, rf_spelling spelling)
{
    if (text.n && !reader->body.err->code)
        rf_prompt_tokenize(prompt, reader->tokenizer, text, spelling, reader->body.err);
}

/* If text was left untokenised, the tokens are already too many, and the engine refuses them. */
void rf_prompt_commit(rf_reader *reader, rf_prompt *prompt)
{
    rf_request *request = reader->request;
    rf_token *tokens = rf_reader_alloc(reader, prompt->tokens.n, sizeof *tokens);
    request->input = RF_INPUT_TOKENS;
    if (tokens && prompt->tokens.items) {
        request->tokens = memcpy(tokens, prompt->tokens.items, prompt->tokens.n * sizeof *tokens);
        request->n_tokens = (int)prompt->tokens.n;
    }
    rf_prompt_free(prompt);
}

void rf_prompt_spell(rf_buf *out, const rf_request *request, const rf_tokenizer *tokenizer)
{
    if (request->input == RF_INPUT_TEXT)
        rf_buf_put(out, request->text);
    for (int i = 0; i < request->n_tokens; i++)
        rf_buf_put(out, rf_token_text(tokenizer, request->tokens[i]));
}

/* As in llama-server, the list gets a BOS only if it begins with text. */
static void read_token_list(rf_reader *reader, rf_field list)
{
    if (!reader->tokenizer) {
        rf_field_fail(list, RF_ERR_UNSUPPORTED, "has token ids, which only the upstream knows; use /v1/completions");
        return;
    }
    rf_prompt prompt = rf_prompt_begin(reader);
    if (json_is_string(json_array_get(list.value, 0)))
        rf_prompt_add_token(reader, &prompt, rf_tokenizer_bos(reader->tokenizer));
    for (size_t i = 0; i < rf_field_count(list); i++) {
        rf_field item = rf_field_at(list, i);
        if (json_is_string(item.value))
            rf_prompt_add_text(reader, &prompt, rf_field_text(item), RF_MARKUP);
        else
            rf_prompt_add_token(reader, &prompt, rf_read_token(item, reader->tokenizer));
    }
    rf_prompt_commit(reader, &prompt);
}

bool rf_has_several_prompts(const json_t *prompts)
{
    for (size_t i = 0; i < json_array_size(prompts); i++)
        if (json_is_number(json_array_get(prompts, i)))
            return false;
    return json_array_size(prompts) > 0;
}

void rf_read_prompt(rf_reader *reader, rf_field prompts)
{
    bool several = rf_has_several_prompts(prompts.value);
    int index = rf_read_choices(reader, several ? json_array_size(prompts.value) : 1);
    rf_field prompt = several ? rf_field_at(prompts, index) : prompts;
    if (json_object_get(prompt.value, "prompt_string")) {
        rf_field_refuse(rf_field_get(prompt, "multimodal_data"),
                        "this route reads only text, so send images to /v1/chat/completions");
        prompt = rf_field_get(prompt, "prompt_string");
    }
    if (json_array_size(prompt.value)) {
        read_token_list(reader, prompt);
    } else if (json_is_string(prompt.value)) {
        reader->request->input = RF_INPUT_TEXT;
        reader->request->text = rf_field_text(prompt);
    } else {
        rf_field_fail(prompt, RF_ERR_INPUT, "must be a string or a list of at least one token id");
    }
}
