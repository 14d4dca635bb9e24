/* The config file. Input: the file. Its lines, written out again, read the same, and its settings do what flags do. */
#include "base/json.h"
#include "base/macros.h"
#include "cli/settings.h"
#include "fuzz.h"

#define CONFIG_PATH "/no/such/config.ini"

enum { MAX_FLAGS = 32 };

static rf_str config_text;

/* The file may name any other, so none is opened.
 * NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chose these names */
bool __wrap_rf_file_read(const char *path, rf_buf *out, rf_error *err)
{
    rf_buf_put(out, strcmp(path, CONFIG_PATH) == 0 ? config_text : RF_STR("root ::= \"a\"\n"));
    return rf_buf_check(out, err);
}

bool __wrap_rf_is_draft_head(const char *name)
{
    return strstr(name, "dflash") != NULL;
}

bool __wrap_rf_env_set(const char *name, const char *value, rf_error *err)
{
    (void)name, (void)value, (void)err;
    return true;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void write_setting(rf_buf *out, const rf_config_line *line)
{
    rf_buf_puts(out, line->name);
    if (line->value) {
        json_t *value = rf_json_string(rf_cstr(line->value));
        rf_buf_puts(out, " = ");
        char *quoted = json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
        rf_buf_puts(out, quoted);
        free(quoted);
        json_decref(value);
    }
    rf_buf_putc(out, '\n');
}

static void check_round_trip(const rf_config_line *line, rf_arena *arena)
{
    rf_buf text = {0};
    rf_config_lines again = {0};
    write_setting(&text, line);
    bool ok = rf_config_file_parse(&again, rf_buf_str(&text), "again", arena, &(rf_error){0});
    assert(ok && again.n == 1 && !strcmp(again.items->name, line->name));
    assert(!line->value ? !again.items->value : !strcmp(again.items->value, line->value));
    free(again.items);
    rf_buf_free(&text);
}

/* The line as a flag of `serve`. NULL if it has no such form, or if that would be a path from another folder. */
static char *as_flag(const rf_config_line *line, rf_arena *arena)
{
    rf_error err;
    rf_buf flag = {0};
    rf_buf_printf(&flag, "--%s", line->name);
    const rf_option *option = line->is_section ? NULL : rf_option_find(RF_SERVE, rf_buf_str(&flag), &err);
    bool is_path = option && option->value && strstr("MODEL FILE FOLDER", option->value);
    bool has_form = option && !is_path && (option->kind == RF_OPT_SWITCH) == !line->value;
    if (line->value)
        rf_buf_printf(&flag, "=%s", line->value);
    char *copy = has_form ? (char *)rf_arena_copy(arena, rf_buf_str(&flag), &err).p : NULL;
    rf_buf_free(&flag);
    return copy;
}

static void check_same_value(const rf_option *option, const char *a, const char *b)
{
    static const size_t sizes[RF_OPT_IGNORED + 1] = {
        [RF_OPT_SWITCH] = sizeof(bool),  [RF_OPT_INT] = sizeof(int),        [RF_OPT_REAL] = sizeof(double),
        [RF_OPT_BYTES] = sizeof(size_t), [RF_OPT_SECONDS] = sizeof(double), [RF_OPT_CHOICE] = sizeof(int)};
    assert(memcmp(a, b, sizes[option->kind]) == 0);
    if (option->kind == RF_OPT_TEXT && option->offset != offsetof(rf_config, config_path))
        assert(rf_str_equal(rf_cstr(*(const char *const *)a), rf_cstr(*(const char *const *)b)));
    if (option->kind == RF_OPT_LIST)
        assert(((const rf_words *)a)->n == ((const rf_words *)b)->n);
}

static void check_against_flags(const rf_config *from_file, const rf_config_lines *lines, rf_arena *arena)
{
    char *flags[1 + MAX_FLAGS] = {"--config=none"};
    for (size_t i = 0; i < lines->n; i++)
        if (i == MAX_FLAGS || !(flags[1 + i] = as_flag(&lines->items[i], arena)))
            return;
    rf_config from_flags;
    assert(rf_options_parse(&from_flags, RF_SERVE, 1 + (int)lines->n, flags, &(rf_error){0}));
    for (const rf_option *option = rf_options; option < rf_options + rf_n_options; option++)
        check_same_value(option, (const char *)from_file + option->offset, (const char *)&from_flags + option->offset);
    rf_config_free(&from_flags);
}

static void check_meaning(const rf_config_lines *lines, unsigned command, rf_arena *arena)
{
    rf_error err = {0};
    rf_config config;
    char *flags[] = {"--config=" CONFIG_PATH, "--context=512"};
    bool ok = rf_options_parse(&config, command, command == RF_SERVE ? 1 : 2, flags, &err);
    assert(ok || (err.code != RF_OK && err.code != RF_ERR_MEMORY && *err.message));
    if (ok && command == RF_SERVE)
        check_against_flags(&config, lines, arena);
    for (size_t i = 0; ok && command != RF_SERVE && i < config.sections.n; i++)
        assert(config.sections.items[i]->config.engine.n_context == 512); /* a flag overrides every section */
    rf_config_free(&config);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    rf_config_lines lines = {0};
    rf_arena arena = {0};
    rf_error err = {0};
    config_text = (rf_str){(const char *)bytes, n_bytes};
    bool ok = rf_config_file_parse(&lines, config_text, "config.ini", &arena, &err);
    assert(ok || (err.code && strstr(err.message, "config.ini")));
    for (size_t i = 0; i < lines.n; i++) {
        const rf_config_line *line = &lines.items[i];
        assert(*line->name && line->line > (i ? line[-1].line : 0) && !(line->is_section && line->value));
        if (!line->is_section && *line->name != '-')
            check_round_trip(line, &arena);
    }
    if (ok)
        check_meaning(&lines, n_bytes % 4 ? RF_SERVE : RF_CHAT, &arena);
    free(lines.items);
    rf_arena_free(&arena);
    return 0;
}
