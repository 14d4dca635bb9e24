/* GGUF files: a model, whole or in two parts, and a draft head for it; an embedding model; or a vision encoder. */
#include "model_files.h"

enum { WHOLE, FIRST_PART, SECOND_PART, HEAD, N_FILES };
static const char *const names[N_FILES] = {"m.gguf", "m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "head/h.gguf"};

static void read_values(const char *path)
{
    rf_tensor_file tensor_file = {0};
    rf_gguf_metadata metadata = {0};
    bool ok = passes(rf_gguf_open(&tensor_file, &metadata, path, &err));
    for (size_t i = 0; ok && i < metadata.n; i++) {
        const rf_gguf_value *value = &metadata.items[i];
        assert(is_mapped(&tensor_file, value->key.p, value->key.n) &&
               is_mapped(&tensor_file, value->bytes.p, value->bytes.n));
        rf_gguf_number(value, value->n_items - 1);
        rf_str text = rf_gguf_string(value);
        assert(!text.p || is_mapped(&tensor_file, text.p, text.n));
    }
    if (ok)
        check_tensor_file(&tensor_file);
    free(metadata.items);
    rf_tensor_file_close(&tensor_file);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    set_up();
    rf_str input = {(const char *)bytes, n_bytes}, files[N_FILES] = {0};
    unsigned options = rf_fuzz_byte(&input);
    write_files(files, names, N_FILES, input, options);
    rf_path model = path_of(names[files[WHOLE].p ? WHOLE : FIRST_PART]), head = path_of(names[HEAD]);
    read_values(model.text);
    if (options & SEE)
        try_vision(model.text);
    else if (options & EMBED)
        try_embedder(model.text);
    else
        try_model(model.text, files[HEAD].p ? head.text : NULL, options);
    remove_files(files, names, N_FILES);
    return 0;
}
