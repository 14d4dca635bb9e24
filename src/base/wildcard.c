#include "base/wildcard.h"

#include <ctype.h>

#include "base/macros.h"
#include "base/str.h"

/* If `at` begins with a class such as [:digit:], tests `c` and returns the class's length. Otherwise 0. */
static size_t match_class(const char *at, unsigned char c, bool *is_member)
{
    static const struct {
        const char *name;
        int (*has)(int c);
    } classes[] = {
        {"[:alnum:]", isalnum}, {"[:alpha:]", isalpha}, {"[:blank:]", isblank}, {"[:cntrl:]", iscntrl},
        {"[:digit:]", isdigit}, {"[:graph:]", isgraph}, {"[:lower:]", islower}, {"[:print:]", isprint},
        {"[:punct:]", ispunct}, {"[:space:]", isspace}, {"[:upper:]", isupper}, {"[:xdigit:]", isxdigit},
    };
    for (size_t i = 0; *at == '[' && i < RF_COUNT(classes); i++) {
        size_t n = strlen(classes[i].name);
        if (strncmp(at, classes[i].name, n) == 0) {
            *is_member |= c < 0x80 && classes[i].has(c);
            return n;
        }
    }
    return 0;
}

static unsigned char next_literal(const char **at)
{
    if (**at == '\\' && (*at)[1])
        ++*at;
    return (unsigned char)*(*at)++;
}

/* `at` follows a set's opening bracket. Returns what follows the closing one, or NULL if there is none. */
static const char *match_set(const char *at, unsigned char c, bool *matches)
{
    bool is_negated = *at == '!' || *at == '^', is_member = false;
    at += is_negated;
    for (const char *first = at; *at != ']' || at == first;) {
        if (!*at)
            return NULL;
        size_t n_class = match_class(at, c, &is_member);
        at += n_class;
        if (n_class)
            continue;
        unsigned char low = next_literal(&at), high = low;
        if (at[0] == '-' && at[1] && at[1] != ']') {
            at++;
            high = next_literal(&at);
        }
        is_member |= low <= c && c <= high;
    }
    *matches = is_member != is_negated;
    return at + 1;
}

/* Returns the rest of the pattern if its first item matches `c`, and otherwise NULL. */
static const char *match_one(const char *pattern, unsigned char c)
{
    if (!*pattern || strcmp(pattern, "\\") == 0)
        return NULL;
    if (*pattern == '?')
        return pattern + 1;
    bool matches = false;
    const char *after_set = *pattern == '[' ? match_set(pattern + 1, c, &matches) : NULL;
    if (after_set)
        return matches ? after_set : NULL;
    return next_literal(&pattern) == c ? pattern : NULL;
}

/* After a mismatch, the latest star takes one more byte. */
bool rf_wildcard_matches(const char *pattern, const char *name)
{
    const char *retry_pattern = NULL, *retry_name = NULL;
    while (*name) {
        if (*pattern == '*') {
            retry_pattern = ++pattern;
            retry_name = name;
            continue;
        }
        pattern = match_one(pattern, (unsigned char)*name++);
        if (!pattern && !retry_pattern)
            return false;
        if (!pattern) {
            pattern = retry_pattern;
            name = ++retry_name;
        }
    }
    return !pattern[strspn(pattern, "*")];
}
