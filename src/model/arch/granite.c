/* granite.c: IBM's Granite 3, a plain transformer or mixture of experts with four scalars:
 *
 *   x = embedding_scale embed(token)             score = score_scale q . k
 *   x += residual_scale sublayer(norm(x))        logits = W_head norm(x) / logit_divisor */
#include "model/arch/arch.h"

static const rf_setting settings[] = {
    RF_OPTIONAL_REAL(embedding_scale, "embedding_multiplier", "embedding_scale"),
    RF_OPTIONAL_REAL(score_scale, "attention_multiplier", "attention.scale"),
    RF_OPTIONAL_REAL(residual_scale, "residual_multiplier", "residual_scale"),
    RF_OPTIONAL_REAL(logit_divisor, "logits_scaling", "logit_scale"),
    {0},
};

static void describe_layer(rf_layer_spec *spec, const rf_model_config *config, int layer)
{
    (void)layer;
    spec->score_scale = config->score_scale;
    spec->residual_scale = config->residual_scale;
}

/* If the file states no scale for the scores, it is 1 in transformers, but 1 / sqrt(head_dim) in llama.cpp. */
static bool read_json(rf_model_config *config, const json_t *root, rf_error *err)
{
    (void)root, (void)err;
    config->score_scale = rf_scale_or_one(config->score_scale);
    return true;
}

/* In Granite's GGUFs, llama.cpp uses this key to turn RoPE off. */
static bool read_gguf(rf_model_config *config, const rf_gguf_metadata *metadata, const rf_tensor_file *tensor_file,
                      rf_error *err)
{
    (void)tensor_file;
    const char *key = "rope.scaling.finetuned";
    if (rf_gguf_setting(config, metadata, key) == 0)
        return rf_setting_refuse_gguf(err, config, key);
    return true;
}

#define GRANITE_FIELDS                                                                                   \
    .defaults = {.embedding_scale = 1, .residual_scale = 1, .logit_divisor = 1}, .has_rope_table = true, \
    .read_json = read_json, .read_gguf = read_gguf, .describe_layer = describe_layer, .gguf_permutes_qk = true

const rf_arch rf_arch_granite = {
    .name = "granite",
    .model_types = {"granite"},
    .settings = {rf_dense_settings, settings},
    GRANITE_FIELDS,
};

static const rf_setting expert_settings[] = {
    RF_SIZE(n_experts, "num_local_experts", "expert_count", RF_MAX_EXPERTS),
    RF_SIZE(n_experts_used, "num_experts_per_tok", "expert_used_count", RF_MAX_EXPERTS_USED),
    RF_SIZE(expert_size, "intermediate_size", "feed_forward_length", RF_MAX_WIDTH),
    {0},
};

static const rf_tensor_rename expert_renames[] = {
    {"mlp.gate.", "block_sparse_moe.router.layer."},
    {"mlp.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"},
    {"mlp.experts.down_proj", "block_sparse_moe.output_linear.weight"},
    {0},
};

const rf_arch rf_arch_granitemoe = {
    .name = "granitemoe",
    .model_types = {"granitemoe"},
    .settings = {expert_settings, settings},
    .renames = expert_renames,
    GRANITE_FIELDS,
};
