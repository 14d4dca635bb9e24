#include "os/terminal.h"

#include <errno.h>
#include <histedit.h>
#include <locale.h>
#include <wchar.h>
#include <wordexp.h>

#include "base/macros.h"
#include "base/memory.h"
#include "base/utf8.h"

enum { HISTORY_LINES = 1000 };

/* Bracketed paste: while it is on, the terminal wraps pasted text in PASTE_START and PASTE_END. */
#define BRACKETED_PASTE_ON "\033[?2004h"
#define BRACKETED_PASTE_OFF "\033[?2004l"
#define PASTE_START "\033[200~"
#define PASTE_END L"\033[201~"

struct rf_line_editor {
    EditLine *line;
    History *history;
};

static char *prompt(EditLine *line)
{
    (void)line;
    return "> ";
}

static unsigned char insert_paste(EditLine *line, int key)
{
    (void)key;
    const size_t n_end = wcslen(PASTE_END);
    size_t n_matched = 0;
    wchar_t c, skipped = 0; /* the second half of a CR LF pair, which libedit may deliver as LF CR */
    while (n_matched < n_end && el_wgetc(line, &c) == 1) {
        if (c == PASTE_END[n_matched])
            n_matched++;
        else
            n_matched = c == PASTE_END[0] ? 1 : 0;
        if (c == skipped) {
            skipped = 0;
            continue;
        }
        bool is_line_break = c == L'\r' || c == L'\n';
        el_winsertstr(line, (wchar_t[]){is_line_break ? L'\n' : c, 0});
        skipped = 0;
        if (is_line_break)
            skipped = c == L'\r' ? L'\n' : L'\r';
    }
    el_deletestr(line, (int)n_matched);
    return CC_REFRESH;
}

static void set_up(rf_line_editor *editor)
{
    EditLine *line = editor->line;
    history(editor->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    history(editor->history, &(HistEvent){0}, H_SETUNIQUE, 1);
    el_set(line, EL_HIST, history, editor->history);
    el_set(line, EL_PROMPT, prompt);
    el_set(line, EL_EDITOR, "emacs");
    el_set(line, EL_SIGNAL, 1);
    el_set(line, EL_ADDFN, "riffle-paste", "Insert pasted text", insert_paste);
    el_set(line, EL_ADDFN, "riffle-complete", "Complete a file's name", _el_fn_complete);
    static const char *const bindings[][2] = {
        {PASTE_START, "riffle-paste"}, {"^I", "riffle-complete"},          {"^R", "em-inc-search-prev"},
        {"^W", "ed-delete-prev-word"}, {"\033[3~", "ed-delete-next-char"}, {"\033[1;5C", "em-next-word"},
        {"\033[1;5D", "ed-prev-word"},
    };
    for (size_t i = 0; i < RF_COUNT(bindings); i++)
        el_set(line, EL_BIND, bindings[i][0], bindings[i][1], NULL);
    el_source(line, NULL); /* ~/.editrc */
}

rf_line_editor *rf_line_editor_open(rf_error *err)
{
    rf_line_editor *editor = rf_alloc(1, sizeof *editor, err);
    if (!editor)
        return NULL;
    /* Answers are UTF-8 in any locale, and in "C" libedit would drop all but ASCII. */
    if (!setlocale(LC_CTYPE, "C.UTF-8") && !setlocale(LC_CTYPE, "en_US.UTF-8"))
        setlocale(LC_CTYPE, "");
    editor->history = history_init();
    if (editor->history)
        editor->line = el_init("riffle", stdin, stderr, stderr);
    if (editor->line) {
        set_up(editor);
        return editor;
    }
    rf_line_editor_close(editor);
    (void)rf_fail_memory(err);
    return NULL;
}

void rf_line_editor_close(rf_line_editor *editor)
{
    if (!editor)
        return;
    if (editor->line)
        el_end(editor->line);
    if (editor->history)
        history_end(editor->history);
    free(editor);
}

rf_typed rf_line_editor_read(rf_line_editor *editor, rf_buf *line)
{
    int n;
    fputs(BRACKETED_PASTE_ON, stderr);
    const char *text = el_gets(editor->line, &n);
    bool is_interrupted = !text && n < 0 && errno == EINTR;
    fputs(text ? BRACKETED_PASTE_OFF : BRACKETED_PASTE_OFF "\n", stderr);
    if (!text)
        return is_interrupted ? RF_TYPED_INTERRUPT : RF_TYPED_END;
    rf_utf8_repair(line, rf_str_trim(rf_cstr(text)));
    if (line->n)
        history(editor->history, &(HistEvent){0}, H_ENTER, line->p);
    return RF_TYPED_LINE;
}

bool rf_expand_words(rf_names *words, const char *text)
{
    wordexp_t expanded;
    if (wordexp(text, &expanded, WRDE_NOCMD) != 0)
        return false;
    bool ok = true;
    for (size_t i = 0; ok && i < expanded.we_wordc; i++)
        ok = rf_names_add(words, expanded.we_wordv[i], &(rf_error){0});
    wordfree(&expanded);
    return ok;
}
