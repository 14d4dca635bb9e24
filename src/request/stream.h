/* stream.h: the one stream of events that answers a request. The engine writes it and one other thread reads it. */
#pragma once

#include "request/report.h"
#include "sample/sampling.h"

typedef enum {
    RF_EVENT_PROGRESS,  /* while the prompt is scored, encoded or prefilled */
    RF_EVENT_KEPT,      /* if the request asks for it: after each plan of its prompt */
    RF_EVENT_PREFILL,   /* if the request asks for it: before its prefill, and after each chunk */
    RF_EVENT_TEXT,      /* `text`: whole characters, and never part of a stop string */
    RF_EVENT_REASONING, /* `text` */
    RF_EVENT_CALL,      /* a tool call begins; `text` is the tool's name */
    RF_EVENT_ARGUMENTS, /* `text` is more of that call's arguments, which add up to a JSON object */
    RF_EVENT_LOGPROB,   /* one token's log probability; it comes before that token's text */
    RF_EVENT_RELAYED,   /* for a relayed request, in place of those five: `text` is a chunk or the whole reply */
    RF_EVENT_DONE,      /* the last event, if the request succeeded */
    RF_EVENT_ERROR,     /* the last event, if it failed */
} rf_event_kind;

typedef enum {
    RF_FINISH_END,
    RF_FINISH_STOP_STRING,
    RF_FINISH_LENGTH,
    RF_FINISH_TOOL_CALLS,
    RF_FINISH_FILTERED, /* an upstream's content filter cut the reply short */
} rf_finish;

/* From the model's own distribution, before any sampling setting, unless the request has post_sampling_probs. */
typedef struct {
    rf_token token;
    rf_str text;   /* raw bytes, which last as long as the engine */
    float logprob; /* NaN for the first token of a prompt */
} rf_logprob;

/* In tokens of the prompt as served. `n_done` includes the cached ones. */
typedef struct {
    int n_prompt, n_cached, n_done;
    double ms;
} rf_prefill_progress;

typedef struct {
    rf_event_kind kind;
    rf_str text;
    int n_reply_tokens; /* TEXT and REASONING: how many have been generated so far; 0 from an upstream */

    bool scoring, encoding; /* PROGRESS: of the scoring, of one image, or else of the prefill */
    double share_done;

    rf_prefill_progress prefill; /* PREFILL */

    const rf_span *spans; /* KEPT: of the messages' contents one after another, ascending */
    size_t n_spans;

    bool in_prompt; /* LOGPROB */
    rf_logprob chosen;
    const rf_logprob *top;
    int n_top;

    rf_finish finish; /* DONE; `text` is the stop string that was met */
    const rf_report *report;

    const rf_error *error; /* ERROR */
} rf_event;

typedef struct rf_stream rf_stream;

/* Waits up to `timeout_ms` (negative: for ever) and returns whether an event came. The event is valid until the next
 * call. */
bool rf_stream_next(rf_stream *stream, rf_event *event, int timeout_ms);

/* The prompt's length as sent, which is known from the start. For an upstream it is an estimate until the report. */
int rf_stream_prompt_tokens(const rf_stream *stream);

/* Frees the stream. Work on a request that is not done stops within a step. Accepts NULL. */
void rf_stream_close(rf_stream *stream);
