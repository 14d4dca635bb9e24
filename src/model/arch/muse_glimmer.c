/* muse_glimmer.c: Meta's Muse Glimmer. Three layers in four slide, and only those have RoPE. It has norms after its
 * sublayers, norms without weights on the embedding, q and k, and a gate on attention's output. */
#include "model/arch/arch.h"

enum { USUAL_INTERVAL = 4 };

#define USUAL_POST_NORM_EPS 1e-8f /* GGUF has no key for it, and llama.cpp assumes this one */
#define USUAL_QUERY_SCALE 3.87f

static const rf_setting settings[] = {
    RF_SIZE(window, "sliding_window", "attention.sliding_window", RF_MAX_CONTEXT),
    RF_OPTIONAL_REAL(post_norm_eps, "post_norm_eps", NULL),
    RF_OPTIONAL_REAL(query_scale, "qk_scale_factor", NULL), /* a GGUF has it as the weight of q's norm */
    RF_OPTIONAL_REAL(logit_scale, "output_multiplier", "logit_scale"),
    RF_OPTIONAL_REAL(logit_softcap, "final_logit_softcapping", "final_logit_softcapping"),
    {0},
};

static void describe_layer(rf_layer_spec *spec, const rf_model_config *config, int layer)
{
    (void)config, (void)layer;
    spec->has_post_norms = true;
    spec->has_qk_norm = true;
    spec->has_gate_matrix = true;
    spec->has_rope = spec->window != 0;
}

/* A theta of 0 marks a layer without RoPE. If there is no list, transformers counts those layers from the last. */
static bool read_json(rf_model_config *config, const json_t *root, rf_error *err)
{
    const json_t *thetas = rf_config_setting(root, "layer_rope_theta");
    for (int layer = 0; layer < config->n_layers; layer++) {
        bool has_rope = (config->n_layers - 1 - layer) % USUAL_INTERVAL != 0;
        if (thetas)
            has_rope = json_number_value(json_array_get(thetas, layer)) != 0;
        if (has_rope != rf_layer_slides(config, layer))
            return rf_setting_refuse_value(err, "layer_rope_theta");
    }
    if (config->query_scale == 0)
        config->query_scale = USUAL_QUERY_SCALE;
    return true;
}

static bool write_gguf(const rf_model_config *config, rf_gguf_header *header, rf_error *err)
{
    (void)header;
    if (config->post_norm_eps != USUAL_POST_NORM_EPS)
        return rf_setting_not_in_gguf(err, "post_norm_eps");
    return true;
}

const rf_arch rf_arch_muse_glimmer = {
    .name = "muse-glimmer",
    .model_types = {"muse_glimmer", "muse_glimmer_text"},
    .settings = {rf_dense_settings, settings},
    .defaults = {.norm_eps = 1e-5f,
                 .post_norm_eps = USUAL_POST_NORM_EPS,
                 .n_kv_heads = 2,
                 .head_dim = 128,
                 .window = 2048,
                 .full_interval = USUAL_INTERVAL,
                 .logit_scale = 0.19611613513818404f,
                 .logit_softcap = 20},
    .normalises_embedding = true,
    .read_json = read_json,
    .write_gguf = write_gguf,
    .describe_layer = describe_layer,
    .gguf_permutes_qk = true,
    .norm_weights_add_one = true,
    .final_norm_is_plain = true,
    .dflash_sees_ahead = true,
    .sampling = RF_RECOMMENDED(1.0, 0.95, 64),
};
