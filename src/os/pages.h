/* pages.h: memory beyond malloc: aligned blocks, whole pages from the system, and hints about both. */
#pragma once

#include <stddef.h>

/* `alignment` is a power of two, of at least a pointer's size. NULL on failure. */
void *rf_aligned_alloc(size_t alignment, size_t n_bytes);
void rf_aligned_free(void *memory); /* accepts NULL */

size_t rf_page_bytes(void);

/* Zeroed pages, which take no RAM until they are written. NULL on failure. */
void *rf_pages_alloc(size_t n_bytes);
void rf_pages_free(void *pages, size_t n_bytes);

/* For parts of what rf_pages_alloc returned. Discarded pages go back to the system, and must not be used again. */
void rf_pages_prefer_huge(void *pages, size_t n_bytes);
void rf_pages_discard(void *pages, size_t n_bytes);

/* For any range of a mapped file: starts to read it, or drops it from this process's resident memory until it is read
 * again. */
void rf_pages_read_ahead(const void *bytes, size_t n_bytes);
void rf_pages_evict(const void *bytes, size_t n_bytes);

/* These act on glibc's malloc, which otherwise keeps freed memory. The first makes it return blocks of `n_bytes` or
 * more at once, and the second returns the small ones now. */
void rf_heap_return_blocks_from(size_t n_bytes);
void rf_heap_trim(void);
