/* weights.c: loads a checkpoint's tensors onto a back end, and frees them again. */
#include <assert.h>
#include <math.h>

#include "base/macros.h"
#include "format/blocks.h"
#include "model/arch/arch.h"
#include "model/load/checkpoint.h"
#include "os/pages.h"

enum { VECTOR_ALIGNMENT = 256, CHUNK_VALUES = 4096 };
enum { VOCAB_MATRIX = RF_TENSOR_EMBEDDING | RF_TENSOR_HEAD, CODEBOOK = RF_TENSOR_PREDECESSORS | RF_TENSOR_SUCCESSORS };

static int placed_layers(const rf_model *model, rf_placement placement)
{
    return placement.n_layers > 0 ? RF_MIN(placement.n_layers, model->config.n_layers) : model->config.n_layers;
}

static bool is_placed(const rf_model *model, const rf_model_tensor *tensor, rf_placement placement)
{
    if (tensor->flags & CODEBOOK)
        return false;
    if (tensor->flags & RF_TENSOR_HEAD && placement.n_layers > 0)
        return false;
    return tensor->layer < placed_layers(model, placement);
}

/* If the target is quantised, its draft heads are quantised too, which halves the time of reading their weights. */
static rf_placement placement_of_heads(const rf_model *model, rf_placement placement)
{
    assert(placement.n_layers <= 0);
    const rf_model_tensors *tensors = &model->checkpoint->tensors;
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        placement.quantise = placement.quantise || rf_type_get(tensor->type)->block_values > 1;
    return placement;
}

/* The field of `weights` that points to the tensor. */
static void *field_of(rf_weights *weights, const rf_model_tensor *tensor)
{
    return (tensor->layer < 0 ? (char *)weights : (char *)&weights->layers[tensor->layer]) + tensor->offset;
}

static size_t vector_bytes(size_t n_values)
{
    return RF_ROUND_UP(n_values * sizeof(float), VECTOR_ALIGNMENT);
}

/* The vectors that come from the config and not from a tensor. They precede the others. */
typedef struct {
    float frequencies[RF_MAX_HEAD_DIM / 2], sliding_frequencies[RF_MAX_HEAD_DIM / 2];
    float ones[]; /* the weight of the norms that have none */
} computed_vectors;

static int count_ones(const rf_model_config *c)
{
    return c->arch->normalises_embedding ? RF_MAX(c->hidden_size, RF_MAX_HEAD_DIM) : RF_MAX_HEAD_DIM;
}

static size_t computed_vector_bytes(const rf_model_config *c)
{
    return vector_bytes(sizeof(computed_vectors) / sizeof(float) + count_ones(c));
}

static size_t all_vector_bytes(const rf_model *model, rf_placement placement)
{
    const rf_model_tensors *tensors = &model->checkpoint->tensors;
    size_t n_bytes = computed_vector_bytes(&model->config);
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        if (tensor->flags & RF_TENSOR_VECTOR && is_placed(model, tensor, placement))
            n_bytes += vector_bytes(tensor->n_stack * rf_model_tensor_slice_values(tensor));
    return n_bytes;
}

static size_t sign_bytes(const rf_model *model)
{
    return model->checkpoint->n_sign_words * sizeof *model->checkpoint->signs;
}

/* The matrix that the back end will be given. Its data is NULL if it must first be converted or gathered. */
static rf_matrix matrix_of(const rf_model_tensor *tensor, rf_placement placement)
{
    bool quantise = placement.quantise && !(tensor->flags & (VOCAB_MATRIX | RF_TENSOR_EXACT)) &&
                    rf_type_get(tensor->type)->block_values == 1 && tensor->n_cols % RF_BLOCK == 0;
    bool in_file = !quantise && rf_model_tensor_is_packed(tensor);
    for (int i = 1; i < tensor->n_stack; i++)
        in_file = in_file && tensor->slices[i] == tensor->slices[i - 1] + rf_model_tensor_slice_bytes(tensor);
    return (rf_matrix){.type = quantise ? RF_Q8_0 : tensor->type,
                       .n_stack = tensor->n_stack,
                       .n_rows = tensor->n_rows,
                       .n_cols = tensor->n_cols,
                       .data = in_file ? tensor->slices[0] : NULL,
                       .persistent = in_file,
                       .scales = tensor->scales,
                       .rotation = tensor->rotation};
}

size_t rf_model_bytes(const rf_model *model, rf_backend *be, rf_placement placement)
{
    const rf_model_tensors *tensors = &model->checkpoint->tensors;
    size_t n_bytes = all_vector_bytes(model, placement) + sign_bytes(model);
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        if (!(tensor->flags & RF_TENSOR_VECTOR) && is_placed(model, tensor, placement)) {
            rf_matrix matrix = matrix_of(tensor, placement);
            n_bytes += be->weight_bytes(be, &matrix);
        }
    for (int kind = 0; kind < RF_N_HEAD_KINDS; kind++)
        if (model->draft_heads[kind])
            n_bytes += rf_model_bytes(model->draft_heads[kind], be, placement_of_heads(model, placement));
    return n_bytes;
}

static void copy_slice(char *out, rf_type type, const rf_model_tensor *tensor, int slice)
{
    if (type == tensor->type) {
        rf_model_tensor_copy(tensor, slice, 0, rf_model_tensor_slice_values(tensor), out);
        return;
    }
    float chunk[CHUNK_VALUES];
    for (size_t at = 0; at < rf_model_tensor_slice_values(tensor); at += CHUNK_VALUES) {
        size_t n_values = RF_MIN(rf_model_tensor_slice_values(tensor) - at, CHUNK_VALUES);
        rf_model_tensor_decode(tensor, slice, at, n_values, chunk);
        rf_type_get(type)->encode(out + rf_type_bytes(type, at), chunk, n_values);
    }
}

static rf_weight *load_matrix(const rf_model *model, const rf_model_tensor *tensor, rf_placement placement,
                              rf_error *err)
{
    rf_backend *be = model->weights.be;
    rf_matrix matrix = matrix_of(tensor, placement);
    if (matrix.rotation.block_size)
        matrix.rotation.signs = model->weights.signs + (tensor->rotation.signs - model->checkpoint->signs);
    char *copy = NULL;
    if (!matrix.persistent) {
        size_t slice_bytes = rf_type_bytes(matrix.type, rf_model_tensor_slice_values(tensor));
        copy = rf_alloc(tensor->n_stack, slice_bytes, err);
        if (!copy)
            return NULL;
        matrix.data = copy;
        for (int i = 0; i < tensor->n_stack; i++)
            copy_slice(copy + i * slice_bytes, matrix.type, tensor, i);
    }
    rf_weight *weight = be->weight_load(be, &matrix, err);
    free(copy);
    if (weight && !weight->zero_copy)
        rf_model_tensor_release(tensor);
    return weight;
}

static bool place_signs(rf_model *model, rf_error *err)
{
    rf_weights *w = &model->weights;
    if (!sign_bytes(model))
        return true;
    w->signs = w->be->alloc(w->be, sign_bytes(model), err);
    if (!w->signs)
        return false;
    w->be->upload(w->be, w->signs, model->checkpoint->signs, sign_bytes(model));
    return w->be->finish(w->be, err);
}

static bool place_matrices(rf_model *model, rf_placement placement, rf_error *err)
{
    rf_weights *w = &model->weights;
    const rf_model_tensors *tensors = &model->checkpoint->tensors;
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++) {
        if (tensor->flags & RF_TENSOR_VECTOR || !is_placed(model, tensor, placement))
            continue;
        const rf_weight **field = field_of(w, tensor);
        *field = load_matrix(model, tensor, placement, err);
        if (!*field)
            return false;
    }
    if (placement.n_layers <= 0 && !w->head && !w->fusion)
        w->head = w->embedding;
    return true;
}

static void decode_vector(float *out, const rf_model_tensor *tensor)
{
    size_t n_values = rf_model_tensor_slice_values(tensor);
    for (int i = 0; i < tensor->n_stack; i++)
        rf_model_tensor_decode(tensor, i, 0, n_values, out + i * n_values);
}

static void compute_vectors(computed_vectors *out, const rf_model *model)
{
    const rf_model_config *c = &model->config;
    rf_rope_frequencies(out->frequencies, c->rope_dims, c->rope_theta, &c->rope_extension,
                        &model->checkpoint->rope_scaling);
    if (c->sliding_rope_theta != 0)
        rf_rope_frequencies(out->sliding_frequencies, rf_sliding_head_dim(c), c->sliding_rope_theta,
                            &(rf_rope_extension){0}, &(rf_rope_scaling){0});
    for (int i = 0; i < count_ones(c); i++)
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

/* `placed` is in the back end's memory, so only its addresses are used. */
static void point_to_computed_vectors(rf_weights *w, const rf_model_config *c, const computed_vectors *placed)
{
    rf_rope full = {c->rope_dims, c->rope_adjacent, placed->frequencies,
                    .scale = rf_rope_magnitude(&c->rope_extension)};
    full.row_pairs = interleaved_pairs(1, c->rope_row_pairs);
    full.col_pairs = interleaved_pairs(2, c->rope_col_pairs);
    rf_rope sliding = full;
    if (c->sliding_rope_theta != 0)
        sliding = (rf_rope){rf_sliding_head_dim(c), c->rope_adjacent, placed->sliding_frequencies, .scale = 1};
    rf_norm bare = {placed->ones, c->norm_eps};
    if (c->arch->normalises_embedding)
        w->first_norm = bare;
    for (rf_layer *layer = w->layers; layer < w->layers + w->n_layers; layer++) {
        if (layer->spec.has_rope)
            layer->rope = layer->spec.window ? sliding : full;
        layer->rope.offset = c->head.target_size ? 1 : 0; /* see draft/passes.c */
        if (layer->spec.has_v_norm)
            layer->v_norm = bare;
    }
}

/* Lays out all the vectors on the host, and uploads them in one copy. */
static bool place_vectors(rf_model *model, rf_placement placement, rf_error *err)
{
    rf_weights *w = &model->weights;
    const rf_model_tensors *tensors = &model->checkpoint->tensors;
    size_t n_bytes = all_vector_bytes(model, placement), at = computed_vector_bytes(&model->config);
    float *host = rf_alloc(n_bytes, 1, err);
    w->vectors = host ? w->be->alloc(w->be, n_bytes, err) : NULL;
    if (!w->vectors) {
        free(host);
        return false;
    }
    compute_vectors((computed_vectors *)host, model);
    point_to_computed_vectors(w, &model->config, w->vectors);
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        if (tensor->flags & RF_TENSOR_VECTOR && is_placed(model, tensor, placement)) {
            decode_vector(host + at / sizeof *host, tensor);
            rf_model_tensor_release(tensor);
            *(const float **)field_of(w, tensor) = (const float *)w->vectors + at / sizeof *host;
            at += vector_bytes(tensor->n_stack * rf_model_tensor_slice_values(tensor));
        }
    w->be->upload(w->be, w->vectors, host, n_bytes);
    free(host);
    return w->be->finish(w->be, err);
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

static bool place_draft_head(rf_model *head, const rf_model *target, rf_placement placement, rf_error *err)
{
    const rf_weights *shared = &target->weights;
    rf_weights *w = &head->weights;
    if (!rf_model_place(head, shared->be, placement_of_heads(target, placement), err))
        return false;
    w->embedding = w->embedding ? w->embedding : shared->embedding;
    w->head = w->head ? w->head : shared->head;
    w->final_norm = w->final_norm.weight ? w->final_norm : shared->final_norm;
    const rf_model_tensors *tensors = &head->checkpoint->tensors;
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        if (tensor->flags & CODEBOOK)
            read_ahead(tensor);
    return true;
}

bool rf_model_place(rf_model *model, rf_backend *be, rf_placement placement, rf_error *err)
{
    rf_model_park(model);
    int n_layers = placed_layers(model, placement);
    rf_layer *layers = rf_alloc(n_layers, sizeof *layers, err);
    if (!layers)
        return false;
    for (int i = 0; i < n_layers; i++)
        layers[i] = layer_without_weights(&model->config, i);
    rf_norm norm = {.eps = model->config.norm_eps};
    model->weights = (rf_weights){be,
                                  .layers = layers,
                                  .n_layers = n_layers,
                                  .final_norm = norm,
                                  .input_norm = norm,
                                  .embedding_norm = norm,
                                  .hidden_norm = norm};
    bool ok = place_vectors(model, placement, err) && place_signs(model, err) && place_matrices(model, placement, err);
    for (int kind = 0; ok && kind < RF_N_HEAD_KINDS; kind++)
        if (model->draft_heads[kind])
            ok = place_draft_head(model->draft_heads[kind], model, placement, err);
    if (ok)
        return true;
    rf_model_park(model);
    return rf_fail_in(err, "loading %s", model->name);
}

void rf_model_park(rf_model *model)
{
    rf_weights *w = &model->weights;
    if (!w->be)
        return;
    for (int kind = 0; kind < RF_N_HEAD_KINDS; kind++)
        if (model->draft_heads[kind])
            rf_model_park(model->draft_heads[kind]);
    const rf_model_tensors *tensors = &model->checkpoint->tensors;
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        if (rf_model_tensor_is_weight(tensor) && tensor->layer < w->n_layers)
            w->be->weight_free(w->be, (rf_weight *)*(const rf_weight **)field_of(w, tensor));
    w->be->free(w->be, w->vectors);
    w->be->free(w->be, w->signs);
    free(w->layers);
    *w = (rf_weights){0};
    rf_checkpoint_release(model->checkpoint);
}
