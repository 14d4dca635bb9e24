/* choice.h: one reply to a request, gathered from the engine's events. A request with `n` or several prompts has many.
 */
#pragma once

#include "request/stream.h"
#include "server/respond.h"

/* The tokens [start, end) of a choice. */
typedef rf_span rf_token_range;

typedef enum { RF_ANSWER_REASONING, RF_ANSWER_TEXT, RF_ANSWER_CALL, RF_ANSWER_CUSTOM_CALL } rf_answer_part_kind;

/* A run of reasoning, a run of text, or a tool call. */
typedef struct {
    rf_answer_part_kind kind;
    int index, call_index; /* among the choice's parts, and among its calls */
    rf_id id;
    rf_buf text; /* for a call: the arguments, or a custom tool's input */
    rf_token_range tokens;
    const char *name, *tool_namespace; /* for a call, as the client knows them; the namespace may be NULL */
    bool is_open, is_cut_short;
} rf_answer_part;

static inline bool rf_part_is_call(const rf_answer_part *part)
{
    return part->kind == RF_ANSWER_CALL || part->kind == RF_ANSWER_CUSTOM_CALL;
}

/* A call's arguments as an object. NULL if they are not one, as when the call was cut short, or with RF_ERR_MEMORY. */
json_t *rf_part_arguments(const rf_answer_part *part, rf_error *err);

typedef struct {
    rf_token token;
    float logprob;
} rf_packed_logprob;

typedef struct {
    uint32_t first;       /* the index of its own entry in `logprobs`; its alternatives follow */
    uint32_t n_top;       /* how many alternatives */
    uint32_t text_offset; /* characters in the tokens before it */
} rf_scored_token;

typedef struct {
    int index;
    RF_ARRAY(rf_answer_part) parts;
    int n_calls;
    rf_finish finish;
    bool hit_context_limit; /* the context ended it, not the request's max_tokens */
    rf_str stop;            /* the stop string that ended it */
    json_t *result;         /* owned; see rf_dialect */

    bool has_logprobs; /* if false, the rest is empty */
    const rf_tokenizer *tokenizer;
    RF_ARRAY(rf_scored_token) tokens;
    RF_ARRAY(rf_packed_logprob) logprobs;
    size_t n_tokens_in_parts; /* how many of the tokens belong to a part so far */
    size_t n_characters;
} rf_choice;

static inline bool rf_choice_is_cut_short(const rf_choice *choice)
{
    return choice->finish == RF_FINISH_LENGTH || choice->finish == RF_FINISH_FILTERED;
}

/* The tokens that belong to no part yet, such as the end token. */
static inline rf_token_range rf_choice_loose_tokens(const rf_choice *choice)
{
    return (rf_token_range){choice->n_tokens_in_parts, choice->tokens.n};
}

bool rf_choice_has(const rf_choice *choice, rf_answer_part_kind kind);

/* The text of all parts of that kind; NULL when out of memory. */
json_t *rf_choice_text(const rf_choice *choice, rf_answer_part_kind kind);

/* Stores an RF_EVENT_LOGPROB. */
bool rf_choice_add_logprob(rf_choice *choice, const rf_event *event, rf_error *err);

/* The log probability of the token at `index`, and of one of its alternatives. */
rf_logprob rf_choice_chosen(const rf_choice *choice, size_t index);
rf_logprob rf_choice_alternative(const rf_choice *choice, size_t index, size_t rank);

void rf_choice_free(rf_choice *choice); /* leaves it empty */
