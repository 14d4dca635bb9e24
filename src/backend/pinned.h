/* pinned.h: host memory that is often downloaded to. A GPU writes to it directly, which saves a copy. */
#pragma once

#include "backend/backend.h"

typedef struct {
    void *data;
    size_t bytes;
    rf_backend *pinned_by; /* NULL if it is ordinary memory after all */
} rf_pinned;

/* The memory is zeroed. `be` must outlive it. */
bool rf_pinned_alloc(rf_pinned *pinned, rf_backend *be, size_t bytes, rf_error *err);
void rf_pinned_free(rf_pinned *pinned); /* accepts a zeroed one */
