#include "os/signals.h"

#include <fcntl.h>
#include <io.h>
#include <winsock2.h>

#include "os/io.h"
#include "os/windows/win32.h"

#include <timeapi.h>

static atomic_bool *_Atomic interrupted;
static HANDLE _Atomic stop_requests; /* a semaphore, while they are caught */
static UINT old_input_page, old_output_page;

/* The console outlives this process. */
static void restore_console(void)
{
    if (old_output_page) {
        SetConsoleCP(old_input_page);
        SetConsoleOutputCP(old_output_page);
    }
}

/* Ctrl-C must not flush: it would wait behind a write to a full pipe. */
static void flush_and_restore_console(void)
{
    fflush(stdout);
    restore_console();
}

/* The system calls this on a new thread, and ends the process if it returns false. */
static BOOL WINAPI on_console_event(DWORD event)
{
    bool is_key = event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT;
    atomic_bool *flag = interrupted;
    HANDLE requests = stop_requests;
    if (flag && event == CTRL_C_EVENT) {
        *flag = true;
        return TRUE;
    }
    if (requests) {
        /* When the console closes, a few seconds are left. The second request spends them on saving the cache. */
        ReleaseSemaphore(requests, is_key ? 1 : 2, NULL);
        Sleep(is_key ? 0 : INFINITE);
        return TRUE;
    }
    restore_console();
    return FALSE;
}

void rf_process_set_up(void)
{
    WSAStartup(MAKEWORD(2, 2), &(WSADATA){0});
    timeBeginPeriod(1); /* otherwise the shortest sleep is 16 ms */
    for (int fd = RF_STDIN; fd <= RF_STDERR; fd++) {
        _setmode(fd, _O_BINARY);
        HANDLE stream = (HANDLE)_get_osfhandle(fd);
        DWORD mode;
        if (fd != RF_STDIN && GetConsoleMode(stream, &mode))
            SetConsoleMode(stream, mode | ENABLE_PROCESSED_OUTPUT | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
    }
    old_input_page = GetConsoleCP();
    old_output_page = GetConsoleOutputCP();
    SetConsoleCP(CP_UTF8);
    SetConsoleOutputCP(CP_UTF8);
    atexit(flush_and_restore_console);
    SetConsoleCtrlHandler(on_console_event, TRUE);
}

void rf_catch_interrupt(atomic_bool *flag)
{
    interrupted = flag;
}

/* The semaphore is never closed, since the handler's thread may be using it. */
void rf_catch_stop(bool catches)
{
    stop_requests = catches ? CreateSemaphoreW(NULL, 0, LONG_MAX, NULL) : NULL;
}

bool rf_await_stop(int timeout_ms)
{
    if (stop_requests)
        return WaitForSingleObject(stop_requests, timeout_ms) == WAIT_OBJECT_0;
    Sleep(timeout_ms);
    return false;
}

void rf_ignore_broken_pipes(void)
{
}

bool rf_block_broken_pipes(void)
{
    return true;
}

void rf_unblock_broken_pipes(bool was_blocked)
{
    (void)was_blocked;
}

static LONG WINAPI on_exception(EXCEPTION_POINTERS *exception)
{
    if (exception->ExceptionRecord->ExceptionCode != EXCEPTION_IN_PAGE_ERROR)
        return EXCEPTION_CONTINUE_SEARCH;
    rf_io_write(RF_STDERR, RF_BUS_ERROR_MESSAGE, sizeof RF_BUS_ERROR_MESSAGE - 1);
    _Exit(EXIT_FAILURE);
}

void rf_explain_bus_errors(void)
{
    SetUnhandledExceptionFilter(on_exception);
}
