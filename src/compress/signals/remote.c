#include "compress/signals/remote.h"

#include "base/macros.h"
#include "compress/trace.h"
#include "net/fetch.h"
#include "os/thread.h"

/* It may have a queue, so it gets several times as long as it should need. */
enum { BASE_TIMEOUT_MS = 10000, TIMEOUT_FACTOR = 5, UNTIMED_MS_PER_BYTE = 1 };

struct rf_remote {
    rf_peer peer;

    pthread_mutex_t lock; /* guards the rest */
    rf_error failure;     /* the last one; calls fail with it at once until `retry_at_ms` */
    double retry_at_ms;
    int n_open_calls;
    uint64_t n_calls;
    double open_ms; /* the time that the open calls are allowed, in all */
};

rf_remote *rf_remote_new(const char *url, rf_error *err)
{
    rf_remote *remote = rf_alloc(1, sizeof *remote, err);
    if (!remote || !rf_peer_init(&remote->peer, url, NULL, err)) {
        free(remote);
        return NULL;
    }
    pthread_mutex_init(&remote->lock, NULL);
    return remote;
}

void rf_remote_free(rf_remote *remote)
{
    if (remote)
        pthread_mutex_destroy(&remote->lock);
    free(remote);
}

typedef struct {
    const rf_score_job *job;
    double start_ms, expected_ms;
} waiting;

static bool still_wanted(void *context)
{
    const waiting *w = context;
    double share_done = w->expected_ms > 0 ? (rf_now_ms() - w->start_ms) / w->expected_ms : 0;
    return !w->job->progress || w->job->progress(w->job->context, RF_MIN(share_done, 1));
}

static bool post_job(const rf_peer *peer, const rf_score_job *job, rf_fetch *fetch, rf_error *err)
{
    json_t *request = json_pack("{s:o, s:o, s:b}", "document", rf_json_string(job->text), "question",
                                rf_json_string(job->question), "trace", true);
    if (!rf_tenant_is_default(job->tenant))
        request = rf_json_with(request, "cache_salt", json_string(rf_tenant_cache_salt(job->tenant).text));
    rf_buf body = {0};
    if (!request)
        return rf_fail_memory(err);
    rf_json_dump(&body, request);
    json_decref(request);
    fetch->body = rf_buf_str(&body);
    bool ok = rf_buf_check(&body, err) && rf_fetch_run(peer, fetch, err);
    rf_buf_free(&body);
    return ok &&
           (rf_fetch_succeeded(fetch) || rf_fail(err, RF_ERR_IO, "%s answered HTTP %d", peer->url, fetch->status));
}

static rf_scores *read_scores(const rf_peer *peer, rf_str content, rf_str text, rf_error *err)
{
    rf_str question;
    json_t *reply = rf_json_parse(content, err);
    rf_scores *scores = rf_trace_parse(json_object_get(reply, "trace"), &question, err);
    if (scores && rf_str_equal(scores->text, text)) {
        scores->text = text;
        for (rf_signal signal = 0; signal < RF_N_SIGNALS; signal++) {
            rf_str why = rf_json_str(json_object_get(json_object_get(reply, "problems"), rf_signal_name(signal)));
            if (why.p)
                rf_error_set(&scores->problems[signal], RF_ERR_UNSUPPORTED, "at %s: %s", peer->url, why.p);
        }
    } else {
        rf_scores_free(scores);
        scores = NULL;
        rf_error_set(err, RF_ERR_IO, "%s did not answer with scores for the text", peer->url);
    }
    json_decref(reply);
    return scores;
}

static bool is_backing_off(rf_remote *remote, rf_error *err)
{
    pthread_mutex_lock(&remote->lock);
    bool is_too_soon = rf_now_ms() < remote->retry_at_ms;
    if (is_too_soon)
        *err = remote->failure;
    pthread_mutex_unlock(&remote->lock);
    return is_too_soon;
}

rf_scores *rf_remote_score(rf_remote *remote, const rf_score_job *job, double expected_ms, bool *was_alone,
                           rf_error *err)
{
    if (is_backing_off(remote, err))
        return NULL;
    waiting w = {job, rf_now_ms(), expected_ms};
    double allowed_ms = expected_ms > 0 ? TIMEOUT_FACTOR * expected_ms : UNTIMED_MS_PER_BYTE * (double)job->text.n;
    rf_fetch fetch = {"/v1/compress", .wanted = still_wanted, .context = &w};

    pthread_mutex_lock(&remote->lock);
    *was_alone = remote->n_open_calls++ == 0;
    uint64_t call = ++remote->n_calls;
    remote->open_ms += allowed_ms;
    fetch.idle_timeout_ms = BASE_TIMEOUT_MS + remote->open_ms; /* the remote may finish the other open calls first */
    pthread_mutex_unlock(&remote->lock);

    rf_scores *scores = NULL;
    if (post_job(&remote->peer, job, &fetch, err))
        scores = read_scores(&remote->peer, rf_buf_str(&fetch.content), job->text, err);
    rf_buf_free(&fetch.content);

    pthread_mutex_lock(&remote->lock);
    *was_alone &= call == remote->n_calls;
    remote->n_open_calls--;
    remote->open_ms -= allowed_ms;
    if (!scores && err->code != RF_ERR_CANCELLED) {
        rf_error_set(err, RF_ERR_IO, "%s; check that `riffle serve` runs there", err->message);
        /* The remote is left alone for as long as this call wasted, so that later requests do not each wait for it. */
        remote->failure = *err;
        remote->retry_at_ms = 2 * rf_now_ms() - w.start_ms;
    }
    pthread_mutex_unlock(&remote->lock);
    return scores;
}
