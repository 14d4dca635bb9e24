/* template.h: a chat, and the model's Jinja template that turns it into a prompt. */
#pragma once

#include "base/json.h"
#include "chat/formats.h"
#include "chat/images.h"
#include "tokenizer/tokenizer.h"

/* Developer messages are system messages. */
typedef enum { RF_SYSTEM, RF_USER, RF_ASSISTANT, RF_TOOL } rf_role;

const char *rf_role_name(rf_role role);

typedef struct {
    rf_str id, name;
    rf_str arguments; /* normally JSON text, but a client's history may contain anything */
} rf_tool_call;

typedef struct {
    rf_role role;
    rf_str content;
    rf_str reasoning;          /* assistant */
    const rf_tool_call *calls; /* assistant */
    int n_calls;
    rf_str call_id; /* tool: the call that it answers */

    const rf_message_image *images; /* in the order of their spans */
    int n_images;
} rf_message;

typedef enum { RF_EFFORT_DEFAULT, RF_EFFORT_LOW, RF_EFFORT_MEDIUM, RF_EFFORT_HIGH } rf_effort;

/* Borrows everything. All text is valid UTF-8. */
typedef struct {
    const rf_message *messages;
    int n_messages;
    json_t *tools;      /* in the form of OpenAI's chat API, or NULL */
    json_t *variables;  /* further template variables, such as enable_thinking; or NULL */
    bool continue_last; /* the reply continues the last message, an assistant's, instead of starting a new turn */
    bool no_opening;    /* the prompt ends after the last message, without the generation prompt */
    rf_effort effort;   /* for the templates that take low, medium and high */
} rf_chat;

/* The tokens that all of its images take. */
int rf_chat_image_tokens(const rf_chat *chat);

/* Start from {0}. */
typedef struct {
    rf_buf text;
    rf_tokens tokens;
    int n_estimated; /* tokens in the text that was not tokenised: there is no tokenizer, or it is past max_tokens */
    int max_tokens;  /* set by the caller: tokenising stops soon after this many. 0: no limit. */
    /* The token positions, ascending, at which a later prompt is likely to diverge from this one: the start of each
     * turn and of the generation prompt. */
    RF_ARRAY(int) boundaries;
    int loop_start; /* the boundary after the last user message (tool results do not count); 0 if unknown */
    rf_reply_format reply;
    RF_ARRAY(rf_prompt_image) images; /* those that are in `tokens` */
} rf_prompt;

void rf_prompt_free(rf_prompt *prompt); /* leaves it empty and usable */

/* Appends the tokens of `text`. What lies well past the prompt's max_tokens is only estimated. */
bool rf_prompt_tokenize(rf_prompt *prompt, const rf_tokenizer *tokenizer, rf_str text, rf_spelling spelling,
                        rf_error *err);

static inline int rf_prompt_length(const rf_prompt *prompt)
{
    return (int)prompt->tokens.n + prompt->n_estimated;
}

typedef struct rf_template rf_template;

/* Compiles the Jinja `source`. Borrows the tokenizer. `bos` and `eos` become the template's bos_token and eos_token,
 * and may be RF_NO_TOKEN. A template is immutable, so any thread may use it. On failure: NULL, with `err` set. */
rf_template *rf_template_new(rf_str source, const rf_tokenizer *tokenizer, rf_token bos, rf_token eos, rf_error *err);
void rf_template_free(rf_template *tpl); /* accepts NULL */

/* Renders and tokenises the chat into `prompt`. Only the template's own text can produce control tokens.
 *
 * A client resends its history on every turn, so one refusal would end the conversation. A chat that the template
 * refuses is therefore adapted until it is accepted: see messages.h. */
bool rf_template_apply(const rf_template *tpl, const rf_chat *chat, rf_prompt *prompt, rf_error *err);
