/* gpu.h: host-side state shared by the files of the CUDA back end: the GPU, its one stream, its error and its
 * workspace. */
#pragma once

#include <cuda_runtime_api.h>

#include "backend/backend.h"
#include "base/macros.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    RF_GPU_COUNTERS = 16384,
    RF_CONSUMER_SHARED_BYTES = 99 << 10, /* for a block, at compute capability 8.6, 8.9 and 12; no GPU has less */
    RF_GPU_GRANULARITY = 2 << 20,        /* the driver's allocation granularity */
};

/* An rf_batch_span as kernels read it. */
typedef struct {
    int first_row, n_rows, position, n_probe_rows;
    const int32_t *pages; /* on the GPU */
    void *recurrent;
} rf_gpu_span;

/* The step between `begin` and `finish`. */
typedef struct {
    int n_spans, n_rows;
    const rf_batch_span *host_spans;
    const rf_gpu_span *spans;      /* on the GPU: [page groups, n_spans]; the groups differ only in `pages` */
    const int32_t *row_spans;      /* on the GPU: [n_rows], the span that each row belongs to */
    const int32_t *rope_positions; /* on the GPU: [n_rows, RF_ROPE_AXES] */
} rf_gpu_step;

/* The step, with the page tables of one group. */
static inline rf_gpu_step rf_gpu_step_for_group(rf_gpu_step step, int page_group)
{
    step.spans += page_group * step.n_spans;
    return step;
}

/* GPU memory that grows on demand. */
typedef struct {
    void *data;
    size_t bytes;
} rf_gpu_buffer;

typedef struct {
    rf_backend be;
    cudaStream_t stream;
    int arch;            /* 80 for sm_80, and so on */
    int n_sms;           /* multiprocessors */
    size_t shared_bytes; /* the most shared memory that a block may ask for */
    rf_error error;      /* the first failure since `finish` */
    rf_gpu_step step;
    unsigned *counters; /* on the GPU: [RF_GPU_COUNTERS], zero between kernels; they find the last block to finish */

    bool overlaps; /* programmatic dependent launch: a kernel may start before the previous one ends */
    bool has_pool; /* stream-ordered allocation works */
    rf_gpu_buffer workspace, tables, gemv_input;
    struct rf_staging *staging;
    struct rf_blas *blas; /* NULL without cuBLASLt */
} rf_gpu;

/* Also makes it this thread's current device, so every entry of the table starts with this call. */
rf_gpu *rf_gpu_of(rf_backend *be);

static inline bool rf_gpu_ok(const rf_gpu *gpu)
{
    return gpu->error.code == RF_OK;
}

/* Whether a step may trade precision for speed, where `x` has the model's width. Models narrower than 2048, such as
 * scorers and encoders, lose more accuracy and save little time. */
static inline bool rf_gpu_approximates(const rf_gpu *gpu, rf_tensor x)
{
    rf_precision precision = gpu->be.approximations.precision;
    return x.n_rows > 128 && (precision == RF_PRECISION_INT8 || (precision == RF_PRECISION_AUTO && x.n_cols >= 2048));
}

/* Whether the GPU is a Hopper, and this build has code for sm_90a. */
bool rf_gpu_has_wgmma(rf_gpu *gpu);

/* Returns whether `status` is success. Otherwise sets `err` to "the GPU failed while DOING". */
bool rf_cuda_succeeded(cudaError_t status, const char *doing, rf_error *err);

/* Like rf_cuda_succeeded, but records the first failure in `gpu`. Returns rf_gpu_ok. */
bool rf_gpu_check(rf_gpu *gpu, cudaError_t status, const char *doing);

/* Grows a buffer to at least `bytes`, discarding its contents. Returns NULL once the GPU has failed. */
void *rf_gpu_reserve(rf_gpu *gpu, rf_gpu_buffer *buffer, size_t bytes);
void rf_gpu_release(rf_gpu *gpu, rf_gpu_buffer *buffer);

/* Uninitialised scratch for one operation, aligned to 256 bytes. A second call may move it, so call once and divide it
 * with rf_gpu_bump. Returns NULL once the GPU has failed. */
void *rf_gpu_workspace(rf_gpu *gpu, size_t bytes);

/* Bump allocation: adds `bytes` to a workspace of `*total_bytes`, and returns the offset of the new region. */
static inline size_t rf_gpu_bump(size_t *total_bytes, size_t bytes)
{
    size_t offset = *total_bytes;
    *total_bytes += RF_ROUND_UP(bytes, 256);
    return offset;
}

/* The pinned staging buffers for uploads and downloads. On failure: false, with the GPU's error set. */
bool rf_gpu_open_staging(rf_gpu *gpu);
void rf_gpu_close_staging(rf_gpu *gpu);

/* The table's `upload` and `download`: in stream order, through pinned memory. A small upload does not wait. */
void rf_gpu_upload(rf_gpu *gpu, void *to, const void *host, size_t bytes);
void rf_gpu_download(rf_gpu *gpu, void *host, const void *from, size_t bytes);

/* The table's `prefetch`, on a stream of its own. After rf_gpu_await_prefetch, the main stream waits for it. */
void rf_cuda_prefetch(rf_backend *be, void *to, const void *host, size_t bytes);
void rf_gpu_await_prefetch(rf_gpu *gpu);
bool rf_cuda_pin(rf_backend *be, void *host, size_t bytes, rf_error *err);
void rf_cuda_unpin(rf_backend *be, void *host);

/* Launches `kernel` on the stream, unless the GPU has failed or the grid is empty. Kernels use rf_launch. */
void rf_gpu_launch(rf_gpu *gpu, const void *kernel, dim3 grid, dim3 block, size_t shared_bytes, void **arguments);

/* The operations that read a step's spans. Each is the table's entry of the same name. */
size_t rf_cuda_kv_page_bytes(rf_backend *be, rf_kv_shape shape);
void rf_cuda_rope_and_store(rf_backend *be, rf_tensor q, rf_tensor k, rf_tensor v, const rf_attention *attention);
void rf_cuda_attend(rf_backend *be, rf_tensor out, rf_tensor q, const rf_attention *attention);
void rf_cuda_attention_probe(rf_backend *be, rf_tensor out, rf_tensor q, const rf_attention *attention,
                             const int *heads);
void rf_cuda_delta_net(rf_backend *be, rf_tensor out, const rf_delta_input *in, const rf_delta_net *net);
void rf_cuda_delta_replay(rf_backend *be, const rf_delta_record *layers, int n_layers);

/* The fraction of pages that sparse attention has kept since the last call, or 1 if it has not run. Call it between
 * steps. */
double rf_cuda_sparse_density(rf_gpu *gpu);

/* The peak rf_gpu_workspace request of attention and of the delta net. */
size_t rf_cuda_attention_workspace(const rf_gpu *gpu, const rf_max_shapes *max_shapes);
size_t rf_cuda_delta_workspace(const rf_gpu *gpu, const rf_max_shapes *max_shapes);

#ifdef __cplusplus
}
#endif
