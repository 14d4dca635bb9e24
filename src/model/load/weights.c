/* weights.c: loads a checkpoint's tensors onto a back end, and frees them again. */
#include <math.h>

#include "base/macros.h"
#include "model/arch/arch.h"
#include "model/host_weights.h"
#include "model/load/matrix.h"
#include "os/pages.h"

/* The field of `weights` that points to the tensor. */
static void *field_of(rf_weights *weights, const rf_model_tensor *tensor)
{
    return (tensor->layer < 0 ? (char *)weights : (char *)&weights->layers[tensor->layer]) + tensor->offset;
}

/* Outside the layers, the first stage has what makes the per-layer inputs, and the last has the rest. */
static int stage_of(const rf_weights *w, const rf_model_tensor *tensor)
{
    if (tensor->layer >= 0)
        return w->layers[tensor->layer].stage;
    bool is_input = tensor->offset == offsetof(rf_weights, input_projection) ||
                    tensor->offset == offsetof(rf_weights, input_norm.weight);
    return is_input ? 0 : w->placement.n_stages - 1;
}

enum { HOST = -1 }; /* as a stage */

static rf_backend *backend_of(const rf_weights *w, int stage)
{
    return stage == HOST ? w->placement.host : w->placement.stages[stage].be;
}

/* Loads the first `n_stack` of the tensor's matrices. */
static rf_weight *load_matrix(const rf_model *model, const rf_model_tensor *tensor, int n_stack, int stage,
                              rf_error *err)
{
    const rf_weights *w = &model->weights;
    rf_backend *be = backend_of(w, stage);
    rf_matrix matrix = rf_matrix_of(tensor, 0, n_stack, w->placement.quantise);
    if (matrix.rotation.block_size && stage != HOST)
        matrix.rotation.signs = w->signs[stage] + (tensor->rotation.signs - model->checkpoint->signs);
    if (!rf_matrix_read(&matrix, tensor, 0, err))
        return NULL;
    rf_weight *weight = be->weight_load(be, &matrix, err);
    if (!weight || !weight->zero_copy)
        rf_matrix_release(&matrix, tensor, 0);
    if (weight)
        weight->on_host = stage == HOST;
    return weight;
}

static bool place_signs(rf_model *model, rf_error *err)
{
    rf_weights *w = &model->weights;
    size_t n_bytes = model->checkpoint->n_sign_words * sizeof *model->checkpoint->signs;
    for (int stage = 0; n_bytes && stage < w->placement.n_stages; stage++) {
        rf_backend *be = backend_of(w, stage);
        w->signs[stage] = be->alloc(be, n_bytes, err);
        if (!w->signs[stage])
            return false;
        be->upload(be, w->signs[stage], model->checkpoint->signs, n_bytes);
        if (!be->finish(be, err))
            return false;
    }
    return true;
}

static bool is_in_host_block(const rf_model *model, const rf_model_tensor *tensor)
{
    const rf_placement *placement = &model->weights.placement;
    return rf_weight_part_of(tensor, placement) == RF_PART_MATRIX &&
           rf_is_host_layer(placement, &model->config, tensor->layer);
}

static bool place_matrix(rf_model *model, const rf_model_tensor *tensor, rf_error *err)
{
    rf_weights *w = &model->weights;
    rf_weight_part part = rf_weight_part_of(tensor, &w->placement);
    if (part == RF_PART_NONE || is_in_host_block(model, tensor))
        return true;
    bool is_table = part == RF_PART_EMBEDDING || part == RF_PART_TABLE;
    bool on_host = (is_table && w->placement.host) || (part == RF_PART_HEAD && w->placement.head_on_host);
    int n_stack = tensor->n_stack;
    if (part == RF_PART_EXPERTS)
        n_stack = rf_count_resident_experts(&w->placement, &model->config, tensor->layer);
    rf_neuron_view view;
    int n_on_host = rf_is_dense_ffn(tensor) ? rf_count_host_neurons(&w->placement, &model->config, tensor->layer) : 0;
    if (n_on_host)
        tensor = rf_view_neurons(&view, tensor, 0, w->layers[tensor->layer].spec.ffn_size - n_on_host);
    const rf_weight **field = field_of(w, tensor);
    *field = load_matrix(model, tensor, n_stack, on_host ? HOST : stage_of(w, tensor), err);
    return *field != NULL;
}

/* Whether the embedding is the output head too. */
static bool needs_tied_head(const rf_model *model)
{
    const rf_weights *w = &model->weights;
    return w->placement.n_layers <= 0 && !model->config.head.n_inputs &&
           !rf_model_tensors_with(&model->checkpoint->tensors, RF_TENSOR_HEAD);
}

static bool place_matrices(rf_model *model, rf_error *err)
{
    rf_weights *w = &model->weights;
    const rf_model_tensors *tensors = &model->checkpoint->tensors;
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        if (!place_matrix(model, tensor, err))
            return false;
    if (!needs_tied_head(model))
        return true;
    if (!w->placement.host || w->placement.head_on_host)
        w->head = w->embedding;
    else
        w->head =
            load_matrix(model, rf_model_tensors_with(tensors, RF_TENSOR_EMBEDDING), 1, w->placement.n_stages - 1, err);
    return w->head != NULL;
}

static void decode_vector(float *out, const rf_model_tensor *tensor)
{
    size_t n_values = rf_model_tensor_slice_values(tensor);
    for (int i = 0; i < tensor->n_stack; i++)
        rf_model_tensor_decode(tensor, i, 0, n_values, out + i * n_values);
}

static void compute_vectors(rf_computed_vectors *out, const rf_model *model)
{
    const rf_model_config *c = &model->config;
    rf_rope_frequencies(out->frequencies, c->rope_dims, c->rope_theta, &c->rope_extension,
                        &model->checkpoint->rope_scaling);
    if (c->sliding_rope_theta != 0)
        rf_rope_frequencies(out->sliding_frequencies, rf_sliding_head_dim(c), c->sliding_rope_theta,
                            &(rf_rope_extension){0}, &(rf_rope_scaling){0});
    for (int i = 0; i < rf_count_ones(c); i++)
        out->ones[i] = 1;
}

/* The mask of `n_pairs` pairs: every third one, from `axis` on. */
static uint64_t interleaved_pairs(int axis, int n_pairs)
{
    uint64_t mask = 0;
    for (int i = axis; i < RF_MIN(RF_ROPE_AXES * n_pairs, 64); i += RF_ROPE_AXES)
        mask |= UINT64_C(1) << i;
    return mask;
}

/* The vectors are in the back ends' memory, so only their addresses are used. */
static void point_to_computed_vectors(rf_weights *w, const rf_model_config *c)
{
    if (c->arch->normalises_embedding)
        w->first_norm = (rf_norm){((const rf_computed_vectors *)w->vectors[0])->ones, c->norm_eps};
    for (rf_layer *layer = w->layers; layer < w->layers + w->n_layers; layer++) {
        const rf_computed_vectors *placed = w->vectors[layer->stage];
        rf_rope rope = {c->rope_dims, c->rope_adjacent, placed->frequencies,
                        .scale = rf_rope_magnitude(&c->rope_extension)};
        rope.row_pairs = interleaved_pairs(1, c->rope_row_pairs);
        rope.col_pairs = interleaved_pairs(2, c->rope_col_pairs);
        if (layer->spec.window && c->sliding_rope_theta != 0)
            rope = (rf_rope){rf_sliding_head_dim(c), c->rope_adjacent, placed->sliding_frequencies, .scale = 1};
        if (layer->spec.has_rope)
            layer->rope = rope;
        layer->rope.offset = c->head.target_size ? 1 : 0; /* see draft/passes.c */
        if (layer->spec.has_v_norm)
            layer->v_norm = (rf_norm){placed->ones, c->norm_eps};
    }
}

/* Lays out all the vectors in `values`, and uploads them to each stage in one copy. */
static bool place_vectors(rf_model *model, float *values, size_t n_bytes, rf_error *err)
{
    rf_weights *w = &model->weights;
    const rf_model_tensors *tensors = &model->checkpoint->tensors;
    for (int stage = 0; stage < w->placement.n_stages; stage++) {
        w->vectors[stage] = backend_of(w, stage)->alloc(backend_of(w, stage), n_bytes, err);
        if (!w->vectors[stage])
            return false;
    }
    compute_vectors((rf_computed_vectors *)values, model);
    point_to_computed_vectors(w, &model->config);
    size_t at = rf_computed_vector_bytes(&model->config) / sizeof *values;
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        if (tensor->flags & RF_TENSOR_VECTOR && rf_tensor_is_placed(tensor, &w->placement)) {
            decode_vector(values + at, tensor);
            rf_model_tensor_release(tensor);
            *(const float **)field_of(w, tensor) = (const float *)w->vectors[stage_of(w, tensor)] + at;
            at += rf_tensor_vector_bytes(tensor) / sizeof *values;
        }
    for (int stage = 0; stage < w->placement.n_stages; stage++) {
        rf_backend *be = backend_of(w, stage);
        be->upload(be, w->vectors[stage], values, n_bytes);
        if (!be->finish(be, err))
            return false;
    }
    return true;
}

/* A layer's operands, without their weights. */
static rf_layer layer_without_weights(const rf_model_config *c, int layer)
{
    rf_layer_spec spec = rf_layer_spec_of(c, layer);
    rf_ffn ffn = {.activation = spec.activation, .scale = spec.residual_scale, .overwrite = spec.has_post_norms};
    rf_norm norm = {.eps = c->norm_eps}, post_norm = {.eps = c->post_norm_eps != 0 ? c->post_norm_eps : c->norm_eps};
    bool is_beside_ffn = spec.ffn == RF_FFN_DENSE_AND_EXPERTS;
    return (rf_layer){
        .spec = spec,
        .mixer_norm = norm,
        .ffn_norm = norm,
        .mixer_post_norm = post_norm,
        .ffn_post_norm = post_norm,
        .q_norm = norm,
        .k_norm = norm,
        .delta = {.n_key_heads = c->n_key_heads,
                  .n_value_heads = c->n_value_heads,
                  .key_dim = c->key_dim,
                  .value_dim = c->value_dim,
                  .conv_kernel = c->conv_kernel,
                  .tiled = c->tiled_value_heads,
                  .norm = norm},
        .out = {.scale = spec.residual_scale},
        .ffn = ffn,
        .moe = {.routed = ffn,
                .n_used = c->n_experts_used,
                .shared = ffn,
                .router_scale = is_beside_ffn ? 1 / sqrtf((float)c->hidden_size) : 0,
                .unnormalised = c->unnormalised_experts,
                .overwrite = spec.has_post_norms},
        .dense_post_norm = post_norm,
        .moe_norm = norm,
        .moe_post_norm = post_norm,
        .input_projection = {.scale = (float)M_SQRT1_2},
        .input_post_norm = post_norm,
    };
}

/* Asks the OS to read a codebook now, to avoid page faults during decoding. */
static void read_ahead(const rf_model_tensor *codebook)
{
    rf_pages_read_ahead(codebook->slices[0], rf_model_tensor_slice_bytes(codebook));
}

static bool place_draft_head(rf_model *head, const rf_model *target, rf_error *err)
{
    const rf_weights *shared = &target->weights;
    rf_weights *w = &head->weights;
    if (!rf_model_place(head, shared->be, rf_placement_of_heads(target, &shared->placement), err))
        return false;
    w->host = shared->host;
    w->embedding = w->embedding ? w->embedding : shared->embedding;
    w->head = w->head ? w->head : shared->head;
    w->final_norm = w->final_norm.weight ? w->final_norm : shared->final_norm;
    const rf_model_tensors *tensors = &head->checkpoint->tensors;
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        if (tensor->flags & (RF_TENSOR_PREDECESSORS | RF_TENSOR_SUCCESSORS))
            read_ahead(tensor);
    return true;
}

static bool owns_host_weights(const rf_model *model)
{
    return model->weights.placement.host && !model->config.head.n_inputs;
}

static bool place_weights(rf_model *model, rf_error *err)
{
    size_t n_bytes = rf_all_vector_bytes(model, &model->weights.placement);
    float *vectors = rf_alloc(n_bytes, 1, err);
    bool ok =
        vectors && place_vectors(model, vectors, n_bytes, err) && place_signs(model, err) && place_matrices(model, err);
    if (ok && owns_host_weights(model))
        return rf_host_weights_load(model, vectors, err);
    free(vectors);
    return ok;
}

bool rf_model_place(rf_model *model, rf_backend *be, rf_placement placement, rf_error *err)
{
    rf_model_park(model);
    placement = rf_placement_on(placement, be, &model->config);
    int n_layers = placement.stages[placement.n_stages - 1].end_layer;
    rf_layer *layers = rf_alloc(n_layers, sizeof *layers, err);
    if (!layers)
        return false;
    for (int i = 0; i < n_layers; i++) {
        layers[i] = layer_without_weights(&model->config, i);
        layers[i].stage = rf_stage_of_layer(&placement, i);
    }
    rf_norm norm = {.eps = model->config.norm_eps};
    model->weights = (rf_weights){be,
                                  placement,
                                  .layers = layers,
                                  .n_layers = n_layers,
                                  .final_norm = norm,
                                  .input_norm = norm,
                                  .embedding_norm = norm,
                                  .hidden_norm = norm};
    bool ok = place_weights(model, err);
    for (int kind = 0; ok && kind < RF_N_HEAD_KINDS; kind++)
        if (model->draft_heads[kind])
            ok = place_draft_head(model->draft_heads[kind], model, err);
    if (ok)
        return true;
    rf_model_park(model);
    return rf_fail_in(err, "loading %s", model->name);
}

static void free_weight(const rf_weights *w, const rf_weight *weight, int stage)
{
    rf_backend *be = backend_of(w, weight && weight->on_host ? HOST : stage);
    be->weight_free(be, (rf_weight *)weight);
}

void rf_model_park(rf_model *model)
{
    rf_weights *w = &model->weights;
    if (!w->be)
        return;
    for (int kind = 0; kind < RF_N_HEAD_KINDS; kind++)
        if (model->draft_heads[kind])
            rf_model_park(model->draft_heads[kind]);
    if (needs_tied_head(model) && w->head != w->embedding)
        free_weight(w, w->head, w->placement.n_stages - 1);
    const rf_model_tensors *tensors = &model->checkpoint->tensors;
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        if (rf_weight_part_of(tensor, &w->placement) != RF_PART_NONE && !is_in_host_block(model, tensor))
            free_weight(w, *(const rf_weight **)field_of(w, tensor), stage_of(w, tensor));
    if (owns_host_weights(model))
        rf_host_weights_free(w);
    for (int stage = 0; stage < w->placement.n_stages; stage++) {
        rf_backend *be = backend_of(w, stage);
        be->free(be, w->vectors[stage]);
        be->free(be, w->signs[stage]);
    }
    free(w->layers);
    *w = (rf_weights){0};
    rf_checkpoint_release(model->checkpoint);
}
