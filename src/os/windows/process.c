/* process.c: the child runs in a job, which limits its memory and ends it if riffle ends first. */
#include "os/process.h"

#include <errno.h>

#include "base/macros.h"
#include "os/env.h"
#include "os/io.h"
#include "os/thread.h"
#include "os/windows/command.h"

enum { N_STREAMS = 3, MAX_ERROR_BYTES = 4096, CHUNK_BYTES = 1 << 16, POLL_MS = 2 };

typedef struct {
    const rf_process *process;
    rf_process_result *result;
    HANDLE job, handle;
    HANDLE ours[N_STREAMS], theirs[N_STREAMS]; /* the ends of the pipes, indexed by the child's descriptor */
} child;

static void close_handle(HANDLE *handle)
{
    if (*handle)
        CloseHandle(*handle);
    *handle = NULL;
}

static bool open_pipes(child *c)
{
    for (int fd = 0; fd < N_STREAMS; fd++) {
        HANDLE *reader = fd == RF_STDIN ? &c->theirs[fd] : &c->ours[fd];
        HANDLE *writer = fd == RF_STDIN ? &c->ours[fd] : &c->theirs[fd];
        if (!CreatePipe(reader, writer, NULL, CHUNK_BYTES) ||
            !SetHandleInformation(c->theirs[fd], HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT))
            return false;
    }
    return true;
}

static bool open_job(child *c)
{
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits = {
        .BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_PROCESS_MEMORY | JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE |
                                            JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION,
        .ProcessMemoryLimit = c->process->max_memory_bytes,
    };
    c->job = CreateJobObjectW(NULL, NULL);
    return c->job && SetInformationJobObject(c->job, JobObjectExtendedLimitInformation, &limits, sizeof limits);
}

static wchar_t *new_environment(void)
{
    static const char *const names[] = {"PATH", "SystemRoot"};
    rf_buf text = {0};
    for (size_t i = 0; i < RF_COUNT(names); i++) {
        rf_buf_printf(&text, "%s=%s", names[i], rf_env(names[i]) ? rf_env(names[i]) : "");
        rf_buf_putc(&text, '\0');
    }
    wchar_t *block = text.failure ? NULL : rf_wide_new(rf_buf_str(&text));
    rf_buf_free(&text);
    return block;
}

/* The child inherits only its three pipes, and runs only once it is in the job. */
static bool spawn(child *c, rf_command_line *command, wchar_t *environment)
{
    void *list_memory[32];
    STARTUPINFOEXW startup = {
        {sizeof startup, .dwFlags = STARTF_USESTDHANDLES, .hStdInput = c->theirs[RF_STDIN],
         .hStdOutput = c->theirs[RF_STDOUT], .hStdError = c->theirs[RF_STDERR]},
        (void *)list_memory,
    };
    const DWORD flags = CREATE_SUSPENDED | CREATE_NO_WINDOW | CREATE_UNICODE_ENVIRONMENT | EXTENDED_STARTUPINFO_PRESENT;
    PROCESS_INFORMATION started;
    if (!InitializeProcThreadAttributeList(startup.lpAttributeList, 1, 0, &(SIZE_T){sizeof list_memory}))
        return false;
    bool ok = UpdateProcThreadAttribute(startup.lpAttributeList, 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST, c->theirs,
                                        sizeof c->theirs, NULL, NULL) &&
              CreateProcessW(command->program.text, command->line, NULL, NULL, TRUE, flags, environment, NULL,
                             &startup.StartupInfo, &started);
    DeleteProcThreadAttributeList(startup.lpAttributeList);
    if (!ok)
        return false;
    c->handle = started.hProcess;
    ok = AssignProcessToJobObject(c->job, c->handle) && ResumeThread(started.hThread) != (DWORD)-1;
    CloseHandle(started.hThread);
    return ok;
}

/* Returns an errno. */
static int start(child *c)
{
    rf_command_line command;
    int error = rf_command_line_make(&command, c->process->argv);
    wchar_t *environment = new_environment();
    if (!error && !environment)
        error = ENOMEM;
    if (!error && !(open_pipes(c) && open_job(c) && spawn(c, &command, environment))) {
        rf_win32_fail();
        error = errno;
    }
    for (int fd = 0; fd < N_STREAMS; fd++)
        close_handle(&c->theirs[fd]);
    free(environment);
    free(command.line);
    return error;
}

/* A write to a pipe waits, so it has a thread. It fails when the child ends. */
static void *send_input(void *context)
{
    child *c = context;
    rf_str unsent = c->process->input;
    DWORD n;
    while (unsent.n && WriteFile(c->ours[RF_STDIN], unsent.p, (DWORD)RF_MIN(unsent.n, CHUNK_BYTES), &n, NULL))
        unsent = rf_str_from(unsent, n);
    close_handle(&c->ours[RF_STDIN]);
    return NULL;
}

/* Takes what has arrived, and returns whether there was any. Discards it if `out` has more than `max_bytes`. */
static bool receive(HANDLE pipe, rf_buf *out, size_t max_bytes)
{
    char chunk[CHUNK_BYTES];
    DWORD n;
    if (!PeekNamedPipe(pipe, NULL, 0, NULL, &n, NULL) || !n || !ReadFile(pipe, chunk, sizeof chunk, &n, NULL))
        return false;
    if (out->n <= max_bytes)
        rf_buf_append(out, chunk, n);
    return true;
}

static rf_process_end communicate(child *c)
{
    const DWORD first_exception = 0x80000000;
    rf_process_result *result = c->result;
    for (bool has_ended = false;;) {
        bool has_output = receive(c->ours[RF_STDOUT], &result->output, c->process->max_output_bytes);
        bool has_errors = receive(c->ours[RF_STDERR], &result->errors, MAX_ERROR_BYTES);
        if (result->output.n > c->process->max_output_bytes)
            return RF_PROCESS_WROTE_TOO_MUCH;
        if (rf_now_ms() >= c->process->deadline_ms)
            return RF_PROCESS_TIMED_OUT;
        if (has_output || has_errors)
            continue;
        if (has_ended)
            break;
        has_ended = WaitForSingleObject(c->handle, POLL_MS) == WAIT_OBJECT_0;
    }
    DWORD status = 0;
    GetExitCodeProcess(c->handle, &status);
    result->exit_status = (int)status;
    return status >= first_exception ? RF_PROCESS_CRASHED : RF_PROCESS_EXITED;
}

bool rf_process_run(const rf_process *process, rf_process_result *result, rf_error *err)
{
    *result = (rf_process_result){0};
    child c = {process, .result = result};
    pthread_t sender;
    int error = start(&c);
    bool is_sending = !error && rf_thread_start(&sender, send_input, &c, err);
    if (is_sending)
        result->end = communicate(&c);
    else if (error == ENOENT)
        result->end = RF_PROCESS_NOT_FOUND;
    else if (error)
        rf_error_set(err, RF_ERR_IO, "cannot run %s: %s", process->argv[0], strerror(error));

    if (c.handle)
        TerminateProcess(c.handle, EXIT_FAILURE);
    close_handle(&c.job);
    close_handle(&c.handle);
    if (is_sending)
        pthread_join(sender, NULL);
    for (int fd = 0; fd < N_STREAMS; fd++)
        close_handle(&c.ours[fd]);
    return (is_sending || error == ENOENT) && rf_buf_check(&result->output, err) && rf_buf_check(&result->errors, err);
}
