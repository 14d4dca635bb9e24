/* lexer.c: splits a template into tokens, and applies the white space rules: "-" and "+" on a tag, trim_blocks and
 * lstrip_blocks. */
#include <ctype.h>
#include <errno.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "base/white_space.h"
#include "chat/jinja/builtins.h"
#include "chat/jinja/syntax.h"

typedef struct {
    rfj_run *run;
    rf_str source; /* followed by a NUL */
    size_t at;
    const rfj_token **tail;
} lexer;

static rf_str rest(const lexer *l)
{
    return (rf_str){l->source.p + l->at, l->source.n - l->at};
}

static void advance(lexer *l, size_t n)
{
    for (; n > 0; n--)
        l->run->line += l->source.p[l->at++] == '\n';
}

static bool skip(lexer *l, const char *text)
{
    if (!rf_str_starts(rest(l), text))
        return false;
    advance(l, strlen(text));
    return true;
}

static void skip_space(lexer *l)
{
    advance(l, rest(l).n - rfj_strip((rfj_text){.s = rest(l)}, NULL, RFJ_LEFT).s.n);
}

/* Makes a token of the next `n` bytes. */
static void emit(lexer *l, rfj_token_kind kind, size_t n, rfj_value value)
{
    rfj_token *token = rfj_alloc(l->run, 1, sizeof *token);
    if (!token)
        return;
    *token = (rfj_token){kind, l->run->line, rf_str_slice(rest(l), 0, n), value, token};
    *l->tail = token;
    l->tail = &token->next;
    advance(l, n);
}

/* The number of hex digits in the escapes \x, \u and \U; 0 for any other letter. */
static size_t count_hex_digits(char letter)
{
    switch (letter) {
    case 'x':
        return 2;
    case 'u':
        return 4;
    case 'U':
        return 8;
    default:
        return 0;
    }
}

/* Decodes the escape that follows a backslash, and returns how many bytes of it were consumed. */
static size_t put_escape(rf_buf *out, const char *escape)
{
    static const char letters[] = "abfnrtv0\\'\"", meanings[] = "\a\b\f\n\r\t\v\0\\'\"";
    size_t n_digits = count_hex_digits(escape[0]);
    if (n_digits && strspn(escape + 1, "0123456789abcdefABCDEF") >= n_digits) {
        char digits[9] = {0};
        memcpy(digits, escape + 1, n_digits);
        rf_utf8_put(out, (int32_t)strtol(digits, NULL, 16));
        return 1 + n_digits;
    }
    if (escape[0] == '\n')
        return 1; /* a line continuation */
    const char *letter = escape[0] ? strchr(letters, escape[0]) : NULL;
    if (!letter) {
        rf_buf_putc(out, '\\'); /* as in Python, an unknown escape keeps its backslash */
        return 0;
    }
    rf_buf_putc(out, meanings[letter - letters]);
    return 1;
}

static void lex_string(lexer *l)
{
    rf_str s = rest(l);
    rf_buf text = {0};
    size_t at = 1;
    while (at < s.n && s.p[at] != s.p[0]) {
        char c = s.p[at++];
        if (c == '\\')
            at += put_escape(&text, s.p + at);
        else
            rf_buf_putc(&text, c);
    }
    if (at == s.n)
        rfj_fail(l->run, "a string is not closed");
    emit(l, RFJ_T_LITERAL, at + 1, rfj_adopt(l->run, &text, RFJ_TRUSTED));
}

static void lex_number(lexer *l)
{
    const char *start = rest(l).p;
    char *end;
    errno = 0;
    rfj_value value = rfj_int(strtoll(start, &end, 10));
    bool is_index = start[-1] == '.'; /* as in pairs.0.1 */
    bool has_fraction = *end == '.' && isdigit((unsigned char)end[1]);
    bool has_exponent = *end == 'e' || *end == 'E';
    if (errno == ERANGE || (!is_index && (has_fraction || has_exponent)))
        value = rfj_real(strtod(start, &end));
    emit(l, RFJ_T_LITERAL, end - start, value);
}

static size_t word_length(rf_str s)
{
    size_t n = 0;
    for (size_t next = 0; n < s.n; n = next) {
        int32_t c = rf_utf8_next(s, &next);
        if (c < 0x80 ? !isalnum(c) && c != '_' : rf_is_white_space(c))
            break;
    }
    return n;
}

static size_t symbol_length(rf_str s)
{
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    for (size_t i = 0; i < RF_COUNT(pairs); i++)
        if (rf_str_starts(s, pairs[i]))
            return 2;
    return 1;
}

/* Consumes `closer`, with or without a sign before it, and the white space that it removes. False if the tag does not
 * end here. */
static bool close_tag(lexer *l, const char *closer)
{
    char sign = l->source.p[l->at];
    bool is_signed = sign == '-' || (sign == '+' && closer[0] != '}');
    if (!rf_str_starts(rf_str_from(rest(l), is_signed), closer))
        return false;
    advance(l, is_signed + strlen(closer));
    if (sign == '-')
        skip_space(l);
    else if (!is_signed && closer[0] != '}')
        skip(l, "\n");
    return true;
}

static void lex_tag(lexer *l, const char *closer)
{
    for (int n_open_braces = 0; !l->run->failed;) {
        skip_space(l);
        rf_str s = rest(l);
        if (n_open_braces == 0 && close_tag(l, closer))
            break;
        n_open_braces += (s.p[0] == '{') - (s.p[0] == '}');
        if (s.n == 0)
            rfj_fail(l->run, "a tag lacks its %s", closer);
        else if (s.p[0] == '"' || s.p[0] == '\'')
            lex_string(l);
        else if (isdigit((unsigned char)s.p[0]))
            lex_number(l);
        else if (word_length(s))
            emit(l, RFJ_T_WORD, word_length(s), RFJ_UNDEFINED_VALUE);
        else
            emit(l, RFJ_T_SYMBOL, symbol_length(s), RFJ_UNDEFINED_VALUE);
    }
    emit(l, RFJ_T_CLOSE, 0, RFJ_UNDEFINED_VALUE);
}

/* Emits the next `n` bytes as text, without the white space that the following tag removes. Then consumes that tag's
 * opening. */
static void lex_text(lexer *l, size_t n)
{
    rf_str tag = rf_str_from(rest(l), n);
    rfj_text text = {.s = rf_str_slice(rest(l), 0, n)};
    int sign = tag.n > 2 && (tag.p[2] == '-' || tag.p[2] == '+') ? tag.p[2] : 0;
    if (sign == '-') {
        text = rfj_strip(text, NULL, RFJ_RIGHT);
    } else if (!sign && tag.n && tag.p[1] != '{') {
        const char *newline = memrchr(text.s.p, '\n', n);
        size_t line_start = newline ? newline + 1 - text.s.p : 0;
        bool starts_line = newline || l->at == 0 || l->source.p[l->at - 1] == '\n';
        if (starts_line && rfj_strip(rfj_text_slice(text, line_start, n), NULL, RFJ_LEFT).s.n == 0)
            text.s.n = line_start;
    }
    if (text.s.n)
        emit(l, RFJ_T_TEXT, 0, rfj_string(text));
    advance(l, n + (tag.n ? 2 + (sign != 0) : 0));
}

/* Consumes the rest of a statement tag if it consists of this one word. Otherwise it consumes nothing. */
static bool skip_statement(lexer *l, const char *word)
{
    size_t start = l->at;
    int line = l->run->line;
    skip_space(l);
    if (skip(l, word)) {
        skip_space(l);
        if (close_tag(l, "%}"))
            return true;
    }
    l->at = start;
    l->run->line = line;
    return false;
}

static void lex_raw(lexer *l)
{
    rf_str s = rest(l);
    for (size_t at = 0; (at = rf_str_find(s, RF_STR("{%"), at)) != RF_NOT_FOUND; at++) {
        if (rf_str_starts(rf_str_from(s, at + 2 + strspn(s.p + at + 2, "-+ \t\n")), "endraw")) {
            lex_text(l, at);
            if (skip_statement(l, "endraw"))
                return;
            break;
        }
    }
    rfj_fail(l->run, "raw lacks its endraw");
}

static void skip_comment(lexer *l)
{
    size_t end = rf_str_find(rest(l), RF_STR("#}"), 0);
    if (end == RF_NOT_FOUND) {
        rfj_fail(l->run, "a comment is not closed");
        return;
    }
    advance(l, end ? end - 1 : 0);
    while (!close_tag(l, "#}"))
        advance(l, 1);
}

/* A copy of the source with every line break as \n, and without a final one, as Jinja reads it. */
static rf_str normalised(rfj_run *run, rf_str source)
{
    char *copy = rfj_alloc(run, source.n + 1, 1);
    if (!copy)
        return RF_STR("");
    size_t n = 0;
    for (size_t i = 0; i < source.n; i++)
        if (source.p[i] != '\r' || i + 1 == source.n || source.p[i + 1] != '\n')
            copy[n++] = source.p[i] == '\r' ? '\n' : source.p[i];
    if (n && copy[n - 1] == '\n')
        copy[--n] = '\0';
    return (rf_str){copy, n};
}

const rfj_token *rfj_lex(rfj_run *run, rf_str source)
{
    const rfj_token *first = NULL;
    run->line = 1;
    lexer l = {run, normalised(run, rf_utf8_without_bom(source)), 0, &first};
    size_t n_valid = rf_utf8_valid_prefix(l.source);
    if (n_valid < l.source.n) {
        advance(&l, n_valid);
        rfj_fail(run, "it is not UTF-8 text; save it as that");
    }
    while (l.at < l.source.n && !run->failed) {
        rf_str s = rest(&l);
        size_t n = 0;
        while (n < s.n && !(s.p[n] == '{' && (s.p[n + 1] == '{' || s.p[n + 1] == '%' || s.p[n + 1] == '#')))
            n++;
        lex_text(&l, n);
        if (n == s.n)
            break;
        if (s.p[n + 1] == '#') {
            skip_comment(&l);
        } else if (s.p[n + 1] == '%' && skip_statement(&l, "raw")) {
            lex_raw(&l);
        } else {
            emit(&l, s.p[n + 1] == '{' ? RFJ_T_PRINT : RFJ_T_STATEMENT, 0, RFJ_UNDEFINED_VALUE);
            lex_tag(&l, s.p[n + 1] == '{' ? "}}" : "%}");
        }
    }
    emit(&l, RFJ_T_END, 0, RFJ_UNDEFINED_VALUE);
    return run->failed ? NULL : first;
}
