/* settings.c: reads a request's settings: length, stop strings, output format and the `riffle` object. */
#include <limits.h>

#include "base/macros.h"
#include "server/parse/reader.h"

/* A string, or a list of them. Empty ones are left out. */
static const rf_str *read_strings(rf_reader *reader, rf_field field, size_t max_count, int *count)
{
    bool single = json_is_string(field.value);
    size_t n = single ? 1 : rf_field_count(field);
    if (n > max_count)
        rf_field_fail(field, RF_ERR_INPUT, "has %zu strings; send at most %zu", n, max_count);
    rf_str *strings = rf_reader_alloc(reader, n, sizeof *strings);
    *count = 0;
    for (size_t i = 0; strings && i < n; i++) {
        rf_str text = rf_field_text(single ? field : rf_field_at(field, i));
        if (text.n)
            strings[(*count)++] = text;
    }
    return strings;
}

void rf_read_stops(rf_reader *reader, rf_field stops)
{
    reader->request->stops = read_strings(reader, stops, RF_MAX_STOPS, &reader->request->n_stops);
}

void rf_read_max_tokens(rf_reader *reader, rf_field limit)
{
    long long n = rf_field_integer(limit, -1, LLONG_MAX, reader->request->max_tokens);
    reader->request->max_tokens = (int)RF_MIN(n, INT_MAX / 2);
}

rf_token rf_read_token(rf_field id, const rf_tokenizer *tokenizer)
{
    if (!id.value)
        rf_field_fail(id, RF_ERR_INPUT, "must be a token id, not null");
    return (rf_token)rf_field_integer(id, 0, rf_tokenizer_size(tokenizer) - 1, 0);
}

void rf_read_tokens(rf_field list, const rf_tokenizer *tokenizer, rf_token *out)
{
    for (size_t i = 0; i < rf_field_count(list); i++)
        out[i] = rf_read_token(rf_field_at(list, i), tokenizer);
}

/* Only riffle defines this object, so an unknown key is a mistake and not another server's extension. */
void rf_read_riffle(rf_reader *reader)
{
    enum { MAX_PINS = 256 };
    static const rf_compress_mode modes[] = {RF_COMPRESS_AUTO, RF_COMPRESS_ON, RF_COMPRESS_OFF, RF_COMPRESS_DEFAULT};
    static const char *const known[] = {"compress", "keep", "query", "pins", "speculate"};

    rf_field riffle = rf_field_get(reader->body, "riffle");
    rf_compress_options *compress = &reader->request->compress;
    compress->mode = modes[rf_field_word(rf_field_get(riffle, "compress"), "auto, on, off", RF_COUNT(modes) - 1)];
    compress->keep = rf_field_number(rf_field_get(riffle, "keep"), RF_MIN_KEEP, 1, 0);
    compress->query = rf_field_text(rf_field_get(riffle, "query"));
    compress->pins = read_strings(reader, rf_field_get(riffle, "pins"), MAX_PINS, &compress->n_pins);
    reader->request->no_speculation = rf_field_word(rf_field_get(riffle, "speculate"), "auto, off", 0) == 1;

    const char *key;
    json_t *value;
    json_object_foreach(riffle.value, key, value)
    {
        size_t i = 0;
        while (i < RF_COUNT(known) && strcmp(key, known[i]) != 0)
            i++;
        if (i == RF_COUNT(known))
            rf_field_fail(rf_field_get(riffle, key), RF_ERR_INPUT,
                          "is unknown; use compress, keep, query, pins or speculate");
    }
}

void rf_read_settings(rf_reader *reader)
{
    /* Other servers' fields for constrained output. Ignoring one would return free text to a client that expects it to
     * be constrained. */
    static const char *const constraints[] = {"guided_json",        "guided_regex",   "guided_choice", "guided_grammar",
                                              "structured_outputs", "structural_tag", "regex",         "ebnf"};
    rf_field body = reader->body;
    for (size_t i = 0; i < RF_COUNT(constraints); i++)
        rf_field_refuse(rf_field_get(body, constraints[i]),
                        "describe the reply with a JSON schema as its format, or with `grammar`");
    rf_field lazy = rf_field_get(body, "grammar_lazy");
    if (rf_field_flag(lazy, false))
        rf_field_fail(lazy, RF_ERR_UNSUPPORTED, "is not supported; begin the grammar with a rule for free text");
    reader->request->grammar = rf_field_text(rf_field_get(body, "grammar"));
    reader->request->schema = rf_field_object(rf_field_get(body, "json_schema"));
    reader->options.streamed = rf_field_flag(rf_field_get(body, "stream"), false);
    reader->options.with_usage =
        rf_field_flag(rf_field_get(rf_field_get(body, "stream_options"), "include_usage"), false);
    reader->request->reports_prefill =
        rf_field_flag(rf_field_get(body, "return_progress"), false) && reader->options.streamed;
    rf_read_sampling(reader);
    rf_read_riffle(reader);
}

int rf_read_choices(rf_reader *reader, size_t n_prompts)
{
    rf_field field = rf_field_either(reader->body, "n", "n_cmpl");
    int n = (int)rf_field_integer(field, 1, RF_MAX_CHOICES, 1);
    if (n * n_prompts > RF_MAX_CHOICES)
        rf_field_fail(field, RF_ERR_INPUT, "times the number of prompts is %zu; ask for at most %d replies at a time",
                      n * n_prompts, RF_MAX_CHOICES);
    reader->options.n_choices = n * (int)n_prompts;
    reader->options.shares_prompt = reader->choice % n > 0;
    reader->request->sampling.seed += reader->choice % n;
    return reader->choice / n;
}

void rf_read_format(rf_reader *reader, rf_field format)
{
    enum { TEXT, OBJECT, SCHEMA };
    if (!format.value)
        return;
    int type = rf_field_word(rf_field_need(format, "type"), "text, json_object, json_schema", TEXT);
    if (type == TEXT)
        return;
    rf_field wrapper = rf_field_get(format, "json_schema"); /* the chat API nests the schema, and the others do not */
    rf_field schema_parent = wrapper.value ? wrapper : format;
    rf_field given = type == SCHEMA ? rf_field_need(schema_parent, "schema") : rf_field_get(schema_parent, "schema");
    json_t *schema = rf_field_object(given);
    if (type == SCHEMA && !schema)
        rf_field_fail(given, RF_ERR_INPUT, "must be an object, not a list");
    bool any_object = !schema || (type == OBJECT && !json_object_size(schema));
    reader->request->schema = any_object ? rf_reader_hold(reader, json_pack("{s:s}", "type", "object")) : schema;
}
