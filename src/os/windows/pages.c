#include "os/pages.h"

#include <malloc.h>

#include "os/windows/win32.h"

void *rf_aligned_alloc(size_t alignment, size_t n_bytes)
{
    return _aligned_malloc(n_bytes, alignment);
}

void rf_aligned_free(void *memory)
{
    _aligned_free(memory);
}

size_t rf_page_bytes(void)
{
    SYSTEM_INFO system;
    GetSystemInfo(&system);
    return system.dwPageSize;
}

void *rf_pages_alloc(size_t n_bytes)
{
    return VirtualAlloc(NULL, n_bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void rf_pages_free(void *pages, size_t n_bytes)
{
    (void)n_bytes;
    VirtualFree(pages, 0, MEM_RELEASE);
}

void rf_pages_prefer_huge(void *pages, size_t n_bytes)
{
    (void)pages, (void)n_bytes; /* large pages need a privilege that users lack */
}

void rf_pages_discard(void *pages, size_t n_bytes)
{
    if (n_bytes) /* 0 would mean the whole allocation */
        VirtualFree(pages, n_bytes, MEM_DECOMMIT);
}

void rf_pages_read_ahead(const void *bytes, size_t n_bytes)
{
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &(WIN32_MEMORY_RANGE_ENTRY){(void *)bytes, n_bytes}, 0);
}

/* Unlocking pages that are not locked takes them out of the working set. */
void rf_pages_evict(const void *bytes, size_t n_bytes)
{
    VirtualUnlock((void *)bytes, n_bytes);
}

void rf_heap_return_blocks_from(size_t n_bytes)
{
    (void)n_bytes;
}

void rf_heap_trim(void)
{
}
