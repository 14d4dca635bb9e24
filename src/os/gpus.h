/* gpus.h: the GPUs that this machine has, whether or not riffle can use them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    bool has_nvidia;
    const char *other_vendor; /* "AMD" or "Intel", or NULL. Intel's integrated GPUs do not count. */
} rf_gpu_hardware;

/* Reads the PCI devices from /sys under the folder `root`: "" for this machine's. */
rf_gpu_hardware rf_gpu_hardware_at(const char *root);

/* The free part of the memory that belongs to the AMD GPU with this PCI id; for an integrated one, of the RAM that is
 * set aside for it. False if /sys under the folder `root` does not tell. */
bool rf_amd_free_vram_at(const char *root, unsigned device_id, size_t *free_bytes);

/* False on Linux if /dev under the folder `root` has no GPU's device, and otherwise true. */
bool rf_may_have_gpu_at(const char *root);

/* Whether NVIDIA's driver is installed and visible to this process. */
bool rf_has_nvidia_driver(void);
