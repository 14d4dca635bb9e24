/* isa.c: the instruction sets that were compiled, and run-time detection of those that this processor supports. */

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "base/macros.h"
#include "format/blocks.h"
#include "format/codebooks.h"
#include "os/machine.h"
#include "os/thread.h"

#define DECLARE_DOTS(isa)                                                \
    extern rf_quantised_kernel *const rf_quantised_##isa[RF_TYPE_LIMIT]; \
    extern const rf_row_kernels rf_rows_##isa
#define DECLARE_FLOATS(isa)                                      \
    extern rf_dense_kernel *const rf_dense_##isa[RF_TYPE_LIMIT]; \
    extern const rf_head_kernels rf_heads_##isa

/* Instruction sets that differ only in their integer dot product share their float kernels. */
#define KERNELS(dots, floats) rf_quantised_##dots, rf_dense_##floats, &rf_rows_##dots, .heads = &rf_heads_##floats

DECLARE_DOTS(portable);
DECLARE_FLOATS(portable);

static bool always(void)
{
    return true;
}

#if defined(__x86_64__)

DECLARE_DOTS(avx2);
DECLARE_DOTS(avx2_vnni);
DECLARE_DOTS(avx512);
DECLARE_DOTS(avx512_vnni);
DECLARE_FLOATS(avx2);
DECLARE_FLOATS(avx512);
extern const rf_fixed_kernels rf_fixed_avx2_vnni, rf_fixed_avx512_vnni;

/* CPUID is read directly, because __builtin_cpu_supports finds nothing with some compilers' runtimes for Windows. */
typedef struct {
    unsigned a, b, c, d;
} cpuid_leaf;

static cpuid_leaf read_cpuid(unsigned leaf, unsigned subleaf)
{
    cpuid_leaf found = {0};
    __get_cpuid_count(leaf, subleaf, &found.a, &found.b, &found.c, &found.d);
    return found;
}

static bool has_all(unsigned bits, unsigned wanted)
{
    return (bits & wanted) == wanted;
}

/* The registers that the system saves when it switches threads. Call it only if CPUID has OSXSAVE. */
static unsigned saved_registers(void)
{
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static bool has_avx2(void)
{
    const unsigned ymm = 0x6;
    return has_all(read_cpuid(1, 0).c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) && has_all(saved_registers(), ymm) &&
           read_cpuid(7, 0).b & bit_AVX2;
}

static bool has_avx2_vnni(void)
{
    const unsigned vnni = 1 << 4;
    return has_avx2() && read_cpuid(7, 1).a & vnni;
}

static bool has_avx512(void)
{
    const unsigned zmm = 0xe0;
    return has_avx2() && has_all(saved_registers(), zmm) &&
           has_all(read_cpuid(7, 0).b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

static bool has_avx512_vnni(void)
{
    return has_avx512() && read_cpuid(7, 0).c & bit_AVX512VNNI;
}

static const rf_isa isas[] = {
    {"avx512-vnni", "AVX-512 VNNI", has_avx512_vnni, KERNELS(avx512_vnni, avx512), &rf_fixed_avx512_vnni},
    {"avx512", "AVX-512", has_avx512, KERNELS(avx512, avx512)},
    {"avx2-vnni", "AVX2 VNNI", has_avx2_vnni, KERNELS(avx2_vnni, avx2), &rf_fixed_avx2_vnni},
    {"avx2", "AVX2", has_avx2, KERNELS(avx2, avx2)},
    {"portable", "SSE2", always, KERNELS(portable, portable)},
};

#elif defined(__aarch64__)

DECLARE_DOTS(neon_dot);

static const rf_isa isas[] = {
    {"neon-dot", "NEON with dot products", rf_machine_has_arm_dot, KERNELS(neon_dot, portable)},
    {"portable", "NEON", always, KERNELS(portable, portable)},
};

#else

static const rf_isa isas[] = {{"portable", "portable C", always, KERNELS(portable, portable)}};

#endif

rf_grids rf_cpu_grids;
bool rf_cpu_prefetches_in_order;

static void expand_grid(void *out, const uint16_t *grid, size_t n_entries, const uint8_t *levels, int bits)
{
    uint8_t *value = out;
    for (size_t entry = 0; entry < n_entries; entry++)
        for (int i = 0; i < 16 / bits; i++)
            *value++ = levels[rf_bit_field(grid[entry], i, bits)];
}

static void expand_grids(void)
{
    static const uint8_t iq2_levels[] = RF_IQ2_LEVELS, iq3_xxs_levels[] = RF_IQ3_XXS_LEVELS;
    static const uint8_t iq3_s_levels[] = RF_IQ3_S_LEVELS;
    static const uint16_t iq2_xxs[] = RF_IQ2_XXS_GRID, iq2_xs[] = RF_IQ2_XS_GRID, iq2_s[] = RF_IQ2_S_GRID;
    static const uint16_t iq3_xxs[] = RF_IQ3_XXS_GRID, iq3_s[] = RF_IQ3_S_GRID;
    static const uint8_t iq1_levels[] = {7, 15, 23};
    static const uint16_t iq1[] = RF_IQ1_GRID;
    expand_grid(rf_cpu_grids.iq1, iq1, RF_COUNT(iq1), iq1_levels, 2);
    expand_grid(rf_cpu_grids.iq2_xxs, iq2_xxs, RF_COUNT(iq2_xxs), iq2_levels, 2);
    expand_grid(rf_cpu_grids.iq2_xs, iq2_xs, RF_COUNT(iq2_xs), iq2_levels, 2);
    expand_grid(rf_cpu_grids.iq2_s, iq2_s, RF_COUNT(iq2_s), iq2_levels, 2);
    expand_grid(rf_cpu_grids.iq3_xxs, iq3_xxs, RF_COUNT(iq3_xxs), iq3_xxs_levels, 4);
    expand_grid(rf_cpu_grids.iq3_s, iq3_s, RF_COUNT(iq3_s), iq3_s_levels, 4);
}

static void prepare_kernels(void)
{
    expand_grids();
#if defined(__x86_64__)
    rf_cpu_prefetches_in_order = read_cpuid(0, 0).b == signature_AMD_ebx;
#endif
}

const rf_isa *rf_isa_get(int index)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare_kernels);
    for (size_t i = 0; i < RF_COUNT(isas); i++)
        if (isas[i].usable() && index-- == 0)
            return &isas[i];
    return NULL;
}

const char *rf_cpu_isa(int index)
{
    const rf_isa *isa = rf_isa_get(index);
    return isa ? isa->name : NULL;
}
