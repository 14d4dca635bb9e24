#include "engine/vision_source.h"

#include "base/log.h"
#include "hub/listing.h"
#include "hub/mmproj.h"
#include "hub/settings.h"
#include "model/load/checkpoint.h"
#include "model/vision/vision.h"
#include "os/folder.h"
#include "os/thread.h"

enum { DEFAULT_MAX_TOKENS = 2048 };

/* An encoder that is there and cannot be used is worth a warning, and one that is not there is not. */
static void open_found(rf_vision *vision, const char *path)
{
    if (rf_vision_open(vision, path, &vision->problem))
        return;
    vision->state = RF_VISION_ABSENT;
    if (!rf_str_is(rf_cstr(vision->problem.message), RF_NO_VISION_ENCODER))
        rf_warn("going on without images: %s: %s", path, vision->problem.message);
}

/* The name of a GGUF model's file without its quantisation; empty for any other file. */
static rf_str base_name(const char *path)
{
    rf_str stem = rf_listing_stem_of(rf_path_name(path)), quant = rf_listing_quant_of(rf_path_name(path));
    return quant.n < stem.n ? rf_str_slice(stem, 0, stem.n - quant.n - 1) : stem;
}

/* Another model's encoder may well have the right shape. So among different models, one must be named after its own. */
static bool may_belong_to(const char *model_path, const char *mmproj, const rf_names *neighbours)
{
    rf_str own = base_name(model_path);
    if (own.n && rf_str_find(rf_cstr(rf_path_name(mmproj) + strlen("mmproj")), own, 0) != RF_NOT_FOUND)
        return true;
    for (size_t i = 0; i < neighbours->n; i++) {
        rf_str other = base_name(neighbours->items[i]);
        if (other.n && !rf_str_equal(other, own))
            return false;
    }
    return true;
}

/* This is the layout of llama-server and LM Studio. Several files might be for several models, so none is taken. */
static bool open_neighbour(rf_vision *vision, const char *model_path, rf_error *err)
{
    rf_names found = {0}, neighbours = {0};
    rf_path folder;
    int n_folder_bytes = (int)(rf_path_name(model_path) - model_path);
    bool ok = rf_path_format(&folder, err, "%.*s.", n_folder_bytes, model_path) &&
              rf_folder_glob(&found, folder.text, "mmproj*.gguf", err) &&
              rf_folder_glob(&neighbours, folder.text, "*.gguf", err);
    if (ok && found.n == 1 && may_belong_to(model_path, found.items[0], &neighbours))
        open_found(vision, found.items[0]);
    rf_names_free(&found);
    rf_names_free(&neighbours);
    return ok;
}

static bool find_own(rf_vision *vision, rf_error *err)
{
    const char *model_path = vision->model->checkpoint->path.text;
    rf_path mmproj;
    bool ok = true;
    if (rf_is_folder(model_path))
        open_found(vision, model_path);
    else if (!rf_hub_find_mmproj(model_path, false, &mmproj, err))
        ok = false;
    else if (*mmproj.text)
        open_found(vision, mmproj.text);
    else if (rf_hub_is_cached_file(model_path) && !rf_hub_offline())
        vision->state = RF_VISION_REMOTE;
    else
        ok = open_neighbour(vision, model_path, err);
    return ok && (vision->problem.code != RF_ERR_MEMORY || rf_fail_memory(err));
}

bool rf_vision_attach(rf_model *model, const rf_vision_options *options, rf_error *err)
{
    if (options->is_off || (!options->mmproj && !rf_model_may_see(model)))
        return true;
    if (!rf_model_may_see(model))
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "riffle has no vision encoder for %s; leave out --mmproj, or " RF_TRY_UPSTREAM, model->name);
    model->vision =
        rf_vision_new(model, options->min_tokens, options->max_tokens ? options->max_tokens : DEFAULT_MAX_TOKENS, err);
    if (!model->vision)
        return false;
    if (!options->mmproj)
        return find_own(model->vision, err);
    rf_path path;
    return (rf_path_from_home(&path, options->mmproj, err) && rf_vision_open(model->vision, path.text, err)) ||
           rf_fail_in(err, "--mmproj %s", options->mmproj);
}

bool rf_model_sees(const rf_model *model)
{
    return model->vision && model->vision->state != RF_VISION_ABSENT;
}

/* A failure that may pass leaves it remote, so that the next image tries again. */
static bool fetch(rf_vision *vision, rf_error *err)
{
    rf_path path;
    rf_error cause = {0};
    if (rf_hub_find_mmproj(vision->model->checkpoint->path.text, true, &path, &cause) && *path.text) {
        open_found(vision, path.text);
        return true;
    }
    if (cause.code)
        rf_warn("cannot download the vision encoder of %s: %s", vision->model->name, cause.message);
    if (cause.code == RF_ERR_BUSY || cause.code == RF_ERR_IO || cause.code == RF_ERR_MEMORY)
        return rf_fail(err, RF_ERR_IO,
                       "the model's vision encoder cannot be downloaded now, and riffle's log says why; try again, or "
                       "start riffle with --mmproj FILE or --no-mmproj");
    vision->state = RF_VISION_ABSENT;
    return true;
}

const rf_image_spec *rf_model_image_spec(const rf_model *model, rf_error *err)
{
    static pthread_mutex_t download_lock = PTHREAD_MUTEX_INITIALIZER;
    if (!model)
        return &rf_typical_image_spec;
    rf_vision *vision = model->vision;
    if (vision && vision->state == RF_VISION_REMOTE) {
        pthread_mutex_lock(&download_lock);
        bool ok = vision->state != RF_VISION_REMOTE || fetch(vision, err);
        pthread_mutex_unlock(&download_lock);
        if (!ok)
            return NULL;
    }
    if (vision && vision->state == RF_VISION_OPEN)
        return &vision->spec;
    rf_error_set(err, RF_ERR_UNSUPPORTED, "this model cannot see images; send its content as text%s",
                 vision ? ", or give riffle the model's vision encoder with --mmproj" : "");
    return NULL;
}
