/* embedder.h: an embedding model, which is an encoder or a language model, with its tokenizer and its pooling.
 *
 * Opening only maps the files. Placing loads the weights onto the back end. */
#pragma once

#include "model/embedding/settings.h"
#include "model/encoder/encoder.h"

enum { RF_DEFAULT_EMBEDDING_CONTEXT = 4096 };

typedef struct {
    rf_pooling pooling;
    int n_context; /* 0: the length that the model is meant for, up to the default */
} rf_embedder_config;

typedef struct rf_embedder rf_embedder;

/* `path` is a GGUF file or a folder of safetensors. Borrows `be`. On failure: NULL, with `err` set. */
rf_embedder *rf_embedder_open(const char *path, rf_embedder_config config, rf_backend *be, rf_error *err);
void rf_embedder_close(rf_embedder *embedder); /* accepts NULL */

size_t rf_embedder_bytes(const rf_embedder *embedder); /* its peak memory on the back end */
bool rf_embedder_place(rf_embedder *embedder, rf_error *err);

/* The next four are for any thread. */

typedef struct {
    int n_dims, n_vocab;
    int max_tokens; /* of an input, with its special tokens */
    rf_pooling pooling;
    bool normalises;      /* its vectors are meant to be scaled to length 1, which is left to the caller */
    bool has_end_token;   /* rf_embedder_tokenize appends one, which should survive truncation */
    bool guesses_pooling; /* neither its files nor the config name one */
    bool on_gpu;
} rf_embedder_info;

const rf_embedder_info *rf_embedder_info_get(const rf_embedder *embedder);

/* Appends the tokens of a whole input, with the model's prompt and special tokens; or of a part of one, without. */
bool rf_embedder_tokenize(const rf_embedder *embedder, rf_str text, rf_tokens *out, rf_error *err);
bool rf_embedder_tokenize_part(const rf_embedder *embedder, rf_str text, rf_tokens *out, rf_error *err);

double rf_embedder_cost_ms(const rf_embedder *embedder, size_t n_tokens); /* from the latest steps */

/* The embedding of some inputs, in progress. Set the first three fields, and zero the rest. */
typedef struct {
    const rf_encoder_text *inputs; /* each has from 1 to max_tokens tokens of the vocabulary */
    int n_inputs;
    float *vectors; /* [n_inputs, n_dims], or without pooling [all their tokens, n_dims] */

    int n_done;
    size_t n_tokens_done; /* of those inputs */
} rf_embedding_pass;

/* Runs one batch, on the back end's thread. Call it until all inputs are done. */
bool rf_embedding_pass_step(rf_embedder *embedder, rf_embedding_pass *pass, rf_error *err);

/* Whether a language model has read only part of an input. A step of another pass makes it start that input again. */
bool rf_embedding_pass_is_mid_input(const rf_embedder *embedder, const rf_embedding_pass *pass);

/* Call this on the back end's thread before a pass that was stepped goes out of scope. */
void rf_embedding_pass_stop(rf_embedder *embedder, const rf_embedding_pass *pass);
