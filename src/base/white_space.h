/* white_space.h: Unicode's white space, such as the no-break spaces in text that was copied from a web page. */
#pragma once

#include <stdint.h>

#include "base/str.h"

bool rf_is_white_space(int32_t code_point);
rf_str rf_trim_white_space(rf_str text);
