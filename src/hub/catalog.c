#include "hub/catalog.h"

#include "base/macros.h"
#include "model/load/settings.h"
#include "os/thread.h"

extern const rf_str rf_catalog_json;

static rf_catalog catalog;

static bool read_file(rf_hub_file *file, json_t *value)
{
    json_int_t n_bytes;
    if (json_unpack(value, "{s:s, s:I, s:s, s?s !}", "path", &file->path, "bytes", &n_bytes, "sha256", &file->sha256,
                    "git_sha1", &file->hash))
        return false;
    if (!file->hash)
        file->hash = file->sha256;
    file->n_bytes = n_bytes;
    return true;
}

static bool read_pin(rf_pin *pin, json_t *value)
{
    json_t *files, *mtp_head = NULL;
    if (json_unpack(value, "{s?s, s:s, s:s, s:o, s?o !}", "name", &pin->name, "repository", &pin->repository,
                    "revision", &pin->revision, "files", &files, "mtp_head", &mtp_head))
        return false;
    pin->n_files = json_array_size(files);
    if (pin->n_files > RF_MAX_PINNED_FILES)
        return false;
    for (size_t i = 0; i < pin->n_files; i++) {
        if (!read_file(&pin->files[i], json_array_get(files, i)))
            return false;
        pin->n_bytes += pin->files[i].n_bytes;
    }
    return !mtp_head || read_file(&pin->mtp_head, mtp_head);
}

#define SHAPE_SIZE(key, field)                \
    {                                         \
        key, offsetof(rf_model_config, field) \
    }

static const struct {
    const char *key;
    size_t offset; /* of an int */
} shape_sizes[] = {
    SHAPE_SIZE("layers", n_layers),
    SHAPE_SIZE("width", hidden_size),
    SHAPE_SIZE("ffn_width", ffn_size),
    SHAPE_SIZE("heads", n_heads),
    SHAPE_SIZE("kv_heads", n_kv_heads),
    SHAPE_SIZE("head_dim", head_dim),
    SHAPE_SIZE("vocab", n_vocab),
    SHAPE_SIZE("context", n_context),
    SHAPE_SIZE("window", window),
    SHAPE_SIZE("sliding_kv_heads", sliding_kv_heads),
    SHAPE_SIZE("attention_interval", attention_interval),
    SHAPE_SIZE("key_heads", n_key_heads),
    SHAPE_SIZE("value_heads", n_value_heads),
    SHAPE_SIZE("state_dim", key_dim),
    SHAPE_SIZE("conv_kernel", conv_kernel),
    SHAPE_SIZE("experts", n_experts),
    SHAPE_SIZE("experts_used", n_experts_used),
    SHAPE_SIZE("expert_width", expert_size),
};

/* What the shape leaves out has its family's default. */
static bool read_shape(rf_model_config *c, json_t *value)
{
    const char *arch = json_string_value(json_object_get(value, "arch"));
    if (!arch || !rf_arch_named(arch))
        return false;
    rf_config_start(c, rf_arch_named(arch));
    size_t n_read = 1;
    for (size_t i = 0; i < RF_COUNT(shape_sizes); i++) {
        const json_t *size = json_object_get(value, shape_sizes[i].key);
        if (!json_is_integer(size))
            continue;
        *(int *)((char *)c + shape_sizes[i].offset) = (int)json_integer_value(size);
        n_read++;
    }
    c->value_dim = c->key_dim;
    if (c->n_experts && !c->expert_size)
        c->expert_size = c->ffn_size;
    return n_read == json_object_size(value);
}

static bool read_entry(rf_catalog_model *entry, json_t *value)
{
    json_t *target, *previous = NULL, *checkpoint = NULL, *shape, *checkpoint_shape = NULL;
    int was_run, only_by_name = false;
    if (json_unpack(value, "{s:s, s:s, s:b, s?b, s:F, s:s, s:s, s:o, s?o, s?o, s:o, s?o !}", "name",
                    &entry->target.name, "licence", &entry->licence, "run_on_real_weights", &was_run, "only_by_name",
                    &only_by_name, "active_billions", &entry->active_billions, "drafter", &entry->drafter, "drafting",
                    &entry->drafting, "target", &target, "previous_target", &previous, "checkpoint", &checkpoint,
                    "shape", &shape, "checkpoint_shape", &checkpoint_shape))
        return false;
    entry->was_run = was_run;
    entry->only_by_name = only_by_name;
    if (previous) {
        entry->previous_target.name = entry->target.name;
        entry->target.previous = &entry->previous_target;
        if (!read_pin(&entry->previous_target, previous))
            return false;
    }
    return read_pin(&entry->target, target) && read_shape(&entry->shape, shape) &&
           (!checkpoint ||
            (read_pin(&entry->checkpoint, checkpoint) && read_shape(&entry->checkpoint_shape, checkpoint_shape)));
}

/* The JSON is built in and tested, so this fails only if memory runs out. */
static void read_catalog(void)
{
    catalog.document = rf_json_parse(rf_catalog_json, &(rf_error){0});
    json_t *models = json_object_get(catalog.document, "models");
    bool ok = json_array_size(models) <= RF_MAX_ENTRIES;
    for (size_t i = 0; ok && i < json_array_size(models); i++)
        ok = read_entry(&catalog.entries[i], json_array_get(models, i));
    catalog.n = ok ? json_array_size(models) : 0;
}

const rf_catalog *rf_catalog_get(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_catalog);
    return &catalog;
}

bool rf_catalog_check(rf_error *err)
{
    return rf_catalog_get()->n || rf_fail_memory(err);
}

const rf_catalog_model *rf_catalog_entry(const char *name)
{
    const rf_catalog *all = rf_catalog_get();
    for (const rf_catalog_model *entry = all->entries; entry < all->entries + all->n; entry++)
        if (strcasecmp(entry->target.name, name) == 0)
            return entry;
    return NULL;
}

const rf_pin *rf_catalog_pin(const char *name)
{
    const rf_catalog *all = rf_catalog_get();
    for (const rf_catalog_model *entry = all->entries; entry < all->entries + all->n; entry++)
        if (entry->checkpoint.name && strcasecmp(entry->checkpoint.name, name) == 0)
            return &entry->checkpoint;
    const rf_catalog_model *entry = rf_catalog_entry(name);
    return entry ? &entry->target : NULL;
}
