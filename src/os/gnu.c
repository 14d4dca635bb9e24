#include "os/gnu.h"

#include <stdint.h>

/* Rabin-Karp, so that a needle from a request cannot easily make the search quadratic. */
void *rf_memmem(const void *bytes, size_t n_bytes, const void *needle, size_t n_needle)
{
    const uint64_t base = 0x9E3779B97F4A7C15u;
    const unsigned char *text = bytes, *wanted = needle;
    if (n_needle > n_bytes)
        return NULL;
    uint64_t wanted_hash = 0, hash = 0, oldest_weight = 1;
    for (size_t i = 0; i < n_needle; i++) {
        wanted_hash = wanted_hash * base + wanted[i];
        hash = hash * base + text[i];
        oldest_weight *= base;
    }
    for (size_t at = 0;; at++) {
        if (hash == wanted_hash && memcmp(text + at, wanted, n_needle) == 0)
            return (void *)(text + at);
        if (at + n_needle == n_bytes)
            return NULL;
        hash = hash * base + text[at + n_needle] - oldest_weight * text[at];
    }
}

void *rf_memrchr(const void *bytes, int byte, size_t n_bytes)
{
    const unsigned char *text = bytes;
    while (n_bytes--)
        if (text[n_bytes] == (unsigned char)byte)
            return (void *)(text + n_bytes);
    return NULL;
}

char *rf_strcasestr(const char *text, const char *needle)
{
    for (size_t n = strlen(needle); strncasecmp(text, needle, n) != 0; text++)
        if (!*text)
            return NULL;
    return (char *)text;
}

typedef struct {
    int (*compare)(const void *, const void *, void *);
    void *context;
} ordering;

static _Thread_local ordering current;

static int compare_in_context(const void *a, const void *b)
{
    return current.compare(a, b, current.context);
}

void rf_qsort_r(void *items, size_t n, size_t item_bytes, int (*compare)(const void *, const void *, void *),
                void *context)
{
    ordering outer = current; /* a comparison may sort too */
    current = (ordering){compare, context};
    qsort(items, n, item_bytes, compare_in_context);
    current = outer;
}
