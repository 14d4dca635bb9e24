/* body.h: a planned request, in the words of OpenAI's API. */
#pragma once

#include "engine/plan.h"

/* Appends the JSON to post. A relayed request differs from the client's only in the text that was compressed, a length
 * that would not fit, and `model` unless that is NULL. Any other is put as a chat, and asks for a stream. */
bool rf_body_write(rf_buf *out, const rf_request *request, const rf_plan *plan, const char *model, rf_error *err);
