#include "model/activations.h"

#include "model/draft/passes.h"
#include "model/layer.h"
#include "model/load/checkpoint.h"

size_t rf_activations_lay_out(rf_activations *a, rf_stage_pass *stage, float *memory, const rf_model *model,
                              rf_step_size size)
{
    const rf_model_config *c = &model->config;
    const rf_model *dflash = model->draft_heads[RF_HEAD_DFLASH];
    int T = size.n_rows, n_logits = RF_MIN(size.n_logits, RF_HEAD_ROWS);
    rf_bump from = {memory, 0};
    a->x = rf_bump_alloc(&from, T, c->hidden_size);
    a->layer_inputs = rf_bump_alloc(&from, T, rf_all_layer_inputs(c));
    a->head_input = rf_bump_alloc(&from, n_logits, c->hidden_size);
    a->probe_weights = rf_bump_alloc(&from, size.n_probe_heads, size.n_attended);
    a->taps = rf_bump_alloc(&from, T, dflash ? dflash->config.head.n_inputs * c->hidden_size : 0);
    a->n_carried = from.n_floats;
    a->records = rf_bump_rest(&from);
    if (size.speculative)
        from.n_floats += rf_delta_record_floats(c, T);
    if (stage && model->weights.host)
        rf_stage_pass_lay_out(stage, &from, &model->weights.host->stream_sizes, c, T);

    a->scratch = rf_bump_rest(&from);
    size_t layers_end = from.n_floats + rf_layer_scratch_floats(c, T);
    size_t draft_heads_end = from.n_floats + rf_draft_update_floats(model, T);
    a->logits = rf_bump_alloc(&from, n_logits, c->n_vocab);
    a->hidden = rf_bump_alloc(&from, size.wants_hidden ? T : 0, c->hidden_size);
    return RF_MAX(from.n_floats, RF_MAX(layers_end, draft_heads_end));
}

static size_t workspace_bytes(const rf_model *model, rf_backend *be, int n_rows, int n_context)
{
    const rf_model_config *c = &model->config;
    int fused_size = c->head.n_inputs * rf_target_size(c); /* the input of a draft head's fusion matrix */
    rf_max_shapes most = {
        .n_rows = n_rows,
        .hidden_size = RF_MAX(RF_MAX(c->hidden_size, fused_size), c->n_value_heads * c->value_dim),
        .n_experts = c->n_experts,
        .n_experts_used = c->n_experts_used,
        .expert_size = c->expert_size,
        .n_context = n_context,
        .delta_channels = rf_delta_channels(c),
        .n_value_heads = c->n_value_heads,
        .key_dim = c->key_dim,
        .value_dim = c->value_dim,
        .has_rotations = model->checkpoint && model->checkpoint->signs, /* a model from the catalog has only a config */
    };
    int longest_side = RF_MAX(fused_size, RF_MAX(rf_delta_channels(c), c->n_experts * c->expert_size));
    most.hidden_size = RF_MAX(most.hidden_size, c->layer_input_size);
    longest_side = RF_MAX(longest_side, rf_all_layer_inputs(c));
    for (int layer = 0; layer < c->n_layers; layer++) {
        rf_layer_spec spec = rf_layer_spec_of(c, layer);
        most.hidden_size = RF_MAX(most.hidden_size, spec.n_heads * spec.head_dim);
        most.ffn_size = RF_MAX(most.ffn_size, spec.ffn_size);
        most.n_heads = RF_MAX(most.n_heads, spec.n_heads);
        most.n_kv_heads = RF_MAX(most.n_kv_heads, spec.n_kv_heads);
        most.head_dim = RF_MAX(most.head_dim, spec.head_dim);
        most.gqa_group = RF_MAX(most.gqa_group, spec.n_kv_heads ? spec.n_heads / spec.n_kv_heads : 0);
        longest_side = RF_MAX(longest_side, RF_MAX(rf_query_size(&spec), spec.ffn_size));
    }
    most.matrix_values = (size_t)longest_side * c->hidden_size;
    return be->workspace_bytes(be, &most);
}

size_t rf_runner_bytes(const rf_model *model, rf_backend *be, int n_rows, int n_context)
{
    rf_activations unused;
    rf_step_size speculative = {.n_rows = RF_EXACT_ROWS, .n_logits = RF_EXACT_ROWS, .speculative = true};
    rf_step_size prefill = {.n_rows = n_rows, .n_logits = RF_HEAD_ROWS};
    size_t n_floats = RF_MAX(rf_activations_lay_out(&unused, NULL, NULL, model, speculative),
                             rf_activations_lay_out(&unused, NULL, NULL, model, prefill));
    size_t workspace = workspace_bytes(model, be, n_rows, n_context);
    for (int kind = 0; kind < RF_N_HEAD_KINDS; kind++) {
        const rf_model *head = model->draft_heads[kind];
        if (head) {
            n_floats = RF_MAX(n_floats, rf_draft_propose_floats(head));
            workspace = RF_MAX(workspace, workspace_bytes(head, be, n_rows, n_context));
        }
    }
    return n_floats * sizeof(float) + workspace;
}

size_t rf_runner_streaming_bytes(const rf_model_config *config, const rf_stream_sizes *sizes, int n_rows)
{
    rf_bump counter = {0};
    rf_stage_pass_lay_out(&(rf_stage_pass){0}, &counter, sizes, config, n_rows);
    return counter.n_floats * sizeof(float);
}
