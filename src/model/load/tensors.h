/* tensors.h: the tensors of a model. One table in tensor_kinds.c gives each tensor's name in both file formats, its
 * shape, its field among the weights, and how the formats differ in storing it. */
#pragma once

#include "backend/ops.h"
#include "format/tensor_file.h"
#include "model/config.h"

#define RF_ROPE_TENSOR "rope_freqs.weight" /* how GGUF stores an rf_rope_scaling */

/* A matrix goes to a back end as an rf_weight, and a vector (which may have rows) as floats. */
typedef enum {
    RF_TENSOR_VECTOR = 1 << 0,
    RF_TENSOR_OPTIONAL = 1 << 1,
    RF_TENSOR_EXACT = 1 << 2,      /* a matrix that is never quantised */
    RF_TENSOR_SENSITIVE = 1 << 3,  /* a matrix whose quantisation error matters most */
    RF_TENSOR_HEAD = 1 << 4,       /* the output head */
    RF_TENSOR_FIRST_HALF = 1 << 5, /* of experts whose gate and up matrices are stored as one */
    RF_TENSOR_SECOND_HALF = 1 << 6,

    /* Transformations that a GGUF has had applied, and safetensors has not. */
    RF_TENSOR_PLUS_ONE = 1 << 7,       /* the norm weight is 1 + w */
    RF_TENSOR_LOG_DECAY = 1 << 8,      /* the decay is -exp(w) */
    RF_TENSOR_ROTARY_ROWS = 1 << 9,    /* the two halves of each head are interleaved */
    RF_TENSOR_VALUE_ROWS = 1 << 10,    /* the delta net's value heads are tiled, in the last rows */
    RF_TENSOR_VALUE_COLUMNS = 1 << 11, /* the value heads are tiled, in the columns */

    RF_TENSOR_EMBEDDING = 1 << 12,

    /* DFlash2's codebooks. They stay in the file, since each draft token reads only a few of their rows. */
    RF_TENSOR_PREDECESSORS = 1 << 13,
    RF_TENSOR_SUCCESSORS = 1 << 14,

    RF_TENSOR_CONSTANT = 1 << 15, /* the file leaves it out: all its values are `constant`, and its slices are NULL */
} rf_model_tensor_flag;

/* Where a slice begins in the file. */
typedef struct {
    const rf_file_tensor *tensor; /* NULL for an RF_TENSOR_CONSTANT */
    size_t first_value;
} rf_slice_origin;

/* A tensor that was found and checked: `n_stack` matrices of [n_rows, n_cols]. A plain vector is one column. */
typedef struct rf_model_tensor {
    const char *gguf_name;
    int flags;     /* the differences between formats are set only if they are still to be applied */
    int layer;     /* or -1 */
    size_t offset; /* of its pointer in rf_layer, or else in rf_weights */
    rf_type type;
    int n_stack, n_rows, n_cols;
    int head_dim;                 /* of its layer's attention */
    const unsigned char **slices; /* [n_stack]; they need not be contiguous, and are NULL if it is scaled */
    rf_slice_origin *origins;     /* [n_stack] */
    size_t row_step, col_step;    /* in a slice, how many values apart neighbours are: usually n_cols and 1 */
    float constant;
    const float *scales;  /* [n_stack], or NULL: factors that reading the slices does not apply */
    rf_rotation rotation; /* likewise; its signs are the checkpoint's */
} rf_model_tensor;

typedef RF_ARRAY(rf_model_tensor) rf_model_tensors;

typedef struct {
    bool in_gguf;
    int n_mtp_layers; /* GGUF: the blocks after the last layer */
    int first_block;  /* GGUF: the block that contains an MTP head */
    bool is_base;     /* the names may lack their "model." */
} rf_model_tensors_source;

/* Lists every tensor that the config calls for, layer by layer, allocating from the tensor file's arena. Fails if one
 * is missing or has the wrong shape, or if the file has an unknown tensor. A model ignores vision, audio and MTP
 * tensors, and an MTP head ignores all tensors but its own. */
bool rf_model_tensors_find(rf_model_tensors *tensors, const rf_model_config *config, rf_tensor_file *tensor_file,
                           rf_model_tensors_source source, rf_error *err);

/* The first tensor with this flag, or NULL. */
rf_model_tensor *rf_model_tensors_with(const rf_model_tensors *tensors, rf_model_tensor_flag flag);

/* The matrix with which a draft head fuses its inputs, or NULL. That is how heads are recognised. */
const rf_file_tensor *rf_model_tensors_fusion(const rf_tensor_file *tensor_file, rf_draft_head_kind kind);

bool rf_holds_assistant(const rf_tensor_file *tensor_file); /* whether that is an assistant's (config.h) */
bool rf_holds_only_head(const rf_tensor_file *tensor_file); /* whether it has a draft head but no model */

static inline size_t rf_model_tensor_slice_values(const rf_model_tensor *tensor)
{
    return (size_t)tensor->n_rows * tensor->n_cols;
}

static inline size_t rf_model_tensor_slice_bytes(const rf_model_tensor *tensor)
{
    return rf_type_bytes(tensor->type, rf_model_tensor_slice_values(tensor));
}

/* Whether it goes to a back end as an rf_weight. */
static inline bool rf_model_tensor_is_weight(const rf_model_tensor *tensor)
{
    return !(tensor->flags & (RF_TENSOR_VECTOR | RF_TENSOR_PREDECESSORS | RF_TENSOR_SUCCESSORS));
}

/* Whether the file has its codes and their scales apart (format/scaled.h). */
static inline bool rf_model_tensor_is_scaled(const rf_model_tensor *tensor)
{
    return tensor->origins[0].tensor && tensor->origins[0].tensor->scales;
}

/* Whether each slice is its rows in order, with nothing between them. */
static inline bool rf_model_tensor_is_packed(const rf_model_tensor *tensor)
{
    return tensor->row_step == (size_t)tensor->n_cols && tensor->col_step == 1 && !rf_model_tensor_is_scaled(tensor);
}

/* Copies whole blocks of a slice from value `first` on, in the order of a packed one. */
void rf_model_tensor_copy(const rf_model_tensor *tensor, int slice, size_t first, size_t n_values, void *out);

/* Decodes whole blocks of a slice from value `first` on, and applies RF_TENSOR_PLUS_ONE or
 * RF_TENSOR_LOG_DECAY. */
void rf_model_tensor_decode(const rf_model_tensor *tensor, int slice, size_t first, size_t n_values, float *out);

/* These drop the pages of the tensor, or of one slice, from this process's resident memory. */
void rf_model_tensor_release_slice(const rf_model_tensor *tensor, int slice);
void rf_model_tensor_release(const rf_model_tensor *tensor);
