/* qwen35.c: dense Qwen3.5, 3.6 and 3.8. Every fourth layer has gated attention, and the others a gated delta net. */
#include "model/arch/qwen35.h"

#include "base/macros.h"

const rf_setting rf_qwen35_settings[] = {
    RF_OPTIONAL_SIZE(attention_interval, "full_attention_interval", "full_attention_interval", RF_MAX_LAYERS),
    RF_SIZE(n_key_heads, "linear_num_key_heads", "ssm.group_count", RF_MAX_ATTENTION_HEADS),
    RF_SIZE(n_value_heads, "linear_num_value_heads", "ssm.time_step_rank", RF_MAX_ATTENTION_HEADS),
    RF_SIZE(key_dim, "linear_key_head_dim", "ssm.state_size", RF_MAX_DELTA_DIM),
    RF_SIZE(value_dim, "linear_value_head_dim", NULL, RF_MAX_DELTA_DIM),
    RF_SIZE(conv_kernel, "linear_conv_kernel_dim", "ssm.conv_kernel", RF_MAX_CONV_KERNEL),
    {0},
};

const rf_vision_family rf_qwen35_vision = {"qwen3vl_merger", "<|vision_start|><|image_pad|><|vision_end|>",
                                           "<|image_pad|>"};

/* M-RoPE's sections are the numbers of pairs for time, rows and columns. */
static void read_sections(rf_model_config *config, double n_row_pairs, double n_col_pairs)
{
    if (!isnan(n_row_pairs) && !isnan(n_col_pairs)) {
        config->rope_row_pairs = (int)fmin(fmax(n_row_pairs, 0), RF_MAX_HEAD_DIM);
        config->rope_col_pairs = (int)fmin(fmax(n_col_pairs, 0), RF_MAX_HEAD_DIM);
    }
}

void rf_qwen35_describe_layer(rf_layer_spec *spec, const rf_model_config *config, int layer)
{
    spec->mixer = (layer + 1) % config->attention_interval ? RF_MIXER_DELTA_NET : RF_MIXER_ATTENTION;
    spec->has_qk_norm = true;
    spec->gated = true;
}

bool rf_qwen35_read_json(rf_model_config *config, const json_t *root, rf_error *err)
{
    /* In this family hidden_act is the delta net's activation too, and that is always SiLU here. */
    if (config->activation != RF_SILU)
        return rf_setting_refuse(err, "the activation", rf_json_str(rf_config_setting(root, "hidden_act")));

    const json_t *sections = rf_config_rope_setting(root, "mrope_section");
    if (json_array_size(sections) >= RF_ROPE_AXES)
        read_sections(config, json_number_value(json_array_get(sections, 1)),
                      json_number_value(json_array_get(sections, 2)));

    /* The first attention layer gives the interval. The caller checks the other layers against it. */
    const json_t *types = rf_config_setting(root, "layer_types");
    for (int i = 0; i < config->n_layers; i++)
        if (rf_str_is(rf_json_str(json_array_get(types, i)), "full_attention")) {
            config->attention_interval = i + 1;
            break;
        }
    return true;
}

bool rf_qwen35_read_gguf(rf_model_config *config, const rf_gguf_metadata *metadata, const rf_tensor_file *tensor_file,
                         rf_error *err)
{
    (void)tensor_file;
    config->tiled_value_heads = true;
    const rf_gguf_value *sections = rf_gguf_find(metadata, rf_gguf_key_of(config, "rope.dimension_sections").text);
    read_sections(config, rf_gguf_number(sections, 1), rf_gguf_number(sections, 2));
    double value_dim = rf_gguf_setting(config, metadata, "ssm.inner_size") / config->n_value_heads;
    return rf_setting_size(&config->value_dim, value_dim, "ssm.inner_size for each value head", RF_MAX_DELTA_DIM, err);
}

bool rf_qwen35_write_gguf(const rf_model_config *config, rf_gguf_header *header, rf_error *err)
{
    (void)err;
    rf_gguf_put_u32(header, rf_gguf_key_of(config, "ssm.inner_size").text, config->n_value_heads * config->value_dim);

    int n_pairs = config->rope_dims / 2;
    int n_rows = RF_MIN(config->rope_row_pairs, (n_pairs + 1) / 3),
        n_cols = RF_MIN(config->rope_col_pairs, n_pairs / 3);
    const int sections[] = {n_pairs - n_rows - n_cols, n_rows, n_cols, 0};
    rf_gguf_put_array(header, rf_gguf_key_of(config, "rope.dimension_sections").text, RF_GGUF_I32, RF_COUNT(sections));
    for (size_t i = 0; i < RF_COUNT(sections); i++)
        rf_gguf_put_i32_item(header, sections[i]);
    return true;
}

const rf_arch rf_arch_qwen35 = {
    .name = "qwen35",
    .model_types = {"qwen3_5", "qwen3_5_text"},
    .settings = {rf_dense_settings, rf_qwen35_settings},
    RF_QWEN35_FIELDS,
};
