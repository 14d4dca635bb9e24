#include "model/placement.h"

#include <assert.h>
#include <string.h>

#include "base/macros.h"

enum { LARGEST_BLOCK = 256 }; /* values, in a quantisation block or a row of a GPU's tile */

rf_placement rf_placement_on(rf_placement placement, rf_backend *be, const rf_model_config *config)
{
    if (!placement.n_stages) {
        int n_layers = placement.n_layers > 0 ? RF_MIN(placement.n_layers, config->n_layers) : config->n_layers;
        placement.stages[placement.n_stages++] = (rf_stage){be, n_layers};
    }
    assert(placement.stages[placement.n_stages - 1].be == be);
    assert(placement.host || (placement.n_stages == 1 && !rf_has_host_matrices(&placement)));
    return placement;
}

int rf_stage_of_layer(const rf_placement *placement, int layer)
{
    int stage = 0;
    while (stage + 1 < placement->n_stages && layer >= placement->stages[stage].end_layer)
        stage++;
    return stage;
}

/* Even spacing gives each host layer's copy as many resident layers as possible to hide behind. */
bool rf_is_host_layer(const rf_placement *placement, const rf_model_config *config, int layer)
{
    int n_host = placement->n_host_layers;
    return (layer + 1) * n_host / config->n_layers > layer * n_host / config->n_layers;
}

/* At least one stays, so that the GPU's `experts`, which also runs the shared expert, always has a stack. */
int rf_count_resident_experts(const rf_placement *placement, const rf_model_config *config, int layer)
{
    bool keeps_one = layer < placement->n_host_moe_layers || rf_is_host_layer(placement, config, layer);
    return keeps_one ? RF_MIN(config->n_experts, 1) : config->n_experts - placement->n_host_experts;
}

/* The split falls between quantisation blocks, whose size is a power of two that divides the FFN's. */
int rf_count_host_neurons(const rf_placement *placement, const rf_model_config *config, int layer)
{
    if (!placement->n_host_ffn_parts || config->n_experts || rf_is_host_layer(placement, config, layer))
        return 0;
    int n_neurons = rf_layer_spec_of(config, layer).ffn_size, unit = RF_MIN(n_neurons & -n_neurons, LARGEST_BLOCK);
    int n_resident = (int)((int64_t)n_neurons * (RF_FFN_PARTS - placement->n_host_ffn_parts) / RF_FFN_PARTS);
    return n_neurons - RF_MAX(n_resident / unit * unit, unit);
}

static size_t neuron_bytes(const rf_weight_sizes *sizes, const rf_model_config *config, int layer, int n_neurons)
{
    return n_neurons ? sizes->layers[layer].ffn * n_neurons / rf_layer_spec_of(config, layer).ffn_size : 0;
}

static size_t count_matrix_values(const rf_model_config *c, const rf_layer_spec *spec)
{
    size_t n_rows = spec->ffn == RF_FFN_EXPERTS ? 0 : 3 * (size_t)spec->ffn_size;
    if (spec->mixer == RF_MIXER_DELTA_NET)
        n_rows += rf_delta_channels(c) + 2 * (size_t)c->n_value_heads * (c->value_dim + 1);
    else
        n_rows += rf_query_size(spec) + (spec->n_heads + (spec->shares_kv ? 0 : 2 * spec->n_kv_heads)) * spec->head_dim;
    return n_rows * c->hidden_size;
}

/* It assumes that every value takes the same space, and that the output head is a matrix of its own. */
void rf_weight_sizes_estimate(rf_weight_sizes *sizes, const rf_model_config *c, size_t n_bytes, bool has_mtp)
{
    size_t D = c->hidden_size, expert = 3 * D * c->expert_size, table = c->n_vocab * D;
    size_t inputs = (size_t)c->n_vocab * rf_all_layer_inputs(c), n_values = 2 * table + inputs, n_in_layer = 0;
    memset(sizes, 0, sizeof *sizes);
    for (int layer = 0; layer < c->n_layers; layer++) {
        rf_layer_spec spec = rf_layer_spec_of(c, layer);
        sizes->layers[layer].matrices = count_matrix_values(c, &spec);
        sizes->layers[layer].rest = D * (c->n_experts + (spec.ffn == RF_FFN_EXPERTS ? 3 * spec.ffn_size : 0));
        n_in_layer = sizes->layers[layer].matrices + sizes->layers[layer].rest + expert * c->n_experts;
        n_values += n_in_layer;
    }
    size_t mtp = has_mtp ? n_in_layer + 2 * D * D : 0;
    double value_bytes = (double)n_bytes / (double)(n_values + mtp);
    sizes->embedding = sizes->head = (size_t)(value_bytes * (double)table);
    sizes->tables = (size_t)(value_bytes * (double)inputs);
    sizes->last = (size_t)(value_bytes * (double)mtp);
    sizes->can_stream = true;
    for (int layer = 0; layer < c->n_layers; layer++) {
        sizes->layers[layer].matrices = (size_t)(value_bytes * (double)sizes->layers[layer].matrices);
        sizes->layers[layer].rest = (size_t)(value_bytes * (double)sizes->layers[layer].rest);
        sizes->layers[layer].ffn = c->n_experts ? 0 : (size_t)(value_bytes * 3 * (double)D * c->ffn_size);
        sizes->layers[layer].expert = (size_t)(value_bytes * (double)expert);
    }
}

size_t rf_layer_weight_bytes(const rf_weight_sizes *sizes, const rf_model_config *config, const rf_placement *placement,
                             int layer)
{
    size_t n_bytes = sizes->layers[layer].rest;
    n_bytes += sizes->layers[layer].expert * rf_count_resident_experts(placement, config, layer);
    if (rf_is_host_layer(placement, config, layer))
        return n_bytes;
    size_t on_host = neuron_bytes(sizes, config, layer, rf_count_host_neurons(placement, config, layer));
    return n_bytes + sizes->layers[layer].matrices - on_host;
}

static size_t head_bytes(const rf_weight_sizes *sizes)
{
    return sizes->head ? sizes->head : sizes->embedding;
}

size_t rf_stage_weight_bytes(const rf_weight_sizes *sizes, const rf_model_config *config, const rf_placement *placement,
                             int stage)
{
    size_t n_bytes = sizes->vectors + (stage == 0 ? sizes->first : 0);
    for (int layer = stage ? placement->stages[stage - 1].end_layer : 0; layer < placement->stages[stage].end_layer;
         layer++)
        n_bytes += rf_layer_weight_bytes(sizes, config, placement, layer);
    if (stage + 1 < placement->n_stages)
        return n_bytes;
    if (!placement->host)
        return n_bytes + sizes->last + sizes->embedding + sizes->head + sizes->tables;
    return n_bytes + sizes->last + (placement->head_on_host ? 0 : head_bytes(sizes));
}

static size_t block_bytes(const rf_weight_sizes *sizes, const rf_model_config *config, const rf_placement *placement,
                          int layer, rf_host_block_kind kind)
{
    if (kind == RF_HOST_EXPERTS)
        return sizes->layers[layer].expert * (config->n_experts - rf_count_resident_experts(placement, config, layer));
    if (kind == RF_HOST_NEURONS)
        return neuron_bytes(sizes, config, layer, rf_count_host_neurons(placement, config, layer));
    return rf_is_host_layer(placement, config, layer) ? sizes->layers[layer].matrices : 0;
}

size_t rf_host_weight_bytes(const rf_weight_sizes *sizes, const rf_model_config *config, const rf_placement *placement)
{
    if (!placement->host)
        return 0;
    size_t n_bytes = sizes->vectors + sizes->embedding + sizes->tables + (placement->head_on_host ? sizes->head : 0);
    for (int layer = 0; layer < config->n_layers; layer++)
        for (rf_host_block_kind kind = 0; kind < RF_N_HOST_KINDS; kind++)
            n_bytes += block_bytes(sizes, config, placement, layer, kind);
    return n_bytes;
}

rf_token_traffic rf_token_traffic_of(const rf_weight_sizes *sizes, const rf_model_config *config,
                                     const rf_placement *placement)
{
    double used_share = config->n_experts ? (double)config->n_experts_used / config->n_experts : 0;
    double all = (double)head_bytes(sizes), on_host = placement->head_on_host ? all : 0;
    for (int layer = 0; layer < config->n_layers; layer++) {
        all += (double)(sizes->layers[layer].matrices + sizes->layers[layer].rest +
                        sizes->layers[layer].expert * config->n_experts_used);
        for (rf_host_block_kind kind = 0; kind < RF_N_HOST_KINDS; kind++)
            on_host +=
                (double)block_bytes(sizes, config, placement, layer, kind) * (kind == RF_HOST_EXPERTS ? used_share : 1);
    }
    return (rf_token_traffic){all - on_host, on_host};
}

rf_stream_sizes rf_stream_sizes_of(const rf_weight_sizes *on_gpu, const rf_weight_sizes *on_host,
                                   const rf_model_config *config, const rf_placement *placement)
{
    enum { PADDING_BYTES = 16 << 10 }; /* each of a block's matrices is aligned */
    rf_stream_sizes most = {0};
    for (int layer = 0; layer < config->n_layers; layer++)
        for (rf_host_block_kind kind = 0; kind < RF_N_HOST_KINDS; kind++) {
            size_t arrived = block_bytes(on_host, config, placement, layer, kind);
            most.is_used[kind] |= arrived > 0;
            if (!arrived || !on_gpu->can_stream)
                continue;
            size_t unpacked = on_gpu->layers[layer].matrices;
            if (kind == RF_HOST_EXPERTS)
                unpacked = on_gpu->layers[layer].expert * config->n_experts;
            if (kind == RF_HOST_NEURONS) { /* each side pads its share */
                int n_padded = rf_count_host_neurons(placement, config, layer) + LARGEST_BLOCK;
                arrived = neuron_bytes(on_host, config, layer, n_padded);
                unpacked = neuron_bytes(on_gpu, config, layer, n_padded);
            }
            most.arrived[kind] = RF_MAX(most.arrived[kind], arrived + PADDING_BYTES);
            most.unpacked[kind] = RF_MAX(most.unpacked[kind], unpacked + PADDING_BYTES);
        }
    return most;
}
