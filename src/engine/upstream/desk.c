#include "engine/upstream/desk.h"

#include <stdatomic.h>

#include "base/thread.h"

enum { ASK_AGAIN_MS = 50 };

/* It lives on its caller's stack. */
typedef struct ticket {
    struct ticket *next;
    rf_score_job job;
    rf_scores *scores;
    rf_error *err;
    bool is_done;
    atomic_bool is_abandoned;
} ticket;

struct rf_desk {
    rf_backend *be;
    rf_scorer *scorer;
    pthread_t thread;
    bool is_running;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t stirred, served;
    ticket *line; /* the first is being served */
    bool closing;
};

static void *serve(void *context)
{
    rf_desk *desk = context;
    pthread_mutex_lock(&desk->lock);
    while (!desk->closing) {
        ticket *t = desk->line;
        if (!t) {
            pthread_cond_wait(&desk->stirred, &desk->lock);
            continue;
        }
        pthread_mutex_unlock(&desk->lock);
        t->scores = rf_score(desk->scorer, &t->job, t->err);
        pthread_mutex_lock(&desk->lock);
        desk->line = t->next;
        t->is_done = true;
        pthread_cond_broadcast(&desk->served);
    }
    pthread_mutex_unlock(&desk->lock);
    return NULL;
}

static bool goes_on(void *context, double share_done)
{
    (void)share_done;
    return !((ticket *)context)->is_abandoned;
}

/* The link that points to `t`; with NULL, the end of the line. */
static ticket **link_to(rf_desk *desk, const ticket *t)
{
    ticket **link = &desk->line;
    while (*link != t)
        link = &(*link)->next;
    return link;
}

rf_scores *rf_desk_score(rf_desk *desk, rf_score_job job, bool (*wanted)(void *context), void *context, rf_error *err)
{
    ticket t = {.job = job, .err = err};
    t.job.progress = goes_on;
    t.job.context = &t;
    pthread_mutex_lock(&desk->lock);
    *link_to(desk, NULL) = &t;
    pthread_cond_signal(&desk->stirred);
    while (!t.is_done) {
        if (wanted && !wanted(context))
            t.is_abandoned = true;
        if (t.is_abandoned && desk->line != &t) {
            *link_to(desk, &t) = t.next;
            rf_error_set(err, RF_ERR_CANCELLED, "the client hung up");
            break;
        }
        rf_cond_wait_until(&desk->served, &desk->lock, rf_deadline(ASK_AGAIN_MS));
    }
    pthread_mutex_unlock(&desk->lock);
    return t.scores;
}

rf_desk *rf_desk_open(const rf_engine_config *config, rf_error *missing, rf_error *err)
{
    rf_desk *desk = rf_alloc(1, sizeof *desk, err);
    if (!desk)
        return NULL;
    pthread_mutex_init(&desk->lock, NULL);
    rf_cond_init(&desk->stirred);
    rf_cond_init(&desk->served);

    /* The upstream may be on the same card, so it is not touched without need. */
    rf_device device = config->drafter || config->reranker ? config->device : RF_DEVICE_CPU;
    if ((desk->be = rf_backend_open(device, config->n_threads, err)) &&
        (desk->scorer = rf_engine_open_scorer(config, desk->be, missing, err))) {
        rf_scorer_start(desk->scorer, rf_scorer_room_alone(desk->be));
        desk->is_running = rf_thread_start(&desk->thread, serve, desk, err);
    }
    if (desk->is_running)
        return desk;
    rf_desk_close(desk);
    return NULL;
}

void rf_desk_close(rf_desk *desk)
{
    if (!desk)
        return;
    pthread_mutex_lock(&desk->lock);
    desk->closing = true;
    pthread_cond_signal(&desk->stirred);
    pthread_mutex_unlock(&desk->lock);
    if (desk->is_running)
        pthread_join(desk->thread, NULL);
    rf_scorer_close(desk->scorer);
    if (desk->be)
        desk->be->close(desk->be);
    pthread_cond_destroy(&desk->served);
    pthread_cond_destroy(&desk->stirred);
    pthread_mutex_destroy(&desk->lock);
    free(desk);
}

rf_scorer *rf_desk_scorer(const rf_desk *desk)
{
    return desk->scorer;
}

const rf_backend *rf_desk_backend(const rf_desk *desk)
{
    return desk->be;
}
