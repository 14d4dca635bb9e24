/* sampling.c: reads a request's sampling fields, and refuses those of other servers that riffle would not apply. */
#include "base/macros.h"
#include "server/parse/reader.h"

static void read_params(rf_field body, rf_sampling *s)
{
    for (int i = 0; i < RF_N_SAMPLING_PARAMS; i++) {
        const rf_sampling_param *param = &rf_sampling_params[i];
        rf_field field = rf_field_either(body, param->name, param->hf_name);
        if (param->is_integer)
            rf_sampling_set(s, param,
                            (double)rf_field_integer(field, (long long)param->min, (long long)param->max, RF_UNSET));
        else
            rf_sampling_set(s, param, rf_field_number(field, param->min, param->max, NAN));
    }
}

static void read_dry_breakers(rf_reader *reader, rf_field field)
{
    enum { MAX_TEXT_BYTES = 128 << 10 }; /* the longest list fits, with every byte escaped */
    if (rf_json_str(field.value).n > MAX_TEXT_BYTES) {
        rf_field_fail(field, RF_ERR_INPUT, "is too long; send at most %d strings", RF_MAX_DRY_BREAKERS);
    } else if (json_is_string(field.value)) { /* text-generation-webui's clients send the list as JSON text */
        json_t *list = json_loads(json_string_value(field.value), 0, NULL);
        field.value = list ? rf_reader_hold(reader, list) : field.value;
    }
    if (!field.value)
        return;
    size_t n = rf_field_count(field);
    if (n > RF_MAX_DRY_BREAKERS)
        rf_field_fail(field, RF_ERR_INPUT, "has %zu strings; send at most %d", n, RF_MAX_DRY_BREAKERS);
    const char **breakers = rf_reader_alloc(reader, n + 1, sizeof *breakers); /* not NULL, even for an empty list */
    rf_sampling *s = &reader->request->sampling;
    s->dry_breakers = breakers;
    for (size_t i = 0; i < rf_field_count(field); i++) {
        rf_field item = rf_field_at(field, i);
        rf_str text = rf_field_text(item);
        if (text.n > RF_MAX_DRY_BREAKER_BYTES)
            rf_field_fail(item, RF_ERR_INPUT, "is over %d bytes; shorten it", RF_MAX_DRY_BREAKER_BYTES);
        breakers[s->n_dry_breakers++] = text.p;
    }
}

/* logit_bias */

typedef struct {
    rf_field field;
    const rf_tokenizer *tokenizer;
    RF_ARRAY(rf_logit_bias) biases;
} bias_list;

static float read_bias(rf_field field)
{
    return json_is_false(field.value) ? -INFINITY : (float)rf_field_number(field, -100, 100, 0);
}

static void add_token_bias(bias_list *list, long long token, float bias)
{
    int n_vocab = rf_tokenizer_size(list->tokenizer);
    if (token < 0 || token >= n_vocab)
        rf_field_fail(list->field, RF_ERR_INPUT, "has the token %lld; use token ids from 0 to %d", token, n_vocab - 1);
    else if (list->biases.n == (size_t)n_vocab)
        rf_field_fail(list->field, RF_ERR_INPUT, "has more than the model's %d tokens; name each token once", n_vocab);
    else
        (void)rf_array_push(&list->biases, ((rf_logit_bias){(rf_token)token, bias}), list->field.err);
}

static void add_word_bias(bias_list *list, rf_str word, float bias)
{
    rf_tokens tokens = {0};
    rf_str rest;
    size_t max_tokens = rf_tokenizer_size(list->tokenizer) + 1;
    if (!list->field.err->code)
        rf_tokenize_up_to(list->tokenizer, word, RF_PLAIN, max_tokens, &tokens, &rest, list->field.err);
    for (size_t i = 0; i < tokens.n && !list->field.err->code; i++)
        add_token_bias(list, tokens.items[i], bias);
    free(tokens.items);
}

static void read_bias_pairs(bias_list *list)
{
    for (size_t i = 0; i < rf_field_count(list->field); i++) {
        rf_field pair = rf_field_at(list->field, i);
        if (json_array_size(pair.value) != 2 || !rf_field_at(pair, 0).value) {
            rf_field_fail(pair, RF_ERR_INPUT, "must be a pair: a token id or a word, and its bias");
            return;
        }
        rf_field target = rf_field_at(pair, 0);
        float bias = read_bias(rf_field_at(pair, 1));
        if (json_is_string(target.value))
            add_word_bias(list, rf_field_text(target), bias);
        else
            add_token_bias(list, rf_field_integer(target, LLONG_MIN, LLONG_MAX, 0), bias);
    }
}

/* A key that is a whole number is a token id. */
static void read_bias_object(bias_list *list)
{
    const char *key;
    json_t *value, *object = rf_field_object(list->field);
    json_object_foreach(object, key, value)
    {
        char *end;
        long long token = strtoll(key, &end, 10);
        float bias = read_bias(rf_field_get(list->field, key));
        if (end == key || *end || rf_is_space(*key))
            add_word_bias(list, rf_cstr(key), bias);
        else
            add_token_bias(list, token, bias);
    }
}

static void read_biases(rf_reader *reader, rf_field field)
{
    bias_list list = {field, .tokenizer = reader->tokenizer};
    if (json_is_array(field.value))
        read_bias_pairs(&list);
    else
        read_bias_object(&list);
    rf_logit_bias *biases = rf_reader_alloc(reader, list.biases.n, sizeof *biases);
    if (biases && list.biases.items) {
        reader->request->sampling.biases = memcpy(biases, list.biases.items, list.biases.n * sizeof *biases);
        reader->request->sampling.n_biases = (int)list.biases.n;
    }
    free(list.biases.items);
}

/* What riffle does not apply */

#define USE_FILTERS "use temperature with min_p, top_p or top_n_sigma"

/* Clients send many of these at their defaults, so a value from `min` to `max`, which changes nothing, is accepted. */
static const struct {
    const char *name;
    double min, max;
    const char *remedy;
} unapplied[] = {
    {"mirostat", 0, 0, USE_FILTERS},
    {"mirostat_mode", 0, 0, USE_FILTERS},
    {"typical_p", 1, INFINITY, USE_FILTERS},
    {"typical", 1, INFINITY, USE_FILTERS},
    {"tfs_z", 1, INFINITY, USE_FILTERS},
    {"tfs", 1, INFINITY, USE_FILTERS},
    {"top_a", 0, 0, USE_FILTERS},
    {"epsilon_cutoff", 0, 0, USE_FILTERS},
    {"eta_cutoff", 0, 0, USE_FILTERS},
    {"smoothing_factor", 0, 0, USE_FILTERS},
    {"dynatemp_range", -INFINITY, 0, USE_FILTERS},
    {"adaptive_target", -INFINITY, -1e-9, USE_FILTERS},
    {"min_keep", 0, 1, "loosen min_p or top_p"},
    {"no_repeat_ngram_size", 0, 0, "use dry_multiplier"},
    {"min_tokens", 0, 0, "use ignore_eos, or a logit_bias on the end token"},
    {"num_beams", 0, 1, "ask for `n` replies, and choose among them"},
};

/* These are accepted only if they are false or empty. */
static const struct {
    const char *name, *remedy;
} unsupported[] = {
    {"use_beam_search", "ask for `n` replies, and choose among them"},
    {"bad_words", "ban their tokens in logit_bias"},
    {"allowed_token_ids", "favour those tokens in logit_bias"},
    {"logits_processors", "use logit_bias or `grammar`"},
    {"include_stop_str_in_output", "add the stop string to the reply yourself"},
    {"prompt_logprobs", "use `echo` and `logprobs` in /v1/completions"},
    {"prompt_embeds", "send text or token ids"},
    {"truncate_prompt_tokens", "shorten the prompt, or let riffle compress it"},
    {"documents", "put their text in a message, or in chat_template_kwargs"},
    {"image_data", "send images in a chat's messages"},
    {"chat_template", "start the server with --chat-template"},
    {"lora", "merge the adapter into the model"},
    {"lora_path", "merge the adapter into the model"},
    {"moderation", "riffle has no moderation model"},
};

/* Many clients of vLLM list the model's own end tokens here, and those do end a reply. */
static void check_stop_tokens(rf_field list, const rf_model *model)
{
    for (size_t i = 0; model && i < rf_field_count(list); i++) {
        rf_field item = rf_field_at(list, i);
        rf_token token = rf_read_token(item, model->tokenizer);
        int at = 0;
        while (at < model->n_stop_tokens && model->stop_tokens[at] != token)
            at++;
        if (at == model->n_stop_tokens)
            rf_field_fail(item, RF_ERR_UNSUPPORTED, "is not one of the model's end tokens; send its text in `stop`");
    }
}

static void refuse_unapplied(rf_field body)
{
    for (size_t i = 0; i < RF_COUNT(unapplied); i++) {
        rf_field field = rf_field_get(body, unapplied[i].name);
        double value = json_number_value(field.value);
        if (!json_is_number(field.value) || value < unapplied[i].min || value > unapplied[i].max)
            rf_field_refuse(field, unapplied[i].remedy);
    }
    for (size_t i = 0; i < RF_COUNT(unsupported); i++)
        rf_field_refuse(rf_field_get(body, unsupported[i].name), unsupported[i].remedy);
}

/* The stage's index in the list, or -1. */
static int place_in(rf_field list, const char *stage)
{
    for (size_t i = 0; i < rf_field_count(list); i++)
        if (rf_field_is(rf_field_at(list, i), stage))
            return (int)i;
    return -1;
}

/* llama-server's `samplers` lists the stages to use, in order. Those that it omits are turned off. riffle's order is
 * fixed, so another order of the stages in use is refused. The temperature is exempt, since clients send
 * llama-server's default list, which has it last. */
static void read_samplers(rf_field list, rf_sampling *s)
{
    int last_place = -1;
    for (int i = 0; i < RF_N_SAMPLING_PARAMS && rf_field_count(list); i++) {
        const rf_sampling_param *param = &rf_sampling_params[i];
        if (!param->stage)
            continue;
        int place = place_in(list, param->stage);
        if (place < 0)
            rf_sampling_set(s, param, param->neutral);
        double value = rf_sampling_get(s, param);
        if (isnan(value))
            value = param->fallback;
        bool is_off =
            value == param->neutral || (param->min == -1 && value <= 0); /* top-k and top-n-sigma take 0 or -1 */
        if (is_off || strcmp(param->stage, "temperature") == 0)
            continue;
        if (place < last_place)
            rf_field_fail(
                list, RF_ERR_UNSUPPORTED,
                "has an order that is not supported: use penalties, dry, top_n_sigma, top_k, top_p, min_p, xtc");
        last_place = place;
    }
}

void rf_read_sampling(rf_reader *reader)
{
    rf_field body = reader->body;
    rf_sampling *s = &reader->request->sampling;
    read_params(body, s);

    /* A seed of -1 means a random one, as in llama-server. */
    long long seed = rf_field_integer(rf_field_get(body, "seed"), LLONG_MIN, LLONG_MAX, -1);
    s->seeded = seed != -1;
    s->seed = (uint64_t)seed;
    reader->request->ignore_eos = rf_field_flag(rf_field_get(body, "ignore_eos"), false);
    if (!reader->tokenizer) /* an upstream is sent the fields below as they are */
        return;

    read_biases(reader, rf_field_get(body, "logit_bias"));
    read_dry_breakers(reader, rf_field_get(body, "dry_sequence_breakers"));
    read_samplers(rf_field_get(body, "samplers"), s);
    refuse_unapplied(body);
    check_stop_tokens(rf_field_get(body, "stop_token_ids"), reader->lease->model);
}
