/* lock.h: exclusive file locks between processes. */
#pragma once

#include "os/io.h"

/* Opens or creates the file, which must not be a symbolic link, and locks it until the descriptor is closed. If the
 * previous holder renamed or removed it, the file that now has this path is locked instead. On a file system without
 * locks the file is returned unlocked. `access` is RF_OPEN_READ, RF_OPEN_WRITE or both.
 * On failure: -1, with errno set. EWOULDBLOCK means that `wait` is false and another process has the lock. */
int rf_lock_open(const char *path, unsigned access, bool wait);
