/* respond.h: JSON responses, and errors in the shape that each API gives them. A json_t parameter is taken over, as
 * by rf_json_with. */
#pragma once

#include "base/json.h"
#include "server/http.h"

int rf_error_status(const rf_error *err);
json_t *rf_openai_error(int status, const rf_error *err);
json_t *rf_anthropic_error(int status, const rf_error *err);

json_t *rf_spans_json(const rf_span *spans, size_t n_spans); /* [[start, end], ...] */

void rf_respond(rf_exchange *exchange, json_t *value);

/* In Anthropic's shape for its routes and its clients, and otherwise in OpenAI's. */
void rf_respond_error(rf_exchange *exchange, int status, const rf_error *err);
