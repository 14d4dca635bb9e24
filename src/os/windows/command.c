#include "os/windows/command.h"

#include <errno.h>

#include "base/macros.h"
#include "os/env.h"
#include "os/file.h"

/* The Store installs a program as an alias, which can be run but not opened. */
static bool is_program(const char *path)
{
    rf_wide_path wide;
    DWORD attributes = rf_wide_path_of(&wide, path) ? GetFileAttributesW(wide.text) : INVALID_FILE_ATTRIBUTES;
    return attributes != INVALID_FILE_ATTRIBUTES && !(attributes & FILE_ATTRIBUTE_DIRECTORY);
}

static bool find_with_extension(rf_path *path, rf_str folder, const char *name)
{
    static const char *const extensions[] = {".exe", ".cmd", ".bat"};
    for (size_t i = 0; i < RF_COUNT(extensions); i++) {
        const char *extension = rf_str_ends(rf_cstr(name), extensions[i]) ? "" : extensions[i];
        if (rf_path_format(path, &(rf_error){0}, "%.*s%s%s%s", RF_STR_ARG(folder), folder.n ? "\\" : "", name,
                           extension) &&
            is_program(path->text))
            return true;
    }
    return false;
}

static bool find_program(rf_path *path, const char *name)
{
    if (rf_path_is_absolute(name))
        return find_with_extension(path, (rf_str){0}, name);
    for (const char *at = rf_env("PATH"); at && *at; at += strspn(at, ";")) {
        rf_str folder = {at, strcspn(at, ";")};
        at += folder.n;
        if (folder.n >= 2 && folder.p[0] == '"')
            folder = rf_str_slice(folder, 1, folder.n - 1);
        if (folder.n && find_with_extension(path, folder, name))
            return true;
    }
    return false;
}

/* Quotes as the C library parses: backslashes are doubled only before a quote. For cmd.exe a quote is doubled instead
 * of escaped, so that & and | stay quoted, and a percent sign is followed by an empty expansion, which keeps it from
 * beginning a variable's name. */
static void put_quoted(rf_buf *line, const char *argument, bool is_for_batch)
{
    rf_buf_putc(line, '"');
    for (const char *at = argument;; at++) {
        size_t n_backslashes = strspn(at, "\\");
        at += n_backslashes;
        for (size_t i = 0; i < n_backslashes * (*at == '"' || !*at ? 2 : 1); i++)
            rf_buf_putc(line, '\\');
        if (!*at)
            break;
        if (*at == '"')
            rf_buf_putc(line, is_for_batch ? '"' : '\\');
        if (*at == '%' && is_for_batch)
            rf_buf_puts(line, "%%cd:~,");
        rf_buf_putc(line, *at);
    }
    rf_buf_putc(line, '"');
}

int rf_command_line_make(rf_command_line *command, const char *const *arguments)
{
    rf_path program;
    command->line = NULL;
    if (!find_program(&program, arguments[0]))
        return ENOENT;
    bool is_batch = !rf_str_ends(rf_cstr(program.text), ".exe");
    for (size_t i = 1; is_batch && arguments[i]; i++)
        if (strpbrk(arguments[i], "\r\n"))
            return EINVAL;
    if (is_batch) {
        UINT n = GetSystemDirectoryW(command->program.text, MAX_PATH);
        wcscpy(command->program.text + n, L"\\cmd.exe");
    } else if (!rf_wide_path_of(&command->program, program.text)) {
        return errno;
    }

    rf_buf line = {0};
    rf_buf_puts(&line, is_batch ? "cmd.exe /e:on /v:off /d /s /c \"" : "");
    for (size_t i = 0; arguments[i]; i++) {
        rf_buf_puts(&line, i ? " " : "");
        put_quoted(&line, i ? arguments[i] : program.text, is_batch);
    }
    rf_buf_puts(&line, is_batch ? "\"" : "");
    command->line = line.failure ? NULL : rf_wide_new(rf_buf_str(&line));
    rf_buf_free(&line);
    return command->line ? 0 : ENOMEM;
}
