/* host_weights.c: loads the host's blocks, and streams them. */
#include "model/host_weights.h"

#include <assert.h>

#include "base/log.h"
#include "model/load/matrix.h"

enum {
    ALIGNMENT = 512,
    /* Streaming a matrix takes about as long as the CPU takes to multiply so many rows by it. */
    BREAK_EVEN_ROWS = 12,
};

/* Loading */

static bool belongs_to(const rf_host_block *block, const rf_model_tensor *tensor, const rf_placement *placement)
{
    if (tensor->layer != block->layer)
        return false;
    if (block->kind == RF_HOST_NEURONS)
        return rf_is_dense_ffn(tensor);
    return rf_weight_part_of(tensor, placement) == (block->kind == RF_HOST_EXPERTS ? RF_PART_EXPERTS : RF_PART_MATRIX);
}

/* The host's share of one of the block's tensors. */
typedef struct {
    rf_neuron_view view;
    const rf_model_tensor *tensor;
    rf_matrix matrix;
} share;

static void find_share(share *s, const rf_weights *w, const rf_host_block *block, int matrix)
{
    s->tensor = block->matrices[matrix].tensor;
    int first_neuron = w->layers[block->layer].spec.ffn_size - block->n_neurons;
    if (block->n_neurons)
        s->tensor = rf_view_neurons(&s->view, s->tensor, first_neuron, block->n_neurons);
    s->matrix =
        rf_matrix_of(s->tensor, block->n_resident, s->tensor->n_stack - block->n_resident, w->placement.quantise);
}

const rf_weight **rf_host_block_field(const rf_host_block *block, int matrix, rf_layer *layer)
{
    return (const rf_weight **)((char *)layer + block->matrices[matrix].tensor->offset);
}

rf_layer rf_layer_with_block(const rf_layer *layer, rf_host_block_kind kind)
{
    const rf_host_block *block = layer->host_blocks[kind];
    rf_layer copy = *layer;
    for (int i = 0; i < block->n_matrices; i++)
        *rf_host_block_field(block, i, &copy) = block->matrices[i].weight;
    return copy;
}

static bool load_block(rf_model *model, rf_host_block *block, rf_error *err)
{
    rf_weights *w = &model->weights;
    rf_backend *cpu = w->host->cpu;
    share s;
    size_t offsets[RF_MAX_BLOCK_MATRICES] = {0};
    const rf_model_tensors *tensors = &model->checkpoint->tensors;
    for (const rf_model_tensor *tensor = tensors->items; tensor < RF_END(tensors); tensor++)
        if (belongs_to(block, tensor, &w->placement)) {
            int i = block->n_matrices++;
            block->matrices[i].tensor = tensor;
            find_share(&s, w, block, i);
            offsets[i] = block->n_bytes;
            block->n_bytes += RF_ROUND_UP(cpu->weight_bytes(cpu, &s.matrix), ALIGNMENT);
        }
    block->memory = cpu->alloc(cpu, block->n_bytes, err);
    if (!block->memory)
        return false;
    for (int i = 0; i < block->n_matrices; i++) {
        find_share(&s, w, block, i);
        if (!rf_matrix_read(&s.matrix, s.tensor, block->n_resident, err))
            return false;
        rf_weight *weight = rf_cpu_weight_load_at(cpu, block->memory + offsets[i], &s.matrix, err);
        rf_matrix_release(&s.matrix, s.tensor, block->n_resident);
        if (!weight)
            return false;
        weight->on_host = true;
        block->matrices[i].weight = weight;
        if (block->kind == RF_HOST_MATRICES)
            *rf_host_block_field(block, i, &w->layers[block->layer]) = weight;
    }
    return true;
}

static bool add_block(rf_model *model, int layer, rf_host_block_kind kind, int n_resident, rf_error *err)
{
    rf_weights *w = &model->weights;
    rf_host_block *block = &w->host->blocks[w->host->n_blocks++];
    block->kind = kind;
    block->layer = layer;
    block->n_resident = n_resident;
    block->n_neurons = kind == RF_HOST_NEURONS ? rf_count_host_neurons(&w->placement, &model->config, layer) : 0;
    for (int expert = 0; expert < model->config.n_experts; expert++)
        block->positions[expert] = expert;
    w->layers[layer].host_blocks[kind] = block;
    return load_block(model, block, err);
}

static rf_backend *gpu_of(const rf_weights *w, const rf_host_block *block)
{
    return w->placement.stages[w->layers[block->layer].stage].be;
}

static void pin_blocks(const rf_weights *w)
{
    rf_error why;
    for (rf_host_block *block = w->host->blocks; block < w->host->blocks + w->host->n_blocks; block++) {
        rf_backend *gpu = gpu_of(w, block);
        /* Small blocks may share a page, which can be pinned only once. */
        if (!gpu->pin || !w->host->stream_sizes.arrived[block->kind] || block->n_bytes < RF_MIB)
            continue;
        block->is_pinned = gpu->pin(gpu, block->memory, block->n_bytes, &why);
        if (!block->is_pinned) {
            rf_warn("long prompts will be read more slowly: %s", why.message);
            return;
        }
    }
}

bool rf_host_weights_load(rf_model *model, float *vectors, rf_error *err)
{
    rf_weights *w = &model->weights;
    const rf_model_config *config = &model->config;
    w->host = rf_alloc(1, sizeof *w->host, err);
    if (!w->host) {
        free(vectors);
        return false;
    }
    *w->host = (rf_host_weights){w->placement.host, vectors, model->checkpoint->signs,
                                 .stream_sizes = rf_model_stream_sizes(model, w->be, w->placement)};
    w->host->blocks = rf_alloc((size_t)w->n_layers * RF_N_HOST_KINDS, sizeof *w->host->blocks, err);
    if (!w->host->blocks)
        return false;
    for (int layer = 0; layer < w->n_layers; layer++) {
        int n_resident = rf_count_resident_experts(&w->placement, config, layer);
        if (rf_is_host_layer(&w->placement, config, layer) && !add_block(model, layer, RF_HOST_MATRICES, 0, err))
            return false;
        if (rf_count_host_neurons(&w->placement, config, layer) && !add_block(model, layer, RF_HOST_NEURONS, 0, err))
            return false;
        bool splits_experts = w->layers[layer].moe.router && n_resident < config->n_experts;
        if (splits_experts && !add_block(model, layer, RF_HOST_EXPERTS, n_resident, err))
            return false;
    }
    pin_blocks(w);
    return true;
}

void rf_host_weights_free(rf_weights *w)
{
    rf_host_weights *host = w->host;
    if (!host)
        return;
    for (int b = 0; b < host->n_blocks; b++) {
        rf_host_block *block = &host->blocks[b];
        if (block->is_pinned)
            gpu_of(w, block)->unpin(gpu_of(w, block), block->memory);
        for (int i = 0; i < block->n_matrices; i++)
            host->cpu->weight_free(host->cpu, block->matrices[i].weight);
        host->cpu->free(host->cpu, block->memory);
    }
    host->cpu->trim(host->cpu);
    free(host->blocks);
    free(host->vectors);
    free(host->rows.items);
    free(host);
}

float *rf_host_vector(const rf_weights *w, int stage, const float *vector)
{
    return vector ? w->host->vectors + (vector - (const float *)w->vectors[stage]) : NULL;
}

/* Streaming */

rf_stage_pass rf_stage_pass_start(const rf_weights *weights, int stage)
{
    return (rf_stage_pass){weights, stage, .be = weights->placement.stages[stage].be};
}

static char *bump_bytes(rf_bump *from, size_t n_bytes)
{
    return (char *)rf_bump_alloc(from, (int)RF_CEIL_DIV(n_bytes, ALIGNMENT), ALIGNMENT / sizeof(float)).data;
}

void rf_stage_pass_lay_out(rf_stage_pass *pass, rf_bump *from, const rf_stream_sizes *sizes,
                           const rf_model_config *config, int n_rows)
{
    size_t arrived = 0, unpacked = 0;
    for (rf_host_block_kind kind = 0; kind < RF_N_HOST_KINDS; kind++) {
        bool is_long = n_rows > RF_EXACT_ROWS;
        if (kind == RF_HOST_EXPERTS)
            is_long &= n_rows * config->n_experts_used > BREAK_EVEN_ROWS * config->n_experts;
        pass->streams[kind] = is_long && sizes->arrived[kind];
        arrived = RF_MAX(arrived, pass->streams[kind] ? sizes->arrived[kind] : 0);
        unpacked = RF_MAX(unpacked, pass->streams[kind] ? sizes->unpacked[kind] : 0);
    }
    pass->arrived = bump_bytes(from, arrived);
    pass->unpacked = bump_bytes(from, unpacked);
    pass->exchange = rf_bump_rest(from);
    if (sizes->is_used[RF_HOST_NEURONS])
        rf_bump_alloc(from, n_rows, config->hidden_size);
    if (sizes->is_used[RF_HOST_EXPERTS]) {
        rf_bump_alloc(from, n_rows, 2 * config->n_experts_used);
        rf_bump_alloc(from, n_rows, pass->streams[RF_HOST_EXPERTS] ? 0 : config->hidden_size);
    }
}

static void prefetch(rf_stage_pass *pass, const rf_host_block *block)
{
    rf_backend *be = pass->be;
    assert(block->n_bytes <= pass->weights->host->stream_sizes.arrived[block->kind]);
    (be->prefetch ? be->prefetch : be->upload)(be, pass->arrived, block->memory, block->n_bytes);
    pass->prefetched = block;
}

static void prefetch_next(rf_stage_pass *pass, const rf_host_block *block)
{
    const rf_weights *w = pass->weights;
    for (block++; block < w->host->blocks + w->host->n_blocks; block++) {
        if (block->layer >= w->n_layers || w->layers[block->layer].stage != pass->stage)
            return;
        if (pass->streams[block->kind]) {
            prefetch(pass, block);
            return;
        }
    }
}

/* One of the block's matrices, as it will have arrived. */
static rf_strips arrived_strips(const rf_stage_pass *pass, const rf_host_block *block, int matrix,
                                const uint32_t *host_signs)
{
    rf_strips strips = rf_cpu_strips(block->matrices[matrix].weight);
    rf_rotation *rotation = &strips.matrix.rotation;
    strips.matrix.data = pass->arrived + ((const char *)strips.matrix.data - block->memory);
    if (rotation->block_size)
        rotation->signs = pass->weights->signs[pass->stage] + (rotation->signs - host_signs);
    return strips;
}

/* Unpacking frees `arrived`, so the next block's copy runs beside this block's matmuls. */
bool rf_stream_block(rf_stage_pass *pass, const rf_host_block *block, rf_layer *layer)
{
    if (!block || !pass->streams[block->kind])
        return false;
    rf_backend *be = pass->be;
    rf_host_weights *host = pass->weights->host;
    if (pass->prefetched != block)
        prefetch(pass, block);
    rf_weight *streamed[RF_MAX_BLOCK_MATRICES];
    char *memory = pass->unpacked;
    for (int i = 0; i < block->n_matrices; i++) {
        const rf_weight *resident = block->n_resident ? *rf_host_block_field(block, i, layer) : NULL;
        rf_strips strips = arrived_strips(pass, block, i, host->signs);
        streamed[i] = be->weight_stream(be, memory, resident, &strips, &host->error);
        if (!streamed[i]) {
            while (i-- > 0)
                be->weight_free(be, streamed[i]);
            return false;
        }
        strips.matrix.n_stack += block->n_resident;
        memory += RF_ROUND_UP(be->weight_bytes(be, &strips.matrix), ALIGNMENT);
    }
    assert((size_t)(memory - pass->unpacked) <= host->stream_sizes.unpacked[block->kind]);
    for (int i = 0; i < block->n_matrices; i++)
        *rf_host_block_field(block, i, layer) = streamed[i];
    prefetch_next(pass, block);
    return true;
}

void rf_release_streamed(const rf_stage_pass *pass, const rf_host_block *block, rf_layer *layer)
{
    for (int i = 0; i < block->n_matrices; i++)
        pass->be->weight_free(pass->be, (rf_weight *)*rf_host_block_field(block, i, layer));
}
