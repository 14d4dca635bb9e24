/* gpt_oss.c: OpenAI's gpt-oss. Every other layer slides, and each head has an attention sink. Its experts have biases
 * and a clamped activation, and none is shared. */
#include "model/arch/arch.h"

static const rf_setting settings[] = {
    RF_SIZE(window, "sliding_window", "attention.sliding_window", RF_MAX_CONTEXT),
    RF_SIZE(n_experts, "num_experts", "expert_count", RF_MAX_EXPERTS),
    RF_SIZE(n_experts_used, "num_experts_per_tok", "expert_used_count", RF_MAX_EXPERTS_USED),
    RF_SIZE(expert_size, "intermediate_size", "expert_feed_forward_length", RF_MAX_WIDTH),
    {0},
};

static const rf_tensor_rename renames[] = {{"mlp.gate.", "mlp.router."}, {0}};

static void describe_layer(rf_layer_spec *spec, const rf_model_config *config, int layer)
{
    (void)config, (void)layer;
    spec->has_sinks = true;
    spec->has_expert_biases = true;
    spec->activation = RF_CLAMPED_SWIGLU;
}

static bool read_json(rf_model_config *config, const json_t *root, rf_error *err)
{
    (void)config;
    if ((float)rf_config_number(root, "swiglu_limit", RF_SWIGLU_LIMIT) != RF_SWIGLU_LIMIT)
        return rf_setting_refuse_value(err, "swiglu_limit");
    if ((float)rf_config_number(root, "swiglu_alpha", RF_SWIGLU_ALPHA) != RF_SWIGLU_ALPHA)
        return rf_setting_refuse_value(err, "swiglu_alpha");
    if (!rf_config_setting(root, "rope_parameters") && !rf_config_setting(root, "rope_scaling"))
        return rf_fail(err, RF_ERR_INPUT, "rope_parameters is missing; download the model again");
    return true;
}

const rf_arch rf_arch_gpt_oss = {
    .name = "gpt-oss",
    .model_types = {"gpt_oss"},
    .settings = {settings},
    .defaults = {.norm_eps = 1e-5f, .head_dim = 64, .rope_theta = 1.5e5f, .window = 128, .full_interval = 2},
    .gguf_has_fractional_ramp = true,
    .read_json = read_json,
    .describe_layer = describe_layer,
    .gguf_post_attention_norm = true,
    .interleaves_experts = true,
    .renames = renames,
    .sampling = RF_RECOMMENDED(1.0, 1.0, 0),
};
