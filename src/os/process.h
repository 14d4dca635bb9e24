/* process.h: runs another program as a filter, with no shell and under limits. Any thread. */
#pragma once

#include "base/buf.h"

typedef struct {
    const char *const *argv; /* ends in NULL; argv[0] is looked up in PATH */
    rf_str input;
    double deadline_ms; /* on rf_now_ms */
    size_t max_memory_bytes, max_output_bytes;
} rf_process;

typedef enum {
    RF_PROCESS_EXITED,
    RF_PROCESS_NOT_FOUND,
    RF_PROCESS_CRASHED, /* by a signal, which is also how most programs meet the memory limit */
    RF_PROCESS_TIMED_OUT,
    RF_PROCESS_WROTE_TOO_MUCH,
} rf_process_end;

typedef struct {
    rf_process_end end;
    int exit_status;
    rf_buf output;
    rf_buf errors; /* the first few KiB of standard error */
} rf_process_result;

/* Returns once the program has ended. Fails only if the system does. Free `result` in either case.
 *
 * The program inherits no open file, and of the environment, which may hold keys, only the search paths. */
bool rf_process_run(const rf_process *process, rf_process_result *result, rf_error *err);

static inline void rf_process_result_free(rf_process_result *result)
{
    rf_buf_free(&result->output);
    rf_buf_free(&result->errors);
}
