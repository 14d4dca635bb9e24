/* clock.h: elapsed time, and sleeping. */
#pragma once

#include <time.h>

/* Milliseconds on CLOCK_MONOTONIC. */
static inline double rf_now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

/* A signal may end it early. */
static inline void rf_sleep_ms(double ms)
{
    long long ns = (long long)(ms * 1e6);
    nanosleep(&(struct timespec){.tv_sec = ns / 1000000000, .tv_nsec = ns % 1000000000}, NULL);
}
