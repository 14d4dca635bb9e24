/* hopper.cuh: wgmma on f16 tiles (half_tile.cuh), on sm_90a. */
#pragma once

#include "backend/cuda/half_tile.cuh"
#include "backend/cuda/wgmma.cuh"

/* The wgmma matrix descriptors of a tile, which must be aligned to 1024 bytes. The fields, in units of 16 bytes, are
 * the start address, the stride between panels, and the stride between groups of eight rows. */
struct rf_wgmma_descriptor {
    uint32_t low;

    /* The empty asm stops the compiler from keeping every descriptor in registers across a loop. */
    __device__ __forceinline__ explicit rf_wgmma_descriptor(const char *tile)
        : low(rf_shared_address(tile) / 16 | RF_TILE_ROWS * 128 / 16 << 16)
    {
        asm volatile("" : "+r"(low));
    }

    /* row is a multiple of 8, and col of 16. */
    __device__ __forceinline__ uint64_t at(int row, int col) const
    {
        const uint64_t swizzle_128 = 1u << 30;
        return (low + rf_tile_offset(row, col) / 16) | (8 * 128 / 16 | swizzle_128) << 32;
    }
};

/* c [64, 64] = (ADD ? c : 0) + a [64, 16] b^T, for a and b [64, 16] in tiles. */
template <bool ADD> RF_DEVICE void rf_wgmma_nk(float (&c)[8][4], uint64_t a, uint64_t b)
{
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" RF_FIRST_30
                 ",%30,%31}, %32, %33, %34, 1, 1, 0, 0;"
                 : RF_SUMS_32(c, 0)
                 : "l"(a), "l"(b), "n"((int)ADD));
}

/* The same with `a` in registers, and always adding. */
RF_DEVICE void rf_wgmma_nk(float (&c)[8][4], const uint32_t (&a)[4], uint64_t b)
{
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" RF_FIRST_30
                 ",%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
                 : RF_SUMS_32(c, 0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

/* c [64, N] += a [64, 16] b, for b [16, N] in a tile, where N is 64, 128 or 256. */

RF_DEVICE void rf_wgmma_kn(float (&c)[8][4], const uint32_t (&a)[4], uint64_t b)
{
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" RF_FIRST_30
                 ",%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
                 : RF_SUMS_32(c, 0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

RF_DEVICE void rf_wgmma_kn(float (&c)[16][4], const uint32_t (&a)[4], uint64_t b)
{
    /* clang-format off */
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" RF_FIRST_30 RF_TEN(3) RF_TEN(4) RF_TEN(5)
                 ",%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
                 : RF_SUMS_32(c, 0), RF_SUMS_32(c, 8)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    /* clang-format on */
}

RF_DEVICE void rf_wgmma_kn(float (&c)[32][4], const uint32_t (&a)[4], uint64_t b)
{
    /* clang-format off */
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {" RF_FIRST_30 RF_TEN(3) RF_TEN(4) RF_TEN(5)
                 RF_TEN(6) RF_TEN(7) RF_TEN(8) RF_TEN(9) RF_TEN(10) RF_TEN(11)
                 ",%120,%121,%122,%123,%124,%125,%126,%127}, {%128,%129,%130,%131}, %132, 1, 1, 1, 1;"
                 : RF_SUMS_32(c, 0), RF_SUMS_32(c, 8), RF_SUMS_32(c, 16), RF_SUMS_32(c, 24)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
    /* clang-format on */
}
