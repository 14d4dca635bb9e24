/* json_stream.h: forwards a JSON value as it arrives, so that the output so far can always be closed into valid JSON.
 * It repairs an unescaped line break or backslash in a string, a trailing comma, and Python's True, False and None. */
#pragma once

#include "base/json.h"

enum { RF_JSON_STREAM_DEPTH = 128 };

/* Start from {0}, and free `pending` afterwards. Its `failure` records any lack of memory. */
typedef struct {
    const json_t *schema; /* or NULL. A null in the outermost object is left out where this wants it so. */
    int state, depth;
    char closers[RF_JSON_STREAM_DEPTH];
    rf_buf pending; /* input that is not valid without what follows: a comma, a key, part of an escape or of a number */
    size_t word_start; /* in `pending`, of a key, number or literal */
    rf_span key;       /* in `pending`, of the latest key without its quotes */
    bool skips_comma;  /* all members so far were left out */
} rf_json_stream;

typedef enum {
    RF_JSON_MORE,
    RF_JSON_DONE,    /* the outermost bracket has closed */
    RF_JSON_INVALID, /* the byte is not valid here, and was not consumed */
} rf_json_stream_result;

rf_json_stream_result rf_json_stream_byte(rf_json_stream *stream, char c, rf_buf *out);

/* Appends the JSON for a list or a dict in Python's syntax. Returns false if `text` is not one. */
bool rf_json_from_python(rf_buf *out, rf_str text);

bool rf_json_stream_wants_key(const rf_json_stream *stream); /* an object's key may begin here */

/* Closes the open strings and brackets. What remains in `pending` was never output. */
void rf_json_stream_close(rf_json_stream *stream, rf_buf *out);

/* Follows the brackets and strings of JSON text, without checking it. Start from {0}. */
typedef struct {
    size_t depth;
    bool in_string, after_backslash;
} rf_json_nesting;

void rf_json_nesting_feed(rf_json_nesting *nesting, char c);
