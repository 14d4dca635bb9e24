#include "backend/cuda/gpu.h"

rf_gpu *rf_gpu_of(rf_backend *be)
{
    static _Thread_local int current; /* as in CUDA, a thread starts with device 0 */
    if (current != be->gpu_index && cudaSetDevice(be->gpu_index) == cudaSuccess)
        current = be->gpu_index;
    return (rf_gpu *)be;
}

bool rf_cuda_succeeded(cudaError_t status, const char *doing, rf_error *err)
{
    if (status == cudaSuccess)
        return true;
    cudaGetLastError(); /* clears the error, which cuBLASLt would otherwise report as its own */
    if (status == cudaErrorMemoryAllocation)
        return rf_fail(err, RF_ERR_MEMORY,
                       "the GPU ran out of memory while %s; close other programs that use it, or lower --context",
                       doing);
    if (status == cudaErrorDevicesUnavailable)
        return rf_fail(err, RF_ERR_DEVICE,
                       "another program has the GPU to itself; stop that program, or use --device cpu");
    return rf_fail(err, RF_ERR_DEVICE, "the GPU failed while %s: %s; restart riffle, or use --device cpu", doing,
                   cudaGetErrorString(status));
}

bool rf_gpu_check(rf_gpu *gpu, cudaError_t status, const char *doing)
{
    rf_error later;
    rf_cuda_succeeded(status, doing, rf_gpu_ok(gpu) ? &gpu->error : &later);
    return rf_gpu_ok(gpu);
}

void rf_gpu_release(rf_gpu *gpu, rf_gpu_buffer *buffer)
{
    if (buffer->data)
        rf_gpu_check(gpu, cudaStreamSynchronize(gpu->stream), "running a step");
    cudaFree(buffer->data);
    *buffer = (rf_gpu_buffer){0};
}

void *rf_gpu_reserve(rf_gpu *gpu, rf_gpu_buffer *buffer, size_t bytes)
{
    if (rf_gpu_ok(gpu) && (bytes > buffer->bytes || !buffer->data)) {
        rf_gpu_release(gpu, buffer);
        bytes = RF_ROUND_UP(RF_MAX(bytes, 1), RF_GPU_GRANULARITY);
        void *data;
        if (rf_gpu_check(gpu, cudaMalloc(&data, bytes), "allocating memory for a step"))
            *buffer = (rf_gpu_buffer){data, bytes};
    }
    return rf_gpu_ok(gpu) ? buffer->data : NULL;
}

void *rf_gpu_workspace(rf_gpu *gpu, size_t bytes)
{
    return rf_gpu_reserve(gpu, &gpu->workspace, bytes);
}

void rf_gpu_launch(rf_gpu *gpu, const void *kernel, dim3 grid, dim3 block, size_t shared_bytes, void **arguments)
{
    if (!rf_gpu_ok(gpu) || !grid.x || !grid.y || !grid.z)
        return;
    /* A kernel must opt in to use more than 48 KiB of shared memory, static memory included. */
    if (shared_bytes > 16 << 10)
        rf_gpu_check(gpu, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)shared_bytes),
                     "preparing a kernel");
    cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                   .val.programmaticStreamSerializationAllowed = 1};
    cudaLaunchConfig_t config = {grid, block, shared_bytes, gpu->stream, &overlap, gpu->overlaps};
    rf_gpu_check(gpu, cudaLaunchKernelExC(&config, kernel, arguments), "starting a kernel");
}
