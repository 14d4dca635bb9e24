/* gemma4.c: Gemma 4, and its assistants. Beyond Gemma 3 it has a norm on v, unscaled scores, a scale on each layer's
 * output, and wider heads in the full layers. The larger models use k as v in those layers, and one has experts beside
 * each FFN. The E models have per-layer inputs, and their last layers share earlier layers' keys and values. */
#include <stdio.h>

#include "model/arch/gemma.h"

enum { USUAL_FULL_HEAD_DIM = 512, MAX_LAYER_INPUT_SIZE = 4096 };

static const rf_setting settings[] = {
    RF_SIZE(window, "sliding_window", "attention.sliding_window", RF_MAX_CONTEXT),
    RF_SIZE(sliding_head_dim, "head_dim", "attention.key_length_swa", RF_MAX_HEAD_DIM),
    RF_OPTIONAL_REAL(sliding_rope_theta, NULL, "rope.freq_base_swa"),
    RF_SIZE_OR_ZERO(n_shared_kv_layers, "num_kv_shared_layers", "attention.shared_kv_layers", RF_MAX_LAYERS),
    RF_SIZE_OR_ZERO(layer_input_size, "hidden_size_per_layer_input", "embedding_length_per_layer_input",
                    MAX_LAYER_INPUT_SIZE),
    RF_SIZE_OR_ZERO(n_experts, "num_experts", "expert_count", RF_MAX_EXPERTS),
    RF_SIZE_OR_ZERO(n_experts_used, "top_k_experts", "expert_used_count", RF_MAX_EXPERTS_USED),
    RF_SIZE_OR_ZERO(expert_size, "moe_intermediate_size", "expert_feed_forward_length", RF_MAX_WIDTH),
    RF_OPTIONAL_REAL(logit_softcap, "final_logit_softcapping", "final_logit_softcapping"),
    {0},
};

static const rf_tensor_rename renames[] = {{"mlp.gate.", "router.proj."}, {"mlp.experts.", "experts."}, {0}};

/* Layers */

static void describe_any_layer(rf_layer_spec *spec)
{
    spec->has_post_norms = true;
    spec->has_output_scale = true;
    spec->has_qk_norm = true;
    spec->has_v_norm = true;
    spec->score_scale = 1;
}

static void describe_layer(rf_layer_spec *spec, const rf_model_config *config, int layer)
{
    describe_any_layer(spec);
    spec->v_is_k = config->v_is_k && !spec->window;
    if (config->n_experts)
        spec->ffn = RF_FFN_DENSE_AND_EXPERTS;
    if (layer < config->n_layers - config->n_shared_kv_layers)
        return;
    spec->shares_kv = true;
    spec->kv_layer = rf_last_kv_layer(config, spec->window != 0);
    if (config->doubles_shared_ffn)
        spec->ffn_size *= 2;
}

static void describe_assistant_layer(rf_layer_spec *spec, const rf_model_config *config, int layer)
{
    describe_any_layer(spec);
    spec->shares_kv = true;
    spec->kv_layer = layer < RF_MAX_HEAD_LAYERS ? config->head.target_layers[layer] : 0;
}

/* transformers makes the last layer a full one, whatever the config says. */
static bool check_layers(const rf_model_config *config, rf_error *err)
{
    if (rf_layer_slides(config, config->n_layers - 1))
        return rf_setting_refuse(err, "a last layer of the type", RF_STR("sliding_attention"));
    bool is_assistant = config->arch->describe_layer == describe_assistant_layer;
    bool has_sources = is_assistant || config->n_layers - config->n_shared_kv_layers >= config->full_interval;
    if (!has_sources)
        return rf_fail(err, RF_ERR_INPUT,
                       "no layer has keys and values for the others to share; download the model again");
    return true;
}

/* Files */

/* A size of the full layers. Older configs state it under `key`, and newer ones under `layer_key` for each of them. */
static bool read_full_size(int *size, const json_t *root, const char *key, const char *layer_key, double fallback,
                           int max, rf_error *err)
{
    json_t *layers = (json_t *)rf_config_setting(root, "per_layer_config");
    if (!layers)
        return rf_setting_size(size, rf_config_number(root, key, fallback), key, max, err);
    const json_t *first = json_object_iter_value(json_object_iter(layers));
    return rf_setting_size(size, rf_config_number(first, layer_key, *size), layer_key, max, err);
}

static bool read_json(rf_model_config *config, const json_t *root, rf_error *err)
{
    if (!rf_gemma_check_json(root, err) || !check_layers(config, err))
        return false;
    if (config->activation != RF_GELU_TANH)
        return rf_setting_refuse_value(err, "hidden_activation");
    if (!rf_config_setting(root, "rope_parameters"))
        return rf_fail(err, RF_ERR_INPUT, "rope_parameters is missing; download the model again");
    if (!json_is_true(rf_config_setting(root, "enable_moe_block")))
        config->n_experts = config->n_experts_used = config->expert_size = 0;
    config->doubles_shared_ffn =
        config->n_shared_kv_layers && json_is_true(rf_config_setting(root, "use_double_wide_mlp"));
    config->v_is_k = json_is_true(rf_config_setting(root, "attention_k_eq_v"));
    config->sliding_kv_heads = config->n_kv_heads;

    if (!read_full_size(&config->head_dim, root, "global_head_dim", "head_dim", USUAL_FULL_HEAD_DIM, RF_MAX_HEAD_DIM,
                        err))
        return false;
    if (!config->v_is_k && !rf_config_setting(root, "per_layer_config"))
        return true;
    return read_full_size(&config->n_kv_heads, root, "num_global_key_value_heads", "num_key_value_heads",
                          config->n_kv_heads, RF_MAX_ATTENTION_HEADS, err);
}

/* The lists' first numbers were read already. Their last are those of a full layer, and of a shared one if any is. */
static bool read_gguf(rf_model_config *config, const rf_gguf_metadata *metadata, const rf_tensor_file *tensor_file,
                      rf_error *err)
{
    if (!check_layers(config, err))
        return false;
    int last = config->n_layers - 1;
    config->doubles_shared_ffn =
        rf_gguf_layer_setting(config, metadata, "feed_forward_length", last) == 2 * config->ffn_size;

    /* Only the absence of a matrix says that k serves as v. */
    char v_name[64], stack_name[64];
    snprintf(v_name, sizeof v_name, "blk.%d.attn_v.weight", config->full_interval - 1);
    snprintf(stack_name, sizeof stack_name, "blk.%d.attn_qkv.weight", config->full_interval - 1);
    config->v_is_k = !rf_tensor_file_find(tensor_file, v_name) && !rf_tensor_file_find(tensor_file, stack_name);

    const char *key = "attention.head_count_kv";
    double n_kv_heads = rf_or_default(rf_gguf_layer_setting(config, metadata, key, last), config->n_kv_heads);
    config->sliding_kv_heads = config->n_kv_heads;
    return rf_setting_size(&config->n_kv_heads, n_kv_heads, key, RF_MAX_ATTENTION_HEADS, err);
}

static bool write_gguf(const rf_model_config *config, rf_gguf_header *header, rf_error *err)
{
    (void)err;
    rf_gguf_put_u32(header, rf_gguf_key_of(config, "attention.value_length_swa").text, config->sliding_head_dim);
    rf_gguf_put_u32(header, rf_gguf_key_of(config, "rope.dimension_count_swa").text, config->sliding_head_dim);
    return true;
}

/* clang-format off */
#define SHARED_FIELDS                                                                           \
    .settings = {rf_dense_settings, settings},                                                  \
    .defaults = {.activation = RF_GELU_TANH, .head_dim = 256, .rope_theta = 1e6f,               \
                 .full_interval = 6, .sliding_head_dim = 256, .sliding_rope_theta = 1e4f},      \
    .has_rope_table = true,                                                                     \
    .read_json = read_json,                                                                     \
    .read_gguf = read_gguf
/* clang-format on */

static const rf_arch assistant = {
    .name = "gemma4-assistant",
    SHARED_FIELDS,
    .describe_layer = describe_assistant_layer,
};

const rf_arch rf_arch_gemma4 = {
    .name = "gemma4",
    .model_types = {"gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"},
    SHARED_FIELDS,
    .scales_embedding = true,
    .write_gguf = write_gguf,
    .describe_layer = describe_layer,
    .renames = renames,
    .assistant = &assistant,
    .sampling = RF_GEMMA_SAMPLING,
};
