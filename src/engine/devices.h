/* devices.h: the back ends that models may use. */
#pragma once

#include "engine/engine.h"

/* Read the fields freely. */
typedef struct {
    rf_backend *all[RF_MAX_GPUS]; /* the main one, which may be a CPU; then any other GPUs, by falling free memory */
    int n;
    rf_backend *host; /* a CPU back end beside the GPUs, or NULL */
} rf_devices;

/* Takes ownership of `be`, even on failure, and opens the others that go with it. Close the devices in any case. */
bool rf_devices_open(rf_devices *devices, rf_backend *be, const rf_engine_config *config, rf_error *err);

/* The same, with the back end that `config` names. */
bool rf_devices_open_configured(rf_devices *devices, const rf_engine_config *config, rf_error *err);
void rf_devices_close(rf_devices *devices); /* accepts {0} */

/* Whether --tensor-split was given, and whether it leaves this GPU in use. */
bool rf_has_shares(const rf_placement_config *config);
bool rf_may_use_gpu(const rf_placement_config *config, const rf_backend *be);

#define RF_REMOTE_WINDOW_BYTES (512 * RF_MIB) /* the window cache of a scorer that is not on the main device */

/* The scorer's device: of the further GPUs that have room for it now, the one that a model is least likely to need;
 * or else 0. */
int rf_choose_scorer_device(const rf_devices *devices, const rf_engine_config *config, size_t scorer_bytes);

/* The index of one of `all`. */
int rf_devices_find(const rf_devices *devices, const rf_backend *be);

/* One whose memory is lost, or NULL. */
rf_backend *rf_devices_lost(const rf_devices *devices);
