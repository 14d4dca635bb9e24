/* host_experts.c: runs a layer's split experts, and keeps the most used ones resident. */
#include <math.h>

#include "base/log.h"
#include "model/host_weights.h"
#include "model/load/matrix.h"
#include "os/clock.h"

enum {
    COUNTED_ROWS = 256,     /* of a step, its last: a reply resembles the end of its prompt more than the rest */
    REMEMBERED_ROWS = 8192, /* when a layer has counted so many, its counts are halved */
    N_MATRICES = 3,
};

/* A step's routing and rows, laid out alike on the GPU and on the host so that they cross in one copy. */
typedef struct {
    rf_expert_choices chosen;
    rf_tensor rows;
    size_t n_floats;
} exchange;

static exchange lay_out_exchange(float *memory, int n_pairs, int n_rows, int n_cols)
{
    rf_bump from = {memory, 0};
    float *choices = rf_bump_alloc(&from, 2, n_pairs).data;
    exchange e = {.chosen = {(int32_t *)choices, choices ? choices + n_pairs : NULL}};
    e.rows = rf_bump_alloc(&from, n_rows, n_cols);
    e.n_floats = from.n_floats;
    return e;
}

/* Counts the choices, and turns the experts' numbers into positions. After a failure of the GPU they are arbitrary. */
static void note_choices(rf_host_block *block, const rf_moe *moe, int32_t *experts, int n_pairs)
{
    for (int i = 0; i < n_pairs; i++) {
        uint32_t expert = (uint32_t)experts[i] % moe->router->n_rows;
        if (n_pairs - i <= COUNTED_ROWS * moe->n_used)
            block->uses[expert]++;
        experts[i] = block->positions[expert];
    }
}

/* Moves the choices of the host's experts from `resident` to `on_host`, and returns whether there are any. */
static bool divide_choices(rf_expert_choices resident, rf_expert_choices on_host, int n_pairs, int n_resident)
{
    bool has_any = false;
    for (int i = 0; i < n_pairs; i++) {
        bool is_resident = resident.experts[i] < n_resident;
        on_host.experts[i] = is_resident ? 0 : resident.experts[i] - n_resident;
        on_host.factors[i] = is_resident ? 0 : resident.factors[i];
        if (!is_resident) {
            resident.experts[i] = 0;
            resident.factors[i] = 0;
            has_any = true;
        }
    }
    return has_any;
}

static const float *host_biases(const rf_stage_pass *pass, const float *biases, int n_resident, const rf_weight *stack)
{
    return biases ? rf_host_vector(pass->weights, pass->stage, biases) + (size_t)n_resident * stack->n_rows : NULL;
}

/* The host's share as an operand. It stores its result. */
static rf_moe host_share(const rf_stage_pass *pass, const rf_layer *layer, rf_expert_choices chosen)
{
    const rf_host_block *block = layer->host_blocks[RF_HOST_EXPERTS];
    rf_layer copy = rf_layer_with_block(layer, RF_HOST_EXPERTS);
    const rf_moe *moe = &copy.moe;
    return (rf_moe){
        .routed = moe->routed,
        .n_used = moe->n_used,
        .gate_bias = host_biases(pass, moe->gate_bias, block->n_resident, moe->routed.gate),
        .up_bias = host_biases(pass, moe->up_bias, block->n_resident, moe->routed.up),
        .down_bias = host_biases(pass, moe->down_bias, block->n_resident, moe->routed.down),
        .overwrite = true,
        .given = chosen,
    };
}

/* The routing is uploaded before the block is streamed, since it would otherwise queue behind the next block's copy. */
static void run_streamed(rf_stage_pass *pass, rf_tensor x, rf_tensor h, rf_norm norm, const rf_layer *layer,
                         rf_expert_choices chosen)
{
    const rf_host_block *block = layer->host_blocks[RF_HOST_EXPERTS];
    rf_layer streamed = *layer;
    streamed.moe.given = chosen;
    if (!rf_stream_block(pass, block, &streamed))
        return;
    pass->be->experts(pass->be, x, h, norm, &streamed.moe);
    rf_release_streamed(pass, block, &streamed);
}

void rf_stage_experts(rf_stage_pass *pass, rf_tensor x, rf_tensor h, rf_norm norm, const rf_layer *layer)
{
    rf_backend *be = pass->be;
    rf_host_block *block = layer->host_blocks[RF_HOST_EXPERTS];
    if (!block) {
        be->experts(be, x, h, norm, &layer->moe);
        return;
    }
    rf_host_weights *host = pass->weights->host;
    bool streams = pass->streams[RF_HOST_EXPERTS];
    int n_pairs = h.n_rows * layer->moe.n_used, n_rows = streams ? 0 : h.n_rows;
    exchange gpu = lay_out_exchange(pass->exchange, n_pairs, n_rows, h.n_cols);
    float *memory = rf_host_rows(host, 2 * gpu.n_floats);
    if (!memory)
        return;
    exchange in = lay_out_exchange(memory, n_pairs, n_rows, h.n_cols);
    exchange out = lay_out_exchange(memory + gpu.n_floats, n_pairs, n_rows, h.n_cols);

    if (!streams)
        be->copy(be, gpu.rows.data, h.data, rf_bytes_of(h));
    be->route(be, gpu.chosen, h, norm, &layer->moe);
    be->download(be, memory, pass->exchange, gpu.n_floats * sizeof(float));
    note_choices(block, &layer->moe, in.chosen.experts, n_pairs);
    bool host_has_share = !streams && divide_choices(in.chosen, out.chosen, n_pairs, block->n_resident);
    be->upload(be, pass->exchange, memory, 2 * (size_t)n_pairs * sizeof(float));
    if (streams) {
        run_streamed(pass, x, h, norm, layer, gpu.chosen);
        return;
    }

    /* The GPU's share is only queued here, so it runs while the CPU computes its own. */
    rf_moe moe = layer->moe;
    moe.given = gpu.chosen;
    be->experts(be, x, h, norm, &moe);
    if (!host_has_share)
        return;
    moe = host_share(pass, layer, out.chosen);
    norm.weight = rf_host_vector(pass->weights, pass->stage, norm.weight);
    host->cpu->experts(host->cpu, out.rows, in.rows, norm, &moe);
    be->upload(be, gpu.rows.data, out.rows.data, rf_bytes_of(out.rows));
    be->add(be, x, gpu.rows, (rf_norm){0}, NULL);
}

/* Rebalancing */

typedef struct {
    int promoted, demoted;
} expert_swap;

/* Counts of evenly chosen experts differ by about the root of their sum, so a few times that is asked for. */
static bool find_swap(const rf_host_block *block, int n_experts, expert_swap *swap)
{
    float most = -1, least = INFINITY;
    for (int expert = 0; expert < n_experts; expert++) {
        bool is_resident = block->positions[expert] < block->n_resident;
        if (is_resident && block->uses[expert] < least) {
            least = block->uses[expert];
            swap->demoted = expert;
        } else if (!is_resident && block->uses[expert] > most) {
            most = block->uses[expert];
            swap->promoted = expert;
        }
    }
    return most - least > 3 * sqrtf(most + least);
}

/* Exchanges two positions' rows of biases, on the host and on the GPU. */
static void swap_biases(const rf_stage_pass *pass, const float *biases, size_t n_cols, int first, int second)
{
    float *copy = rf_host_vector(pass->weights, pass->stage, biases);
    if (!copy)
        return;
    for (size_t i = 0; i < n_cols; i++) {
        float value = copy[first * n_cols + i];
        copy[first * n_cols + i] = copy[second * n_cols + i];
        copy[second * n_cols + i] = value;
    }
    pass->be->upload(pass->be, (float *)biases + first * n_cols, copy + first * n_cols, n_cols * sizeof *copy);
    pass->be->upload(pass->be, (float *)biases + second * n_cols, copy + second * n_cols, n_cols * sizeof *copy);
}

static bool write_resident(const rf_stage_pass *pass, const rf_host_block *block, int position,
                           const rf_matrix *matrices, rf_error *err)
{
    rf_layer *layer = &pass->weights->layers[block->layer];
    for (int i = 0; i < N_MATRICES; i++)
        pass->be->weight_write(pass->be, (rf_weight *)*rf_host_block_field(block, i, layer), position, &matrices[i]);
    return pass->be->finish(pass->be, err);
}

/* The GPU is written first, since only that can fail. If it cannot be undone either, the model is no longer whole. */
static bool write_swap(const rf_weights *w, rf_host_block *block, expert_swap swap, const rf_matrix *promoted,
                       const rf_matrix *demoted, rf_error *err)
{
    const rf_moe *moe = &w->layers[block->layer].moe;
    rf_stage_pass pass = rf_stage_pass_start(w, w->layers[block->layer].stage);
    int on_gpu = block->positions[swap.demoted], on_host = block->positions[swap.promoted];
    if (!write_resident(&pass, block, on_gpu, promoted, err)) {
        pass.be->is_lost |= !write_resident(&pass, block, on_gpu, demoted, &(rf_error){0});
        return false;
    }
    for (int i = 0; i < N_MATRICES; i++)
        w->host->cpu->weight_write(w->host->cpu, block->matrices[i].weight, on_host - block->n_resident, &demoted[i]);
    swap_biases(&pass, moe->gate_bias, moe->routed.gate->n_rows, on_gpu, on_host);
    swap_biases(&pass, moe->up_bias, moe->routed.up->n_rows, on_gpu, on_host);
    swap_biases(&pass, moe->down_bias, moe->routed.down->n_rows, on_gpu, on_host);
    block->positions[swap.promoted] = on_gpu;
    block->positions[swap.demoted] = on_host;
    return true;
}

/* Both experts are read from the model's file again. */
static bool swap_experts(const rf_weights *w, rf_host_block *block, expert_swap swap, rf_error *err)
{
    rf_matrix matrices[2][N_MATRICES];
    int experts[2] = {swap.promoted, swap.demoted};
    bool ok = true;
    for (int side = 0; side < 2; side++)
        for (int i = 0; i < N_MATRICES; i++) {
            matrices[side][i] = rf_matrix_of(block->matrices[i].tensor, experts[side], 1, w->placement.quantise);
            ok = ok && rf_matrix_read(&matrices[side][i], block->matrices[i].tensor, experts[side], err);
        }
    ok = ok && write_swap(w, block, swap, matrices[0], matrices[1], err);
    for (int side = 0; side < 2; side++)
        for (int i = 0; i < N_MATRICES; i++)
            rf_matrix_release(&matrices[side][i], block->matrices[i].tensor, experts[side]);
    return ok;
}

static void forget_old_uses(rf_host_block *block, const rf_model_config *config)
{
    float total = 0;
    for (int expert = 0; expert < config->n_experts; expert++)
        total += block->uses[expert];
    for (int expert = 0; total > (float)(REMEMBERED_ROWS * config->n_experts_used) && expert < config->n_experts;
         expert++)
        block->uses[expert] /= 2;
}

bool rf_rebalance_experts(const rf_model *model, double max_ms)
{
    const rf_weights *w = &model->weights;
    const rf_model_config *config = &model->config;
    if (!w->placement.n_host_experts || !w->be->weight_write)
        return false;
    rf_host_block *end = w->host->blocks + w->host->n_blocks;
    for (rf_host_block *block = w->host->blocks; block < end; block++)
        forget_old_uses(block, config);

    /* The layers take turns, each with its best swap, until a whole round has none. */
    double end_ms = rf_now_ms() + max_ms;
    for (int n_without = 0; n_without < w->host->n_blocks; n_without++) {
        rf_host_block *block = &w->host->blocks[w->host->next_to_rebalance];
        w->host->next_to_rebalance = (w->host->next_to_rebalance + 1) % w->host->n_blocks;
        expert_swap swap = {0};
        rf_error why;
        if (block->kind != RF_HOST_EXPERTS || !find_swap(block, config->n_experts, &swap))
            continue;
        if (!swap_experts(w, block, swap, &why)) {
            rf_warn("the resident experts stay as they are for now: %s", why.message);
            return false;
        }
        if (rf_now_ms() >= end_ms)
            return true;
        n_without = -1;
    }
    return false;
}
