/* CACHE_DIR/weights/FINGERPRINT.json is {"version": 1, "first": HASH, "copies": {STAMP: HASH}}, all in hexadecimal. */
#include "engine/stored_identity.h"

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/log.h"
#include "model/load/fingerprint.h"
#include "os/json_file.h"

enum { VERSION = 1, MAX_COPIES = 64 };

/* Changes whenever one of the files is written or replaced. */
static uint64_t stamp_of(const rf_tensor_file *tensor_file)
{
    uint64_t stamp = 0;
    for (const rf_mapping *file = tensor_file->files.items; file < RF_END(&tensor_file->files); file++) {
        const uint64_t facts[] = {file->n_bytes, file->modified_ns, file->id.inode};
        stamp = XXH3_64bits_withSeed(facts, sizeof facts, stamp);
    }
    return stamp;
}

/* 0 if absent. */
static uint64_t hash_at(const json_t *object, const char *key)
{
    const char *hex = json_string_value(json_object_get(object, key));
    return hex ? strtoull(hex, NULL, 16) : 0;
}

static json_t *hash_json(uint64_t hash)
{
    return json_sprintf("%016" PRIx64, hash);
}

/* If this fails, the weights are hashed again at the next start. */
static void save(const char *path, uint64_t first, json_t *copies, const char *stamp, uint64_t hash)
{
    bool keeps_copies = json_is_object(copies) && json_object_size(copies) < MAX_COPIES;
    copies = rf_json_with(keeps_copies ? json_incref(copies) : json_object(), stamp, hash_json(hash));
    rf_record_write(path, VERSION, json_pack("{s:o, s:o}", "first", hash_json(first), "copies", copies),
                    &(rf_error){0});
}

uint64_t rf_stored_identity(const rf_model *model, const char *cache_dir)
{
    rf_path path;
    rf_error problem;
    if (!rf_path_format(&path, &problem, "%s/weights/%016" PRIx64 ".json", cache_dir, model->fingerprint))
        return model->fingerprint; /* no prompt can be stored there either */
    char stamp[17];
    snprintf(stamp, sizeof stamp, "%016" PRIx64, stamp_of(&model->checkpoint->tensor_file));

    json_t *record = rf_record_read(path.text, VERSION, &problem), *copies = json_object_get(record, "copies");
    if (problem.code)
        rf_warn("ignoring %s, so this model's stored prompts may be prefilled again: %s", path.text, problem.message);
    uint64_t first = hash_at(record, "first"), hash = hash_at(copies, stamp);
    if (!hash) {
        hash = rf_checkpoint_hash_weights(model->checkpoint);
        if (!record && !problem.code)
            first = hash;
        if (record || problem.code == RF_OK || problem.code == RF_ERR_INPUT) /* new or damaged */
            save(path.text, first, copies, stamp, hash);
    }
    json_decref(record);
    return hash == first ? model->fingerprint : model->fingerprint ^ hash;
}
