/* backend.h: the table of operations that every model's forward pass calls.
 *
 * `ref` is plain scalar loops and defines each operation; the others are tested against it. Operations are
 * coarse, so that a back end can fuse their stages and keep intermediate values in its own format. They accept any
 * shape. A step is one forward pass over a batch, and a row is one token of that batch.
 *
 * Errors.     Operations may run asynchronously and return nothing. The back end records the first failure, skips later
 *             operations, and reports the failure from `finish`. It is then usable again, unless `is_lost` is set.
 * Exactness.  Results are batch-invariant. A row's result is bit-identical whichever other rows are in its step,
 *             however its sequence was split into steps, whichever pages store it and however many threads run. On a
 *             GPU this is true for steps of up to RF_EXACT_ROWS rows; larger steps agree within rounding, which
 *             is that of int8 if `approximations` has it.
 * Threads.    One thread at a time may call a back end. It need not be the thread that opened it. */
#pragma once

#include "backend/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "base/buf.h"
#include "base/error.h"

typedef struct rf_backend rf_backend;

typedef enum {
    RF_PRECISION_F16,
    RF_PRECISION_AUTO, /* int8 on the GPUs and for the models that gain from it */
    RF_PRECISION_INT8,
} rf_precision;

/* Prefill speed-ups that change the result by more than rounding. They never apply to a step of RF_EXACT_ROWS rows or
 * fewer. */
typedef struct {
    rf_precision precision; /* of the matmuls of long steps */
    double sparse;          /* if above 0, attention skips blocks whose weight is below this fraction of the largest */
} rf_approximations;

struct rf_backend {
    const char *name; /* "ref", "cpu", "cuda" or "vulkan" */
    char device[128]; /* for display: "NVIDIA H200", "AVX-512 VNNI, 8 threads" */
    char layout[64];  /* saved KV pages and states are valid only on a back end with the same string */
    bool on_gpu;      /* the back end's memory is not host memory */
    int prefill_rows; /* the step size at which prefill is fastest */

    bool drives_display;     /* a desktop shares the GPU, so free memory will vary */
    bool shares_host_memory; /* an integrated GPU: moving weights to the host would free nothing */
    int gpu_index, n_gpus;   /* this GPU's number among those of its back end; n_gpus may be 0 for 1 */

    rf_approximations approximations; /* those that are enabled */
    bool is_lost; /* set by `finish`: device memory is lost, and nothing works until the process restarts */

    void (*close)(rf_backend *be);

    /* Opens a GPU of the same back end, which may be this one again. NULL if n_gpus is 0. */
    rf_backend *(*open_gpu)(int index, rf_error *err);

    /* Enables those of `wanted` that the back end supports, and records them in `approximations`. Call it before
     * loading any weight. NULL if the back end supports none. */
    void (*enable_approximations)(rf_backend *be, rf_approximations wanted);

    /* Allocations are aligned to 256 bytes. Host memory is committed only when it is first written. */
    void *(*alloc)(rf_backend *be, size_t bytes, rf_error *err);
    void (*free)(rf_backend *be, void *memory); /* accepts NULL */
    size_t (*available_bytes)(rf_backend *be);

    /* Like `alloc`, but it may pass the device's limit on one allocation, so only copies may span two items. An rf_kv's
     * pages may be its items. NULL if the back end has no such limit: call rf_backend_alloc_array. */
    void *(*alloc_array)(rf_backend *be, size_t n_items, size_t item_bytes, rf_error *err);

    /* Copies run in order with the other operations. The host buffer has been read or filled when they return. */
    void (*upload)(rf_backend *be, void *to, const void *host, size_t bytes);
    void (*download)(rf_backend *be, void *host, const void *from, size_t bytes);
    void (*copy)(rf_backend *be, void *to, const void *from, size_t bytes);
    void (*zero)(rf_backend *be, void *to, size_t bytes);

    rf_weight *(*weight_load)(rf_backend *be, const rf_matrix *matrix, rf_error *err);
    void (*weight_free)(rf_backend *be, rf_weight *weight); /* accepts NULL */

    /* For models that keep weights on the host. Each may be NULL, and the comment says what then happens.
     *
     * weight_write   Replaces one matrix of a stack by `matrix`, which is not a stack. Else the resident experts never
     *                change.
     * weight_stream  Makes a temporary weight in `memory`, which has its weight_bytes: the matrices of `resident`
     *                (NULL for none), and then those of `strips`, whose data is in the back end's memory. It waits for
     *                any `prefetch`. weight_free leaves `memory` alone, and may be called while operations that use the
     *                weight are queued. Else the CPU computes with host weights in prefill too.
     * prefetch       An upload that starts when the earlier operations end, and runs beside the later ones. `host`
     *                must stay valid until `finish`. Else `upload` is used.
     * pin, unpin     Make prefetching from a range of host memory faster. */
    void (*weight_write)(rf_backend *be, rf_weight *stack, int index, const rf_matrix *matrix);
    rf_weight *(*weight_stream)(rf_backend *be, void *memory, const rf_weight *resident, const rf_strips *strips,
                                rf_error *err);
    void (*prefetch)(rf_backend *be, void *to, const void *host, size_t bytes);
    bool (*pin)(rf_backend *be, void *host, size_t bytes, rf_error *err);
    void (*unpin)(rf_backend *be, void *host);

    /* Sizes for memory planning. The workspace grows on demand, and `trim` frees it. */
    size_t (*weight_bytes)(rf_backend *be, const rf_matrix *matrix); /* ignores `data` */
    size_t (*kv_page_bytes)(rf_backend *be, rf_kv_shape shape);
    size_t (*workspace_bytes)(rf_backend *be, const rf_max_shapes *max_shapes);
    void (*trim)(rf_backend *be);

    /* A step is `begin`, then operations, then `finish`. `spans` is host memory and must stay valid until `finish`;
     * only attention and the delta net read it. `finish` waits for all queued work, and may also be called outside a
     * step. */
    void (*begin)(rf_backend *be, const rf_batch_span *spans, int n_spans);
    bool (*finish)(rf_backend *be, rf_error *err);

    /* out[t] = scale table[ids[t]]; `ids` is host memory. */
    void (*embed)(rf_backend *be, rf_tensor out, const rf_weight *table, const int32_t *ids, float scale);

    /* to[i].out = to[i].linear(norm(x)), for up to RF_MAX_PROJECTIONS projections of the same input. In a step of up
     * to RF_EXACT_ROWS rows, `out` may have fewer columns than the weight has rows, if they are a multiple of
     * RF_PREFIX_ROWS. Only those first rows are then read. */
    void (*linear)(rf_backend *be, const rf_projection *to, int n_projections, rf_tensor x, rf_norm norm);

    /* x += linear(h) */
    void (*linear_add)(rf_backend *be, rf_tensor x, rf_tensor h, rf_linear linear);

    /* x += ffn(norm(h)) and x += moe(norm(h)), where h may be x. */
    void (*feed_forward)(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_ffn *ffn);
    void (*experts)(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_moe *moe);

    /* The choices that `experts` would make. NULL if the back end lacks this or ignores rf_moe's `given`; the CPU then
     * takes no share of its experts. */
    void (*route)(rf_backend *be, rf_expert_choices out, rf_tensor h, rf_norm norm, const rf_moe *moe);

    /* Applies the norms and then RoPE to q and k, and writes k and v to their spans' pages. Afterwards q is in a format
     * that only `attend` and `attention_probe` can read, and the contents of k and v are undefined. With no query
     * heads, q has no columns. In a layer that reads another layer's pages, k and v have no columns and nothing is
     * stored. `v` may be the same tensor as `k`: the values are then the keys before their norm and RoPE. */
    void (*rope_and_store)(rf_backend *be, rf_tensor q, rf_tensor k, rf_tensor v, const rf_attention *attention);

    /* out [T, H head_dim] = softmax(scale q . k) v, where each row attends to the sequence of its span. */
    void (*attend)(rf_backend *be, rf_tensor out, rf_tensor q, const rf_attention *attention);

    /* Reports attention weights. Row i of `out` is the softmax weight that head heads[i] (host) gives to each token,
     * averaged over a span's probe rows, or zero if the span has none. Each span takes position + n_rows columns, in
     * order. Sinks are ignored. Requires causal attention, and f16 keys in page group 0. */
    void (*attention_probe)(rf_backend *be, rf_tensor out, rf_tensor q, const rf_attention *attention,
                            const int *heads);

    /* out [T, Hv dv]. Advances each span's recurrent state. The contents of `in` are undefined afterwards. */
    void (*delta_net)(rf_backend *be, rf_tensor out, const rf_delta_input *in, const rf_delta_net *net);

    /* Commits accepted draft tokens after a speculative step. Advances each span's state exactly as `delta_net` would,
     * for several recorded layers (host) that have one shape and `speculative` unset. It needs a step of its own, whose
     * spans omit the rejected rows. */
    void (*delta_replay)(rf_backend *be, const rf_delta_record *layers, int n_layers);

    /* In-place operations.
     * add:        x = *scale (x + norm(y)), where `scale` may be NULL for 1
     * layer_norm: x = (x - mean) / sqrt(variance + eps) * weight + bias
     * activate:   x = f(x) */
    void (*add)(rf_backend *be, rf_tensor x, rf_tensor y, rf_norm norm, const float *scale);
    void (*layer_norm)(rf_backend *be, rf_tensor x, rf_norm norm, const float *bias);
    void (*activate)(rf_backend *be, rf_tensor x, const rf_elementwise *f);

    /* Operations mainly for draft heads. `out` and `x` must not overlap.
     * norm_into:    writes norm(x) to the columns of `out` that start at `first_col`
     * convolve_add: out += conv(x) */
    void (*norm_into)(rf_backend *be, rf_tensor out, int first_col, rf_tensor x, rf_norm norm);
    void (*convolve_add)(rf_backend *be, rf_tensor out, rf_tensor x, const rf_convolution *conv);

    /* best [T, n_best] = the largest entries of each row's log softmax, in descending order. Ties go to the lower id,
     * and NaN counts as -inf. `n_best` may exceed neither RF_MAX_TOP_K nor the number of columns. */
    void (*top_k)(rf_backend *be, rf_top_token *best, int n_best, rf_tensor logits);
};

typedef enum { RF_DEVICE_AUTO, RF_DEVICE_CPU, RF_DEVICE_CUDA, RF_DEVICE_VULKAN } rf_device;

/* RF_DEVICE_AUTO uses the first that works of CUDA, Vulkan on a real GPU, and the CPU. With `n_threads` 0, the count
 * suits the machine. */
rf_backend *rf_backend_open(rf_device device, int n_threads, rf_error *err);

/* Appends a line for each device of each back end, or the reason why a back end has none. */
bool rf_backend_list_devices(rf_buf *out, rf_error *err);

/* Lets back ends save compiled code under this folder. Call it before any thread opens one. */
void rf_backend_set_cache_dir(const char *path);

void *rf_backend_alloc_array(rf_backend *be, size_t n_items, size_t item_bytes, rf_error *err);

/* Enables the approximations that the back end supports, and warns about the rest. Those that a user must ask for are
 * appended to its `layout`. RF_PRECISION_AUTO is not: it is near enough to f16 to share its saved pages. */
void rf_backend_enable_approximations(rf_backend *be, rf_approximations wanted);

rf_backend *rf_ref_open(rf_error *err);

/* `isa` is a name from rf_cpu_isa, or NULL for the best. */
rf_backend *rf_cpu_open(int n_threads, const char *isa, rf_error *err);

/* The CPU back end's weight_load, into `memory` of its weight_bytes, which weight_free leaves alone. */
rf_weight *rf_cpu_weight_load_at(rf_backend *be, void *memory, const rf_matrix *matrix, rf_error *err);

/* Whether the CPU back end stores a type's blocks as they are, and so whether its weights have rf_cpu_strips. */
bool rf_cpu_has_strips(rf_type type);
rf_strips rf_cpu_strips(const rf_weight *weight);

/* The name of the index-th instruction set that this processor supports, best first; NULL past the last. */
const char *rf_cpu_isa(int index);

/* Only in a build that defines RF_HAVE_CUDA. Opens the usable GPU with the most free memory. RF_ERR_UNSUPPORTED means
 * that there is no GPU or no driver. */
rf_backend *rf_cuda_open(rf_error *err);

#ifdef __cplusplus
}
#endif
