#include "chat/template.h"

#include <time.h>

#include "base/macros.h"
#include "chat/schema.h"
#include "chat/template_internal.h"

const char *rf_role_name(rf_role role)
{
    static const char *const roles[] = {
        [RF_SYSTEM] = "system", [RF_USER] = "user", [RF_ASSISTANT] = "assistant", [RF_TOOL] = "tool"};
    return roles[role];
}

static void set_variable(rfj_run *run, rfj_scope *scope, const char *name, rfj_value value)
{
    rfj_scope_set(run, scope, rf_cstr(name), value);
}

static rfj_value token_variable(const rf_template *tpl, rf_token token)
{
    return rfj_trusted(rf_token_text(tpl->tokenizer, token));
}

/* The request's thinking switch, or NULL. Every API sets enable_thinking, but some templates have their own name. */
static const json_t *thinking_switch(const rf_reasoning_format *format, const rf_chat *chat)
{
    const json_t *own = json_object_get(chat->variables, format->variable);
    return own ? own : json_object_get(chat->variables, "enable_thinking");
}

static rfj_value simple_effort(const rf_chat *chat)
{
    rf_str effort = rf_json_str(json_object_get(chat->variables, "reasoning_effort"));
    bool is_low = rf_str_is(effort, "minimal") || rf_str_is(effort, "none") || rf_str_is(effort, "low");
    return is_low ? rfj_trusted(RF_STR("low")) : RFJ_UNDEFINED_VALUE;
}

/* Sets the request's effort under the template's own name for it. */
static void set_effort(rfj_run *run, rfj_scope *scope, const rf_reasoning_format *format, const rf_chat *chat)
{
    static const char *const names[] = {
        [RF_EFFORT_LOW] = "low", [RF_EFFORT_MEDIUM] = "medium", [RF_EFFORT_HIGH] = "high"};
    if (!format || !format->effort_variable || json_object_get(chat->variables, format->effort_variable))
        return;
    const json_t *given = json_object_get(chat->variables, "reasoning_effort");
    if (given)
        set_variable(run, scope, format->effort_variable, rfj_from_json(run, given));
    else if (chat->effort != RF_EFFORT_DEFAULT)
        set_variable(run, scope, format->effort_variable, rfj_trusted(rf_cstr(names[chat->effort])));
}

static rfj_value date_variable(rfj_run *run, const char *date)
{
    rf_buf text = {0};
    rf_buf_puts(&text, date);
    return rfj_adopt(run, &text, RFJ_UNTRUSTED);
}

/* Most templates call strftime_now. Llama 3.1's has a fixed date unless it is given date_string, and FireFunction's
 * needs datetime. That has no time of day, which would defeat the cache. */
static void set_dates(rfj_run *run, rfj_scope *scope)
{
    time_t now = time(NULL);
    struct tm local = {0};
    char date[32];
    localtime_r(&now, &local);
    set_variable(run, scope, "date_string",
                 date_variable(run, strftime(date, sizeof date, "%d %b %Y", &local) ? date : ""));
    set_variable(run, scope, "datetime",
                 date_variable(run, strftime(date, sizeof date, "%b %d %Y", &local) ? date : ""));
}

static rfj_value described_tools(rfj_run *run, const json_t *tools)
{
    json_t *copy = json_deep_copy(tools);
    bool ok = copy;
    for (size_t i = 0; ok && i < json_array_size(copy); i++) {
        json_t *function = rf_tool_function(json_array_get(copy, i));
        if (json_is_object(function) && !json_object_get(function, "description"))
            ok = json_object_set_new(function, "description", json_string("")) == 0;
    }
    rfj_value value = ok ? rfj_from_json(run, copy) : rfj_fail_memory(run);
    json_decref(copy);
    return value;
}

static rfj_value tools_variable(rfj_run *run, const rf_chat *chat, rf_adaptation adaptation)
{
    if (!json_array_size(chat->tools) || adaptation.inline_tools)
        return RFJ_NONE_VALUE;
    return adaptation.describe_tools ? described_tools(run, chat->tools) : rfj_from_json(run, chat->tools);
}

rfj_text rf_template_render(rfj_run *run, const rf_template *tpl, const rf_chat *chat, rf_adaptation adaptation)
{
    rfj_scope scope = {0};
    set_dates(run, &scope);
    if (tpl->needs_thinking_switch)
        set_variable(run, &scope, "enable_thinking", rfj_bool(true));
    rfj_value given = rfj_from_json(run, chat->variables);
    for (size_t i = 0; given.kind == RFJ_DICT && i < given.list.n; i++)
        rfj_scope_set(run, &scope, given.list.items[2 * i].text.s, given.list.items[2 * i + 1]);
    if (tpl->reasoning && thinking_switch(tpl->reasoning, chat))
        set_variable(run, &scope, tpl->reasoning->variable, rfj_from_json(run, thinking_switch(tpl->reasoning, chat)));
    set_effort(run, &scope, tpl->reasoning, chat);
    if (adaptation.simple_effort)
        set_variable(run, &scope, "reasoning_effort", simple_effort(chat));
    if (adaptation.default_effort)
        set_variable(run, &scope, "reasoning_effort", RFJ_UNDEFINED_VALUE);

    rfj_value tools = tools_variable(run, chat, adaptation);
    set_variable(run, &scope, "tools", tools);
    if (tpl->needs_functions_text && !json_object_get(chat->variables, "functions"))
        set_variable(run, &scope, "functions",
                     tools.kind == RFJ_NONE ? rfj_trusted(RF_STR("")) : rfj_to_json(run, tools, RFJ_JSON_DEFAULT));
    set_variable(run, &scope, "messages", rf_messages_build(run, chat, adaptation));
    set_variable(run, &scope, "add_generation_prompt", rfj_bool(!chat->no_opening && !rf_chat_continues(chat)));
    set_variable(run, &scope, "bos_token", token_variable(tpl, tpl->bos));
    set_variable(run, &scope, "eos_token", token_variable(tpl, tpl->eos));
    return rf_messages_restore(run, chat, adaptation, rfj_render(run, tpl->jinja, &scope));
}

/* Whether the reply to this rendered prompt can contain reasoning. */
static rf_reasoning reasoning_after(const rf_template *tpl, const rf_chat *chat, rfj_text prompt)
{
    const rf_reasoning_format *format = tpl->reasoning;
    rf_str trimmed = rf_str_trim(prompt.s);
    if (!format || rf_chat_continues(chat) || rf_str_ends(trimmed, format->close_tag))
        return RF_REASONING_NONE;
    if (format->instructions && rf_find_template_text(prompt, rf_cstr(format->signature), 0) == RF_NOT_FOUND)
        return RF_REASONING_NONE; /* this model thinks only when the prompt asks it to */
    return rf_str_ends(trimmed, format->open_tag) ? RF_REASONING_OPEN : RF_REASONING_POSSIBLE;
}

/* Each attempt changes the chat more than the one before. */
enum { AS_GIVEN, FILL_GAPS, MERGE_TURNS, INLINE_TOOLS, N_ATTEMPTS };

static rf_adaptation adaptation_for(const rf_template *tpl, const rf_chat *chat, int attempt)
{
    rf_adaptation adaptation = tpl->adaptation;
    /* Such templates do not ask for thinking in a chat with tools either, so the model was not trained on that. */
    if (tpl->system_hides_thinking && !json_array_size(chat->tools) &&
        json_is_true(thinking_switch(tpl->reasoning, chat)))
        adaptation.thinking_instructions = tpl->reasoning->instructions;

    if (attempt >= FILL_GAPS) {
        adaptation.add_user = true;
        adaptation.object_arguments = true;
        adaptation.describe_tools = true;
    }
    if (attempt >= MERGE_TURNS) {
        adaptation.merge_turns = true;
        adaptation.disguise_system = false;
    }
    if (attempt >= INLINE_TOOLS)
        adaptation = (rf_adaptation){
            .inline_calls = rf_fallback_call_format(), .inline_tools = true, .add_user = true, .alternate = true};
    /* gpt-oss's template fails on a past reply that quotes a header, which ends with this tag. */
    if (attempt >= FILL_GAPS && tpl->reasoning && tpl->reasoning->next_message)
        adaptation.refused_tag = strrchr(tpl->reasoning->open_tag, '<');
    return adaptation;
}

static bool should_retry(const rfj_run *run)
{
    return run->failed && !run->exhausted;
}

static rfj_text render_again(rfj_run *run, const rf_template *tpl, const rf_chat *chat, rf_adaptation adaptation)
{
    rfj_run_free(run);
    *run = (rfj_run){.err = run->err};
    return rf_template_render(run, tpl, chat, adaptation);
}

/* Templates know different efforts, and fail on the others. */
static rfj_text retry_other_efforts(rfj_run *run, const rf_template *tpl, const rf_chat *chat, rf_adaptation adaptation)
{
    adaptation.simple_effort = true;
    rfj_text text = render_again(run, tpl, chat, adaptation);
    adaptation.default_effort = true;
    return should_retry(run) ? render_again(run, tpl, chat, adaptation) : text;
}

/* Adapts the chat until the template accepts it. If it never does, the first error is reported. */
static rfj_text render_with_retries(rfj_run *run, const rf_template *tpl, const rf_chat *chat, rf_reply_format *reply)
{
    bool has_effort = chat->effort != RF_EFFORT_DEFAULT || json_object_get(chat->variables, "reasoning_effort");
    rf_adaptation adaptation;
    rfj_text text;
    rf_error first_error = {0};
    for (int attempt = AS_GIVEN; attempt < N_ATTEMPTS; attempt++) {
        adaptation = adaptation_for(tpl, chat, attempt);
        text = render_again(run, tpl, chat, adaptation);
        if (run->failed && attempt == AS_GIVEN)
            first_error = *run->err;
        if (should_retry(run) && has_effort)
            text = retry_other_efforts(run, tpl, chat, adaptation);
        if (!should_retry(run))
            break;
    }
    *reply = (rf_reply_format){
        .calls = adaptation.inline_calls ? adaptation.inline_calls : tpl->calls,
        .improvised = adaptation.inline_tools,
        .reasoning = reasoning_after(tpl, chat, text),
        .reasoning_format = tpl->reasoning,
    };
    if (run->failed && run->err->code != RF_ERR_MEMORY)
        *run->err = first_error;
    return text;
}

bool rf_template_apply(const rf_template *tpl, const rf_chat *chat, rf_prompt *prompt, rf_error *err)
{
    rf_buf_truncate(&prompt->text, 0);
    prompt->tokens.n = prompt->boundaries.n = prompt->images.n = prompt->loop_start = prompt->n_estimated = 0;
    if (chat->n_messages == 0)
        return rf_fail(err, RF_ERR_INPUT, "the chat is empty; send at least one message");

    rfj_run run = {.err = err};
    rfj_text text = render_with_retries(&run, tpl, chat, &prompt->reply);
    if (!run.failed)
        rf_buf_put(&prompt->text, text.s);
    else if (err->code != RF_ERR_MEMORY)
        rf_error_prefix(err, "the chat template fails on this chat (--chat-template-file replaces it)");
    bool ok = !run.failed && rf_buf_check(&prompt->text, err) && rf_template_tokenize(tpl, chat, text, prompt, err);
    rfj_run_free(&run);
    return ok;
}

/* llama-server always defines enable_thinking. A template that was written for it tests the variable without a
 * default, and would close the reasoning of a model that should think. */
static bool needs_thinking_switch(rf_str source)
{
    static const char *const defaults[] = {"enable_thinking is", "enable_thinking |", "enable_thinking|",
                                           "set enable_thinking"};
    for (size_t i = 0; i < RF_COUNT(defaults); i++)
        if (rf_str_find(source, rf_cstr(defaults[i]), 0) != RF_NOT_FOUND)
            return false;
    return rf_str_find(source, RF_STR("if not enable_thinking"), 0) != RF_NOT_FOUND;
}

rf_template *rf_template_new(rf_str source, const rf_tokenizer *tokenizer, rf_token bos, rf_token eos, rf_error *err)
{
    rf_template *tpl = rf_alloc(1, sizeof *tpl, err);
    if (!tpl)
        return NULL;
    *tpl = (rf_template){.jinja = rfj_compile(source, err), .tokenizer = tokenizer, .bos = bos, .eos = eos};
    tpl->needs_thinking_switch = needs_thinking_switch(source);
    tpl->needs_functions_text = rf_str_find(source, RF_STR("+ functions"), 0) != RF_NOT_FOUND;
    if (!tpl->jinja && err->code != RF_ERR_MEMORY)
        rf_error_prefix(err, "cannot read the chat template (--chat-template-file replaces it)");
    if (!tpl->jinja || !rf_template_probe(tpl, source, err)) {
        rf_template_free(tpl);
        return NULL;
    }
    return tpl;
}

void rf_template_free(rf_template *tpl)
{
    if (tpl)
        rfj_template_free(tpl->jinja);
    free(tpl);
}
