/* wildcard.h: shell patterns for one name, matched as fnmatch does in the C locale. */
#pragma once

#include <stdbool.h>

/* `*` is any bytes, `?` is one, and [a-z], [!a-z] or [[:digit:]] is one of a set. A backslash quotes what follows. */
bool rf_wildcard_matches(const char *pattern, const char *name);
