/* weights.h: weights on the CPU back end: the model file's quantised blocks, interleaved into strips. */
#pragma once

#include "backend/cpu/cpu.h"
#include "backend/cpu/strip.h"

/* The input formats that a weight can require, as bit flags. */
typedef enum { RF_FORM_GROUPS = 1, RF_FORM_FIXED = 2, RF_FORM_FLOATS = 4 } rf_input_form;

typedef struct {
    rf_weight shape;
    rf_type stored_type; /* see repack.h */
    rf_input_form form;
    rf_fields fields;
    int block_values;                /* the float types are cut into blocks of RF_GROUP */
    int n_blocks;                    /* in a row */
    int n_strips;                    /* in one matrix of the stack; padding is zero */
    size_t strip_bytes, chunk_bytes; /* chunk_bytes is for RF_CHUNK columns of a strip */
    rf_cpu_weight_memory strips;
    bool owns_strips;
    rf_row_scales *scales; /* with RF_FORM_FIXED, for each strip; they follow the strips */
    float *matrix_scales;  /* a copy of the rf_matrix's scales, or NULL */
} rf_cpu_weight;

static inline const rf_cpu_weight *rf_cpu_weight_of(const rf_weight *weight)
{
    return (const rf_cpu_weight *)weight;
}

static inline rf_input_form rf_input_form_of(const rf_weight *weight)
{
    return rf_cpu_weight_of(weight)->form;
}

/* The address, in a strip of a matrix, of the block that begins at `column`. */
static inline const uint8_t *rf_strip_at(const rf_cpu_weight *w, int matrix, int strip, int column)
{
    return w->strips.bytes + ((size_t)matrix * w->n_strips + strip) * w->strip_bytes +
           (size_t)(column / w->block_values) * w->fields.n_bytes * RF_STRIP;
}
