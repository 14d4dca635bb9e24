/* cuda.c: the CUDA back end's table: opening the GPU, memory, and the beginning and end of a step. */
#include <stdio.h>
#include <string.h>

#include "backend/cuda/blas.h"
#include "backend/cuda/gemv.h"
#include "backend/cuda/linear.h"
#include "backend/cuda/matmul.h"
#include "base/log.h"
#include "base/memory.h"

enum {
    OLDEST_ARCH = 80,
    /* Dequantising the weights costs about as much as multiplying 250 rows by them. */
    PREFILL_ROWS = 4096,
};

static void enable_approximations(rf_backend *be, rf_approximations wanted)
{
    be->approximations = wanted;
    if (wanted.precision == RF_PRECISION_AUTO && !rf_gpu_int8_is_faster(rf_gpu_of(be)))
        be->approximations.precision = RF_PRECISION_F16;
}

static void *alloc(rf_backend *be, size_t bytes, rf_error *err)
{
    rf_gpu_of(be);
    void *memory;
    return rf_cuda_succeeded(cudaMalloc(&memory, RF_MAX(bytes, 1)), "allocating", err) ? memory : NULL;
}

static void release(rf_backend *be, void *memory)
{
    rf_gpu_release(rf_gpu_of(be), &(rf_gpu_buffer){.data = memory});
}

static size_t available_bytes(rf_backend *be)
{
    rf_gpu_of(be);
    size_t free_bytes, total_bytes;
    return cudaMemGetInfo(&free_bytes, &total_bytes) == cudaSuccess ? free_bytes : 0;
}

static void upload(rf_backend *be, void *to, const void *host, size_t bytes)
{
    rf_gpu_upload(rf_gpu_of(be), to, host, bytes);
}

static void download(rf_backend *be, void *host, const void *from, size_t bytes)
{
    rf_gpu_download(rf_gpu_of(be), host, from, bytes);
}

static void copy(rf_backend *be, void *to, const void *from, size_t bytes)
{
    rf_gpu *gpu = rf_gpu_of(be);
    if (rf_gpu_ok(gpu))
        rf_gpu_check(gpu, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, gpu->stream), "copying");
}

static void zero(rf_backend *be, void *to, size_t bytes)
{
    rf_gpu *gpu = rf_gpu_of(be);
    if (rf_gpu_ok(gpu))
        rf_gpu_check(gpu, cudaMemsetAsync(to, 0, bytes, gpu->stream), "clearing memory");
}

static size_t workspace_bytes(rf_backend *be, const rf_max_shapes *max_shapes)
{
    const rf_gpu *gpu = rf_gpu_of(be);
    size_t needs[] = {rf_cuda_linear_workspace(max_shapes), rf_cuda_attention_workspace(gpu, max_shapes),
                      rf_cuda_delta_workspace(gpu, max_shapes)};
    size_t most = RF_LOAD_SLICE_BYTES;
    for (size_t i = 0; i < RF_COUNT(needs); i++)
        most = RF_MAX(most, needs[i]);
    size_t tables_bytes = RF_GPU_GRANULARITY;
    return RF_ROUND_UP(most, RF_GPU_GRANULARITY) + tables_bytes + rf_gemv_input_bytes(max_shapes);
}

static void trim(rf_backend *be)
{
    rf_gpu *gpu = rf_gpu_of(be);
    rf_gpu_release(gpu, &gpu->workspace);
}

static size_t count_pages(const rf_batch_span *span)
{
    return span->pages ? RF_CEIL_DIV((size_t)span->position + span->n_rows, RF_PAGE_TOKENS) : 0;
}

/* Uploads the step's tables in one copy: the spans, each row's span index, its RoPE positions, and then every page
 * table. */
static void begin(rf_backend *be, const rf_batch_span *spans, int n_spans)
{
    rf_gpu *gpu = rf_gpu_of(be);
    int n_rows = n_spans ? spans[n_spans - 1].first_row + spans[n_spans - 1].n_rows : 0;
    gpu->step = (rf_gpu_step){.n_spans = n_spans, .n_rows = n_rows, .host_spans = spans};
    size_t n_groups = n_spans ? 1 + spans[0].n_sliding_groups : 0, n_tables = n_groups * n_spans;
    size_t n_row_words = (size_t)n_rows * (1 + RF_ROPE_AXES), n_words = n_row_words;
    for (int i = 0; i < n_spans; i++)
        n_words += n_groups * count_pages(&spans[i]);
    size_t bytes = n_tables * sizeof(rf_gpu_span) + n_words * sizeof(int32_t);
    rf_gpu_span *gpu_spans = n_spans ? rf_gpu_reserve(gpu, &gpu->tables, bytes) : NULL;
    rf_gpu_span *host_spans = gpu_spans ? rf_alloc(1, bytes, &gpu->error) : NULL;
    if (!host_spans)
        return;

    int32_t *gpu_words = (int32_t *)(gpu_spans + n_tables), *host_words = (int32_t *)(host_spans + n_tables);
    size_t at = n_row_words;
    for (int i = 0; i < n_spans; i++) {
        const rf_batch_span *span = &spans[i];
        for (int t = 0; t < span->n_rows; t++) {
            int row = span->first_row + t;
            host_words[row] = i;
            for (int axis = 0; axis < RF_ROPE_AXES; axis++)
                host_words[n_rows + row * RF_ROPE_AXES + axis] = rf_rope_position(span, span->position + t, axis);
        }
        for (size_t group = 0; group < n_groups; group++) {
            host_spans[group * n_spans + i] = (rf_gpu_span){span->first_row,    span->n_rows,   span->position,
                                                            span->n_probe_rows, gpu_words + at, span->recurrent};
            for (size_t page = 0, n_pages = count_pages(span); page < n_pages; page++)
                host_words[at++] = rf_page_id(span, (int)group, page * RF_PAGE_TOKENS);
        }
    }
    rf_gpu_upload(gpu, gpu_spans, host_spans, bytes);
    free(host_spans);
    gpu->step.spans = gpu_spans;
    gpu->step.row_spans = gpu_words;
    gpu->step.rope_positions = gpu_words + n_rows;
}

static bool finish(rf_backend *be, rf_error *err)
{
    rf_gpu *gpu = rf_gpu_of(be);
    gpu->step = (rf_gpu_step){0};
    rf_gpu_await_prefetch(gpu);
    if (rf_gpu_check(gpu, cudaStreamSynchronize(gpu->stream), "running a step"))
        return true;
    /* A kernel or hardware fault is sticky: it corrupts the CUDA context, and every later call reports it. */
    be->is_lost = !rf_cuda_succeeded(cudaStreamSynchronize(gpu->stream), "running a step", &gpu->error);
    *err = gpu->error;
    gpu->error.code = RF_OK;
    return false;
}

static void close_gpu(rf_backend *be)
{
    rf_gpu *gpu = rf_gpu_of(be);
    if (gpu->stream)
        cudaStreamSynchronize(gpu->stream);
    rf_blas_close(gpu->blas);
    rf_gpu_close_staging(gpu);
    cudaFree(gpu->workspace.data);
    cudaFree(gpu->tables.data);
    cudaFree(gpu->gemv_input.data);
    cudaFree(gpu->counters);
    if (gpu->stream)
        cudaStreamDestroy(gpu->stream);
    free(gpu);
}

static rf_backend *open_gpu(int index, rf_error *err);

static const rf_backend table = {
    .name = "cuda",
    .layout = "cuda-1",
    .on_gpu = true,
    .prefill_rows = PREFILL_ROWS,
    .close = close_gpu,
    .open_gpu = open_gpu,
    .enable_approximations = enable_approximations,
    .alloc = alloc,
    .free = release,
    .available_bytes = available_bytes,
    .upload = upload,
    .download = download,
    .copy = copy,
    .zero = zero,
    .weight_load = rf_cuda_weight_load,
    .weight_free = rf_cuda_weight_free,
    .weight_write = rf_cuda_weight_write,
    .weight_stream = rf_cuda_weight_stream,
    .prefetch = rf_cuda_prefetch,
    .pin = rf_cuda_pin,
    .unpin = rf_cuda_unpin,
    .weight_bytes = rf_cuda_weight_bytes,
    .kv_page_bytes = rf_cuda_kv_page_bytes,
    .workspace_bytes = workspace_bytes,
    .trim = trim,
    .begin = begin,
    .finish = finish,
    .embed = rf_cuda_embed,
    .linear = rf_cuda_linear,
    .linear_add = rf_cuda_linear_add,
    .feed_forward = rf_cuda_feed_forward,
    .experts = rf_cuda_experts,
    .route = rf_cuda_route,
    .rope_and_store = rf_cuda_rope_and_store,
    .attend = rf_cuda_attend,
    .attention_probe = rf_cuda_attention_probe,
    .delta_net = rf_cuda_delta_net,
    .delta_replay = rf_cuda_delta_replay,
    .add = rf_cuda_add,
    .layer_norm = rf_cuda_layer_norm,
    .activate = rf_cuda_activate,
    .norm_into = rf_cuda_norm_into,
    .convolve_add = rf_cuda_convolve_add,
    .top_k = rf_cuda_top_k,
};

static bool count_gpus(int *n_gpus, rf_error *err)
{
    int driver = 0;
    cudaDriverGetVersion(&driver);
    cudaError_t status = cudaGetDeviceCount(n_gpus);
    if (driver == 0 || status == cudaErrorStubLibrary)
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "there is no NVIDIA driver on this machine; install one, or use --device cpu");
    if (status == cudaErrorNoDevice)
        return rf_fail(err, RF_ERR_UNSUPPORTED, "the NVIDIA driver sees no GPU; check nvidia-smi, or use --device cpu");
    if (status == cudaErrorInsufficientDriver)
        return rf_fail(err, RF_ERR_DEVICE,
                       "the NVIDIA driver is for CUDA %d.%d and riffle was built with CUDA %d; update "
                       "the driver, or build with an older toolkit",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status == cudaErrorSystemDriverMismatch || status == cudaErrorCompatNotSupportedOnDevice)
        return rf_fail(err, RF_ERR_DEVICE,
                       "the NVIDIA driver's library and its kernel module differ, as they do after an update; restart "
                       "the machine, or use --device cpu");
    return rf_cuda_succeeded(status, "starting", err);
}

static bool describe_gpu(struct cudaDeviceProp *properties, int index, rf_error *err)
{
    if (!rf_cuda_succeeded(cudaGetDeviceProperties(properties, index), "starting", err))
        return false;
    if (10 * properties->major < OLDEST_ARCH)
        return rf_fail(err, RF_ERR_DEVICE,
                       "the %s has compute capability %d.%d and riffle needs 8.0 (RTX 30 series or A100); "
                       "use --device cpu or --upstream",
                       properties->name, properties->major, properties->minor);
    return true;
}

static bool start(rf_gpu *gpu)
{
    int current = -1;
    rf_gpu_of(&gpu->be);
    if (cudaGetDevice(&current) != cudaSuccess || current != gpu->be.gpu_index)
        return rf_gpu_check(gpu, cudaErrorDevicesUnavailable, "starting");
    if (!rf_gpu_check(gpu, cudaStreamCreateWithFlags(&gpu->stream, cudaStreamNonBlocking), "starting"))
        return false;
    struct cudaFuncAttributes code;
    cudaError_t status = cudaFuncGetAttributes(&code, rf_gpu_any_kernel());
    if (status != cudaSuccess && status != cudaErrorMemoryAllocation)
        return rf_fail(&gpu->error, RF_ERR_DEVICE,
                       "this build has no code that runs on the %s (%s); build with "
                       "-DCMAKE_CUDA_ARCHITECTURES=%d",
                       gpu->be.device, cudaGetErrorString(status), gpu->arch);
    if (!rf_gpu_check(gpu, status, "starting"))
        return false;
    /* A newer GPU may be running PTX compiled for an older one, in which rf_await_inputs does not wait. */
    gpu->arch = RF_MIN(gpu->arch, code.ptxVersion);
    gpu->overlaps = gpu->arch >= 90;

    size_t counters_bytes = RF_GPU_COUNTERS * sizeof *gpu->counters;
    rf_gpu_check(gpu, cudaMalloc((void **)&gpu->counters, counters_bytes), "starting");
    zero(&gpu->be, gpu->counters, counters_bytes);
    return rf_gpu_ok(gpu) && rf_gpu_open_staging(gpu);
}

static rf_backend *open_gpu(int index, rf_error *err)
{
    int n_gpus;
    struct cudaDeviceProp properties;
    if (!count_gpus(&n_gpus, err) || !describe_gpu(&properties, index, err))
        return NULL;
    rf_gpu *gpu = rf_alloc(1, sizeof *gpu, err);
    if (!gpu)
        return NULL;
    gpu->be = table;
    gpu->be.gpu_index = index;
    gpu->be.n_gpus = n_gpus;
    gpu->be.shares_host_memory = properties.integrated;
    snprintf(gpu->be.device, sizeof gpu->be.device, "%.127s", properties.name);
    gpu->arch = 10 * properties.major + properties.minor;
    gpu->n_sms = properties.multiProcessorCount;
    gpu->shared_bytes = properties.sharedMemPerBlockOptin;
    gpu->has_pool = properties.memoryPoolsSupported;
    if (!start(gpu)) {
        *err = gpu->error;
        close_gpu(&gpu->be);
        return NULL;
    }
    rf_error reason;
    gpu->blas = rf_blas_open(&reason);
    if (!gpu->blas)
        rf_warn("long prompts will be read more slowly: %s", reason.message);
    return &gpu->be;
}

/* If no GPU works, the error is the first one's. */
rf_backend *rf_cuda_open(rf_error *err)
{
    int n_gpus;
    if (!count_gpus(&n_gpus, err))
        return NULL;
    rf_backend *best = open_gpu(0, err);
    for (int index = 1; index < n_gpus; index++) {
        rf_backend *other = open_gpu(index, &(rf_error){0});
        if (!other)
            continue;
        bool is_better = !best || available_bytes(other) > available_bytes(best);
        rf_backend *worse = is_better ? best : other;
        best = is_better ? other : best;
        if (worse)
            close_gpu(worse);
    }
    return best;
}
