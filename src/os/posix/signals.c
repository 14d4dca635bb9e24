#include "os/signals.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

/* Global, since a handler has no context. */
static atomic_bool *_Atomic interrupted;
static atomic_int n_stop_requests;

void rf_process_set_up(void)
{
    signal(SIGXFSZ, SIG_IGN);
}

static void on_interrupt(int number)
{
    (void)number;
    *interrupted = true;
}

void rf_catch_interrupt(atomic_bool *flag)
{
    if (flag)
        interrupted = flag;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = flag ? on_interrupt : SIG_DFL}, NULL);
}

static void on_stop(int number)
{
    (void)number;
    n_stop_requests++;
}

void rf_catch_stop(bool catches)
{
    struct sigaction action = {.sa_handler = catches ? on_stop : SIG_DFL, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

/* A signal ends the poll early. One that arrives just before it, or on another thread, is seen after the timeout. */
bool rf_await_stop(int timeout_ms)
{
    if (!n_stop_requests)
        poll(NULL, 0, timeout_ms);
    if (!n_stop_requests)
        return false;
    n_stop_requests--;
    return true;
}

void rf_ignore_broken_pipes(void)
{
    signal(SIGPIPE, SIG_IGN);
}

static sigset_t only_sigpipe(void)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGPIPE);
    return signals;
}

bool rf_block_broken_pipes(void)
{
    sigset_t sigpipe = only_sigpipe(), before;
    pthread_sigmask(SIG_BLOCK, &sigpipe, &before);
    return sigismember(&before, SIGPIPE);
}

void rf_unblock_broken_pipes(bool was_blocked)
{
    if (was_blocked)
        return;
    sigset_t sigpipe = only_sigpipe();
#ifndef __APPLE__                                        /* there libcurl's sockets have SO_NOSIGPIPE */
    sigtimedwait(&sigpipe, NULL, &(struct timespec){0}); /* discards a pending one */
#endif
    pthread_sigmask(SIG_UNBLOCK, &sigpipe, NULL);
}

static void on_bus_error(int number, siginfo_t *info, void *context)
{
    (void)context;
    if (info->si_code == BUS_ADRERR && write(STDERR_FILENO, RF_BUS_ERROR_MESSAGE, sizeof RF_BUS_ERROR_MESSAGE - 1) > 0)
        _exit(EXIT_FAILURE);
    signal(number, SIG_DFL);
    raise(number);
}

void rf_explain_bus_errors(void)
{
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, NULL);
}
