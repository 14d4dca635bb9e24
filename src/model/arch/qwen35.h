/* qwen35.h: what dense Qwen3.5 shares with its mixtures of experts, which differ only in their FFN. */
#pragma once

#include "model/arch/arch.h"

extern const rf_setting rf_qwen35_settings[];
extern const rf_vision_family rf_qwen35_vision;

bool rf_qwen35_read_json(rf_model_config *config, const json_t *root, rf_error *err);
bool rf_qwen35_read_gguf(rf_model_config *config, const rf_gguf_metadata *metadata, const rf_tensor_file *tensor_file,
                         rf_error *err);
bool rf_qwen35_write_gguf(const rf_model_config *config, rf_gguf_header *header, rf_error *err);
void rf_qwen35_describe_layer(rf_layer_spec *spec, const rf_model_config *config, int layer);

/* clang-format off */
#define RF_QWEN35_FIELDS                        \
    .defaults = {.attention_interval = 4,       \
                 .rope_row_pairs = 11,          \
                 .rope_col_pairs = 10},         \
    .rotary_share = 0.25,                       \
    .read_json = rf_qwen35_read_json,           \
    .read_gguf = rf_qwen35_read_gguf,           \
    .write_gguf = rf_qwen35_write_gguf,         \
    .describe_layer = rf_qwen35_describe_layer, \
    .gguf_post_attention_norm = true,           \
    .norm_weights_add_one = true,               \
    .has_mtp = true,                            \
    .vision = &rf_qwen35_vision,                \
    .sampling = RF_RECOMMENDED(0.7, 0.8, 20),   \
    .thinking_sampling = RF_RECOMMENDED(1.0, 0.95, 20)
/* clang-format on */
