/* body.h: writes a planned request as a body for OpenAI's API. */
#pragma once

#include "plan/plan.h"
#include "upstream/isolation.h"

/* Adjustments that an upstream needs. */
typedef struct {
    const char *model;  /* the name to send in place of the client's, or NULL */
    bool plain_history; /* see plain_history.h */
    bool is_blind;      /* it gets a note in place of each image */
    rf_upstream_kind kind;
    rf_isolation isolation;
} rf_upstream_quirks;

/* Appends the JSON to post. A relayed request differs from the client's only in its compressed text, a max_tokens
 * that would not fit, and the quirks. Any other request is translated into a streamed completion. A grammar is
 * refused if the upstream is known to ignore it. */
bool rf_body_write(rf_buf *out, const rf_request *request, const rf_plan *plan, rf_upstream_quirks quirks,
                   rf_error *err);

/* The `given` messages of a relayed request, which were parsed as `sent`, with the text of `chat` instead. `removed` is
 * as in rf_plan. NULL when out of memory. */
json_t *rf_body_messages(const json_t *given, const rf_chat *sent, const rf_chat *chat, const bool *removed);

/* Whether `plain_history` would make no difference. */
bool rf_body_is_plain(const rf_request *request, const rf_plan *plan);
