#include "os/exec.h"

#include <errno.h>

#include "os/windows/command.h"

bool rf_env_set(const char *name, const char *value, rf_error *err)
{
    return _putenv_s(name, value ? value : "") == 0 || rf_fail_memory(err);
}

static BOOL WINAPI leave_to_child(DWORD event)
{
    return event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT;
}

/* A process cannot be replaced here, so this one waits, and ends as the other did. */
bool rf_exec(const char *const *arguments, rf_error *err)
{
    rf_command_line command;
    PROCESS_INFORMATION child;
    int error = rf_command_line_make(&command, arguments);
    if (!error && !CreateProcessW(command.program.text, command.line, NULL, NULL, TRUE, 0, NULL, NULL,
                                  &(STARTUPINFOW){.cb = sizeof(STARTUPINFOW)}, &child)) {
        rf_win32_fail();
        error = errno;
    }
    free(command.line);
    if (error == ENOENT)
        return rf_fail(err, RF_ERR_UNSUPPORTED, "%s is not on the PATH", arguments[0]);
    if (error == EINVAL)
        return rf_fail(err, RF_ERR_INPUT, "%s is a batch file, which cannot be given a line break; remove it",
                       arguments[0]);
    if (error)
        return rf_fail(err, RF_ERR_IO, "cannot run %s: %s; check its installation", arguments[0], strerror(error));
    DWORD status = EXIT_FAILURE;
    SetConsoleCtrlHandler(leave_to_child, TRUE);
    WaitForSingleObject(child.hProcess, INFINITE);
    GetExitCodeProcess(child.hProcess, &status);
    exit((int)status);
}
