#include "server/parse/embedding_input.h"

#include "server/parse/prompt.h"

enum { INPUTS_PER_CHECK = 64 }; /* for a hang-up */

#define SEND_TEXT "send text, as LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"

static bool read_parts(rf_embedding_input *in, rf_field list)
{
    rf_error *err = list.err;
    int n_vocab = rf_embedder_info_get(in->embedder)->n_vocab;
    for (size_t i = 0; i < rf_field_count(list); i++) {
        rf_field part = rf_field_at(list, i);
        json_int_t id = json_is_integer(part.value) ? json_integer_value(part.value) : -1;
        if (json_is_string(part.value))
            (void)rf_embedder_tokenize_part(in->embedder, rf_field_text(part), &in->tokens, err);
        else if (id < 0 || id >= n_vocab)
            rf_field_fail(part, RF_ERR_INPUT, "is not a token of this model, whose ids run from 0 to %d; " SEND_TEXT,
                          n_vocab - 1);
        else if (!rf_array_push(&in->tokens, (rf_token)id, err))
            return false;
    }
    return !err->code;
}

/* LangChain sends the ids of OpenAI's tokenizer, whatever the model. They lack the special token that this model ends
 * every input with. For a model that has none, only the name of one of OpenAI's models gives them away. */
static bool check_ids_are_own(const rf_embedding_input *in, rf_field field)
{
    bool is_foreign = rf_str_starts(in->model, "text-embedding-");
    if (rf_embedder_info_get(in->embedder)->has_end_token) {
        rf_tokens special = {0};
        if (rf_embedder_tokenize(in->embedder, RF_STR(""), &special, field.err))
            is_foreign = in->tokens.items[in->tokens.n - 1] != special.items[special.n - 1];
        free(special.items);
    }
    if (is_foreign)
        rf_field_fail(field, RF_ERR_INPUT,
                      "is not made of this model's token ids, with its special tokens; " SEND_TEXT);
    return !field.err->code;
}

static bool read_input(rf_embedding_input *in, rf_field field, int index)
{
    rf_tokens *tokens = &in->tokens;
    size_t start = tokens->n;
    bool is_text = json_is_string(field.value);
    if (!is_text && !json_is_array(field.value)) {
        rf_field_fail(field, RF_ERR_INPUT, "must be a string or a list of token ids");
        return false;
    }
    if (!(is_text ? rf_embedder_tokenize(in->embedder, rf_field_text(field), tokens, field.err)
                  : read_parts(in, field)))
        return false;

    size_t n_tokens = tokens->n - start;
    if (!n_tokens) {
        rf_field_fail(field, RF_ERR_INPUT, "is empty; send some text");
        return false;
    }
    if (!is_text && in->model.n && !check_ids_are_own(in, field))
        return false;
    if (n_tokens > (size_t)in->max_tokens) {
        if (!in->truncates) {
            rf_field_fail(field, RF_ERR_INPUT,
                          "is too large: it has %zu tokens, and the embedding model's maximum context length is %d; "
                          "shorten it, send \"truncate\": true, or start the server with --auto-truncate",
                          n_tokens, in->max_tokens);
            return false;
        }
        if (is_text && rf_embedder_info_get(in->embedder)->has_end_token)
            tokens->items[start + in->max_tokens - 1] = tokens->items[tokens->n - 1];
        tokens->n = start + in->max_tokens;
        if (!rf_array_push(&in->truncated, index, field.err))
            return false;
    }
    in->inputs[index].n_tokens = (int)(tokens->n - start);
    return true;
}

size_t rf_embedding_input_count(const json_t *value)
{
    return rf_has_several_prompts(value) ? json_array_size(value) : 1;
}

bool rf_embedding_input_read(rf_embedding_input *in, rf_field field, const rf_exchange *exchange)
{
    bool is_one = !rf_has_several_prompts(field.value);
    size_t n_inputs = rf_embedding_input_count(field.value);
    if (n_inputs > RF_MAX_RETRIEVAL_INPUTS)
        rf_field_fail(field, RF_ERR_INPUT, "has more than %d inputs; send several requests", RF_MAX_RETRIEVAL_INPUTS);
    in->inputs = field.err->code ? NULL : rf_alloc(n_inputs, sizeof *in->inputs, field.err);
    if (!in->inputs)
        return false;
    in->n_inputs = (int)n_inputs;
    for (int i = 0; i < in->n_inputs; i++) {
        if (i % INPUTS_PER_CHECK == 0 && !rf_exchange_wanted(exchange, field.err))
            return false;
        if (!read_input(in, is_one ? field : rf_field_at(field, i), i))
            return false;
    }
    const rf_token *next = in->tokens.items; /* the array has stopped moving */
    for (int i = 0; i < in->n_inputs; i++) {
        in->inputs[i].tokens = next;
        next += in->inputs[i].n_tokens;
    }
    return true;
}

void rf_embedding_input_free(rf_embedding_input *input)
{
    free(input->inputs);
    free(input->tokens.items);
    free(input->truncated.items);
}
