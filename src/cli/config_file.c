#include "cli/config_file.h"

#include <ctype.h>

#include "base/document.h"
#include "base/json.h"
#include "base/utf8.h"
#include "base/white_space.h"

static bool is_comment(rf_str text)
{
    return text.n && (text.p[0] == '#' || text.p[0] == ';');
}

static bool parse_section(rf_config_line *line, rf_str text, rf_arena *arena, rf_error *err)
{
    const char *end = memrchr(text.p, ']', text.n);
    rf_str rest = rf_trim_white_space(rf_str_from(text, end ? end + 1 - text.p : 0));
    if (!end || (rest.n && !is_comment(rest)))
        return rf_fail(err, RF_ERR_INPUT, "this is not a section; write it as [MODEL], on a line of its own");
    rf_str name = rf_trim_white_space(rf_str_slice(text, 1, end - text.p));
    if (name.n >= 2 && name.p[0] == '"' && name.p[name.n - 1] == '"')
        name = rf_str_slice(name, 1, name.n - 1);
    if (!name.n)
        return rf_fail(err, RF_ERR_INPUT, "the section has no name; write a model's name between the brackets");
    line->is_section = true;
    line->name = rf_arena_copy(arena, name, err).p;
    return line->name != NULL;
}

/* The length of the quoted string that begins `text`, with its quotes; 0 if it is not closed. */
static size_t quoted_length(rf_str text)
{
    for (size_t i = 1; i < text.n; i++) {
        if (text.p[i] == text.p[0])
            return i + 1;
        i += text.p[0] == '"' && text.p[i] == '\\';
    }
    return 0;
}

static bool unescape(const char **value, rf_str quoted, rf_arena *arena, rf_error *err)
{
    json_error_t why;
    json_t *string = json_loadb(quoted.p, quoted.n, JSON_DECODE_ANY, &why);
    if (!string)
        return rf_fail(err, RF_ERR_INPUT,
                       "the value in double quotes is not a JSON string; double each backslash, or "
                       "leave out the quotes");
    *value = rf_arena_copy(arena, rf_json_str(string), err).p;
    json_decref(string);
    return *value != NULL;
}

/* A # in a value could be a comment or part of a prompt or a key, so the user must say which. */
static bool parse_value(const char **value, rf_str text, rf_arena *arena, rf_error *err)
{
    bool is_quoted = text.n && (text.p[0] == '"' || text.p[0] == '\'');
    if (is_quoted) {
        size_t n = quoted_length(text);
        rf_str rest = rf_trim_white_space(rf_str_from(text, n));
        if (!n || (rest.n && !is_comment(rest)))
            return rf_fail(err, RF_ERR_INPUT,
                           "the value begins with a quote and does not end with it; quote all of it");
        if (text.p[0] == '"')
            return unescape(value, rf_str_slice(text, 0, n), arena, err);
        text = rf_str_slice(text, 1, n - 1);
    }
    bool follows_space = true;
    for (size_t i = 0; !is_quoted && i < text.n; follows_space = rf_is_white_space(rf_utf8_next(text, &i)))
        if (follows_space && is_comment(rf_str_from(text, i)))
            return rf_fail(err, RF_ERR_INPUT,
                           "a comment needs a line of its own; if the %c is part of the value, put "
                           "the value in quotes",
                           text.p[i]);
    *value = rf_arena_copy(arena, text, err).p;
    return *value != NULL;
}

static bool parse_setting(rf_config_line *line, rf_str text, rf_arena *arena, rf_error *err)
{
    const char *equals = memchr(text.p, '=', text.n);
    rf_str name = rf_trim_white_space(rf_str_slice(text, 0, equals ? (size_t)(equals - text.p) : text.n));
    while (name.n && name.p[0] == '-')
        name = rf_str_from(name, 1);
    char *copy = rf_arena_alloc(arena, name.n + 1, 1, err);
    if (!copy)
        return false;
    bool is_name = name.n > 0;
    for (size_t i = 0; i < name.n; i++) {
        copy[i] = name.p[i] == '_' ? '-' : (char)tolower((unsigned char)name.p[i]);
        is_name &= copy[i] == '-' || isalnum((unsigned char)copy[i]);
    }
    if (!is_name)
        return rf_fail(err, RF_ERR_INPUT, "this is not a setting; write it as NAME = VALUE, such as context = 8192");
    line->name = copy;
    return !equals ||
           parse_value(&line->value, rf_trim_white_space(rf_str_from(text, equals + 1 - text.p)), arena, err);
}

static bool parse_line(rf_config_lines *lines, int number, rf_str text, rf_arena *arena, rf_error *err)
{
    if (!text.n || is_comment(text))
        return true;
    if (memchr(text.p, '\0', text.n))
        return rf_fail(err, RF_ERR_INPUT, "the line has a NUL in it; save the file as UTF-8 text");
    rf_config_line line = {.line = number};
    bool ok = text.p[0] == '[' ? parse_section(&line, text, arena, err) : parse_setting(&line, text, arena, err);
    return ok && rf_array_push(lines, line, err);
}

bool rf_config_file_parse(rf_config_lines *lines, rf_str bytes, const char *path, rf_arena *arena, rf_error *err)
{
    rf_buf decoded = {0};
    bool ok = !bytes.n || (rf_document_decode(&decoded, bytes, path, err) && rf_buf_check(&decoded, err));
    rf_str rest = rf_buf_str(&decoded);
    for (int number = 1; ok && rest.n; number++) {
        const char *end = memchr(rest.p, '\n', rest.n);
        size_t n = end ? (size_t)(end + 1 - rest.p) : rest.n;
        ok = parse_line(lines, number, rf_trim_white_space(rf_str_slice(rest, 0, n)), arena, err) ||
             rf_fail_in(err, "%s:%d", path, number);
        rest = rf_str_from(rest, n);
    }
    rf_buf_free(&decoded);
    return ok;
}
