/* proxy_plan.c: fits a proxied request's prompt to a replica whose tokenizer riffle does not have. */
#include <math.h>
#include <stdio.h>

#include "base/macros.h"
#include "chat/estimate.h"
#include "upstream/proxied.h"

enum { SHORT_TOKENS = 512 }; /* a prompt this short fits any context that Ollama gives a model */

/* The share of the context that is left free in case the prompt's token count is too low. */
static const double counted_margin = 0.02; /* the upstream counted this prompt */
static const double estimated_margin = 0.1;
static const double overflowed_margin = 0.3; /* an estimate has just proved too low */

int rf_scale_estimate(int n_estimated, double token_scale)
{
    return (int)lround(fmin(n_estimated * token_scale, RF_ANY_CONTEXT));
}

/* `context` points to the token scale: the upstream's tokens for each estimated token. */
static bool render(const void *context, const rf_request *request, rf_prompt *prompt, rf_error *err)
{
    if (request->input != RF_INPUT_CHAT) {
        rf_prompt_free(prompt);
        rf_buf_put(&prompt->text, request->text);
        prompt->n_estimated = rf_estimate_tokens(request->text);
    } else if (!rf_estimate_prompt(&request->chat, prompt, err)) {
        return false;
    }
    prompt->n_estimated = rf_scale_estimate(prompt->n_estimated, *(const double *)context);
    return rf_buf_check(&prompt->text, err);
}

bool rf_proxy_estimate_tokens(const rf_request *request, int *n_tokens, rf_error *err)
{
    rf_prompt prompt = {0};
    bool ok = render(&(double){1}, request, &prompt, err);
    *n_tokens = prompt.n_estimated;
    rf_prompt_free(&prompt);
    return ok;
}

rf_uncached rf_proxied_uncached(void *context, const rf_prompt *prompt)
{
    const rf_proxied *p = context;
    rf_str text = rf_buf_str(&prompt->text);
    rf_str uncached =
        rf_str_from(text, rf_replicas_cached_bytes(p->proxy->replicas, p->replica.index, rf_proxied_owner(p), text));
    return (rf_uncached){rf_scale_estimate(rf_estimate_tokens(uncached), p->token_scale), uncached.n};
}

static rf_scores *score(void *context, rf_score_job job, rf_error *err)
{
    return rf_runtime_score_while(((rf_proxied *)context)->proxy->runtime, job, rf_proxied_is_wanted, context, err);
}

/* Finds the replica's context size and the prompt's length. Asking takes time, so the upstream counts only a prompt
 * that may not fit. */
bool rf_proxied_measure(rf_proxied *p, rf_error *err)
{
    const rf_engine_config *config = p->proxy->config;
    const rf_capabilities *capabilities = &p->replica.capabilities;
    rf_capability_probe probe = {p->replica.peer, rf_proxied_model(p), rf_proxied_is_wanted, p};
    int n_estimated = rf_stream_prompt_tokens(p->stream);
    p->token_scale = p->replica.token_scale;
    p->target = (rf_target){render, &p->token_scale, capabilities->n_context, .margin = estimated_margin};

    if (capabilities->kind == RF_UPSTREAM_OLLAMA && n_estimated > SHORT_TOKENS) {
        int n_context = rf_capability_probe_load(&probe, config->upstream.idle_timeout_s * 1e3);
        if (n_context)
            p->target.n_context = RF_MIN(p->target.n_context, n_context);
    }
    bool surely_fits = n_estimated < p->target.n_context / 3;
    bool surely_too_long = n_estimated / 2 > config->plan.max_prompt;
    if (!rf_upstream_counts_tokens(capabilities->kind) || surely_fits || surely_too_long)
        return true;
    rf_prompt prompt = {0};
    bool ok = render(&(double){1}, p->request, &prompt, err);
    int n_counted = ok ? rf_capability_probe_count(&probe, capabilities->kind, rf_buf_str(&prompt.text)) : 0;
    if (n_counted) {
        p->token_scale = (double)n_counted / RF_MAX(rf_estimate_tokens(rf_buf_str(&prompt.text)), 1);
        p->target.margin = counted_margin;
    }
    rf_prompt_free(&prompt);
    return ok;
}

static bool make_plan(rf_proxied *p, rf_error *err)
{
    rf_plan_host host = {p->replica.prefill_tok_s, rf_proxied_uncached, score, p};
    rf_queue *queue = &p->proxy->runtime->queue;
    rf_planning_entry entry;
    rf_queue_begin_planning(queue, &entry, rf_plan_may_compress(&p->plan) ? p->request : NULL);
    bool ok = rf_queue_await_same_text(queue, &entry, p->stream, err) &&
              rf_plan_make(p->proxy->planner, p->request, &host, &p->plan, err);
    rf_queue_end_planning(queue, &entry);
    return ok;
}

bool rf_proxied_plan(rf_proxied *p, rf_error *err)
{
    rf_report earlier = p->plan.report;
    rf_plan_free(&p->plan);
    p->plan.report = (rf_report){.backend = "upstream", .score_ms = earlier.score_ms, .signals = earlier.signals};
    p->is_planned = rf_plan_admit(p->proxy->planner, &p->target, p->request, &p->plan, err) && make_plan(p, err) &&
                    rf_plan_tell(&p->plan, p->request, p->stream, err);
    return p->is_planned;
}

void rf_proxied_shrink(rf_proxied *p, const rf_error *overflow)
{
    rf_target *target = &p->target;
    int n_served = rf_prompt_length(&p->plan.prompt), n_reported = overflow->n_tokens, n_context = overflow->max_tokens;
    if (n_context)
        target->n_context = RF_MIN(target->n_context, n_context);
    target->margin = n_reported ? estimated_margin : overflowed_margin;
    if (n_reported > n_served) { /* a smaller number may be only a lower bound */
        p->token_scale *= (double)n_reported / RF_MAX(n_served, 1);
        n_served = n_reported;
    }
    int n_reply = p->request->max_tokens < 0 ? 0 : p->plan.max_tokens;
    if (!n_context || n_served / (1 - target->margin) + n_reply <= target->n_context)
        target->max_prompt = RF_MAX(n_served * 2 / 3, 1);
    snprintf(target->caveat, sizeof target->caveat, "the upstream found the first try too long");
}
