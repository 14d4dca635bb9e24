/* config_gguf.c: reads a config from GGUF metadata, and writes one. */
#include "base/macros.h"
#include "model/arch/arch.h"
#include "model/load/config_file.h"

#define EPS_KEY "attention.layer_norm_rms_epsilon"
#define MTP_LAYERS_KEY "nextn_predict_layers"
#define PATTERN_KEY "attention.sliding_window_pattern"
#define SCALING_KEY(name) "rope.scaling." name

/* Keys that change the maths */

static bool family_reads(const rf_arch *arch, const char *key)
{
    for (int i = 0; rf_setting_at(arch, i); i++) {
        const char *own = rf_setting_at(arch, i)->gguf;
        if (own && strcmp(own, key) == 0)
            return true;
    }
    return false;
}

/* Each of these keys must be absent or have a value that changes nothing, unless the family reads it. Most have two
 * such values, since llama.cpp writes 0 for "not set". */
static bool check_neutral_keys(const rf_model_config *c, const rf_gguf_metadata *metadata, rf_error *err)
{
    const struct {
        const char *key;
        double neutral, also_neutral;
    } keys[] = {
        {"attention.value_length", c->head_dim, c->head_dim},
        {"attention.sliding_window", 0, c->n_context},
        {"attention.key_length_swa", rf_sliding_head_dim(c), rf_sliding_head_dim(c)},
        {"attention.value_length_swa", rf_sliding_head_dim(c), rf_sliding_head_dim(c)},
        {"rope.dimension_count_swa", rf_sliding_head_dim(c), rf_sliding_head_dim(c)},
        {"rope.freq_base_swa", c->rope_theta, c->rope_theta},
        {"attention.causal", 1, 1},
        {"attention.scale", 0, 0},
        {"attention.output_scale", 0, 1},
        {"attention.value_scale", 0, 1},
        {"attention.temperature_scale", 0, 0},
        {"attention.max_alibi_bias", 0, 0},
        {"attention.clamp_kqv", 0, 0},
        {"attention.shared_kv_layers", 0, 0},
        {"attn_logit_softcapping", 0, 0},
        {"router_logit_softcapping", 0, 0},
        {"final_logit_softcapping", 0, 0},
        {"embedding_scale", 0, 1},
        {"residual_scale", 0, 1},
        {"logit_scale", 0, 1},
        {"use_parallel_residual", 0, 0},
        {"swin_norm", 0, 0},
        {"rescale_every_n_layers", 0, 0},
        {"expert_count", 0, 0},
        {"expert_weights_scale", 0, 1},
        {"expert_weights_norm", 1, c->n_experts > 0},
        {"expert_gating_func", 0, 1}, /* 1 is softmax */
        {"expert_group_count", 0, 1},
        {SCALING_KEY("alpha"), 0, 0},
        {SCALING_KEY("yarn_ext_factor"), -1, 1},
    };
    for (size_t i = 0; i < RF_COUNT(keys); i++) {
        double value = rf_or_default(rf_gguf_setting(c, metadata, keys[i].key), keys[i].neutral);
        if (value != keys[i].neutral && value != keys[i].also_neutral && !family_reads(c->arch, keys[i].key))
            return rf_setting_refuse_gguf(err, c, keys[i].key);
    }
    return true;
}

/* A file that lists its recurrent layers must agree with the layer specs. */
static bool check_recurrent_layers(const rf_model_config *c, const rf_gguf_metadata *metadata, rf_error *err)
{
    rf_gguf_key key = rf_gguf_key_of(c, "attention.recurrent_layers");
    const rf_gguf_value *listed = rf_gguf_find(metadata, key.text);
    for (int i = 0; listed && i < c->n_layers && (size_t)i < listed->n_items; i++) {
        bool is_recurrent = rf_gguf_number(listed, i) != 0;
        if (is_recurrent == rf_layer_attends(c, i))
            return rf_setting_refuse(err, "this value of", rf_cstr(key.text));
    }
    return true;
}

/* Keys with a value for each layer */

/* These settings have one number, or a list if the layers differ. Each is an int in both structs. */
static const struct {
    size_t in_config, in_layer_spec;
} layer_sizes[] = {
    {offsetof(rf_model_config, n_heads), offsetof(rf_layer_spec, n_heads)},
    {offsetof(rf_model_config, n_kv_heads), offsetof(rf_layer_spec, n_kv_heads)},
    {offsetof(rf_model_config, ffn_size), offsetof(rf_layer_spec, ffn_size)},
};

/* The index of a setting in `layer_sizes`, or -1. */
static int find_layer_size(const rf_setting *setting)
{
    for (int i = 0; i < (int)RF_COUNT(layer_sizes); i++)
        if (layer_sizes[i].in_config == setting->offset)
            return i;
    return -1;
}

static int size_in_layer(const rf_model_config *c, const rf_setting *setting, int layer)
{
    rf_layer_spec spec = rf_layer_spec_of(c, layer);
    return *(const int *)((const char *)&spec + layer_sizes[find_layer_size(setting)].in_layer_spec);
}

static bool check_layer_sizes(const rf_model_config *c, const rf_gguf_metadata *metadata, rf_error *err)
{
    for (int i = 0; rf_setting_at(c->arch, i); i++) {
        const rf_setting *setting = rf_setting_at(c->arch, i);
        if (!setting->gguf || find_layer_size(setting) < 0)
            continue;
        for (int layer = 0; layer < c->n_layers; layer++) {
            double stated = rf_gguf_layer_setting(c, metadata, setting->gguf, layer);
            if (!isnan(stated) && stated != size_in_layer(c, setting, layer))
                return rf_setting_refuse_gguf(err, c, setting->gguf);
        }
    }
    return true;
}

/* The pattern is the interval itself, or a list that is true for each sliding layer. */
static bool read_full_interval(rf_model_config *c, const rf_gguf_metadata *metadata, rf_error *err)
{
    const rf_gguf_value *pattern = rf_gguf_find(metadata, rf_gguf_key_of(c, PATTERN_KEY).text);
    if (!pattern || !c->window)
        return true;
    if (pattern->n_items == 1 && pattern->kind != RF_GGUF_BOOL)
        return rf_setting_size(&c->full_interval, rf_gguf_number(pattern, 0), PATTERN_KEY, RF_MAX_LAYERS, err);
    int first = 0;
    while (first < c->n_layers && rf_gguf_number(pattern, first) != 0)
        first++;
    c->full_interval = first + 1;
    for (int layer = 0; layer < c->n_layers; layer++)
        if (rf_gguf_number(pattern, layer) != rf_layer_slides(c, layer))
            return rf_setting_refuse_gguf(err, c, PATTERN_KEY);
    return true;
}

/* Reading */

/* NaN for a key that is absent or 0, which llama.cpp treats alike. */
static double nonzero_setting(const rf_model_config *c, const rf_gguf_metadata *metadata, const char *suffix)
{
    double value = rf_gguf_setting(c, metadata, suffix);
    return value != 0 ? value : NAN;
}

static bool read_yarn(rf_model_config *c, const rf_gguf_metadata *metadata, double factor, rf_error *err)
{
    rf_rope_extension yarn = {
        .kind = RF_ROPE_YARN,
        .factor = factor,
        .n_original = nonzero_setting(c, metadata, SCALING_KEY("original_context_length")),
        .beta_fast = nonzero_setting(c, metadata, SCALING_KEY("yarn_beta_fast")),
        .beta_slow = nonzero_setting(c, metadata, SCALING_KEY("yarn_beta_slow")),
        .attn_factor = rf_or_default(rf_gguf_setting(c, metadata, SCALING_KEY("attn_factor")), 1),
        .fractional_ramp = c->arch->gguf_has_fractional_ramp,
    };
    /* This key is config.json's mscale_all_dim, which goes with an mscale of 1. */
    double mscale_all_dim = nonzero_setting(c, metadata, SCALING_KEY("yarn_log_multiplier"));
    if (!isnan(mscale_all_dim))
        yarn.attn_factor /= rf_yarn_magnitude(factor, mscale_all_dim);

    /* This key is config.json's attention_factor, which replaces the usual magnitude factor. */
    double magnitude = nonzero_setting(c, metadata, SCALING_KEY("yarn_attn_factor"));
    if (!isnan(magnitude))
        yarn.attn_factor *= magnitude / rf_yarn_magnitude(factor, 1);
    return rf_config_extend_rope(c, yarn, err);
}

/* As in llama.cpp, a factor with no type is linear. */
static bool read_rope_scaling(rf_model_config *c, const rf_gguf_metadata *metadata, rf_error *err)
{
    rf_str kind = rf_gguf_string(rf_gguf_find(metadata, rf_gguf_key_of(c, SCALING_KEY("type")).text));
    double factor = nonzero_setting(c, metadata, SCALING_KEY("factor"));
    factor = rf_or_default(factor, nonzero_setting(c, metadata, "rope.scale_linear"));
    if (!c->arch->gguf_has_log_multiplier && !isnan(nonzero_setting(c, metadata, SCALING_KEY("yarn_log_multiplier"))))
        return rf_setting_refuse_gguf(err, c, SCALING_KEY("yarn_log_multiplier"));
    if (rf_str_is(kind, "yarn"))
        return read_yarn(c, metadata, factor, err);
    if (kind.p && !rf_str_is(kind, "none") && !rf_str_is(kind, "linear"))
        return rf_setting_refuse(err, "the RoPE scaling", kind);
    if (rf_or_default(rf_gguf_setting(c, metadata, SCALING_KEY("attn_factor")), 1) != 1)
        return rf_setting_refuse_gguf(err, c, SCALING_KEY("attn_factor"));
    if (rf_str_is(kind, "none") || rf_or_default(factor, 1) == 1)
        return true;
    return rf_config_extend_rope(c, (rf_rope_extension){RF_ROPE_LINEAR, .factor = factor}, err);
}

static bool read_rope(rf_model_config *c, const rf_gguf_metadata *metadata, rf_error *err)
{
    double n_dims = rf_or_default(rf_gguf_setting(c, metadata, "rope.dimension_count"), c->head_dim);
    double theta = rf_or_default(rf_gguf_setting(c, metadata, "rope.freq_base"), c->rope_theta);
    c->rope_adjacent = c->arch->gguf_permutes_qk;
    return rf_setting_size(&c->rope_dims, n_dims, "rope.dimension_count", c->head_dim, err) &&
           rf_setting_real(&c->rope_theta, theta, "rope.freq_base", err) && read_rope_scaling(c, metadata, err);
}

/* Of a list, it is the first layer's number. The family's own reader takes any others. */
static double stated_number(const rf_model_config *c, const rf_gguf_metadata *metadata, const rf_setting *setting)
{
    if (find_layer_size(setting) >= 0)
        return rf_gguf_layer_setting(c, metadata, setting->gguf, 0);
    return setting->max ? rf_gguf_setting(c, metadata, setting->gguf) : nonzero_setting(c, metadata, setting->gguf);
}

static bool read_numbers(rf_model_config *c, const rf_gguf_metadata *metadata, rf_error *err)
{
    for (int i = 0; rf_setting_at(c->arch, i); i++) {
        const rf_setting *setting = rf_setting_at(c->arch, i);
        if (!setting->gguf)
            continue;
        if (!rf_setting_store(c, setting, stated_number(c, metadata, setting), rf_gguf_key_of(c, setting->gguf).text,
                              err))
            return false;
    }
    return rf_setting_real(&c->norm_eps, rf_gguf_setting(c, metadata, EPS_KEY), EPS_KEY, err) &&
           rf_config_derive_sizes(c, err);
}

/* block_count includes the MTP head's layers. */
static bool subtract_mtp_layers(rf_model_config *c, int *n_mtp_layers, const rf_gguf_metadata *metadata, rf_error *err)
{
    double n_mtp = nonzero_setting(c, metadata, MTP_LAYERS_KEY);
    *n_mtp_layers = 0;
    if (!isnan(n_mtp) && !rf_setting_size(n_mtp_layers, n_mtp, MTP_LAYERS_KEY, c->n_layers - 1, err))
        return false;
    c->n_layers -= *n_mtp_layers;
    return true;
}

bool rf_config_from_gguf_as(const rf_arch *arch, rf_model_config *c, int *n_mtp_layers,
                            const rf_gguf_metadata *metadata, const rf_tensor_file *tensor_file, rf_error *err)
{
    rf_config_start(c, arch);
    if (!read_numbers(c, metadata, err) || (n_mtp_layers && !subtract_mtp_layers(c, n_mtp_layers, metadata, err)))
        return false;
    if (!read_full_interval(c, metadata, err))
        return false;
    if (arch->read_gguf && !arch->read_gguf(c, metadata, tensor_file, err))
        return false;
    if (!read_rope(c, metadata, err) || !check_neutral_keys(c, metadata, err))
        return false;
    if (!check_recurrent_layers(c, metadata, err) || !check_layer_sizes(c, metadata, err))
        return false;

    const rf_file_tensor *embedding = rf_tensor_file_find(tensor_file, "token_embd.weight");
    double n_vocab = embedding ? (double)embedding->shape[0] : NAN;
    return rf_setting_size(&c->n_vocab, n_vocab, "the height of token_embd.weight", RF_MAX_VOCAB, err) &&
           rf_config_check(c, err);
}

bool rf_config_from_gguf(rf_model_config *c, int *n_mtp_layers, const rf_gguf_metadata *metadata,
                         const rf_tensor_file *tensor_file, rf_error *err)
{
    const rf_arch *arch = rf_arch_of_gguf(rf_gguf_string(rf_gguf_find(metadata, "general.architecture")), err);
    if (!arch)
        return false;
    return rf_config_from_gguf_as(arch, c, n_mtp_layers, metadata, tensor_file, err);
}

/* Writing */

static void put_size(const rf_model_config *c, rf_gguf_header *header, const char *suffix, int size)
{
    rf_gguf_put_u32(header, rf_gguf_key_of(c, suffix).text, size);
}

static void put_real(const rf_model_config *c, rf_gguf_header *header, const char *suffix, double real)
{
    rf_gguf_put_f32(header, rf_gguf_key_of(c, suffix).text, (float)real);
}

static void put_layer_size(const rf_model_config *c, rf_gguf_header *header, const rf_setting *setting)
{
    bool differs = false;
    for (int layer = 1; layer < c->n_layers; layer++)
        differs = differs || size_in_layer(c, setting, layer) != size_in_layer(c, setting, 0);
    if (!differs) {
        put_size(c, header, setting->gguf, size_in_layer(c, setting, 0));
        return;
    }
    rf_gguf_put_array(header, rf_gguf_key_of(c, setting->gguf).text, RF_GGUF_I32, c->n_layers);
    for (int layer = 0; layer < c->n_layers; layer++)
        rf_gguf_put_i32_item(header, size_in_layer(c, setting, layer));
}

static void put_pattern(const rf_model_config *c, rf_gguf_header *header)
{
    rf_gguf_put_array(header, rf_gguf_key_of(c, PATTERN_KEY).text, RF_GGUF_BOOL, c->n_layers);
    for (int layer = 0; layer < c->n_layers; layer++)
        rf_gguf_put_bool_item(header, rf_layer_slides(c, layer));
}

static void put_settings(const rf_model_config *c, rf_gguf_header *header)
{
    for (int i = 0; rf_setting_at(c->arch, i); i++) {
        const rf_setting *setting = rf_setting_at(c->arch, i);
        const void *field = (const char *)c + setting->offset;
        if (!setting->gguf)
            continue;
        if (find_layer_size(setting) >= 0)
            put_layer_size(c, header, setting);
        else if (setting->max)
            put_size(c, header, setting->gguf, *(const int *)field);
        else
            put_real(c, header, setting->gguf, *(const float *)field);
    }
}

static void put_rope(const rf_model_config *c, rf_gguf_header *header)
{
    const rf_rope_extension *extension = &c->rope_extension;
    put_size(c, header, "rope.dimension_count", c->rope_dims);
    put_real(c, header, "rope.freq_base", c->rope_theta);
    if (extension->kind == RF_ROPE_PLAIN)
        return;
    bool is_yarn = extension->kind == RF_ROPE_YARN;
    rf_gguf_put_string(header, rf_gguf_key_of(c, SCALING_KEY("type")).text, rf_cstr(is_yarn ? "yarn" : "linear"));
    put_real(c, header, SCALING_KEY("factor"), extension->factor);
    if (!is_yarn)
        return;
    put_size(c, header, SCALING_KEY("original_context_length"), (int)extension->n_original);
    put_real(c, header, SCALING_KEY("yarn_beta_fast"), extension->beta_fast);
    put_real(c, header, SCALING_KEY("yarn_beta_slow"), extension->beta_slow);
    put_real(c, header, SCALING_KEY("attn_factor"), extension->attn_factor);
}

bool rf_config_to_gguf(const rf_model_config *c, int n_mtp_layers, rf_gguf_header *header, rf_error *err)
{
    if (c->activation != c->arch->defaults.activation)
        return rf_setting_not_in_gguf(err, "hidden_act");
    const rf_rope_extension *yarn = &c->rope_extension;
    if (yarn->kind == RF_ROPE_YARN && yarn->fractional_ramp != c->arch->gguf_has_fractional_ramp)
        return rf_setting_not_in_gguf(err, "truncate");
    if (c->window && !family_reads(c->arch, "attention.sliding_window"))
        return rf_setting_not_in_gguf(err, "sliding_window");

    rf_model_config with_mtp = *c;
    with_mtp.n_layers += n_mtp_layers;
    rf_gguf_put_string(header, "general.architecture", rf_cstr(c->arch->name));
    put_settings(&with_mtp, header);
    if (n_mtp_layers)
        put_size(c, header, MTP_LAYERS_KEY, n_mtp_layers);
    put_size(c, header, "vocab_size", c->n_vocab);
    put_size(c, header, "attention.value_length", c->head_dim);
    put_real(c, header, EPS_KEY, c->norm_eps);
    put_rope(c, header);
    if (c->window)
        put_pattern(c, header);
    return !c->arch->write_gguf || c->arch->write_gguf(c, header, err);
}
