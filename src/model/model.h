/* model.h: a language model: its config, tokenizer, chat template and weights.
 *
 * Opening a model maps and checks its files, and takes little memory. Placing it loads the weights onto a back end, and
 * parking it frees them again. These are separate steps so that memory can be planned before any is allocated, and so
 * that an idle scoring model can leave the GPU. */
#pragma once

#include "backend/backend.h"
#include "chat/template.h"
#include "model/placement.h"
#include "sample/sampling.h"

/* DFlash2's convolutions before and after a sublayer. */
typedef struct {
    const float *base;        /* [2, lags, D] */
    const rf_weight *varying; /* [2 lags groups, D] */
} rf_convolutions;

/* What a layer's spec does not call for is NULL. */
typedef struct {
    rf_layer_spec spec;
    int stage;
    struct rf_host_block *host_blocks[RF_N_HOST_KINDS]; /* what it has on the host; see host_weights.h */

    rf_norm mixer_norm, ffn_norm;
    rf_norm mixer_post_norm, ffn_post_norm;
    const float *output_scale; /* [1] */

    rf_linear q, k, v, gate; /* attention */
    rf_norm q_norm, k_norm, v_norm;
    rf_rope rope;
    const float *sinks;

    rf_linear mixed, z, a, b; /* the delta net */
    rf_delta_net delta;       /* the forward pass fills in its state_offset */

    rf_linear out; /* the output projection of either mixer */

    rf_ffn ffn; /* a dense FFN */
    rf_moe moe; /* or a mixture of experts */

    /* With both: ffn_post_norm(dense_post_norm(ffn(ffn_norm(x))) + moe_post_norm(moe(moe_norm(x)))) */
    rf_norm dense_post_norm, moe_norm, moe_post_norm;

    rf_linear input_gate, input_projection; /* of the layer's own input */
    rf_norm input_post_norm;

    rf_convolutions around_mixer, around_ffn;
} rf_layer;

typedef struct {
    rf_backend *be;               /* that of the last stage; NULL until placed */
    rf_placement placement;       /* with its stages */
    struct rf_host_weights *host; /* NULL unless the placement has a host; a draft head borrows its target's */
    const rf_weight *embedding;
    rf_layer *layers;
    int n_layers;
    rf_norm first_norm; /* on the embedding, in some families */
    rf_norm final_norm;
    const rf_weight *head;        /* may be the embedding; NULL if only some layers are placed */
    void *vectors[RF_MAX_GPUS];   /* on each stage: all norm weights, biases and RoPE frequencies */
    uint32_t *signs[RF_MAX_GPUS]; /* likewise those of the weights' rotations, if there are any */

    /* Per-layer inputs, for L layers. */
    const rf_weight *input_table;      /* [vocabulary, L P] */
    const rf_weight *input_projection; /* [L P, D] */
    rf_norm input_norm;

    /* Only in a draft head. It shares its target's embedding and output head unless its file has its own. */
    const rf_weight *fusion, *selector;
    const rf_weight *to_target; /* an assistant's: turns its hidden state into one of the target's size */
    rf_norm embedding_norm, hidden_norm;
} rf_weights;

enum { RF_MAX_STOP_TOKENS = 8, RF_MAX_MODEL_NAME = 128 };

typedef struct rf_model {
    char name[RF_MAX_MODEL_NAME]; /* for people and for /v1/models */
    uint64_t fingerprint;         /* a hash of the config and samples of every tensor; it ignores the path */
    rf_model_config config;
    rf_tokenizer *tokenizer;
    rf_template *tpl;          /* NULL if the model has no working template */
    rf_error template_problem; /* why `tpl` is NULL */
    rf_str template_source;
    rf_token bos, eos;                        /* the template's bos_token and eos_token, or RF_NO_TOKEN */
    rf_token stop_tokens[RF_MAX_STOP_TOKENS]; /* each ends a reply */
    int n_stop_tokens;
    rf_sampling sampling; /* as its files recommend; the other parameters are unset */
    rf_weights weights;
    struct rf_checkpoint *checkpoint;

    /* A draft head is a model without a tokenizer. Its target owns it, and the two are placed and parked together. */
    struct rf_model *draft_heads[RF_N_HEAD_KINDS]; /* NULL where there is none */

    struct rf_vision *vision; /* owned; NULL unless it was given one. It is never placed with the model. */
} rf_model;

/* `path` is a GGUF file or a folder of safetensors. On failure: NULL, with `err` set. */
rf_model *rf_model_open(const char *path, rf_error *err);

/* The same for a model whose logits are not needed, so that its files may lack an output head. */
rf_model *rf_model_open_base(const char *path, rf_error *err);
void rf_model_close(rf_model *model); /* accepts NULL */

/* Uses the Jinja `source` in place of the model's own template. */
bool rf_model_set_template(rf_model *model, rf_str source, rf_error *err);

/* rf_sampling_resolve with this model's files and family, for a reply with or without thinking. */
void rf_model_resolve_sampling(const rf_model *model, bool thinks, rf_sampling *sampling, rf_sampling_source *sources);

/* Includes the draft heads. Of the placement, only `n_layers` and `quantise` count. */
void rf_model_weight_sizes(rf_weight_sizes *sizes, const rf_model *model, rf_backend *be, rf_placement placement);

/* How much of the back end's memory rf_model_place would allocate. */
size_t rf_model_bytes(const rf_model *model, rf_backend *be, rf_placement placement);

rf_stream_sizes rf_model_stream_sizes(const rf_model *model, rf_backend *be, rf_placement placement);

/* Borrows `be` and the placement's back ends until the model is parked or closed. A failure leaves it parked. */
bool rf_model_place(rf_model *model, rf_backend *be, rf_placement placement, rf_error *err);

/* Frees the weights on the back end. The files stay mapped, so the model can be placed again. */
void rf_model_park(rf_model *model);
