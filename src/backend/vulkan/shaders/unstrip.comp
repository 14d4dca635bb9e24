/* unstrip.comp: makes a weight's tiles from the CPU's strips (rf_strips). A thread writes one word of a tile. */
#version 450
#extension GL_GOOGLE_include_directive : require
#define PARAMS rf_vk_unstrip_params
#include "common.glsl"

const uint STRIP_ROWS = 32;

/* Byte `at` of a row in the file's format. */
uint row_byte(uvec2 strip, uint row, uint at)
{
    uint within = at % p.block_bytes, size = 4, first = within < p.halves_start ? p.n_single_bytes : p.halves_end;
    if (within < p.n_single_bytes)
        size = 1, first = 0;
    else if (within >= p.halves_start && within < p.halves_end)
        size = 2, first = p.halves_start;
    uint in_field = (within - first) & size - 1, source = (at - in_field) * STRIP_ROWS + row * size + in_field;
    return at < p.row_bytes ? U32(strip)[source / 4] >> source % 4 * 8 & 0xFF : 0;
}

void main()
{
    uint index = GROUP_X * THREADS + THREAD, tiles_per_matrix = (p.n_rows + RF_VK_TILE_ROWS - 1) / RF_VK_TILE_ROWS;
    if (index >= p.tile_words)
        return;
    uint unit = index / (RF_VK_TILE_ROWS * p.unit_words), within = index % (RF_VK_TILE_ROWS * p.unit_words);
    bool is_tail = within >= p.unit_words / 4 * 4 * RF_VK_TILE_ROWS;
    uint lane = (is_tail ? within : within / 4) % RF_VK_TILE_ROWS;
    uint word = is_tail ? within / RF_VK_TILE_ROWS : within / (4 * RF_VK_TILE_ROWS) * 4 + within % 4;

    uint row = GROUP_Z % tiles_per_matrix * RF_VK_TILE_ROWS + lane;
    uint strip_index = GROUP_Z / tiles_per_matrix * ((p.n_rows + STRIP_ROWS - 1) / STRIP_ROWS) + row / STRIP_ROWS;
    uvec2 strip = advance(p.strips, strip_index * p.strip_bytes);
    uint bytes = 0;
    [[unroll]] for (uint i = 0; i < 4; i++)
        bytes |= row_byte(strip, row % STRIP_ROWS, unit * p.unit_bytes + 4 * word + i) << 8 * i;
    U32(p.tiles)[GROUP_Z * p.tile_words + index] = bytes;
}
