/* What an encoding keeps on the device, for each amount of room. The CPU stands in for a GPU that has room for only so
 * many matrices, and the test's own thread plays the engine's. */
#include "base/macros.h"
#include "engine/image_encoder.h"
#include "engine/memory_plan.h"
#include "engine/vision_source.h"
#include "support/check.h"

enum { SIDE = 3, LAYER_MATRICES = 6, ALL_MATRICES = 1 + 2 * LAYER_MATRICES + 2 };

static rf_backend plain;
static int n_matrices, most_matrices, max_matrices;

static rf_weight *counted_load(rf_backend *be, const rf_matrix *matrix, rf_error *err)
{
    if (n_matrices == max_matrices) {
        (void)rf_fail_memory(err);
        return NULL;
    }
    n_matrices++;
    most_matrices = RF_MAX(most_matrices, n_matrices);
    return plain.weight_load(be, matrix, err);
}

static void counted_free(rf_backend *be, rf_weight *weight)
{
    n_matrices -= weight != NULL;
    plain.weight_free(be, weight);
}

typedef struct {
    size_t spare_bytes;
    int max_matrices;
    int n_at_most, n_after; /* the matrices that it is expected to have loaded */
} room;

/* Returns the sum of the embedding's values, or 0 if it failed for lack of memory. */
static double encode_in(room r, rf_model *model, rf_runner *runner)
{
    rf_error err;
    rf_worker worker;
    rf_worker_init(&worker);
    rf_task_queue tasks = {.worker = &worker};
    rf_image_encoder encoder = {model->vision, &tasks, runner,
                                .memory = &(rf_memory_plan){.spare_bytes = r.spare_bytes}};
    n_matrices = most_matrices = 0;
    max_matrices = r.max_matrices;

    rf_pixels pixels = {rf_alloc(3 * 32 * 32, SIDE * SIDE, &err), 32 * SIDE, 32 * SIDE};
    rf_image_embedding *embedding =
        rf_image_encoder_start(&encoder, (rf_tenant){0}, &(rf_prompt_image){.grid = {SIDE, SIDE}}, pixels, &err);
    rf_expect_ok(embedding, &err);
    while (embedding && !embedding->is_done)
        rf_task_queue_step(&tasks);
    double sum = 0;
    for (int i = 0; embedding && !embedding->failure.code && i < SIDE * SIDE * model->config.hidden_size; i++)
        sum += embedding->rows[i];
    assert_true(sum != 0 || (embedding && strstr(embedding->failure.message, "--image-max-tokens")));
    assert_int_equal(most_matrices, r.n_at_most);
    assert_int_equal(n_matrices, r.n_after);
    assert_false(encoder.has_scratch);

    rf_image_encoder_release(&encoder, embedding);
    rf_image_encoder_close(&encoder);
    assert_int_equal(n_matrices, 0);
    rf_worker_close(&worker);
    return sum;
}

static void weights_stay_only_if_there_is_room(void **state)
{
    (void)state;
    rf_error err;
    rf_backend *be = rf_cpu_open(1, NULL, &err);
    rf_model *model = rf_model_open(RF_TINY_MODELS "/qwen35-vision", &err);
    bool ok = be && model && rf_vision_attach(model, &(rf_vision_options){0}, &err) &&
              rf_model_place(model, be, (rf_placement){0}, &err);
    rf_runner *runner = ok ? rf_runner_new(model, &err) : NULL;
    rf_expect_ok(runner, &err);
    if (!runner)
        return;
    plain = *be;
    be->on_gpu = true;
    be->weight_load = counted_load;
    be->weight_free = counted_free;

    size_t pass_bytes = rf_vision_bytes_on(model->vision, be).pass_bytes;
    double want = encode_in((room){RF_GIB, ALL_MATRICES, ALL_MATRICES, ALL_MATRICES}, model, runner);
    const room short_rooms[] = {
        {pass_bytes, ALL_MATRICES, LAYER_MATRICES, 0},
        {0, LAYER_MATRICES, LAYER_MATRICES, 0},
        {RF_GIB, LAYER_MATRICES + 3, LAYER_MATRICES + 3, 0}, /* less than the plan says */
    };
    assert_true(want != 0);
    for (size_t i = 0; i < RF_COUNT(short_rooms); i++)
        assert_true(encode_in(short_rooms[i], model, runner) == want);
    assert_true(encode_in((room){RF_GIB, 2, 2, 0}, model, runner) == 0);

    *be = plain;
    rf_runner_free(runner);
    rf_model_close(model);
    be->close(be);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(weights_stay_only_if_there_is_room)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
