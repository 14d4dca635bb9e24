/* gemv.cu: the GEMV of gemv.h, in the terms of gemv_plan.cuh.
 *
 * Before and after its sums a block runs few warps, and each instruction there costs several nanoseconds of every
 * GEMV. So one set of warps lists the items while another casts the input, and the epilogue only reads that list. */
#include <assert.h>

#include "backend/cuda/gemv_plan.cuh"
#include "backend/cuda/gemv_tile.cuh"
#include "backend/cuda/top_experts.cuh"

namespace
{

constexpr int CASTING_WARPS = 4;

extern __shared__ __align__(16) char memory[];
__shared__ int experts[32];              /* of the block's row, and 0 for the dense part */
__shared__ float expert_weights[32];     /* by which each one's terms are multiplied */
__shared__ float factors[RF_EXACT_ROWS]; /* of each row's results */

struct block {
    int first_row, n_rows, n_units;
};

RF_DEVICE block own_block(const rf_gemv &gemv, const rf_gemv_plan &p)
{
    int first_row = blockIdx.x * p.batch_rows.value;
    return {first_row, min(gemv.x.n_rows - first_row, p.batch_rows.value), p.n_each + (blockIdx.y < p.n_with_more)};
}

RF_DEVICE rf_gemv_input input_of(const rf_gemv_plan &p, int n_interleaved, int batch)
{
    char *start = n_interleaved ? p.input + batch * p.batch_bytes : memory + p.input_at;
    return rf_gemv_input(start, p.n_tiles.value, n_interleaved);
}

struct term {
    int output, tile_row, slot;
};

RF_DEVICE term term_of(const rf_gemv &gemv, const rf_gemv_plan &p, int unit, int index)
{
    int n_used = gemv.routes.n_used;
    if (gemv.kind == RF_GEMV_COMBINED)
        return {index < n_used, unit, index};
    if (gemv.kind == RF_GEMV_GATED) {
        int slot = min(unit / p.expert_units, n_used);
        return {slot < n_used ? 2 + index : index, unit - slot * p.expert_units.value, slot};
    }
    term t = {0, unit, 0};
#pragma unroll
    for (int i = 0; i + 1 < RF_MAX_PROJECTIONS; i++)
        if (int n = gemv.matmul.outputs[i].weight.n_tile_rows; t.output == i && t.tile_row >= n)
            t = {i + 1, t.tile_row - n, 0};
    return t;
}

RF_DEVICE rf_gemv_unit unit_of(const rf_gemv &gemv, const block &b, term first)
{
    const rf_matmul_output &to = gemv.matmul.outputs[gemv.kind == RF_GEMV_PLAIN ? first.output : 0];
    int n_rows = gemv.matmul.outputs[first.output].weight.shape.n_rows, first_col = first.tile_row * RF_TILE_ROWS;
    int place = b.first_row * to.pitch + first_col;
    if (gemv.kind == RF_GEMV_GATED)
        place += first.slot * gemv.matmul.outputs[2].weight.shape.n_rows;
    if (gemv.matmul.mode == RF_STORE_F16)
        return {(half *)to.out + place, to.pitch, RF_TILE_ROWS};
    return {(float *)to.out + place, to.pitch, (uint8_t)min(n_rows - first_col, RF_TILE_ROWS),
            (uint8_t)(first.output ? gemv.routed_activation : gemv.activation)};
}

/* The block's last threads list its items and units, and prefetch each warp's first weights. */
RF_DEVICE void list_items(const rf_gemv &gemv, const rf_gemv_plan &p, const block &b)
{
#pragma unroll 1
    for (int i = blockDim.x - 1 - threadIdx.x; i < b.n_units * p.unit_items.value; i += blockDim.x) {
        int nth = i / p.unit_items, in_unit = i - nth * p.unit_items.value;
        int index = in_unit / p.n_slices, slice = in_unit - index * p.n_slices.value;
        term t = term_of(gemv, p, blockIdx.y + nth * gridDim.y, index);
        const rf_matmul_output &output = gemv.matmul.outputs[t.output];
        const rf_gpu_weight &weight = output.weight;
        int first = slice * weight.n_tile_cols / p.n_slices;
        int n_tiles = (slice + 1) * weight.n_tile_cols / p.n_slices - first;
        const uint8_t *tiles = rf_tile_at(weight, 0, t.tile_row, first);
        if (i < blockDim.x / 32 && t.slot == gemv.routes.n_used)
#pragma unroll 6
            for (int at = 0; at < min(n_tiles * weight.tile_bytes, p.prefetched_bytes); at += 128)
                rf_prefetch(tiles + at);

        ((rf_gemv_item *)memory)[i] = {tiles,
                                       t.slot * p.expert_tiles.value + first,
                                       n_tiles,
                                       (uint8_t)weight.tile_type,
                                       (uint8_t)t.output,
                                       (uint8_t)t.slot,
                                       output.scale,
                                       slice ? -1 : t.tile_row * RF_TILE_ROWS};
        if (in_unit == 0)
            ((rf_gemv_unit *)(memory + p.units_at))[nth] = unit_of(gemv, b, t);
    }
}

/* One warp finds the row's experts: from the logits, or where they were stored. */
RF_DEVICE void find_experts(const rf_gemv &gemv, int row)
{
    const rf_gemv_routes &routes = gemv.routes;
    int lane = threadIdx.x % 32, pair = row * routes.n_used + min(lane, routes.n_used - 1);
    const float *logits = routes.logits + row * (routes.n_experts + 1);
    if (gemv.kind == RF_GEMV_GATED && !routes.is_given) {
        experts[lane] = rf_top_experts(logits, routes.n_experts, routes.n_used);
        expert_weights[lane] = 1;
        return;
    }
    float weight = routes.expert_weights[pair], gate = logits[routes.n_experts];
    int expert = routes.experts[pair];
    experts[lane] = lane < routes.n_used ? expert : 0;
    if (gemv.kind == RF_GEMV_GATED)
        expert_weights[lane] = lane >= routes.n_used || weight != 0;
    else
        expert_weights[lane] = lane < routes.n_used ? weight : rf_sigmoid(gate);
}

/* One warp stores the row's routing for the next kernel. */
RF_DEVICE void store_routes(const rf_gemv_routes &routes, int row)
{
    int lane = threadIdx.x % 32;
    float weight = rf_expert_weight(routes.logits + row * (routes.n_experts + 1), experts[lane], routes.n_experts,
                                    routes.n_used, routes.unnormalised, routes.expert_scales);
    if (lane < routes.n_used) {
        routes.experts[row * routes.n_used + lane] = experts[lane];
        routes.expert_weights[row * routes.n_used + lane] = weight;
    }
}

/* The block's first warps cast its batch. Each keeps the loads of several tiles in flight. */
RF_DEVICE void cast_batch(const rf_gemv &gemv, const rf_gemv_plan &p, const block &b)
{
    constexpr int IN_FLIGHT = 3;
    int n_warps = blockDim.x / 32, n_tiles = p.n_tiles.value, n = b.n_rows * n_tiles;
    rf_gemv_input to = input_of(p, 0, 0);
#pragma unroll 1
    for (int first = rf_warp_index(); first < n; first += IN_FLIGHT * n_warps) {
        rf_input_chunk chunks[IN_FLIGHT];
#pragma unroll
        for (int i = 0, at = first; i < IN_FLIGHT; i++, at += n_warps)
            if (int row = at / p.n_tiles; at < n)
                chunks[i] = rf_load_input(gemv, p.expert_tiles, b.first_row + row, at - row * n_tiles);
#pragma unroll
        for (int i = 0, at = first; i < IN_FLIGHT; i++, at += n_warps)
            if (int row = at / p.n_tiles; at < n)
                rf_cast_input(to, row, at - row * n_tiles, chunks[i], gemv.norm.weight);
    }
}

/* The lane, read in a way that keeps the compiler from hoisting every type's addresses out of the loop over items. */
RF_DEVICE int fresh_lane()
{
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    __builtin_assume(lane >= 0 && lane < 32);
    return lane;
}

/* A copy that the compiler cannot relate to the original. */
RF_DEVICE int hidden(int value)
{
    asm volatile("" : "+r"(value));
    return value;
}

/* A warp's place in an item. */
struct cursor {
    const uint8_t *tile;
    int n_left;
    const uint4 *x;       /* the lane's first chunk of the input's tile */
    const float2 *scales; /* of that tile, for the lane's results */
};

template <rf_type TYPE, int N> RF_DEVICE void sum_tiles(float (&sums)[N][4], const rf_gemv_input &input, cursor at)
{
    int lane = fresh_lane();
    rf_held_tile<TYPE> held;
    if constexpr (!rf_is_float(TYPE))
        held.load(at.tile, lane);
#pragma unroll 1
    do {
        const uint4 *rows[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            rows[i] = at.x + 8 * i * input.row_stride;
        float of_tile[N][4] = {};
        float2 units = {1, 1};
        if constexpr (rf_is_float(TYPE))
            rf_multiply_tile<TYPE>(of_tile, at.tile, rows, lane, input.chunk_stride);
        else
            units = rf_multiply_held(of_tile, held, rows, lane, input.chunk_stride);
#pragma unroll
        for (int i = 0; i < N; i++) {
            float2 scale = at.scales[4 * i];
#pragma unroll
            for (int j = 0; j < 4; j++)
                sums[i][j] = fmaf(of_tile[i][j] * (j < 2 ? units.x : units.y), j % 2 ? scale.y : scale.x, sums[i][j]);
        }
        at.x += input.tile_stride;
        at.scales += RF_EXACT_ROWS / 2;
        at.tile += rf_layout_of(TYPE).tile_bytes();

        /* At the top of the loop, the assembler would delay most of these loads. */
        if (int n_later = hidden(--at.n_left); n_later && !rf_is_float(TYPE))
            held.load(at.tile, lane);
    } while (at.n_left);
}

/* The bias that an item adds to one of its results, or NULL. */
RF_DEVICE const float *bias_of(const rf_gemv &gemv, const rf_gemv_item &item, int col)
{
    const rf_matmul_output &output = gemv.matmul.outputs[item.output];
    int n_rows = output.weight.shape.n_rows, at = item.first_bias + col;
    return output.bias && item.first_bias >= 0 && at < n_rows ? output.bias + experts[item.slot] * n_rows + at
                                                              : nullptr;
}

/* A warp sums one item for the batch's 8 N rows. Columns of the MMA past the last row may get any bits. */
template <int N>
RF_DEVICE void sum_item(float (&sums)[N][4], const rf_gemv &gemv, const rf_gemv_plan &p, const rf_gemv_input &input,
                        int index)
{
    const rf_gemv_item item = ((const rf_gemv_item *)memory)[index];
    int lane = fresh_lane(), row = min(lane / 4, p.batch_rows.value - 1);
    cursor at = {item.tiles, item.n_tiles};
    at.x = input.chunks + (item.first_tile * input.tile_stride + row * input.row_stride + lane % 4);
    at.scales = (const float2 *)(input.scales + item.first_tile * RF_EXACT_ROWS) + lane % 4;
    if (p.is_indirect) {
        const rf_gpu_weight &weight = gemv.matmul.outputs[item.output].weight;
        at.tile += rf_tile_at(weight, experts[item.slot], 0, 0) - weight.tiles;
        at.n_left = expert_weights[item.slot] == 0 ? 0 : at.n_left;
        if (const float *bias = bias_of(gemv, item, lane))
            asm volatile("prefetch.global.L1 [%0];" ::"l"(bias));
    }
    if (at.n_left)
        rf_with_type((rf_type)item.type, [&](auto tag) { sum_tiles<decltype(tag)::type>(sums, input, at); });
}

template <int N>
RF_DEVICE void store_sums(const float (&sums)[N][4], const rf_gemv &gemv, const rf_gemv_plan &p, int n_rows, int index)
{
    const rf_gemv_item &item = ((const rf_gemv_item *)memory)[index];
    int lane = fresh_lane();
    float scale = item.scale, *stored = (float *)(memory + p.sums_at) + index * p.sum_rows * RF_TILE_ROWS;
    if (p.is_indirect) {
        scale *= expert_weights[item.slot];
        if (p.sum_rows > p.batch_rows.value && lane < RF_TILE_ROWS) {
            const float *bias = bias_of(gemv, item, lane);
            stored[p.batch_rows.value * RF_TILE_ROWS + lane] = bias ? *bias * scale : 0;
        }
        scale *= rf_matrix_scale(gemv.matmul.outputs[item.output].weight, experts[item.slot]);
    }
#pragma unroll
    for (int i = 0; i < 2 * N; i++)
        if (int row = rf_row_of_sums(i, lane); row < n_rows)
            ((float2 *)stored)[row * 8 + lane / 4] = {sums[i / 2][i % 2] * scale, sums[i / 2][i % 2 + 2] * scale};
}

/* The total of one row and column of `n` adjacent items' sums. */
RF_DEVICE float add_items(const float *sums, int stride, int n)
{
    float total = 0;
#pragma unroll 1
    for (; n > 0; n -= 8, sums += 8 * stride)
#pragma unroll
        for (int i = 0; i < 8; i++)
            total += i < n ? sums[i * stride] : 0;
    return total;
}

/* Stores result `col` of the block's nth unit, for one row. */
RF_DEVICE void store_result(const rf_gemv &gemv, const rf_gemv_plan &p, int nth, int row, int col)
{
    const rf_gemv_unit unit = ((const rf_gemv_unit *)(memory + p.units_at))[nth];
    int stride = p.sum_rows * RF_TILE_ROWS, n = gemv.kind == RF_GEMV_GATED ? p.n_slices.value : p.unit_items.value;
    const float *sums = (const float *)(memory + p.sums_at) + nth * p.unit_items.value * stride + col;
    auto total = [&](const float *first) {
        float bias = p.sum_rows > p.batch_rows.value ? add_items(first + stride - RF_TILE_ROWS, stride, n) : 0;
        return fmaf(add_items(first + row * RF_TILE_ROWS, stride, n), factors[row], bias);
    };
    float result = total(sums);
    if (gemv.kind == RF_GEMV_GATED)
        result = rf_gated((rf_activation)unit.activation, result, total(sums + n * stride));
    if (col >= unit.n_cols)
        return;
    int place = row * unit.pitch + col;
    if (gemv.matmul.mode == RF_STORE_F16)
        ((half *)unit.out)[place] = __float2half_rn(result);
    else if (gemv.matmul.mode == RF_STORE)
        ((float *)unit.out)[place] = result;
    else /* no other thread adds here; the reduction avoids waiting for a load */
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"((float *)unit.out + place), "f"(result) : "memory");
}

#ifdef __CUDA_ARCH__
constexpr int THREADS = 32 * rf_gemv_warps(__CUDA_ARCH__ / 10);
#else
constexpr int THREADS = 0;
#endif

/* Bound:  memory: every weight is read once. At Hopper's rate, dequantising Q4_K takes half of the issue slots.
 * Layout: a block for each SM, so that the input is cast only once on each. Its warps take the items in turn.
 * Sums:   each activation row is one column of the MMA, summed in an order that depends only on the weights' shape. */
template <int N_INTERLEAVED>
__global__ void __launch_bounds__(THREADS, 1)
    multiply(const __grid_constant__ rf_gemv gemv, const __grid_constant__ rf_gemv_plan p)
{
    constexpr bool CASTS = N_INTERLEAVED == 0;
    constexpr int N = CASTS ? 1 : N_INTERLEAVED / 8;
    int warp = rf_warp_index(), n_warps = blockDim.x / 32;
    block b = own_block(gemv, p);
    if (CASTS && gemv.norm.weight && threadIdx.x * RF_CHUNK_VALUES < gemv.x.n_cols)
        rf_prefetch(gemv.norm.weight + threadIdx.x * RF_CHUNK_VALUES);
    list_items(gemv, p, b);
    rf_await_inputs();
    if (gemv.routes.n_used && warp == max(n_warps - 4, 0))
        find_experts(gemv, b.first_row);
    if (!gemv.routes.n_used && threadIdx.x == 0)
        experts[0] = 0, expert_weights[0] = 1;
    if (CASTS)
        cast_batch(gemv, p, b);
    __syncthreads();

#pragma unroll 1
    for (int index = warp; index < b.n_units * p.unit_items.value; index += n_warps) {
        float sums[N][4] = {};
        sum_item(sums, gemv, p, input_of(p, N_INTERLEAVED, blockIdx.x), index);
        store_sums(sums, gemv, p, b.n_rows, index);
    }

    /* The last warps have the fewest items. */
    bool chose = gemv.kind == RF_GEMV_GATED && gemv.routes.n_used && !gemv.routes.is_given;
    if (chose && blockIdx.y == gridDim.y - 1 && warp == max(n_warps - 2, 0))
        store_routes(gemv.routes, b.first_row);
#pragma unroll 1
    for (int row = n_warps - 1 - warp; row < b.n_rows; row += n_warps)
        factors[row] = rf_input_factor(gemv, input_of(p, N_INTERLEAVED, blockIdx.x), p.n_tiles.value, row);
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x / RF_TILE_ROWS; i < b.n_units * p.batch_rows.value; i += 2 * n_warps)
        if (int nth = i / p.batch_rows, row = i - nth * p.batch_rows.value; row < b.n_rows)
            store_result(gemv, p, nth, row, threadIdx.x % RF_TILE_ROWS);
}

/* For an input that is too large for every block to cast: a warp for each tile of each row. */
__global__ void __launch_bounds__(32 * CASTING_WARPS)
    cast_input(const __grid_constant__ rf_gemv gemv, const __grid_constant__ rf_gemv_plan p)
{
    int tile = blockIdx.x * CASTING_WARPS + threadIdx.x / 32, row = blockIdx.y, batch = row / p.batch_rows;
    if (int col = (blockIdx.x * blockDim.x + threadIdx.x) * RF_CHUNK_VALUES; gemv.norm.weight && col < gemv.x.n_cols)
        rf_prefetch(gemv.norm.weight + col);
    rf_await_inputs();
    if (tile < p.n_tiles.value)
        rf_cast_input(input_of(p, p.n_interleaved, batch), row - batch * p.batch_rows.value, tile,
                      rf_load_input(gemv, p.expert_tiles, row, tile), gemv.norm.weight);
}

void launch(rf_gpu *gpu, const rf_gemv &gemv)
{
    if (!gemv.x.n_rows || !gemv.matmul.n_outputs)
        return;
    rf_gemv_plan p = rf_plan_gemv(gpu, &gemv);
    if (p.n_interleaved) {
        p.input = (char *)rf_gpu_reserve(gpu, &gpu->gemv_input, (size_t)p.grid.x * p.batch_bytes);
        dim3 grid(RF_CEIL_DIV(p.n_tiles.value, CASTING_WARPS), gemv.x.n_rows);
        rf_launch(gpu, cast_input, grid, 32 * CASTING_WARPS, 0, gemv, p);
    }
    auto kernel = p.n_interleaved == 0 ? multiply<0> : p.n_interleaved == 8 ? multiply<8> : multiply<16>;
    rf_launch(gpu, kernel, p.grid, 32 * p.n_warps, p.shared_bytes, gemv, p);
}

} // namespace

size_t rf_gemv_input_bytes(const rf_max_shapes *max_shapes)
{
    auto count_tiles = [](int n_cols) { return RF_CEIL_DIV(n_cols, RF_TILE_COLS); };
    int n_dense = count_tiles(RF_MAX(max_shapes->hidden_size, max_shapes->ffn_size));
    int n_routed =
        max_shapes->n_experts_used * count_tiles(max_shapes->expert_size) + count_tiles(max_shapes->ffn_size);
    size_t bytes = (size_t)RF_MAX_GEMV_ROWS / RF_EXACT_ROWS * rf_gemv_input::bytes(n_dense, 0, RF_EXACT_ROWS);
    if (n_routed = RF_MAX(n_routed, n_dense); max_shapes->n_experts && n_routed > RF_GEMV_CAST_TILES)
        bytes = RF_MAX(bytes, (size_t)RF_EXACT_ROWS * rf_gemv_input::bytes(n_routed, 0, 8));
    return RF_ROUND_UP(bytes, RF_GPU_GRANULARITY);
}

void rf_gpu_fused_gemv(rf_gpu *gpu, const rf_gemv *gemv)
{
    const rf_gpu_matmul &matmul = gemv->matmul;
    if (!matmul.x.rotated)
        return launch(gpu, *gemv);
    for (int rotated = 0; rotated < 2; rotated++) { /* a launch has one input */
        rf_gemv part = {{matmul.x, matmul.mode}, gemv->kind, gemv->activation};
        part.x = gemv->x;
        part.matmul.x.data = rotated ? matmul.x.rotated : matmul.x.data;
        for (int i = 0; i < matmul.n_outputs; i++)
            if (rf_is_rotated(&matmul.outputs[i].weight.shape) == rotated)
                part.matmul.outputs[part.matmul.n_outputs++] = matmul.outputs[i];
        launch(gpu, part);
    }
}

void rf_gpu_gemv(rf_gpu *gpu, const rf_gpu_matmul *matmul)
{
    assert(!matmul->routing.n_pairs);
    rf_gemv gemv = {*matmul, RF_GEMV_PLAIN};
    gemv.x = {nullptr, matmul->x.n_rows, matmul->x.n_cols};
    for (int i = 0; i < matmul->n_outputs && matmul->mode == RF_STORE_F16; i++)
        gemv.matmul.outputs[i].scale = 1;
    rf_gpu_fused_gemv(gpu, &gemv);
}
