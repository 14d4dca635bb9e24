#include "format/scaled.h"

#include <stdio.h>

#include "base/macros.h"
#include "format/blocks.h"
#include "format/half.h"
#include "os/pages.h"

enum { FP8_VALUES = sizeof(((rf_block_fp8 *)0)->qs), MXFP4_CODE_BYTES = RF_BLOCK / 2 };

/* Joining */

static const rf_file_tensor *find_with_suffix(const rf_tensor_file *tensor_file, rf_str stem, const char *suffix)
{
    char name[RF_MAX_TENSOR_NAME + 16];
    snprintf(name, sizeof name, "%.*s%s", RF_STR_ARG(stem), suffix);
    return rf_tensor_file_find(tensor_file, name);
}

/* The side of the blocks if `n_blocks` of them cover `n` values, or 0 if no power of two does. */
static size_t block_side(size_t n, size_t n_blocks)
{
    if (n_blocks == 1)
        return n;
    for (size_t side = 1; side < n; side *= 2)
        if (RF_CEIL_DIV(n, side) == n_blocks)
            return side;
    return 0;
}

/* Dimensions that the scales lack, at the end of their shape, count as 1. */
static bool fit_fp8_scales(rf_scales *fitted, const rf_file_tensor *codes, const rf_file_tensor *scales)
{
    int row_dim = codes->n_dims - 2;
    if (scales->foreign_type || scales->n_dims > codes->n_dims)
        return false;
    uint64_t shape[RF_MAX_DIMS];
    for (int i = 0; i < RF_MAX_DIMS; i++)
        shape[i] = i < scales->n_dims ? scales->shape[i] : 1;
    *fitted = (rf_scales){
        .data = scales->data,
        .type = scales->type,
        .n_rows = shape[row_dim],
        .n_cols = shape[row_dim + 1],
        .block_rows = block_side(codes->shape[row_dim], shape[row_dim]),
        .block_cols = block_side(codes->shape[row_dim + 1], shape[row_dim + 1]),
        .is_shared = scales->n_values == 1,
    };
    bool has_same_stack = memcmp(shape, codes->shape, row_dim * sizeof *shape) == 0;
    return fitted->block_rows && fitted->block_cols && (fitted->is_shared || has_same_stack);
}

static bool attach_scales(rf_tensor_file *tensor_file, rf_file_tensor *tensor, rf_scales scales, rf_error *err)
{
    rf_scales *copy = rf_arena_alloc(&tensor_file->arena, 1, sizeof *copy, err);
    if (copy)
        *copy = scales;
    tensor->scales = copy;
    return copy != NULL;
}

/* Rows that RF_FP8's blocks do not fit are read as BF16. */
static bool make_fp8(rf_tensor_file *tensor_file, rf_file_tensor *tensor, rf_scales scales, rf_error *err)
{
    bool fits = tensor->shape[tensor->n_dims - 1] % FP8_VALUES == 0 && scales.block_cols % FP8_VALUES == 0;
    tensor->type = fits ? RF_FP8 : RF_BF16;
    return attach_scales(tensor_file, tensor, scales, err);
}

static bool is_fp8_matrix(const rf_file_tensor *tensor)
{
    return rf_file_tensor_is(tensor, RF_E4M3_NAME) && tensor->n_dims >= 2 && tensor->n_values;
}

static bool join_fp8(rf_tensor_file *tensor_file, rf_file_tensor *tensor, bool *is_dropped, rf_error *err)
{
    const rf_file_tensor *scales = find_with_suffix(tensor_file, rf_cstr(tensor->name), "_scale_inv");
    if (!scales)
        scales = find_with_suffix(tensor_file, rf_cstr(tensor->name), "_scale");
    rf_scales fitted;
    if (!scales || !fit_fp8_scales(&fitted, tensor, scales)) {
        tensor->foreign_type =
            scales ? RF_E4M3_NAME " with scales of this shape or type" : RF_E4M3_NAME " without scales";
        return true;
    }
    is_dropped[scales - tensor_file->tensors.items] = true;
    return make_fp8(tensor_file, tensor, fitted, err);
}

static rf_str mxfp4_stem(const rf_file_tensor *tensor)
{
    return (rf_str){tensor->name, strlen(tensor->name) - strlen("_blocks")};
}

static bool join_mxfp4(rf_tensor_file *tensor_file, rf_file_tensor *tensor, bool *is_dropped, rf_error *err)
{
    const rf_file_tensor *scales = find_with_suffix(tensor_file, mxfp4_stem(tensor), "_scales");
    int n_dims = tensor->n_dims - 1;
    if (!rf_file_tensor_is(scales, RF_BYTE_NAME) || n_dims < 2 || scales->n_dims != n_dims)
        return true;
    if (tensor->shape[n_dims] != MXFP4_CODE_BYTES ||
        memcmp(tensor->shape, scales->shape, n_dims * sizeof(uint64_t)) != 0)
        return true;
    is_dropped[scales - tensor_file->tensors.items] = true;
    tensor->type = RF_MXFP4;
    tensor->n_dims = n_dims;
    tensor->shape[n_dims - 1] *= RF_BLOCK;
    tensor->n_values *= 2;
    return attach_scales(tensor_file, tensor, (rf_scales){.data = scales->data}, err);
}

static bool is_activation_scale(const char *name)
{
    static const char *const suffixes[] = {".input_scale", ".input_scale_ub", "activation_scale", ".q_scale",
                                           ".k_scale",     ".v_scale",        ".kv_scale",        ".prob_scale"};
    for (size_t i = 0; i < RF_COUNT(suffixes); i++)
        if (rf_str_ends(rf_cstr(name), suffixes[i]))
            return true;
    return false;
}

/* Removes the dropped tensors, and gives NAME_blocks the name NAME. */
static bool relist(rf_tensor_file *tensor_file, const bool *is_dropped, rf_error *err)
{
    size_t n_kept = 0;
    for (size_t i = 0; i < tensor_file->tensors.n; i++) {
        rf_file_tensor tensor = tensor_file->tensors.items[i];
        if (tensor.type == RF_MXFP4)
            tensor.name = rf_arena_copy(&tensor_file->arena, mxfp4_stem(&tensor), err).p;
        if (!tensor.name)
            return false;
        if (!is_dropped[i] && !is_activation_scale(tensor.name))
            tensor_file->tensors.items[n_kept++] = tensor;
    }
    tensor_file->tensors.n = n_kept;
    return rf_tensor_file_index(tensor_file, err);
}

bool rf_scaled_join(rf_tensor_file *tensor_file, rf_error *err)
{
    bool *is_dropped = rf_alloc(tensor_file->tensors.n + 1, sizeof *is_dropped, err);
    bool ok = is_dropped != NULL;
    for (size_t i = 0; ok && i < tensor_file->tensors.n; i++) {
        rf_file_tensor *tensor = &tensor_file->tensors.items[i];
        if (is_fp8_matrix(tensor))
            ok = join_fp8(tensor_file, tensor, is_dropped, err);
        else if (rf_file_tensor_is(tensor, RF_BYTE_NAME) && rf_str_ends(rf_cstr(tensor->name), "_blocks"))
            ok = join_mxfp4(tensor_file, tensor, is_dropped, err);
    }
    ok = ok && relist(tensor_file, is_dropped, err);
    free(is_dropped);
    return ok;
}

bool rf_scaled_join_unscaled(rf_tensor_file *tensor_file, rf_error *err)
{
    for (size_t i = 0; i < tensor_file->tensors.n; i++) {
        rf_file_tensor *tensor = &tensor_file->tensors.items[i];
        if (is_fp8_matrix(tensor) && !make_fp8(tensor_file, tensor, (rf_scales){.block_cols = FP8_VALUES}, err))
            return false;
    }
    return true;
}

/* Reading */

static float fp8_scale_at(const rf_file_tensor *tensor, size_t value)
{
    const rf_scales *scales = tensor->scales;
    if (!scales->data)
        return 1;
    size_t n_cols = tensor->shape[tensor->n_dims - 1], n_rows = tensor->shape[tensor->n_dims - 2];
    size_t col = value % n_cols, row = value / n_cols % n_rows,
           matrix = scales->is_shared ? 0 : value / n_cols / n_rows;
    size_t index = (matrix * scales->n_rows + row / scales->block_rows) * scales->n_cols + col / scales->block_cols;
    float scale;
    rf_type_get(scales->type)->decode(&scale, scales->data + rf_type_bytes(scales->type, index), 1);
    return scale;
}

static void read_fp8(const rf_file_tensor *tensor, size_t first, size_t n_values, unsigned char *out)
{
    for (size_t at = first; at < first + n_values; at += FP8_VALUES, out += sizeof(rf_block_fp8)) {
        rf_block_fp8 block = {.scale = fp8_scale_at(tensor, at)};
        memcpy(block.qs, tensor->data + at, FP8_VALUES);
        memcpy(out, &block, sizeof block);
    }
}

static void read_fp8_as_bf16(const rf_file_tensor *tensor, size_t first, size_t n_values, unsigned char *out)
{
    size_t col = first % tensor->shape[tensor->n_dims - 1], block_cols = tensor->scales->block_cols;
    for (size_t i = 0; i < n_values;) {
        float scale = fp8_scale_at(tensor, first + i);
        for (size_t end = RF_MIN(n_values, i + block_cols - (col + i) % block_cols); i < end; i++) {
            uint16_t value = rf_bf16_from_f32(scale * rf_e4m3_to_f32(tensor->data[first + i]));
            memcpy(out + i * sizeof value, &value, sizeof value);
        }
    }
}

/* Byte i of the file has values 2 i and 2 i + 1, and byte i of a block has values i and i + 16. */
static void read_mxfp4(const rf_file_tensor *tensor, size_t first, size_t n_values, rf_block_mxfp4 *restrict out)
{
    for (size_t group = first / RF_BLOCK; group < (first + n_values) / RF_BLOCK; group++, out++) {
        const uint8_t *low = tensor->data + group * MXFP4_CODE_BYTES, *high = low + MXFP4_CODE_BYTES / 2;
        out->exponent = tensor->scales->data[group];
        for (int i = 0; i < MXFP4_CODE_BYTES / 2; i++) {
            out->qs[2 * i] = (uint8_t)((low[i] & 0x0F) | high[i] << 4);
            out->qs[2 * i + 1] = (uint8_t)(low[i] >> 4 | (high[i] & 0xF0));
        }
    }
}

void rf_scaled_read(const rf_file_tensor *tensor, size_t first, size_t n_values, void *out)
{
    if (tensor->type == RF_MXFP4)
        read_mxfp4(tensor, first, n_values, out);
    else if (tensor->type == RF_FP8)
        read_fp8(tensor, first, n_values, out);
    else
        read_fp8_as_bf16(tensor, first, n_values, out);
}

void rf_scaled_release(const rf_file_tensor *tensor, size_t first, size_t n_values)
{
    size_t values_per_byte = tensor->type == RF_MXFP4 ? 2 : 1;
    rf_pages_evict(tensor->data + first / values_per_byte, n_values / values_per_byte);
}
