/* safetensors.c: a file consists of the header's length in 8 bytes, the JSON header, and then the tensor data. */
#include "format/safetensors.h"

#include "base/json.h"
#include "base/macros.h"
#include "format/scaled.h"
#include "os/json_file.h"

enum { MAX_HEADER_MIB = 100 }; /* the limit that the format itself sets */

static bool read_size(const json_t *value, uint64_t *size)
{
    *size = (uint64_t)json_integer_value(value);
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

static bool add_tensor(rf_tensor_file *tensor_file, const char *name, const json_t *entry, rf_str data, rf_error *err)
{
    const json_t *shape = json_object_get(entry, "shape"), *offsets = json_object_get(entry, "data_offsets");
    rf_str dtype = rf_json_str(json_object_get(entry, "dtype"));
    rf_file_tensor tensor = {.n_dims = (int)json_array_size(shape)};
    uint64_t start, end;
    bool ok = dtype.p && json_is_array(shape) && json_array_size(shape) <= RF_MAX_DIMS &&
              read_size(json_array_get(offsets, 0), &start) && read_size(json_array_get(offsets, 1), &end);
    for (int i = 0; ok && i < tensor.n_dims; i++)
        ok = read_size(json_array_get(shape, i), &tensor.shape[i]);
    if (!ok)
        return rf_fail(err, RF_ERR_INPUT, "the entry of the tensor %.200s is malformed; " RF_DOWNLOAD_AGAIN, name);

    tensor.type = rf_str_is(dtype, "BF16") ? RF_BF16 : rf_str_is(dtype, "F16") ? RF_F16 : RF_F32;
    if (!rf_str_is(dtype, rf_type_get(tensor.type)->name)) {
        tensor.foreign_type = rf_arena_copy(&tensor_file->arena, dtype, err).p;
        if (!tensor.foreign_type)
            return false;
    }
    if (!rf_tensor_file_add(tensor_file, rf_cstr(name), tensor, data, start, err))
        return false;
    const rf_file_tensor *added = &tensor_file->tensors.items[tensor_file->tensors.n - 1];
    if (added->data && end - start != added->n_bytes)
        return rf_fail(err, RF_ERR_INPUT, "the size of the tensor %s does not fit its shape; " RF_DOWNLOAD_AGAIN, name);
    return true;
}

static bool add_tensors(rf_tensor_file *tensor_file, rf_str file, rf_error *err)
{
    uint64_t header_bytes = UINT64_MAX;
    if (file.n >= sizeof header_bytes)
        memcpy(&header_bytes, file.p, sizeof header_bytes);
    if (header_bytes > MAX_HEADER_MIB * RF_MIB || header_bytes > file.n - sizeof header_bytes)
        return rf_fail(err, RF_ERR_INPUT,
                       "the safetensors header is truncated or missing, or over %d MiB; " RF_DOWNLOAD_AGAIN,
                       MAX_HEADER_MIB);
    size_t data_start = sizeof header_bytes + header_bytes;
    json_t *header = rf_json_parse(rf_str_slice(file, sizeof header_bytes, data_start), err), *entry;
    if (!header && err->code == RF_ERR_MEMORY)
        return false;
    if (!header)
        return rf_fail(err, RF_ERR_INPUT, "the safetensors header is %.400s; " RF_DOWNLOAD_AGAIN, err->message);
    bool ok = json_is_object(header) ||
              rf_fail(err, RF_ERR_INPUT, "the safetensors header is not a JSON object; " RF_DOWNLOAD_AGAIN);
    const char *name;
    json_object_foreach(header, name, entry)
    {
        if (ok && strcmp(name, "__metadata__") != 0)
            ok = add_tensor(tensor_file, name, entry, rf_str_from(file, data_start), err);
    }
    json_decref(header);
    return ok;
}

static bool add_file(rf_tensor_file *tensor_file, const char *folder, const char *name, rf_error *err)
{
    rf_path path;
    rf_mapping file;
    if (!rf_path_format(&path, err, "%s/%s", folder, name) || !rf_tensor_file_map(tensor_file, path.text, &file, err))
        return false;
    return add_tensors(tensor_file, (rf_str){(const char *)file.bytes, file.n_bytes}, err) ||
           rf_fail_in(err, "%s", name);
}

static bool add_shards(rf_tensor_file *tensor_file, const char *folder, const char *index_path, rf_error *err)
{
    json_t *index = rf_json_read(index_path, err), *seen = json_object(), *shard;
    bool ok = index && (seen || rf_fail_memory(err));
    if (ok && !json_object_size(json_object_get(index, "weight_map")))
        ok = rf_fail(err, RF_ERR_INPUT, "%s names no files; " RF_DOWNLOAD_AGAIN, rf_path_name(index_path));
    const char *tensor;
    json_object_foreach(json_object_get(index, "weight_map"), tensor, shard)
    {
        const char *name = json_string_value(shard);
        if (ok && (!name || rf_path_name(name) != name))
            ok = rf_fail(err, RF_ERR_INPUT, "%s names no file of this folder for %.200s; " RF_DOWNLOAD_AGAIN,
                         rf_path_name(index_path), tensor);
        if (ok && !json_object_get(seen, name))
            ok = (json_object_set(seen, name, json_true()) == 0 || rf_fail_memory(err)) &&
                 add_file(tensor_file, folder, name, err);
    }
    json_decref(seen);
    json_decref(index);
    return ok;
}

static bool finish(rf_tensor_file *tensor_file, rf_error *err)
{
    return rf_tensor_file_index(tensor_file, err) && rf_scaled_join(tensor_file, err);
}

bool rf_safetensors_open_file(rf_tensor_file *tensor_file, const char *folder, const char *name, rf_error *err)
{
    return add_file(tensor_file, folder, name, err) && finish(tensor_file, err);
}

bool rf_safetensors_open(rf_tensor_file *tensor_file, const char *folder, rf_error *err)
{
    rf_path single, index;
    if (!rf_path_format(&single, err, "%s/model.safetensors", folder) ||
        !rf_path_format(&index, err, "%s.index.json", single.text))
        return false;
    if (rf_is_file(single.text))
        return rf_safetensors_open_file(tensor_file, folder, rf_path_name(single.text), err);
    if (rf_is_file(index.text))
        return add_shards(tensor_file, folder, index.text, err) && finish(tensor_file, err);
    return rf_fail(err, RF_ERR_INPUT,
                   "there is no model.safetensors or model.safetensors.index.json; use a copy of the model that has "
                   "safetensors or GGUF weights");
}
