#include "os/process.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/macros.h"
#include "os/clock.h"

#ifndef __GLIBC__
extern char **environ;
#endif

enum { N_STREAMS = 3, MAX_ERROR_BYTES = 4096, CHUNK_BYTES = 1 << 16 };

typedef struct {
    const rf_process *process;
    rf_process_result *result;
    pid_t pid;                        /* 0 until it starts */
    struct pollfd streams[N_STREAMS]; /* our ends, indexed by the child's descriptor; -1 once closed */
    rf_str unsent;
} child;

static bool fail_system(const child *c, int error, rf_error *err)
{
    return rf_fail(err, RF_ERR_IO, "cannot run %s: %s", c->process->argv[0], strerror(error));
}

static void close_stream(struct pollfd *stream)
{
    if (stream->fd >= 0)
        close(stream->fd);
    stream->fd = -1;
}

/* posix_spawn, unlike fork, does not copy the page tables of a process that holds a model. Returns an errno. */
static int spawn(child *c, const int child_ends[N_STREAMS])
{
    char *environment[3] = {0};
    size_t n_variables = 0;
    for (char **entry = environ; *entry && n_variables + 1 < RF_COUNT(environment); entry++)
        if (rf_str_starts(rf_cstr(*entry), "PATH=") || rf_str_starts(rf_cstr(*entry), "LD_LIBRARY_PATH="))
            environment[n_variables++] = *entry;

    posix_spawn_file_actions_t actions;
    int error = posix_spawn_file_actions_init(&actions);
    if (error)
        return error;
    for (int fd = 0; fd < N_STREAMS && !error; fd++)
        error = posix_spawn_file_actions_adddup2(&actions, child_ends[fd], fd);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
#if defined(__APPLE__)
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_CLOEXEC_DEFAULT);
#elif defined(__GLIBC__)
    if (!error)
        error = posix_spawn_file_actions_addclosefrom_np(&actions, N_STREAMS);
#endif
    if (!error)
        error =
            posix_spawnp(&c->pid, c->process->argv[0], &actions, &attributes, (char **)c->process->argv, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return error;
}

static bool open_pair(int pair[2])
{
#ifdef __APPLE__ /* it has no SOCK_CLOEXEC, and its send ignores MSG_DONTWAIT */
    return socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0 && fcntl(pair[0], F_SETFL, O_NONBLOCK) == 0;
#else
    return socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) == 0;
#endif
}

/* The streams are sockets, since a write to a closed pipe would raise SIGPIPE. Returns an errno. */
static int start(child *c)
{
    int child_ends[N_STREAMS];
    int n_open = 0;
    for (int pair[2]; n_open < N_STREAMS && open_pair(pair); n_open++) {
        c->streams[n_open] = (struct pollfd){pair[0], .events = n_open == STDIN_FILENO ? POLLOUT : POLLIN};
        child_ends[n_open] = pair[1];
    }
    int error = n_open < N_STREAMS ? errno : spawn(c, child_ends);
    for (int fd = 0; fd < n_open; fd++)
        close(child_ends[fd]);
    return error;
}

#ifdef __linux__

static bool lower_limit(pid_t pid, int resource, rlim_t value)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) != 0)
        return false;
    limit.rlim_cur = limit.rlim_max = RF_MIN(limit.rlim_cur, value);
    return prlimit(pid, resource, &limit, NULL) == 0 || errno == ESRCH;
}

/* Call it before the child gets any input. The limit on CPU time ends a child that outlives riffle. */
static bool set_limits(const child *c, rf_error *err)
{
    double cpu_s = fmax(c->process->deadline_ms - rf_now_ms(), 0) / 1000 + 2;
    bool ok = lower_limit(c->pid, RLIMIT_AS, c->process->max_memory_bytes) &&
              lower_limit(c->pid, RLIMIT_CPU, (rlim_t)cpu_s) && lower_limit(c->pid, RLIMIT_CORE, 0);
    return ok || fail_system(c, errno, err);
}

#else
#define set_limits(c, err) true /* macOS cannot limit another process, so only the deadline applies */
#endif

static void send_input(child *c)
{
    struct pollfd *stream = &c->streams[STDIN_FILENO];
    ssize_t n = send(stream->fd, c->unsent.p, c->unsent.n, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (n > 0)
        c->unsent = rf_str_from(c->unsent, n);
    if (!c->unsent.n || (n < 0 && errno != EAGAIN))
        close_stream(stream);
}

/* Discards what comes after `out` has more than `max_bytes`. */
static void receive(struct pollfd *stream, rf_buf *out, size_t max_bytes)
{
    char chunk[CHUNK_BYTES];
    ssize_t n = recv(stream->fd, chunk, sizeof chunk, MSG_DONTWAIT);
    if (n > 0 && out->n <= max_bytes)
        rf_buf_append(out, chunk, n);
    if (n == 0 || (n < 0 && errno != EAGAIN))
        close_stream(stream);
}

/* Moves bytes until the child has ended or passed a limit. */
static bool communicate(child *c, rf_error *err)
{
    rf_process_result *result = c->result;
    for (;;) {
        double left_ms = c->process->deadline_ms - rf_now_ms();
        if (left_ms <= 0 || result->output.n > c->process->max_output_bytes) {
            result->end = left_ms <= 0 ? RF_PROCESS_TIMED_OUT : RF_PROCESS_WROTE_TOO_MUCH;
            return true;
        }
        bool is_ending = c->streams[STDOUT_FILENO].fd < 0 && c->streams[STDERR_FILENO].fd < 0;
        int status = 0;
        /* ECHILD: whoever started riffle left SIGCHLD ignored, so the status is lost. */
        if (is_ending && waitpid(c->pid, &status, WNOHANG) != 0) {
            c->pid = 0;
            result->end = WIFEXITED(status) ? RF_PROCESS_EXITED : RF_PROCESS_CRASHED;
            result->exit_status = WEXITSTATUS(status);
            return true;
        }
        if (poll(c->streams, N_STREAMS, is_ending ? 1 : (int)ceil(left_ms)) < 0 && errno != EINTR)
            return fail_system(c, errno, err);
        if (c->streams[STDIN_FILENO].revents)
            send_input(c);
        if (c->streams[STDOUT_FILENO].revents)
            receive(&c->streams[STDOUT_FILENO], &result->output, c->process->max_output_bytes);
        if (c->streams[STDERR_FILENO].revents)
            receive(&c->streams[STDERR_FILENO], &result->errors, MAX_ERROR_BYTES);
    }
}

bool rf_process_run(const rf_process *process, rf_process_result *result, rf_error *err)
{
    *result = (rf_process_result){0};
    child c = {process, result, .streams = {{.fd = -1}, {.fd = -1}, {.fd = -1}}, .unsent = process->input};
    int error = start(&c);
    bool ok = true;
    if (error == ENOENT)
        result->end = RF_PROCESS_NOT_FOUND;
    else if (error)
        ok = fail_system(&c, error, err);
    else
        ok = set_limits(&c, err) && communicate(&c, err);

    if (!error && c.pid) {
        kill(c.pid, SIGKILL);
        while (waitpid(c.pid, NULL, 0) < 0 && errno == EINTR)
            continue;
    }
    for (int fd = 0; fd < N_STREAMS; fd++)
        close_stream(&c.streams[fd]);
    return ok && rf_buf_check(&result->output, err) && rf_buf_check(&result->errors, err);
}
