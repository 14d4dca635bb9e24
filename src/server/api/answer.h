/* answer.h: the one driver behind every route that generates text.
 *
 * It gathers the engine's events into choices and their parts. A dialect, which is one API's wire format, writes the
 * parts as they grow if the reply is streamed and all at once if it is not, so the two forms cannot differ. */
#pragma once

#include "server/api/choice.h"
#include "server/parse/reader.h"
#include "server/routes.h"

enum { RF_HEARTBEAT_MS = 5000 };

/* Token counts over all choices. `prompt` is the prompt before compression, and includes the cached tokens. */
typedef struct {
    int prompt, cached, reply, reasoning;
} rf_usage;

typedef struct {
    json_t *body; /* the request's */
    rf_reply_options options;
    const rf_lease *lease;
    const char *model, *route;
    bool has_v1; /* the client's path does */
    rf_id id;
    json_int_t created;
    double began_ms, load_ms; /* when it began, and how long it waited for the model */

    rf_choice choices[RF_MAX_CHOICES];
    rf_choice *choice;         /* the one in progress, or the last */
    const rf_request *request; /* of the choice in progress */
    rf_usage usage;
    int n_tokens_so_far; /* of the choice in progress; 0 from an upstream */
    rf_report report;    /* of the last choice that ended */
    bool is_relayed;     /* the upstream's own JSON is passed through, and the dialect writes nothing */
    bool done;
    rf_error error; /* RF_OK unless it failed */

    rf_output out; /* events that have not been sent */
    int n_events;
} rf_answer;

/* `read` parses every request, and `whole` builds a reply that is not streamed. The others write a stream's events;
 * begin, progress, prefill, open_part and close_part may be NULL. */
typedef struct {
    void (*read)(rf_reader *reader);
    void (*read_relayed)(rf_reader *reader); /* replaces `read` when an upstream speaks this API */
    json_t *(*whole)(const rf_answer *answer);

    /* For an API in which each choice has its own report: builds its `result` as it ends. May be NULL. */
    json_t *(*result)(const rf_answer *answer);

    bool is_ndjson;                   /* its stream has an object on each line, not server-sent events */
    void (*begin)(rf_answer *answer); /* of each choice */
    void (*progress)(rf_answer *answer, const rf_event *event); /* RF_EVENT_PROGRESS and RF_EVENT_KEPT */
    void (*prefill)(rf_answer *answer, json_t *progress); /* takes ownership of llama-server's "prompt_progress" */
    void (*open_part)(rf_answer *answer, const rf_answer_part *part);
    void (*grow_part)(rf_answer *answer, const rf_answer_part *part, rf_str text, rf_token_range tokens);
    void (*close_part)(rf_answer *answer, const rf_answer_part *part);
    void (*end)(rf_answer *answer); /* of each choice */
    void (*fail)(rf_answer *answer);
    void (*heartbeat)(rf_answer *answer); /* must write a real event: some clients' timers ignore SSE comments */
} rf_dialect;

extern const rf_dialect rf_chat_dialect, rf_completions_dialect, rf_responses_dialect, rf_messages_dialect,
    rf_llama_completion_dialect, rf_llama_infill_dialect, rf_dashboard_dialect;

/* The readers that other routes build on. */
void rf_chat_read(rf_reader *reader, rf_thinking_mode thinking); /* `thinking` is for a request that does not say */
void rf_completions_read_prompt(rf_reader *reader);              /* without the default of 16 tokens */
void rf_messages_read_prompt(rf_reader *reader);                 /* only what counting tokens needs */

/* Anthropic's error and ping events, which the dashboard's stream has too. */
void rf_messages_fail(rf_answer *answer);
void rf_messages_heartbeat(rf_answer *answer);

/* Responds, unless it fails before the first byte. */
bool rf_answer_serve(const rf_call *call, const rf_dialect *dialect, rf_error *err);

/* Writes a server-sent event, and takes ownership of `event`. If that has a "type", it is the event's name. */
void rf_answer_emit(rf_answer *answer, json_t *event);

/* Adds "riffle" and "timings" to `object`, as rf_json_with would. */
json_t *rf_answer_with_report(const rf_answer *answer, json_t *object);
