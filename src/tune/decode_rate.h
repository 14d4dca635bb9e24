/* decode_rate.h: the decode rate to expect of a model that has not run here, from how fast weights can be read. */
#pragma once

#include "engine/devices.h"

typedef struct {
    double device_bytes_s, host_bytes_s; /* 0 where it could not be measured */
    bool on_gpu;
} rf_read_rates;

/* Times one large matrix-vector product on the main device and on any host, in a fraction of a second. */
rf_read_rates rf_read_rates_measure(const rf_devices *devices);

/* Tokens a second for one user without speculation, after a short prompt; 0 if a rate is unknown. */
double rf_expected_decode_rate(rf_read_rates rates, const rf_model_config *model, rf_token_traffic traffic);
