/* ollama_context.h: the `context` of /api/generate, a list of integers with which a client continues a conversation.
 *
 * Ollama's are tokens. These are the JSON text of the messages, three bytes to an integer, so that the conversation can
 * be rendered, compressed or sent to an upstream like any other. */
#pragma once

#include "server/parse/field.h"

/* The context of chat messages and their reply, without images. It takes ownership of `reply`. A conversation that is
 * too long gets one that rf_ollama_context_read refuses. NULL when out of memory. */
json_t *rf_ollama_context_json(const json_t *messages, json_t *reply);

/* A new list of the context's messages, which is empty if there is no context. Errors go to the field. */
json_t *rf_ollama_context_read(rf_field context);
