/* template_internal.h: what template.c, which renders chats, shares with template_probe.c and template_tokens.c. */
#pragma once

#include "chat/jinja/jinja.h"
#include "chat/messages.h"

struct rf_template {
    rfj_template *jinja;
    const rf_tokenizer *tokenizer;
    rf_token bos, eos;
    bool needs_thinking_switch; /* it takes enable_thinking to be defined, and true by default */
    bool needs_functions_text;  /* it takes the tools as JSON text in `functions`, as FireFunction's does */

    /* Found by rf_template_probe. */
    rf_token turn_opener; /* the token that starts a turn, or RF_NO_TOKEN */
    const rf_call_format *calls;
    const rf_reasoning_format *reasoning; /* NULL if the model does not think */
    bool system_hides_thinking;           /* a caller's system message replaces the template's request to think */
    rf_adaptation adaptation;             /* what every chat needs */
};

/* Renders the chat once, with exactly this adaptation. A failure is recorded in `run`. */
rfj_text rf_template_render(rfj_run *run, const rf_template *tpl, const rf_chat *chat, rf_adaptation adaptation);

/* Appends the tokens of the chat's rendered text to the prompt. */
bool rf_template_tokenize(const rf_template *tpl, const rf_chat *chat, rfj_text text, rf_prompt *prompt, rf_error *err);

/* Finds out what a compiled template supports. Fails only if memory runs out. */
bool rf_template_probe(rf_template *tpl, rf_str source, rf_error *err);
