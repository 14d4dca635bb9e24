#include "backend/cuda/weight.h"

#include "base/memory.h"

static rf_gpu_weight describe(const rf_matrix *matrix)
{
    return (rf_gpu_weight){
        .shape = rf_weight_of(matrix),
        .tile_type = rf_gpu_tile_type(matrix->type),
        .n_tile_rows = RF_CEIL_DIV(matrix->n_rows, RF_TILE_ROWS),
        .n_tile_cols = RF_CEIL_DIV(matrix->n_cols, RF_TILE_COLS),
        .tile_bytes = rf_gpu_tile_bytes(rf_gpu_tile_type(matrix->type)),
        .first_scale = matrix->scales ? matrix->scales[0] : 1,
    };
}

static size_t all_tile_bytes(const rf_gpu_weight *weight)
{
    return (size_t)weight->shape.n_stack * weight->n_tile_rows * weight->n_tile_cols * weight->tile_bytes;
}

static size_t scales_bytes(const rf_matrix *matrix)
{
    return matrix->scales ? matrix->n_stack * sizeof *matrix->scales : 0;
}

size_t rf_cuda_weight_bytes(rf_backend *be, const rf_matrix *matrix)
{
    (void)be;
    rf_gpu_weight weight = describe(matrix);
    return RF_ROUND_UP(all_tile_bytes(&weight) + scales_bytes(matrix), 512);
}

/* The first matrix row of a row of tiles. Both are numbered across the whole stack. */
static size_t first_row_of(const rf_gpu_weight *weight, int tile_row)
{
    return (size_t)(tile_row / weight->n_tile_rows) * weight->shape.n_rows +
           (size_t)(tile_row % weight->n_tile_rows) * RF_TILE_ROWS;
}

/* Uploads the file's blocks one slice at a time. The GPU repacks a slice while the host reads the next. */
static void fill(rf_gpu *gpu, const rf_gpu_weight *weight, const char *blocks)
{
    size_t row_bytes = rf_type_bytes(weight->shape.type, weight->shape.n_cols);
    int n_tile_rows = weight->shape.n_stack * weight->n_tile_rows;
    int slice_tile_rows = (int)RF_MAX(RF_LOAD_SLICE_BYTES / (RF_TILE_ROWS * row_bytes), 1);
    void *slice = rf_gpu_workspace(gpu, (size_t)RF_MIN(slice_tile_rows, n_tile_rows) * RF_TILE_ROWS * row_bytes);
    for (int first = 0; first < n_tile_rows && rf_gpu_ok(gpu); first += slice_tile_rows) {
        int n = RF_MIN(n_tile_rows - first, slice_tile_rows);
        size_t start = first_row_of(weight, first) * row_bytes, end = first_row_of(weight, first + n) * row_bytes;
        rf_gpu_upload(gpu, slice, blocks + start, end - start);
        rf_gpu_pack(gpu, weight, first, n, slice);
    }
}

rf_weight *rf_cuda_weight_load(rf_backend *be, const rf_matrix *matrix, rf_error *err)
{
    rf_gpu *gpu = rf_gpu_of(be);
    rf_gpu_weight *weight = rf_alloc(1, sizeof *weight, err);
    if (!weight)
        return NULL;
    *weight = describe(matrix);

    /* A failure here goes to the caller, so it is kept apart from any error that `finish` has yet to report. */
    rf_error pending = gpu->error;
    gpu->error.code = RF_OK;
    /* The memory pool packs matrices together; rounding each up to the driver's granularity would waste half a
     * gigabyte. */
    void *tiles;
    size_t bytes = rf_cuda_weight_bytes(be, matrix);
    if (rf_gpu_check(gpu, gpu->has_pool ? cudaMallocAsync(&tiles, bytes, gpu->stream) : cudaMalloc(&tiles, bytes),
                     "loading weights")) {
        weight->tiles = tiles;
        fill(gpu, weight, matrix->data);
        if (matrix->scales) {
            void *scales = weight->tiles + all_tile_bytes(weight);
            rf_gpu_upload(gpu, scales, matrix->scales, scales_bytes(matrix));
            weight->scales = scales;
        }
    }
    bool ok = rf_gpu_ok(gpu);
    if (!ok) {
        *err = gpu->error;
        rf_cuda_weight_free(be, &weight->shape);
    }
    gpu->error = pending;
    return ok ? &weight->shape : NULL;
}

/* The place of `matrix` in a stack, from matrix `first` on. Its scales are uploaded, and its tiles are still to be
 * filled. */
static rf_gpu_weight begin_part(rf_gpu *gpu, const rf_gpu_weight *stack, int first, const rf_matrix *matrix)
{
    rf_gpu_weight part = describe(matrix);
    part.tiles = stack->tiles + all_tile_bytes(&part) / matrix->n_stack * first;
    if (matrix->scales)
        rf_gpu_upload(gpu, (float *)stack->scales + first, matrix->scales, scales_bytes(matrix));
    return part;
}

/* Kernels may read weights before they wait for earlier kernels, but never overtake an operation of another kind. */
static void end_writing(rf_gpu *gpu)
{
    gpu->be.zero(&gpu->be, gpu->counters, sizeof *gpu->counters);
}

void rf_cuda_weight_write(rf_backend *be, rf_weight *stack, int index, const rf_matrix *matrix)
{
    rf_gpu *gpu = rf_gpu_of(be);
    rf_gpu_weight part = begin_part(gpu, rf_gpu_weight_of(stack), index, matrix);
    fill(gpu, &part, matrix->data);
    end_writing(gpu);
}

rf_weight *rf_cuda_weight_stream(rf_backend *be, void *memory, const rf_weight *resident, const rf_strips *strips,
                                 rf_error *err)
{
    rf_gpu *gpu = rf_gpu_of(be);
    rf_gpu_weight *weight = rf_alloc(1, sizeof *weight, err);
    if (!weight)
        return NULL;
    int n_resident = resident ? resident->n_stack : 0;
    rf_matrix whole = strips->matrix;
    whole.n_stack += n_resident;
    *weight = describe(&whole);
    weight->is_streamed = true;
    weight->tiles = memory;
    if (whole.scales)
        weight->scales = (const float *)(weight->tiles + all_tile_bytes(weight));
    if (resident) {
        const rf_gpu_weight *first = rf_gpu_weight_of(resident);
        be->copy(be, weight->tiles, first->tiles, all_tile_bytes(first));
        if (whole.scales)
            be->copy(be, (float *)weight->scales, first->scales, n_resident * sizeof *first->scales);
    }
    rf_gpu_weight rest = begin_part(gpu, weight, n_resident, &strips->matrix);
    rf_gpu_await_prefetch(gpu);
    rf_gpu_pack_strips(gpu, &rest, strips);
    end_writing(gpu);
    return &weight->shape;
}

void rf_cuda_weight_free(rf_backend *be, rf_weight *weight)
{
    rf_gpu *gpu = rf_gpu_of(be);
    void *tiles = weight && !rf_gpu_weight_of(weight)->is_streamed ? rf_gpu_weight_of(weight)->tiles : NULL;
    if (tiles) { /* the pool returns memory to the driver when the stream is synchronised */
        rf_gpu_check(gpu, gpu->has_pool ? cudaFreeAsync(tiles, gpu->stream) : cudaFree(tiles), "freeing weights");
        rf_gpu_check(gpu, cudaStreamSynchronize(gpu->stream), "freeing weights");
    }
    free(weight);
}
