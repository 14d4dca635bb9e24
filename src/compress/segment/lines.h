/* lines.h: what a line of text looks like. These are heuristics, and take linear time. */
#pragma once

#include <stdint.h>

#include "base/str.h"

/* The line that starts at `at`, with its newline. Empty at the end of the text. */
rf_str rf_line_at(rf_str text, size_t at);

/* The same for a row of a table, where a quoted field may run over a few lines. */
rf_str rf_row_at(rf_str text, size_t at);

bool rf_line_blank(rf_str line);
size_t rf_line_indent(rf_str line); /* in bytes */

bool rf_line_is_prose(rf_str line); /* whole sentences */
bool rf_line_is_code(rf_str line);
bool rf_line_is_comment(rf_str line); /* or a decorator: it belongs to the code below it */
bool rf_line_is_log(rf_str line);
bool rf_line_is_list_item(rf_str line);
bool rf_line_is_rule(rf_str line);    /* ----, ====, or the |---|---| under a table's header */
bool rf_line_names_file(rf_str line); /* ==> a.c <==, // File: a.c, <file path="a.c">, or a bare path */
bool rf_line_ends_sentence(rf_str line);

/* The ``` or ~~~ that the line begins with, or an empty string. */
rf_str rf_line_fence(rf_str line);

/* 1 to 6 for `# Heading` and `= Heading =`, and otherwise 0. */
int rf_line_heading_level(rf_str line);

/* These judge the lines from `at` on. */
bool rf_lines_are_code(rf_str text, size_t at);
bool rf_lines_are_json(rf_str text, size_t at);
bool rf_lines_head_diff(rf_str text, size_t at);

typedef struct {
    bool found;
    char separator; /* 0 if a rule under the header shows it to be a table */
    bool spaced;    /* a space may follow the separator */
    int n_separators;
} rf_table;

/* The table whose header is the line at `at`. */
rf_table rf_table_at(rf_str text, size_t at);
bool rf_row_fits(rf_table table, rf_str row); /* it has as many fields as the header */

/* Whether the character's script puts no spaces between words: Chinese, Japanese, Thai and their like. */
bool rf_script_unspaced(int32_t code_point);

static inline bool rf_is_digit(char c)
{
    return c >= '0' && c <= '9';
}

static inline bool rf_is_lower(char c)
{
    return c >= 'a' && c <= 'z';
}

static inline bool rf_is_letter(char c) /* any byte of a character beyond ASCII counts */
{
    return rf_is_lower((char)(c | 0x20)) || (c & 0x80);
}

static inline bool rf_is_name_byte(char c) /* of a name in code */
{
    return rf_is_letter(c) || rf_is_digit(c) || c == '_';
}

static inline bool rf_is_one_of(char c, const char *set)
{
    return c && strchr(set, c);
}

static inline bool rf_same_word(rf_str a, rf_str b) /* whatever the case of its ASCII letters */
{
    return a.n == b.n && (a.n == 0 || strncasecmp(a.p, b.p, a.n) == 0);
}

bool rf_has_phrase(rf_str text, rf_str word); /* likewise, anywhere in the text */
