#define _CRT_RAND_S
#include "os/random.h"

#include <stdlib.h>

#ifndef _WIN32
#include <sys/random.h>
#include <unistd.h>
#endif

#include "os/clock.h"

uint64_t rf_system_random(void)
{
#ifdef _WIN32
    unsigned high, low;
    if (rand_s(&high) == 0 && rand_s(&low) == 0)
        return (uint64_t)high << 32 | low;
#else
    uint64_t bits;
    if (getentropy(&bits, sizeof bits) == 0)
        return bits;
#endif
    return (uint64_t)(rf_now_ms() * 1e6);
}
