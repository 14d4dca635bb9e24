/* help.c: formats the table of options for --help and the man page. */
#include "cli/options.h"

enum { INDENT = 6, COLUMNS = 100 };

/* A choice with the value of the one before it is an alias, and is not listed. */
void rf_option_choices_list(rf_buf *out, const rf_option_choice *choices)
{
    for (const rf_option_choice *choice = choices; choice->name; choice++)
        if (choice == choices || choice->value != choice[-1].value)
            rf_buf_printf(out, "%s%s", choice == choices ? "" : " | ", choice->name);
}

void rf_option_spell(rf_buf *out, const rf_option *option)
{
    for (const char *c = option->spellings; *c; c++)
        rf_buf_put(out, *c == ' ' ? RF_STR(", ") : (rf_str){c, 1});
    if (option->value)
        rf_buf_putc(out, ' ');
    if (option->kind == RF_OPT_CHOICE)
        rf_option_choices_list(out, option->choices);
    else
        rf_buf_puts(out, option->value);
}

void rf_option_explain(rf_buf *out, const rf_option *option)
{
    rf_buf_puts(out, option->help);
    if (option->initial)
        rf_buf_printf(out, " Default: %s.", option->initial);
}

static void print_wrapped(FILE *out, const char *text)
{
    int column = 0;
    while (*text) {
        int length = (int)strcspn(text, " ");
        if (column == 0 || column + length > COLUMNS) {
            fprintf(out, "\n%*s", INDENT - 1, "");
            column = INDENT;
        }
        fprintf(out, " %.*s", length, text);
        column += length + 1;
        text += length;
        if (*text == ' ')
            text++;
    }
    fputc('\n', out);
}

void rf_options_help(FILE *out, unsigned command)
{
    const char *unprinted_heading = NULL;
    for (const rf_option *option = rf_options; option < rf_options + rf_n_options; option++) {
        if (option->heading)
            unprinted_heading = option->heading;
        if (!(option->commands & command) || option->remedy)
            continue;
        if (unprinted_heading)
            fprintf(out, "\n%s:\n", unprinted_heading);
        unprinted_heading = NULL;
        rf_buf spellings = {0}, meaning = {0};
        rf_option_spell(&spellings, option);
        rf_option_explain(&meaning, option);
        fprintf(out, "  %s", rf_buf_str(&spellings).p);
        print_wrapped(out, rf_buf_str(&meaning).p);
        rf_buf_free(&spellings);
        rf_buf_free(&meaning);
    }
}
