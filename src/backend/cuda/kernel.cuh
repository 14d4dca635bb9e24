/* kernel.cuh: how a kernel is launched, and the instructions that kernels share. All of it runs from sm_80 on.
 *
 * In the fragments of a tensor-core MMA, lane = 4 g + t, and a register holds two halves, the lower index first:
 *   A [16, 16]  a0 (g, 2t..)   a1 (g + 8, 2t..)   a2 (g, 2t + 8..)   a3 (g + 8, 2t + 8..)
 *   B [16, 8]   b0 (2t.., g)   b1 (2t + 8.., g)
 *   C [16, 8]   c0 (g, 2t)     c1 (g, 2t + 1)     c2 (g + 8, 2t)     c3 (g + 8, 2t + 1) */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "backend/cuda/gpu.h"

#define RF_DEVICE static __device__ __forceinline__

constexpr unsigned RF_ALL_LANES = 0xFFFFFFFF;

template <typename T> struct rf_exactly {
    using type = T;
};

/* From sm_90 on, a kernel starts while earlier ones are still running, so EVERY kernel must call rf_await_inputs. */
template <typename... Parameters>
static void rf_launch(rf_gpu *gpu, void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                      typename rf_exactly<Parameters>::type... arguments)
{
    void *pointers[] = {(void *)&arguments...};
    rf_gpu_launch(gpu, (const void *)kernel, grid, block, shared_bytes, pointers);
}

/* Lets the next kernel start, then waits for the earlier ones to finish. Before this call a kernel must not return,
 * write global memory, or read what a kernel wrote in this step. The compiler may move loads through __restrict__
 * pointers and __ldg across the call, so use those only for weights. */
RF_DEVICE void rf_await_inputs()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

RF_DEVICE float rf_warp_sum(float value)
{
    for (int step = 16; step; step /= 2)
        value += __shfl_xor_sync(RF_ALL_LANES, value, step);
    return value;
}

RF_DEVICE float rf_warp_max(float value)
{
    for (int step = 16; step; step /= 2)
        value = fmaxf(value, __shfl_xor_sync(RF_ALL_LANES, value, step));
    return value;
}

RF_DEVICE float rf_sigmoid(float x)
{
    return __fdividef(1.0f, 1.0f + __expf(-x));
}

RF_DEVICE float rf_silu(float x)
{
    return x * rf_sigmoid(x);
}

template <rf_activation ACTIVATION> RF_DEVICE float rf_activate(float x)
{
    if constexpr (ACTIVATION == RF_GELU_TANH)
        return x * rf_sigmoid(x * fmaf(x * x, RF_GELU_CUBIC, RF_GELU_LINEAR));
    else
        return rf_silu(x);
}

/* An FFN's hidden value, from its gate and up projections. */
RF_DEVICE float rf_gated(rf_activation activation, float g, float u)
{
    if (activation == RF_SILU)
        return rf_activate<RF_SILU>(g) * u;
    if (activation == RF_GELU_TANH)
        return rf_activate<RF_GELU_TANH>(g) * u;
    g = g > RF_SWIGLU_LIMIT ? RF_SWIGLU_LIMIT : g; /* unlike fminf, this keeps a NaN */
    u = fmaxf(fminf(u, RF_SWIGLU_LIMIT), -RF_SWIGLU_LIMIT);
    return g * rf_sigmoid(RF_SWIGLU_ALPHA * g) * (u + 1);
}

/* Two halves in one register, and back. */
RF_DEVICE uint32_t rf_half2_bits(half2 pair)
{
    return *reinterpret_cast<uint32_t *>(&pair);
}

RF_DEVICE half2 rf_half2_from_bits(uint32_t bits)
{
    return *reinterpret_cast<half2 *>(&bits);
}

RF_DEVICE uint32_t rf_pack_f16(float low, float high)
{
    return rf_half2_bits(__floats2half2_rn(low, high));
}

/* c += a b, in f16 with f32 sums. */
RF_DEVICE void rf_mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* The same with f16 sums: c[0] has c0 and c1, and c[1] has c2 and c3. */
RF_DEVICE void rf_mma_f16(uint32_t (&c)[2], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
        : "+r"(c[0]), "+r"(c[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

RF_DEVICE uint32_t rf_shared_address(const void *pointer)
{
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Four 8 x 8 matrices of halves from shared memory. Lane 8 i + r points to row r of matrix i (16 aligned bytes), and
 * out[i] gets its (g, 2t..), or transposed its (2t.., g). */
RF_DEVICE void rf_ldmatrix(uint32_t (&out)[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(rf_shared_address(row))
                 : "memory");
}

RF_DEVICE void rf_ldmatrix_transposed(uint32_t (&out)[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(rf_shared_address(row))
                 : "memory");
}

/* Starts copying 16 aligned bytes to shared memory. If `present` is false, reads nothing and writes zeros. */
RF_DEVICE void rf_copy_async(void *shared, const void *global, bool present = true)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(rf_shared_address(shared)), "l"(global),
                 "r"(present ? 16 : 0)
                 : "memory");
}

/* Commits this thread's pending copies as one group. */
RF_DEVICE void rf_copy_commit()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most `PENDING` of this thread's groups are in flight. Other threads' copies also need a barrier. */
template <int PENDING> RF_DEVICE void rf_copy_wait()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
