/* strip.h: moving a row's blocks into and out of a strip, whose layout kernels.h defines. */
#pragma once

#include <string.h>

#include "backend/cpu/kernels.h"

_Static_assert((int)RF_STRIP == (int)RF_STRIP_ROWS, "GPUs read strips too");

static inline void rf_strip_put(uint8_t *strip_block, int row, const uint8_t *block, rf_fields fields)
{
    size_t at = fields.n_single_bytes;
    if (fields.n_single_bytes)
        strip_block[row] = block[0];
    for (; at < (size_t)fields.halves_start; at += 4)
        memcpy(strip_block + at * RF_STRIP + 4 * row, block + at, 4);
    for (; at < (size_t)fields.halves_end; at += 2)
        memcpy(strip_block + at * RF_STRIP + 2 * row, block + at, 2);
    for (; at < (size_t)fields.n_bytes; at += 4)
        memcpy(strip_block + at * RF_STRIP + 4 * row, block + at, 4);
}

static inline void rf_strip_get(uint8_t *block, const uint8_t *strip_block, int row, rf_fields fields)
{
    if (fields.n_single_bytes)
        block[0] = strip_block[row];
    for (int at = fields.n_single_bytes; at < fields.n_bytes; at += 2) {
        bool is_half = at >= fields.halves_start && at < fields.halves_end;
        int within = is_half ? 0 : (at < fields.halves_start ? at : at - fields.halves_end) % 4;
        memcpy(block + at, strip_block + (at - within) * RF_STRIP + (is_half ? 2 : 4) * row + within, 2);
    }
}
