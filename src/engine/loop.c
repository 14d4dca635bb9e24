#include "engine/loop.h"

#include "base/macros.h"
#include "engine/instance.h"
#include "engine/prefill.h"
#include "os/clock.h"

enum {
    SLICE_MS = 250,       /* the longest pause that a prefill chunk may put into other requests */
    LONE_CHUNK_MS = 2000, /* the same while a prompt is alone: how long a new request or a hang-up may go unnoticed */
    SAVE_REST = 20,       /* while requests run, saving rests this many times as long as it works */
    SAVE_DELAY_MS = 1000, /* and this much longer while a request waits for its first token */
    DISK_WAIT_MS = 5,
    REBALANCE_MS = 10,       /* how long a new request may wait for experts that are being moved */
    BACKGROUND_WAIT_MS = 50, /* between checks of whether a paused background prefill may go on */
};

typedef struct {
    rf_runtime *runtime;
    rf_queue *queue;
    double model_credit_ms; /* the time that the models are owed for the tasks' steps */
    double save_due_ms;
} loop;

/* The error that all work fails with once the back end is lost, or NULL. */
static const rf_error *check_loss(rf_runtime *runtime)
{
    rf_backend *be = rf_devices_lost(&runtime->devices);
    if (be && !runtime->loss.code) {
        rf_error cause = {.message = "it does not say why"};
        be->finish(be, &cause);
        rf_error_set(&runtime->loss, RF_ERR_DEVICE, "the GPU can no longer be used, so riffle must be restarted: %s",
                     cause.message);
        rf_queue_set_loss(&runtime->queue, &runtime->loss);
    }
    return be ? &runtime->loss : NULL;
}

/* Runs between steps: takes in new jobs, and ends the work that is no longer wanted or possible. */
static void update(loop *l)
{
    const rf_error *loss = check_loss(l->runtime);
    rf_task_queue_prune(&l->queue->tasks, loss);
    for (rf_job *job = rf_queue_collect(l->queue), *next; job; job = next) {
        next = job->next;
        rf_scheduler_add(job->scheduler, job);
    }
    for (rf_instance *model = l->runtime->instances; model; model = model->next) {
        rf_scheduler_prune(&model->scheduler, loss);
        rf_scheduler_admit(&model->scheduler);
    }
}

static bool has_jobs(const rf_scheduler *scheduler)
{
    return scheduler->jobs != NULL;
}

static bool prefills(const rf_scheduler *scheduler)
{
    return !rf_scheduler_only_decodes(scheduler);
}

static int count_models(const loop *l, bool (*counts)(const rf_scheduler *scheduler))
{
    int n = 0;
    for (const rf_instance *model = l->runtime->instances; model; model = model->next)
        n += counts(&model->scheduler);
    return n;
}

static int chunk_rows(const loop *l, const rf_instance *model)
{
    const rf_scheduler *scheduler = &model->scheduler;
    const rf_prefill_rate *rate = &scheduler->prefill_rate;
    int n_rows = rate->max_rows;
    if (rf_queue_is_planning(l->queue) || rf_scheduler_is_decoding(scheduler) || count_models(l, has_jobs) > 1)
        n_rows = rf_prefill_rate_rows(rate, SLICE_MS);
    else if (scheduler->n_parallel > 1 || model->config->n_sharers > 1)
        n_rows = rf_prefill_rate_rows(rate, LONE_CHUNK_MS);
    bool scorer_has_scratch = l->runtime->scorer_memory.is_swapped && l->queue->tasks.n_begun;
    return scorer_has_scratch ? RF_MIN(n_rows, RF_SWAP_ROWS) : n_rows;
}

typedef enum { PREFILL, DECODE } phase;

/* Steps each model in turn, at least once and until `until_ms`. Returns whether there was anything to do. */
static bool step_models(loop *l, phase which, double until_ms)
{
    for (bool has_worked = false;; has_worked = true) {
        bool has_stepped = false;
        for (rf_instance *model = l->runtime->instances; model; model = model->next) {
            rf_scheduler *scheduler = &model->scheduler;
            if (which == PREFILL ? rf_prefill_step(scheduler, chunk_rows(l, model)) : rf_scheduler_decode(scheduler)) {
                has_stepped = true;
                update(l);
            }
        }
        if (!has_stepped || rf_now_ms() >= until_ms)
            return has_worked || has_stepped;
    }
}

/* A slice of prefill, then decoding for half as long. Returns whether there was anything to do. */
static bool run_model_round(loop *l)
{
    double start_ms = rf_now_ms();
    bool has_prefilled = step_models(l, PREFILL, start_ms + SLICE_MS / 2.0);
    double now_ms = rf_now_ms();
    return step_models(l, DECODE, now_ms + (now_ms - start_ms) / 2) || has_prefilled;
}

static void run_task_step(loop *l)
{
    if (l->runtime->scorer_memory.is_swapped && !l->queue->tasks.n_begun)
        for (rf_instance *model = l->runtime->instances; model; model = model->next)
            rf_runner_trim(model->scheduler.runner);
    rf_task_queue_step(&l->queue->tasks);
    update(l);
}

static double least_model_ms(const loop *l)
{
    double least_ms = INFINITY;
    for (const rf_instance *model = l->runtime->instances; model; model = model->next)
        least_ms = fmin(least_ms, rf_scheduler_least_ms(&model->scheduler));
    return least_ms;
}

/* Gives one turn to the side that is owed time. Returns false if neither side has work. */
static bool take_turn(loop *l)
{
    rf_queue_run_exclusive(l->queue);
    update(l);
    double start_ms = rf_now_ms(), task_ms = rf_task_queue_least_ms(&l->queue->tasks);
    bool has_task = isfinite(task_ms);
    if (!has_task || l->model_credit_ms > 0) {
        bool has_worked = run_model_round(l);
        l->model_credit_ms = has_worked && has_task ? l->model_credit_ms - (rf_now_ms() - start_ms) : 0;
        return has_task || count_models(l, has_jobs);
    }
    run_task_step(l);
    int factor = least_model_ms(l) < task_ms ? RF_PRIORITY_FACTOR : 1;
    l->model_credit_ms += factor * (rf_now_ms() - start_ms);
    return true;
}

/* Saves a little of each cache to disk. Returns how long the thread may sleep before it saves more; -1: for ever. */
static double save_caches(loop *l)
{
    double start_ms = rf_now_ms();
    bool has_more = false, is_blocked = false;
    for (rf_instance *model = l->runtime->instances; model; model = model->next) {
        rf_move_status status = rf_cache_save(model->scheduler.cache);
        is_blocked |= status == RF_MOVE_BLOCKED;
        has_more |= status != RF_MOVE_BLOCKED && status != RF_MOVE_DONE;
    }
    l->save_due_ms = start_ms + (rf_now_ms() - start_ms) * SAVE_REST;
    if ((!has_more && !is_blocked) || check_loss(l->runtime))
        return -1;
    return has_more ? 0 : DISK_WAIT_MS;
}

static bool is_save_due(const loop *l)
{
    bool only_decodes = !count_models(l, prefills) && !rf_queue_is_planning(l->queue);
    return rf_now_ms() >= l->save_due_ms + (only_decodes ? 0 : SAVE_DELAY_MS);
}

/* One step of the work that waits for an idle engine: saving, moving experts, and then background prefill. Returns as
 * save_caches. */
static double work_while_idle(loop *l)
{
    double sleep_ms = save_caches(l);
    rf_instance *model = l->runtime->instances;
    for (; model && sleep_ms != 0 && !check_loss(l->runtime); model = model->next)
        if (rf_scheduler_rebalance(&model->scheduler, REBALANCE_MS))
            return 0;
    model = l->runtime->instances;
    while (model && !model->scheduler.background.n_prompts)
        model = model->next;
    if (sleep_ms == 0 || !model || check_loss(l->runtime))
        return sleep_ms;
    if (!rf_queue_is_empty(l->queue)) /* a request is being admitted or planned */
        return BACKGROUND_WAIT_MS;
    rf_background_step(&model->scheduler);
    return 0;
}

void *rf_loop_run(void *context)
{
    rf_runtime *runtime = context;
    loop l = {runtime, .queue = &runtime->queue};
    do {
        l.save_due_ms = rf_now_ms();
        while (take_turn(&l))
            if (is_save_due(&l))
                save_caches(&l);
    } while (rf_queue_wait(l.queue, work_while_idle(&l)));
    return NULL;
}
