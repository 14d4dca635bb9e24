/* host_weights.h: the weights that a model on a GPU keeps in host memory, and the operations that may meet one.
 *
 * They are held once, in the CPU back end's layout. In a short step the CPU multiplies by them, and only rows cross the
 * bus. In a long step they are streamed to the GPU from pinned memory, a block at a time, each while the previous one
 * is in use.
 *
 * A layer's routed experts, or the neurons of its dense FFN, may be split, and in a short step the two sides then
 * compute their shares at the same time. Experts are numbered by position: the resident ones first, and then the
 * host's. */
#pragma once

#include "base/memory.h"
#include "model/model.h"
#include "model/scratch.h"

enum { RF_MAX_BLOCK_MATRICES = 12 };

typedef struct rf_host_block {
    rf_host_block_kind kind;
    int layer;
    char *memory; /* all its weights */
    size_t n_bytes;
    bool is_pinned;
    int n_matrices;
    struct {
        const struct rf_model_tensor *tensor;
        rf_weight *weight;
    } matrices[RF_MAX_BLOCK_MATRICES];

    int n_neurons; /* only for those: it has the FFN's last */

    /* Only for experts. */
    int n_resident;
    int32_t positions[RF_MAX_EXPERTS]; /* of each expert */
    float uses[RF_MAX_EXPERTS];        /* how often each was chosen of late */
} rf_host_block;

typedef struct rf_host_weights {
    rf_backend *cpu;
    float *vectors;        /* a copy of each stage's */
    const uint32_t *signs; /* likewise; the checkpoint's */
    rf_host_block *blocks; /* in the order of their use */
    int n_blocks, next_to_rebalance;
    rf_stream_sizes stream_sizes;
    RF_ARRAY(float) rows; /* the CPU's activations */
    rf_error error;       /* the first failure since rf_stage_finish */
} rf_host_weights;

/* Loads the blocks of a model whose other weights are placed, and sets `host` in its weights, even on failure. Takes
 * ownership of `vectors`. */
bool rf_host_weights_load(rf_model *model, float *vectors, rf_error *err);
void rf_host_weights_free(rf_weights *weights);

/* The host's copy of one of a stage's vectors; NULL for NULL. */
float *rf_host_vector(const rf_weights *weights, int stage, const float *vector);

/* The field of a layer that points to one of a block's matrices. */
const rf_weight **rf_host_block_field(const rf_host_block *block, int matrix, rf_layer *layer);

/* A copy of a layer that points to the weights of one of its blocks. */
rf_layer rf_layer_with_block(const rf_layer *layer, rf_host_block_kind kind);

/* Exchanges the most used of the host's experts for the least used resident ones, where the difference is more than
 * chance. It stops at the first exchange that ends after `max_ms`, and then returns true. Call it between steps.
 * Results then change within rounding, since the two sides round differently. */
bool rf_rebalance_experts(const rf_model *model, double max_ms);

/* One stage's part of a step. */
typedef struct {
    const rf_weights *weights;
    int stage;
    rf_backend *be;

    /* These are needed only to run layers. */
    bool streams[RF_N_HOST_KINDS];
    char *arrived, *unpacked;        /* the stage's memory for streaming */
    const rf_host_block *prefetched; /* what `arrived` has, or will have */
    float *exchange;                 /* the stage's memory for the rows and any routing of what is split */
} rf_stage_pass;

rf_stage_pass rf_stage_pass_start(const rf_weights *weights, int stage);

/* Gives a pass the memory that it needs for a step of `n_rows`. */
void rf_stage_pass_lay_out(rf_stage_pass *pass, rf_bump *from, const rf_stream_sizes *sizes,
                           const rf_model_config *config, int n_rows);

/* The back end's operations of the same names, for weights that may be on the host. */
void rf_stage_embed(const rf_stage_pass *pass, rf_tensor out, const rf_weight *table, const int32_t *ids, float scale);
void rf_stage_linear(const rf_stage_pass *pass, const rf_projection *to, int n_projections, rf_tensor x, rf_norm norm);
void rf_stage_linear_add(const rf_stage_pass *pass, rf_tensor x, rf_tensor h, rf_linear linear);
void rf_stage_feed_forward(rf_stage_pass *pass, rf_tensor x, rf_tensor h, rf_norm norm, const rf_layer *layer);
void rf_stage_experts(rf_stage_pass *pass, rf_tensor x, rf_tensor h, rf_norm norm, const rf_layer *layer);

/* The stage's `finish`, which also reports a failure on the host. */
bool rf_stage_finish(const rf_stage_pass *pass, rf_error *err);

/* If the step streams the block, points the fields of `layer`, a copy, at weights on the GPU. They are valid until the
 * next block is streamed, and must be released. Returns false, with nothing to release, if it does not or cannot. */
bool rf_stream_block(rf_stage_pass *pass, const rf_host_block *block, rf_layer *layer);
void rf_release_streamed(const rf_stage_pass *pass, const rf_host_block *block, rf_layer *layer);

/* Uninitialised host memory for one operation. On failure: NULL, and the step will fail. */
float *rf_host_rows(rf_host_weights *host, size_t n_floats);
