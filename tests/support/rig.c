#include "support/rig.h"

#include <math.h>
#include <string.h>

#include "base/macros.h"
#include "support/check.h"

#ifdef RF_HAVE_CUDA
#include "backend/cuda/gpu.h"
#endif

enum { GUARD_BYTES = 256, POISON = 0xFF, POOL_BLOCKS = 251 };

static void *host_memory(rf_rig *rig, size_t bytes)
{
    rf_error err;
    void *memory = rf_arena_alloc(&rig->host, bytes, 1, &err);
    rf_expect_ok(memory, &err);
    return memory;
}

rf_rig rf_rig_start(rf_backend *be, uint64_t seed)
{
    return (rf_rig){.be = be, .random = {seed}};
}

void rf_rig_finish(rf_rig *rig)
{
    rf_error err;
    rf_expect_ok(rig->be->finish(rig->be, &err), &err);
}

void rf_rig_end(rf_rig *rig)
{
    rf_backend *be = rig->be;
    unsigned char guards[2 * GUARD_BYTES], intact[2 * GUARD_BYTES];
    memset(intact, POISON, sizeof intact);
    for (size_t i = 0; i < rig->blocks.n; i++) {
        rf_guarded block = rig->blocks.items[i];
        be->download(be, guards, block.memory, GUARD_BYTES);
        be->download(be, guards + GUARD_BYTES, block.memory + GUARD_BYTES + block.bytes, GUARD_BYTES);
        rf_rig_finish(rig);
        assert_memory_equal(guards, intact, sizeof guards);
        be->free(be, block.memory);
    }
    for (size_t i = 0; i < rig->weights.n; i++)
        be->weight_free(be, rig->weights.items[i]);
    free(rig->blocks.items);
    free(rig->weights.items);
    rf_arena_free(&rig->host);
}

void rf_act_as_small_gpu(rf_backend *be, bool is_small)
{
#ifdef RF_HAVE_CUDA
    if (strcmp(be->name, "cuda") != 0)
        return;
    int most_bytes = 0;
    assert_int_equal(cudaDeviceGetAttribute(&most_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0), cudaSuccess);
    rf_gpu_of(be)->shared_bytes = is_small ? RF_MIN(most_bytes, RF_CONSUMER_SHARED_BYTES) : most_bytes;
#else
    (void)be;
    (void)is_small;
#endif
}

float *rf_rig_numbers(rf_rig *rig, size_t n, float mean, float spread)
{
    float *numbers = host_memory(rig, n * sizeof *numbers);
    for (size_t i = 0; i < n; i++)
        numbers[i] = mean + spread * (float)(sqrt(12) * (rf_random_unit(&rig->random) - 0.5));
    return numbers;
}

void *rf_rig_poisoned(rf_rig *rig, size_t bytes)
{
    rf_error err;
    size_t total = bytes + 2 * GUARD_BYTES;
    rf_guarded block = {rig->be->alloc(rig->be, total, &err), bytes};
    rf_expect_ok(block.memory && rf_array_push(&rig->blocks, block, &err), &err);
    rig->be->upload(rig->be, block.memory, memset(host_memory(rig, total), POISON, total), total);
    return block.memory + GUARD_BYTES;
}

float *rf_rig_upload(rf_rig *rig, const float *host, size_t n)
{
    float *memory = rf_rig_poisoned(rig, n * sizeof *host);
    rig->be->upload(rig->be, memory, host, n * sizeof *host);
    return memory;
}

const float *rf_rig_vector(rf_rig *rig, size_t n, float mean, float spread)
{
    return rf_rig_upload(rig, rf_rig_numbers(rig, n, mean, spread), n);
}

rf_tensor rf_rig_input(rf_rig *rig, int n_rows, int n_cols)
{
    size_t n = (size_t)n_rows * n_cols;
    return (rf_tensor){rf_rig_upload(rig, rf_rig_numbers(rig, n, 0, 1), n), n_rows, n_cols};
}

rf_tensor rf_rig_output(rf_rig *rig, int n_rows, int n_cols)
{
    return (rf_tensor){rf_rig_poisoned(rig, (size_t)n_rows * n_cols * sizeof(float)), n_rows, n_cols};
}

rf_norm rf_rig_norm(rf_rig *rig, int n)
{
    return (rf_norm){rf_rig_vector(rig, n, 1, 0.3f), 1e-3f};
}

const rf_weight *rf_rig_load(rf_rig *rig, const rf_matrix *matrix)
{
    rf_error err;
    rf_weight *weight = rig->be->weight_load(rig->be, matrix, &err);
    rf_expect_ok(weight && rf_array_push(&rig->weights, weight, &err), &err);
    return weight;
}

/* Random bytes cover every code and scale of a type. Only blocks whose values have a realistic magnitude are kept. */
static const unsigned char *block_pool(rf_type type)
{
    static unsigned char pools[RF_TYPE_LIMIT][POOL_BLOCKS * 256];
    static bool filled[RF_TYPE_LIMIT];
    const rf_type_info *info = rf_type_get(type);
    rf_random random = {type};
    for (int n = 0; !filled[type]; filled[type] = n == POOL_BLOCKS) {
        unsigned char *block = pools[type] + n * info->block_bytes;
        for (int i = 0; i < info->block_bytes; i++)
            block[i] = (unsigned char)rf_random_next(&random);
        float values[256], squares = 0;
        info->decode(values, block, info->block_values);
        for (int i = 0; i < info->block_values; i++)
            squares += values[i] * values[i];
        float rms = sqrtf(squares / (float)info->block_values);
        n += rms > 0.02f && rms < 0.1f;
    }
    return pools[type];
}

rf_matrix rf_rig_matrix(rf_rig *rig, rf_type type, int n_stack, int n_rows, int n_cols)
{
    const rf_type_info *info = rf_type_get(type);
    size_t n = (size_t)n_stack * n_rows * n_cols;
    unsigned char *data = (unsigned char *)host_memory(rig, rf_type_bytes(type, n) + 1) + n_rows % 2; /* unaligned */
    if (info->block_values == 1 || type == RF_Q8_0) /* no writer of Q8_0 uses -128 */
        info->encode(data, rf_rig_numbers(rig, n, 0, 0.06f), n);
    else
        for (size_t i = 0; i < n / info->block_values; i++)
            memcpy(data + i * info->block_bytes,
                   block_pool(type) + rf_random_below(&rig->random, POOL_BLOCKS) * info->block_bytes,
                   info->block_bytes);
    return (rf_matrix){type, n_stack, n_rows, n_cols, data, .persistent = true};
}

const rf_weight *rf_rig_weight(rf_rig *rig, rf_type type, int n_stack, int n_rows, int n_cols)
{
    rf_matrix matrix = rf_rig_matrix(rig, type, n_stack, n_rows, n_cols);
    return rf_rig_load(rig, &matrix);
}

rf_tensor rf_rig_rows(rf_tensor x, int first, int n_rows)
{
    return (rf_tensor){x.data + (size_t)first * x.n_cols, n_rows, x.n_cols};
}

void rf_rig_collect(rf_rig *rig, rf_values *values, rf_tensor x)
{
    rf_error err;
    size_t n = (size_t)x.n_rows * x.n_cols;
    rf_expect_ok(rf_array_reserve(values, n, &err), &err);
    rig->be->download(rig->be, values->items + values->n, x.data, n * sizeof(float));
    values->n += n;
}

bool rf_values_agree(const rf_values *got, const rf_values *want, double tolerance, const char *what)
{
    assert_true(got->n == want->n && want->n > 0);
    double error_squares = 0, want_squares = 0, worst_error = 0, largest = 0;
    size_t worst = 0;
    for (size_t i = 0; i < want->n; i++) {
        double error = fabs((double)got->items[i] - want->items[i]);
        error_squares += error * error;
        want_squares += (double)want->items[i] * want->items[i];
        largest = fmax(largest, fabsf(want->items[i]));
        if (!isnan(worst_error) && !(error <= worst_error)) {
            worst_error = error;
            worst = i;
        }
    }
    double relative = sqrt(error_squares / want_squares);
    if (relative <= tolerance && worst_error <= 4 * tolerance * largest)
        return true;
    print_error("%s: error %.3g, allowed %.3g; value %zu of %zu is %.8g, not %.8g\n", what, relative, tolerance, worst,
                want->n, got->items[worst], want->items[worst]);
    return false;
}

bool rf_steps_next(rf_steps *steps)
{
    int share = steps->together ? RF_CEIL_DIV(steps->step_rows, steps->n_seqs) : steps->step_rows;
    steps->n_spans = steps->n_rows = 0;
    for (int seq = 0; seq < steps->n_seqs && (steps->together || !steps->n_spans); seq++) {
        int n = RF_MIN(steps->lengths[seq] - steps->done[seq], RF_MIN(share, steps->step_rows - steps->n_rows));
        if (n == 0)
            continue;
        steps->seq_of_span[steps->n_spans] = seq;
        steps->spans[steps->n_spans++] =
            (rf_batch_span){.first_row = steps->n_rows, .n_rows = n, .position = steps->done[seq]};
        steps->done[seq] += n;
        steps->n_rows += n;
    }
    return steps->n_spans > 0;
}

static int count_rows_before(const rf_steps *steps, int seq)
{
    int n = 0;
    while (seq--)
        n += steps->lengths[seq];
    return n;
}

int rf_steps_total(const rf_steps *steps)
{
    return count_rows_before(steps, steps->n_seqs);
}

static void copy_spans(const rf_steps *steps, rf_backend *be, rf_tensor step, rf_tensor whole, bool into_step)
{
    for (int i = 0; i < steps->n_spans; i++) {
        const rf_batch_span *span = &steps->spans[i];
        float *here = rf_rig_rows(step, span->first_row, 0).data;
        float *there = rf_rig_rows(whole, count_rows_before(steps, steps->seq_of_span[i]) + span->position, 0).data;
        be->copy(be, into_step ? here : there, into_step ? there : here, sizeof(float) * span->n_rows * step.n_cols);
    }
}

rf_tensor rf_steps_gather(const rf_steps *steps, rf_backend *be, rf_tensor step, rf_tensor whole)
{
    copy_spans(steps, be, step, whole, true);
    return rf_rig_rows(step, 0, steps->n_rows);
}

void rf_steps_scatter(const rf_steps *steps, rf_backend *be, rf_tensor whole, rf_tensor step)
{
    copy_spans(steps, be, step, whole, false);
}
