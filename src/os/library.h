/* library.h: shared libraries that are opened at run time, because a machine may lack them. */
#pragma once

/* `name` is a path, or a file's name in the system's usual places. NULL if it cannot be opened.
 * A library stays loaded until the process ends, since drivers start threads and register exit handlers. */
void *rf_library_open(const char *name);

/* NULL if the library has no such function. */
void *rf_library_find(void *library, const char *name);
