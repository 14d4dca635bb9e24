/* gnu.h: the few GNU additions to the C library that riffle uses, for systems without them.
 *
 * On Windows and macOS the build puts this before every file, so the code uses the usual names. */
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *rf_memmem(const void *bytes, size_t n_bytes, const void *needle, size_t n_needle);
void *rf_memrchr(const void *bytes, int byte, size_t n_bytes);
char *rf_strcasestr(const char *text, const char *needle);
void rf_qsort_r(void *items, size_t n, size_t item_bytes, int (*compare)(const void *, const void *, void *),
                void *context);

#ifndef __linux__
#define memmem rf_memmem
#define memrchr rf_memrchr
#define strcasestr rf_strcasestr
#define qsort_r rf_qsort_r /* that of macOS takes its arguments in another order */
#endif

#ifdef __APPLE__
#define sincosf __sincosf
#endif

#ifdef _WIN32
#define flockfile _lock_file
#define funlockfile _unlock_file
#endif
