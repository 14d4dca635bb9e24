#include "support/pretend_gpu.h"

#include "base/macros.h"
#include "base/memory.h"
#include "support/check.h"

enum { MAX_BLOCKS = 2048 };

typedef struct {
    const char *start; /* an allocation, or an rf_weight; NULL if the entry is free */
    size_t n_bytes, counted_bytes;
    int gpu;
} block;

rf_pretend_state rf_pretend[RF_N_PRETEND_GPUS];
int rf_n_pretend_gpus;
size_t rf_pretend_weight_factor;

static rf_backend cpu;
static block blocks[MAX_BLOCKS];
static int n_blocks;

void rf_pretend_reset(int n_gpus, size_t capacity_bytes, size_t weight_factor)
{
    for (int i = 0; i < RF_N_PRETEND_GPUS; i++)
        rf_pretend[i] = (rf_pretend_state){.capacity_bytes = capacity_bytes};
    rf_n_pretend_gpus = n_gpus;
    rf_pretend_weight_factor = weight_factor;
}

static void *remember(rf_backend *be, void *start, size_t n_bytes, size_t counted_bytes)
{
    rf_pretend_state *gpu = &rf_pretend[be->gpu_index];
    assert_true(start && n_blocks < MAX_BLOCKS);
    blocks[n_blocks++] = (block){start, n_bytes, counted_bytes, be->gpu_index};
    gpu->used_bytes += counted_bytes;
    gpu->peak_bytes = RF_MAX(gpu->peak_bytes, gpu->used_bytes);
    return start;
}

/* The block that has all of the range, which must be the back end's. */
static block *own(const rf_backend *be, const void *start, size_t n_bytes)
{
    if (!start || !n_bytes)
        return NULL;
    for (block *b = blocks; b < blocks + n_blocks; b++)
        if ((const char *)start >= b->start && (const char *)start + n_bytes <= b->start + b->n_bytes) {
            assert_int_equal(b->gpu, be->gpu_index);
            return b;
        }
    fail_msg("an operand is in no GPU's memory");
    return NULL;
}

static void forget(rf_backend *be, const void *start)
{
    block *b = own(be, start, 1);
    if (!b)
        return;
    rf_pretend[be->gpu_index].used_bytes -= b->counted_bytes;
    *b = blocks[--n_blocks];
}

static size_t available_bytes(rf_backend *be)
{
    const rf_pretend_state *gpu = &rf_pretend[be->gpu_index];
    return gpu->capacity_bytes - RF_MIN(gpu->used_bytes, gpu->capacity_bytes);
}

static void *alloc(rf_backend *be, size_t bytes, rf_error *err)
{
    size_t largest = rf_pretend[be->gpu_index].largest_allocation;
    if (bytes > available_bytes(be) || (largest && bytes > largest)) {
        rf_error_set(err, RF_ERR_MEMORY, "the GPU ran out of memory");
        return NULL;
    }
    return remember(be, cpu.alloc(be, bytes, err), bytes, bytes);
}

static void release(rf_backend *be, void *memory)
{
    forget(be, memory);
    cpu.free(be, memory);
}

static size_t weight_bytes(rf_backend *be, const rf_matrix *matrix)
{
    return cpu.weight_bytes(be, matrix) * rf_pretend_weight_factor;
}

static rf_weight *weight_load(rf_backend *be, const rf_matrix *matrix, rf_error *err)
{
    own(be, matrix->rotation.signs, 1);
    return remember(be, cpu.weight_load(be, matrix, err), 1, weight_bytes(be, matrix));
}

static rf_weight *weight_stream(rf_backend *be, void *memory, const rf_weight *resident, const rf_strips *strips,
                                rf_error *err)
{
    own(be, resident, 1);
    own(be, strips->matrix.data, cpu.weight_bytes(be, &strips->matrix));
    own(be, strips->matrix.rotation.signs, 1);
    rf_pretend[be->gpu_index].n_streamed++;
    return remember(be, cpu.weight_stream(be, memory, resident, strips, err), 1, 0);
}

static void weight_free(rf_backend *be, rf_weight *weight)
{
    forget(be, weight);
    cpu.weight_free(be, weight);
}

static void upload(rf_backend *be, void *to, const void *host, size_t bytes)
{
    own(be, to, bytes);
    cpu.upload(be, to, host, bytes);
}

static void download(rf_backend *be, void *host, const void *from, size_t bytes)
{
    own(be, from, bytes);
    cpu.download(be, host, from, bytes);
}

static void copy(rf_backend *be, void *to, const void *from, size_t bytes)
{
    own(be, to, bytes);
    own(be, from, bytes);
    cpu.copy(be, to, from, bytes);
}

#define OWN_ALL(be, ...) own_all(be, (const void *[]){__VA_ARGS__}, RF_COUNT(((const void *[]){__VA_ARGS__})))

static void own_all(const rf_backend *be, const void *const *pointers, size_t n)
{
    for (size_t i = 0; i < n; i++)
        own(be, pointers[i], 1);
}

static void begin(rf_backend *be, const rf_batch_span *spans, int n_spans)
{
    for (int i = 0; i < n_spans; i++)
        own(be, spans[i].recurrent, 1);
    cpu.begin(be, spans, n_spans);
}

static void embed(rf_backend *be, rf_tensor out, const rf_weight *table, const int32_t *ids, float scale)
{
    OWN_ALL(be, out.data, table);
    cpu.embed(be, out, table, ids, scale);
}

static void linear(rf_backend *be, const rf_projection *to, int n_projections, rf_tensor x, rf_norm norm)
{
    for (int i = 0; i < n_projections; i++)
        OWN_ALL(be, x.data, norm.weight, to[i].out.data, to[i].linear.weight, to[i].linear.bias);
    cpu.linear(be, to, n_projections, x, norm);
}

static void feed_forward(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_ffn *ffn)
{
    OWN_ALL(be, x.data, h.data, norm.weight, ffn->gate, ffn->up, ffn->down);
    cpu.feed_forward(be, x, h, norm, ffn);
}

static void experts(rf_backend *be, rf_tensor x, rf_tensor h, rf_norm norm, const rf_moe *moe)
{
    OWN_ALL(be, x.data, h.data, norm.weight, moe->router, moe->routed.up, moe->up_bias, moe->given.experts);
    for (int i = 0; moe->given.experts && i < h.n_rows * moe->n_used; i++)
        assert_in_range(moe->given.experts[i], 0, moe->routed.up->n_stack - 1);
    cpu.experts(be, x, h, norm, moe);
}

static void rope_and_store(rf_backend *be, rf_tensor q, rf_tensor k, rf_tensor v, const rf_attention *a)
{
    OWN_ALL(be, q.data, a->kv.base, a->rope.frequencies, a->q_norm.weight, a->v_norm.weight, a->sinks);
    cpu.rope_and_store(be, q, k, v, a);
}

static void norm_into(rf_backend *be, rf_tensor out, int first_col, rf_tensor x, rf_norm norm)
{
    if (x.n_rows)
        OWN_ALL(be, out.data, x.data, norm.weight);
    cpu.norm_into(be, out, first_col, x, norm);
}

static void add(rf_backend *be, rf_tensor x, rf_tensor y, rf_norm norm, const float *scale)
{
    OWN_ALL(be, x.data, y.data, norm.weight, scale);
    cpu.add(be, x, y, norm, scale);
}

rf_backend *rf_pretend_gpu_open(int index, rf_error *err)
{
    rf_backend *be = rf_cpu_open(1, NULL, err);
    if (!be)
        return NULL;
    cpu = *be;
    be->on_gpu = true;
    be->gpu_index = index;
    be->n_gpus = rf_n_pretend_gpus;
    be->open_gpu = rf_pretend_gpu_open;
    be->available_bytes = available_bytes;
    be->alloc = alloc;
    be->free = release;
    be->weight_bytes = weight_bytes;
    be->weight_load = weight_load;
    be->weight_stream = weight_stream;
    be->weight_free = weight_free;
    be->upload = upload;
    be->download = download;
    be->copy = copy;
    be->begin = begin;
    be->embed = embed;
    be->linear = linear;
    be->feed_forward = feed_forward;
    be->experts = experts;
    be->rope_and_store = rope_and_store;
    be->norm_into = norm_into;
    be->add = add;
    return be;
}
