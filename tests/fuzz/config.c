/* The config file's syntax. Input: the file. What is read from it, written out again, must read the same. */
#include "base/json.h"
#include "cli/config_file.h"
#include "fuzz.h"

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

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    rf_config_lines lines = {0};
    rf_arena arena = {0};
    rf_error err = {0};
    bool ok = rf_config_file_parse(&lines, (rf_str){(const char *)bytes, n_bytes}, "config.ini", &arena, &err);
    assert(ok || (err.code && strstr(err.message, "config.ini")));
    for (size_t i = 0; i < lines.n; i++) {
        const rf_config_line *line = &lines.items[i];
        assert(*line->name && line->line > (i ? line[-1].line : 0) && !(line->is_section && line->value));
        if (!line->is_section && *line->name != '-')
            check_round_trip(line, &arena);
    }
    free(lines.items);
    rf_arena_free(&arena);
    return 0;
}
