#include "backend/pinned.h"

#include "base/macros.h"
#include "os/pages.h"

bool rf_pinned_alloc(rf_pinned *pinned, rf_backend *be, size_t bytes, rf_error *err)
{
    bytes = RF_ROUND_UP(bytes, rf_page_bytes());
    *pinned = (rf_pinned){rf_pages_alloc(bytes), bytes, NULL};
    if (!pinned->data)
        return rf_fail(err, RF_ERR_MEMORY, "out of memory for %zu bytes; close other programs", bytes);
    if (be->pin && be->pin(be, pinned->data, bytes, &(rf_error){0}))
        pinned->pinned_by = be;
    return true;
}

void rf_pinned_free(rf_pinned *pinned)
{
    if (pinned->pinned_by)
        pinned->pinned_by->unpin(pinned->pinned_by, pinned->data);
    if (pinned->data)
        rf_pages_free(pinned->data, pinned->bytes);
    *pinned = (rf_pinned){0};
}
