#include "backend/backend.h"

#include <stdio.h>
#include <string.h>

#include "base/log.h"

static rf_backend *open_card(rf_error *err)
{
#ifdef RF_HAVE_CUDA
    return rf_cuda_open(err);
#else
    rf_error_set(err, RF_ERR_UNSUPPORTED,
                 "this riffle was built without CUDA; install the CUDA toolkit and build again, or use --device cpu");
    return NULL;
#endif
}

rf_backend *rf_backend_open(rf_device device, int n_threads, rf_error *err)
{
    if (device != RF_DEVICE_CPU) {
        rf_backend *card = open_card(err);
        if (card || device == RF_DEVICE_CUDA)
            return card;
        if (err->code != RF_ERR_UNSUPPORTED)
            rf_warn("running on the CPU, because the card cannot be used: %s", err->message);
    }
    return rf_cpu_open(n_threads, NULL, err);
}

void rf_backend_take_shortcuts(rf_backend *be, rf_shortcuts wanted)
{
    if (be->take_shortcuts)
        be->take_shortcuts(be, wanted);
    if (wanted.fp8 && !be->shortcuts.fp8)
        rf_warn("--prefill-fp8 needs a card with FP8 (Ada, Hopper or later); going on without it");
    if (wanted.sparse && !be->shortcuts.sparse)
        rf_warn("--prefill-sparse needs a card; going on with dense attention");
    size_t used = strlen(be->layout);
    if (be->shortcuts.fp8 || be->shortcuts.sparse)
        snprintf(be->layout + used, sizeof be->layout - used, "-%d-%g", be->shortcuts.fp8, be->shortcuts.sparse);
}
