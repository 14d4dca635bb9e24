#include "model/load/settings.h"

#include <stdio.h>

#include "base/macros.h"
#include "model/arch/arch.h"

const rf_setting rf_common_settings[] = {
    RF_SIZE(n_layers, "num_hidden_layers", "block_count", RF_MAX_LAYERS),
    RF_SIZE(n_context, "max_position_embeddings", "context_length", RF_MAX_CONTEXT),
    RF_SIZE(hidden_size, "hidden_size", "embedding_length", RF_MAX_WIDTH),
    RF_SIZE(n_heads, "num_attention_heads", "attention.head_count", RF_MAX_ATTENTION_HEADS),
    RF_OPTIONAL_SIZE(n_kv_heads, "num_key_value_heads", "attention.head_count_kv", RF_MAX_ATTENTION_HEADS),
    RF_OPTIONAL_SIZE(head_dim, "head_dim", "attention.key_length", RF_MAX_HEAD_DIM),
    {0},
};

const rf_setting rf_dense_settings[] = {
    RF_SIZE(ffn_size, "intermediate_size", "feed_forward_length", RF_MAX_WIDTH),
    {0},
};

const rf_setting *rf_setting_at(const rf_arch *arch, int i)
{
    for (int table = -1; table < RF_MAX_SETTING_TABLES; table++) {
        const rf_setting *setting = table < 0 ? rf_common_settings : arch->settings[table];
        for (; setting && (setting->json || setting->gguf); setting++)
            if (i-- == 0)
                return setting;
    }
    return NULL;
}

bool rf_setting_refuse(rf_error *err, const char *what, rf_str name)
{
    return rf_fail(err, RF_ERR_UNSUPPORTED, "riffle does not support %s \"%.*s\"; " RF_TRY_UPSTREAM, what,
                   RF_STR_ARG(rf_str_slice(name, 0, RF_MIN(name.n, 80))));
}

bool rf_setting_refuse_value(rf_error *err, const char *key)
{
    return rf_setting_refuse(err, "this value of", rf_cstr(key));
}

bool rf_setting_refuse_gguf(rf_error *err, const rf_model_config *config, const char *suffix)
{
    return rf_setting_refuse_value(err, rf_gguf_key_of(config, suffix).text);
}

bool rf_setting_not_in_gguf(rf_error *err, const char *key)
{
    return rf_fail(err, RF_ERR_UNSUPPORTED, "GGUF cannot store this model's value of %s; use it without converting it",
                   key);
}

bool rf_setting_size(int *size, double value, const char *key, int max, rf_error *err)
{
    if (!(value >= 1) || value != floor(value))
        return rf_fail(err, RF_ERR_INPUT, "%s is missing or not a positive whole number; download the model again",
                       key);
    if (value > max)
        return rf_fail(err, RF_ERR_UNSUPPORTED, "%s is %.15g, beyond riffle's limit of %d; " RF_TRY_UPSTREAM, key,
                       value, max);
    *size = (int)value;
    return true;
}

bool rf_setting_real(float *real, double value, const char *key, rf_error *err)
{
    if (!(value > 1e-30 && value < 1e30))
        return rf_fail(err, RF_ERR_INPUT, "%s is missing or not a positive number; download the model again", key);
    *real = (float)value;
    return true;
}

bool rf_setting_store(rf_model_config *config, const rf_setting *setting, double value, const char *key, rf_error *err)
{
    void *field = (char *)config + setting->offset;
    bool has_default = setting->max ? *(int *)field != 0 : *(float *)field != 0;
    if (isnan(value) && (setting->optional || has_default))
        return true;
    if (setting->may_be_zero && value == 0) {
        *(int *)field = 0;
        return true;
    }
    if (setting->max)
        return rf_setting_size(field, value, key, setting->max, err);
    return rf_setting_real(field, value, key, err);
}

void rf_config_start(rf_model_config *config, const rf_arch *arch)
{
    *config = arch->defaults;
    config->arch = arch;
    if (!config->attention_interval)
        config->attention_interval = 1;
    if (!config->rope_theta)
        config->rope_theta = 1e4f;
}

bool rf_config_derive_sizes(rf_model_config *config, rf_error *err)
{
    if (!config->n_kv_heads)
        config->n_kv_heads = config->n_heads;
    if (config->arch->scales_embedding)
        config->embedding_scale = sqrtf((float)config->hidden_size);
    if (config->head_dim)
        return true;
    int head_dim = config->hidden_size / config->n_heads;
    return rf_setting_size(&config->head_dim, head_dim, "the width of a head", RF_MAX_HEAD_DIM, err);
}

/* NULL if the sizes agree with one another. */
static const char *find_contradiction(const rf_model_config *c)
{
    if (c->n_heads % c->n_kv_heads || (c->sliding_kv_heads && c->n_heads % c->sliding_kv_heads))
        return "the key heads do not divide the query heads";
    if (c->head_dim % 2 || c->sliding_head_dim % 2 || c->rope_dims % 2)
        return "a head, or its rotated part, has an odd width";
    if (c->n_experts_used > c->n_experts)
        return "more experts are used than there are";
    if (c->n_experts && !(c->n_experts_used && c->expert_size))
        return "the experts' width, or how many are used, is missing";
    if (c->position_beta != 0 && c->rope_extension.kind != RF_ROPE_YARN)
        return "the queries are scaled by position, but there is no YaRN to give the interval";
    if (c->attention_interval > c->n_layers)
        return "no layer has attention";
    if (c->n_key_heads && c->n_value_heads % c->n_key_heads)
        return "the delta net's key heads do not divide its value heads";
    return NULL;
}

bool rf_config_check(const rf_model_config *config, rf_error *err)
{
    const char *contradiction = find_contradiction(config);
    if (contradiction)
        return rf_fail(err, RF_ERR_INPUT, "%s; download the model again", contradiction);
    return true;
}

/* Rounds to a float, as GGUF does, so that a model means the same in both formats. */
static bool store_parameter(double *parameter, double value, const char *name, rf_error *err)
{
    float rounded;
    if (!rf_setting_real(&rounded, value, name, err))
        return false;
    *parameter = rounded;
    return true;
}

bool rf_config_extend_rope(rf_model_config *config, rf_rope_extension stated, rf_error *err)
{
    rf_rope_extension *out = &config->rope_extension;
    out->kind = stated.kind;
    if (!store_parameter(&out->factor, stated.factor, "the factor of the RoPE scaling", err))
        return false;
    if (stated.kind != RF_ROPE_YARN)
        return true;
    if (out->factor < 1)
        return rf_fail(err, RF_ERR_INPUT, "YaRN's factor is %g; set it to 1 or more", out->factor);

    int n_original;
    if (!rf_setting_size(&n_original, rf_or_default(stated.n_original, config->n_context), "YaRN's original context",
                         RF_MAX_CONTEXT, err))
        return false;
    out->n_original = n_original;
    out->fractional_ramp = stated.fractional_ramp;
    config->n_context = (int)fmax(config->n_context, fmin(out->factor * n_original, RF_MAX_CONTEXT));
    return store_parameter(&out->beta_fast, rf_or_default(stated.beta_fast, 32), "YaRN's beta_fast", err) &&
           store_parameter(&out->beta_slow, rf_or_default(stated.beta_slow, 1), "YaRN's beta_slow", err) &&
           store_parameter(&out->attn_factor, rf_or_default(stated.attn_factor, 1), "YaRN's attention factor", err);
}

const json_t *rf_config_setting(const json_t *root, const char *key)
{
    const json_t *value = json_object_get(json_object_get(root, "text_config"), key);
    if (!value || json_is_null(value))
        value = json_object_get(root, key);
    return json_is_null(value) ? NULL : value;
}

double rf_config_number(const json_t *root, const char *key, double fallback)
{
    const json_t *value = rf_config_setting(root, key);
    if (!value)
        return fallback;
    return json_is_number(value) ? json_number_value(value) : -1;
}

/* Newer configs have all of RoPE's settings in rope_parameters, perhaps by the type of layer. Older ones have
 * rope_scaling. */
const json_t *rf_config_rope_setting(const json_t *root, const char *key)
{
    const json_t *parameters = rf_config_setting(root, "rope_parameters");
    const json_t *places[] = {rf_config_setting(root, "rope_scaling"), json_object_get(parameters, "full_attention"),
                              parameters};
    for (size_t i = 0; i < RF_COUNT(places); i++) {
        const json_t *value = json_object_get(places[i], key);
        if (value && !json_is_null(value))
            return value;
    }
    return NULL;
}

rf_gguf_key rf_gguf_key_of(const rf_model_config *config, const char *suffix)
{
    rf_gguf_key key;
    snprintf(key.text, sizeof key.text, "%s.%s", config->arch->name, suffix);
    return key;
}

double rf_gguf_setting(const rf_model_config *config, const rf_gguf_metadata *metadata, const char *suffix)
{
    const rf_gguf_value *value = rf_gguf_find(metadata, rf_gguf_key_of(config, suffix).text);
    if (!value)
        return NAN;
    return value->n_items == 1 ? rf_or_default(rf_gguf_number(value, 0), -1) : -1;
}

double rf_gguf_layer_setting(const rf_model_config *config, const rf_gguf_metadata *metadata, const char *suffix,
                             int layer)
{
    const rf_gguf_value *value = rf_gguf_find(metadata, rf_gguf_key_of(config, suffix).text);
    if (!value)
        return NAN;
    return rf_or_default(rf_gguf_number(value, value->n_items == 1 ? 0 : layer), -1);
}
