/* files.c: recognises, finds and opens draft heads, and attaches them to their target. */
#include "model/draft/files.h"

#include <assert.h>
#include <stdio.h>

#include "base/macros.h"
#include "format/safetensors.h"
#include "model/arch/assistant.h"
#include "model/arch/dflash.h"
#include "model/draft/head.h"
#include "model/load/fingerprint.h"
#include "model/load/rotation.h"
#include "os/folder.h"
#include "os/json_file.h"

enum { MAX_NEIGHBOURS = 64 };

/* Mapped files that may contain a head. Start from {0}. */
typedef struct {
    rf_checkpoint *head;
    bool in_gguf;
    rf_gguf_metadata metadata;
    rf_path folder;
} source;

static void source_close(source *s)
{
    rf_checkpoint_close(s->head);
    free(s->metadata.items);
    *s = (source){0};
}

static bool folder_of(rf_path *folder, const char *path, rf_error *err)
{
    int n_before = (int)(rf_path_name(path) - path);
    return rf_is_folder(path) ? rf_path_format(folder, err, "%s", path)
                              : rf_path_format(folder, err, "%.*s.", n_before, path);
}

static bool source_open(source *s, const char *path, rf_error *err)
{
    s->head = rf_alloc(1, sizeof *s->head, err);
    if (!s->head || !rf_path_format(&s->head->path, err, "%s", path) || !folder_of(&s->folder, path, err))
        return false;
    if (rf_is_folder(path))
        return rf_safetensors_open(&s->head->tensor_file, path, err);
    if (!rf_is_file(path))
        return rf_fail(err, RF_ERR_IO, "there is no such file or folder; check the path");
    s->in_gguf = !rf_str_ends(rf_cstr(path), ".safetensors");
    return s->in_gguf ? rf_gguf_open(&s->head->tensor_file, &s->metadata, path, err)
                      : rf_safetensors_open_file(&s->head->tensor_file, s->folder.text, rf_path_name(path), err);
}

static const rf_file_tensor *fusion_of(const source *s, rf_draft_head_kind kind)
{
    return rf_model_tensors_fusion(&s->head->tensor_file, kind);
}

static bool configure_mtp(source *s, const rf_checkpoint *target, rf_error *err)
{
    const char *name = fusion_of(s, RF_HEAD_MTP)->name;
    int n_layers = target->config.n_layers;
    long block = rf_str_starts(rf_cstr(name), "blk.") ? strtol(name + strlen("blk."), NULL, 10) : n_layers;
    if (!target->config.arch->has_mtp)
        return rf_fail(err, RF_ERR_UNSUPPORTED, "riffle knows no MTP head for a %s; " RF_USE_ITS_OWN_HEAD,
                       rf_arch_name(target->config.arch));
    if (block != n_layers)
        return rf_fail(err, RF_ERR_INPUT, "it is for a model with %ld layers, and this one has %d; %s", block, n_layers,
                       RF_USE_ITS_OWN_HEAD);
    s->head->config = rf_mtp_config(&target->config);
    return true;
}

/* On failure: NULL, with `err` set. */
static json_t *read_config_json(const source *s, rf_error *err)
{
    rf_path path;
    return rf_path_format(&path, err, "%s/config.json", s->folder.text) ? rf_json_read(path.text, err) : NULL;
}

static bool read_assistant_config(source *s, const rf_arch *arch, rf_error *err)
{
    rf_checkpoint *head = s->head;
    if (s->in_gguf)
        return rf_config_from_gguf_as(arch, &head->config, NULL, &s->metadata, &head->tensor_file, err) &&
               rf_checkpoint_read_rope_table(head, err);
    json_t *root = read_config_json(s, err);
    bool ok = root && rf_config_from_json_as(arch, &head->config, &head->rope_scaling, root, err);
    json_decref(root);
    return ok;
}

static bool configure_assistant(source *s, const rf_checkpoint *target, rf_error *err)
{
    const rf_arch *family = target->config.arch;
    if (!family->assistant)
        return rf_fail(err, RF_ERR_UNSUPPORTED, "riffle knows no assistant for a %s; " RF_USE_ITS_OWN_HEAD,
                       rf_arch_name(family));
    return read_assistant_config(s, family->assistant, err) &&
           rf_assistant_config_attach(&s->head->config, &target->config, err);
}

static bool configure_dflash(source *s, const rf_checkpoint *target, rf_error *err)
{
    int n_taps = (int)RF_MIN(fusion_of(s, RF_HEAD_DFLASH)->shape[1] / target->config.hidden_size, INT_MAX);
    if (s->in_gguf)
        return rf_dflash_config_from_gguf(s->head, &s->metadata, n_taps, &target->config, err);
    json_t *root = read_config_json(s, err);
    bool ok = root && rf_dflash_config_from_json(s->head, root, n_taps, &target->config, err);
    json_decref(root);
    return ok;
}

static bool configure(source *s, const rf_checkpoint *target, rf_error *err)
{
    if (fusion_of(s, RF_HEAD_DFLASH))
        return configure_dflash(s, target, err);
    if (rf_holds_assistant(&s->head->tensor_file))
        return configure_assistant(s, target, err);
    return configure_mtp(s, target, err);
}

/* The hidden size of the model that a head was made for. An assistant fuses two such rows into one of its own size. */
static uint64_t target_size_of(const source *s, const rf_file_tensor *fusion)
{
    return rf_holds_assistant(&s->head->tensor_file) ? fusion->shape[1] / 2 : fusion->shape[0];
}

static bool read_head(source *s, const rf_checkpoint *target, rf_error *err)
{
    rf_checkpoint *head = s->head;
    bool is_dflash = fusion_of(s, RF_HEAD_DFLASH) != NULL;
    const rf_file_tensor *fusion = fusion_of(s, is_dflash ? RF_HEAD_DFLASH : RF_HEAD_MTP);
    if (!fusion)
        return rf_fail(err, RF_ERR_INPUT, "it contains no MTP or DFlash head; check the path");
    if (target_size_of(s, fusion) != (uint64_t)target->config.hidden_size)
        return rf_fail(err, RF_ERR_INPUT, "it is for a model with %.0f values in a row, and this one has %d; %s",
                       (double)target_size_of(s, fusion), target->config.hidden_size, RF_USE_ITS_OWN_HEAD);
    snprintf(head->name, sizeof head->name, "the %s head", is_dflash ? "DFlash" : "MTP");
    rf_model_tensors_source where = {s->in_gguf, .first_block = target->config.n_layers};
    return configure(s, target, err) &&
           rf_model_tensors_find(&head->tensors, &head->config, &head->tensor_file, where, err) &&
           rf_read_rotations(head, &s->metadata, err);
}

/* Reads the head and closes the source. On failure: NULL, with `err` set. */
static rf_checkpoint *finish_head(source *s, const rf_checkpoint *target, rf_error *err)
{
    rf_checkpoint *head = NULL;
    if (read_head(s, target, err))
        RF_SWAP(rf_checkpoint *, head, s->head);
    else
        rf_error_prefix(err, "%s", s->head->path.text);
    source_close(s);
    return head;
}

/* Whether an MTP GGUF belongs to `target`. Such a file has a copy of its model's final norm, which is never quantised.
 * An assistant has nothing of its model, but no two sizes of a family have the same width. */
static bool belongs_to(const source *s, const rf_checkpoint *target)
{
    if (rf_holds_assistant(&s->head->tensor_file))
        return target->config.arch->assistant &&
               target_size_of(s, fusion_of(s, RF_HEAD_MTP)) == (uint64_t)target->config.hidden_size;
    rf_error ignored;
    const rf_model_tensor *own = rf_model_tensors_with(&target->tensors, RF_TENSOR_VECTOR);
    const rf_file_tensor *other = rf_tensor_file_get(&s->head->tensor_file, own->gguf_name, &own->n_rows, 1, &ignored);
    if (!other || other->type != RF_F32 || own->type != RF_F32)
        return false;
    return memcmp(other->data, own->slices[0], rf_model_tensor_slice_bytes(own)) == 0;
}

/* Appends the files in the folder that match a pattern. */
/* Opens the source if the file has an MTP head, of `owner` unless that is NULL. Unreadable files are skipped, since
 * they may have nothing to do with this model. Only a lack of memory is an error. */
static bool open_if_mtp(source *s, const char *path, const rf_checkpoint *owner, rf_error *err)
{
    rf_error problem = {0};
    if (!source_open(s, path, &problem) || !fusion_of(s, RF_HEAD_MTP) || (owner && !belongs_to(s, owner)))
        source_close(s);
    if (problem.code == RF_ERR_MEMORY)
        return rf_fail_memory(err);
    return true;
}

bool rf_mtp_checkpoint_find(rf_checkpoint **mtp, const rf_checkpoint *target, bool beside, rf_error *err)
{
    source s = {0};
    rf_path folder;
    rf_names files = {0};
    *mtp = NULL;
    bool in_folder = rf_is_folder(target->path.text);
    bool may_have_assistant = target->config.arch->assistant && beside && !in_folder;
    if (!target->config.arch->has_mtp && !may_have_assistant)
        return true;
    bool ok = folder_of(&folder, target->path.text, err);
    if (ok && rf_model_tensors_fusion(&target->tensor_file, RF_HEAD_MTP))
        ok = source_open(&s, target->path.text, err);
    if (ok && !s.head && in_folder) /* the head may be in a file that the index does not list */
        ok = rf_folder_glob(&files, folder.text, "*.safetensors", err);
    else if (ok && !s.head && beside)
        ok = rf_folder_glob(&files, folder.text, "*.gguf", err) &&
             rf_folder_glob(&files, folder.text, "*/*.gguf", err) &&
             rf_folder_glob(&files, folder.text, "../[mM][tT][pP]-*.gguf",
                            err) && /* for a model in a folder of its own */
             rf_folder_glob(&files, folder.text, "../*/[mM][tT][pP]-*.gguf", err);
    for (size_t i = 0; ok && !s.head && i < RF_MIN(files.n, MAX_NEIGHBOURS); i++)
        ok = open_if_mtp(&s, files.items[i], in_folder ? NULL : target, err);
    rf_names_free(&files);
    if (ok && s.head && fusion_of(&s, RF_HEAD_MTP)) {
        *mtp = finish_head(&s, target, err);
        return *mtp != NULL;
    }
    source_close(&s);
    return ok;
}

bool rf_is_draft_head(const char *path)
{
    source s = {0};
    rf_error ignored;
    bool is_head = source_open(&s, path, &ignored) && rf_holds_only_head(&s.head->tensor_file);
    source_close(&s);
    return is_head;
}

/* Saved pages include the heads' keys and values, so the heads are part of the model's fingerprint. */
static void replace_head(rf_model *model, rf_draft_head_kind kind, rf_model *head)
{
    assert(!model->weights.be);
    model->fingerprint ^= model->draft_heads[kind] ? model->draft_heads[kind]->fingerprint : 0;
    model->fingerprint ^= head ? head->fingerprint : 0;
    rf_model_close(model->draft_heads[kind]);
    model->draft_heads[kind] = head;
}

static rf_checkpoint *open_named(const char *path, const rf_checkpoint *target, rf_error *err)
{
    source s = {0};
    if (source_open(&s, path, err))
        return finish_head(&s, target, err);
    source_close(&s);
    rf_error_prefix(err, "%s", path);
    return NULL;
}

bool rf_model_attach(rf_model *model, const char *path, rf_error *err)
{
    rf_checkpoint *checkpoint;
    if (path) {
        checkpoint = open_named(path, model->checkpoint, err);
        if (!checkpoint)
            return false;
    } else if (!rf_mtp_checkpoint_find(&checkpoint, model->checkpoint, true, err)) {
        return false;
    }
    if (!checkpoint)
        return true;
    rf_model *head = rf_alloc(1, sizeof *head, err);
    if (!head) {
        rf_checkpoint_close(checkpoint);
        return false;
    }
    *head = (rf_model){.config = checkpoint->config, .checkpoint = checkpoint};
    memcpy(head->name, checkpoint->name, sizeof head->name);
    head->fingerprint = rf_checkpoint_fingerprint(checkpoint);
    rf_checkpoint_release(checkpoint);
    replace_head(model, head->config.head.kind, head);
    return true;
}

void rf_model_detach(rf_model *model, rf_draft_head_kind kind)
{
    replace_head(model, kind, NULL);
}
