/* config.h: a language model's sizes and settings, whichever file format they came from, and the spec of each layer.
 *
 * A config is plain data and may be copied. Its family (arch/arch.h) turns it into one spec for each layer. The loader,
 * the forward pass and the KV pool read those specs, and never ask which family they came from. */
#pragma once

#include "backend/ops.h"
#include "model/rope.h"

typedef struct rf_arch rf_arch;

typedef enum { RF_HEAD_MTP, RF_HEAD_DFLASH, RF_N_HEAD_KINDS } rf_draft_head_kind;

enum { RF_MAX_LAYERS = 1024, RF_MAX_TAPS = 32, RF_MAX_HEAD_LAYERS = 32, RF_MAX_SELECTOR_RANK = 1024 };

/* The settings that only a draft head (draft/head.h) has. */
typedef struct {
    rf_draft_head_kind kind;
    int n_inputs; /* how many vectors of the target's hidden size it fuses for each token */
    int reach;    /* the most positions that one draft takes, with the token before it: DFlash's block size */

    /* An assistant is an MTP head of its own width, whose layers read the target's keys and values. */
    int target_size;                       /* the target's hidden size; 0 in any other head */
    int target_layers[RF_MAX_HEAD_LAYERS]; /* each layer's `kv_layer` */

    /* DFlash */
    int taps[RF_MAX_TAPS]; /* the target's layers whose outputs it fuses */
    int mask_token;
    int windows[RF_MAX_HEAD_LAYERS]; /* as in rf_attention */
    bool bidirectional[RF_MAX_HEAD_LAYERS];
    float score_factor; /* YaRN's factor on the attention scores, or 0 */

    /* DFlash2's convolutions and its selector; 0 without them */
    int n_lags, n_groups;
    int selector_rank, n_candidates;
} rf_draft_head_config;

/* A setting that a family does not have is 0. */
typedef struct {
    const rf_arch *arch;
    int n_layers; /* without any MTP block */
    int n_vocab;  /* rows of the embedding; the tokenizer may have fewer tokens */
    int n_context;
    int hidden_size, ffn_size;     /* with experts, ffn_size is that of the FFN that every token uses, or 0 */
    float norm_eps, post_norm_eps; /* the second is 0 if it equals the first */
    rf_activation activation;

    int n_heads, n_kv_heads, head_dim;
    int rope_dims;
    float rope_theta;
    bool rope_adjacent;
    int no_rope_interval; /* every so many layers, one has no RoPE */
    rf_rope_extension rope_extension;
    int rope_row_pairs,
        rope_col_pairs; /* M-RoPE: so many of the pairs 1, 4, 7, ... and 2, 5, 8, ... are on those axes */

    /* Sliding layers. Where the last three are 0, they are as in the other layers. */
    int window;        /* 0 if no layer slides */
    int full_interval; /* every so many layers, one has no window; 0 if all slide */
    int sliding_kv_heads, sliding_head_dim;
    float sliding_rope_theta; /* of a plain RoPE over whole heads */

    bool v_is_k;             /* in the layers without a window */
    int n_shared_kv_layers;  /* the last layers, which read the keys and values of earlier ones */
    bool doubles_shared_ffn; /* in those layers, the FFN is twice as wide */
    int layer_input_size;    /* P: each layer also gets so many values of a second embedding of the token */

    float embedding_scale, score_scale, residual_scale;
    float query_scale;   /* the weight of the norm on q, where a file has none; that on k is then 1 */
    float position_beta; /* see rf_position_scale; the interval is YaRN's original context */

    /* logits = cap tanh(logit_scale W_head norm(x) / logit_divisor / cap), with the cap of `logit_softcap` */
    float logit_divisor, logit_scale, logit_softcap;

    /* Hybrids: every so many layers, one has attention, and the others have a delta net. */
    int attention_interval; /* 1 in a plain transformer */
    int n_key_heads, n_value_heads, key_dim, value_dim, conv_kernel;
    bool tiled_value_heads;

    int n_experts, n_experts_used, expert_size;
    bool unnormalised_experts; /* see rf_moe */

    rf_draft_head_config head;
} rf_model_config;

typedef enum { RF_MIXER_ATTENTION, RF_MIXER_DELTA_NET } rf_mixer_kind;

typedef enum {
    RF_FFN_DENSE,
    RF_FFN_EXPERTS,           /* with a gated shared expert, unless the layer's ffn_size is 0 */
    RF_FFN_DENSE_AND_EXPERTS, /* the sum of both, each between two norms; only with post-norms */
} rf_ffn_kind;

/* What one layer computes, where e is the layer's own input and each post_norm is optional:
 *
 *   x += post_norm(residual_scale mixer(norm(x)))
 *   x += post_norm(residual_scale ffn(norm(x)))
 *   x += post_norm(W_proj (gelu(W_gate x) * e))      if the model has per-layer inputs
 *   x *= output_scale                                if the layer has one */
typedef struct {
    rf_mixer_kind mixer;
    rf_ffn_kind ffn;
    float residual_scale; /* 0 means 1 */
    bool has_post_norms;
    bool has_output_scale; /* only with post-norms */
    bool convolved;        /* the mixer and the FFN each have DFlash2's convolutions before and after them */

    /* Attention. See rf_attention. */
    int n_heads, n_kv_heads, head_dim;
    bool has_rope, has_qk_norm, gated, bidirectional;
    int window;
    float score_scale; /* 0 means 1 / sqrt(head_dim) */
    rf_position_scale position_scale;
    bool has_v_norm, has_sinks;
    bool has_gate_matrix; /* the output gates come from a matrix of their own */
    bool v_is_k;          /* there is no v matrix: the k projection, before its norm and RoPE, serves as v */
    bool shares_kv;       /* there are no k and v matrices: the layer reads the keys and values of `kv_layer` */
    int kv_layer;         /* an earlier layer, or a head's target's, with the same KV heads and window and its own KV */

    int ffn_size;
    rf_activation activation;
    bool has_expert_biases; /* on the router and on all three projections */
} rf_layer_spec;

rf_layer_spec rf_layer_spec_of(const rf_model_config *config, int layer);

/* A family's name is the one that GGUF uses. rf_arch_named returns NULL for a family that riffle does not have. */
const char *rf_arch_name(const rf_arch *arch);
const rf_arch *rf_arch_named(const char *name);

/* The last layer that stores keys and values of its own, among those that slide or those that do not; or -1. */
int rf_last_kv_layer(const rf_model_config *config, bool slides);

/* The config of the MTP head of a model. */
rf_model_config rf_mtp_config(const rf_model_config *target);

static inline bool rf_layer_attends(const rf_model_config *config, int layer)
{
    return rf_layer_spec_of(config, layer).mixer == RF_MIXER_ATTENTION;
}

static inline bool rf_layer_slides(const rf_model_config *config, int layer)
{
    return config->window && (!config->full_interval || (layer + 1) % config->full_interval);
}

static inline int rf_sliding_head_dim(const rf_model_config *config)
{
    return config->sliding_head_dim ? config->sliding_head_dim : config->head_dim;
}

/* L P: the size of all the layers' own inputs together. */
static inline int rf_all_layer_inputs(const rf_model_config *config)
{
    return config->n_layers * config->layer_input_size;
}

/* The hidden size of a draft head's target. */
static inline int rf_target_size(const rf_model_config *head)
{
    return head->head.target_size ? head->head.target_size : head->hidden_size;
}

/* The width of the query projection, which includes any gates. */
static inline int rf_query_size(const rf_layer_spec *spec)
{
    return spec->n_heads * spec->head_dim * (spec->gated ? 2 : 1);
}

static inline int rf_delta_channels(const rf_model_config *config)
{
    return 2 * config->n_key_heads * config->key_dim + config->n_value_heads * config->value_dim;
}
