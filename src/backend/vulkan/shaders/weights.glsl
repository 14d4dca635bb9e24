/* weights.glsl: the one decoder of each weight type. format/types.c defines the types, and weight.h the layout.
 *
 * A thread decodes a group, 32 values of one row, from the unit that it has opened. With UNIT_IN_REGISTERS, opening
 * loads the whole unit, and the caller must unroll its loop over the groups so that every index is a constant. */
layout(constant_id = 1) const uint TYPE = 0;
layout(constant_id = 2) const uint UNIT_WORDS = 64;
layout(constant_id = 3) const uint UNIT_GROUPS = 2;

const uint T_F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12,
           Q5_K = 13, Q6_K = 14, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21,
           IQ2_S = 22, IQ4_XS = 23, IQ1_M = 29, BF16 = 30, TQ1_0 = 34, TQ2_0 = 35, MXFP4 = 39, NVFP4 = 40, Q1_0 = 41,
           Q2_0 = 42, PQ2_0 = 142, PTQ1_0 = 143, FP8 = 144;

const bool HAS_CODES = TYPE != T_F32 && TYPE != F16 && TYPE != BF16 && TYPE != FP8;
const bool HAS_TWO_SCALES = TYPE == Q2_K || TYPE == Q3_K || TYPE == Q6_K || TYPE == IQ2_XS || TYPE == IQ2_S ||
                            TYPE == IQ1_M || TYPE == NVFP4;
const uint UNIT_VECTORS = UNIT_WORDS / 4;

/* Reading a unit */

uvec2 unit_vectors, unit_tail; /* the addresses of this row's first vector, and of its first word after the vectors */

uvec4 load_vector(uint i)
{
    return U32X4(unit_vectors)[i * RF_VK_TILE_ROWS];
}

uint load_word(uint i)
{
    if (i < 4 * UNIT_VECTORS)
        return U32(unit_vectors)[i / 4 * 4 * RF_VK_TILE_ROWS + i % 4];
    return U32(unit_tail)[(i - 4 * UNIT_VECTORS) * RF_VK_TILE_ROWS];
}

#ifdef UNIT_IN_REGISTERS
uint unit_words[UNIT_WORDS];
#define word(i) unit_words[i]
uvec4 vector(uint i)
{
    return uvec4(word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3));
}
#else
#define word(i) load_word(i)
#define vector(i) load_vector(i)
#endif

/* The address of the tile that has a row of one matrix in the stack. */
uvec2 tile_address(uint matrix, uint row)
{
    uint tiles_per_matrix = (p.n_outputs + RF_VK_TILE_ROWS - 1) / RF_VK_TILE_ROWS;
    return item_address(p.tiles, matrix * tiles_per_matrix + row / RF_VK_TILE_ROWS);
}

void open_unit(uvec2 tile, uint row, uint unit)
{
    uint start = unit * UNIT_WORDS * RF_VK_TILE_ROWS, lane = row % RF_VK_TILE_ROWS;
    unit_vectors = advance(tile, 4 * (start + 4 * lane));
    unit_tail = advance(tile, 4 * (start + 4 * UNIT_VECTORS * RF_VK_TILE_ROWS + lane));
#ifdef UNIT_IN_REGISTERS
    [[unroll]] for (uint i = 0; i < UNIT_VECTORS; i++) {
        uvec4 v = load_vector(i);
        [[unroll]] for (uint k = 0; k < 4; k++)
            unit_words[4 * i + k] = v[k];
    }
    [[unroll]] for (uint i = 4 * UNIT_VECTORS; i < UNIT_WORDS; i++)
        unit_words[i] = load_word(i);
#endif
}

/* `at` counts bytes. */
uint u8(uint at)
{
    return word(at / 4) >> at % 4 * 8 & 0xFF;
}

uint u16(uint at)
{
    return word(at / 4) >> at % 4 * 8 & 0xFFFF;
}

float f16(uint at)
{
    return unpackHalf2x16(u16(at)).x;
}

uint u32(uint at)
{
    uint low = word(at / 4), shift = at % 4 * 8;
    return shift == 0 ? low : low >> shift | word(at / 4 + 1) << 32 - shift;
}

uvec4 u128(uint at)
{
    return uvec4(u32(at), u32(at + 4), u32(at + 8), u32(at + 12));
}

/* Types with integer codes */

const uint ONES = 0x01010101;

#define FIELD(bits, i, n_bits) ((bits) >> (i) * (n_bits) & (1u << (n_bits)) - 1)
#define BYTE_FIELDS(bytes, i, n_bits) ((bytes) >> (i) * (n_bits) & ((1u << (n_bits)) - 1) * ONES)

/* A byte for each of 16 bits, or for each of 16 pairs of bits. */
uvec4 spread_bits(uint bits)
{
    return (uvec4(bits) >> uvec4(0, 4, 8, 12) & 15) * 0x00204081 & ONES;
}

uvec4 spread_pairs(uint pairs)
{
    uvec4 bytes = uvec4(pairs) >> uvec4(0, 8, 16, 24) & 0xFF;
    bytes |= bytes << 12;
    return (bytes | bytes << 6) & 3 * ONES;
}

/* Negates those of 16 positive bytes whose bit is set. */
uvec4 with_signs(uvec4 bytes, uint signs)
{
    uvec4 is_negative = spread_bits(signs);
    return (bytes ^ is_negative * 0xFF) + is_negative;
}

/* The signs of 16 values from two fields of seven bits. The number of negative values in each eight is even. */
uint even_signs(uint first, uint second)
{
    return first | (bitCount(first) & 1) << 7 | second << 8 | (bitCount(second) & 1) << 15;
}

/* The levels of four low nibbles, and of four high ones. */
uvec2 nibble_levels(uint table, uint bytes)
{
    uint first = U32(p.codebooks)[table + FIELD(bytes, 0, 8)] | U32(p.codebooks)[table + FIELD(bytes, 1, 8)] << 8;
    uint second = U32(p.codebooks)[table + FIELD(bytes, 2, 8)] | U32(p.codebooks)[table + FIELD(bytes, 3, 8)] << 8;
    return uvec2(first & 0xFFFF | second << 16, first >> 16 | second & 0xFFFF0000u);
}

uvec4 two_grid_rows(uint grid, uint first, uint second)
{
    return uvec4(U32X2(p.codebooks)[grid / 2 + first], U32X2(p.codebooks)[grid / 2 + second]);
}

uvec4 four_grid_rows(uint grid, uint low_bytes, uint high_bits)
{
    uvec4 at = grid + (uvec4(low_bytes) >> uvec4(0, 8, 16, 24) & 0xFF);
    at += (uvec4(high_bits) >> uvec4(0, 1, 2, 3) & 1) << 8;
    return uvec4(U32(p.codebooks)[at.x], U32(p.codebooks)[at.y], U32(p.codebooks)[at.z], U32(p.codebooks)[at.w]);
}

/* One base-3 digit of each of four bytes. */
uint trits(uint bytes, uint digit)
{
    uint power = digit == 4 ? 81 : FIELD(0x1B090301u, digit, 8);
    uvec2 pairs = ((uvec2(bytes, bytes >> 8) & 0x00FF00FF) * power & 0x00FF00FF) * 3;
    return pairs.x >> 8 & 0x00030003 | pairs.y & 0x03000300;
}

/* Four codes, from value `i` on, of a block whose first run has n_bytes: 32 in TQ1_0 and 16 in PTQ1_0. */
uint ternary_codes(uint i, const uint n_bytes)
{
    uint second = i - 5 * n_bytes, third = second - 5 * n_bytes / 2;
    if (i < 5 * n_bytes)
        return trits(word(i % n_bytes / 4), i / n_bytes);
    if (second < 5 * n_bytes / 2)
        return trits(word((n_bytes + second % (n_bytes / 2)) / 4), second / (n_bytes / 2));
    if (TYPE == TQ1_0)
        return trits(word(12), third / 4);
    return trits(u16(24) | (u8(24) * 3 & 0xFF) << 16 | u8(25) * 3 << 24, third / 2);
}

float e4m3_magnitude(uint byte)
{
    uint rest = byte & 0x7F;
    return rest < 8 ? float(rest) / 512 : uintBitsToFloat((rest << 20) + (120u << 23));
}

/* Half h of group j: its codes, scale and offset. k counts the unit's halves. */
void decode_half(uint j, const uint h, out uvec4 codes, out float scale, out float offset)
{
    uint k = 2 * j + h, at = j * 2 * UNIT_WORDS; /* where the block starts, for types with two in a unit */
    float zero = 0;                              /* the code that means 0 */
    offset = 0;
    if (TYPE == Q4_0) {
        codes = BYTE_FIELDS(u128(at + 2), h, 4), scale = f16(at), zero = 8;
    } else if (TYPE == Q4_1) {
        codes = BYTE_FIELDS(u128(at + 4), h, 4), scale = f16(at), offset = f16(at + 2);
    } else if (TYPE == Q5_0) {
        codes = BYTE_FIELDS(u128(at + 6), h, 4) | spread_bits(u16(at + 2 + 2 * h)) << 4, scale = f16(at), zero = 16;
    } else if (TYPE == Q5_1) {
        codes = BYTE_FIELDS(u128(at + 8), h, 4) | spread_bits(u16(at + 4 + 2 * h)) << 4;
        scale = f16(at), offset = f16(at + 2);
    } else if (TYPE == Q8_0) {
        codes = u128(at + 2 + 16 * h), scale = f16(at);
    } else if (TYPE == Q2_K) {
        codes = BYTE_FIELDS(vector(1 + j / 4 * 2 + h), j % 4, 2);
        scale = f16(80) * float(u8(k) & 15), offset = -f16(82) * float(u8(k) >> 4);
    } else if (TYPE == Q3_K) {
        codes = BYTE_FIELDS(vector(2 + j / 4 * 2 + h), j % 4, 2) | BYTE_FIELDS(vector(h), j, 1) << 2, zero = 4;
        scale = f16(108) * (float(FIELD(u8(96 + k % 8), k / 8, 4) | FIELD(u8(104 + k % 4), k / 4, 2) << 4) - 32);
    } else if (TYPE == Q4_K || TYPE == Q5_K) {
        uvec4 head = vector(0);
        codes = BYTE_FIELDS(vector((TYPE == Q4_K ? 1 : 3) + j / 2 * 2 + h), j % 2, 4);
        if (TYPE == Q5_K)
            codes |= BYTE_FIELDS(vector(1 + h), j, 1) << 4;
        uvec2 sixes = j < 4 ? head.yz & 63 * ONES : uvec2(head.w, head.w >> 4) & 15 * ONES | head.yz >> 2 & 48 * ONES;
        vec2 factors = unpackHalf2x16(head.x) * vec2(sixes >> j % 4 * 8 & 0xFF);
        scale = factors.x, offset = -factors.y;
    } else if (TYPE == Q6_K) {
        codes = BYTE_FIELDS(vector(j / 4 * 4 + j % 2 * 2 + h), j / 2 % 2, 4);
        codes |= BYTE_FIELDS(vector(8 + j / 4 * 2 + h), j % 4, 2) << 4;
        scale = f16(208) * float(bitfieldExtract(int(word(48 + j / 2)), int(k % 4 * 8), 8)), zero = 32;
    } else if (TYPE == IQ4_NL || TYPE == IQ4_XS || TYPE == MXFP4) {
        uvec4 bytes = u128(TYPE == IQ4_NL ? 18 * j + 2 : TYPE == MXFP4 ? 17 * j + 1 : 8 + 16 * j);
        [[unroll]] for (uint i = 0; i < 4; i++)
            codes[i] = nibble_levels(TYPE == MXFP4 ? RF_VK_FP4_LEVELS : RF_VK_IQ4_LEVELS, bytes[i])[h];
        if (TYPE == IQ4_XS)
            scale = f16(0) * (float(FIELD(word(1), j, 4) | FIELD(u16(2), j, 2) << 4) - 32);
        else
            scale = TYPE == IQ4_NL ? f16(18 * j) : 0.5 * uintBitsToFloat(u8(17 * j) << 23);
    } else if (TYPE == NVFP4) {
        codes.xz = nibble_levels(RF_VK_FP4_LEVELS, word(1 + 2 * k));
        codes.yw = nibble_levels(RF_VK_FP4_LEVELS, word(2 + 2 * k));
        scale = u8(k) == 0x7F ? 0 : 0.5 * e4m3_magnitude(u8(k));
    } else if (TYPE == IQ2_XXS || TYPE == IQ3_XXS) {
        uint extra = u32(TYPE == IQ2_XXS ? 6 + 8 * j : 66 + 4 * j);
        if (TYPE == IQ2_XXS)
            codes = two_grid_rows(RF_VK_IQ2_XXS_GRID, u8(2 + 8 * j + 2 * h), u8(3 + 8 * j + 2 * h));
        else
            codes = four_grid_rows(RF_VK_IQ3_XXS_GRID, u32(2 + 4 * k), 0);
        codes = with_signs(codes, even_signs(FIELD(extra, 2 * h, 7), FIELD(extra, 2 * h + 1, 7)));
        scale = f16(0) * (0.5 + float(extra >> 28)) * (TYPE == IQ2_XXS ? 0.25 : 0.5);
    } else if (TYPE == IQ2_XS) {
        uint first = u16(2 + 4 * k), second = u16(4 + 4 * k);
        codes = two_grid_rows(RF_VK_IQ2_XS_GRID, first & 511, second & 511);
        codes = with_signs(codes, even_signs(first >> 9, second >> 9));
        scale = f16(0) * (0.5 + float(FIELD(u8(66 + j), h, 4))) * 0.25;
    } else if (TYPE == IQ2_S) {
        uint high = FIELD(u8(66 + j), h, 4);
        codes = two_grid_rows(RF_VK_IQ2_S_GRID, u8(2 + 2 * k) | (high & 3) << 8, u8(3 + 2 * k) | high >> 2 << 8);
        codes = with_signs(codes, u16(34 + 2 * k));
        scale = f16(0) * (0.5 + float(FIELD(u8(74 + j), h, 4))) * 0.25;
    } else if (TYPE == IQ3_S) {
        codes = with_signs(four_grid_rows(RF_VK_IQ3_S_GRID, u32(2 + 4 * k), u8(66 + j) >> 4 * h), u16(74 + 2 * k));
        scale = f16(0) * float(1 + 2 * FIELD(u8(106 + j / 2), j % 2, 4));
    } else if (TYPE == IQ1_S) { /* the grid has 0, 8 and 16, so codes count eighths */
        uint high = u16(34 + 2 * j);
        codes = two_grid_rows(RF_VK_IQ1_GRID, u8(2 + 2 * k) | FIELD(high, 2 * h, 3) << 8,
                              u8(3 + 2 * k) | FIELD(high, 2 * h + 1, 3) << 8);
        scale = f16(0) * float(1 + 2 * (high >> 12 & 7)) / 8, zero = high >> 15 != 0 ? 9 : 7;
    } else if (TYPE == IQ1_M) {
        uint high = u8(32 + k);
        uint d = word(12) >> 12 & 15 | word(12) >> 28 << 4 | word(13) >> 4 & 0xF00 | word(13) >> 28 << 12;
        codes = two_grid_rows(RF_VK_IQ1_GRID, u8(2 * k) | (high & 7) << 8, u8(2 * k + 1) | (high >> 4 & 7) << 8);
        codes += (uvec4(~high) >> uvec4(2, 2, 6, 6) & 2) * ONES, zero = 9;
        scale = unpackHalf2x16(d).x * float(1 + 2 * FIELD(u16(48 + k / 4 * 2), k % 4, 3)) / 8;
    } else if (TYPE == Q1_0) {
        codes = spread_bits(u16(2 + 2 * k)) << 1, scale = f16(0), zero = 1;
    } else if (TYPE == Q2_0 || TYPE == PQ2_0) {
        codes = spread_pairs(u32(2 + 4 * k)), scale = f16(0), zero = 1;
    } else if (TYPE == TQ2_0) {
        codes = BYTE_FIELDS(vector(j / 4 * 2 + h), j % 4, 2), scale = f16(64), zero = 1;
    } else {
        [[unroll]] for (uint i = 0; i < 4; i++)
            codes[i] = ternary_codes(16 * k + 4 * i, TYPE == TQ1_0 ? 32 : 16);
        scale = f16(TYPE == TQ1_0 ? 52 : 26), zero = 1;
    }
    if (zero != 0)
        offset = -zero * scale;
}

/* Every type */

const uint GROUP_VECTORS = TYPE == T_F32 ? 8 : TYPE == F16 || TYPE == BF16 ? 4 : 2;

/* If the type has codes, value i of half h is scale[h] * (signed byte i of codes[h]) + offset[h]. Otherwise `codes` has
 * the values' own bits. */
struct Group {
    uvec4 codes[8];
    vec2 scale, offset;
};

Group load_group(uint j)
{
    Group group;
    [[unroll]] for (uint i = 0; i < GROUP_VECTORS; i++) {
        if (HAS_CODES)
            decode_half(j, i, group.codes[i], group.scale[i], group.offset[i]);
        else if (TYPE == FP8)
            group.codes[i] = u128(4 + 32 * j + 16 * i), group.scale[i] = uintBitsToFloat(word(0));
        else
            group.codes[i] = vector(GROUP_VECTORS * j + i);
    }
    return group;
}

/* Values 4 i to 4 i + 3 of a group. */
vec4 group_values(Group group, const uint i)
{
    if (TYPE == T_F32)
        return uintBitsToFloat(group.codes[i]);
    if (TYPE == F16 || TYPE == BF16) {
        uvec2 pairs = i % 2 == 0 ? group.codes[i / 2].xy : group.codes[i / 2].zw;
        if (TYPE == F16)
            return vec4(unpackHalf2x16(pairs.x), unpackHalf2x16(pairs.y));
        return uintBitsToFloat(uvec4(pairs.x << 16, pairs.x & 0xFFFF0000u, pairs.y << 16, pairs.y & 0xFFFF0000u));
    }
    uint bytes = group.codes[i / 4][i % 4];
    if (TYPE != FP8)
        return fma(signed_bytes(bytes), vec4(group.scale[i / 4]), vec4(group.offset[i / 4]));
    vec4 values;
    [[unroll]] for (uint k = 0; k < 4; k++)
        values[k] = uintBitsToFloat(floatBitsToUint(e4m3_magnitude(bytes >> 8 * k)) | bytes >> 8 * k + 7 << 31);
    return group.scale.x * values;
}
