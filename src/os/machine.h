/* machine.h: how much of this machine the process may use, given its affinity and its control groups. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Physical cores, at least 1. */
int rf_machine_cores(void);

/* Hardware threads that are online, whether or not this process may use them. */
int rf_machine_threads(void);

/* The number of runnable threads over the last minute, or NaN if the system does not tell. */
double rf_machine_load(void);

/* Whether this is an Arm processor with the dot-product instructions. */
bool rf_machine_has_arm_dot(void);

/* The memory that could be written without swapping or reaching a limit. Cached files count as free. */
size_t rf_machine_free_bytes(void);

/* This process's resident memory, or 0 if that cannot be read. */
size_t rf_machine_resident_bytes(void);

typedef struct {
    char text[128];
} rf_processor_name;

/* The CPU's model name, or else its architecture. */
rf_processor_name rf_machine_processor(void);

/* For tests on Linux: rf_machine_cores and rf_machine_free_bytes, reading /proc and /sys under the folder `root`. */
int rf_machine_cores_at(const char *root);
size_t rf_machine_free_bytes_at(const char *root);
