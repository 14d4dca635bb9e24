/* staging.c: host-device copies through two pinned buffers. One is filled while the other is transferred.
 * Prefetches come straight from the caller's memory, on a second stream. */
#include "backend/cuda/gpu.h"
#include "base/memory.h"
#include "os/machine.h"
#include "os/pool.h"

enum { BUFFER_BYTES = 32 << 20, PART_BYTES = 8 << 20, MAX_THREADS = 8 };

struct rf_staging {
    char *buffers; /* [2][BUFFER_BYTES] */
    cudaEvent_t drained[2];
    int current;
    size_t used_bytes;
    rf_pool *pool; /* one thread cannot copy, or take page faults, at the speed of the bus */

    cudaStream_t prefetches;
    cudaEvent_t may_prefetch, has_prefetched;
    bool is_prefetching; /* the main stream has yet to wait for `has_prefetched` */
};

bool rf_gpu_open_staging(rf_gpu *gpu)
{
    struct rf_staging *staging = rf_alloc(1, sizeof *staging, &gpu->error);
    gpu->staging = staging;
    if (!staging)
        return false;
    staging->pool = rf_pool_new(RF_MIN(rf_machine_cores(), MAX_THREADS), &gpu->error);
    if (!staging->pool)
        return false;
    rf_gpu_check(gpu, cudaMallocHost((void **)&staging->buffers, 2 * (size_t)BUFFER_BYTES), "pinning host memory");
    for (int i = 0; i < 2; i++)
        rf_gpu_check(gpu, cudaEventCreateWithFlags(&staging->drained[i], cudaEventDisableTiming), "starting");
    rf_gpu_check(gpu, cudaStreamCreateWithFlags(&staging->prefetches, cudaStreamNonBlocking), "starting");
    rf_gpu_check(gpu, cudaEventCreateWithFlags(&staging->may_prefetch, cudaEventDisableTiming), "starting");
    rf_gpu_check(gpu, cudaEventCreateWithFlags(&staging->has_prefetched, cudaEventDisableTiming), "starting");
    return rf_gpu_ok(gpu);
}

void rf_gpu_close_staging(rf_gpu *gpu)
{
    struct rf_staging *staging = gpu->staging;
    if (!staging)
        return;
    cudaEvent_t events[] = {staging->drained[0], staging->drained[1], staging->may_prefetch, staging->has_prefetched};
    for (size_t i = 0; i < RF_COUNT(events); i++)
        if (events[i])
            cudaEventDestroy(events[i]);
    if (staging->prefetches)
        cudaStreamDestroy(staging->prefetches);
    cudaFreeHost(staging->buffers);
    rf_pool_free(staging->pool);
    free(staging);
}

/* Returns up to BUFFER_BYTES of pinned memory that no earlier copy is still reading. */
static char *reserve_pinned(rf_gpu *gpu, size_t bytes)
{
    struct rf_staging *staging = gpu->staging;
    if (staging->used_bytes + bytes > BUFFER_BYTES) {
        rf_gpu_check(gpu, cudaEventRecord(staging->drained[staging->current], gpu->stream), "moving data");
        staging->current ^= 1;
        staging->used_bytes = 0;
        rf_gpu_check(gpu, cudaEventSynchronize(staging->drained[staging->current]), "moving data");
    }
    char *pinned = staging->buffers + (size_t)staging->current * BUFFER_BYTES + staging->used_bytes;
    staging->used_bytes += RF_ROUND_UP(bytes, 256);
    return pinned;
}

void rf_gpu_upload(rf_gpu *gpu, void *to, const void *host, size_t bytes)
{
    for (size_t done = 0; done < bytes && rf_gpu_ok(gpu); done += PART_BYTES) {
        size_t n = RF_MIN(bytes - done, PART_BYTES);
        char *pinned = reserve_pinned(gpu, n);
        rf_pool_copy(gpu->staging->pool, pinned, (const char *)host + done, n);
        rf_gpu_check(gpu, cudaMemcpyAsync((char *)to + done, pinned, n, cudaMemcpyHostToDevice, gpu->stream),
                     "moving data");
    }
}

static bool is_pinned(const void *host)
{
    struct cudaPointerAttributes found;
    return cudaPointerGetAttributes(&found, host) == cudaSuccess && found.type == cudaMemoryTypeHost;
}

/* Unless `host` is itself pinned, each part is transferred while the previous one is copied out of pinned memory. */
void rf_gpu_download(rf_gpu *gpu, void *host, const void *from, size_t bytes)
{
    if (bytes && rf_gpu_ok(gpu) && is_pinned(host)) {
        rf_gpu_check(gpu, cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, gpu->stream), "running a step");
        rf_gpu_check(gpu, cudaStreamSynchronize(gpu->stream), "running a step");
        return;
    }
    struct {
        char *to;
        const char *from;
        size_t bytes;
    } arrived = {0};
    for (size_t done = 0; done < bytes && rf_gpu_ok(gpu); done += PART_BYTES) {
        size_t n = RF_MIN(bytes - done, PART_BYTES);
        char *pinned = reserve_pinned(gpu, n);
        rf_gpu_check(gpu, cudaMemcpyAsync(pinned, (const char *)from + done, n, cudaMemcpyDeviceToHost, gpu->stream),
                     "running a step");
        if (done)
            rf_pool_copy(gpu->staging->pool, arrived.to, arrived.from, arrived.bytes);
        arrived.to = (char *)host + done;
        arrived.from = pinned;
        arrived.bytes = n;
        rf_gpu_check(gpu, cudaStreamSynchronize(gpu->stream), "running a step");
    }
    if (bytes && rf_gpu_ok(gpu))
        rf_pool_copy(gpu->staging->pool, arrived.to, arrived.from, arrived.bytes);
}

void rf_cuda_prefetch(rf_backend *be, void *to, const void *host, size_t bytes)
{
    rf_gpu *gpu = rf_gpu_of(be);
    struct rf_staging *staging = gpu->staging;
    if (!rf_gpu_ok(gpu))
        return;
    rf_gpu_check(gpu, cudaEventRecord(staging->may_prefetch, gpu->stream), "moving weights");
    rf_gpu_check(gpu, cudaStreamWaitEvent(staging->prefetches, staging->may_prefetch, 0), "moving weights");
    rf_gpu_check(gpu, cudaMemcpyAsync(to, host, bytes, cudaMemcpyHostToDevice, staging->prefetches), "moving weights");
    rf_gpu_check(gpu, cudaEventRecord(staging->has_prefetched, staging->prefetches), "moving weights");
    staging->is_prefetching = true;
}

void rf_gpu_await_prefetch(rf_gpu *gpu)
{
    struct rf_staging *staging = gpu->staging;
    if (staging->is_prefetching)
        rf_gpu_check(gpu, cudaStreamWaitEvent(gpu->stream, staging->has_prefetched, 0), "moving weights");
    staging->is_prefetching = false;
}

bool rf_cuda_pin(rf_backend *be, void *host, size_t bytes, rf_error *err)
{
    rf_gpu_of(be);
    cudaError_t status = cudaHostRegister(host, bytes, cudaHostRegisterDefault);
    cudaGetLastError();
    return status == cudaSuccess ||
           rf_fail(err, RF_ERR_MEMORY, "the driver cannot pin host memory (%s)", cudaGetErrorString(status));
}

void rf_cuda_unpin(rf_backend *be, void *host)
{
    rf_gpu_of(be);
    if (cudaHostUnregister(host) != cudaSuccess)
        cudaGetLastError();
}
