/* reply_internal.h: the reply parser's state, shared by its files.
 *
 * reply.c runs the state machine, and reply_rules.c picks the rule that applies. reply_calls.c reads calls with JSON
 * arguments, and reply_xml.c those with XML ones. reply_hold.c holds back calls that may be examples. reply_output.c
 * applies stop strings and hands the parts to the caller. */
#pragma once

#include "chat/code_tracker.h"
#include "chat/json_stream.h"
#include "chat/reply.h"
#include "chat/stop_matcher.h"
#include "chat/tag_matcher.h"

/* A call that is kept whole until its JSON ends. */
typedef struct {
    rf_buf text;       /* including the tag before it, which is output as text if this turns out not to be a call */
    size_t json_start; /* in `text` */
    rf_json_nesting json;
    bool needs_closing_tag;
} rf_buffered_call;

/* The XML parameter that is being read. */
typedef struct {
    rf_buf pending;       /* not yet output, because its type is not known */
    unsigned types;       /* that the tool's schema allows */
    bool is_streaming;    /* it is known to be a string, and its opening quote has been output */
    rf_json_nesting json; /* followed only if the grammar guarantees that the value is JSON */
    size_t key_start;     /* in xml_keys */
} rf_xml_value;

typedef enum {
    RF_HOLD_NONE,
    RF_HOLD_REASONING,     /* from a call inside the reasoning */
    RF_HOLD_CODE,          /* from a call inside code */
    RF_HOLD_FENCED_ANSWER, /* from a code fence that begins the answer and starts with a call */
} rf_hold_kind;

typedef struct {
    rf_hold_kind kind;
    rf_buf text;
    size_t call_start; /* in `text` */
    bool is_replaying; /* held text is being parsed again, so nothing more is held */
} rf_hold;

struct rf_reply {
    rf_reply_rules rules;
    rf_parse_state state;
    rf_status failure; /* an allocation failure outside the buffers, which record their own */

    /* Input */
    rf_buf partial_character;
    rf_buf lookahead; /* could still become the pattern of a rule */
    bool skips_newlines;
    bool input_ended;
    rf_buf header;        /* of the current message, while it is being read */
    rf_code_tracker code; /* follows the current block of text or reasoning */
    rf_hold hold;

    /* Output */
    rf_reply_callback *callback;
    void *context;
    rf_buf part; /* collects output of one kind until the push ends */
    rf_reply_part_kind part_kind;
    rf_stop_matcher stops; /* its prefix is the text that is held back */
    bool has_text;

    /* Tool calls */
    int n_calls;
    const json_t *parameters; /* the schema of the current call, or NULL */
    bool is_constrained;      /* a grammar shapes the current call, so it needs no repair */
    rf_json_stream json_arguments;
    rf_buffered_call buffered;
    rf_buf xml_keys;   /* those of the current call so far, each followed by a NUL */
    int n_xml_members; /* that have been output */
    rf_xml_value xml_value;
};

/* reply_output.c */

bool rf_reply_failed(const rf_reply *r);

/* The buffer to which output of this kind is appended. Each RF_REPLY_CALL starts a new part. */
rf_buf *rf_reply_part(rf_reply *r, rf_reply_part_kind kind);

static inline rf_buf *rf_reply_arguments(rf_reply *r)
{
    return rf_reply_part(r, RF_REPLY_ARGUMENTS);
}

void rf_reply_flush_part(rf_reply *r);

/* Outputs answer text. A stop string in it sets the state to RF_PARSE_DONE. */
void rf_reply_put_text(rf_reply *r, rf_str text);

/* Outputs the text that was held back as the possible start of a stop string. */
void rf_reply_flush_text(rf_reply *r);

/* reply_rules.c */

typedef struct {
    rf_tag_verdict verdict;
    rf_parse_action action; /* if the verdict is YES */
    rf_tag_match match;
    rf_hold_kind hold; /* if the verdict is NO: the hold that begins here, if any */
    size_t call_start;
} rf_rule_match;

/* The lookahead must not be empty. */
rf_rule_match rf_reply_find_rule(const rf_reply *r);

/* The offered tool that a message's header calls, or an empty string. */
rf_str rf_reply_recipient(const rf_reply *r, rf_str header);

/* reply_hold.c */

void rf_reply_begin_hold(rf_reply *r, rf_hold_kind kind, size_t call_start);
void rf_reply_put_prose(rf_reply *r, rf_str character); /* outputs or holds a character of text or reasoning */
void rf_reply_release_hold(rf_reply *r);                /* outputs the held text as it is */

/* Whether the character `next` shows that the held call is only an example. */
bool rf_reply_held_call_is_example(const rf_reply *r, char next);

/* The held text, without a fence around it. */
rf_str rf_reply_held_call(const rf_reply *r);

/* reply_calls.c. Each of these may change the state. */

void rf_reply_begin_call(rf_reply *r, rf_str name, rf_parse_state next);
void rf_reply_end_call(rf_reply *r, rf_parse_state next);

/* The two that return a bool return false if the character was not consumed. */
void rf_reply_begin_json_arguments(rf_reply *r);
bool rf_reply_put_json_arguments(rf_reply *r, rf_str character);
bool rf_reply_put_gemma_arguments(rf_reply *r, rf_str character);
void rf_reply_put_gemma_quote(rf_reply *r, rf_parse_state next);

void rf_reply_begin_buffered_call(rf_reply *r, rf_str opening, bool needs_closing_tag);
void rf_reply_put_buffered_call(rf_reply *r, rf_str character);
void rf_reply_end_buffered_call(rf_reply *r, rf_str closing);

/* Ends the open call, if there is one. Its arguments are completed into valid JSON, unless the reply was cut short. */
void rf_reply_finish_call(rf_reply *r, bool cut_short);

/* reply_xml.c */

void rf_reply_begin_xml_call(rf_reply *r, rf_str name);
void rf_reply_end_xml_call(rf_reply *r);
void rf_reply_begin_xml_value(rf_reply *r, rf_str key);
void rf_reply_put_xml_value(rf_reply *r, rf_str character);
void rf_reply_end_xml_value(rf_reply *r);
void rf_reply_stream_xml_string(rf_reply *r); /* outputs the pending text as the next piece of a JSON string */

/* Whether the tool declares this parameter, and the call has not given it yet. */
bool rf_reply_lacks_xml_key(const rf_reply *r, rf_str key);
