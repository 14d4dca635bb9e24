/* forward.h: the forward pass. Prefill, decode, batches of several users and the scoring model's windows all use it. */
#pragma once

#include "model/model.h"
#include "model/sequence.h"

/* The next tokens of one sequence, and where to put their results. The outputs are host memory. */
typedef struct {
    rf_seq *seq;
    const rf_token *tokens;
    int n_tokens;

    int n_logits;  /* how many of the last tokens need logits; may be 0 */
    float *logits; /* [n_logits, n_vocab] */

    int n_probe; /* how many of the last tokens the attention probe averages over; may be 0 */
    float *mass; /* the probe's attention weights, [its n_heads, the sequence's new length]; or NULL */

    float *hidden; /* [n_tokens, hidden size], the states after the final norm; or NULL */

    /* [n, hidden size]: the embeddings of the item's n image tokens (chat/images.h), which are all adjacent; or NULL */
    const float *image_rows;
} rf_batch_item;

typedef struct {
    int layer, head;
} rf_head;

/* An attention probe: the heads whose attention weights are wanted, in ascending order of layer. */
typedef struct {
    const rf_head *heads;
    int n_heads;
} rf_probe;

/* A runner owns a model's activation memory. That grows to fit the largest step so far, so decoding allocates nothing.
 */
typedef struct rf_runner rf_runner;

/* Borrows the model, which must be placed whenever the runner is used. On failure: NULL, with `err` set. */
rf_runner *rf_runner_new(const rf_model *model, rf_error *err);
void rf_runner_free(rf_runner *runner); /* accepts NULL */

const rf_model *rf_runner_model(const rf_runner *runner);

/* While a draft head is paused, steps of up to RF_EXACT_ROWS rows do not update it. Its keys and values of those tokens
 * are zeros, which only makes its later drafts worse. */
void rf_runner_pause_head(rf_runner *runner, rf_draft_head_kind kind, bool is_paused);

/* Returns the last stage's activation memory, for use as scratch until the next step. On failure: NULL, with `err` set.
 */
float *rf_runner_scratch(rf_runner *runner, size_t n_floats, rf_error *err);

/* Frees the activation memory and the back end's workspace. The next step allocates them again. */
void rf_runner_trim(rf_runner *runner);

/* The size of the activation memory and the workspace, for steps of `n_rows` over sequences of up to `n_context`
 * tokens. */
size_t rf_runner_bytes(const rf_model *model, rf_backend *be, int n_rows, int n_context);

/* What each stage needs beyond that, if the model has matrices on the host. */
size_t rf_runner_streaming_bytes(const rf_model_config *config, const rf_stream_sizes *sizes, int n_rows);

/* Runs one step over the placed layers and advances the sequences, which must be distinct and in the same KV pool.
 * `probe` may be NULL. If the pool has too few pages, no sequence advances. After any other failure the sequences can
 * only be freed. */
bool rf_forward(rf_runner *runner, const rf_batch_item *items, int n_items, const rf_probe *probe, rf_error *err);

/* rf_forward_speculative runs up to RF_EXACT_ROWS tokens, some of them draft tokens, without advancing any sequence.
 * rf_forward_commit must follow before the runner's next step. It advances each sequence by the first n_kept[i] tokens
 * of its item, at least 1, with exactly the result of running only those. It reads no weight matrix. If either call
 * fails, the sequences can only be freed. */
bool rf_forward_speculative(rf_runner *runner, const rf_batch_item *items, int n_items, rf_error *err);
bool rf_forward_commit(rf_runner *runner, const rf_batch_item *items, const int *n_kept, int n_items, rf_error *err);
