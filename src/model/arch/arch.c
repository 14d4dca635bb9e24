/* arch.c: the table of model families, and the layer spec that each of them starts from. */
#include "model/arch/arch.h"

#include "base/macros.h"
#include "model/encoder/encoder.h"

/* clang-format off */
#define FAMILIES(ROW)         \
    ROW(rf_arch_gemma3)       \
    ROW(rf_arch_gemma4)       \
    ROW(rf_arch_gpt_oss)      \
    ROW(rf_arch_granite)      \
    ROW(rf_arch_granitemoe)   \
    ROW(rf_arch_llama)        \
    ROW(rf_arch_mistral3)     \
    ROW(rf_arch_muse_glimmer) \
    ROW(rf_arch_smollm3)      \
    ROW(rf_arch_qwen2)        \
    ROW(rf_arch_qwen3)        \
    ROW(rf_arch_qwen3moe)     \
    ROW(rf_arch_qwen35)       \
    ROW(rf_arch_qwen35moe)
/* clang-format on */

#define DECLARE(family) extern const rf_arch family;
#define ADDRESS(family) &(family),
FAMILIES(DECLARE)
static const rf_arch *const families[] = {FAMILIES(ADDRESS)};

const char *rf_arch_name(const rf_arch *arch)
{
    return arch->name;
}

static const rf_arch *find_by_name(rf_str name)
{
    for (size_t i = 0; i < RF_COUNT(families); i++)
        if (rf_str_is(name, families[i]->name))
            return families[i];
    return NULL;
}

const rf_arch *rf_arch_named(const char *name)
{
    return find_by_name(rf_cstr(name));
}

static void explain_unknown(rf_str name, rf_error *err)
{
    if (rf_encoder_is_family(name))
        rf_error_set(
            err, RF_ERR_UNSUPPORTED,
            "it is an encoder, which writes no text; give it to riffle serve as --embedding-model or --reranker");
    else if (name.n)
        rf_setting_refuse(err, "the architecture", name);
    else
        rf_error_set(err, RF_ERR_INPUT, "no architecture is named; check that this is a language model");
}

const rf_arch *rf_arch_of_gguf(rf_str architecture, rf_error *err)
{
    const rf_arch *arch = find_by_name(architecture);
    if (!arch)
        explain_unknown(architecture, err);
    return arch;
}

const rf_arch *rf_arch_of_json(rf_str model_type, rf_error *err)
{
    for (size_t i = 0; i < RF_COUNT(families); i++)
        for (size_t n = 0; n < RF_COUNT(families[i]->model_types); n++)
            if (families[i]->model_types[n] && rf_str_is(model_type, families[i]->model_types[n]))
                return families[i];
    explain_unknown(model_type, err);
    return NULL;
}

rf_layer_spec rf_layer_spec_of(const rf_model_config *config, int layer)
{
    rf_layer_spec spec = {
        .mixer = RF_MIXER_ATTENTION,
        .ffn = config->n_experts ? RF_FFN_EXPERTS : RF_FFN_DENSE,
        .n_heads = config->n_heads,
        .n_kv_heads = config->n_kv_heads,
        .head_dim = config->head_dim,
        .has_rope = true,
        .ffn_size = config->ffn_size,
        .activation = config->activation,
    };
    if (rf_layer_slides(config, layer)) {
        spec.window = config->window;
        spec.head_dim = rf_sliding_head_dim(config);
        spec.n_kv_heads = config->sliding_kv_heads ? config->sliding_kv_heads : config->n_kv_heads;
    }
    if (config->arch->describe_layer)
        config->arch->describe_layer(&spec, config, layer);
    return spec;
}

int rf_last_kv_layer(const rf_model_config *config, bool slides)
{
    for (int layer = config->n_layers - config->n_shared_kv_layers - 1; layer >= 0; layer--)
        if (rf_layer_slides(config, layer) == slides)
            return layer;
    return -1;
}
