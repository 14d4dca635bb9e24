/* terminal.c: the console edits lines and keeps their history by itself. */
#include "os/terminal.h"

#include <wchar.h>

#include "base/macros.h"
#include "os/env.h"
#include "os/file.h"
#include "os/windows/win32.h"

enum { CTRL_D = 4, CTRL_Z = 26, CHUNK_UNITS = 8192 };

struct rf_line_editor {
    HANDLE console;
    DWORD old_mode;
};

/* The mode is shared with other programs, and one may have left it raw. */
rf_line_editor *rf_line_editor_open(rf_error *err)
{
    const DWORD cooked = ENABLE_LINE_INPUT | ENABLE_ECHO_INPUT | ENABLE_PROCESSED_INPUT;
    rf_line_editor *editor = rf_alloc(1, sizeof *editor, err);
    if (!editor)
        return NULL;
    editor->console = GetStdHandle(STD_INPUT_HANDLE);
    GetConsoleMode(editor->console, &editor->old_mode);
    SetConsoleMode(editor->console, (editor->old_mode | cooked) & ~ENABLE_VIRTUAL_TERMINAL_INPUT);
    return editor;
}

void rf_line_editor_close(rf_line_editor *editor)
{
    if (editor)
        SetConsoleMode(editor->console, editor->old_mode);
    free(editor);
}

/* Text that is already waiting when a line ends was pasted with that line. */
static bool has_more_text(HANDLE console)
{
    INPUT_RECORD events[32];
    DWORD n = 0;
    PeekConsoleInputW(console, events, RF_COUNT(events), &n);
    for (DWORD i = 0; i < n; i++) {
        const KEY_EVENT_RECORD *key = &events[i].Event.KeyEvent;
        if (events[i].EventType == KEY_EVENT && key->bKeyDown && key->uChar.UnicodeChar)
            return true;
    }
    return false;
}

/* Ctrl-C ends the read with no text. Wine lets the read go on. */
static rf_typed read_text(HANDLE console, rf_buf *text)
{
    CONSOLE_READCONSOLE_CONTROL control = {sizeof control, .dwCtrlWakeupMask = 1 << CTRL_D};
    for (;;) {
        wchar_t chunk[CHUNK_UNITS];
        DWORD n;
        if (!ReadConsoleW(console, chunk, CHUNK_UNITS, &n, &control))
            return GetLastError() == ERROR_OPERATION_ABORTED ? RF_TYPED_INTERRUPT : RF_TYPED_END;
        if (!n)
            return RF_TYPED_INTERRUPT;
        if (!text->n && (chunk[0] == CTRL_D || chunk[0] == CTRL_Z))
            return RF_TYPED_END;
        bool ends_line = chunk[n - 1] == L'\n';
        size_t n_kept = 0;
        for (DWORD i = 0; i < n; i++)
            if (chunk[i] != L'\r' && chunk[i] != CTRL_D)
                chunk[n_kept++] = chunk[i];
        rf_buf_put_wide(text, chunk, n_kept);
        if (ends_line && !has_more_text(console))
            return RF_TYPED_LINE;
    }
}

rf_typed rf_line_editor_read(rf_line_editor *editor, rf_buf *line)
{
    rf_buf text = {0};
    fputs("> ", stderr);
    fflush(stderr);
    rf_typed typed = read_text(editor->console, &text);
    if (typed == RF_TYPED_LINE)
        rf_buf_put(line, rf_str_trim(rf_buf_str(&text)));
    else
        fputc('\n', stderr);
    if (text.failure)
        line->failure = text.failure;
    rf_buf_free(&text);
    return typed;
}

/* A pattern that matches nothing stays as it is. */
static bool expand_word(rf_names *words, const char *word)
{
    rf_path path, folder;
    rf_error ignored;
    bool in_home = word[0] == '~' && (!word[1] || rf_is_path_separator(word[1])) && rf_home_folder();
    if (!rf_path_format(&path, &ignored, "%s%s", in_home ? rf_home_folder() : "", word + in_home))
        return false;
    const char *name = rf_path_name(path.text);
    size_t n_before = words->n;
    if (strpbrk(name, "*?")) {
        bool has_folder = name > path.text;
        rf_path_format(&folder, &ignored, "%.*s", has_folder ? (int)(name - path.text - 1) : 1,
                       has_folder ? path.text : ".");
        if (!rf_folder_glob(words, folder.text, name, &ignored))
            return false;
    }
    return words->n > n_before || rf_names_add(words, path.text, &ignored);
}

/* Only double quotes are special, since a backslash is part of a path. */
bool rf_expand_words(rf_names *words, const char *text)
{
    bool ok = true, is_quoted = false;
    for (const char *at = text + strspn(text, " \t"); ok && *at; at += strspn(at, " \t")) {
        rf_buf word = {0};
        for (; *at && (is_quoted || !strchr(" \t", *at)); at++) {
            if (*at == '"')
                is_quoted = !is_quoted;
            else
                rf_buf_putc(&word, *at);
        }
        ok = !is_quoted && !word.failure && expand_word(words, word.p ? word.p : "");
        rf_buf_free(&word);
    }
    return ok;
}
