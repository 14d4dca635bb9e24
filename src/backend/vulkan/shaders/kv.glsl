/* kv.glsl: the types of KV cache, as kv_codec.h defines them. params.h has the layout of a page. */
layout(constant_id = 1) const uint HEAD_DIM = 64;

const uint KV_F16 = 0, KV_Q8_0 = 1, KV_Q4_0 = 2, KV_TQ3 = 3, PAGE_TOKENS = 64;
const uint PADDED_DIM = RF_VK_PADDED_HEAD(HEAD_DIM);
const uint CHUNKS = PADDED_DIM / 8; /* a chunk is eight values of a head */
const uint ROTATION_SIZE = HEAD_DIM % 128 == 0 ? 128 : HEAD_DIM % 64 == 0 ? 64 : 32;

/* The sign that the rotation gives to value d. */
float rotation_sign(uint d)
{
    return ((d % 64 < 32 ? 0x5D8A36F0u : 0xB4E1C729u) >> d % 32 & 1) != 0 ? -1 : 1;
}

float tq3_level(uint code)
{
    uint size = code < 4 ? 3 - code : code - 4;
    float level = size < 2 ? (size == 0 ? 0.2451 : 0.7560) : size == 2 ? 1.3439 : 2.1519;
    return code < 4 ? -level : level;
}

uint scales_at(const uint type, uint token)
{
    return PAGE_TOKENS * RF_VK_KV_CODE_WORDS(type, HEAD_DIM) + token * RF_VK_KV_SCALE_WORDS(type, HEAD_DIM);
}

/* A chunk's bits. With a scale, they are its codes, a pair of scales, and its index. Decoding is a separate step so
 * that many loads can be in flight. A block of tq3 is two words of low bit pairs, then a word of high bits. */
uvec4 fetch_chunk(const uint type, uvec2 plane, uint token, uint chunk)
{
    uint index = token * CHUNKS + chunk;
    if (type == KV_F16)
        return U32X4(plane)[index];
    uint scales = U32(plane)[scales_at(type, token) + chunk / 8];
    if (type == KV_Q8_0)
        return uvec4(U32X2(plane)[index], scales, chunk);
    if (type == KV_Q4_0)
        return uvec4(U32(plane)[index], 0, scales, chunk);
    return uvec4(U32(plane)[index / 4 * 3 + chunk / 2 % 2], U32(plane)[index / 4 * 3 + 2], scales, chunk);
}

mat2x4 decode_chunk(const uint type, uvec4 bits)
{
    if (type == KV_F16)
        return mat2x4(unpackHalf2x16(bits.x), unpackHalf2x16(bits.y), unpackHalf2x16(bits.z), unpackHalf2x16(bits.w));
    uint chunk = bits.w;
    mat2x4 levels;
    if (type == KV_Q8_0) {
        [[unroll]] for (uint h = 0; h < 2; h++)
            levels[h] = signed_bytes(bits[h]);
    } else if (type == KV_Q4_0) {
        [[unroll]] for (uint h = 0; h < 2; h++)
            levels[h] = vec4(uvec4(bits.x >> 16 * h) >> uvec4(0, 4, 8, 12) & 15) - 8;
    } else {
        uint low = bits.x >> chunk % 2 * 16, high = bits.y >> chunk % 4 * 8;
        [[unroll]] for (uint i = 0; i < 8; i++)
            levels[i / 4][i % 4] = tq3_level(low >> 2 * i & 3 | (high >> i & 1) << 2);
    }
    return unpackHalf2x16(bits.z >> chunk / 4 % 2 * 16).x * levels;
}
