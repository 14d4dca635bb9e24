#include "model/load/rotation.h"

#include <math.h>

#include "base/macros.h"
#include "model/model.h"

#define KEY(name) "prism.hadamard." name

enum { SIGNS_PER_WORD = 32 };

typedef struct {
    rf_checkpoint *checkpoint;
    int block_size;
    bool groups_value_heads;
    const rf_gguf_value *widths; /* of the sign vectors; NULL if every sign is +1 */
    bool *is_listed;             /* for each tensor of the file */
} reader;

static bool fail_malformed(const char *key, rf_error *err)
{
    return rf_fail(err, RF_ERR_INPUT, "%s is missing or does not fit the model; download the model again", key);
}

/* Settings */

/* Sets `is_rotated` if the file has any of the keys. */
static bool check_keys(const rf_gguf_metadata *metadata, bool *is_rotated, rf_error *err)
{
    static const char *const known[] = {
        KEY("version"),       KEY("tied_output"), KEY("block_size"),  KEY("transform"),    KEY("axis"),
        KEY("sign_mode"),     KEY("sign_widths"), KEY("sign_values"), KEY("weight_names"), KEY("inverse_weight_names"),
        KEY("gdn_v_grouped"),
    };
    for (size_t i = 0; i < metadata->n; i++) {
        rf_str key = metadata->items[i].key;
        if (!rf_str_starts(key, KEY("")))
            continue;
        *is_rotated = true;
        bool is_known = false;
        for (size_t k = 0; k < RF_COUNT(known); k++)
            is_known = is_known || rf_str_is(key, known[k]);
        if (!is_known)
            return rf_setting_refuse(err, "the key", key);
    }
    return true;
}

static bool has_text(const rf_gguf_metadata *metadata, const char *key, const char *text)
{
    return rf_str_is(rf_gguf_string(rf_gguf_find(metadata, key)), text);
}

/* Version 2 only adds that the embedding may be the output head too, which needs nothing more here. */
static bool read_settings(reader *r, const rf_gguf_metadata *metadata, rf_error *err)
{
    double version = rf_gguf_number(rf_gguf_find(metadata, KEY("version")), 0);
    double block_size = rf_gguf_number(rf_gguf_find(metadata, KEY("block_size")), 0);
    if (version != 1 && version != 2)
        return rf_setting_refuse_value(err, KEY("version"));
    if (!has_text(metadata, KEY("transform"), "normalized-sylvester-walsh-hadamard"))
        return rf_setting_refuse_value(err, KEY("transform"));
    if (!has_text(metadata, KEY("axis"), "input-last-dimension"))
        return rf_setting_refuse_value(err, KEY("axis"));
    for (int size = RF_MIN_ROTATION; size <= RF_MAX_ROTATION; size *= 2)
        if (size == block_size)
            r->block_size = size;
    if (!r->block_size)
        return rf_setting_refuse_value(err, KEY("block_size"));
    r->groups_value_heads = rf_gguf_number(rf_gguf_find(metadata, KEY("gdn_v_grouped")), 0) > 0;
    return true;
}

/* Signs */

static bool allocate_signs(rf_checkpoint *checkpoint, size_t n_signs, rf_error *err)
{
    checkpoint->n_sign_words = RF_CEIL_DIV(n_signs, SIGNS_PER_WORD);
    checkpoint->signs = rf_arena_alloc(&checkpoint->tensor_file.arena, checkpoint->n_sign_words, sizeof(uint32_t), err);
    return checkpoint->signs != NULL;
}

/* The vectors lie end to end. */
static bool read_explicit_signs(reader *r, const rf_gguf_metadata *metadata, rf_error *err)
{
    const rf_gguf_value *values = rf_gguf_find(metadata, KEY("sign_values"));
    r->widths = rf_gguf_find(metadata, KEY("sign_widths"));
    double n_signs = 0;
    for (size_t i = 0; r->widths && i < r->widths->n_items; i++) {
        double width = rf_gguf_number(r->widths, i);
        if (!(width > 0) || fmod(width, r->block_size) != 0)
            return fail_malformed(KEY("sign_widths"), err);
        n_signs += width;
    }
    if (n_signs == 0)
        return fail_malformed(KEY("sign_widths"), err);
    if (!values || n_signs != (double)values->n_items)
        return fail_malformed(KEY("sign_values"), err);
    if (!allocate_signs(r->checkpoint, values->n_items, err))
        return false;
    for (size_t i = 0; i < values->n_items; i++) {
        double sign = rf_gguf_number(values, i);
        if (fabs(sign) != 1)
            return fail_malformed(KEY("sign_values"), err);
        r->checkpoint->signs[i / SIGNS_PER_WORD] |= (uint32_t)(sign < 0) << i % SIGNS_PER_WORD;
    }
    return true;
}

static bool read_signs(reader *r, const rf_gguf_metadata *metadata, rf_error *err)
{
    if (has_text(metadata, KEY("sign_mode"), "explicit"))
        return read_explicit_signs(r, metadata, err);
    if (!has_text(metadata, KEY("sign_mode"), "identity"))
        return rf_setting_refuse_value(err, KEY("sign_mode"));
    int widest = 0;
    for (size_t i = 0; i < r->checkpoint->tensors.n; i++)
        widest = RF_MAX(widest, r->checkpoint->tensors.items[i].n_cols);
    return allocate_signs(r->checkpoint, widest, err);
}

/* NULL if there is no vector of this width. */
static const uint32_t *signs_of_width(const reader *r, int width)
{
    const uint32_t *signs = r->checkpoint->signs;
    if (!r->widths)
        return signs;
    for (size_t i = 0; i < r->widths->n_items; i++) {
        if (rf_gguf_number(r->widths, i) == width)
            return signs;
        signs += (size_t)rf_gguf_number(r->widths, i) / SIGNS_PER_WORD;
    }
    return NULL;
}

/* Tensors */

static bool mark_listed(reader *r, const rf_gguf_metadata *metadata, const char *key, rf_error *err)
{
    const rf_gguf_value *list = rf_gguf_find(metadata, key);
    rf_tensor_file *file = &r->checkpoint->tensor_file;
    if (!list || !list->n_items)
        return true;
    const rf_str *names = rf_gguf_strings(list, &file->arena, err);
    if (!names)
        return false;
    for (size_t i = 0; i < list->n_items; i++) {
        const char *name = rf_arena_copy(&file->arena, names[i], err).p;
        if (!name)
            return false;
        const rf_file_tensor *tensor = rf_tensor_file_find(file, name);
        if (!tensor)
            return fail_malformed(key, err);
        r->is_listed[tensor - file->tensors.items] = true;
    }
    return true;
}

static bool is_listed(const reader *r, const rf_model_tensor *tensor)
{
    const rf_file_tensor *stored = tensor->origins[0].tensor;
    return stored && r->is_listed[stored - r->checkpoint->tensor_file.tensors.items];
}

static bool is_layer_field(const rf_model_tensor *tensor, size_t offset, size_t n_bytes)
{
    return tensor->layer >= 0 && tensor->offset >= offset && tensor->offset < offset + n_bytes;
}

#define IS_IN(tensor, field) is_layer_field(tensor, offsetof(rf_layer, field), sizeof(((rf_layer *)0)->field))

static bool rotate_tensor(const reader *r, rf_model_tensor *tensor, rf_error *err)
{
    const rf_model_config *c = &r->checkpoint->config;
    if (!rf_model_tensor_is_weight(tensor) || IS_IN(tensor, moe))
        return rf_setting_refuse(err, "a rotated basis for the tensor", rf_cstr(tensor->gguf_name));
    if (tensor->n_cols & (r->block_size - 1)) /* it is a power of two */
        return fail_malformed(KEY("block_size"), err);
    tensor->rotation = (rf_rotation){r->block_size, .signs = signs_of_width(r, tensor->n_cols)};
    if (!tensor->rotation.signs)
        return fail_malformed(KEY("sign_widths"), err);

    /* The delta net's output has its heads in GGUF's tiled order, and this matrix has them grouped by key head. */
    if (r->groups_value_heads && IS_IN(tensor, out) && !rf_layer_attends(c, tensor->layer)) {
        if (c->value_dim % SIGNS_PER_WORD)
            return rf_setting_refuse_value(err, KEY("gdn_v_grouped"));
        tensor->rotation.head_dim = c->value_dim;
        tensor->rotation.n_groups = c->n_key_heads;
    }
    return true;
}

/* An FFN's gate and up matrices read one copy of their input. */
static bool check_ffn_inputs(const rf_model_tensors *tensors, rf_error *err)
{
    int gate_size = 0;
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++) {
        if (is_layer_field(tensor, offsetof(rf_layer, ffn.gate), 1))
            gate_size = tensor->rotation.block_size;
        if (is_layer_field(tensor, offsetof(rf_layer, ffn.up), 1) && tensor->rotation.block_size != gate_size)
            return rf_setting_refuse(err, "a basis other than its gate's for the tensor", rf_cstr(tensor->gguf_name));
    }
    return true;
}

/* A table that is rotated back after the look-up is stored in the same basis as a matrix whose input is rotated, so the
 * two lists mean the same. */
static bool rotate_listed(reader *r, const rf_gguf_metadata *metadata, rf_error *err)
{
    if (!rf_gguf_find(metadata, KEY("weight_names")))
        return fail_malformed(KEY("weight_names"), err);
    if (!mark_listed(r, metadata, KEY("weight_names"), err) ||
        !mark_listed(r, metadata, KEY("inverse_weight_names"), err))
        return false;
    rf_model_tensors *tensors = &r->checkpoint->tensors;
    for (rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        if (is_listed(r, tensor) && !rotate_tensor(r, tensor, err))
            return false;
    return check_ffn_inputs(tensors, err);
}

bool rf_read_rotations(rf_checkpoint *checkpoint, const rf_gguf_metadata *metadata, rf_error *err)
{
    bool is_rotated = false;
    if (!check_keys(metadata, &is_rotated, err))
        return false;
    if (!is_rotated)
        return true;
    reader r = {checkpoint, .is_listed = rf_alloc(checkpoint->tensor_file.tensors.n, sizeof(bool), err)};
    bool ok = r.is_listed && read_settings(&r, metadata, err) && read_signs(&r, metadata, err) &&
              rotate_listed(&r, metadata, err);
    free(r.is_listed);
    return ok;
}
