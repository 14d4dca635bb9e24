#include "engine/generation.h"

#include <math.h>

#include "base/macros.h"
#include "chat/grammar/grammar.h"
#include "chat/messages.h"
#include "engine/reasoning_budget.h"
#include "os/thread.h"
#include "request/stream_writer.h"
#include "sample/logits.h"

struct rf_generator {
    const rf_model *model;
    int n_real_tokens; /* higher ids only pad the vocabulary */
    pthread_mutex_t lock;
    rf_token_trie *trie; /* built when the first grammar needs it */
};

rf_generator *rf_generator_new(const rf_model *model, rf_error *err)
{
    rf_generator *generator = rf_alloc(1, sizeof *generator, err);
    if (!generator)
        return NULL;
    generator->model = model;
    generator->n_real_tokens = rf_tokenizer_unpadded(model->tokenizer, model->config.n_vocab);
    pthread_mutex_init(&generator->lock, NULL);
    return generator;
}

void rf_generator_free(rf_generator *generator)
{
    if (!generator)
        return;
    rf_token_trie_free(generator->trie);
    pthread_mutex_destroy(&generator->lock);
    free(generator);
}

static const rf_token_trie *get_trie(rf_generator *generator, rf_error *err)
{
    pthread_mutex_lock(&generator->lock);
    if (!generator->trie)
        generator->trie = rf_token_trie_new(generator->model->tokenizer, err);
    const rf_token_trie *trie = generator->trie;
    pthread_mutex_unlock(&generator->lock);
    return trie;
}

struct rf_generation {
    const rf_request *request;
    const rf_model *model;
    int n_real_tokens, max_tokens;
    rf_stream *stream;
    rf_error write_error; /* from the parser's callback, which cannot return an error */
    rf_generation_result result;

    rf_sampling sampling; /* the request's, completed with the model's defaults */
    rf_sampler *sampler;
    float *raw_logits; /* [n_vocab], if log probabilities are wanted: the row before the sampler changed it */
    rf_reply *parser;
    rf_reasoning_budget budget;

    rf_grammar *grammar; /* these four are used only if the reply is constrained */
    rf_matcher *matcher;
    rf_match grammar_state;
    uint64_t *allowed;
};

static void write_part(void *context, rf_reply_part_kind kind, rf_str text)
{
    static const rf_event_kind events[] = {
        [RF_REPLY_TEXT] = RF_EVENT_TEXT,
        [RF_REPLY_REASONING] = RF_EVENT_REASONING,
        [RF_REPLY_CALL] = RF_EVENT_CALL,
        [RF_REPLY_ARGUMENTS] = RF_EVENT_ARGUMENTS,
    };
    rf_generation *g = context;
    rf_stream_write(g->stream, &(rf_event){events[kind], .text = text, .n_reply_tokens = g->result.n_tokens},
                    &g->write_error);
}

static bool must_call(const rf_request *request)
{
    return request->tool_choice == RF_TOOLS_REQUIRED || request->tool_choice == RF_TOOLS_NAMED;
}

/* The start of a JSON answer that the reply goes on from, or empty. */
static rf_str json_opening(const rf_request *request)
{
    const rf_chat *chat = &request->chat;
    if (!request->schema || must_call(request) || request->input != RF_INPUT_CHAT || !rf_chat_continues(chat))
        return (rf_str){0};
    rf_str opening = chat->messages[chat->n_messages - 1].content;
    return rf_str_trim(opening).n ? opening : (rf_str){0};
}

static rf_reply_rules rules_of(const rf_request *request, rf_reply_format format, const rf_tokenizer *tokenizer)
{
    return (rf_reply_rules){
        .format = format,
        .tools = request->tool_choice == RF_TOOLS_NONE || json_opening(request).n ? NULL : request->tools,
        .strict_tools = request->strict_tools,
        .must_call = must_call(request),
        .tool_name = request->tool_choice == RF_TOOLS_NAMED ? request->tool_name : (rf_str){0},
        .single_call = request->single_call,
        .schema = request->schema,
        .gbnf = request->grammar,
        .tokenizer = tokenizer,
        .stops = request->stops,
        .n_stops = request->n_stops,
    };
}

static bool init_grammar(rf_generation *g, rf_generator *generator, const rf_reply_rules *rules, rf_error *err)
{
    g->grammar = rf_grammar_new(rules, err);
    if (!g->grammar)
        return false;
    const rf_token_trie *trie = get_trie(generator, err);
    if (!trie)
        return false;
    g->matcher = rf_matcher_new(g->grammar, trie, err);
    if (!g->matcher)
        return false;
    g->grammar_state = rf_matcher_after_opening(g->matcher, json_opening(g->request), err);
    if (g->grammar_state == RF_NO_MATCH)
        return false;
    g->allowed = rf_alloc(RF_CEIL_DIV(rf_tokenizer_size(g->model->tokenizer), 64), sizeof *g->allowed, err);
    return g->allowed != NULL;
}

static bool init_sampler(rf_generation *g, bool thinks, rf_error *err)
{
    int n_vocab = g->model->config.n_vocab;
    g->sampling = g->request->sampling;
    rf_model_resolve_sampling(g->model, thinks, &g->sampling, NULL);
    g->sampler = rf_sampler_new(&g->sampling, g->model->tokenizer, n_vocab, g->n_real_tokens, err);
    if (!g->sampler)
        return false;
    if (g->request->top_logprobs < 0)
        return true;
    g->raw_logits = rf_alloc(n_vocab, sizeof(float), err);
    return g->raw_logits != NULL;
}

static bool init_parser(rf_generation *g, rf_generator *generator, rf_reply_format format, rf_error *err)
{
    rf_reply_rules rules = rules_of(g->request, format, g->model->tokenizer);
    if (rf_grammar_needed(&rules) && !init_grammar(g, generator, &rules, err))
        return false;
    g->parser = rf_reply_new(&rules, write_part, g, err);
    return g->parser && rf_reasoning_budget_init(&g->budget, g->request->max_reasoning, format, rules.tools != NULL,
                                                 g->model->tokenizer, err);
}

rf_generation *rf_generation_new(rf_generator *generator, const rf_request *request, rf_reply_format format,
                                 rf_error *err)
{
    rf_generation *g = rf_alloc(1, sizeof *g, err);
    if (!g)
        return NULL;
    g->request = request;
    g->model = generator->model;
    g->n_real_tokens = generator->n_real_tokens;
    if (!init_sampler(g, format.reasoning != RF_REASONING_NONE, err) || !init_parser(g, generator, format, err)) {
        rf_generation_free(g);
        return NULL;
    }
    return g;
}

void rf_generation_free(rf_generation *g)
{
    if (!g)
        return;
    free(g->allowed);
    rf_matcher_free(g->matcher);
    rf_grammar_free(g->grammar);
    rf_reasoning_budget_free(&g->budget);
    rf_reply_free(g->parser);
    free(g->raw_logits);
    rf_sampler_free(g->sampler);
    free(g);
}

bool rf_generation_is_greedy(const rf_generation *g)
{
    return g->sampling.temperature == 0;
}

void rf_generation_start(rf_generation *g, rf_stream *stream, int max_tokens)
{
    g->stream = stream;
    g->max_tokens = max_tokens;
    g->budget.max_tokens = RF_MIN(g->budget.max_tokens, max_tokens - max_tokens / 4); /* the rest is for the answer */
    g->result = (rf_generation_result){.is_over = max_tokens == 0, .finish = RF_FINISH_LENGTH};
}

static rf_logprob logprob_of(const rf_generation *g, const float *logits, const rf_top_logprobs *logprobs,
                             rf_token token)
{
    return (rf_logprob){token, rf_token_text(g->model->tokenizer, token),
                        logits ? logits[token] - logprobs->log_total : NAN};
}

static bool write_logprob(rf_generation *g, const float *logits, rf_token token, bool in_prompt, rf_error *err)
{
    rf_top_logprobs logprobs = {0};
    if (logits && !rf_sampler_logprobs(g->sampler, logits, RF_MAX(g->request->top_logprobs, 0), &logprobs, err))
        return false;
    rf_logprob top[RF_MAX_TOP_LOGPROBS];
    for (int i = 0; i < logprobs.n_top; i++)
        top[i] = logprob_of(g, logits, &logprobs, logprobs.top[i]);
    rf_event event = {RF_EVENT_LOGPROB, .in_prompt = in_prompt, .chosen = logprob_of(g, logits, &logprobs, token),
                      .top = top, .n_top = logprobs.n_top};
    return rf_stream_write(g->stream, &event, err);
}

bool rf_generation_echo(rf_generation *g, const float *logits, rf_token token, rf_error *err)
{
    return write_logprob(g, logits, token, true, err);
}

static bool is_stop_token(const rf_model *model, rf_token token)
{
    for (int i = 0; i < model->n_stop_tokens; i++)
        if (model->stop_tokens[i] == token)
            return true;
    return false;
}

/* Advances the grammar by `token`. Returns false, and changes nothing, if the grammar rejects it. */
static bool accept_in_grammar(rf_generation *g, rf_token token)
{
    if (is_stop_token(g->model, token))
        return rf_matcher_can_end(g->matcher, g->grammar_state);
    rf_match next = rf_matcher_next(g->matcher, g->grammar_state, token);
    if (next != RF_NO_MATCH)
        g->grammar_state = next;
    return next != RF_NO_MATCH;
}

static bool apply_grammar_mask(rf_generation *g, float *logits, rf_error *err)
{
    if (!rf_matcher_mask(g->matcher, g->grammar_state, g->allowed, err))
        return false;
    /* Stop tokens are allowed exactly where the grammar can end. */
    bool can_end = rf_matcher_can_end(g->matcher, g->grammar_state);
    for (int i = 0; i < g->model->n_stop_tokens; i++) {
        rf_token stop = g->model->stop_tokens[i];
        if (stop >= g->n_real_tokens)
            continue;
        uint64_t bit = 1ull << stop % 64;
        if (can_end)
            g->allowed[stop / 64] |= bit;
        else
            g->allowed[stop / 64] &= ~bit;
    }
    rf_logits_mask(logits, g->n_real_tokens, g->allowed);
    return true;
}

/* Takes the next token from the reasoning budget, if that has one and the grammar accepts it. */
static bool force_token(rf_generation *g, rf_token *token)
{
    *token = rf_reasoning_budget_next(&g->budget, rf_reply_status_of(g->parser).in_reasoning, g->result.n_reasoning);
    if (*token == RF_NO_TOKEN)
        return false;
    if (g->matcher && !accept_in_grammar(g, *token)) {
        g->budget.n_forced = 0;
        return false;
    }
    rf_reasoning_budget_advance(&g->budget);
    g->result.reached_budget = true;
    return true;
}

/* Samples without the grammar first, and masks only if the token is rejected: a mask costs a walk over the vocabulary.
 */
static bool sample_token(rf_generation *g, float *logits, rf_token *token, rf_error *err)
{
    *token = rf_sampler_draw(g->sampler);
    if (!g->matcher || accept_in_grammar(g, *token))
        return true;
    if (!apply_grammar_mask(g, logits, err))
        return false;
    if (!rf_sampler_reload(g->sampler))
        return rf_fail(err, RF_ERR_INPUT, "no token is left that fits the reply's format; ban fewer in logit_bias");
    *token = rf_sampler_draw(g->sampler);
    if (!accept_in_grammar(g, *token))
        return rf_fail_memory(err); /* the mask allowed it, so only the matcher's own allocation can have failed */
    return true;
}

static bool finish_reply(rf_generation *g, bool cut_short, rf_error *err)
{
    if (!rf_reply_end(g->parser, cut_short, err))
        return false;
    rf_reply_status status = rf_reply_status_of(g->parser);
    g->result.is_over = true;
    g->result.stop = status.stop;
    if (status.stop.n)
        g->result.finish = RF_FINISH_STOP_STRING;
    else if (cut_short)
        g->result.finish = RF_FINISH_LENGTH;
    else if (status.n_calls)
        g->result.finish = RF_FINISH_TOOL_CALLS;
    else
        g->result.finish = RF_FINISH_END;
    return true;
}

static bool ends_reply(const rf_generation *g, rf_token token)
{
    const rf_request *request = g->request;
    if (g->matcher)
        return is_stop_token(g->model, token);
    bool ends = is_stop_token(g->model, token);
    for (int i = 0; i < request->n_end_tokens; i++)
        ends |= request->end_tokens[i] == token;
    return ends && !request->ignore_eos;
}

static bool append_token(rf_generation *g, rf_token token, rf_error *err)
{
    g->result.n_tokens++;
    if (ends_reply(g, token))
        return finish_reply(g, false, err);
    if (g->raw_logits && !write_logprob(g, g->raw_logits, token, false, err))
        return false;

    bool was_reasoning = rf_reply_status_of(g->parser).in_reasoning;
    if (!rf_reply_push(g->parser, rf_reply_bytes(g->model->tokenizer, token), err))
        return false;
    rf_reply_status status = rf_reply_status_of(g->parser);
    if (was_reasoning || status.in_reasoning)
        g->result.n_reasoning++;
    if (status.is_over)
        return finish_reply(g, false, err);
    if (g->result.n_tokens >= g->max_tokens)
        return finish_reply(g, true, err);
    return true;
}

bool rf_generation_next(rf_generation *g, float *logits, rf_token_history past, rf_token *token, rf_error *err)
{
    if (g->raw_logits)
        memcpy(g->raw_logits, logits, g->model->config.n_vocab * sizeof *logits);
    if (!rf_sampler_load(g->sampler, logits, past, err))
        return false;
    bool is_forced = force_token(g, token);
    if (!is_forced && !sample_token(g, logits, token, err))
        return false;
    if (g->raw_logits && g->request->post_sampling_probs)
        rf_sampler_distribution(g->sampler, *token, !is_forced, g->raw_logits);
    if (!append_token(g, *token, err))
        return false;
    if (g->write_error.code)
        *err = g->write_error;
    return !g->write_error.code;
}

const rf_generation_result *rf_generation_result_of(const rf_generation *g)
{
    return &g->result;
}
