/* command.h: from a list of arguments to a program and its command line. Private to os/windows/. */
#pragma once

#include "os/windows/win32.h"

typedef struct {
    rf_wide_path program;
    wchar_t *line; /* free it */
} rf_command_line;

/* Looks for arguments[0] in the PATH's folders, and never in the current one. It may be a batch file, as npm installs.
 * The list ends with NULL. Returns an errno: ENOENT if there is no such program, and EINVAL if a batch file would get a
 * line break, which cmd.exe cannot pass on. */
int rf_command_line_make(rf_command_line *command, const char *const *arguments);
