#include "base/str.h"

bool rf_str_starts(rf_str s, const char *prefix)
{
    size_t n = strlen(prefix);
    return s.n >= n && rf_str_is(rf_str_slice(s, 0, n), prefix);
}

bool rf_str_ends(rf_str s, const char *suffix)
{
    size_t n = strlen(suffix);
    return s.n >= n && rf_str_is(rf_str_from(s, s.n - n), suffix);
}

size_t rf_str_find(rf_str s, rf_str needle, size_t from)
{
    if (from > s.n || needle.n > s.n - from)
        return RF_NOT_FOUND;
    if (needle.n == 0)
        return from;
    const char *hit = memmem(s.p + from, s.n - from, needle.p, needle.n);
    return hit ? (size_t)(hit - s.p) : RF_NOT_FOUND;
}

rf_str rf_str_trim(rf_str s)
{
    while (s.n && rf_is_space(s.p[0]))
        s = rf_str_from(s, 1);
    while (s.n && rf_is_space(s.p[s.n - 1]))
        s.n--;
    return s;
}
