#include "os/pages.h"

#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

enum { ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE };

void *rf_aligned_alloc(size_t alignment, size_t n_bytes)
{
    void *memory;
    return posix_memalign(&memory, alignment, n_bytes) == 0 ? memory : NULL;
}

void rf_aligned_free(void *memory)
{
    free(memory);
}

size_t rf_page_bytes(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

void *rf_pages_alloc(size_t n_bytes)
{
    void *pages = mmap(NULL, n_bytes, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

void rf_pages_free(void *pages, size_t n_bytes)
{
    munmap(pages, n_bytes);
}

void rf_pages_prefer_huge(void *pages, size_t n_bytes)
{
#ifdef MADV_HUGEPAGE
    madvise(pages, n_bytes, MADV_HUGEPAGE);
#else
    (void)pages, (void)n_bytes;
#endif
}

void rf_pages_discard(void *pages, size_t n_bytes)
{
#ifdef __APPLE__ /* its MADV_DONTNEED keeps the content */
    madvise(pages, n_bytes, MADV_FREE_REUSABLE);
#else
    madvise(pages, n_bytes, MADV_DONTNEED);
#endif
}

static void advise_range(const void *bytes, size_t n_bytes, int advice)
{
    size_t into_page = (uintptr_t)bytes % rf_page_bytes();
    madvise((char *)bytes - into_page, n_bytes + into_page, advice);
}

void rf_pages_read_ahead(const void *bytes, size_t n_bytes)
{
    advise_range(bytes, n_bytes, MADV_WILLNEED);
}

void rf_pages_evict(const void *bytes, size_t n_bytes)
{
    advise_range(bytes, n_bytes, MADV_DONTNEED);
}

void rf_heap_return_blocks_from(size_t n_bytes)
{
#ifdef __GLIBC__ /* by default it raises this threshold to 32 MiB, and each thread's arena then keeps what it freed */
    mallopt(M_MMAP_THRESHOLD, (int)n_bytes);
    mallopt(M_TRIM_THRESHOLD, 2 * (int)n_bytes);
#else
    (void)n_bytes;
#endif
}

void rf_heap_trim(void)
{
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}
