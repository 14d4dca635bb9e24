/* The order in which tasks are stepped. The test's own thread plays the engine's. */
#include <unistd.h>

#include "engine/task_queue.h"
#include "support/check.h"

enum { STEP_US = 500 };

static rf_worker worker;
static rf_task_queue queue;

typedef struct {
    rf_task task;
    int n_steps, batch_steps, failing_step;
    atomic_bool is_cancelled;

    int n_begins, n_stepped, n_ends;
    pthread_t thread;
    bool ok;
    rf_error err;
} fake;

static const fake *last_stepped;
static int n_broken_batches;

static bool begin(rf_task *task, rf_error *err)
{
    (void)err;
    ((fake *)task)->n_begins++;
    return true;
}

static bool step(rf_task *task, rf_error *err)
{
    fake *f = (fake *)task;
    n_broken_batches += last_stepped && last_stepped != f && last_stepped->task.is_mid_batch;
    last_stepped = f;
    usleep(STEP_US);
    task->share_done = (double)++f->n_stepped / f->n_steps;
    task->is_mid_batch = f->n_stepped % f->batch_steps != 0;
    return f->n_stepped != f->failing_step || rf_fail(err, RF_ERR_DEVICE, "the step failed");
}

static void end(rf_task *task)
{
    ((fake *)task)->n_ends++;
    if (last_stepped == (fake *)task)
        last_stepped = NULL;
}

static bool progress(rf_task *task, double share_done)
{
    (void)share_done;
    return !((fake *)task)->is_cancelled;
}

static void *run(void *context)
{
    fake *f = context;
    f->ok = rf_task_run(rf_task_queue_executor(&queue), &f->task, &f->err);
    return NULL;
}

/* Returns once the task is queued. It must be shorter than those before it. */
static void submit(fake *f)
{
    f->task = (rf_task){begin, step, end, progress, .expected_ms = f->n_steps * STEP_US / 1e3};
    assert_int_equal(pthread_create(&f->thread, NULL, run, f), 0);
    while (rf_task_queue_least_ms(&queue) > f->task.expected_ms)
        usleep(100);
}

static void step_until_ended(fake *f)
{
    while (!f->n_ends)
        rf_task_queue_step(&queue);
    pthread_join(f->thread, NULL);
    assert_true(f->n_begins == 1 && f->n_ends == 1);
}

static int set_up(void **state)
{
    (void)state;
    rf_worker_init(&worker);
    queue = (rf_task_queue){.worker = &worker};
    last_stepped = NULL;
    n_broken_batches = 0;
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    rf_worker_close(&worker);
    return queue.tasks || queue.n_begun;
}

static void the_shorter_task_goes_first_and_the_longer_gets_on(void **state)
{
    (void)state;
    fake longer = {.n_steps = 100000, .batch_steps = 4}, shorter = {.n_steps = 100, .batch_steps = 4};
    submit(&longer);
    submit(&shorter);
    step_until_ended(&shorter);
    assert_in_range(longer.n_stepped, longer.batch_steps, shorter.n_steps - 1);
    assert_int_equal(n_broken_batches, 0);
    longer.n_steps = longer.n_stepped + 1;
    step_until_ended(&longer);
    assert_true(shorter.ok && longer.ok);
}

static void a_stream_of_short_tasks_does_not_starve_a_long_one(void **state)
{
    (void)state;
    fake longer = {.n_steps = 100000, .batch_steps = 4};
    submit(&longer);
    for (int n_served = 0; longer.n_stepped < 12; n_served++) {
        assert_true(n_served < 2000);
        fake shorter = {.n_steps = 2, .batch_steps = 1};
        submit(&shorter);
        step_until_ended(&shorter);
    }
    longer.n_steps = longer.n_stepped + 1;
    step_until_ended(&longer);
}

static void a_task_that_fails_or_is_cancelled_is_ended_once(void **state)
{
    (void)state;
    fake failing = {.n_steps = 10, .batch_steps = 1, .failing_step = 3}, unwanted = {.n_steps = 10, .batch_steps = 1};
    submit(&failing);
    step_until_ended(&failing);
    rf_expect_error(failing.ok, &failing.err, "the step failed");

    submit(&unwanted);
    rf_task_queue_step(&queue);
    unwanted.is_cancelled = true;
    for (; !unwanted.n_ends; usleep(1000))
        rf_task_queue_prune(&queue, NULL);
    step_until_ended(&unwanted);
    assert_true(!unwanted.ok && unwanted.err.code == RF_ERR_CANCELLED && unwanted.n_stepped == 1);
}

static void note_end(rf_task *task, const rf_error *error)
{
    fake *f = (fake *)task;
    f->ok = !error;
    if (error)
        f->err = *error;
}

static void post(fake *f, bool runs_alone)
{
    f->task = (rf_task){begin, step, end, .expected_ms = f->n_steps * STEP_US / 1e3, .runs_alone = runs_alone};
    rf_expect_ok(rf_task_queue_post(&queue, &f->task, note_end, &f->err), &f->err);
}

static void a_task_that_runs_alone_overlaps_with_none(void **state)
{
    (void)state;
    fake begun = {.n_steps = 9, .batch_steps = 1}, alone = {.n_steps = 5, .batch_steps = 1};
    fake shortest = {.n_steps = 1, .batch_steps = 1}, unwanted = shortest;
    post(&begun, false);
    rf_task_queue_step(&queue);
    post(&alone, true);
    post(&shortest, false);
    post(&unwanted, true);
    rf_task_queue_cancel(&queue, &unwanted.task);
    assert_true(unwanted.err.code == RF_ERR_CANCELLED && !unwanted.n_begins);
    while (!shortest.ok) {
        rf_task_queue_step(&queue);
        assert_true(alone.n_begins <= begun.n_ends && shortest.n_begins <= alone.n_ends);
    }
    assert_true(begun.ok && alone.ok && !queue.tasks);
    last_stepped = NULL;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(the_shorter_task_goes_first_and_the_longer_gets_on, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_stream_of_short_tasks_does_not_starve_a_long_one, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_task_that_fails_or_is_cancelled_is_ended_once, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_task_that_runs_alone_overlaps_with_none, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
