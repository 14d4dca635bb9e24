/* random.h: the system's random numbers. */
#pragma once

#include <stdint.h>

/* Falls back on the clock if the system has none to give, so it is for seeds and names, not for secrets. */
uint64_t rf_system_random(void);
