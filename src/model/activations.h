/* activations.h: how a step's activations are laid out in a stage's memory. T is the number of rows in the step, and D
 * the hidden size. */
#pragma once

#include "model/host_weights.h"

enum { RF_HEAD_ROWS = 32 }; /* logits are computed this many rows at a time, since one row can be a megabyte */

typedef struct {
    int n_rows, n_logits;
    int n_probe_heads;
    int n_attended; /* the sum of the sequences' lengths after the step */
    bool speculative, wants_hidden;
} rf_step_size;

typedef struct {
    rf_tensor x;             /* [T, D], the residual stream */
    rf_tensor layer_inputs;  /* [T, L P], in a model with per-layer inputs */
    rf_tensor head_input;    /* [RF_HEAD_ROWS, D], the rows whose logits are wanted */
    rf_tensor probe_weights; /* [the probe's heads, n_attended] */
    rf_tensor taps;          /* [T, taps D]: x after each layer that a DFlash head reads */
    size_t n_carried;        /* the floats of all those, which go from one stage to the next */
    float *records;          /* in a speculative step: the delta nets' inputs, kept until the commit */

    /* The layers, then the draft heads, and then the logits use the same memory. */
    float *scratch;
    rf_tensor logits; /* [RF_HEAD_ROWS, vocabulary] */
    rf_tensor hidden; /* [T, D], if it is wanted */
} rf_activations;

/* Lays a stage's activations out in `memory`, which may be NULL, and returns how many floats they take. Without
 * `stage`, the memory for host weights is left out. */
size_t rf_activations_lay_out(rf_activations *a, rf_stage_pass *stage, float *memory, const rf_model *model,
                              rf_step_size size);
