#include "request/stream_writer.h"

#include "os/thread.h"

/* A stream's backlog is the events that its reader has not taken yet. */
enum {
    MAX_BACKLOG_BYTES = 128 << 10, /* past this the reader is slow: a writer waits, or text events are merged */
    /* Log probabilities cannot be merged. A stream fails if it is past the first and all streams are past the second.
     */
    MAX_LOGPROB_BACKLOG_BYTES = 1 << 20,
    MAX_TOTAL_BACKLOG_BYTES = 64 << 20,
    MERGED_TEXT_BYTES = 4096,
};

static atomic_size_t total_backlog_bytes;

/* An event, followed by what it points to: its alternatives, its spans, then its text. */
typedef struct queued_event {
    struct queued_event *next;
    size_t n_bytes;
    size_t spare_bytes; /* room for more text */
    rf_event event;
    rf_logprob top[];
} queued_event;

struct rf_stream {
    rf_request *request;
    int prompt_tokens;
    queued_event *current; /* the reader's current event */

    pthread_mutex_t lock;   /* guards the rest */
    pthread_cond_t changed; /* only one side waits at a time: for an event, or for the backlog to shrink */
    queued_event *oldest, *newest;
    size_t backlog_bytes;
    bool ended, abandoned;

    rf_event last; /* it needs no allocation, so a stream can always end */
    rf_report report;
    rf_error error;
};

rf_stream *rf_stream_new(rf_request *request, int prompt_tokens, rf_error *err)
{
    rf_stream *stream = rf_alloc(1, sizeof *stream, err);
    if (!stream)
        return NULL;
    stream->request = request;
    stream->prompt_tokens = prompt_tokens;
    pthread_mutex_init(&stream->lock, NULL);
    rf_cond_init(&stream->changed);
    return stream;
}

static void destroy(rf_stream *stream)
{
    for (queued_event *item = stream->oldest, *next; item; item = next) {
        next = item->next;
        free(item);
    }
    total_backlog_bytes -= stream->backlog_bytes;
    free(stream->current);
    rf_request_free(stream->request);
    pthread_cond_destroy(&stream->changed);
    pthread_mutex_destroy(&stream->lock);
    free(stream);
}

static queued_event *copy_event(const rf_event *event, size_t spare_bytes, rf_error *err)
{
    size_t top_bytes = event->n_top * sizeof *event->top, span_bytes = event->n_spans * sizeof *event->spans;
    size_t n_bytes = sizeof(queued_event) + top_bytes + span_bytes + event->text.n + spare_bytes + 1;
    queued_event *item = rf_alloc(1, n_bytes, err);
    if (!item)
        return NULL;
    item->n_bytes = n_bytes;
    item->spare_bytes = spare_bytes;
    rf_span *spans = (rf_span *)(item->top + event->n_top);
    char *text = (char *)(spans + event->n_spans);
    if (top_bytes)
        memcpy(item->top, event->top, top_bytes);
    if (span_bytes)
        memcpy(spans, event->spans, span_bytes);
    if (event->text.n)
        memcpy(text, event->text.p, event->text.n);
    item->event = *event;
    item->event.top = item->top;
    item->event.spans = spans;
    item->event.text.p = text;
    return item;
}

static bool is_text(rf_event_kind kind)
{
    return kind == RF_EVENT_TEXT || kind == RF_EVENT_REASONING || kind == RF_EVENT_ARGUMENTS;
}

/* Needs the lock. */
static bool enqueue(rf_stream *stream, const rf_event *event, rf_error *err)
{
    queued_event *newest = stream->newest;
    bool is_same_kind = newest && newest->event.kind == event->kind;
    if (is_same_kind && event->kind == RF_EVENT_PROGRESS) {
        newest->event.scoring = event->scoring;
        newest->event.encoding = event->encoding;
        newest->event.share_done = event->share_done;
        return true;
    }
    bool is_slow = stream->backlog_bytes > MAX_BACKLOG_BYTES;
    bool merges = is_slow && is_same_kind && is_text(event->kind);
    if (merges && event->text.n && event->text.n <= newest->spare_bytes) {
        memcpy((char *)newest->event.text.p + newest->event.text.n, event->text.p, event->text.n);
        newest->event.text.n += event->text.n;
        newest->spare_bytes -= event->text.n;
        return true;
    }
    bool is_over_limit =
        stream->backlog_bytes > MAX_LOGPROB_BACKLOG_BYTES && total_backlog_bytes > MAX_TOTAL_BACKLOG_BYTES;
    if (event->kind == RF_EVENT_LOGPROB && is_over_limit)
        return rf_fail(err, RF_ERR_BUSY,
                       "clients have left %d MiB of log probabilities unread; read the stream faster, or ask for the "
                       "reply without streaming",
                       MAX_TOTAL_BACKLOG_BYTES >> 20);

    queued_event *item = copy_event(event, merges ? MERGED_TEXT_BYTES : 0, err);
    if (!item)
        return false;
    if (newest)
        newest->next = item;
    else
        stream->oldest = item;
    stream->newest = item;
    stream->backlog_bytes += item->n_bytes;
    total_backlog_bytes += item->n_bytes;
    return true;
}

bool rf_stream_write(rf_stream *stream, const rf_event *event, rf_error *err)
{
    pthread_mutex_lock(&stream->lock);
    bool ok = enqueue(stream, event, err);
    pthread_cond_signal(&stream->changed);
    pthread_mutex_unlock(&stream->lock);
    return ok;
}

void rf_stream_await_reader(rf_stream *stream)
{
    pthread_mutex_lock(&stream->lock);
    while (stream->backlog_bytes > MAX_BACKLOG_BYTES && !stream->abandoned)
        pthread_cond_wait(&stream->changed, &stream->lock);
    pthread_mutex_unlock(&stream->lock);
}

bool rf_stream_abandoned(rf_stream *stream)
{
    pthread_mutex_lock(&stream->lock);
    bool abandoned = stream->abandoned;
    pthread_mutex_unlock(&stream->lock);
    return abandoned;
}

/* Releases the stream for the reader or the writer. `has_left` is that side's flag. */
static void release(rf_stream *stream, bool *has_left)
{
    pthread_mutex_lock(&stream->lock);
    *has_left = true;
    bool both = stream->ended && stream->abandoned;
    pthread_cond_signal(&stream->changed);
    pthread_mutex_unlock(&stream->lock);
    if (both)
        destroy(stream);
}

void rf_stream_finish(rf_stream *stream, rf_finish finish, rf_str stop, const rf_report *report)
{
    stream->report = *report;
    stream->last = (rf_event){RF_EVENT_DONE, stop, .finish = finish, .report = &stream->report};
    release(stream, &stream->ended);
}

void rf_stream_fail(rf_stream *stream, const rf_error *error)
{
    stream->error = *error;
    stream->last = (rf_event){RF_EVENT_ERROR, .error = &stream->error};
    release(stream, &stream->ended);
}

/* The oldest event, or NULL. Needs the lock. */
static queued_event *dequeue(rf_stream *stream)
{
    queued_event *item = stream->oldest;
    if (!item)
        return NULL;
    stream->oldest = item->next;
    if (!stream->oldest)
        stream->newest = NULL;
    total_backlog_bytes -= item->n_bytes;
    stream->backlog_bytes -= item->n_bytes;
    if (stream->backlog_bytes <= MAX_BACKLOG_BYTES / 2)
        pthread_cond_signal(&stream->changed);
    return item;
}

bool rf_stream_next(rf_stream *stream, rf_event *event, int timeout_ms)
{
    double deadline_ms = rf_deadline(timeout_ms);
    free(stream->current);
    pthread_mutex_lock(&stream->lock);
    for (bool in_time = true; in_time && !stream->oldest && !stream->ended;)
        in_time = rf_cond_wait_until(&stream->changed, &stream->lock, deadline_ms);
    queued_event *item = dequeue(stream);
    stream->current = item;
    bool came = item || stream->ended;
    if (came)
        *event = item ? item->event : stream->last;
    pthread_mutex_unlock(&stream->lock);
    return came;
}

int rf_stream_prompt_tokens(const rf_stream *stream)
{
    return stream->prompt_tokens;
}

void rf_stream_close(rf_stream *stream)
{
    if (stream)
        release(stream, &stream->abandoned);
}
