/* respond.h: JSON responses, and errors in the shape that each API gives them.
 *
 * A json_t parameter here is taken over, and may be NULL for "out of memory", which then spreads to the result. So a
 * value is built in one expression and checked once, as with json_pack. */
#pragma once

#include "base/json.h"
#include "server/http.h"

json_t *rf_json_with(json_t *object, const char *key, json_t *value); /* yields the object */
json_t *rf_json_push(json_t *array, json_t *value);                   /* yields the array */
json_t *rf_json_merge(json_t *object, json_t *more);                  /* yields the object */

int rf_error_status(const rf_error *err);
json_t *rf_openai_error(int status, const rf_error *err);
json_t *rf_anthropic_error(int status, const rf_error *err);

void rf_respond(rf_exchange *exchange, json_t *value);

/* In Anthropic's shape for its routes and its clients, and otherwise in OpenAI's. */
void rf_respond_error(rf_exchange *exchange, int status, const rf_error *err);
