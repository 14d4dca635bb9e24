#include "tune/decode_rate.h"

#include <math.h>

#include "base/macros.h"
#include "os/clock.h"

enum { N_COLS = 4096, GPU_ROWS = 1 << 17, CPU_ROWS = 1 << 16, N_RUNS = 4 }; /* 300 and 150 MB, to outgrow the caches */

/* What a GPU spends on a layer's small kernels, and on a round trip to the host. */
static const double DENSE_LAYER_S = 25e-6, EXPERTS_LAYER_S = 50e-6, ROUND_TRIP_S = 40e-6;

static double least_seconds(rf_backend *be, const rf_weight *weight, float *rows)
{
    rf_projection out = {{rows + N_COLS, 1, weight->n_rows}, {.weight = weight}};
    double least_ms = INFINITY;
    be->zero(be, rows, N_COLS * sizeof *rows);
    for (int run = 0; run < N_RUNS; run++) {
        double start_ms = rf_now_ms();
        be->linear(be, &out, 1, (rf_tensor){rows, 1, N_COLS}, (rf_norm){0});
        if (!be->finish(be, &(rf_error){0}))
            return INFINITY;
        least_ms = fmin(least_ms, rf_now_ms() - start_ms);
    }
    return least_ms / 1e3;
}

static double measure(rf_backend *be)
{
    rf_error ignored;
    rf_matrix matrix = {RF_Q4_K, 1, be->on_gpu ? GPU_ROWS : CPU_ROWS, .n_cols = N_COLS};
    size_t n_bytes = rf_type_bytes(matrix.type, (size_t)matrix.n_rows * N_COLS);
    void *zeros = rf_alloc(n_bytes, 1, &ignored);
    matrix.data = zeros;
    rf_weight *weight = zeros ? be->weight_load(be, &matrix, &ignored) : NULL;
    float *rows = weight ? be->alloc(be, (N_COLS + matrix.n_rows) * sizeof *rows, &ignored) : NULL;
    double bytes_s = rows ? (double)n_bytes / least_seconds(be, weight, rows) : 0;
    be->free(be, rows);
    be->weight_free(be, weight);
    be->trim(be);
    free(zeros);
    return bytes_s;
}

rf_read_rates rf_read_rates_measure(const rf_devices *devices)
{
    rf_backend *be = devices->all[0];
    return (rf_read_rates){measure(be), devices->host ? measure(devices->host) : 0, be->on_gpu};
}

double rf_expected_decode_rate(rf_read_rates rates, const rf_model_config *model, rf_token_traffic traffic)
{
    bool uses_host = traffic.host_bytes > 0;
    if (rates.device_bytes_s == 0 || (uses_host && rates.host_bytes_s == 0))
        return 0;
    double seconds = traffic.resident_bytes / rates.device_bytes_s;
    if (rates.on_gpu)
        seconds += model->n_layers * (model->n_experts ? EXPERTS_LAYER_S : DENSE_LAYER_S);
    if (uses_host)
        seconds += traffic.host_bytes / rates.host_bytes_s + model->n_layers * ROUND_TRIP_S;
    return 1 / seconds;
}
