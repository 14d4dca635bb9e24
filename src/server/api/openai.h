/* openai.h: code that OpenAI's APIs share. A returned json_t is a new reference, or NULL when out of memory. */
#pragma once

#include "server/api/answer.h"

/* The strings that differ between the chat API and the completions API. */
typedef struct {
    const char *id_prefix, *whole, *chunk;
} rf_openai_names;

/* A reply that is not streamed. `fields` returns the API's own fields for each choice. */
json_t *rf_openai_whole(const rf_answer *answer, const rf_openai_names *names, json_t *(*fields)(const rf_choice *));

/* These write a chunk with `fields` in the current choice. rf_openai_end also finishes the choice, and after the last
 * choice it ends the stream. */
void rf_openai_chunk(rf_answer *answer, const rf_openai_names *names, json_t *fields);
void rf_openai_prefill(rf_answer *answer, const rf_openai_names *names, json_t *fields, json_t *progress);
void rf_openai_end(rf_answer *answer, const rf_openai_names *names, json_t *fields);
void rf_openai_fail(rf_answer *answer);

json_t *rf_openai_logprob(float logprob);
json_t *rf_openai_logprobs(const rf_choice *choice, rf_token_range range); /* a lazy list, for chat and Responses */
json_t *rf_openai_scored_token(const void *source, size_t index); /* an item of that list; the source is a choice */
json_t *rf_openai_bytes(rf_str text);
