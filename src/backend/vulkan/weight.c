#include "backend/vulkan/weight.h"

#include <string.h>

#include "format/blocks.h"
#include "format/codebooks.h"
#include "os/pool.h"

RF_VK_SHADER(unstrip);

enum { UNSTRIP_THREADS = 256, MIN_UNIT_VALUES = 64, MAX_UNIT_BYTES = 256, PACK_ITEM_BYTES = 64 << 10 };

/* Codebooks. Their entries are expanded to a byte for each value. */

static void put_grid(uint32_t *words, const uint16_t *entries, size_t n_entries, int n_bits, const uint8_t *levels)
{
    uint8_t *bytes = (uint8_t *)words;
    for (size_t e = 0; e < n_entries; e++)
        for (int i = 0; i < 16 / n_bits; i++)
            *bytes++ = levels[rf_bit_field(entries[e], i, n_bits)];
}

/* For each byte, the level of its low nibble, and 16 bits above, that of its high one. */
static void put_levels(uint32_t *words, const int8_t *levels)
{
    for (int byte = 0; byte < 256; byte++)
        words[byte] = (uint8_t)levels[byte & 15] | (uint32_t)(uint8_t)levels[byte >> 4] << 16;
}

bool rf_vk_load_codebooks(rf_vk *vk)
{
    static const uint16_t iq1[] = RF_IQ1_GRID, iq2_xxs[] = RF_IQ2_XXS_GRID, iq2_xs[] = RF_IQ2_XS_GRID;
    static const uint16_t iq2_s[] = RF_IQ2_S_GRID, iq3_xxs[] = RF_IQ3_XXS_GRID, iq3_s[] = RF_IQ3_S_GRID;
    static const uint8_t iq2_levels[] = RF_IQ2_LEVELS, iq1_levels[] = {0, 8, 16};
    size_t bytes = RF_VK_CODEBOOK_WORDS * sizeof(uint32_t);
    vk->codebooks = vk->be.alloc(&vk->be, bytes, &vk->error);
    uint32_t *words = vk->codebooks ? rf_vk_stage(vk, vk->codebooks, bytes) : NULL;
    if (!words)
        return false;
    put_levels(words + RF_VK_IQ4_LEVELS, (const int8_t[])RF_IQ4_LEVELS);
    put_levels(words + RF_VK_FP4_LEVELS, (const int8_t[])RF_FP4_DOUBLED_LEVELS);
    put_grid(words + RF_VK_IQ3_XXS_GRID, iq3_xxs, RF_COUNT(iq3_xxs), 4, (const uint8_t[])RF_IQ3_XXS_LEVELS);
    put_grid(words + RF_VK_IQ3_S_GRID, iq3_s, RF_COUNT(iq3_s), 4, (const uint8_t[])RF_IQ3_S_LEVELS);
    put_grid(words + RF_VK_IQ2_XXS_GRID, iq2_xxs, RF_COUNT(iq2_xxs), 2, iq2_levels);
    put_grid(words + RF_VK_IQ2_XS_GRID, iq2_xs, RF_COUNT(iq2_xs), 2, iq2_levels);
    put_grid(words + RF_VK_IQ2_S_GRID, iq2_s, RF_COUNT(iq2_s), 2, iq2_levels);
    put_grid(words + RF_VK_IQ1_GRID, iq1, RF_COUNT(iq1), 2, iq1_levels);
    return true;
}

/* Layout */

static rf_vk_weight lay_out(const rf_matrix *matrix)
{
    size_t unit_values = RF_MAX(rf_type_get(matrix->type)->block_values, MIN_UNIT_VALUES);
    size_t unit_words = RF_CEIL_DIV(rf_type_bytes(matrix->type, unit_values), sizeof(uint32_t));
    size_t row_bytes = RF_CEIL_DIV(matrix->n_cols, unit_values) * unit_words * sizeof(uint32_t);
    return (rf_vk_weight){rf_weight_of(matrix), (uint32_t)unit_words, (uint32_t)unit_values / 32,
                          .tile_bytes = RF_VK_TILE_ROWS * row_bytes};
}

static size_t tiles_per_matrix(const rf_weight *shape)
{
    return RF_CEIL_DIV((size_t)shape->n_rows, RF_VK_TILE_ROWS);
}

static size_t all_tile_bytes(const rf_vk_weight *w)
{
    return w->shape.n_stack * tiles_per_matrix(&w->shape) * w->tile_bytes;
}

static size_t weight_bytes(rf_backend *be, const rf_matrix *matrix)
{
    rf_vk_weight w = lay_out(matrix);
    return rf_vk_allocated_bytes(rf_vk_of(be), all_tile_bytes(&w)) + RF_ROUND_UP(matrix->n_stack * sizeof(float), 256);
}

struct rf_vk_matmul_params rf_vk_weight_params(const rf_vk *vk, const rf_weight *weight)
{
    const rf_vk_weight *w = rf_vk_weight_of(weight);
    return (struct rf_vk_matmul_params){
        .tiles = rf_vk_array_at(vk, w->tiles, w->tile_bytes, &(uint32_t){0}),
        .codebooks = rf_vk_address_of(vk, vk->codebooks),
        .matrix_scales = rf_vk_address_of(vk, w->scales),
        .n_outputs = weight->n_rows,
        .n_cols = weight->n_cols,
        .routes_per_input = 1,
        .scale = 1,
    };
}

/* Loading */

typedef struct {
    const rf_vk_weight *w;
    const char *from; /* the file's matrices */
    char *to;
    size_t first_tile, n_tiles, tiles_per_item;
} pack_job;

static void pack_row(const rf_vk_weight *w, char *tile, size_t lane, const char *row, size_t row_bytes)
{
    size_t unit_bytes = rf_type_bytes(w->shape.type, (size_t)32 * w->unit_groups),
           padded_bytes = 4 * (size_t)w->unit_words;
    for (size_t at = 0; at < w->tile_bytes / RF_VK_TILE_ROWS / padded_bytes * unit_bytes; at += unit_bytes) {
        char last[MAX_UNIT_BYTES];
        const char *unit = row + RF_MIN(at, row_bytes); /* its padding may be the next unit's bytes, which go unread */
        if (at + padded_bytes > row_bytes)
            unit = memcpy(memset(last, 0, sizeof last), unit, row_bytes - RF_MIN(at, row_bytes));
        size_t i = 0;
        for (; i + 16 <= padded_bytes; i += 16)
            memcpy(tile + i * RF_VK_TILE_ROWS + 16 * lane, unit + i, 16);
        for (; i < padded_bytes; i += 4)
            memcpy(tile + i * RF_VK_TILE_ROWS + 4 * lane, unit + i, 4);
        tile += padded_bytes * RF_VK_TILE_ROWS;
    }
}

static void pack_tiles(void *context, int item, int thread)
{
    (void)thread;
    const pack_job *job = context;
    const rf_weight *shape = &job->w->shape;
    size_t row_bytes = rf_type_bytes(shape->type, shape->n_cols), first = item * job->tiles_per_item;
    for (size_t i = first; i < RF_MIN(first + job->tiles_per_item, job->n_tiles); i++) {
        size_t matrix = (job->first_tile + i) / tiles_per_matrix(shape);
        size_t first_row = (job->first_tile + i) % tiles_per_matrix(shape) * RF_VK_TILE_ROWS;
        for (size_t lane = 0; lane < RF_VK_TILE_ROWS && first_row + lane < (size_t)shape->n_rows; lane++)
            pack_row(job->w, job->to + i * job->w->tile_bytes, lane,
                     job->from + (matrix * shape->n_rows + first_row + lane) * row_bytes, row_bytes);
    }
}

/* Packs the matrices straight into staging memory, and writes them to the stack from index `first` on. */
static void write_matrices(rf_vk *vk, const rf_vk_weight *w, int first, const rf_matrix *matrix)
{
    size_t n_tiles = matrix->n_stack * tiles_per_matrix(&w->shape), most_tiles = RF_VK_STAGING_BYTES / w->tile_bytes;
    char *tiles = w->tiles + first * tiles_per_matrix(&w->shape) * w->tile_bytes;
    pack_job job = {w, matrix->data, .tiles_per_item = RF_CEIL_DIV(PACK_ITEM_BYTES, w->tile_bytes)};
    for (; job.first_tile < n_tiles && rf_vk_ok(vk); job.first_tile += most_tiles) {
        job.n_tiles = RF_MIN(most_tiles, n_tiles - job.first_tile);
        job.to = rf_vk_stage(vk, tiles + job.first_tile * w->tile_bytes, job.n_tiles * w->tile_bytes);
        if (job.to)
            rf_pool_run(vk->pool, (int)RF_CEIL_DIV(job.n_tiles, job.tiles_per_item), pack_tiles, &job);
    }
    if (matrix->scales && w->scales)
        vk->be.upload(&vk->be, w->scales + first, matrix->scales, matrix->n_stack * sizeof(float));
}

static void weight_free(rf_backend *be, rf_weight *weight)
{
    rf_vk_weight *w = (rf_vk_weight *)weight;
    if (w && !w->borrows_memory) {
        be->free(be, w->tiles);
        be->free(be, w->scales);
    }
    free(w);
}

static bool allocate(rf_backend *be, rf_vk_weight *w, bool has_scales, rf_error *err)
{
    if (w->tile_bytes > RF_VK_STAGING_BYTES)
        return rf_fail(err, RF_ERR_UNSUPPORTED, "a matrix of %d columns is too wide for Vulkan; use --device cpu",
                       w->shape.n_cols);
    w->tiles = be->alloc_array(be, w->shape.n_stack * tiles_per_matrix(&w->shape), w->tile_bytes, err);
    if (w->tiles && has_scales)
        w->scales = be->alloc(be, w->shape.n_stack * sizeof(float), err);
    return w->tiles && (w->scales || !has_scales);
}

static rf_weight *weight_load(rf_backend *be, const rf_matrix *matrix, rf_error *err)
{
    rf_vk *vk = rf_vk_of(be);
    rf_vk_weight *w = rf_alloc(1, sizeof *w, err);
    if (!w)
        return NULL;
    *w = lay_out(matrix);
    if (allocate(be, w, matrix->scales, err)) {
        write_matrices(vk, w, 0, matrix);
        if (rf_vk_ok(vk) || be->finish(be, err))
            return &w->shape;
    }
    weight_free(be, &w->shape);
    return NULL;
}

static void weight_write(rf_backend *be, rf_weight *stack, int index, const rf_matrix *matrix)
{
    write_matrices(rf_vk_of(be), rf_vk_weight_of(stack), index, matrix);
}

/* Streaming */

static void unstrip(rf_vk *vk, const rf_vk_weight *w, const char *tiles, const rf_strips *strips)
{
    struct rf_vk_unstrip_params params = {
        .tiles = rf_vk_address_of(vk, tiles),
        .strips = rf_vk_address_of(vk, strips->matrix.data),
        .n_rows = w->shape.n_rows,
        .row_bytes = (uint32_t)rf_type_bytes(w->shape.type, w->shape.n_cols),
        .strip_bytes = (uint32_t)strips->strip_bytes,
        .block_bytes = strips->fields.n_bytes,
        .halves_start = strips->fields.halves_start,
        .halves_end = strips->fields.halves_end,
        .n_single_bytes = strips->fields.n_single_bytes,
        .tile_words = (uint32_t)(w->tile_bytes / sizeof(uint32_t)),
        .unit_words = w->unit_words,
        .unit_bytes = (uint32_t)rf_type_bytes(w->shape.type, (size_t)32 * w->unit_groups),
    };
    rf_vk_grid grid = {RF_CEIL_DIV(params.tile_words, UNSTRIP_THREADS), 1,
                       .z = (uint32_t)(strips->matrix.n_stack * tiles_per_matrix(&w->shape))};
    grid.flop = 200.0 * params.tile_words * grid.z;
    rf_vk_barrier(vk);
    rf_vk_dispatch(vk, (rf_vk_kernel){&rf_vk_unstrip_shader, {UNSTRIP_THREADS}}, grid, &params, sizeof params);
}

/* The scales follow the tiles in `memory`. */
static rf_weight *weight_stream(rf_backend *be, void *memory, const rf_weight *resident, const rf_strips *strips,
                                rf_error *err)
{
    rf_vk_weight *w = rf_alloc(1, sizeof *w, err);
    if (!w)
        return NULL;
    rf_vk_await_prefetch(rf_vk_of(be));
    int n_resident = resident ? resident->n_stack : 0;
    *w = lay_out(&strips->matrix);
    w->shape.n_stack += n_resident;
    w->tiles = memory;
    w->borrows_memory = true;
    if (strips->matrix.scales) {
        w->scales = (float *)(w->tiles + all_tile_bytes(w));
        be->upload(be, w->scales + n_resident, strips->matrix.scales, strips->matrix.n_stack * sizeof(float));
    }
    size_t resident_bytes = n_resident * tiles_per_matrix(&w->shape) * w->tile_bytes;
    if (resident)
        be->copy(be, w->tiles, rf_vk_weight_of(resident)->tiles, resident_bytes);
    if (resident && w->scales)
        be->copy(be, w->scales, rf_vk_weight_of(resident)->scales, n_resident * sizeof(float));
    unstrip(rf_vk_of(be), w, w->tiles + resident_bytes, strips);
    return &w->shape;
}

void rf_vk_add_weights(rf_backend *be)
{
    be->weight_load = weight_load;
    be->weight_free = weight_free;
    be->weight_bytes = weight_bytes;
    be->weight_write = weight_write;
    be->weight_stream = weight_stream;
}
