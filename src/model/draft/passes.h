/* passes.h: what the draft heads do in each step of their target. head.h has the call that proposes tokens. */
#pragma once

#include "model/sequence.h"

/* A step of the target whose layers have run. */
typedef struct {
    const rf_kv_pool *kv_pool;
    const rf_batch_span *spans;
    int n_spans;
    const rf_token *tokens;
    rf_tensor x, taps; /* the residual stream after the last layer, and after each layer that a DFlash head reads */
} rf_target_step;

/* Whether a head of the target needs x from every step. An assistant needs it only from those that give logits. */
bool rf_draft_heads_read_every_step(const rf_model *target);

/* Zeroes a head's part of a span's last page, if the span begins that page, so that a paused head leaves no gap
 * undefined. */
void rf_draft_head_clear_new_pages(const rf_model *head, const rf_target_step *step);

/* Stores the keys and values of one of the target's draft heads for the rows of the step. */
void rf_draft_head_update(const rf_model *target, rf_draft_head_kind kind, const rf_target_step *step, float *memory);

/* The size of that memory, and of the scratch that a head takes from its runner to propose tokens. */
size_t rf_draft_update_floats(const rf_model *target, int n_rows);
size_t rf_draft_propose_floats(const rf_model *head);
