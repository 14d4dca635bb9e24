/* info.h: from POSIX's description of a file to riffle's. Private to os/posix/. */
#pragma once

#include <sys/stat.h>

#include "os/fs.h"

rf_file_info rf_file_info_of(const struct stat *status);
