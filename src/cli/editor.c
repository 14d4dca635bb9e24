#include "cli/editor.h"

#include "cli/lines.h"
#include "os/io.h"

struct rf_editor {
    rf_line_editor *terminal; /* or NULL */
    rf_lines plain;           /* used without a terminal */
};

rf_editor *rf_editor_open(const char *encoding, rf_error *err)
{
    rf_editor *editor = rf_alloc(1, sizeof *editor, err);
    if (!editor)
        return NULL;
    editor->plain = (rf_lines){RF_STDIN, .name = "standard input", .encoding = encoding};
    if (!rf_io_is_terminal(RF_STDIN) || !rf_io_is_terminal(RF_STDERR))
        return editor;
    editor->terminal = rf_line_editor_open(err);
    if (editor->terminal)
        return editor;
    free(editor);
    return NULL;
}

void rf_editor_close(rf_editor *editor)
{
    if (!editor)
        return;
    rf_line_editor_close(editor->terminal);
    rf_lines_free(&editor->plain);
    free(editor);
}

static rf_typed read_piped_line(rf_lines *lines, rf_buf *line, rf_error *err)
{
    rf_buf text = {0};
    rf_line_status status = rf_lines_next(lines, &text, err);
    rf_buf_put(line, rf_str_trim(rf_buf_str(&text)));
    rf_buf_free(&text);
    if (status == RF_LINE_READ)
        return RF_TYPED_LINE;
    if (status == RF_LINES_ENDED)
        return RF_TYPED_END;
    return err->code == RF_ERR_CANCELLED ? RF_TYPED_INTERRUPT : RF_TYPED_FAILURE;
}

rf_typed rf_editor_read(rf_editor *editor, rf_buf *line, rf_error *err)
{
    rf_buf_truncate(line, 0);
    return editor->terminal ? rf_line_editor_read(editor->terminal, line) : read_piped_line(&editor->plain, line, err);
}
