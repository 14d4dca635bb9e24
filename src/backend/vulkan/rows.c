/* rows.c: the Vulkan back end's operations on rows that need no weights. */
#include "backend/vulkan/device.h"

RF_VK_SHADER(norm);
RF_VK_SHADER(activate);
RF_VK_SHADER(convolve);
RF_VK_SHADER(top_k);

enum { THREADS = 256, TOP_K_SLICE = 8 * THREADS };

void rf_vk_norm(rf_vk *vk, const struct rf_vk_norm_params *params, uint32_t n_rows)
{
    rf_vk_kernel kernel = {&rf_vk_norm_shader,
                           {params->n_cols <= THREADS ? RF_ROUND_UP(params->n_cols, 128) / 4 : THREADS}};
    rf_vk_barrier(vk);
    rf_vk_dispatch(vk, kernel, (rf_vk_grid){1, 1, .z = n_rows}, params, sizeof *params);
}

static struct rf_vk_norm_params norm_params(const rf_vk *vk, rf_tensor y, rf_tensor x, rf_norm norm)
{
    return (struct rf_vk_norm_params){.y = rf_vk_address_of(vk, y.data),
                                      .x = rf_vk_address_of(vk, x.data),
                                      .weight = rf_vk_address_of(vk, norm.weight),
                                      .n_cols = x.n_cols,
                                      .y_stride = y.n_cols,
                                      .eps = norm.eps};
}

static void add(rf_backend *be, rf_tensor x, rf_tensor y, rf_norm norm, const float *scale)
{
    struct rf_vk_norm_params params = norm_params(rf_vk_of(be), x, y, norm);
    params.scale = rf_vk_address_of(rf_vk_of(be), scale);
    params.accumulates = true;
    rf_vk_norm(rf_vk_of(be), &params, x.n_rows);
}

static void layer_norm(rf_backend *be, rf_tensor x, rf_norm norm, const float *bias)
{
    struct rf_vk_norm_params params = norm_params(rf_vk_of(be), x, x, norm);
    params.bias = rf_vk_address_of(rf_vk_of(be), bias);
    params.subtracts_mean = true;
    rf_vk_norm(rf_vk_of(be), &params, x.n_rows);
}

static void norm_into(rf_backend *be, rf_tensor out, int first_col, rf_tensor x, rf_norm norm)
{
    struct rf_vk_norm_params params = norm_params(rf_vk_of(be), out, x, norm);
    params.y += first_col * sizeof(float);
    rf_vk_norm(rf_vk_of(be), &params, x.n_rows);
}

/* A thread for each element of x. */
static void run_elementwise(rf_vk *vk, const rf_vk_shader *shader, rf_tensor x, const void *params, size_t params_bytes)
{
    rf_vk_grid grid = {RF_CEIL_DIV(x.n_cols, THREADS), 1, .z = x.n_rows};
    rf_vk_barrier(vk);
    rf_vk_dispatch(vk, (rf_vk_kernel){shader, {THREADS}}, grid, params, params_bytes);
}

static void activate(rf_backend *be, rf_tensor x, const rf_elementwise *f)
{
    rf_vk *vk = rf_vk_of(be);
    struct rf_vk_activate_params params = {
        .x = rf_vk_address_of(vk, x.data),
        .times = f->times.data ? rf_vk_address_of(vk, f->times.data + f->first_col) : 0,
        .n_cols = x.n_cols,
        .times_stride = f->times.n_cols,
        .function = f->function,
        .cap = f->cap,
    };
    run_elementwise(vk, &rf_vk_activate_shader, x, &params, sizeof params);
}

static void convolve_add(rf_backend *be, rf_tensor out, rf_tensor x, const rf_convolution *conv)
{
    rf_vk *vk = rf_vk_of(be);
    struct rf_vk_convolve_params params = {
        .y = rf_vk_address_of(vk, out.data),
        .x = rf_vk_address_of(vk, x.data),
        .base = rf_vk_address_of(vk, conv->base),
        .kernels = rf_vk_address_of(vk, conv->varying.data + conv->first_col),
        .n_cols = x.n_cols,
        .kernels_stride = conv->varying.n_cols,
        .n_lags = conv->n_lags,
        .n_groups = conv->n_groups,
    };
    run_elementwise(vk, &rf_vk_convolve_shader, x, &params, sizeof params);
}

static void top_k(rf_backend *be, rf_top_token *best, int n_best, rf_tensor logits)
{
    rf_vk *vk = rf_vk_of(be);
    struct rf_vk_top_k_params params = {
        .best = rf_vk_address_of(vk, best),
        .logits = rf_vk_address_of(vk, logits.data),
        .n_cols = logits.n_cols,
        .n_best = n_best,
        .n_slices = RF_CEIL_DIV(logits.n_cols, TOP_K_SLICE),
        .slice_cols = TOP_K_SLICE,
    };
    size_t sums_bytes = (size_t)logits.n_rows * params.n_slices * 2 * sizeof(float);
    params.sums = rf_vk_scratch_address(vk, RF_VK_SMALL, (1 + n_best) * sums_bytes);
    params.candidates = params.sums + sums_bytes;
    for (uint32_t merges = 0; merges < 2; merges++) {
        rf_vk_grid grid = {merges ? 1 : params.n_slices, 1, .z = logits.n_rows};
        rf_vk_barrier(vk);
        rf_vk_dispatch(vk, (rf_vk_kernel){&rf_vk_top_k_shader, {THREADS, merges}}, grid, &params, sizeof params);
    }
}

void rf_vk_add_rows(rf_backend *be)
{
    be->add = add;
    be->layer_norm = layer_norm;
    be->activate = activate;
    be->norm_into = norm_into;
    be->convolve_add = convolve_add;
    be->top_k = top_k;
}
