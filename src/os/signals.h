/* signals.h: signals, and what stands for them on Windows. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

/* `main` calls this first. A write past the size limit then fails like any other, and Windows' console takes UTF-8. */
void rf_process_set_up(void);

/* From now on, Ctrl-C sets `*flag` and ends a read of the terminal with EINTR. NULL restores the default. */
void rf_catch_interrupt(atomic_bool *flag);

/* Makes requests to stop (Ctrl-C, SIGTERM, closing the console) wait for rf_await_stop, or end the process again. */
void rf_catch_stop(bool catches);

/* Takes one such request. Returns false if none came in time. Main thread only. */
bool rf_await_stop(int timeout_ms);

/* A write to a closed socket raises SIGPIPE. The first of these ignores it for good. The others block it on this thread
 * for a while: pass the result of the one to the other. */
void rf_ignore_broken_pipes(void);
bool rf_block_broken_pipes(void);
void rf_unblock_broken_pipes(bool was_blocked);

/* If a mapped file is truncated or its disk is removed, prints the cause and exits with status 1. The program cannot
 * recover, because the weights have vanished in the middle of an operation. */
void rf_explain_bus_errors(void);

#define RF_BUS_ERROR_MESSAGE                                                               \
    "riffle: a file in use, such as the model's, was cut short or can no longer be read; " \
    "start riffle again, and replace such files with mv, not by writing over them\n"
