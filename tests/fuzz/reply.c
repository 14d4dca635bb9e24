/* The reply parser. Input: three bytes of settings, a line of stop strings between commas, and the reply. */
#include "fuzz.h"

#include "base/macros.h"
#include "base/random.h"
#include "base/utf8.h"
#include "chat/reply.h"

static const char tools_text[] =
    "[{\"function\": {\"name\": \"edit\", \"parameters\": {\"$defs\": {\"L\": {\"allOf\": [{\"$ref\": "
    "\"#/$defs/L\"}]}},"
    " \"properties\": {\"text\": {\"type\": \"string\"}, \"n\": {\"type\": \"integer\"}, \"loop\": {\"$ref\": "
    "\"#/$defs/L\"}, \"note\": {\"anyOf\": [{\"type\": \"string\"}, {\"type\": \"null\"}]}, \"any\": {\"enum\": [1, "
    "\"a\"]}, \"list\": {\"type\": \"array\"}}}}}, {\"name\": \"b\"}]";

enum { FIRST_MARK = 0xF8 };

typedef struct {
    rf_buf all; /* the parts, with a byte that is not UTF-8 before each run of a kind and each call */
    rf_buf text, arguments;
    rf_reply_part_kind last;
    int n_calls;
    bool is_in_call;
} record;

static void check_arguments(record *r)
{
    rf_error err;
    json_t *object = r->is_in_call ? rf_json_parse(rf_buf_str(&r->arguments), &err) : NULL;
    assert(!r->is_in_call || json_is_object(object) || strstr(err.message, "nests deeper"));
    json_decref(object);
    rf_buf_truncate(&r->arguments, 0);
    r->is_in_call = false;
}

static void take(void *context, rf_reply_part_kind kind, rf_str text)
{
    record *r = context;
    assert(text.n > 0 && rf_utf8_valid_prefix(text) == text.n);
    assert(kind != RF_REPLY_CALL || rf_str_is(text, "edit") || rf_str_is(text, "b"));
    if (kind != r->last || kind == RF_REPLY_CALL)
        rf_buf_putc(&r->all, (char)(FIRST_MARK + kind));
    rf_buf_put(&r->all, text);
    r->last = kind;
    if (kind == RF_REPLY_ARGUMENTS) {
        assert(r->is_in_call);
        rf_buf_put(&r->arguments, text);
        return;
    }
    check_arguments(r);
    r->is_in_call = kind == RF_REPLY_CALL;
    r->n_calls += kind == RF_REPLY_CALL;
    if (kind == RF_REPLY_TEXT)
        rf_buf_put(&r->text, text);
}

/* Pushes pieces of up to `max_piece` bytes, or if that is 0 the whole. */
static rf_buf parse(const rf_reply_rules *rules, rf_str text, bool cut_short, int max_piece)
{
    record r = {0};
    rf_error err;
    rf_reply *reply = rf_reply_new(rules, take, &r, &err);
    rf_random random = {text.n};
    for (size_t at = 0, n; at < text.n; at += n) {
        n = max_piece ? 1 + (size_t)rf_random_below(&random, max_piece) : text.n;
        n = RF_MIN(n, text.n - at);
        assert(rf_reply_push(reply, rf_str_slice(text, at, at + n), &err));
    }
    assert(rf_reply_end(reply, cut_short, &err));
    if (!cut_short)
        check_arguments(&r);

    rf_reply_status status = rf_reply_status_of(reply);
    assert(status.n_calls == r.n_calls && (!rules->single_call || r.n_calls <= 1));
    for (int i = 0; i < rules->n_stops && r.n_calls == 0; i++)
        assert(rf_utf8_valid_prefix(rules->stops[i]) < rules->stops[i].n ||
               rf_str_find(rf_buf_str(&r.text), rules->stops[i], 0) == RF_NOT_FOUND);
    bool is_plain = !rules->format.calls && !rules->format.reasoning && !status.is_over;
    assert(!is_plain || rf_utf8_valid_prefix(text) < text.n || rf_str_equal(rf_buf_str(&r.text), text));
    rf_buf_printf(&r.all, "\xFF%d %d ", status.is_over, status.in_reasoning);
    rf_buf_put(&r.all, status.stop);
    rf_reply_free(reply);
    rf_buf_free(&r.text);
    rf_buf_free(&r.arguments);
    return r.all;
}

/* Round trips */

/* Leaves out the optional parts unless `is_full`. */
static void spell(rf_buf *out, const char *spelling, const char *name, bool is_full)
{
    for (const char *at = spelling; at && *at; at++) {
        if (*at == *RF_SPELL_OPTION_START && !is_full)
            at = strchr(at, *RF_SPELL_OPTION_END);
        else if (*at == *RF_SPELL_NAME || *at == *RF_SPELL_ID)
            rf_buf_puts(out, *at == *RF_SPELL_NAME ? name : "abcdefghi");
        else if (*at != *RF_SPELL_OPTION_START && *at != *RF_SPELL_OPTION_END)
            rf_buf_putc(out, *at);
    }
}

static void spell_call(rf_buf *out, const rf_call_format *format, const json_t *arguments, bool is_full)
{
    rf_str value = rf_json_str(json_object_get(arguments, "text"));
    spell(out, format->call_open, "edit", is_full);
    if (format->arguments == RF_ARGUMENTS_JSON) {
        rf_json_dump(out, arguments);
    } else {
        bool is_xml = format->arguments == RF_ARGUMENTS_XML;
        spell(out, is_xml ? format->value_open : "{text:" RF_GEMMA_QUOTE, "text", is_full);
        rf_buf_put(out, value);
        spell(out, is_xml ? format->value_close : RF_GEMMA_QUOTE "}", "", is_full);
    }
    spell(out, format->call_close, "edit", is_full);
}

/* A raw value that has one of the format's own tags is ambiguous. */
static bool can_spell(const rf_call_format *format, rf_str value)
{
    if (format->arguments == RF_ARGUMENTS_JSON)
        return true;
    if (format->arguments == RF_ARGUMENTS_GEMMA)
        return rf_str_find(value, RF_STR("<|\"|"), 0) == RF_NOT_FOUND;
    rf_str open_tag = {format->value_open, strcspn(format->value_open, RF_SPELL_NAME)};
    return rf_str_find(value, open_tag, 0) == RF_NOT_FOUND && rf_str_find(value, RF_STR("</"), 0) == RF_NOT_FOUND;
}

/* Calls that are spelled as the format's row says give back their argument, and nothing else. */
static void check_round_trip(const rf_call_format *format, json_t *tools, rf_str value, bool is_full)
{
    json_t *arguments = json_pack("{s:o}", "text", rf_json_string(value));
    rf_reply_rules rules = {{format, .reasoning_format = rf_reasoning_format_find(rf_cstr(format->name))},
                            .tools = tools};
    if (rf_reply_has_headers(&rules.format))
        rules.format.reasoning = RF_REASONING_POSSIBLE;
    int n_calls = format->separator ? 2 : 1;
    rf_buf reply = {0};
    for (int i = 0; i < n_calls; i++) {
        spell(&reply, i ? format->separator : format->list_open, "", is_full);
        spell_call(&reply, format, arguments, is_full);
    }
    spell(&reply, format->list_close, "", is_full);

    rf_buf all = parse(&rules, rf_buf_str(&reply), false, 7);
    rf_str parts = rf_buf_str(&all);
    parts = rf_fuzz_field(&parts, '\xFF');
    assert(rf_fuzz_byte(&parts) == FIRST_MARK + RF_REPLY_CALL);
    for (int i = 0; i < n_calls; i++) {
        assert(rf_str_is(rf_fuzz_field(&parts, (char)(FIRST_MARK + RF_REPLY_ARGUMENTS)), "edit"));
        json_t *got = rf_json_parse(rf_fuzz_field(&parts, (char)(FIRST_MARK + RF_REPLY_CALL)), &(rf_error){0});
        assert(json_equal(got, arguments));
        json_decref(got);
    }
    assert(!parts.n);
    rf_buf_free(&all);
    rf_buf_free(&reply);
    json_decref(arguments);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    static json_t *tools, *strict_tools;
    strict_tools = strict_tools ? strict_tools : json_pack("{s:b}", "edit", true);
    tools = tools ? tools : rf_json_parse(rf_cstr(tools_text), &(rf_error){0});
    assert(tools && strict_tools);
    rf_str input = {(const char *)bytes, n_bytes}, stops[4];
    size_t row = rf_fuzz_byte(&input) % (rf_n_call_formats + 1); /* 0: no calls */
    unsigned form = rf_fuzz_byte(&input), flags = rf_fuzz_byte(&input);
    rf_reply_format format = {.calls = row ? &rf_call_formats[row - 1] : NULL, .reasoning = form % 3};
    if (format.calls || format.reasoning)
        format.reasoning_format = &rf_reasoning_formats[form / 3 % rf_n_reasoning_formats];
    rf_reply_rules rules = {.format = format,
                            .tools = tools,
                            .strict_tools = flags & 16 ? strict_tools : NULL,
                            .must_call = flags & 32,
                            .single_call = flags & 1,
                            .schema = flags & 2 ? json_true() : NULL,
                            .stops = stops};
    for (rf_str line = rf_fuzz_field(&input, '\n'); line.n && rules.n_stops < (int)RF_COUNT(stops);) {
        stops[rules.n_stops] = rf_fuzz_field(&line, ',');
        rules.n_stops += stops[rules.n_stops].n > 0;
    }

    rf_buf whole = parse(&rules, input, flags & 4, 0), pieces = parse(&rules, input, flags & 4, flags & 8 ? 1 : 7);
    assert(rf_str_equal(rf_buf_str(&whole), rf_buf_str(&pieces)));
    rf_buf_free(&whole);
    rf_buf_free(&pieces);
    rf_str value = rf_str_slice(input, 0, rf_utf8_valid_prefix(input));
    if (row && flags & 64 && can_spell(format.calls, value))
        check_round_trip(format.calls, tools, value, flags & 128);
    return 0;
}
