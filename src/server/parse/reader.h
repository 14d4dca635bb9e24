/* reader.h: the code that all dialects use to turn a body into a request: settings, messages and tools.
 *
 * Only the first error is kept, as in field.h. Parsing is lenient: clients resend their whole history on every turn, so
 * a message that is refused once would break the conversation for good. */
#pragma once

#include "launch/registry.h"
#include "os/pdf.h"
#include "server/parse/field.h"

enum { RF_MAX_CHOICES = 128, RF_MAX_STOPS = 64, RF_MAX_TOOL_NAME_BYTES = 256 };
#define RF_MIN_KEEP 0.001

/* How the client wants the reply delivered. The engine does not see these options. */
typedef struct {
    bool streamed, with_usage;
    int n_choices;          /* each choice is a separate request to the engine */
    bool shares_prompt;     /* with the previous choice, so usage does not count it again */
    rf_str echo;            /* text that the reply begins with; lasts as long as the request */
    bool inlines_reasoning; /* it is sent as text, between <think> and </think> */
    const char *note;       /* for the report, about a part of the request that had no effect; or NULL */
    int n_left_out;         /* parts of the newest turn that could not be read, and of which the model was told */
    int n_relayed_logprobs; /* that an upstream will send for each position, over all its choices */
    rf_pdf_usage pdfs;      /* their text takes memory that the body's size does not show */
    int n_images;           /* so do their pixels */
    json_t *tools; /* owned. Maps the name that the model sees to the client's {"name", "namespace", "custom"}. */
} rf_reply_options;

typedef struct {
    rf_field body;
    const rf_lease *lease;
    const rf_tokenizer *tokenizer; /* the lease's: NULL in front of an upstream */
    int choice;                    /* the index of the choice to read */

    rf_request *request;
    rf_reply_options options;

    RF_ARRAY(rf_message) messages; /* the last is still being built, from these four: */
    rf_buf content, reasoning;
    RF_ARRAY(rf_tool_call) calls;
    RF_ARRAY(rf_message_image) images;
    const char *separator;       /* goes before the next text that is added */
    rf_error attachment_error;   /* the error for an attachment in the newest turn */
    rf_error builtin_tool_error; /* the error for a built-in tool that was left out */
    bool has_builtin_search;     /* one of those was a tool search */
    json_t *deferred;            /* by name: a deferred tool, or null once its definition is in the transcript */
} rf_reader;

/* Runs a dialect's `read` and returns the request. Replaces `*options`. On failure: NULL, with `err` set. */
rf_request *rf_read_request(void (*read)(rf_reader *reader), json_t *body, const rf_lease *lease, int choice,
                            rf_reply_options *options, rf_error *err);

/* The request owns what these two return. On failure: NULL, with the error set. */
void *rf_reader_alloc(rf_reader *reader, size_t count, size_t item_bytes);
json_t *rf_reader_hold(rf_reader *reader, json_t *value);

/* Returns a copy that the request owns, and frees `text`. */
rf_str rf_reader_keep(rf_reader *reader, rf_buf *text);

/* settings.c */

void rf_read_settings(rf_reader *reader); /* the fields that are the same in every API */
void rf_read_riffle(rf_reader *reader);   /* the "riffle" object; rf_read_settings calls this */
void rf_read_max_tokens(rf_reader *reader, rf_field limit);
void rf_read_stops(rf_reader *reader, rf_field stops);
int rf_read_choices(rf_reader *reader, size_t n_prompts); /* reads `n`; returns the index of this choice's prompt */
void rf_read_format(rf_reader *reader, rf_field format);
rf_token rf_read_token(rf_field id, const rf_tokenizer *tokenizer);
void rf_read_tokens(rf_field list, const rf_tokenizer *tokenizer, rf_token *out); /* out[rf_field_count(list)] */

/* thinking.c */

void rf_read_thinking(rf_reader *reader, rf_thinking_mode by_default); /* with RF_THINKING_AUTO the template decides */

/* sampling.c */

void rf_read_sampling(rf_reader *reader); /* rf_read_settings calls this */

/* defaults.c */

/* Adds the command line's settings to the body, where it lacks them. */
void rf_read_defaults(rf_reader *reader, const rf_request_defaults *defaults);

/* relay.c */

/* Reads everything but the prompt from a request that is relayed. */
void rf_read_relayed(rf_reader *reader);

/* Collects the fields to forward to an upstream: all except `own_fields`, which are separated by spaces. */
void rf_read_forwarded(rf_reader *reader, const char *own_fields);

/* transcript.c */

/* Starts a message. Leading system messages are merged into one. */
void rf_transcript_begin(rf_reader *reader, rf_role role);
/* Continues the current message if it has that role, and otherwise starts one. */
void rf_transcript_resume(rf_reader *reader, rf_role role);
rf_role rf_transcript_role(rf_field role);

void rf_transcript_part(rf_reader *reader, rf_field part);       /* text, an image, a text document, or an attachment */
void rf_transcript_content(rf_reader *reader, rf_field content); /* a string, a part, or a list of parts */
void rf_transcript_reasoning(rf_reader *reader, rf_str text);
void rf_transcript_system(rf_reader *reader, rf_field content);     /* a whole message, if there is any content */
void rf_transcript_agent_message(rf_reader *reader, rf_field item); /* a whole message */
void rf_transcript_result(rf_reader *reader, rf_field call_id, rf_field content); /* a whole message */

/* `call` has the name; `arguments` is JSON, or JSON text, or a custom tool's free text. */
void rf_transcript_call(rf_reader *reader, rf_field id, rf_field call, rf_field arguments, bool custom);

/* Stores the messages in the request. If there are none, the error names `source`. */
void rf_transcript_end(rf_reader *reader, rf_field source, bool continue_last);

/* tools.c */

/* Reads `tools`, `tool_choice` and `parallel_tool_calls`, in the form of any of the APIs. */
void rf_read_tools(rf_reader *reader);
void rf_read_more_tools(rf_reader *reader, rf_field tools); /* a list from elsewhere in the body; call it first */

/* Takes the tools that have `defer_loading` out of the prompt's list, so that it stays the same when a tool search adds
 * one. Call it after rf_read_tools, and before the messages are read. */
void rf_defer_tools(rf_reader *reader);

/* Appends what the model is told of a tool that a search found: the first time, its definition. */
void rf_write_tool_reference(rf_reader *reader, rf_buf *out, rf_str name);

/* The tool's name as the model sees it, with its namespace. It is followed by a NUL. */
rf_str rf_tool_name(rf_reader *reader, rf_str tool_namespace, rf_str name);

/* Models know only function tools, so a custom tool becomes a function with one string argument. These convert
 * between the two. */
json_t *rf_custom_arguments(rf_str input);
bool rf_custom_input(rf_buf *out, rf_str arguments, rf_error *err);
