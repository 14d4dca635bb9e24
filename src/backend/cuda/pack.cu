/* pack.cu: repacks a weight into tiles, from the model file's rows or the CPU's strips. A thread takes one segment. */
#include "backend/cuda/pack_segment.cuh"

namespace
{

/* A block for each tile, and a thread for each of its 64 segments. */
__global__ void pack(rf_gpu_weight weight, rf_tile_layout layout, int first_tile_row, const uint8_t *blocks,
                     int block_values, int block_bytes)
{
    rf_await_inputs();
    const rf_weight &shape = weight.shape;
    auto row_in_stack = [&](int tile_row) {
        return (size_t)(tile_row / weight.n_tile_rows) * shape.n_rows + tile_row % weight.n_tile_rows * RF_TILE_ROWS;
    };
    int tile_row = first_tile_row + blockIdx.x / weight.n_tile_cols, tile_col = blockIdx.x % weight.n_tile_cols;
    int row = threadIdx.x / 4, t = threadIdx.x % 4, col = tile_col * RF_TILE_COLS + t * RF_SEGMENT_VALUES;
    bool inside = tile_row % weight.n_tile_rows * RF_TILE_ROWS + row < shape.n_rows && col < shape.n_cols;
    size_t value = (row_in_stack(tile_row) - row_in_stack(first_tile_row) + row) * shape.n_cols + col;
    source s = {shape.type, blocks + value / block_values * block_bytes, t,
                inside ? min(RF_SEGMENT_VALUES, shape.n_cols - col) : 0};
    pack_segment<false>((uint32_t *)rf_tile_at(weight, 0, tile_row, tile_col), row, s, layout, block_bytes);
}

constexpr int STRIP_WARPS = 4;
constexpr rf_type ANY_TYPE = RF_F32; /* as a kernel's type: whichever the weight has */

/* Copies one block of a strip into rows of `pitch` bytes. A lane takes a row, and the warps divide the fields. */
RF_DEVICE void separate_rows(uint8_t *rows, int pitch, const uint8_t *block, rf_fields fields)
{
    int row = threadIdx.x % 32, n_before_halves = fields.n_single_bytes + fields.halves_start / 4;
    int n_before_words = n_before_halves + (fields.halves_end - fields.halves_start) / 2;
    int n_fields = n_before_words + (fields.n_bytes - fields.halves_end) / 4;
#pragma unroll 3
    for (int i = threadIdx.x / 32; i < n_fields; i += STRIP_WARPS) {
        int at = fields.halves_end + 4 * (i - n_before_words), size = 4;
        if (i < fields.n_single_bytes)
            at = 0, size = 1;
        else if (i < n_before_halves)
            at = 4 * i;
        else if (i < n_before_words)
            at = fields.halves_start + 2 * (i - n_before_halves), size = 2;
        uint32_t field = *(const uint32_t *)(block + at * RF_STRIP_ROWS + row * size / 4 * 4) >> row * size % 4 * 8;
        uint8_t *to = rows + row * pitch + at;
#pragma unroll
        for (int byte = 0; byte < 4; byte++)
            if (byte < size)
                to[byte] = field >> 8 * byte;
    }
}

/* Bound:  instructions, about ten for each weight with a TYPE. It must stay well ahead of the bus.
 * Layout: a block for 256 columns of a strip, which make two tiles. */
template <rf_type TYPE>
__global__ void __launch_bounds__(32 * STRIP_WARPS)
    pack_strips(rf_gpu_weight weight, rf_tile_layout any_layout, const uint8_t *strips, rf_fields fields,
                size_t strip_bytes, int block_values, int block_bytes, int pitch)
{
    extern __shared__ uint32_t separate[]; /* [RF_STRIP_ROWS][pitch bytes] */
    rf_await_inputs();
    const rf_weight &shape = weight.shape;
    int strip = blockIdx.x / weight.n_tile_cols, tile_col = blockIdx.x % weight.n_tile_cols;
    int row_bytes = RF_TILE_COLS / block_values * block_bytes, first_byte = tile_col * row_bytes;
    for (int at = 0; at < row_bytes && (size_t)(first_byte + at) * RF_STRIP_ROWS < strip_bytes; at += fields.n_bytes)
        separate_rows((uint8_t *)separate + at, pitch,
                      strips + strip * strip_bytes + (size_t)(first_byte + at) * RF_STRIP_ROWS, fields);
    __syncthreads();

    int n_strips = RF_CEIL_DIV(shape.n_rows, RF_STRIP_ROWS), row = threadIdx.x / 4, t = threadIdx.x % 4;
    int matrix_row = strip % n_strips * RF_STRIP_ROWS + row, col = tile_col * RF_TILE_COLS + t * RF_SEGMENT_VALUES;
    if (matrix_row / RF_TILE_ROWS >= weight.n_tile_rows)
        return;
    bool inside = matrix_row < shape.n_rows && col < shape.n_cols;
    source s = {TYPE == ANY_TYPE ? shape.type : TYPE,
                (const uint8_t *)separate + row * pitch + t * RF_SEGMENT_VALUES / block_values * block_bytes, t,
                inside ? min(RF_SEGMENT_VALUES, shape.n_cols - col) : 0};
    constexpr rf_tile_layout own_layout = rf_layout_of(TYPE);
    uint32_t *tile = (uint32_t *)rf_tile_at(weight, strip / n_strips, matrix_row / RF_TILE_ROWS, tile_col);
    pack_segment<TYPE != ANY_TYPE>(tile, row % RF_TILE_ROWS, s, TYPE == ANY_TYPE ? any_layout : own_layout,
                                   block_bytes);
}

/* The types that most large models are in have kernels of their own. */
auto strip_packer(rf_type type)
{
    switch (type) {
    case RF_Q4_0:
        return pack_strips<RF_Q4_0>;
    case RF_Q8_0:
        return pack_strips<RF_Q8_0>;
    case RF_Q4_K:
        return pack_strips<RF_Q4_K>;
    case RF_Q5_K:
        return pack_strips<RF_Q5_K>;
    case RF_Q6_K:
        return pack_strips<RF_Q6_K>;
    case RF_IQ4_XS:
        return pack_strips<RF_IQ4_XS>;
    case RF_MXFP4:
        return pack_strips<RF_MXFP4>;
    default:
        return pack_strips<ANY_TYPE>;
    }
}

} // namespace

rf_type rf_gpu_tile_type(rf_type type)
{
    switch (type) {
    case RF_IQ1_S:
        return RF_IQ1_M;
    case RF_TQ1_0:
        return RF_PTQ1_0;
    case RF_TQ2_0:
        return RF_PQ2_0;
    default:
        return type;
    }
}

int rf_gpu_tile_bytes(rf_type tile_type)
{
    return rf_layout_of(tile_type).tile_bytes();
}

void rf_gpu_pack(rf_gpu *gpu, const rf_gpu_weight *weight, int first_tile_row, int n_tile_rows, const void *blocks)
{
    const rf_type_info *type = rf_type_get(weight->shape.type);
    rf_launch(gpu, pack, n_tile_rows * weight->n_tile_cols, 4 * RF_TILE_ROWS, 0, *weight,
              rf_layout_of(weight->tile_type), first_tile_row, (const uint8_t *)blocks, type->block_values,
              type->block_bytes);
}

void rf_gpu_pack_strips(rf_gpu *gpu, const rf_gpu_weight *weight, const rf_strips *strips)
{
    const rf_weight *shape = &weight->shape;
    const rf_type_info *type = rf_type_get(shape->type);
    int n_strips = shape->n_stack * RF_CEIL_DIV(shape->n_rows, RF_STRIP_ROWS);
    int pitch = 4 * (RF_CEIL_DIV((int)rf_type_bytes(shape->type, RF_TILE_COLS), 4) | 1); /* rows in different banks */
    rf_launch(gpu, strip_packer(shape->type), n_strips * weight->n_tile_cols, 32 * STRIP_WARPS, RF_STRIP_ROWS * pitch,
              *weight, rf_layout_of(weight->tile_type), (const uint8_t *)strips->matrix.data, strips->fields,
              strips->strip_bytes, type->block_values, type->block_bytes, pitch);
}
