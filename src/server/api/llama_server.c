/* llama_server.c: llama-server's own routes, /completion and /infill. */
#include "base/macros.h"
#include "server/api/openai.h"
#include "server/parse/infill.h"
#include "server/parse/prompt.h"

enum { MAX_RESPONSE_FIELDS = 64 };

/* Requests */

/* On these routes, ignore_eos bans the end tokens. In OpenAI's APIs they may be sampled, and the reply goes on. */
static void ban_stop_tokens(rf_reader *reader)
{
    const rf_model *model = reader->lease->model;
    rf_sampling *s = &reader->request->sampling;
    rf_logit_bias *biases = rf_reader_alloc(reader, s->n_biases + model->n_stop_tokens, sizeof *biases);
    if (!biases)
        return;
    for (int i = 0; i < s->n_biases; i++)
        biases[i] = s->biases[i];
    for (int i = 0; i < model->n_stop_tokens; i++)
        biases[s->n_biases++] = (rf_logit_bias){model->stop_tokens[i], -INFINITY};
    s->biases = biases;
}

static void check_response_fields(rf_field names)
{
    if (rf_field_count(names) > MAX_RESPONSE_FIELDS)
        rf_field_fail(names, RF_ERR_INPUT, "is too long; name at most %d fields", MAX_RESPONSE_FIELDS);
    for (size_t i = 0; i < rf_field_count(names); i++)
        rf_field_text(rf_field_at(names, i));
}

static int count_probs(const json_t *body)
{
    return (int)json_number_value(json_object_get(body, "n_probs"));
}

static void read_settings(rf_reader *reader)
{
    rf_field body = reader->body;
    rf_request *request = reader->request;
    rf_read_settings(reader);
    rf_read_max_tokens(reader, rf_field_either(body, "n_predict", "max_tokens"));
    rf_read_stops(reader, rf_field_get(body, "stop"));
    check_response_fields(rf_field_get(body, "response_fields"));

    /* Token ids come with log probabilities. */
    int n_probs = (int)rf_field_integer(rf_field_get(body, "n_probs"), 0, RF_MAX_TOP_LOGPROBS, 0);
    if (rf_field_flag(rf_field_get(body, "return_tokens"), false) || n_probs > 0)
        request->top_logprobs = n_probs;
    if (request->top_logprobs >= 0 && !reader->tokenizer)
        rf_field_fail(rf_field_get(body, n_probs ? "n_probs" : "return_tokens"), RF_ERR_UNSUPPORTED,
                      "needs a model in this server; use `logprobs` in /v1/completions");
    request->post_sampling_probs = rf_field_flag(rf_field_get(body, "post_sampling_probs"), false);

    bool is_constrained = request->schema || request->grammar.n;
    if (request->ignore_eos && reader->lease->model && !is_constrained)
        ban_stop_tokens(reader);

    /* Editors send these with every request, and trim the reply themselves. */
    if (json_number_value(rf_field_get(body, "n_indent").value) > 0 ||
        json_number_value(rf_field_get(body, "t_max_predict_ms").value) > 0)
        reader->options.note = "n_indent and t_max_predict_ms do not end a reply here; n_predict and stop do";
}

static void read_completion(rf_reader *reader)
{
    read_settings(reader);
    rf_read_prompt(reader, rf_field_need(reader->body, "prompt"));
    rf_read_forwarded(reader,
                      "prompt n n_cmpl n_predict max_tokens stop n_probs return_tokens response_fields id_slot");
}

static void read_infill(rf_reader *reader)
{
    rf_field body = reader->body, suffix = rf_field_need(body, "input_suffix");
    read_settings(reader);
    rf_read_choices(reader, 1);
    if (!reader->tokenizer) {
        rf_field_fail(suffix, RF_ERR_UNSUPPORTED, "needs a model in this server; use `suffix` in /v1/completions");
        return;
    }
    rf_read_infill(reader,
                   (rf_infill){suffix, rf_field_text(rf_field_need(body, "input_prefix")), rf_field_text(suffix),
                               rf_field_text(rf_field_get(body, "prompt")), rf_field_get(body, "input_extra")});
}

/* Replies */

static json_t *token_item(const void *choice, size_t index)
{
    return json_integer(rf_choice_chosen(choice, index).token);
}

static json_t *probability_item(const void *source, size_t index)
{
    const rf_choice *choice = source;
    json_t *item = rf_openai_scored_token(choice, index);
    json_t *top = json_object_get(item, "top_logprobs");
    for (size_t rank = 0; rank < json_array_size(top); rank++)
        json_object_set_new(json_array_get(top, rank), "id",
                            json_integer(rf_choice_alternative(choice, index, rank).token));
    return rf_json_with(item, "id", token_item(choice, index));
}

static json_t *sampled_json(rf_logprob entry)
{
    return json_pack("{s:i, s:o, s:o, s:f}", "id", entry.token, "token", rf_json_string(entry.text), "bytes",
                     rf_openai_bytes(entry.text), "prob", fmin(exp((double)entry.logprob), 1));
}

/* For post_sampling_probs. Tokens that could not have been drawn are left out. */
static json_t *sampled_item(const void *source, size_t index)
{
    const rf_choice *choice = source;
    json_t *top = json_array();
    for (size_t rank = 0; rank < choice->tokens.items[index].n_top; rank++) {
        rf_logprob entry = rf_choice_alternative(choice, index, rank);
        if (expf(entry.logprob) > 0)
            top = rf_json_push(top, sampled_json(entry));
    }
    return rf_json_with(sampled_json(rf_choice_chosen(choice, index)), "top_probs", top);
}

static json_t *piece_json(const rf_answer *answer, json_t *text, rf_token_range tokens, bool is_last)
{
    const rf_choice *choice = answer->choice;
    json_t *piece =
        json_pack("{s:i, s:o, s:o, s:b, s:i}", "index", choice->index, "content", text, "tokens",
                  rf_lazy_list_json((rf_lazy_list){token_item, choice, tokens}), "stop", is_last, "id_slot", -1);
    bool is_post_sampling = answer->request && answer->request->post_sampling_probs;
    if (count_probs(answer->body) > 0)
        piece = rf_json_with(
            piece, "completion_probabilities",
            rf_lazy_list_json((rf_lazy_list){is_post_sampling ? sampled_item : probability_item, choice, tokens}));
    return piece;
}

/* The settings that the request was served with. A bias of null bans its token. */
static json_t *settings_json(const rf_answer *answer)
{
    const rf_request *request = answer->request;
    rf_sampling sampling = request->sampling;
    if (answer->lease->model)
        rf_model_resolve_sampling(answer->lease->model, false, &sampling, NULL);
    json_t *biases = json_array(), *stops = json_array();
    for (int i = 0; i < sampling.n_biases; i++)
        biases = rf_json_push(biases, json_pack("{s:i, s:o?}", "token", sampling.biases[i].token, "bias",
                                                json_real(sampling.biases[i].bias)));
    for (int i = 0; i < request->n_stops; i++)
        stops = rf_json_push(stops, rf_json_string(request->stops[i]));
    return rf_json_merge(rf_sampling_json(&sampling),
                         json_pack("{s:i, s:o, s:o, s:b, s:b, s:i}", "n_predict", request->max_tokens, "stop", stops,
                                   "logit_bias", biases, "ignore_eos", request->ignore_eos, "stream",
                                   answer->options.streamed, "n_probs", count_probs(answer->body)));
}

/* Only the first reply to a prompt repeats it and its settings, since they can be as large as the request. */
static json_t *with_request(const rf_answer *answer, json_t *result)
{
    if (answer->choice->index > 0 && answer->options.shares_prompt)
        return result;
    rf_buf prompt = {0};
    rf_prompt_spell(&prompt, answer->request, answer->lease->tokenizer);
    result = rf_json_with(result, "prompt", prompt.failure ? NULL : rf_json_string(rf_buf_str(&prompt)));
    rf_buf_free(&prompt);
    return answer->choice->index ? result : rf_json_with(result, "generation_settings", settings_json(answer));
}

/* Keeps the fields that `names` lists, if it lists any. "a/b" is the field b of the object a. */
static json_t *select_fields(json_t *result, const json_t *names)
{
    if (!result || !json_array_size(names))
        return result;
    json_t *selected = json_object();
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        json_t *value = name ? result : NULL;
        for (const char *at = name; value && *at; at += strspn(at, "/")) {
            size_t n_bytes = strcspn(at, "/");
            value = json_object_getn(value, at, n_bytes);
            at += n_bytes;
        }
        if (value && value != result)
            selected = rf_json_with(selected, name, json_incref(value));
    }
    json_decref(result);
    return selected;
}

static const char *stop_type(const rf_choice *choice)
{
    if (rf_choice_is_cut_short(choice))
        return "limit";
    return choice->finish == RF_FINISH_STOP_STRING ? "word" : "eos";
}

/* In a stream, the result has only what has not been sent. */
static json_t *result(const rf_answer *answer)
{
    const rf_choice *choice = answer->choice;
    const rf_report *report = &answer->report;
    bool streamed = answer->options.streamed;
    json_t *text = rf_choice_text(choice, RF_ANSWER_TEXT);
    bool has_new_line = rf_str_find(rf_json_str(text), RF_STR("\n"), 0) != RF_NOT_FOUND;
    rf_token_range tokens = {streamed ? choice->n_tokens_in_parts : 0, choice->tokens.n};
    json_t *object = piece_json(answer, streamed ? json_string("") : json_incref(text), tokens, true);
    json_decref(text);

    object =
        rf_json_merge(object, json_pack("{s:o, s:s, s:o, s:b, s:b}", "model", rf_json_string(rf_cstr(answer->model)),
                                        "stop_type", stop_type(choice), "stopping_word", rf_json_string(choice->stop),
                                        "truncated", choice->hit_context_limit, "has_new_line", has_new_line));
    object =
        rf_json_merge(object, json_pack("{s:i, s:i, s:i}", "tokens_predicted", report->reply_tokens, "tokens_evaluated",
                                        report->prompt_tokens, "tokens_cached", report->cached_tokens));
    object = rf_answer_with_report(answer, with_request(answer, object));
    return select_fields(object, json_object_get(answer->body, "response_fields"));
}

static json_t *whole(const rf_answer *answer)
{
    if (answer->options.n_choices == 1)
        return json_incref(answer->choices[0].result);
    json_t *results = json_array();
    for (int i = 0; i < answer->options.n_choices; i++)
        results = rf_json_push(results, json_incref(answer->choices[i].result));
    return results;
}

static void grow_part(rf_answer *answer, const rf_answer_part *part, rf_str text, rf_token_range tokens)
{
    (void)part;
    rf_answer_emit(answer, piece_json(answer, rf_json_string(text), tokens, false));
}

static void prefill(rf_answer *answer, json_t *progress)
{
    json_t *piece = piece_json(answer, json_string(""), (rf_token_range){0}, false);
    rf_answer_emit(answer, rf_json_with(piece, "prompt_progress", progress));
}

static void end(rf_answer *answer)
{
    rf_answer_emit(answer, json_incref(answer->choice->result));
}

static void heartbeat(rf_answer *answer)
{
    grow_part(answer, NULL, RF_STR(""), (rf_token_range){0});
}

#define WRITERS                                                                                                       \
    .result = result, .whole = whole, .prefill = prefill, .grow_part = grow_part, .end = end, .fail = rf_openai_fail, \
    .heartbeat = heartbeat

const rf_dialect rf_llama_completion_dialect = {.read = read_completion, WRITERS};
const rf_dialect rf_llama_infill_dialect = {.read = read_infill, WRITERS};
