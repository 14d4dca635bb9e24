/* json_text.h: JSON as a model reads and writes it. */
#pragma once

#include "base/json.h"

/* Appends `text` as it stands within a JSON string. Only what must be escaped is. */
void rf_json_escape(rf_buf *out, rf_str text);
void rf_json_quote(rf_buf *out, rf_str text); /* the same, in quotes */

/* Appends a number as Python prints it: the fewest digits that read back the same, and ".0" on a whole one. */
void rf_json_put_real(rf_buf *out, double value);

/* Appends the value on one line, such that every number reads back the same. NULL counts as lack of memory. */
void rf_json_put(rf_buf *out, const json_t *value);

/* The type (see schema.h) of the one JSON value that `*text` is, or 0. Python's True, False and None count, and `*text`
 * becomes JSON's word for them. `*failure` is set if memory runs out, and otherwise left alone. */
unsigned rf_json_type_in(rf_str *text, rf_status *failure);

enum { RF_JSON_RELAY_DEPTH = 128 };

/* Passes on a JSON value as it arrives, such that what has gone out can always be closed into valid JSON. A bare line
 * break or backslash in a string, and a trailing comma, are mended. Start from {0} and free `held`. */
typedef struct {
    int state, depth;
    char closers[RF_JSON_RELAY_DEPTH];
    rf_buf held;       /* what is of no use until a value follows: a comma, a key, half an escape or a number */
    size_t word_start; /* in `held`, of a key, number or literal */
} rf_json_relay;

typedef enum {
    RF_RELAY_MORE,
    RF_RELAY_DONE,   /* the outermost bracket has closed */
    RF_RELAY_BROKEN, /* the byte does not fit, and was not taken */
} rf_relay_result;

rf_relay_result rf_json_relay_byte(rf_json_relay *relay, char c, rf_buf *out);

/* Closes whatever is open. What is left in `held` never went out. */
void rf_json_relay_close(rf_json_relay *relay, rf_buf *out);
