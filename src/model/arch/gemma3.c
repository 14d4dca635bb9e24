/* gemma3.c: Gemma 3. It has norms after its sublayers and on q and k, and a GELU. Five layers in six slide, and those
 * have a RoPE of their own. */
#include "model/arch/gemma.h"

enum { USUAL_WINDOW = 4096, USUAL_SCORE_DIM = 256, LAYERS_OF_27B = 62 };

static const rf_setting settings[] = {
    RF_SIZE_OR_ZERO(window, "sliding_window", "attention.sliding_window", RF_MAX_CONTEXT),
    RF_OPTIONAL_SIZE(full_interval, "sliding_window_pattern", NULL, RF_MAX_LAYERS),
    RF_OPTIONAL_REAL(sliding_rope_theta, "rope_local_base_freq", "rope.freq_base_swa"),
    RF_OPTIONAL_REAL(logit_softcap, "final_logit_softcapping", "final_logit_softcapping"),
    {0},
};

static void describe_layer(rf_layer_spec *spec, const rf_model_config *config, int layer)
{
    (void)layer;
    spec->has_post_norms = true;
    spec->has_qk_norm = true;
    spec->score_scale = config->score_scale;
}

bool rf_gemma_check_json(const json_t *root, rf_error *err)
{
    const json_t *bidirectional = rf_config_setting(root, "use_bidirectional_attention");
    if (json_is_true(bidirectional) || rf_str_is(rf_json_str(bidirectional), "all"))
        return rf_setting_refuse_value(err, "use_bidirectional_attention");
    if (rf_config_setting(root, "attn_logit_softcapping"))
        return rf_setting_refuse_value(err, "attn_logit_softcapping");
    return true;
}

static bool read_json(rf_model_config *config, const json_t *root, rf_error *err)
{
    const char *key = "query_pre_attn_scalar";
    float score_dim;
    if (!rf_gemma_check_json(root, err) ||
        !rf_setting_real(&score_dim, rf_config_number(root, key, USUAL_SCORE_DIM), key, err))
        return false;
    config->score_scale = 1 / sqrtf(score_dim);
    if (!config->window)
        config->window = USUAL_WINDOW;
    return true;
}

/* GGUF has no key for the scale of the scores. llama.cpp knows the one model that differs by its depth. */
static float gguf_score_scale(const rf_model_config *config)
{
    int score_dim = config->n_layers == LAYERS_OF_27B ? config->hidden_size / config->n_heads : config->head_dim;
    return 1 / sqrtf((float)score_dim);
}

static bool read_gguf(rf_model_config *config, const rf_gguf_metadata *metadata, const rf_tensor_file *tensor_file,
                      rf_error *err)
{
    (void)metadata, (void)tensor_file;
    return rf_setting_real(&config->score_scale, gguf_score_scale(config), "the scale of the scores", err);
}

static bool write_gguf(const rf_model_config *config, rf_gguf_header *header, rf_error *err)
{
    (void)header;
    if (config->score_scale != gguf_score_scale(config))
        return rf_setting_not_in_gguf(err, "query_pre_attn_scalar");
    return true;
}

const rf_arch rf_arch_gemma3 = {
    .name = "gemma3",
    .model_types = {"gemma3", "gemma3_text"},
    .settings = {rf_dense_settings, settings},
    /* The multimodal models' configs leave out every setting that has transformers' default. */
    .defaults = {.n_vocab = 262208,
                 .n_context = 131072,
                 .activation = RF_GELU_TANH,
                 .n_heads = 8,
                 .n_kv_heads = 4,
                 .head_dim = 256,
                 .rope_theta = 1e6f,
                 .full_interval = 6,
                 .sliding_rope_theta = 1e4f},
    .scales_embedding = true,
    .read_json = read_json,
    .read_gguf = read_gguf,
    .write_gguf = write_gguf,
    .describe_layer = describe_layer,
    .norm_weights_add_one = true,
    .sampling = RF_GEMMA_SAMPLING,
};
