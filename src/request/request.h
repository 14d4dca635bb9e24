/* request.h: the one request type. Dialects and commands fill it in, and nothing below them knows which did. */
#pragma once

#include <stdatomic.h>

#include "cache/tenant.h"
#include "chat/template.h"
#include "sample/sampling.h"

typedef enum { RF_COMPRESS_DEFAULT, RF_COMPRESS_AUTO, RF_COMPRESS_ON, RF_COMPRESS_OFF } rf_compress_mode;

typedef struct {
    rf_compress_mode mode; /* default: the engine's */
    double keep;           /* 0: the engine's */
    rf_str query;          /* empty: found in the chat */
    const rf_str *pins;    /* text that is never dropped */
    int n_pins;
    bool tells_kept; /* the stream reports which spans of the messages were kept */
} rf_compress_options;

typedef enum { RF_TOOLS_AUTO, RF_TOOLS_NONE, RF_TOOLS_REQUIRED, RF_TOOLS_NAMED } rf_tool_choice;

typedef enum { RF_INPUT_CHAT, RF_INPUT_TEXT, RF_INPUT_TOKENS } rf_input_kind;

/* What the planner found out about a prompt that needs all its text and does not fit. */
typedef struct {
    bool is_needed; /* the request failed with RF_ERR_OVERFLOW, but it can be read in pieces */
    char why[sizeof(((rf_error *)0)->message)];
    int n_prompt;
    int n_context;  /* that a prompt and its reply can count on */
    int max_prompt; /* that leaves room for this request's reply */
    double score_ms;
    unsigned signals;
} rf_split;

typedef struct rf_request {
    rf_arena arena;            /* owns the memory that the fields point to */
    json_t *held;              /* an array that owns the JSON values that they point to */
    struct rf_request *parent; /* the request that this internal one works for and may borrow from; usually NULL */
    atomic_int n_children;     /* internal requests that keep this one alive */

    double arrived_ms;
    rf_tenant tenant; /* whose cache and selections it uses */
    bool is_admitted; /* it continues a batch that the engine already accepted, so a full queue does not refuse it */
    bool reports_prefill; /* it wants RF_EVENT_PREFILL */

    rf_input_kind input;
    rf_chat chat;
    rf_str text; /* a raw prompt: no template is applied, and control tokens are parsed */
    const rf_token *tokens;
    int n_tokens;

    int max_tokens;       /* -1: as many as there is room for */
    int max_reasoning;    /* the tokens after which reasoning is closed, so that the answer begins; -1: no limit */
    rf_sampling sampling; /* unset parameters get the model's defaults */
    const rf_str *stops;
    int n_stops;
    const rf_token *end_tokens; /* that end the reply, besides the model's own */
    int n_end_tokens;
    bool ignore_eos;

    int top_logprobs;         /* -1: no log probabilities; otherwise how many alternatives come with each */
    bool post_sampling_probs; /* they are of what the sampler drew from, not the model's own */
    bool prompt_logprobs;     /* for the prompt's tokens too */

    json_t *tools; /* all that may be called, or NULL. chat.tools, the prompt's list, lacks those that are deferred. */
    rf_tool_choice tool_choice;
    rf_str tool_name;     /* RF_TOOLS_NAMED */
    json_t *strict_tools; /* an object whose keys name the tools that have `strict` set; or NULL */
    bool single_call;     /* the reply ends after one tool call */
    json_t *schema;       /* the content must be JSON that fits it; or NULL */
    rf_str grammar;       /* the content must match this GBNF; or empty */

    rf_compress_options compress;
    bool no_speculation;
    rf_split *split; /* where the planner may ask for the prompt to be read in pieces; or NULL */

    /* For an upstream. */
    json_t *passed;  /* the client's fields that are forwarded unchanged, such as sampling; or NULL */
    bool is_relayed; /* the client uses the upstream's API: `passed` is the whole body, and only the prompt is set above
                      */
} rf_request;

/* A request with the default settings, which arrived now. On failure: NULL, with `err` set. */
rf_request *rf_request_new(rf_error *err);
void rf_request_free(rf_request *request); /* accepts NULL */

/* Makes `request` an internal request on behalf of `parent`, with its tenant and time of arrival. It may borrow from
 * the parent, which is freed only after it. The engine counts its work, but does not count it as a request. */
void rf_request_set_parent(rf_request *request, const rf_request *parent);

/* An internal request that borrows all of the parent's fields. On failure: NULL, with `err` set. */
rf_request *rf_request_copy(const rf_request *parent, rf_error *err);

/* Whether a message's content is a string or a list of parts, and not just any JSON that a tool gave. */
bool rf_is_content(const json_t *content);
bool rf_content_is_text(const json_t *part);
bool rf_content_is_image(const json_t *part);
