/* embedding_input.h: the inputs of an embedding request, as tokens. */
#pragma once

#include "model/embedding/embedder.h"
#include "server/http.h"
#include "server/parse/field.h"

enum { RF_MAX_RETRIEVAL_INPUTS = 16384 }; /* texts to embed, or documents to rerank */

/* Set the first four fields, and zero the rest. */
typedef struct {
    const rf_embedder *embedder;
    int max_tokens; /* of one input */
    bool truncates; /* a longer input; otherwise it is an error */
    rf_str model;   /* the name that an OpenAI client gave, or empty. Its token ids are then checked. */

    rf_encoder_text *inputs;
    int n_inputs;
    rf_tokens tokens;        /* of all the inputs */
    RF_ARRAY(int) truncated; /* their indices */
} rf_embedding_input;

/* `field` is one input or a list of them. An input is a text, which gets the model's special tokens, or a list of token
 * ids and texts, which gets none. Stops if the client hangs up. Free `input` even on failure. */
bool rf_embedding_input_read(rf_embedding_input *input, rf_field field, const rf_exchange *exchange);
void rf_embedding_input_free(rf_embedding_input *input);

size_t rf_embedding_input_count(const json_t *value); /* the inputs in such a field */
