#include "compress/fit/profile.h"

#include <inttypes.h>

#include "base/log.h"
#include "base/macros.h"
#include "os/json_file.h"

enum { VERSION = 1, MAX_WEIGHT = 100 };

static const struct {
    uint64_t fingerprint;
    rf_heads heads;
} shipped[] = {
    /* HuggingFaceTB/SmolLM2-135M-Instruct */
    {0x138ca236b5ac767cu, {{{14, 3}, {15, 6}, {17, 3}, {17, 4}, {18, 6}, {18, 7}}, 6, 2.66f}},
};

bool rf_profile_path(rf_path *path, const char *cache_dir, const rf_model *drafter, rf_error *err)
{
    if (!cache_dir)
        return rf_fail(err, RF_ERR_IO, "there is no folder to keep the calibration in; name one with --cache-dir");
    return rf_path_format(path, err, "%s/scoring/%016" PRIx64 ".json", cache_dir, drafter ? drafter->fingerprint : 0);
}

static bool parse_heads(rf_heads *heads, json_t *list, const rf_model_config *config)
{
    if (json_array_size(list) > RF_MAX_HEADS)
        return false;
    for (size_t i = 0; i < json_array_size(list); i++) {
        rf_head *head = &heads->heads[heads->n_heads++];
        if (json_unpack(json_array_get(list, i), "[ii]", &head->layer, &head->head) ||
            head->layer < (i ? head[-1].layer : 0) || head->layer >= rf_heads_depth(config) || head->head < 0 ||
            head->head >= rf_heads_in_layer(config, head->layer))
            return false;
    }
    return true;
}

static bool parse_profile(rf_profile *profile, json_t *root, const rf_model *drafter, rf_error *err)
{
    double lift;
    json_t *heads, *weights = NULL;
    if (!rf_record_unpack(root, err, "{s:o, s:F, s?o}", "heads", &heads, "lift", &lift, "weights", &weights))
        return false;
    if (drafter && !parse_heads(&profile->heads, heads, &drafter->config))
        return rf_record_fail_damaged(err);
    profile->heads.lift = (float)lift;
    profile->tuned = weights != NULL;
    for (rf_feature feature = 0; weights && feature < RF_N_FEATURES; feature++) {
        double weight;
        if (!rf_record_unpack(weights, err, "{s:F}", rf_feature_name(feature), &weight))
            return false;
        if (weight < 0 || weight > MAX_WEIGHT)
            return rf_record_fail_damaged(err);
        profile->weights.of[feature] = (float)weight;
    }
    return true;
}

/* On failure, `err` is as rf_record_read leaves it. */
static bool read_profile(rf_profile *profile, const char *path, const rf_model *drafter, rf_error *err)
{
    json_t *root = rf_record_read(path, VERSION, err);
    bool ok = root && parse_profile(profile, root, drafter, err);
    json_decref(root);
    return ok;
}

rf_profile rf_profile_load(const char *cache_dir, const rf_model *drafter)
{
    rf_profile initial = {.weights = RF_DEFAULT_WEIGHTS}, saved = initial;
    for (size_t i = 0; drafter && i < RF_COUNT(shipped); i++)
        if (shipped[i].fingerprint == drafter->fingerprint)
            initial.heads = shipped[i].heads;

    rf_error err;
    rf_path path;
    if (!rf_profile_path(&path, cache_dir, drafter, &err))
        return initial;
    bool ok = read_profile(&saved, path.text, drafter, &err);
    if (!ok && err.code)
        rf_warn("ignoring %s: %s", path.text, err.message);
    return ok ? saved : initial;
}

/* NULL when out of memory. */
static json_t *profile_json(const rf_profile *profile)
{
    json_t *heads = json_array();
    for (const rf_head *head = profile->heads.heads; head < profile->heads.heads + profile->heads.n_heads; head++)
        heads = rf_json_push(heads, json_pack("[ii]", head->layer, head->head));
    json_t *fields = json_pack("{s:o, s:f}", "heads", heads, "lift", profile->heads.lift);
    if (!profile->tuned)
        return fields;
    json_t *weights = json_object();
    for (rf_feature feature = 0; feature < RF_N_FEATURES; feature++)
        weights = rf_json_with(weights, rf_feature_name(feature), json_real(profile->weights.of[feature]));
    return rf_json_with(fields, "weights", weights);
}

bool rf_profile_save(const rf_profile *profile, const char *cache_dir, const rf_model *drafter, rf_error *err)
{
    rf_path path;
    if (!rf_profile_path(&path, cache_dir, drafter, err))
        return false;
    if (!profile->tuned) { /* a tuned profile must not be overwritten, even if it could not be read at the start */
        rf_profile saved = {0};
        if (read_profile(&saved, path.text, drafter, err) && saved.tuned)
            return true;
        if (err->code == RF_ERR_MEMORY || err->code == RF_ERR_IO)
            return false;
    }
    return rf_record_write(path.text, VERSION, profile_json(profile), err);
}
