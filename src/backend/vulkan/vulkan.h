/* vulkan.h: opening the Vulkan back end. The loader is opened at run time, so the program runs without it.
 *
 * The functions exist only in a build that defines RF_HAVE_VULKAN. RF_ERR_UNSUPPORTED means that there is no loader, no
 * driver or no GPU. */
#pragma once

#include "backend/backend.h"
#include "base/buf.h"

/* All zeros suit users. The fields after the first let tests reach every code path on one device. */
typedef struct {
    bool allows_software; /* a software rasteriser will do, if there is no GPU */

    bool is_plain;           /* use none of the optional features */
    bool avoids_coopmat;     /* use no cooperative matrices */
    bool forces_integer_dot; /* use integer dot products even if the driver only emulates them */
    bool skips_check;        /* do not compare the device with the CPU */
} rf_vulkan_options;

/* Opens the best device that agrees with the CPU: a discrete GPU before an integrated one, then by free memory. */
rf_backend *rf_vulkan_open(rf_vulkan_options options, rf_error *err);

/* Appends a line for each device, with its features or the reason why it cannot be used. */
bool rf_vulkan_list(rf_buf *out, rf_error *err);

/* From now on, compiled pipelines are saved under this folder, and a device is compared with the CPU only once for each
 * driver and build. Call it before any thread opens a device. */
void rf_vulkan_set_cache_dir(const char *path);
