/* log.h: lines for the person who runs riffle, on standard error. Any thread. */
#pragma once

#include "base/error.h"

void rf_log(const char *format, ...) RF_PRINTF(1, 2);
void rf_warn(const char *format, ...) RF_PRINTF(1, 2);
