#include "model/load/matrix.h"

#include <assert.h>

#include "base/macros.h"
#include "format/blocks.h"
#include "model/arch/arch.h"

enum { ALIGNMENT = 256, CHUNK_VALUES = 4096 };
enum { VOCAB_MATRIX = RF_TENSOR_EMBEDDING | RF_TENSOR_HEAD, CODEBOOK = RF_TENSOR_PREDECESSORS | RF_TENSOR_SUCCESSORS };

bool rf_tensor_is_placed(const rf_model_tensor *tensor, const rf_placement *placement)
{
    if (tensor->flags & CODEBOOK)
        return false;
    if (tensor->flags & RF_TENSOR_HEAD && placement->n_layers > 0)
        return false;
    return tensor->layer < placement->stages[placement->n_stages - 1].end_layer;
}

#define AT(field) offsetof(rf_layer, field)

static rf_weight_part part_of_layer(size_t offset)
{
    static const size_t matrices[] = {AT(q.weight),     AT(k.weight), AT(v.weight), AT(gate.weight),
                                      AT(mixed.weight), AT(z.weight), AT(a.weight), AT(b.weight),
                                      AT(out.weight),   AT(ffn.gate), AT(ffn.up),   AT(ffn.down)};
    for (size_t i = 0; i < RF_COUNT(matrices); i++)
        if (offset == matrices[i])
            return RF_PART_MATRIX;
    bool is_routed = offset == AT(moe.routed.gate) || offset == AT(moe.routed.up) || offset == AT(moe.routed.down);
    return is_routed ? RF_PART_EXPERTS : RF_PART_REST;
}

rf_weight_part rf_weight_part_of(const rf_model_tensor *tensor, const rf_placement *placement)
{
    if (tensor->flags & RF_TENSOR_VECTOR || !rf_tensor_is_placed(tensor, placement))
        return RF_PART_NONE;
    if (tensor->layer >= 0)
        return part_of_layer(tensor->offset);
    if (tensor->flags & VOCAB_MATRIX)
        return tensor->flags & RF_TENSOR_HEAD ? RF_PART_HEAD : RF_PART_EMBEDDING;
    return tensor->offset == offsetof(rf_weights, input_table) ? RF_PART_TABLE : RF_PART_TOP;
}

bool rf_is_dense_ffn(const rf_model_tensor *tensor)
{
    size_t at = tensor->offset;
    return tensor->layer >= 0 && (at == AT(ffn.gate) || at == AT(ffn.up) || at == AT(ffn.down));
}

const rf_model_tensor *rf_view_neurons(rf_neuron_view *view, const rf_model_tensor *tensor, int first, int n_neurons)
{
    bool are_columns = tensor->offset == AT(ffn.down);
    size_t first_value = first * (are_columns ? tensor->col_step : tensor->row_step);
    *view = (rf_neuron_view){*tensor, .origin = tensor->origins[0]};
    view->origin.first_value += first_value;
    if (!rf_model_tensor_is_scaled(tensor))
        view->slice = tensor->slices[0] + rf_type_bytes(tensor->type, first_value);
    view->tensor.slices = &view->slice;
    view->tensor.origins = &view->origin;
    *(are_columns ? &view->tensor.n_cols : &view->tensor.n_rows) = n_neurons;
    return &view->tensor;
}

rf_matrix rf_matrix_of(const rf_model_tensor *tensor, int first, int n_stack, bool quantise)
{
    quantise = quantise && !(tensor->flags & (VOCAB_MATRIX | RF_TENSOR_EXACT)) &&
               rf_type_get(tensor->type)->block_values == 1 && tensor->n_cols % RF_BLOCK == 0;
    bool in_file = !quantise && rf_model_tensor_is_packed(tensor);
    for (int i = first + 1; i < first + n_stack; i++)
        in_file = in_file && tensor->slices[i] == tensor->slices[i - 1] + rf_model_tensor_slice_bytes(tensor);
    return (rf_matrix){.type = quantise ? RF_Q8_0 : tensor->type,
                       .n_stack = n_stack,
                       .n_rows = tensor->n_rows,
                       .n_cols = tensor->n_cols,
                       .data = in_file ? tensor->slices[first] : NULL,
                       .persistent = in_file,
                       .scales = tensor->scales ? tensor->scales + first : NULL,
                       .rotation = tensor->rotation};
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

bool rf_matrix_read(rf_matrix *matrix, const rf_model_tensor *tensor, int first, rf_error *err)
{
    if (matrix->persistent)
        return true;
    size_t slice_bytes = rf_type_bytes(matrix->type, rf_model_tensor_slice_values(tensor));
    char *copy = rf_alloc(matrix->n_stack, slice_bytes, err);
    for (int i = 0; copy && i < matrix->n_stack; i++)
        copy_slice(copy + i * slice_bytes, matrix->type, tensor, first + i);
    matrix->data = copy;
    return copy != NULL;
}

void rf_matrix_release(const rf_matrix *matrix, const rf_model_tensor *tensor, int first)
{
    if (!matrix->persistent)
        free((void *)matrix->data);
    for (int i = 0; i < matrix->n_stack; i++)
        rf_model_tensor_release_slice(tensor, first + i);
}

/* If the target is quantised, its draft heads are quantised too, which halves the time of reading their weights. */
rf_placement rf_placement_of_heads(const rf_model *target, const rf_placement *placement)
{
    assert(placement->n_layers <= 0);
    rf_placement of_heads = {.quantise = placement->quantise, .host = placement->host};
    const rf_model_tensors *tensors = &target->checkpoint->tensors;
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        of_heads.quantise = of_heads.quantise || rf_type_get(tensor->type)->block_values > 1;
    return of_heads;
}

int rf_count_ones(const rf_model_config *c)
{
    return c->arch->normalises_embedding ? RF_MAX(c->hidden_size, RF_MAX_HEAD_DIM) : RF_MAX_HEAD_DIM;
}

size_t rf_computed_vector_bytes(const rf_model_config *c)
{
    return RF_ROUND_UP(sizeof(rf_computed_vectors) + rf_count_ones(c) * sizeof(float), ALIGNMENT);
}

size_t rf_tensor_vector_bytes(const rf_model_tensor *tensor)
{
    return RF_ROUND_UP(tensor->n_stack * rf_model_tensor_slice_values(tensor) * sizeof(float), ALIGNMENT);
}

size_t rf_all_vector_bytes(const rf_model *model, const rf_placement *placement)
{
    const rf_model_tensors *tensors = &model->checkpoint->tensors;
    size_t n_bytes = rf_computed_vector_bytes(&model->config);
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        if (tensor->flags & RF_TENSOR_VECTOR && rf_tensor_is_placed(tensor, placement))
            n_bytes += rf_tensor_vector_bytes(tensor);
    return n_bytes;
}

static size_t *size_of_part(rf_weight_sizes *sizes, rf_weight_part part, int layer)
{
    switch (part) {
    case RF_PART_EMBEDDING:
        return &sizes->embedding;
    case RF_PART_TABLE:
        return &sizes->tables;
    case RF_PART_HEAD:
        return &sizes->head;
    case RF_PART_MATRIX:
        return &sizes->layers[layer].matrices;
    case RF_PART_EXPERTS:
        return &sizes->layers[layer].expert;
    case RF_PART_REST:
        return &sizes->layers[layer].rest;
    default:
        return &sizes->first;
    }
}

static void add_draft_head(rf_weight_sizes *sizes, const rf_model *head, rf_backend *be, rf_placement placement)
{
    rf_weight_sizes own;
    placement.host = NULL;
    placement = rf_placement_on(placement, be, &head->config);
    rf_model_weight_sizes(&own, head, be, placement);
    sizes->tables += own.embedding;
    sizes->last += rf_stage_weight_bytes(&own, &head->config, &placement, 0) - own.embedding;
}

void rf_model_weight_sizes(rf_weight_sizes *sizes, const rf_model *model, rf_backend *be, rf_placement placement)
{
    placement = rf_placement_on((rf_placement){placement.n_layers, .quantise = placement.quantise}, be, &model->config);
    memset(sizes, 0, sizeof *sizes);
    sizes->vectors = rf_all_vector_bytes(model, &placement) + model->checkpoint->n_sign_words * sizeof(uint32_t);
    sizes->has_rotations = model->checkpoint->n_sign_words > 0;
    sizes->can_stream = be->weight_stream != NULL;
    const rf_model_tensors *tensors = &model->checkpoint->tensors;
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++) {
        rf_weight_part part = rf_weight_part_of(tensor, &placement);
        if (part == RF_PART_NONE)
            continue;
        rf_matrix matrix = rf_matrix_of(tensor, 0, tensor->n_stack, placement.quantise);
        size_t n_bytes = be->weight_bytes(be, &matrix);
        *size_of_part(sizes, part, tensor->layer) +=
            part == RF_PART_EXPERTS ? RF_CEIL_DIV(n_bytes, matrix.n_stack) : n_bytes;
        if (rf_is_dense_ffn(tensor))
            sizes->layers[tensor->layer].ffn += n_bytes;
        if (part == RF_PART_MATRIX || part == RF_PART_EXPERTS)
            sizes->can_stream &= rf_cpu_has_strips(matrix.type);
    }
    for (int kind = 0; kind < RF_N_HEAD_KINDS; kind++)
        if (model->draft_heads[kind])
            add_draft_head(sizes, model->draft_heads[kind], be, rf_placement_of_heads(model, &placement));
}

size_t rf_model_bytes(const rf_model *model, rf_backend *be, rf_placement placement)
{
    rf_weight_sizes sizes;
    placement = rf_placement_on(placement, be, &model->config);
    rf_model_weight_sizes(&sizes, model, be, placement);
    return rf_stage_weight_bytes(&sizes, &model->config, &placement, placement.n_stages - 1);
}

rf_stream_sizes rf_model_stream_sizes(const rf_model *model, rf_backend *be, rf_placement placement)
{
    if (!placement.host)
        return (rf_stream_sizes){0};
    rf_weight_sizes on_gpu, on_host;
    rf_model_weight_sizes(&on_gpu, model, be, placement);
    rf_model_weight_sizes(&on_host, model, placement.host, placement);
    return rf_stream_sizes_of(&on_gpu, &on_host, &model->config, &placement);
}
