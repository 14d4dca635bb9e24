/* scenario.h: runs operations on every back end, and checks them against the scalar reference and for batch invariance.
 *
 *     test_ops_NAME [cpu|cuda|vulkan|vulkan-dot|vulkan-plain [PATTERN]]
 *
 * runs only that kind of back end, which must then exist, and only the matching tests. Vulkan runs only when named. */
#pragma once

#include "support/check.h"
#include "support/rig.h"

enum { RF_WHOLE = 1 << 14 };

/* How a scenario's rows are batched into steps. */
typedef struct {
    int step_rows;
    bool together;
} rf_batching;

typedef rf_values rf_scenario(rf_rig *rig, const void *shape, rf_batching batching);

/* The body of `main`. It opens the back ends below, runs the tests and returns the exit status. */
int rf_test_backends(const struct CMUnitTest *tests, size_t n_tests, int argc, char **argv);

extern rf_backend *rf_reference, *rf_backends[];
extern int rf_n_backends;

/* Returns the GPU back end, or skips the test. It is for GPU code paths that need shapes too slow to test
 * everywhere. */
rf_backend *rf_gpu_or_skip(void);

/* Runs the scenario with each batching. All results must be close to the reference, and identical to each other where
 * "Exactness" in backend.h requires it. */
void rf_check_batchings(rf_scenario *scenario, const void *shape, double tolerance, const char *name,
                        const rf_batching *batchings, int n_batchings);

/* The same, with batchings from single rows to one step. */
void rf_check_scenario(rf_scenario *scenario, const void *shape, double tolerance, const char *name);

/* Fails the test if any check has failed. Call it after all the shapes, so that the output shows every failure. */
void rf_assert_checks_passed(void);

/* `lengths` ends with 0, and its first is the longest. */
rf_steps rf_steps_of(const int *lengths, rf_batching batching);

/* The sequences' page tables, one after another. Their pages interleave, in a direction that depends on the
 * batching. */
int32_t *rf_assign_pages(rf_rig *rig, const rf_steps *steps, int pages_each);
