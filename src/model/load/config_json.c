/* config_json.c: reads a config from Hugging Face's config.json. */
#include "base/macros.h"
#include "model/arch/arch.h"
#include "model/load/config_file.h"
#include "model/load/quantisation.h"

#define SHARE_KEY "partial_rotary_factor"

/* NULL if the key is absent or null. */
static const json_t *member(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static double as_number(const json_t *value)
{
    if (!value)
        return NAN;
    return json_is_number(value) ? json_number_value(value) : -1;
}

/* transformers takes some settings under either of two names. */
static const json_t *setting_or_synonym(const json_t *root, const char *key)
{
    static const char *const synonyms[][2] = {{"num_experts", "num_local_experts"},
                                              {"hidden_act", "hidden_activation"}};
    const json_t *value = rf_config_setting(root, key);
    for (size_t i = 0; !value && i < RF_COUNT(synonyms); i++)
        if (strcmp(key, synonyms[i][0]) == 0)
            value = rf_config_setting(root, synonyms[i][1]);
    return value;
}

static double number(const json_t *root, const char *key)
{
    return as_number(setting_or_synonym(root, key));
}

/* RoPE */

/* Older configs have some of RoPE's settings at the top. */
static double rope_number(const json_t *root, const char *key)
{
    return rf_or_default(as_number(rf_config_rope_setting(root, key)), number(root, key));
}

/* Pairs that turn less than `low` times in the original context are slowed by `factor`, those that turn more than
 * `high` times are left alone, and those between are blended. */
static bool read_llama3_scaling(const rf_model_config *c, rf_rope_scaling *scaling, const json_t *root, rf_error *err)
{
    static const char *const keys[] = {"factor", "low_freq_factor", "high_freq_factor",
                                       "original_max_position_embeddings"};
    float values[RF_COUNT(keys)];
    for (size_t i = 0; i < RF_COUNT(keys); i++)
        if (!rf_setting_real(&values[i], rope_number(root, keys[i]), keys[i], err))
            return false;
    double factor = values[0], low = values[1], high = values[2], n_original = values[3];
    for (int i = 0; i < c->rope_dims / 2; i++) {
        double turns = n_original * pow(c->rope_theta, -2.0 * i / c->rope_dims) / (2 * M_PI);
        double kept = 0;
        if (turns > low)
            kept = turns >= high ? 1 : (turns - low) / (high - low);
        scaling->divisors[i] = (float)(1 / (kept + (1 - kept) / factor));
    }
    scaling->present = true;
    return true;
}

static bool read_yarn(rf_model_config *c, const json_t *root, rf_error *err)
{
    rf_rope_extension yarn = {
        .kind = RF_ROPE_YARN,
        .n_original = rope_number(root, "original_max_position_embeddings"),
        .beta_fast = rope_number(root, "beta_fast"),
        .beta_slow = rope_number(root, "beta_slow"),
        .fractional_ramp = json_is_false(rf_config_rope_setting(root, "truncate")),
    };
    yarn.factor = rf_or_default(rope_number(root, "factor"), c->n_context / yarn.n_original);

    /* The magnitude factor may be stated, or be the ratio of two. If it is neither, it stays NaN, for the default. */
    double magnitude = rope_number(root, "attention_factor");
    double mscale = rope_number(root, "mscale"), mscale_all_dim = rope_number(root, "mscale_all_dim");
    if (isnan(magnitude) && mscale > 0 && mscale_all_dim > 0)
        magnitude = rf_yarn_magnitude(yarn.factor, mscale) / rf_yarn_magnitude(yarn.factor, mscale_all_dim);
    yarn.attn_factor = magnitude / rf_yarn_magnitude(yarn.factor, 1);
    return rf_config_extend_rope(c, yarn, err);
}

/* "Proportional" RoPE has the frequencies of a whole head, but rotates only the fastest pairs. */
static bool read_proportional(const rf_model_config *c, rf_rope_scaling *scaling, const json_t *root, rf_error *err)
{
    double share = rf_or_default(rope_number(root, SHARE_KEY), 1), n_rotated = floor(share * c->rope_dims / 2);
    float factor;
    if (share < 0 || share > 1)
        return rf_setting_refuse_value(err, SHARE_KEY);
    if (!rf_setting_real(&factor, rf_or_default(rope_number(root, "factor"), 1), "factor", err))
        return false;
    for (int i = 0; i < c->rope_dims / 2; i++)
        scaling->divisors[i] = i < n_rotated ? factor : RF_ROPE_UNROTATED;
    scaling->present = true;
    return true;
}

static rf_str rope_kind(const json_t *root)
{
    rf_str kind = rf_json_str(rf_config_rope_setting(root, "rope_type"));
    if (!kind.p || rf_str_is(kind, "default"))
        kind = rf_json_str(rf_config_rope_setting(root, "type"));
    return kind.p ? kind : RF_STR("default");
}

static bool read_rope_scaling(rf_model_config *c, rf_rope_scaling *scaling, const json_t *root, rf_error *err)
{
    rf_str kind = rope_kind(root);
    if (rf_str_is(kind, "default"))
        return true;
    if (rf_str_is(kind, "linear"))
        return rf_config_extend_rope(c, (rf_rope_extension){RF_ROPE_LINEAR, .factor = rope_number(root, "factor")},
                                     err);
    if (rf_str_is(kind, "yarn"))
        return read_yarn(c, root, err);
    if (rf_str_is(kind, "llama3") && c->arch->has_rope_table)
        return read_llama3_scaling(c, scaling, root, err);
    if (rf_str_is(kind, "proportional") && c->arch->has_rope_table)
        return read_proportional(c, scaling, root, err);
    return rf_setting_refuse(err, "the RoPE scaling", kind);
}

/* The sliding layers may have a RoPE of their own, which differs only in its theta and is never scaled. */
static bool read_sliding_rope(rf_model_config *c, const json_t *root, rf_error *err)
{
    const json_t *own = member(rf_config_setting(root, "rope_parameters"), "sliding_attention");
    if (!own)
        return true;
    rf_str kind = rf_json_str(member(own, "rope_type"));
    bool is_plain = (!kind.p || rf_str_is(kind, "default")) && rf_or_default(as_number(member(own, SHARE_KEY)), 1) == 1;
    if (!is_plain || c->sliding_rope_theta == 0)
        return rf_setting_refuse_value(err, "rope_parameters.sliding_attention");
    double theta = rf_or_default(as_number(member(own, "rope_theta")), c->sliding_rope_theta);
    return rf_setting_real(&c->sliding_rope_theta, theta, "the sliding layers' rope_theta", err);
}

static bool read_rope(rf_model_config *c, rf_rope_scaling *scaling, const json_t *root, rf_error *err)
{
    double usual_share = c->arch->rotary_share;
    double share = rf_or_default(rope_number(root, SHARE_KEY), usual_share ? usual_share : 1);
    if (rf_str_is(rope_kind(root), "proportional"))
        share = 1;
    if (share != 1 && !usual_share)
        return rf_setting_refuse(err, "the setting", RF_STR(SHARE_KEY));
    double theta = rf_or_default(rope_number(root, "rope_theta"), c->rope_theta);
    return rf_setting_size(&c->rope_dims, floor(share * c->head_dim), "the rotated part of a head", c->head_dim, err) &&
           rf_setting_real(&c->rope_theta, theta, "rope_theta", err) && read_rope_scaling(c, scaling, root, err) &&
           read_sliding_rope(c, root, err);
}

/* The rest */

static bool check_features(const json_t *root, rf_error *err)
{
    static const char *const switches[] = {"mlp_bias", "use_sliding_window", "rope_interleaved"};
    for (size_t i = 0; i < RF_COUNT(switches); i++)
        if (json_is_true(rf_config_setting(root, switches[i])))
            return rf_setting_refuse(err, "the setting", rf_cstr(switches[i]));
    return rf_check_quantisation(root, err);
}

static bool read_activation(rf_model_config *c, const json_t *root, rf_error *err)
{
    static const struct {
        const char *name;
        rf_activation activation;
    } known[] = {
        {"silu", RF_SILU}, {"swish", RF_SILU}, {"gelu_pytorch_tanh", RF_GELU_TANH}, {"gelu_new", RF_GELU_TANH}};
    rf_str name = rf_json_str(setting_or_synonym(root, "hidden_act"));
    if (!name.p)
        return true;
    for (size_t i = 0; i < RF_COUNT(known); i++)
        if (rf_str_is(name, known[i].name)) {
            c->activation = known[i].activation;
            return true;
        }
    return rf_setting_refuse(err, "the activation", name);
}

static bool read_numbers(rf_model_config *c, const json_t *root, rf_error *err)
{
    for (int i = 0; rf_setting_at(c->arch, i); i++) {
        const rf_setting *setting = rf_setting_at(c->arch, i);
        if (setting->json && !rf_setting_store(c, setting, number(root, setting->json), setting->json, err))
            return false;
    }
    double n_vocab = rf_config_number(root, "vocab_size", c->n_vocab);
    double eps = rf_config_number(root, "rms_norm_eps", c->norm_eps != 0 ? c->norm_eps : 1e-6);
    return rf_setting_size(&c->n_vocab, n_vocab, "vocab_size", RF_MAX_VOCAB, err) &&
           rf_setting_real(&c->norm_eps, eps, "rms_norm_eps", err) && rf_config_derive_sizes(c, err);
}

/* In a family with both types of layer, the first full one gives the interval. */
static void read_full_interval(rf_model_config *c, const json_t *types)
{
    if (!c->full_interval || !json_is_array(types))
        return;
    int first = 0;
    while (first < c->n_layers && rf_str_is(rf_json_str(json_array_get(types, first)), "sliding_attention"))
        first++;
    c->full_interval = first + 1;
}

static const char *layer_type(const rf_layer_spec *spec)
{
    if (spec->mixer != RF_MIXER_ATTENTION)
        return "linear_attention";
    return spec->window ? "sliding_attention" : "full_attention";
}

/* A config that lists its layers' types must agree with the layer specs. */
static bool check_layer_types(const rf_model_config *c, const json_t *types, rf_error *err)
{
    int n_types = (int)RF_MIN(json_array_size(types), (size_t)c->n_layers);
    for (int i = 0; i < n_types; i++) {
        rf_layer_spec spec = rf_layer_spec_of(c, i);
        rf_str type = rf_json_str(json_array_get(types, i));
        if (!rf_str_is(type, layer_type(&spec)))
            return rf_setting_refuse(err, "this order of layer_types, with", type);
    }
    return true;
}

static bool spec_has_setting(const rf_layer_spec *spec, const char *key, double value)
{
    if (strcmp(key, "head_dim") == 0)
        return value == spec->head_dim;
    return strcmp(key, "num_key_value_heads") == 0 && value == spec->n_kv_heads;
}

/* So must the settings that it overrides for single layers. */
static bool check_per_layer_config(const rf_model_config *c, json_t *layers, rf_error *err)
{
    const char *index, *key;
    json_t *overrides, *value;
    json_object_foreach(layers, index, overrides)
    {
        long layer = strtol(index, NULL, 10);
        rf_layer_spec spec = rf_layer_spec_of(c, (int)RF_MAX(0, RF_MIN(layer, c->n_layers - 1)));
        json_object_foreach(overrides, key, value)
        {
            if (!spec_has_setting(&spec, key, as_number(value)))
                return rf_setting_refuse(err, "this per_layer_config, with", rf_cstr(key));
        }
    }
    return true;
}

bool rf_config_from_json_as(const rf_arch *arch, rf_model_config *c, rf_rope_scaling *scaling, const json_t *root,
                            rf_error *err)
{
    const json_t *types = rf_config_setting(root, "layer_types");
    rf_config_start(c, arch);
    if (!check_features(root, err) || !read_activation(c, root, err) || !read_numbers(c, root, err))
        return false;
    read_full_interval(c, types);
    if (arch->read_json && !arch->read_json(c, root, err))
        return false;
    if (!check_layer_types(c, types, err) ||
        !check_per_layer_config(c, (json_t *)rf_config_setting(root, "per_layer_config"), err))
        return false;
    return read_rope(c, scaling, root, err) && rf_config_check(c, err);
}

/* A multimodal model has a type of its own, and may wrap a language model of any other. */
bool rf_config_from_json(rf_model_config *c, rf_rope_scaling *scaling, const json_t *root, rf_error *err)
{
    rf_str inner_type = rf_json_str(member(member(root, "text_config"), "model_type"));
    const rf_arch *arch = rf_arch_of_json(rf_json_str(member(root, "model_type")), err);
    if (arch && inner_type.n)
        arch = rf_arch_of_json(inner_type, err);
    return arch && rf_config_from_json_as(arch, c, scaling, root, err);
}
