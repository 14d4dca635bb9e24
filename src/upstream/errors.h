/* errors.h: maps an upstream's errors to rf_error, keeping their HTTP status. */
#pragma once

#include "base/json.h"
#include "net/fetch.h"

/* These two fill in `err` and return false. The code is RF_ERR_OVERFLOW, with 0 for a token count that is missing, or
 * else RF_ERR_UPSTREAM. The first reads a failed response, the second an error object inside a successful one. */
bool rf_upstream_error_of_response(const rf_peer *peer, const rf_fetch *fetch, rf_error *err);
bool rf_upstream_error_of_object(const rf_peer *peer, const json_t *object, rf_error *err);

bool rf_is_upstream_error(const json_t *object);

/* Whether the error says that there is no such model. `model` is NULL if the request named none. */
bool rf_upstream_error_blames_model(const rf_error *err, const char *model);

/* Whether the upstream's chat template or message parser may have caused the error. */
bool rf_upstream_error_blames_history(const rf_error *err);

/* Whether the error says that the model takes no images. */
bool rf_upstream_error_blames_images(const rf_error *err);
