#include "plan/target.h"

#include <stdio.h>

static bool read_tokens(const rf_model *model, const rf_request *request, rf_prompt *prompt, rf_error *err)
{
    for (int i = 0; i < request->n_tokens; i++) {
        rf_token token = request->tokens[i];
        if (token < 0 || token >= model->config.n_vocab)
            return rf_fail(err, RF_ERR_INPUT, "there is no token %d in this model; use ids from 0 to %d", token,
                           model->config.n_vocab - 1);
        if (!rf_array_push(&prompt->tokens, token, err))
            return false;
    }
    return true;
}

static bool read_text(const rf_model *model, rf_str text, rf_prompt *prompt, rf_error *err)
{
    rf_token bos = rf_tokenizer_bos(model->tokenizer);
    bool add_bos = bos != RF_NO_TOKEN && rf_str_find(text, rf_token_text(model->tokenizer, bos), 0) != 0;
    return (!add_bos || rf_array_push(&prompt->tokens, bos, err)) &&
           rf_prompt_tokenize(prompt, model->tokenizer, text, RF_MARKUP, err);
}

static bool render(const void *context, const rf_request *request, rf_prompt *prompt, rf_error *err)
{
    const rf_model *model = context;
    if (request->input == RF_INPUT_CHAT && !model->tpl) {
        *err = model->template_problem;
        return false;
    }
    bool ok;
    if (request->input == RF_INPUT_CHAT)
        ok = rf_template_apply(model->tpl, &request->chat, prompt, err);
    else if (request->input == RF_INPUT_TEXT)
        ok = read_text(model, request->text, prompt, err);
    else
        ok = read_tokens(model, request, prompt, err);
    return ok && (prompt->tokens.n || rf_fail(err, RF_ERR_INPUT, "the prompt is empty; give it at least one token"));
}

rf_target rf_target_of(const rf_model *model, int n_context)
{
    rf_target target = {render, model, .n_context = n_context};
    rf_approximations approximations = model->weights.be->approximations;
    bool is_int8 = approximations.precision == RF_PRECISION_INT8;
    snprintf(target.caveat, sizeof target.caveat, "%s%s%s", is_int8 ? "prefill is in int8" : "",
             is_int8 && approximations.sparse ? "; " : "",
             approximations.sparse ? "a long prefill has sparse attention" : "");
    return target;
}
