#include "backend/cpu/weights.h"

#include <assert.h>

#include "backend/cpu/repack.h"
#include "base/memory.h"
#include "format/blocks.h"

enum { MAX_BLOCK_BYTES = 256, PACKED_PER_ITEM = 2 << 20, EMBEDDED_PER_ITEM = 16 };

static rf_fields fields_of(rf_type type, int n_bytes)
{
    switch (type) {
    case RF_F32:
    case RF_BF16:
    case RF_IQ1_M:
    case RF_NVFP4:
        return (rf_fields){n_bytes, 0, 0, 0};
    case RF_F16:
        return (rf_fields){n_bytes, 0, n_bytes, 0};
    case RF_MXFP4:
        return (rf_fields){n_bytes, 1, 1, 1};
    case RF_Q2_K:
        return (rf_fields){n_bytes, offsetof(rf_block_q2_k, d), n_bytes, 0};
    case RF_Q3_K:
    case RF_Q6_K:
        return (rf_fields){n_bytes, n_bytes - 2, n_bytes, 0};
    default: /* one or two halves, then whole words */
        return (rf_fields){n_bytes, 0, n_bytes % 4 ? 2 : 4, 0};
    }
}

static rf_cpu_weight lay_out(const rf_isa *isa, const rf_matrix *matrix)
{
    rf_type type = rf_repacking_of(matrix->type).stored_type;
    rf_cpu_weight w = {.shape = rf_weight_of(matrix), .stored_type = type};
    if (isa->quantised[type])
        w.form = RF_FORM_GROUPS;
    else if (isa->fixed && type != RF_F32)
        w.form = RF_FORM_FIXED;
    else
        w.form = RF_FORM_FLOATS;
    w.block_values = RF_MAX(RF_GROUP, rf_type_get(type)->block_values);
    w.fields = fields_of(type, (int)rf_type_bytes(type, w.block_values));
    w.n_blocks = RF_CEIL_DIV(matrix->n_cols, w.block_values);
    w.n_strips = RF_CEIL_DIV(matrix->n_rows, RF_STRIP);
    w.strip_bytes = (size_t)w.n_blocks * w.fields.n_bytes * RF_STRIP;
    w.chunk_bytes = rf_type_bytes(type, RF_CHUNK) * RF_STRIP;
    assert(w.fields.n_bytes <= MAX_BLOCK_BYTES);
    return w;
}

static size_t weight_bytes(rf_backend *be, const rf_matrix *matrix)
{
    rf_cpu_weight w = lay_out(((rf_cpu *)be)->isa, matrix);
    return (w.strip_bytes + (w.form == RF_FORM_FIXED ? sizeof *w.scales : 0)) * w.n_strips * matrix->n_stack;
}

static void pack_strip(uint8_t *strip, const uint8_t *rows, int n_rows, size_t row_bytes, rf_fields fields)
{
    for (size_t at = 0; at < row_bytes; at += fields.n_bytes, strip += fields.n_bytes * RF_STRIP) {
        bool is_whole = at + fields.n_bytes <= row_bytes;
        for (int row = 0; row < RF_STRIP; row++) {
            if (is_whole && row < n_rows) {
                __builtin_prefetch(rows + RF_STRIP * (row_bytes + at) + row * fields.n_bytes); /* the next strip's */
                rf_strip_put(strip, row, rows + row * row_bytes + at, fields);
                continue;
            }
            uint8_t padded[MAX_BLOCK_BYTES] = {0};
            if (row < n_rows)
                memcpy(padded, rows + row * row_bytes + at, RF_MIN(row_bytes - at, (size_t)fields.n_bytes));
            rf_strip_put(strip, row, padded, fields);
        }
    }
}

/* As pack_strip, for a type that is repacked. */
static void repack_strip(uint8_t *strip, const uint8_t *rows, int n_rows, size_t row_bytes, const rf_cpu_weight *w)
{
    const rf_type_info *type = rf_type_get(w->shape.type);
    rf_repack_function *repack = rf_repacking_of(w->shape.type).repack;
    size_t stored_bytes = rf_type_bytes(w->stored_type, type->block_values);
    for (size_t at = 0; at < row_bytes; at += type->block_bytes, strip += stored_bytes * RF_STRIP)
        for (int row = 0; row < RF_STRIP; row++) {
            uint8_t stored[MAX_BLOCK_BYTES];
            if (row < n_rows)
                repack(stored, rows + row * row_bytes + at);
            else
                memset(stored, 0, stored_bytes);
            for (size_t done = 0; done < stored_bytes; done += w->fields.n_bytes)
                rf_strip_put(strip + done * RF_STRIP, row, stored + done, w->fields);
        }
}

typedef struct {
    const rf_isa *isa;
    const rf_cpu_weight *w;
    const uint8_t *data;
    int n_strips, strips_per_item;
} pack_job;

static void pack_strips(void *context, int item, int thread)
{
    (void)thread;
    const pack_job *job = context;
    const rf_cpu_weight *w = job->w;
    size_t row_bytes = rf_type_bytes(w->shape.type, w->shape.n_cols);
    for (int i = item * job->strips_per_item; i < RF_MIN(job->n_strips, (item + 1) * job->strips_per_item); i++) {
        int first = i % w->n_strips * RF_STRIP;
        const uint8_t *rows = job->data + ((size_t)(i / w->n_strips) * w->shape.n_rows + first) * row_bytes;
        uint8_t *strip = w->strips.bytes + i * w->strip_bytes;
        if (rf_repacking_of(w->shape.type).repack)
            repack_strip(strip, rows, w->shape.n_rows - first, row_bytes, w);
        else
            pack_strip(strip, rows, w->shape.n_rows - first, row_bytes, w->fields);
        if (w->scales)
            job->isa->fixed->measure(&w->scales[i], strip, RF_CEIL_DIV(w->shape.n_cols, RF_FIXED_BLOCK), w->shape.type);
    }
}

/* A weight whose strips are still to be filled in. */
static rf_cpu_weight *new_weight(const rf_cpu *cpu, void *memory, const rf_matrix *matrix, rf_error *err)
{
    size_t scales_bytes = matrix->scales ? matrix->n_stack * sizeof *matrix->scales : 0;
    rf_cpu_weight *w = rf_alloc(1, sizeof *w + scales_bytes, err);
    if (!w)
        return NULL;
    *w = lay_out(cpu->isa, matrix);
    w->strips.bytes = memory;
    if (matrix->scales)
        w->matrix_scales = (float *)(w + 1);
    if (w->form == RF_FORM_FIXED)
        w->scales = (rf_row_scales *)(w->strips.bytes + (size_t)w->n_strips * matrix->n_stack * w->strip_bytes);
    return w;
}

/* The matrices of a stack from `first` on, as a weight of their own. */
static rf_cpu_weight matrices_from(const rf_cpu_weight *stack, size_t first)
{
    rf_cpu_weight w = *stack;
    w.strips.bytes += first * w.n_strips * w.strip_bytes;
    if (w.scales)
        w.scales += first * w.n_strips;
    if (w.matrix_scales)
        w.matrix_scales += first;
    return w;
}

static void weight_write(rf_backend *be, rf_weight *stack, int index, const rf_matrix *matrix)
{
    const rf_cpu *cpu = (rf_cpu *)be;
    rf_cpu_weight w = matrices_from(rf_cpu_weight_of(stack), index);
    if (matrix->scales)
        memcpy(w.matrix_scales, matrix->scales, matrix->n_stack * sizeof *matrix->scales);
    pack_job job = {cpu->isa, &w, matrix->data, w.n_strips * matrix->n_stack,
                    (int)(PACKED_PER_ITEM / (w.strip_bytes + 1) + 1)};
    job.strips_per_item = RF_MIN(job.strips_per_item, RF_CEIL_DIV(job.n_strips, cpu->n_threads));
    rf_pool_run(cpu->pool, RF_CEIL_DIV(job.n_strips, job.strips_per_item), pack_strips, &job);
}

rf_weight *rf_cpu_weight_load_at(rf_backend *be, void *memory, const rf_matrix *matrix, rf_error *err)
{
    rf_cpu_weight *w = new_weight((rf_cpu *)be, memory, matrix, err);
    if (!w)
        return NULL;
    weight_write(be, &w->shape, 0, matrix);
    return &w->shape;
}

static rf_weight *weight_load(rf_backend *be, const rf_matrix *matrix, rf_error *err)
{
    rf_cpu_weight_memory memory = rf_cpu_weight_memory_new((rf_cpu *)be, weight_bytes(be, matrix), err);
    if (!memory.bytes)
        return NULL;
    rf_cpu_weight *w = (rf_cpu_weight *)rf_cpu_weight_load_at(be, memory.bytes, matrix, err);
    if (!w) {
        rf_cpu_weight_memory_free((rf_cpu *)be, memory);
        return NULL;
    }
    w->strips = memory;
    w->owns_strips = true;
    return &w->shape;
}

static void weight_free(rf_backend *be, rf_weight *weight)
{
    if (weight && rf_cpu_weight_of(weight)->owns_strips)
        rf_cpu_weight_memory_free((rf_cpu *)be, rf_cpu_weight_of(weight)->strips);
    free(weight);
}

bool rf_cpu_has_strips(rf_type type)
{
    return !rf_repacking_of(type).repack;
}

rf_strips rf_cpu_strips(const rf_weight *weight)
{
    const rf_cpu_weight *w = rf_cpu_weight_of(weight);
    rf_matrix matrix = {weight->type,
                        weight->n_stack,
                        weight->n_rows,
                        weight->n_cols,
                        w->strips.bytes,
                        .scales = w->matrix_scales,
                        .rotation = weight->rotation};
    return (rf_strips){matrix, w->fields, w->strip_bytes};
}

static void copy_strips(const rf_isa *isa, const rf_cpu_weight *stack, int first, const rf_matrix *strips)
{
    rf_cpu_weight w = matrices_from(stack, first);
    size_t n_strips = (size_t)strips->n_stack * w.n_strips;
    memcpy(w.strips.bytes, strips->data, n_strips * w.strip_bytes);
    if (strips->scales)
        memcpy(w.matrix_scales, strips->scales, strips->n_stack * sizeof *strips->scales);
    for (size_t i = 0; w.scales && i < n_strips; i++)
        isa->fixed->measure(&w.scales[i], w.strips.bytes + i * w.strip_bytes,
                            RF_CEIL_DIV(w.shape.n_cols, RF_FIXED_BLOCK), w.shape.type);
}

/* With this, the CPU back end defines streaming for the GPUs' tests, and can stand in for a GPU. */
static rf_weight *weight_stream(rf_backend *be, void *memory, const rf_weight *resident, const rf_strips *strips,
                                rf_error *err)
{
    const rf_cpu *cpu = (rf_cpu *)be;
    int n_resident = resident ? resident->n_stack : 0;
    rf_matrix whole = strips->matrix;
    whole.n_stack += n_resident;
    rf_cpu_weight *w = new_weight(cpu, memory, &whole, err);
    if (!w)
        return NULL;
    if (resident) {
        rf_strips first = rf_cpu_strips(resident);
        copy_strips(cpu->isa, w, 0, &first.matrix);
    }
    copy_strips(cpu->isa, w, n_resident, &strips->matrix);
    return &w->shape;
}

typedef struct {
    const rf_row_kernels *kernels;
    rf_tensor out;
    const rf_cpu_weight *table;
    const int32_t *ids;
    float scale;
} embed_job;

static void embed_rows(void *context, int item, int thread)
{
    (void)thread;
    const embed_job *job = context;
    const rf_cpu_weight *w = job->table;
    const rf_type_info *type = rf_type_get(w->stored_type);
    for (int t = item * EMBEDDED_PER_ITEM; t < RF_MIN(job->out.n_rows, (item + 1) * EMBEDDED_PER_ITEM); t++) {
        int id = job->ids[t];
        assert(id >= 0 && id < w->shape.n_rows);
        for (int column = 0; column < w->shape.n_cols; column += w->block_values) {
            uint8_t block[MAX_BLOCK_BYTES];
            rf_strip_get(block, rf_strip_at(w, 0, id / RF_STRIP, column), id % RF_STRIP, w->fields);
            rf_restore_bit_order(block, w->stored_type);
            type->decode(rf_cpu_row(job->out, t) + column, block, RF_MIN(w->block_values, w->shape.n_cols - column));
        }
        for (int column = 0; job->scale != 1 && column < w->shape.n_cols; column++)
            rf_cpu_row(job->out, t)[column] *= job->scale;
        if (rf_is_rotated(&w->shape))
            job->kernels->unrotate(rf_cpu_row(job->out, t), w->shape.n_cols, &w->shape.rotation);
    }
}

static void embed(rf_backend *be, rf_tensor out, const rf_weight *table, const int32_t *ids, float scale)
{
    rf_cpu *cpu = rf_cpu_start(be);
    if (!cpu)
        return;
    const rf_cpu_weight *w = rf_cpu_weight_of(table);
    embed_job job = {cpu->isa->rows, out, w, ids, w->matrix_scales ? scale * w->matrix_scales[0] : scale};
    rf_pool_run(cpu->pool, RF_CEIL_DIV(out.n_rows, EMBEDDED_PER_ITEM), embed_rows, &job);
}

void rf_cpu_add_weights(rf_backend *be)
{
    be->weight_bytes = weight_bytes;
    be->weight_load = weight_load;
    be->weight_free = weight_free;
    be->weight_write = weight_write;
    be->weight_stream = weight_stream;
    be->embed = embed;
}
