/* matmul.c: cache-blocked matmul. A unit of work is a tile of input rows times a panel of a few strips. It steps
 * through the columns a chunk at a time, so that a chunk of input is loaded once per panel, and a chunk of a strip once
 * per tile. */
#include "backend/cpu/matmul.h"

#include <stdatomic.h>

enum {
    TILE_ROWS = 96,
    PANEL_STRIPS = 4,
    PREFETCH_BYTES = RF_WINDOW_BYTES, /* the prefetch distance when strips are streamed one at a time */
    FILLED_PER_ITEM = 8,
};

typedef float strip_sums[TILE_ROWS * RF_STRIP];
_Static_assert(sizeof(strip_sums) * 2 * PANEL_STRIPS <= RF_SCRATCH_BYTES, "a gated panel's sums fit the scratch");

static size_t groups_per_row(int n_cols)
{
    return RF_CEIL_DIV(n_cols, RF_GROUP);
}

static size_t fixed_blocks_per_row(int n_cols)
{
    return groups_per_row(n_cols) * (RF_GROUP / RF_FIXED_BLOCK);
}

static size_t floats_per_row(int n_cols)
{
    return (size_t)RF_CEIL_DIV(n_cols, RF_CHUNK) * RF_CHUNK_STRIDE;
}

size_t rf_input_bytes(int n_rows, int n_cols)
{
    return n_rows * (groups_per_row(n_cols) * sizeof(rf_q8_group) +
                     fixed_blocks_per_row(n_cols) * sizeof(rf_fixed_block) + floats_per_row(n_cols) * sizeof(float));
}

rf_input rf_input_alloc(rf_cpu *cpu, int n_rows, int n_cols, unsigned forms)
{
    rf_input in = {.n_rows = n_rows, .n_cols = n_cols};
    if (forms & RF_FORM_GROUPS)
        in.groups = rf_cpu_bump(cpu, n_rows * groups_per_row(n_cols), sizeof *in.groups);
    if (forms & RF_FORM_FIXED)
        in.fixed_blocks = rf_cpu_bump(cpu, n_rows * fixed_blocks_per_row(n_cols), sizeof *in.fixed_blocks);
    if (forms & RF_FORM_FLOATS)
        in.floats = rf_cpu_bump(cpu, n_rows * floats_per_row(n_cols), sizeof *in.floats);
    return in;
}

static rf_tile tile_at(const rf_input *in, int first_row)
{
    return (rf_tile){
        .n_rows = RF_MIN(TILE_ROWS, in->n_rows - first_row),
        .groups = in->groups ? in->groups + first_row * groups_per_row(in->n_cols) : NULL,
        .fixed_blocks = in->fixed_blocks ? in->fixed_blocks + first_row * fixed_blocks_per_row(in->n_cols) : NULL,
        .floats = in->floats ? in->floats + first_row * floats_per_row(in->n_cols) : NULL,
    };
}

typedef struct {
    const rf_row_kernels *kernels;
    const rf_input *inputs;
    int n_rows;
    rf_tensor x;
    rf_norm norm;
    const int *source_rows;
} fill_job;

static void fill_rows(void *context, int item, int thread)
{
    (void)thread;
    const fill_job *job = context;
    const rf_input *in = job->inputs;
    int first = item * FILLED_PER_ITEM;
    for (int i = first, row = first; i < RF_MIN(job->n_rows, first + FILLED_PER_ITEM); i++, row++) {
        for (; row >= in->n_rows; in++)
            row -= in->n_rows;
        rf_tile tile = tile_at(in, row - row % TILE_ROWS);
        const float *x = rf_cpu_row(job->x, job->source_rows ? job->source_rows[i] : i);
        if (in->rotation)
            job->kernels->fill_rotated(&tile, row % TILE_ROWS, x, in->n_cols, job->norm, in->rotation);
        else
            job->kernels->fill_row(&tile, row % TILE_ROWS, x, in->n_cols, job->norm);
    }
}

void rf_inputs_fill(rf_cpu *cpu, const rf_input *inputs, int n_inputs, rf_tensor x, rf_norm norm,
                    const int *source_rows)
{
    if (rf_cpu_failed(cpu))
        return;
    fill_job job = {cpu->isa->rows, inputs, 0, x, norm, source_rows};
    for (int i = 0; i < n_inputs; i++)
        job.n_rows += inputs[i].n_rows;
    rf_pool_run(cpu->pool, RF_CEIL_DIV(job.n_rows, FILLED_PER_ITEM), fill_rows, &job);
}

typedef struct {
    rf_tile tile;
    int matrix, first_strip, n_strips;
    bool is_first, is_last; /* among the consecutive units that a thread claimed from one matmul */
} unit;

/* Some columns of one strip. */
typedef struct {
    int column, n_cols;
    const uint8_t *strip, *ahead;
    const rf_row_scales *scales;
} chunk;

static void multiply_chunk(const rf_isa *isa, float *sums, const rf_tile *tile, const rf_cpu_weight *w, chunk c)
{
    int n_rows = tile->n_rows;
    if (w->form == RF_FORM_GROUPS) {
        const rf_q8_group *x = tile->groups + (size_t)(c.column / RF_GROUP) * n_rows;
        isa->quantised[w->stored_type](sums, x, n_rows, c.strip, c.n_cols / RF_GROUP, c.ahead);
    } else if (w->form == RF_FORM_FIXED) {
        const rf_fixed_block *x = tile->fixed_blocks + (size_t)(c.column / RF_FIXED_BLOCK) * n_rows;
        rf_fixed_job job = {sums, x, n_rows, RF_CEIL_DIV(c.n_cols, RF_FIXED_BLOCK), c.scales, c.strip, c.ahead};
        isa->fixed->multiply(&job, w->shape.type);
    } else {
        const float *x = tile->floats + (size_t)(c.column / RF_CHUNK) * n_rows * RF_CHUNK_STRIDE;
        isa->dense[w->shape.type](&(rf_dense_job){sums, RF_STRIP, false, x, n_rows, c.n_cols, c.strip, c.ahead});
    }
}

static const uint8_t *window_of(const uint8_t *address)
{
    return address - (uintptr_t)address % RF_WINDOW_BYTES;
}

/* The address to prefetch while reading the chunk that is `offset` bytes into strip s of the panel. */
static const uint8_t *prefetch_address(const unit *u, const rf_cpu_weight *w, const uint8_t *panel, int s,
                                       size_t offset)
{
    if (u->tile.n_rows > RF_STREAMING_ROWS || u->n_strips > 1)
        return panel + offset + (s + 1 < u->n_strips ? (s + 1) * w->strip_bytes : w->chunk_bytes);
    const uint8_t *ahead = panel + offset + PREFETCH_BYTES;
    bool is_past_claim = u->is_last && window_of(ahead) >= panel + w->strip_bytes;
    return is_past_claim ? panel + offset : ahead;
}

/* Prefetches what the kernels will not: the lines from `start` on whose turn has passed. */
static void start_streams(const uint8_t *start)
{
    if (rf_cpu_prefetches_in_order) {
        rf_prefetch(start, PREFETCH_BYTES);
        return;
    }
    const uint8_t *next_window = window_of(start) + RF_WINDOW_BYTES;
    rf_prefetch(start, next_window - start);
    for (const uint8_t *at = next_window; at < start + PREFETCH_BYTES; at += RF_STREAMS * RF_CACHE_LINE)
        rf_prefetch_streams(at);
}

static void multiply_panel(const rf_isa *isa, strip_sums *sums, const unit *u, const rf_weight *weight)
{
    const rf_cpu_weight *w = rf_cpu_weight_of(weight);
    const rf_row_scales *scales = w->scales ? w->scales + (size_t)u->matrix * w->n_strips + u->first_strip : NULL;
    const uint8_t *panel = rf_strip_at(w, u->matrix, u->first_strip, 0);
    if (u->is_first)
        start_streams(panel);
    if (scales)
        rf_prefetch(scales, (u->n_strips + 1) * sizeof *scales);
    for (int s = 0; s < u->n_strips; s++)
        memset(sums[s], 0, sizeof(float) * u->tile.n_rows * RF_STRIP);

    size_t offset = 0;
    for (int column = 0; column < weight->n_cols; column += RF_CHUNK, offset += w->chunk_bytes)
        for (int s = 0; s < u->n_strips; s++) {
            chunk c = {column, RF_MIN(RF_CHUNK, weight->n_cols - column), panel + s * w->strip_bytes + offset,
                       prefetch_address(u, w, panel, s, offset), scales ? scales + s : NULL};
            multiply_chunk(isa, sums[s], &u->tile, w, c);
        }
    for (int s = 0; scales && s < u->n_strips; s++)
        isa->fixed->scale_back(sums[s], u->tile.n_rows, scales + s);
    for (int s = 0; w->matrix_scales && s < u->n_strips; s++) {
        rf_tensor in_place = {sums[s], u->tile.n_rows, RF_STRIP};
        isa->rows->epilogue(in_place, RF_STRIP, sums[s], NULL, w->matrix_scales[u->matrix], false);
    }
}

typedef struct {
    const rf_cpu *cpu;
    const rf_cpu_matmul *matmuls;
    int panel_strips, n_units;
    _Alignas(64) atomic_int n_claimed;
} multiply_job;

static int count_tiles(const rf_cpu_matmul *p)
{
    return RF_CEIL_DIV(p->in->n_rows, TILE_ROWS);
}

static int panel_strips_of(const multiply_job *job, const rf_cpu_matmul *p)
{
    return p->in->n_rows <= RF_STREAMING_ROWS ? 1 : job->panel_strips;
}

static int count_units(const multiply_job *job, const rf_cpu_matmul *p)
{
    return count_tiles(p) * RF_CEIL_DIV(rf_cpu_weight_of(p->weight)->n_strips, panel_strips_of(job, p));
}

/* Adds a bias of `n_outputs` values, which may be NULL, to a panel's sums. */
static void add_bias(const rf_isa *isa, strip_sums *sums, const unit *u, const float *bias, int n_outputs)
{
    for (int s = 0; bias && s < u->n_strips; s++) {
        int first = (u->first_strip + s) * RF_STRIP;
        rf_tensor in_place = {sums[s], u->tile.n_rows, RF_MIN(RF_STRIP, n_outputs - first)};
        isa->rows->epilogue(in_place, RF_STRIP, sums[s], bias + first, 1, false);
    }
}

/* Consecutive units multiply one panel by every tile, so the weights are read from memory once. */
static void run_unit(const multiply_job *job, const rf_cpu_matmul *p, int index, bool is_first, bool is_last,
                     strip_sums *sums)
{
    const rf_isa *isa = job->cpu->isa;
    int first_row = index % count_tiles(p) * TILE_ROWS, panel_strips = panel_strips_of(job, p);
    unit u = {tile_at(p->in, first_row), p->matrix, .first_strip = index / count_tiles(p) * panel_strips,
              .is_first = is_first, .is_last = is_last};
    u.n_strips = RF_MIN(panel_strips, rf_cpu_weight_of(p->weight)->n_strips - u.first_strip);

    multiply_panel(isa, sums, &u, p->weight);
    const float *bias = p->bias;
    if (p->gate) {
        multiply_panel(isa, sums + PANEL_STRIPS, &u, p->gate);
        add_bias(isa, sums, &u, p->bias, p->weight->n_rows);
        add_bias(isa, sums + PANEL_STRIPS, &u, p->gate_bias, p->weight->n_rows);
        rf_tile hidden = p->hidden ? tile_at(p->hidden, first_row) : (rf_tile){.n_rows = u.tile.n_rows};
        for (int s = 0; s < u.n_strips; s++)
            isa->rows->fill_gated(&hidden, u.first_strip + s, sums[PANEL_STRIPS + s], sums[s], p->activation);
        if (p->hidden)
            return;
        sums += PANEL_STRIPS;
        bias = NULL;
    }
    size_t n_outputs = p->weight->n_rows;
    for (int s = 0; s < u.n_strips; s++) {
        int first = (u.first_strip + s) * RF_STRIP;
        rf_tensor out = {p->out + first_row * n_outputs + first, u.tile.n_rows,
                         RF_MIN(RF_STRIP, (int)n_outputs - first)};
        isa->rows->epilogue(out, n_outputs, sums[s], bias ? bias + first : NULL, rf_scale_or_one(p->scale), p->add);
    }
}

/* Guided scheduling: early claims are large, so that a thread reads memory sequentially, and late claims are small, so
 * that the threads finish together. */
static int claim_units(multiply_job *job, int *first)
{
    int count;
    *first = atomic_load_explicit(&job->n_claimed, memory_order_relaxed);
    do
        count = RF_CEIL_DIV(job->n_units - *first, 2 * job->cpu->n_threads);
    while (count > 0 && !atomic_compare_exchange_weak(&job->n_claimed, first, *first + count));
    return count;
}

static void run_units(void *context, int item, int thread)
{
    (void)item;
    multiply_job *job = context;
    const rf_cpu_matmul *p = job->matmuls;
    int start = 0, end = count_units(job, p); /* p's units */
    for (int first, count; (count = claim_units(job, &first)) > 0;)
        for (int index = first; index < first + count; index++) {
            for (; index >= end; end += count_units(job, ++p))
                start = end;
            run_unit(job, p, index - start, index == RF_MAX(first, start), index + 1 == RF_MIN(first + count, end),
                     rf_cpu_scratch(job->cpu, thread));
        }
}

void rf_cpu_multiply(rf_cpu *cpu, const rf_cpu_matmul *matmuls, int n_matmuls)
{
    if (rf_cpu_failed(cpu))
        return;
    multiply_job job = {.cpu = cpu, .matmuls = matmuls, .panel_strips = 2 * PANEL_STRIPS};
    /* Halve the panel size until every thread has enough units. */
    while (job.panel_strips > 1 && job.n_units < 8 * cpu->n_threads) {
        job.panel_strips /= 2;
        job.n_units = 0;
        for (int i = 0; i < n_matmuls; i++)
            job.n_units += count_units(&job, &matmuls[i]);
    }
    rf_pool_run(cpu->pool, RF_MIN(cpu->n_threads, job.n_units), run_units, &job);
}
