/* secrets.h: keeps keys and passwords out of the process list, where other users can read a program's arguments. */
#pragma once

#include "base/memory.h"

/* Returns a copy of the command's words, and overwrites the secrets in `words` themselves. On failure: NULL, with `err`
 * set. */
char **rf_hide_secrets(unsigned command, int n_words, char **words, rf_arena *arena, rf_error *err);
