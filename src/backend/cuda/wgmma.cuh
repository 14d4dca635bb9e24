/* wgmma.cuh: instructions that only sm_90a has: mbarrier, bulk copies, and the ordering of wgmma (a matmul by a
 * warpgroup of 4 warps).
 *
 * In a wgmma, warp w has rows [16 w, 16 w + 16), as the fragments of kernel.cuh. It is asynchronous: do not touch its
 * registers between rf_wgmma_fence and the rf_wgmma_wait that covers it. */
#pragma once

#include "backend/cuda/kernel.cuh"

/* An mbarrier. A phase completes when all its arrivals and expected bytes are in, and then the next phase begins. */
struct rf_barrier {
    uint64_t state;

    __device__ __forceinline__ void init(int n_arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(rf_shared_address(this)), "r"(n_arrivals)
                     : "memory");
    }

    __device__ __forceinline__ void arrive()
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(rf_shared_address(this)) : "memory");
    }

    /* Arrives at this barrier's twin in a block of the cluster. */
    __device__ __forceinline__ void arrive_in_block(int rank)
    {
        asm volatile(
            "{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::"r"(
                rf_shared_address(this)),
            "r"(rank)
            : "memory");
    }

    /* Arrives once this thread's earlier rf_copy_async calls are complete. */
    __device__ __forceinline__ void arrive_after_copies()
    {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(rf_shared_address(this)) : "memory");
    }

    /* Arrives. The phase cannot complete until copies have brought `bytes`. */
    __device__ __forceinline__ void arrive_expecting(int bytes)
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(rf_shared_address(this)), "r"(bytes)
                     : "memory");
    }

    /* Starts a bulk copy. */
    __device__ __forceinline__ void copy(void *shared, const void *global, int bytes)
    {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(
                         rf_shared_address(this)),
                     "r"(rf_shared_address(shared)), "l"(global), "r"(bytes)
                     : "memory");
    }

    /* The same, to the same place in each of the cluster's blocks. Each block's barrier counts the bytes. */
    __device__ __forceinline__ void copy_to_cluster(void *shared, const void *global, int bytes, int n_blocks)
    {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                     "[%1], [%2], %3, [%0], %4;" ::"r"(rf_shared_address(this)),
                     "r"(rf_shared_address(shared)), "l"(global), "r"(bytes), "h"((uint16_t)((1 << n_blocks) - 1))
                     : "memory");
    }

    __device__ __forceinline__ void arrive_and_copy(void *shared, const void *global, int bytes)
    {
        arrive_expecting(bytes);
        copy(shared, global, bytes);
    }

    /* Only the parity is compared, so a waiter must not fall two phases behind. Phase -1 is complete from the start. */
    __device__ __forceinline__ void wait(int phase)
    {
        for (uint32_t complete = 0; !complete;)
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(complete)
                         : "r"(rf_shared_address(this)), "r"(phase & 1)
                         : "memory");
    }
};

/* Call this between a thread's stores to shared memory and the barrier after which a wgmma or bulk copy uses them. */
RF_DEVICE void rf_fence_async_proxy()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Keeps the compiler from moving any use of x across this point. */
template <int N> RF_DEVICE void rf_fence_registers(float (&x)[N][4])
{
#pragma unroll
    for (int i = 0; i < 4 * N; i++)
        asm volatile("" : "+f"(x[i / 4][i % 4])::"memory");
}

RF_DEVICE void rf_wgmma_fence()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

RF_DEVICE void rf_wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits until at most PENDING commit groups are in flight. */
template <int PENDING> RF_DEVICE void rf_wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* The same, before reading the accumulator x that the finished groups wrote. */
template <int PENDING, int N> RF_DEVICE void rf_wgmma_wait(float (&x)[N][4])
{
    rf_wgmma_wait<PENDING>();
    rf_fence_registers(x);
}

/* Prefetches into L2. The address and the size are multiples of 16. */
RF_DEVICE void rf_prefetch_bulk(const void *global, int bytes)
{
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

/* The wgmma descriptor of swizzled rows of 128 bytes, which start at a multiple of 1024. It has their address, and the
 * stride between groups of eight rows, in units of 16 bytes. */
RF_DEVICE uint64_t rf_describe_rows(const void *rows)
{
    const uint64_t swizzle_128 = 1u << 30;
    return (rf_shared_address(rows) & 0x3FFFF) / 16 | 1 << 16 | (8 * 128 / 16 | swizzle_128) << 32;
}

/* Lists of operands. */
#define RF_SUMS_4(c, n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define RF_SUMS_16(c, n) RF_SUMS_4(c, n), RF_SUMS_4(c, n + 1), RF_SUMS_4(c, n + 2), RF_SUMS_4(c, n + 3)
#define RF_SUMS_32(c, n) RF_SUMS_16(c, n), RF_SUMS_16(c, n + 4)
#define RF_TEN(tens)                                                                                           \
    ",%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens \
    "8,%" #tens "9"
#define RF_FIRST_30 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" RF_TEN(1) RF_TEN(2)
