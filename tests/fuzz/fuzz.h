/* fuzz.h: what every fuzz target needs. A target checks properties with assert(), beside what the sanitizers see. */
#pragma once

#include <assert.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/str.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes);

/* Takes from `input` what comes before the next `separator`, or all of it. */
static inline rf_str rf_fuzz_field(rf_str *input, char separator)
{
    const char *end = input->n ? memchr(input->p, separator, input->n) : NULL;
    rf_str field = {input->p, end ? (size_t)(end - input->p) : input->n};
    *input = rf_str_from(*input, field.n + !!end);
    return field;
}

/* Takes one byte from `input`; 0 if it is empty. */
static inline unsigned rf_fuzz_byte(rf_str *input)
{
    unsigned byte = input->n ? (unsigned char)input->p[0] : 0;
    *input = rf_str_from(*input, !!input->n);
    return byte;
}

/* The path of a new file in memory with this content. It lasts until the next call, and a mapping of it longer. */
static inline const char *rf_fuzz_file(rf_str content)
{
    static int fd;
    static char path[32];
    if (fd)
        close(fd);
    fd = memfd_create("fuzz", 0);
    assert(write(fd, content.p, content.n) == (ssize_t)content.n);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return path;
}
