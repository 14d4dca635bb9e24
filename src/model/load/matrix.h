/* matrix.h: a checkpoint's matrices as a back end takes them, and which part of a placement each belongs to. */
#pragma once

#include "model/load/checkpoint.h"

typedef enum {
    RF_PART_NONE, /* a vector, or something that is not placed */
    RF_PART_EMBEDDING,
    RF_PART_TABLE, /* of per-layer inputs */
    RF_PART_HEAD,
    RF_PART_TOP,     /* any other outside the layers */
    RF_PART_MATRIX,  /* a layer's, which a host layer has on the host */
    RF_PART_EXPERTS, /* a stack of routed experts */
    RF_PART_REST,    /* a layer's, which is always resident */
} rf_weight_part;

/* Whether a placement that has its stages includes the tensor, which may be a vector. */
bool rf_tensor_is_placed(const rf_model_tensor *tensor, const rf_placement *placement);
rf_weight_part rf_weight_part_of(const rf_model_tensor *tensor, const rf_placement *placement);

bool rf_is_dense_ffn(const rf_model_tensor *tensor);

/* Some neurons of one of a dense FFN's matrices, as a tensor of their own. It points into itself. */
typedef struct {
    rf_model_tensor tensor;
    const unsigned char *slice;
    rf_slice_origin origin;
} rf_neuron_view;

const rf_model_tensor *rf_view_neurons(rf_neuron_view *view, const rf_model_tensor *tensor, int first, int n_neurons);

/* Matrices [first, first + n_stack) of a tensor. The data is NULL if it must first be converted or gathered. */
rf_matrix rf_matrix_of(const rf_model_tensor *tensor, int first, int n_stack, bool quantise);

/* Gives such a matrix its data, in memory of its own unless it is `persistent`. */
bool rf_matrix_read(rf_matrix *matrix, const rf_model_tensor *tensor, int first, rf_error *err);

/* Frees that memory, and drops the file's pages from this process's resident memory. */
void rf_matrix_release(const rf_matrix *matrix, const rf_model_tensor *tensor, int first);

/* The placement of a target's draft heads. */
rf_placement rf_placement_of_heads(const rf_model *target, const rf_placement *placement);

/* The vectors that come from the config and not from a tensor. They precede the others. */
typedef struct {
    float frequencies[RF_MAX_HEAD_DIM / 2], sliding_frequencies[RF_MAX_HEAD_DIM / 2];
    float ones[]; /* the weight of the norms that have none */
} rf_computed_vectors;

int rf_count_ones(const rf_model_config *config);

/* The aligned sizes of those, of one tensor's vector, and of all that are placed. */
size_t rf_computed_vector_bytes(const rf_model_config *config);
size_t rf_tensor_vector_bytes(const rf_model_tensor *tensor);
size_t rf_all_vector_bytes(const rf_model *model, const rf_placement *placement);
