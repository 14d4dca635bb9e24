/* quantise.c: below eight bits, the choice of scale matters. Each group of values is approximated as offset + scale q,
 * with q an integer. The encoder tries a few scales near the one that spans the group's range. For each it rounds the
 * values and refits the scale and offset by weighted least squares. It keeps the pair with the least error. */
#include "format/quantise.h"

#include <stdbool.h>

#include "base/macros.h"
#include "format/blocks.h"
#include "format/half.h"

typedef float floats __attribute__((vector_size(16)));
typedef int32_t ints __attribute__((vector_size(16)));
enum { LANES = 4 };

/* Adding this to a small float leaves it rounded to an integer, which is then the low bits of the sum. */
#define ROUNDER 0x1.8p23f

typedef struct {
    floats x[RF_BLOCK / LANES], weight[RF_BLOCK / LANES];
    int n_vectors;
    float q_min, q_max;
    float x_min, x_max;
    float w, wx; /* sums of weight, and of weight x */
} group;

typedef struct {
    float scale, offset;
} quant_params;

typedef struct {
    float wq, wqq, wqx;
} moments;

static inline floats splat(float x)
{
    return (floats){x, x, x, x};
}

static inline floats pick(ints mask, floats yes, floats no)
{
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

static inline float total(floats v)
{
    return v[0] + v[1] + (v[2] + v[3]);
}

static inline float inverse(float x)
{
    return fabsf(x) > 1e-30f ? 1 / x : 0;
}

static inline int clamp_to_int(float x, int low, int high) /* rounds down; NaN gives `low` */
{
    if (x >= (float)high)
        return high;
    return x > (float)low ? (int)(x - (float)low) + low : low;
}

/* Large values get more weight, since their errors affect the model's output most. */
static void group_load(group *g, const float *values, int n, int q_min, int q_max)
{
    *g = (group){.n_vectors = n / LANES, .q_min = (float)q_min, .q_max = (float)q_max};
    memcpy(g->x, values, n * sizeof *values);
    floats squares = {0}, w = {0}, wx = {0}, low = {0}, high = {0};
    for (int i = 0; i < g->n_vectors; i++) {
        squares += g->x[i] * g->x[i];
        low = pick(g->x[i] < low, g->x[i], low);
        high = pick(g->x[i] > high, g->x[i], high);
    }
    float rms = sqrtf(total(squares) / (float)n);
    for (int i = 0; i < g->n_vectors; i++) {
        g->weight[i] = rms + (floats)((ints)g->x[i] & INT32_MAX);
        w += g->weight[i];
        wx += g->weight[i] * g->x[i];
    }
    for (int lane = 0; lane < LANES; lane++) {
        g->x_min = RF_MIN(g->x_min, low[lane]);
        g->x_max = RF_MAX(g->x_max, high[lane]);
    }
    g->w = total(w);
    g->wx = total(wx);
}

static inline floats nearest_levels(const group *g, int i, float offset, float inverse_scale)
{
    floats q = (g->x[i] - offset) * inverse_scale;
    q = pick(q > g->q_min, q, splat(g->q_min));
    q = pick(q < g->q_max, q, splat(g->q_max));
    return q + ROUNDER - ROUNDER;
}

static moments group_moments(const group *g, quant_params p)
{
    floats wq = {0}, wqq = {0}, wqx = {0};
    float inverse_scale = inverse(p.scale);
    for (int i = 0; i < g->n_vectors; i++) {
        floats q = nearest_levels(g, i, p.offset, inverse_scale), weighted = g->weight[i] * q;
        wq += weighted;
        wqq += weighted * q;
        wqx += weighted * g->x[i];
    }
    return (moments){total(wq), total(wqq), total(wqx)};
}

/* The weighted squared error, minus a term that does not depend on the scale or offset. */
static float squared_error(const group *g, moments m, quant_params p)
{
    return p.scale * (p.scale * m.wqq + 2 * (p.offset * m.wq - m.wqx)) + p.offset * (p.offset * g->w - 2 * g->wx);
}

/* The best scale and offset for given integers. A block with offsets stores both without a sign, so its offset is never
 * positive and its scale never negative. */
static quant_params refit(const group *g, moments m, bool has_offset)
{
    if (has_offset) {
        float inverse_det = inverse(g->w * m.wqq - m.wq * m.wq);
        quant_params p = {(g->w * m.wqx - m.wq * g->wx) * inverse_det, (m.wqq * g->wx - m.wq * m.wqx) * inverse_det};
        if (p.offset < 0 && p.scale > 0)
            return p;
        if (m.wqx < 0)
            return (quant_params){0, fminf(g->wx * inverse(g->w), 0)};
    }
    return (quant_params){m.wqx * inverse(m.wqq), 0};
}

typedef struct {
    quant_params params;
    float error;
} choice;

static bool keep_if_better(choice *best, const group *g, moments m, quant_params p)
{
    float error = squared_error(g, m, p);
    if (!(error < best->error))
        return false;
    *best = (choice){p, error};
    return true;
}

/* Without an offset, the value of largest magnitude maps near q_min, which is one further from zero than q_max. */
static quant_params group_fit(const group *g, bool has_offset)
{
    float peak = g->x_max > -g->x_min ? g->x_max : g->x_min;
    float range = has_offset ? g->x_max - g->x_min : -peak, n_steps = has_offset ? g->q_max : -g->q_min;
    choice best = {{range / n_steps, has_offset ? g->x_min : 0}, INFINITY};
    keep_if_better(&best, g, group_moments(g, best.params), best.params);
    for (int trial = -4; trial <= 4; trial++) {
        float extra = 0.25f * (float)trial, step = range / (n_steps + extra);
        moments m = group_moments(g, (quant_params){step, has_offset ? g->x_min + 0.5f * extra * step : 0});
        keep_if_better(&best, g, m, refit(g, m, has_offset));
    }
    return best.params;
}

/* Writes q - q_min for each value. */
static void group_round(const group *g, quant_params p, uint8_t *out)
{
    float inverse_scale = inverse(p.scale);
    for (int i = 0; i < g->n_vectors; i++) {
        ints q = __builtin_convertvector(nearest_levels(g, i, p.offset, inverse_scale) - g->q_min, ints);
        for (int lane = 0; lane < LANES; lane++)
            out[LANES * i + lane] = (uint8_t)q[lane];
    }
}

/* Quantises a block of 32 values to `n_levels` around zero. Returns its scale. */
static uint16_t fit_block(uint8_t *q, const float *values, int n_levels)
{
    group g;
    group_load(&g, values, RF_BLOCK, -n_levels / 2, n_levels / 2 - 1);
    uint16_t d = rf_f16_from_f32(group_fit(&g, false).scale);
    group_round(&g, (quant_params){rf_f16_to_f32(d), 0}, q);
    return d;
}

static void q4_0(rf_block_q4_0 *b, const float *values)
{
    uint8_t q[RF_BLOCK] = {0};
    b->d = fit_block(q, values, 16);
    for (int i = 0; i < 16; i++)
        b->qs[i] = (uint8_t)(q[i] | q[i + 16] << 4);
}

static void q5_0(rf_block_q5_0 *b, const float *values)
{
    uint8_t q[RF_BLOCK] = {0};
    b->d = fit_block(q, values, 32);
    for (int i = 0; i < RF_BLOCK; i++) {
        b->qs[i % 16] |= (q[i] & 15) << i / 16 * 4;
        b->qh[i / 8] |= q[i] >> 4 << i % 8;
    }
}

static inline void q8_0(rf_block_q8_0 *restrict b, const float *restrict values)
{
    int32_t peak = 0; /* magnitudes compare as their bits do, and an integer maximum vectorises */
    for (int i = 0; i < RF_BLOCK; i++)
        peak = RF_MAX(peak, (int32_t)(rf_float_bits(values[i]) & INT32_MAX));
    float d = rf_float_from_bits((uint32_t)peak) / 127, inverse_scale = inverse(d);
    b->d = rf_f16_from_f32(d);
    for (int i = 0; i < RF_BLOCK; i++)
        b->qs[i] = (int8_t)rf_float_bits(values[i] * inverse_scale + ROUNDER);
}

/* Rounds a group's scale and offset up or down to multiples of the superblock's `unit`, whichever gives the least
 * error. If the unit has no offset, the result has none. */
static quant_params round_to_units(const group *g, quant_params ideal, quant_params unit, int min_scale, int max_scale,
                                   int *scale, int *min)
{
    int first_scale = clamp_to_int(ideal.scale * inverse(unit.scale), min_scale, max_scale - 1);
    int first_min = clamp_to_int(ideal.offset * inverse(unit.offset), 0, max_scale - 1);
    *scale = first_scale;
    *min = first_min;
    choice best = {{0, 0}, INFINITY};
    for (int s = first_scale; s <= first_scale + 1; s++)
        for (int m = first_min; m <= first_min + (unit.offset != 0); m++) {
            quant_params p = {unit.scale * (float)s, unit.offset * (float)m};
            if (keep_if_better(&best, g, group_moments(g, p), p)) {
                *scale = s;
                *min = m;
            }
        }
    return best.params;
}

static void q4_k(rf_block_q4_k *b, const float *values)
{
    group groups[8];
    quant_params ideal[8], largest = {0, 0};
    for (int j = 0; j < 8; j++) {
        group_load(&groups[j], values + 32 * j, 32, 0, 15);
        ideal[j] = group_fit(&groups[j], true);
        largest = (quant_params){RF_MAX(largest.scale, ideal[j].scale), RF_MIN(largest.offset, ideal[j].offset)};
    }
    b->d = rf_f16_from_f32(largest.scale / 63);
    b->dmin = rf_f16_from_f32(fabsf(largest.offset) / 63);
    quant_params unit = {rf_f16_to_f32(b->d), -rf_f16_to_f32(b->dmin)};

    for (int j = 0; j < 8; j++) {
        int scale, min;
        uint8_t q[32] = {0};
        group_round(&groups[j], round_to_units(&groups[j], ideal[j], unit, 0, 63, &scale, &min), q);
        for (int i = 0; i < 32; i++)
            b->qs[j / 2 * 32 + i] |= q[i] << j % 2 * 4;
        if (j < 4) {
            b->scales[j] = (uint8_t)scale;
            b->scales[j + 4] = (uint8_t)min;
        } else {
            b->scales[j + 4] = (uint8_t)((scale & 15) | (min & 15) << 4);
            b->scales[j - 4] |= scale >> 4 << 6;
            b->scales[j] |= min >> 4 << 6;
        }
    }
}

static void q6_k(rf_block_q6_k *b, const float *values)
{
    group groups[16];
    quant_params ideal[16];
    float largest = 0;
    for (int k = 0; k < 16; k++) {
        group_load(&groups[k], values + 16 * k, 16, -32, 31);
        ideal[k] = group_fit(&groups[k], false);
        largest = fabsf(ideal[k].scale) > fabsf(largest) ? ideal[k].scale : largest;
    }
    b->d = rf_f16_from_f32(largest / -128);
    quant_params unit = {rf_f16_to_f32(b->d), 0};

    for (int k = 0; k < 16; k++) {
        int scale, min;
        uint8_t q[16] = {0};
        group_round(&groups[k], round_to_units(&groups[k], ideal[k], unit, -128, 127, &scale, &min), q);
        b->scales[k] = (int8_t)scale;
        for (int i = 0; i < 16; i++) {
            b->ql[k / 8 * 64 + k % 4 * 16 + i] |= (q[i] & 15) << k / 4 % 2 * 4;
            b->qh[k / 8 * 32 + k % 2 * 16 + i] |= q[i] >> 4 << k / 2 % 4 * 2;
        }
    }
}

/* Defines the encoder of a type from its function for one block, which expects a zeroed block. */
#define ENCODER(type, block_values)                                             \
    void rf_quantise_##type(void *blocks, const float *values, size_t n_values) \
    {                                                                           \
        for (size_t i = 0; i < n_values / (block_values); i++) {                \
            rf_block_##type block = {0};                                        \
            type(&block, values + i * (block_values));                          \
            memcpy((char *)blocks + i * sizeof block, &block, sizeof block);    \
        }                                                                       \
    }

ENCODER(q4_0, RF_BLOCK)
ENCODER(q5_0, RF_BLOCK)
ENCODER(q8_0, RF_BLOCK)
ENCODER(q4_k, RF_SUPERBLOCK)
ENCODER(q6_k, RF_SUPERBLOCK)

void rf_quantise_f32(void *blocks, const float *values, size_t n_values)
{
    memcpy(blocks, values, n_values * sizeof *values);
}

static inline void encode_halves(char *out, const float *values, size_t n_values, uint16_t (*narrow)(float))
{
    for (size_t i = 0; i < n_values; i++) {
        uint16_t half = narrow(values[i]);
        memcpy(out + 2 * i, &half, sizeof half);
    }
}

void rf_quantise_f16(void *blocks, const float *values, size_t n_values)
{
    encode_halves(blocks, values, n_values, rf_f16_from_f32);
}

void rf_quantise_bf16(void *blocks, const float *values, size_t n_values)
{
    encode_halves(blocks, values, n_values, rf_bf16_from_f32);
}
