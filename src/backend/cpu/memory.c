/* memory.c: the CPU back end's allocations, and the bump allocator for its workspace. */
#include <stdlib.h>

#include "backend/cpu/cpu.h"
#include "os/pages.h"

enum { ALIGNMENT = 256, MMAP_THRESHOLD = 128 << 10, HUGE_PAGE = 2 << 20 };

/* Stored immediately before the memory that rf_cpu_alloc returns. */
typedef struct {
    void *start;
    size_t mapped_bytes; /* 0 if it came from malloc */
} allocation_header;

/* Large allocations start on a huge page, which speeds up both the first touch and streaming. The final partial huge
 * page uses small pages, so that no unused memory is committed. */
static void *map(size_t bytes, allocation_header *from)
{
    size_t alignment = bytes >= HUGE_PAGE ? HUGE_PAGE : ALIGNMENT;
    from->mapped_bytes = bytes + alignment;
    from->start = rf_pages_alloc(from->mapped_bytes);
    if (!from->start)
        return NULL;
    char *memory = (char *)from->start + (alignment - (uintptr_t)from->start % alignment);
    if (alignment == HUGE_PAGE)
        rf_pages_prefer_huge(memory, bytes / HUGE_PAGE * HUGE_PAGE);
    return memory;
}

void *rf_cpu_alloc(size_t bytes, rf_error *err)
{
    allocation_header from = {0};
    void *memory = NULL;
    if (bytes < MMAP_THRESHOLD) {
        from.start = rf_aligned_alloc(ALIGNMENT, bytes + ALIGNMENT);
        if (from.start)
            memory = (char *)from.start + ALIGNMENT;
    } else if (bytes <= SIZE_MAX / 2) {
        memory = map(bytes, &from);
    }
    if (!memory) {
        (void)rf_fail_memory(err);
        return NULL;
    }
    ((allocation_header *)memory)[-1] = from;
    return memory;
}

void rf_cpu_free(void *memory)
{
    if (!memory)
        return;
    allocation_header from = ((allocation_header *)memory)[-1];
    if (from.mapped_bytes)
        rf_pages_free(from.start, from.mapped_bytes);
    else
        rf_aligned_free(from.start);
}

enum { HUGE_BLOCK_BYTES = 256 << 20, MAX_SHARED_BYTES = HUGE_BLOCK_BYTES / 8 };

/* The start of a block that weights are placed in side by side. */
struct rf_cpu_huge_block {
    size_t used, n_weights;
    uint8_t n_users[HUGE_BLOCK_BYTES / HUGE_PAGE]; /* of each huge page: the weights in it, and this struct */
};

_Static_assert(sizeof(rf_cpu_huge_block) <= ALIGNMENT, "the first weight follows the struct");

static void count_users(rf_cpu_huge_block *block, size_t start, size_t end, int n_more)
{
    for (size_t page = start / HUGE_PAGE; page * HUGE_PAGE < end; page++)
        block->n_users[page] += n_more;
}

/* Returns a freed weight's pages to the OS. A huge page goes whole with its last user: Linux would otherwise make it
 * resident again, for the sake of the small pages that two weights shared. */
static void discard(rf_cpu_huge_block *block, size_t start, size_t end)
{
    count_users(block, start, end, -1);
    bool frees_first = !block->n_users[start / HUGE_PAGE], frees_last = !block->n_users[(end - 1) / HUGE_PAGE];
    start = frees_first ? start - start % HUGE_PAGE : RF_ROUND_UP(start, rf_page_bytes());
    end = frees_last ? RF_ROUND_UP(end, HUGE_PAGE) : end - end % rf_page_bytes();
    block->used = RF_MAX(block->used, end);
    rf_pages_discard((char *)block + start, end - start);
}

rf_cpu_weight_memory rf_cpu_weight_memory_new(rf_cpu *cpu, size_t n_bytes, rf_error *err)
{
    if (n_bytes < MMAP_THRESHOLD || n_bytes > MAX_SHARED_BYTES)
        return (rf_cpu_weight_memory){rf_cpu_alloc(n_bytes, err), n_bytes, NULL};
    n_bytes = RF_ROUND_UP(n_bytes, ALIGNMENT);
    if (!cpu->huge_block || cpu->huge_block->used + n_bytes > HUGE_BLOCK_BYTES) {
        cpu->huge_block = rf_cpu_alloc(HUGE_BLOCK_BYTES, err);
        if (!cpu->huge_block)
            return (rf_cpu_weight_memory){0};
        *cpu->huge_block = (rf_cpu_huge_block){.used = ALIGNMENT, .n_users = {1}};
    }
    rf_cpu_weight_memory memory = {(uint8_t *)cpu->huge_block + cpu->huge_block->used, n_bytes, cpu->huge_block};
    count_users(cpu->huge_block, cpu->huge_block->used, cpu->huge_block->used + n_bytes, 1);
    cpu->huge_block->used += n_bytes;
    cpu->huge_block->n_weights++;
    return memory;
}

/* A freed weight's addresses in a huge block are not reused. */
void rf_cpu_weight_memory_free(rf_cpu *cpu, rf_cpu_weight_memory memory)
{
    if (!memory.huge_block) {
        rf_cpu_free(memory.bytes);
    } else if (--memory.huge_block->n_weights == 0) {
        if (cpu->huge_block == memory.huge_block)
            cpu->huge_block = NULL;
        rf_cpu_free(memory.huge_block);
    } else {
        size_t start = memory.bytes - (uint8_t *)memory.huge_block;
        discard(memory.huge_block, start, start + memory.n_bytes);
    }
}

/* The workspace is one block, except during an operation that outgrows it. The next operation replaces the blocks by
 * one of the total size, so the steady state allocates nothing. */
struct rf_cpu_block {
    rf_cpu_block *older;
    size_t capacity, used;
    _Alignas(64) char bytes[];
};

static bool add_block(rf_cpu *cpu, size_t capacity)
{
    rf_cpu_block *block = rf_cpu_alloc(sizeof *block + capacity, &cpu->failure);
    if (!block)
        return false;
    *block = (rf_cpu_block){.older = cpu->workspace, .capacity = capacity};
    cpu->workspace = block;
    return true;
}

void rf_cpu_trim(rf_backend *be)
{
    rf_cpu *cpu = (rf_cpu *)be;
    while (cpu->workspace) {
        rf_cpu_block *block = cpu->workspace;
        cpu->workspace = block->older;
        rf_cpu_free(block);
    }
}

rf_cpu *rf_cpu_start(rf_backend *be)
{
    rf_cpu *cpu = (rf_cpu *)be;
    if (rf_cpu_failed(cpu))
        return NULL;
    if (cpu->workspace && cpu->workspace->older) {
        size_t total = 0;
        for (const rf_cpu_block *block = cpu->workspace; block; block = block->older)
            total += block->older ? block->used : block->capacity;
        rf_cpu_trim(be);
        return add_block(cpu, total) ? cpu : NULL;
    }
    if (cpu->workspace)
        cpu->workspace->used = 0;
    return cpu;
}

void *rf_cpu_bump(rf_cpu *cpu, size_t count, size_t item_bytes)
{
    size_t bytes = RF_ROUND_UP(count * item_bytes, 64);
    bool fits = cpu->workspace && bytes <= cpu->workspace->capacity - cpu->workspace->used;
    if (rf_cpu_failed(cpu) || (!fits && !add_block(cpu, RF_MAX(bytes, RF_MIB))))
        return NULL;
    cpu->workspace->used += bytes;
    return cpu->workspace->bytes + cpu->workspace->used - bytes;
}
