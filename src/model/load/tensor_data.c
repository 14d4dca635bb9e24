/* tensor_data.c: reads the values of a tensor that tensors.c has found. */
#include <math.h>

#include "base/macros.h"
#include "format/scaled.h"
#include "model/load/tensors.h"
#include "os/pages.h"

enum { GATHERED_VALUES = 1024 };

/* Copies from value `first` of the slice as it is stored. Only plain types without blocks are ever transposed. */
static void copy_from_row(const rf_model_tensor *tensor, int slice, size_t first, size_t n_values, unsigned char *out)
{
    if (rf_model_tensor_is_scaled(tensor)) {
        rf_scaled_read(tensor->origins[slice].tensor, tensor->origins[slice].first_value + first, n_values, out);
        return;
    }
    const unsigned char *from = tensor->slices[slice] + rf_type_bytes(tensor->type, first);
    if (tensor->col_step == 1) {
        memcpy(out, from, rf_type_bytes(tensor->type, n_values));
        return;
    }
    size_t value_bytes = rf_type_bytes(tensor->type, 1), step_bytes = tensor->col_step * value_bytes;
    for (size_t i = 0; i < n_values; i++)
        if (value_bytes == sizeof(uint16_t))
            memcpy(out + i * sizeof(uint16_t), from + i * step_bytes, sizeof(uint16_t));
        else
            memcpy(out + i * value_bytes, from + i * step_bytes, value_bytes);
}

void rf_model_tensor_copy(const rf_model_tensor *tensor, int slice, size_t first, size_t n_values, void *out)
{
    size_t n_cols = tensor->n_cols;
    for (size_t n_done = 0; n_done < n_values;) {
        size_t row = (first + n_done) / n_cols, col = (first + n_done) % n_cols;
        size_t n_in_row = RF_MIN(n_values - n_done, n_cols - col);
        copy_from_row(tensor, slice, row * tensor->row_step + col * tensor->col_step, n_in_row,
                      (unsigned char *)out + rf_type_bytes(tensor->type, n_done));
        n_done += n_in_row;
    }
}

static void decode_stored(const rf_model_tensor *tensor, int slice, size_t first, size_t n_values, float *out)
{
    const rf_type_info *type = rf_type_get(tensor->type);
    if (rf_model_tensor_is_packed(tensor)) {
        type->decode(out, tensor->slices[slice] + rf_type_bytes(tensor->type, first), n_values);
        return;
    }
    unsigned char gathered[GATHERED_VALUES * sizeof(float)];
    for (size_t at = 0; at < n_values; at += GATHERED_VALUES) {
        size_t n_gathered = RF_MIN(n_values - at, GATHERED_VALUES);
        rf_model_tensor_copy(tensor, slice, first + at, n_gathered, gathered);
        type->decode(out + at, gathered, n_gathered);
    }
}

void rf_model_tensor_decode(const rf_model_tensor *tensor, int slice, size_t first, size_t n_values, float *out)
{
    if (tensor->flags & RF_TENSOR_CONSTANT) {
        for (size_t i = 0; i < n_values; i++)
            out[i] = tensor->constant;
        return;
    }
    decode_stored(tensor, slice, first, n_values, out);
    if (tensor->flags & (RF_TENSOR_PLUS_ONE | RF_TENSOR_LOG_DECAY))
        for (size_t i = 0; i < n_values; i++)
            out[i] = tensor->flags & RF_TENSOR_PLUS_ONE ? out[i] + 1 : -expf(out[i]);
}

void rf_model_tensor_release_slice(const rf_model_tensor *tensor, int slice)
{
    if (tensor->flags & RF_TENSOR_CONSTANT)
        return;
    size_t last = (tensor->n_rows - 1) * tensor->row_step + (tensor->n_cols - 1) * tensor->col_step;
    if (rf_model_tensor_is_scaled(tensor))
        rf_scaled_release(tensor->origins[slice].tensor, tensor->origins[slice].first_value, last + 1);
    else
        rf_pages_evict(tensor->slices[slice], rf_type_bytes(tensor->type, last + 1));
}

void rf_model_tensor_release(const rf_model_tensor *tensor)
{
    for (int i = 0; i < tensor->n_stack; i++)
        rf_model_tensor_release_slice(tensor, i);
}
