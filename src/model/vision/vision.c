/* vision.c: opens a vision encoder, and reads its settings from either file format. */
#include "base/macros.h"
#include "format/safetensors.h"
#include "model/arch/arch.h"
#include "model/vision/internal.h"
#include "os/json_file.h"

enum { USUAL_MIN_PIXELS = 1 << 16, USUAL_MAX_PIXELS = 1 << 24, MAX_HEAD_DIM = 128, MAX_SIZE = 1 << 15 };

const rf_vision_config rf_usual_vision_config = {
    .n_layers = 27,
    .hidden_size = 1152,
    .ffn_size = 4304,
    .n_heads = 16,
    .patch_size = 16,
    .merge_size = 2,
    .n_frames = 2,
    .table_side = 48,
    .output_size = 3584,
    .norm_eps = 1e-6f,
    .rope_theta = 10000,
    .mean = {0.5f, 0.5f, 0.5f},
    .deviation = {0.5f, 0.5f, 0.5f},
    .widest_type = RF_F16,
};

#define AT(field) offsetof(rf_vision_config, field)

static const struct {
    const char *json, *gguf;
    size_t offset; /* of an int */
    int max;
} sizes[] = {
    {"depth", "clip.vision.block_count", AT(n_layers), RF_MAX_LAYERS},
    {"hidden_size", "clip.vision.embedding_length", AT(hidden_size), MAX_SIZE},
    {"intermediate_size", "clip.vision.feed_forward_length", AT(ffn_size), MAX_SIZE},
    {"num_heads", "clip.vision.attention.head_count", AT(n_heads), RF_MAX_ATTENTION_HEADS},
    {"patch_size", "clip.vision.patch_size", AT(patch_size), 32},
    {"spatial_merge_size", "clip.vision.spatial_merge_size", AT(merge_size), 4},
    {"out_hidden_size", "clip.vision.projection_dim", AT(output_size), RF_MAX_WIDTH},
    {"temporal_patch_size", NULL, AT(n_frames), 8},
};

typedef struct {
    rf_vision_config config;
    double min_pixels, max_pixels;
} settings;

/* NaN leaves the default. */
static bool store_size(settings *s, size_t i, double value, const char *key, rf_error *err)
{
    return isnan(value) ||
           rf_setting_size((int *)((char *)&s->config + sizes[i].offset), value, key, sizes[i].max, err);
}

static bool store_channel(settings *s, int c, double mean, double deviation, rf_error *err)
{
    mean = rf_or_default(mean, s->config.mean[c]);
    if (fabs(mean) > 1)
        return rf_fail(err, RF_ERR_INPUT, "image_mean is out of range; " RF_DOWNLOAD_AGAIN);
    s->config.mean[c] = (float)mean;
    return isnan(deviation) || rf_setting_real(&s->config.deviation[c], deviation, "image_std", err);
}

static bool fail_other_kind(rf_str kind, rf_error *err)
{
    return rf_fail(err, RF_ERR_UNSUPPORTED,
                   "it is another kind of vision encoder than this model has (%.*s); give --mmproj the model's own",
                   (int)RF_MIN(kind.n, 40), kind.n ? kind.p : "");
}

static double gguf_number(const rf_gguf_metadata *metadata, const char *key, size_t item)
{
    return rf_gguf_number(rf_gguf_find(metadata, key), item);
}

static bool read_metadata(settings *s, const rf_gguf_metadata *metadata, const rf_arch *arch, rf_error *err)
{
    rf_str kind = rf_gguf_string(rf_gguf_find(metadata, "clip.projector_type"));
    if (!kind.p)
        kind = rf_gguf_string(rf_gguf_find(metadata, "clip.vision.projector_type"));
    if (!kind.p)
        return rf_fail(err, RF_ERR_INPUT, "it is not a vision encoder; name the model's mmproj GGUF");
    if (!rf_str_is(kind, arch->vision->projector_type))
        return fail_other_kind(kind, err);
    for (size_t i = 0; i < RF_COUNT(sizes); i++)
        if (sizes[i].gguf && !store_size(s, i, gguf_number(metadata, sizes[i].gguf, 0), sizes[i].gguf, err))
            return false;
    for (int layer = 0; layer < s->config.n_layers; layer++)
        if (gguf_number(metadata, "clip.vision.is_deepstack_layers", layer) > 0)
            return fail_other_kind(RF_STR("it has deepstack layers"), err);
    for (int c = 0; c < 3; c++)
        if (!store_channel(s, c, gguf_number(metadata, "clip.vision.image_mean", c),
                           gguf_number(metadata, "clip.vision.image_std", c), err))
            return false;
    const char *eps_key = "clip.vision.attention.layer_norm_epsilon";
    double eps = gguf_number(metadata, eps_key, 0);
    return isnan(eps) || rf_setting_real(&s->config.norm_eps, eps, eps_key, err);
}

static bool read_gguf(rf_vision *vision, settings *s, const char *path, rf_error *err)
{
    rf_gguf_metadata metadata = {0};
    vision->prefix = NULL;
    bool ok = rf_gguf_open(&vision->tensor_file, &metadata, path, err) &&
              read_metadata(s, &metadata, vision->model->config.arch, err);
    free(metadata.items);
    return ok;
}

static double number_of(const json_t *value)
{
    if (json_is_number(value))
        return json_number_value(value);
    return value && !json_is_null(value) ? -1 : NAN;
}

static bool read_vision_config(settings *s, const json_t *config, rf_error *err)
{
    if (!json_is_object(config))
        return rf_fail(err, RF_ERR_UNSUPPORTED, RF_NO_VISION_ENCODER);
    for (size_t i = 0; i < RF_COUNT(sizes); i++)
        if (!store_size(s, i, number_of(json_object_get(config, sizes[i].json)), sizes[i].json, err))
            return false;
    if (json_array_size(json_object_get(config, "deepstack_visual_indexes")))
        return fail_other_kind(RF_STR("it has deepstack layers"), err);
    rf_str activation = rf_json_str(json_object_get(config, "hidden_act"));
    if (activation.p && !rf_str_is(activation, "gelu_pytorch_tanh"))
        return rf_setting_refuse(err, "the vision encoder's activation", activation);
    double theta = number_of(json_object_get(json_object_get(config, "rope_parameters"), "rope_theta"));
    return isnan(theta) || rf_setting_real(&s->config.rope_theta, theta, "rope_theta", err);
}

static bool read_processor(settings *s, const json_t *processor, rf_error *err)
{
    const json_t *size = json_object_get(processor, "size");
    s->min_pixels = rf_or_default(number_of(json_object_get(size, "shortest_edge")), s->min_pixels);
    s->max_pixels = rf_or_default(number_of(json_object_get(size, "longest_edge")), s->max_pixels);
    s->min_pixels = rf_or_default(number_of(json_object_get(processor, "min_pixels")), s->min_pixels);
    s->max_pixels = rf_or_default(number_of(json_object_get(processor, "max_pixels")), s->max_pixels);
    for (int c = 0; c < 3; c++)
        if (!store_channel(s, c, number_of(json_array_get(json_object_get(processor, "image_mean"), c)),
                           number_of(json_array_get(json_object_get(processor, "image_std"), c)), err))
            return false;
    return true;
}

static bool read_folder(rf_vision *vision, settings *s, const char *folder, rf_error *err)
{
    static const struct {
        const char *name, *key;
        bool (*read)(settings *s, const json_t *value, rf_error *err);
    } files[] = {
        {"config.json", "vision_config", read_vision_config},
        {"preprocessor_config.json", NULL, read_processor},
        {"processor_config.json", "image_processor", read_processor},
    };
    for (size_t i = 0; i < RF_COUNT(files); i++) {
        rf_path path;
        if (!rf_path_format(&path, err, "%s/%s", folder, files[i].name))
            return false;
        if (i > 0 && !rf_is_file(path.text))
            continue;
        json_t *root = rf_json_read(path.text, err);
        bool ok = root && files[i].read(s, files[i].key ? json_object_get(root, files[i].key) : root, err);
        json_decref(root);
        if (!ok)
            return false;
    }
    if (!rf_safetensors_open(&vision->tensor_file, folder, err))
        return false;
    bool is_at_root = rf_tensor_file_find(&vision->tensor_file, "visual.pos_embed.weight");
    vision->prefix = is_at_root ? "visual." : "model.visual.";
    return rf_vision_position_table(vision) || rf_fail(err, RF_ERR_UNSUPPORTED, RF_NO_VISION_ENCODER);
}

static bool check_sizes(const rf_vision_config *c, const rf_model *model, rf_error *err)
{
    if (c->output_size != model->config.hidden_size)
        return rf_fail(err, RF_ERR_INPUT,
                       "it was made for a model of width %d, and this one's is %d; give --mmproj the model's own",
                       c->output_size, model->config.hidden_size);
    if (c->hidden_size % (4 * c->n_heads) || c->hidden_size / c->n_heads > MAX_HEAD_DIM)
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "its heads are not a multiple of 4 and at most %d wide; " RF_TRY_UPSTREAM, MAX_HEAD_DIM);
    return true;
}

/* RF_NO_TOKEN unless the text is one markup token. */
static rf_token markup_token(const rf_tokenizer *tokenizer, const char *text)
{
    rf_span where;
    rf_token token = rf_markup_find(tokenizer, rf_cstr(text), 0, &where);
    return token != RF_NO_TOKEN && where.end - where.start == strlen(text) ? token : RF_NO_TOKEN;
}

static rf_image_spec spec_of(const rf_vision *vision, const settings *s)
{
    const rf_vision_family *family = vision->model->config.arch->vision;
    int side = s->config.patch_size * s->config.merge_size,
        most = RF_MIN(vision->max_tokens, RF_MAX_IMAGE_PIXELS / side / side);
    rf_image_spec spec = {family->markup, markup_token(vision->model->tokenizer, family->pad), .token_pixels = side};
    spec.max_tokens = (int)fmin(fmax(s->max_pixels / side / side, 1), most);
    double min_tokens = vision->min_tokens ? vision->min_tokens : s->min_pixels / side / side;
    spec.min_tokens = (int)fmin(fmax(ceil(min_tokens), 1), spec.max_tokens);
    return spec;
}

bool rf_vision_open(rf_vision *vision, const char *path, rf_error *err)
{
    settings s = {rf_usual_vision_config, USUAL_MIN_PIXELS, USUAL_MAX_PIXELS};
    bool ok = rf_is_folder(path) ? read_folder(vision, &s, path, err) : read_gguf(vision, &s, path, err);
    if (ok && check_sizes(&s.config, vision->model, err)) {
        vision->config = s.config;
        vision->spec = spec_of(vision, &s);
        if (rf_vision_check_tensors(vision, err)) {
            vision->state = RF_VISION_OPEN;
            return true;
        }
    }
    rf_tensor_file_close(&vision->tensor_file);
    return false;
}

bool rf_model_may_see(const rf_model *model)
{
    const rf_vision_family *family = model->config.arch->vision;
    return family && markup_token(model->tokenizer, family->pad) != RF_NO_TOKEN;
}

rf_vision *rf_vision_new(const rf_model *model, int min_tokens, int max_tokens, rf_error *err)
{
    rf_vision *vision = rf_alloc(1, sizeof *vision, err);
    if (vision)
        *vision = (rf_vision){.model = model, .min_tokens = min_tokens, .max_tokens = max_tokens};
    return vision;
}

void rf_vision_free(rf_vision *vision)
{
    if (vision)
        rf_tensor_file_close(&vision->tensor_file);
    free(vision);
}
