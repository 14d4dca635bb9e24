#include "model/load/checkpoint.h"

#include <stdio.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "format/safetensors.h"
#include "model/arch/ollama.h"
#include "model/load/fingerprint.h"
#include "model/load/rotation.h"
#include "os/folder.h"
#include "os/json_file.h"
#include "os/pages.h"

static void set_name(rf_checkpoint *checkpoint, rf_str name)
{
    name = rf_str_slice(name, 0, RF_MIN(name.n, sizeof checkpoint->name - 1));
    name = rf_str_slice(name, 0, rf_utf8_valid_prefix(name));
    snprintf(checkpoint->name, sizeof checkpoint->name, "%.*s", RF_STR_ARG(name.n ? name : RF_STR("model")));
}

/* A NAME.gguf is more informative than general.name. Any other file name may be a hash, so general.name is used. */
static void name_after_file(rf_checkpoint *checkpoint, const char *path, const rf_gguf_metadata *metadata)
{
    int n_parts;
    rf_str name = rf_cstr(rf_path_name(path)), stated = rf_gguf_string(rf_gguf_find(metadata, "general.name"));
    size_t n_stem = rf_gguf_split_stem(name.p, &n_parts);
    if (rf_str_ends(name, ".gguf"))
        set_name(checkpoint, rf_str_slice(name, 0, n_stem ? n_stem : name.n - strlen(".gguf")));
    else
        set_name(checkpoint, stated.n ? stated : name);
}

/* In the Hugging Face cache, a folder is models--OWNER--NAME/snapshots/COMMIT. */
static void name_after_folder(rf_checkpoint *checkpoint, const char *folder)
{
    rf_path real;
    const char *path = rf_fs_real_path(folder, &real) ? real.text : folder;
    const char *cached = strstr(path, "/models--"), *name = cached ? strstr(cached + strlen("/models--"), "--") : NULL;
    set_name(checkpoint, name ? (rf_str){name + 2, strcspn(name + 2, "/")} : rf_cstr(rf_path_name(path)));
}

/* Some models with tied embeddings still store lm_head. That copy is dropped from the list. */
static bool check_tied_head(rf_model_tensors *tensors, const json_t *config, rf_error *err)
{
    const json_t *outer = json_object_get(config, "tie_word_embeddings");
    const json_t *inner = rf_config_setting(config, "tie_word_embeddings");
    bool tied = json_is_true(outer) || json_is_true(inner);
    rf_model_tensor *head = rf_model_tensors_with(tensors, RF_TENSOR_HEAD), *embedding = &tensors->items[0];
    if (!head && !tied && json_is_false(inner))
        return rf_fail(err, RF_ERR_INPUT, "the tensor lm_head.weight is missing; check that this is a whole model");
    if (head && tied && head->type == embedding->type &&
        rf_model_tensor_hash(head, 0) == rf_model_tensor_hash(embedding, 0)) {
        tensors->n--;
        memmove(head, head + 1, (size_t)(tensors->items + tensors->n - head) * sizeof *head);
    }
    return true;
}

static bool fail_without_config(const char *folder, rf_error *err)
{
    rf_error_set(err, RF_ERR_INPUT, "there is no config.json; name a GGUF file or a folder of safetensors");
    rf_names files = {0};
    if (rf_folder_glob(&files, folder, "*.gguf", err) && files.n)
        rf_error_set(err, RF_ERR_INPUT, "this is a folder; name a file in it, such as %s",
                     rf_path_name(files.items[0]));
    rf_names_free(&files);
    return false;
}

static bool check_not_draft_head(const rf_tensor_file *tensor_file, rf_error *err)
{
    if (!rf_holds_only_head(tensor_file))
        return true;
    return rf_fail(
        err, RF_ERR_INPUT,
        "this is a draft head, not a whole model; give it as --draft-head, with the model that it was made for");
}

/* If both the config and the weights are wrong, the config's error is reported, since it names what is unsupported. */
static bool read_folder(rf_checkpoint *c, const char *folder, const json_t *config, rf_error *err)
{
    bool has_weights = rf_safetensors_open(&c->tensor_file, folder, err);
    if (has_weights && !check_not_draft_head(&c->tensor_file, err))
        return false;
    return rf_config_from_json(&c->config, &c->rope_scaling, config, err) && has_weights;
}

static bool open_folder(rf_checkpoint *c, const char *folder, rf_tokenizer_config *tokenizer_config, rf_arena *arena,
                        rf_error *err)
{
    rf_path path;
    if (!rf_path_format(&path, err, "%s/config.json", folder))
        return false;
    if (!rf_is_file(path.text))
        return fail_without_config(folder, err);
    name_after_folder(c, folder);
    json_t *config = rf_json_read(path.text, err);
    bool ok = config && read_folder(c, folder, config, err) &&
              rf_model_tensors_find(&c->tensors, &c->config, &c->tensor_file,
                                    (rf_model_tensors_source){.is_base = c->is_base}, err) &&
              (c->is_base || check_tied_head(&c->tensors, config, err)) &&
              rf_tokenizer_config_from_folder(tokenizer_config, folder, config, arena, err);
    json_decref(config);
    return ok;
}

bool rf_checkpoint_read_rope_table(rf_checkpoint *c, rf_error *err)
{
    int n_pairs = c->config.rope_dims / 2;
    if (!rf_tensor_file_find(&c->tensor_file, RF_ROPE_TENSOR))
        return true;
    const rf_file_tensor *tensor = rf_tensor_file_get(&c->tensor_file, RF_ROPE_TENSOR, &n_pairs, 1, err);
    if (!tensor)
        return false;
    rf_type_get(tensor->type)->decode(c->rope_scaling.divisors, tensor->data, n_pairs);
    c->rope_scaling.present = true;
    return true;
}

static bool open_gguf(rf_checkpoint *c, const char *path, rf_tokenizer_config *tokenizer_config, rf_arena *arena,
                      rf_error *err)
{
    rf_gguf_metadata metadata = {0};
    rf_model_tensors_source source = {.in_gguf = true};
    bool ok = rf_gguf_open(&c->tensor_file, &metadata, path, err) && check_not_draft_head(&c->tensor_file, err) &&
              rf_ollama_translate(&metadata, &c->tensor_file, err) &&
              rf_config_from_gguf(&c->config, &source.n_mtp_layers, &metadata, &c->tensor_file, err) &&
              rf_tokenizer_config_from_gguf(tokenizer_config, &metadata, arena, err) &&
              rf_model_tensors_find(&c->tensors, &c->config, &c->tensor_file, source, err) &&
              rf_read_rotations(c, &metadata, err) && rf_checkpoint_read_rope_table(c, err);
    if (ok)
        name_after_file(c, path, &metadata);
    free(metadata.items);
    return ok;
}

static bool open_any(rf_checkpoint *c, const char *path, rf_tokenizer_config *tokenizer_config, rf_arena *arena,
                     rf_error *err)
{
    if (rf_is_folder(path))
        return open_folder(c, path, tokenizer_config, arena, err);
    if (!rf_is_file(path))
        return rf_fail(err, RF_ERR_IO, "there is no such file or folder; check the path");
    if (!rf_str_ends(rf_cstr(path), ".safetensors") && !rf_str_ends(rf_cstr(path), ".json"))
        return open_gguf(c, path, tokenizer_config, arena, err);
    return rf_fail(err, RF_ERR_INPUT, "this is only one file of a model; name the folder that contains it");
}

static bool is_dispensable(const rf_tokenizer_config *tokenizer_config, rf_token token)
{
    const rf_vocab *vocab = &tokenizer_config->vocab;
    for (int i = 0; i < tokenizer_config->n_stop_tokens; i++)
        if (tokenizer_config->stop_tokens[i] == token)
            return false;
    return token != vocab->bos && vocab->kinds[token] != RF_TOKEN_NORMAL && vocab->kinds[token] != RF_TOKEN_BYTE;
}

/* A text model may share the tokenizer of a multimodal one, and have no rows for the image tokens that end it. */
static bool fit_vocabulary(rf_tokenizer_config *tokenizer_config, int n_rows, rf_error *err)
{
    rf_vocab *vocab = &tokenizer_config->vocab;
    for (rf_token token = n_rows; token < vocab->n_tokens; token++)
        if (!is_dispensable(tokenizer_config, token))
            return rf_fail(err, RF_ERR_INPUT, "the tokenizer has %d tokens but the model only %d; use the model's own",
                           vocab->n_tokens, n_rows);
    vocab->n_tokens = RF_MIN(vocab->n_tokens, n_rows);
    return true;
}

rf_checkpoint *rf_checkpoint_open(const char *path, bool is_base, rf_tokenizer_config *tokenizer_config,
                                  rf_arena *arena, rf_error *err)
{
    *tokenizer_config = (rf_tokenizer_config){0};
    rf_checkpoint *c = rf_alloc(1, sizeof *c, err);
    if (c)
        c->is_base = is_base;
    bool ok = c && rf_path_format(&c->path, err, "%s", path) && open_any(c, path, tokenizer_config, arena, err);
    if (ok && fit_vocabulary(tokenizer_config, c->config.n_vocab, err))
        return c;
    rf_error_prefix(err, "%s", path);
    rf_checkpoint_close(c);
    return NULL;
}

void rf_checkpoint_close(rf_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    free(checkpoint->tensors.items);
    rf_tensor_file_close(&checkpoint->tensor_file);
    free(checkpoint);
}

bool rf_checkpoint_is_tied(const rf_checkpoint *checkpoint)
{
    return !rf_model_tensors_with(&checkpoint->tensors, RF_TENSOR_HEAD);
}

void rf_checkpoint_release(const rf_checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->tensor_file.files.n; i++)
        rf_pages_evict(checkpoint->tensor_file.files.items[i].bytes, checkpoint->tensor_file.files.items[i].n_bytes);
}
