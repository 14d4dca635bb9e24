/* cuda.c: the CUDA back end's table: opening the card, its memory, and the two ends of a step.
 *
 * It uses the first card that CUDA_VISIBLE_DEVICES leaves, which is every thread's default. */
#include <stdio.h>
#include <string.h>

#include "backend/cuda/blas.h"
#include "backend/cuda/linear.h"
#include "backend/cuda/weight.h"
#include "base/log.h"
#include "base/memory.h"

enum {
    OLDEST_ARCH = 80,
    FP8_ARCH = 89,
    /* Expanding the weights costs about as much as multiplying 250 rows by them. */
    PREFILL_ROWS = 4096,
};

static void take_shortcuts(rf_backend *be, rf_shortcuts wanted)
{
    const rf_card *card = rf_card_of(be);
    be->shortcuts = (rf_shortcuts){wanted.fp8 && card->arch >= FP8_ARCH && card->blas, wanted.sparse};
}

static void *alloc(rf_backend *be, size_t bytes, rf_error *err)
{
    (void)be;
    void *memory;
    return rf_cuda_succeeded(cudaMalloc(&memory, RF_MAX(bytes, 1)), "allocating", err) ? memory : NULL;
}

static void release(rf_backend *be, void *memory)
{
    rf_card_release(rf_card_of(be), &(rf_card_buffer){.data = memory});
}

static size_t available_bytes(rf_backend *be)
{
    (void)be;
    size_t free_bytes, total_bytes;
    return cudaMemGetInfo(&free_bytes, &total_bytes) == cudaSuccess ? free_bytes : 0;
}

static void upload(rf_backend *be, void *to, const void *host, size_t bytes)
{
    rf_card_upload(rf_card_of(be), to, host, bytes);
}

static void download(rf_backend *be, void *host, const void *from, size_t bytes)
{
    rf_card_download(rf_card_of(be), host, from, bytes);
}

static void copy(rf_backend *be, void *to, const void *from, size_t bytes)
{
    rf_card *card = rf_card_of(be);
    if (rf_card_ok(card))
        rf_card_check(card, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, card->stream), "copying");
}

static void zero(rf_backend *be, void *to, size_t bytes)
{
    rf_card *card = rf_card_of(be);
    if (rf_card_ok(card))
        rf_card_check(card, cudaMemsetAsync(to, 0, bytes, card->stream), "clearing memory");
}

static size_t workspace_bytes(rf_backend *be, const rf_extent *extent)
{
    const rf_card *card = rf_card_of(be);
    size_t needs[] = {rf_cuda_linear_workspace(extent), rf_cuda_attention_workspace(card, extent),
                      rf_cuda_delta_workspace(card, extent)};
    size_t most = RF_LOAD_SLAB_BYTES;
    for (size_t i = 0; i < RF_COUNT(needs); i++)
        most = RF_MAX(most, needs[i]);
    return RF_ROUND_UP(most, RF_CARD_GRAIN) + RF_CARD_GRAIN; /* and the step's tables */
}

static void trim(rf_backend *be)
{
    rf_card *card = rf_card_of(be);
    rf_card_release(card, &card->workspace);
}

static size_t count_pages(const rf_run *run)
{
    return run->pages ? RF_CEIL_DIV((size_t)run->position + run->n_rows, RF_PAGE_TOKENS) : 0;
}

/* The tables go up in one piece: the runs, each row's run, and then every run's pages. */
static void begin(rf_backend *be, const rf_run *runs, int n_runs)
{
    rf_card *card = rf_card_of(be);
    int n_rows = n_runs ? runs[n_runs - 1].first_row + runs[n_runs - 1].n_rows : 0;
    card->step = (rf_card_step){.n_runs = n_runs, .n_rows = n_rows, .host_runs = runs};
    size_t n_words = n_rows;
    for (int i = 0; i < n_runs; i++)
        n_words += count_pages(&runs[i]);
    size_t bytes = n_runs * sizeof(rf_card_run) + n_words * sizeof(int32_t);
    rf_card_run *card_runs = n_runs ? rf_card_reserve(card, &card->tables, bytes) : NULL;
    rf_card_run *host_runs = card_runs ? rf_alloc(1, bytes, &card->error) : NULL;
    if (!host_runs)
        return;

    int32_t *card_words = (int32_t *)(card_runs + n_runs), *host_words = (int32_t *)(host_runs + n_runs);
    size_t at = n_rows;
    for (int i = 0; i < n_runs; i++) {
        const rf_run *run = &runs[i];
        host_runs[i] = (rf_card_run){run->first_row,    run->n_rows,     run->position,
                                     run->n_probe_rows, card_words + at, run->recurrent};
        for (int t = 0; t < run->n_rows; t++)
            host_words[run->first_row + t] = i;
        for (size_t page = 0; page < count_pages(run); page++)
            host_words[at++] = run->pages[page];
    }
    rf_card_upload(card, card_runs, host_runs, bytes);
    free(host_runs);
    card->step.runs = card_runs;
    card->step.row_runs = card_words;
}

static bool finish(rf_backend *be, rf_error *err)
{
    rf_card *card = rf_card_of(be);
    card->step = (rf_card_step){0};
    if (rf_card_check(card, cudaStreamSynchronize(card->stream), "running a step"))
        return true;
    /* A fault in a kernel or in the hardware spoils CUDA's context: from then on every call reports it. */
    be->is_lost = !rf_cuda_succeeded(cudaStreamSynchronize(card->stream), "running a step", &card->error);
    *err = card->error;
    card->error.code = RF_OK;
    return false;
}

static void close_card(rf_backend *be)
{
    rf_card *card = rf_card_of(be);
    if (card->stream)
        cudaStreamSynchronize(card->stream);
    rf_blas_close(card->blas);
    rf_card_close_staging(card);
    cudaFree(card->workspace.data);
    cudaFree(card->tables.data);
    cudaFree(card->counters);
    if (card->stream)
        cudaStreamDestroy(card->stream);
    free(card);
}

static const rf_backend table = {
    .name = "cuda",
    .layout = "cuda-1",
    .on_card = true,
    .prefill_rows = PREFILL_ROWS,
    .close = close_card,
    .take_shortcuts = take_shortcuts,
    .alloc = alloc,
    .free = release,
    .available_bytes = available_bytes,
    .upload = upload,
    .download = download,
    .copy = copy,
    .zero = zero,
    .weight_load = rf_cuda_weight_load,
    .weight_free = rf_cuda_weight_free,
    .weight_bytes = rf_cuda_weight_bytes,
    .kv_page_bytes = rf_cuda_kv_page_bytes,
    .workspace_bytes = workspace_bytes,
    .trim = trim,
    .begin = begin,
    .finish = finish,
    .embed = rf_cuda_embed,
    .project = rf_cuda_project,
    .project_add = rf_cuda_project_add,
    .feed_forward = rf_cuda_feed_forward,
    .experts = rf_cuda_experts,
    .rope_and_store = rf_cuda_rope_and_store,
    .attend = rf_cuda_attend,
    .attention_mass = rf_cuda_attention_mass,
    .delta_net = rf_cuda_delta_net,
    .delta_replay = rf_cuda_delta_replay,
    .add = rf_cuda_add,
    .layer_norm = rf_cuda_layer_norm,
    .gelu = rf_cuda_gelu,
    .norm_into = rf_cuda_norm_into,
    .convolve_add = rf_cuda_convolve_add,
    .rank = rf_cuda_rank,
};

static bool find_card(struct cudaDeviceProp *properties, rf_error *err)
{
    int driver = 0, n_cards = 0;
    cudaDriverGetVersion(&driver);
    cudaError_t status = cudaGetDeviceCount(&n_cards);
    if (driver == 0 || status == cudaErrorStubLibrary)
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "there is no NVIDIA driver on this machine; install one, or use --device cpu");
    if (status == cudaErrorNoDevice)
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "the NVIDIA driver sees no card; check nvidia-smi, or use --device cpu");
    if (status == cudaErrorInsufficientDriver)
        return rf_fail(err, RF_ERR_DEVICE,
                       "the NVIDIA driver is for CUDA %d.%d and riffle was built with CUDA %d; update "
                       "the driver, or build with an older toolkit",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status == cudaErrorSystemDriverMismatch || status == cudaErrorCompatNotSupportedOnDevice)
        return rf_fail(err, RF_ERR_DEVICE,
                       "the NVIDIA driver's library and its kernel module differ, as they do after an update; restart "
                       "the machine, or use --device cpu");
    if (!rf_cuda_succeeded(status, "starting", err) ||
        !rf_cuda_succeeded(cudaGetDeviceProperties(properties, 0), "starting", err))
        return false;
    return 10 * properties->major >= OLDEST_ARCH ||
           rf_fail(err, RF_ERR_DEVICE,
                   "the %s has compute capability %d.%d and riffle needs 8.0 (RTX 30 series or A100); "
                   "use --device cpu or --upstream",
                   properties->name, properties->major, properties->minor);
}

static bool start(rf_card *card)
{
    if (!rf_card_check(card, cudaStreamCreateWithFlags(&card->stream, cudaStreamNonBlocking), "starting"))
        return false;
    struct cudaFuncAttributes code;
    cudaError_t status = cudaFuncGetAttributes(&code, rf_card_any_kernel());
    if (status != cudaSuccess && status != cudaErrorMemoryAllocation)
        return rf_fail(&card->error, RF_ERR_DEVICE,
                       "this build has no code that runs on the %s (%s); build with "
                       "-DCMAKE_CUDA_ARCHITECTURES=%d",
                       card->be.device, cudaGetErrorString(status), card->arch);
    if (!rf_card_check(card, status, "starting"))
        return false;
    /* A newer card may be running code that was compiled for an older one, which would not wait for its inputs. */
    card->arch = RF_MIN(card->arch, code.ptxVersion);
    card->overlaps = card->arch >= 90;

    size_t counters_bytes = RF_CARD_COUNTERS * sizeof *card->counters;
    rf_card_check(card, cudaMalloc((void **)&card->counters, counters_bytes), "starting");
    zero(&card->be, card->counters, counters_bytes);
    return rf_card_ok(card) && rf_card_open_staging(card);
}

rf_backend *rf_cuda_open(rf_error *err)
{
    struct cudaDeviceProp properties;
    rf_card *card = find_card(&properties, err) ? rf_alloc(1, sizeof *card, err) : NULL;
    if (!card)
        return NULL;
    card->be = table;
    snprintf(card->be.device, sizeof card->be.device, "%.127s", properties.name);
    card->arch = 10 * properties.major + properties.minor;
    card->n_sms = properties.multiProcessorCount;
    card->shared_bytes = properties.sharedMemPerBlockOptin;
    card->has_pool = properties.memoryPoolsSupported;
    if (!start(card)) {
        *err = card->error;
        close_card(&card->be);
        return NULL;
    }
    rf_error reason;
    if (!(card->blas = rf_blas_open(&reason)))
        rf_warn("long prompts will be read more slowly: %s", reason.message);
    return &card->be;
}
