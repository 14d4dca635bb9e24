/* placement.h: where a model's weights go, and how much memory they take there. Pure arithmetic.
 *
 * The layers are divided among one or more GPUs, in stages. A stage always has its layers' keys, values, recurrent
 * states and vectors. Matrices may instead stay in host memory; host_weights.h says how those are computed. */
#pragma once

#include "backend/backend.h"
#include "model/config.h"

enum { RF_MAX_GPUS = 8, RF_FFN_PARTS = 64 };

typedef struct {
    rf_backend *be;
    int end_layer; /* it has the layers from the previous stage's end, and at least one */
} rf_stage;

/* {0} is the whole model on one back end. */
typedef struct {
    int n_layers;  /* place only the first n_layers, and no output head; 0 for all, which all that follows requires */
    bool quantise; /* 16- and 32-bit matrices of the layers become Q8_0 */

    /* The last stage is the model's own back end. It has the output head and any draft heads. */
    rf_stage stages[RF_MAX_GPUS];
    int n_stages;

    rf_backend *host; /* a CPU back end, or NULL. With one, the embedding tables stay there; several stages need it. */
    int n_host_experts;    /* of each layer's routed experts */
    int n_host_ffn_parts;  /* of each layer's neurons, out of RF_FFN_PARTS; only without experts or rotations */
    int n_host_moe_layers; /* the first layers, which keep one routed expert resident */
    int n_host_layers;     /* so do these, whose other matrices are whole on the host; they are evenly spaced */
    bool head_on_host;
} rf_placement;

/* The placement with at least one stage. */
rf_placement rf_placement_on(rf_placement placement, rf_backend *be, const rf_model_config *config);

int rf_stage_of_layer(const rf_placement *placement, int layer);
bool rf_is_host_layer(const rf_placement *placement, const rf_model_config *config, int layer);
int rf_count_resident_experts(const rf_placement *placement, const rf_model_config *config, int layer);

/* The last neurons of a layer's dense FFN, if that is split. */
int rf_count_host_neurons(const rf_placement *placement, const rf_model_config *config, int layer);

static inline bool rf_has_host_matrices(const rf_placement *placement)
{
    return placement->n_host_experts || placement->n_host_ffn_parts || placement->n_host_moe_layers ||
           placement->n_host_layers || placement->head_on_host;
}

/* The bytes of a model's weights on one kind of back end. */
typedef struct {
    size_t embedding; /* if it is tied, it is the output head too, and `head` is 0 */
    size_t head;
    size_t tables;      /* the other embeddings, those of draft heads included */
    size_t first, last; /* what else the first and the last stage have; the second includes the draft heads */
    size_t vectors;     /* every stage has them all */
    bool can_stream;    /* the layers' matrices can be streamed to this back end */
    bool has_rotations;
    struct {
        size_t matrices; /* those that a host layer has on the host */
        size_t ffn;      /* the part of that which is the dense FFN */
        size_t expert;   /* one routed expert */
        size_t rest;
    } layers[RF_MAX_LAYERS];
} rf_weight_sizes;

/* An estimate for a model whose files are not at hand, which have `n_bytes` in all. */
void rf_weight_sizes_estimate(rf_weight_sizes *sizes, const rf_model_config *config, size_t n_bytes, bool has_mtp);

/* These need a placement that has its stages. */
size_t rf_layer_weight_bytes(const rf_weight_sizes *sizes, const rf_model_config *config, const rf_placement *placement,
                             int layer); /* on its stage */
size_t rf_stage_weight_bytes(const rf_weight_sizes *sizes, const rf_model_config *config, const rf_placement *placement,
                             int stage);
size_t rf_host_weight_bytes(const rf_weight_sizes *sizes, const rf_model_config *config, const rf_placement *placement);

/* What one token reads from each side, if its experts are chosen evenly. */
typedef struct {
    double resident_bytes, host_bytes;
} rf_token_traffic;

rf_token_traffic rf_token_traffic_of(const rf_weight_sizes *sizes, const rf_model_config *config,
                                     const rf_placement *placement);

/* Host weights are streamed in blocks: a layer's matrices, or the host's share of its experts or its FFN. */
typedef enum { RF_HOST_MATRICES, RF_HOST_EXPERTS, RF_HOST_NEURONS, RF_N_HOST_KINDS } rf_host_block_kind;

/* The largest block of each kind, as the host has it and as the GPU unpacks it; 0 if none is streamed. */
typedef struct {
    size_t arrived[RF_N_HOST_KINDS], unpacked[RF_N_HOST_KINDS];
    bool is_used[RF_N_HOST_KINDS]; /* streamed or not */
} rf_stream_sizes;

rf_stream_sizes rf_stream_sizes_of(const rf_weight_sizes *on_gpu, const rf_weight_sizes *on_host,
                                   const rf_model_config *config, const rf_placement *placement);
