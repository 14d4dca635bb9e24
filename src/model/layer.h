/* layer.h: runs one layer of a model or of a draft head, as its spec says. */
#pragma once

#include "model/forward.h"
#include "model/host_weights.h"

/* One run through a model's layers. Start it with rf_layer_pass_start, and then run each layer in order. */
typedef struct {
    const rf_model *model;
    const rf_kv_pool *kv_pool;
    rf_tensor x;    /* [T, D], the residual stream */
    float *scratch; /* rf_layer_scratch_floats, which every layer reuses */

    rf_stage_pass stage;    /* the layers' */
    const rf_layer *layer;  /* the one that is running, whose matrices may have been streamed */
    rf_tensor layer_inputs; /* [T, rf_all_layer_inputs], in a model that has them */
    size_t state_offset;    /* where the next delta net's state starts in the stage's part of a slot */

    /* Optional: records the attention weights of some heads. */
    const rf_probe *probe;
    const int *probe_heads;  /* the probe's heads without their layers */
    rf_tensor probe_weights; /* [the probe's heads, the sum of the sequences' lengths] */

    /* Set in a speculative step. The delta nets then leave their states alone, and record their inputs instead. */
    rf_delta_record *records; /* host, with space for one a layer */
    int n_records;
    rf_bump record_memory; /* rf_delta_record_floats */
} rf_layer_pass;

/* `model` is the model of the KV pool, or one of its draft heads. The pass starts on its last stage. */
rf_layer_pass rf_layer_pass_start(const rf_model *model, const rf_kv_pool *kv_pool, rf_tensor x, float *scratch);

rf_stage_pass rf_last_stage(const rf_model *model);

/* Updates x, and the layer's keys and values or its state. If the output is unused, x may be left unfinished. */
void rf_run_layer(rf_layer_pass *pass, int layer, bool output_is_used);

/* In place of rf_run_layer: only stores the keys and values that an attention layer makes of norm(x). */
void rf_store_layer_kv(rf_layer_pass *pass, int layer, rf_norm norm);

/* The sizes of the memory above, for steps of `n_rows`. */
size_t rf_layer_scratch_floats(const rf_model_config *config, int n_rows);
size_t rf_store_kv_scratch_floats(const rf_model_config *config, int n_rows);
size_t rf_delta_record_floats(const rf_model_config *config, int n_rows);

/* What comes before a model's first layer: fills in x and any layer_inputs. */
void rf_embed_input(const rf_layer_pass *pass, const rf_token *tokens);

/* Only the scaled rows of the embedding, and the output head without its softcap. Draft heads borrow them so. */
void rf_embed_tokens(const rf_model *model, const rf_stage_pass *stage, rf_tensor x, const rf_token *tokens);
rf_linear rf_output_head(const rf_model *model);
