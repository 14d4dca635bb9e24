/* qwen3.c: Qwen3, which normalises each head of q and k. Its mixtures of experts, such as Qwen3-Coder, have no shared
 * expert. */
#include "model/arch/arch.h"

static void describe_layer(rf_layer_spec *spec, const rf_model_config *config, int layer)
{
    (void)config, (void)layer;
    spec->has_qk_norm = true;
}

const rf_arch rf_arch_qwen3 = {
    .name = "qwen3",
    .model_types = {"qwen3"},
    .settings = {rf_dense_settings},
    .describe_layer = describe_layer,
    .sampling = RF_RECOMMENDED(0.7, 0.8, 20),
    .thinking_sampling = RF_RECOMMENDED(0.6, 0.95, 20),
};

static const rf_setting expert_settings[] = {
    RF_SIZE(n_experts, "num_experts", "expert_count", RF_MAX_EXPERTS),
    RF_SIZE(n_experts_used, "num_experts_per_tok", "expert_used_count", RF_MAX_EXPERTS_USED),
    RF_SIZE(expert_size, "moe_intermediate_size", "expert_feed_forward_length", RF_MAX_WIDTH),
    {0},
};

static bool read_moe_json(rf_model_config *config, const json_t *root, rf_error *err)
{
    /* These two would make some of the layers dense. */
    if (rf_config_number(root, "decoder_sparse_step", 1) != 1)
        return rf_setting_refuse_value(err, "decoder_sparse_step");
    if (json_array_size(rf_config_setting(root, "mlp_only_layers")))
        return rf_setting_refuse_value(err, "mlp_only_layers");
    config->unnormalised_experts = !json_is_true(rf_config_setting(root, "norm_topk_prob"));
    return true;
}

static bool write_moe_gguf(const rf_model_config *config, rf_gguf_header *header, rf_error *err)
{
    (void)header;
    if (config->unnormalised_experts)
        return rf_setting_not_in_gguf(err, "norm_topk_prob");
    return true;
}

const rf_arch rf_arch_qwen3moe = {
    .name = "qwen3moe",
    .model_types = {"qwen3_moe"},
    .settings = {expert_settings},
    .read_json = read_moe_json,
    .write_gguf = write_moe_gguf,
    .describe_layer = describe_layer,
    .sampling = RF_RECOMMENDED(0.7, 0.8, 20),
    .thinking_sampling = RF_RECOMMENDED(0.6, 0.95, 20),
};
