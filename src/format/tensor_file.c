#include "format/tensor_file.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/macros.h"
#include "os/pages.h"
#include "os/signals.h"

#ifdef RF_SANITIZED
#include <sanitizer/asan_interface.h>

/* Poisons the rest of a file's last page, so that AddressSanitizer reports reads past the end of the file. */
static void guard_end(const rf_mapping *file, bool on)
{
    size_t n_spare = -file->n_bytes % rf_page_bytes();
    if (n_spare && on)
        ASAN_POISON_MEMORY_REGION(file->bytes + file->n_bytes, n_spare);
    if (n_spare && !on)
        ASAN_UNPOISON_MEMORY_REGION(file->bytes + file->n_bytes, n_spare);
}
#else
#define guard_end(file, on) (void)0
#endif

enum { MAX_TENSORS = 1 << 18 };

void rf_tensor_file_close(rf_tensor_file *tensor_file)
{
    for (size_t i = 0; i < tensor_file->files.n; i++) {
        guard_end(&tensor_file->files.items[i], false);
        rf_file_unmap(&tensor_file->files.items[i]);
    }
    free(tensor_file->files.items);
    free(tensor_file->tensors.items);
    rf_arena_free(&tensor_file->arena);
    *tensor_file = (rf_tensor_file){0};
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const rf_file_tensor *)a)->name, ((const rf_file_tensor *)b)->name);
}

const rf_file_tensor *rf_tensor_file_find(const rf_tensor_file *tensor_file, const char *name)
{
    rf_file_tensor key = {.name = name};
    return tensor_file->tensors.n
               ? bsearch(&key, tensor_file->tensors.items, tensor_file->tensors.n, sizeof key, compare_names)
               : NULL;
}

typedef struct {
    char text[24 * RF_MAX_DIMS];
} shape_text;

static shape_text format_shape(const rf_file_tensor *tensor)
{
    shape_text out = {"1"};
    for (int i = 0, n = 0; i < tensor->n_dims; i++)
        if (tensor->shape[i] != 1)
            n += snprintf(out.text + n, sizeof out.text - n, "%s%" PRIu64, n ? " x " : "", tensor->shape[i]);
    return out;
}

bool rf_file_tensor_check_shape(const rf_file_tensor *tensor, const int *shape, int n_dims, rf_error *err)
{
    rf_file_tensor wanted = {.n_dims = n_dims};
    for (int i = 0; i < n_dims; i++)
        wanted.shape[i] = (uint64_t)shape[i];
    if (strcmp(format_shape(tensor).text, format_shape(&wanted).text) == 0)
        return true;
    return rf_fail(err, RF_ERR_INPUT,
                   "the tensor %s is %s but the model's settings call for %s; download the model again", tensor->name,
                   format_shape(tensor).text, format_shape(&wanted).text);
}

const rf_file_tensor *rf_tensor_file_get(const rf_tensor_file *tensor_file, const char *name, const int *shape,
                                         int n_dims, rf_error *err)
{
    const rf_file_tensor *tensor = rf_tensor_file_find(tensor_file, name);
    if (!tensor)
        rf_error_set(err, RF_ERR_INPUT, "the tensor %s is missing; check that this is a whole model", name);
    else if (tensor->foreign_type)
        rf_error_set(err, RF_ERR_UNSUPPORTED,
                     "the tensor %s has the type %s, which riffle cannot read; use another quantisation, "
                     "or " RF_TRY_UPSTREAM,
                     name, tensor->foreign_type);
    else if (rf_file_tensor_check_shape(tensor, shape, n_dims, err))
        return tensor;
    return NULL;
}

bool rf_tensor_file_map(rf_tensor_file *tensor_file, const char *path, rf_mapping *file, rf_error *err)
{
    rf_explain_bus_errors();
    if (!rf_array_reserve(&tensor_file->files, 1, err) || !rf_file_map(path, file, err))
        return false;
    tensor_file->files.items[tensor_file->files.n++] = *file;
    tensor_file->n_unclaimed_bytes = file->n_bytes;
    guard_end(file, true);
    if (rf_str_starts((rf_str){(const char *)file->bytes, file->n_bytes}, "version https://git-lfs"))
        return rf_fail(err, RF_ERR_INPUT, "%s is a Git LFS pointer, not the weights; run `git lfs pull`", path);
    return true;
}

static bool count_values(rf_file_tensor *tensor)
{
    tensor->n_values = 1;
    for (int i = 0; i < tensor->n_dims; i++)
        if (__builtin_mul_overflow(tensor->n_values, tensor->shape[i], &tensor->n_values))
            return false;
    return tensor->n_values <= SIZE_MAX / sizeof(float);
}

bool rf_tensor_file_has_room(const rf_tensor_file *tensor_file, uint64_t n_more, rf_error *err)
{
    if (n_more > MAX_TENSORS - tensor_file->tensors.n)
        return rf_fail(err, RF_ERR_INPUT, "there are more than %d tensors; " RF_DOWNLOAD_AGAIN, MAX_TENSORS);
    return true;
}

bool rf_tensor_file_add(rf_tensor_file *tensor_file, rf_str name, rf_file_tensor tensor, rf_str data, uint64_t offset,
                        rf_error *err)
{
    if (name.n > RF_MAX_TENSOR_NAME)
        return rf_fail(err, RF_ERR_INPUT, "a tensor's name is longer than %d bytes; " RF_DOWNLOAD_AGAIN,
                       RF_MAX_TENSOR_NAME);
    if (!rf_tensor_file_has_room(tensor_file, 1, err))
        return false;
    tensor.name = rf_arena_copy(&tensor_file->arena, name, err).p;
    if (!tensor.name)
        return false;
    bool is_bytes = rf_file_tensor_is(&tensor, RF_E4M3_NAME) || rf_file_tensor_is(&tensor, RF_BYTE_NAME);
    if (!tensor.foreign_type || is_bytes) {
        uint64_t row_values = tensor.n_dims ? tensor.shape[tensor.n_dims - 1] : 1;
        if (!count_values(&tensor) || (!is_bytes && row_values % rf_type_get(tensor.type)->block_values))
            return rf_fail(err, RF_ERR_INPUT, "the tensor %s has an impossible shape; " RF_DOWNLOAD_AGAIN, tensor.name);
        size_t n_bytes = is_bytes ? tensor.n_values : rf_type_bytes(tensor.type, tensor.n_values);
        if (offset > data.n || n_bytes > data.n - offset)
            return rf_fail(err, RF_ERR_INPUT, "truncated before the end of the tensor %s; " RF_DOWNLOAD_AGAIN,
                           tensor.name);
        if (n_bytes > tensor_file->n_unclaimed_bytes)
            return rf_fail(err, RF_ERR_INPUT, "the tensors claim more bytes than the file has; " RF_DOWNLOAD_AGAIN);
        tensor_file->n_unclaimed_bytes -= n_bytes;
        tensor.data = (const unsigned char *)data.p + offset;
        tensor.n_bytes = n_bytes;
    }
    return rf_array_push(&tensor_file->tensors, tensor, err);
}

bool rf_tensor_file_index(rf_tensor_file *tensor_file, rf_error *err)
{
    rf_file_tensor *tensors = tensor_file->tensors.items;
    if (tensors)
        qsort(tensors, tensor_file->tensors.n, sizeof *tensors, compare_names);
    for (size_t i = 1; tensors && i < tensor_file->tensors.n; i++)
        if (compare_names(&tensors[i - 1], &tensors[i]) == 0)
            return rf_fail(err, RF_ERR_INPUT, "two tensors are named %s; download the model again", tensors[i].name);
    return true;
}
