#include "model/load/fingerprint.h"

#include <xxhash.h>

#include "base/macros.h"

enum { SAMPLE_BYTES = 1024, SCALED_SAMPLE_VALUES = 256 };

/* The start of the first, the middle and the last row. */
static uint64_t hash_scaled(const rf_model_tensor *tensor, uint64_t hash)
{
    size_t n_values = RF_MIN(tensor->n_cols, SCALED_SAMPLE_VALUES);
    unsigned char sample[SCALED_SAMPLE_VALUES * sizeof(float)];
    for (int i = 0; i < 3; i++) {
        size_t row = (size_t)(tensor->n_rows - 1) * i / 2;
        rf_model_tensor_copy(tensor, (tensor->n_stack - 1) * i / 2, row * tensor->n_cols, n_values, sample);
        hash = XXH3_64bits_withSeed(sample, rf_type_bytes(tensor->type, n_values), hash);
    }
    return hash;
}

static uint64_t hash_rotation(const rf_rotation *rotation, int n_cols, uint64_t hash)
{
    const int sizes[] = {rotation->block_size, rotation->head_dim};
    return XXH3_64bits_withSeed(rotation->signs, n_cols / 8, XXH3_64bits_withSeed(sizes, sizeof sizes, hash));
}

uint64_t rf_model_tensor_hash(const rf_model_tensor *tensor, uint64_t hash)
{
    if (tensor->flags & RF_TENSOR_CONSTANT) /* its value is in the config */
        return hash;
    if (tensor->scales)
        hash = XXH3_64bits_withSeed(tensor->scales, tensor->n_stack * sizeof *tensor->scales, hash);
    if (tensor->rotation.block_size)
        hash = hash_rotation(&tensor->rotation, tensor->n_cols, hash);
    if (rf_model_tensor_is_scaled(tensor))
        return hash_scaled(tensor, hash);
    size_t n_bytes = rf_model_tensor_slice_bytes(tensor), n_sample = RF_MIN(n_bytes, SAMPLE_BYTES);
    hash = XXH3_64bits_withSeed(tensor->slices[0], n_sample, hash);
    hash = XXH3_64bits_withSeed(tensor->slices[tensor->n_stack / 2] + (n_bytes - n_sample) / 2, n_sample, hash);
    return XXH3_64bits_withSeed(tensor->slices[tensor->n_stack - 1] + n_bytes - n_sample, n_sample, hash);
}

/* A value of 0 is not hashed, so a new setting does not change the fingerprints of the models that lack it.
 * The names are part of the hash, and must never change. */
static void add(uint64_t *hash, const char *name, int index, double value)
{
    if (value != 0)
        *hash = XXH3_64bits_withSeed(&value, sizeof value, XXH3_64bits_withSeed(name, strlen(name), *hash + index));
}

/* Hashes every setting except n_context, which changes no result, and M-RoPE's, which the vision encoder's hash has. */
static void add_config(uint64_t *hash, const rf_model_config *c)
{
    _Static_assert(sizeof *c == 704, "hash each new setting below, and then update this size");
    add(hash, rf_arch_name(c->arch), 0, 1);
    add(hash, "layers", 0, c->n_layers);
    add(hash, "vocab", 0, c->n_vocab);
    add(hash, "width", 0, c->hidden_size);
    add(hash, "ffn_width", 0, c->ffn_size);
    add(hash, "norm_eps", 0, c->norm_eps);
    add(hash, "heads", 0, c->n_heads);
    add(hash, "kv_heads", 0, c->n_kv_heads);
    add(hash, "head_dim", 0, c->head_dim);
    add(hash, "gated_attention", 0, rf_layer_spec_of(c, 0).gated);
    add(hash, "rope_dims", 0, c->rope_dims);
    add(hash, "rope_theta", 0, c->rope_theta);
    add(hash, "rope_adjacent", 0, c->rope_adjacent);
    add(hash, "attention_interval", 0, c->attention_interval);
    add(hash, "key_heads", 0, c->n_key_heads);
    add(hash, "value_heads", 0, c->n_value_heads);
    add(hash, "key_dim", 0, c->key_dim);
    add(hash, "value_dim", 0, c->value_dim);
    add(hash, "conv_kernel", 0, c->conv_kernel);
    add(hash, "tiled_value_heads", 0, c->tiled_value_heads);
    add(hash, "experts", 0, c->n_experts);
    add(hash, "experts_used", 0, c->n_experts_used);
    add(hash, "expert_width", 0, c->expert_size);
    add(hash, "activation", 0, c->activation);
    add(hash, "no_rope_interval", 0, c->no_rope_interval);
    add(hash, "embedding_scale", 0, c->embedding_scale);
    add(hash, "attention_scale", 0, c->score_scale);
    add(hash, "residual_scale", 0, c->residual_scale);
    add(hash, "logit_divisor", 0, c->logit_divisor);
    add(hash, "logit_scale", 0, c->logit_scale);
    add(hash, "logit_softcap", 0, c->logit_softcap);
    add(hash, "post_norm_eps", 0, c->post_norm_eps);
    add(hash, "window", 0, c->window);
    add(hash, "full_interval", 0, c->full_interval);
    add(hash, "sliding_kv_heads", 0, c->sliding_kv_heads);
    add(hash, "sliding_head_dim", 0, c->sliding_head_dim);
    add(hash, "sliding_rope_theta", 0, c->sliding_rope_theta);
    add(hash, "v_is_k", 0, c->v_is_k);
    add(hash, "n_shared_kv_layers", 0, c->n_shared_kv_layers);
    add(hash, "doubles_shared_ffn", 0, c->doubles_shared_ffn);
    add(hash, "layer_input_size", 0, c->layer_input_size);
    add(hash, "query_scale", 0, c->query_scale);
    add(hash, "position_beta", 0, c->position_beta);
    add(hash, "unnormalised_experts", 0, c->unnormalised_experts);
}

static void add_rope_extension(uint64_t *hash, const rf_rope_extension *extension)
{
    add(hash, "rope_kind", 0, extension->kind);
    add(hash, "rope_factor", 0, extension->factor);
    add(hash, "yarn_context", 0, extension->n_original);
    add(hash, "yarn_beta_fast", 0, extension->beta_fast);
    add(hash, "yarn_beta_slow", 0, extension->beta_slow);
    add(hash, "yarn_attn_factor", 0, extension->attn_factor);
    add(hash, "yarn_fractional_ramp", 0, extension->fractional_ramp);
}

static void add_head_config(uint64_t *hash, const rf_draft_head_config *c)
{
    add(hash, "is_dflash", 0, c->kind == RF_HEAD_DFLASH);
    add(hash, "inputs", 0, c->n_inputs);
    add(hash, "reach", 0, c->reach);
    add(hash, "target_size", 0, c->target_size);
    add(hash, "mask_token", 0, c->mask_token);
    add(hash, "score_scale", 0, c->score_factor);
    add(hash, "lags", 0, c->n_lags);
    add(hash, "groups", 0, c->n_groups);
    add(hash, "selector_rank", 0, c->selector_rank);
    add(hash, "candidates", 0, c->n_candidates);
    for (int i = 0; i < RF_MAX_TAPS; i++)
        add(hash, "tap", i, c->taps[i]);
    for (int i = 0; i < RF_MAX_HEAD_LAYERS; i++) {
        add(hash, "window", i, c->windows[i]);
        add(hash, "target_layer", i, c->target_layers[i]);
        add(hash, "sees_ahead", i, c->bidirectional[i]);
    }
}

uint64_t rf_checkpoint_fingerprint(const rf_checkpoint *checkpoint)
{
    uint64_t hash = 0;
    add_config(&hash, &checkpoint->config);
    add_rope_extension(&hash, &checkpoint->config.rope_extension);
    add_head_config(&hash, &checkpoint->config.head);
    for (int i = 0; checkpoint->rope_scaling.present && i < checkpoint->config.rope_dims / 2; i++)
        add(&hash, "rope_divisor", i, checkpoint->rope_scaling.divisors[i]);
    for (size_t i = 0; i < checkpoint->tensors.n; i++) {
        hash = rf_model_tensor_hash(&checkpoint->tensors.items[i], hash);
        rf_model_tensor_release(&checkpoint->tensors.items[i]);
    }
    return hash;
}

/* Slices that are not plain runs of bytes are hashed as their whole tensor in the file, by the first of them. */
static uint64_t hash_slice(const rf_model_tensor *tensor, int slice, uint64_t hash)
{
    rf_slice_origin origin = tensor->origins[slice];
    bool is_strided = tensor->col_step != 1 || tensor->row_step != (size_t)tensor->n_cols;
    if (!is_strided && !rf_model_tensor_is_scaled(tensor))
        return XXH3_64bits_withSeed(tensor->slices[slice], rf_model_tensor_slice_bytes(tensor), hash);
    return origin.first_value ? hash : XXH3_64bits_withSeed(origin.tensor->data, origin.tensor->n_bytes, hash);
}

uint64_t rf_checkpoint_hash_weights(const rf_checkpoint *checkpoint)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < checkpoint->tensors.n; i++) {
        const rf_model_tensor *tensor = &checkpoint->tensors.items[i];
        for (int slice = 0; slice < tensor->n_stack && !(tensor->flags & RF_TENSOR_CONSTANT); slice++)
            hash = hash_slice(tensor, slice, hash);
        rf_model_tensor_release(tensor);
    }
    return hash;
}
