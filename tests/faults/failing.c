/* failing.c: allocations and writes that fail on demand. The linker sends riffle's own calls here. Jansson's
 * allocations fail too, except while it parses: its parser does not survive that, and riffle does not try to.
 *
 * A fault point is a fallible call together with its nearest callers. The file that $RIFFLE_FAULT_BOARD names is shared
 * with board.py, which reads from it the points that were passed and writes in it the one that is to fail. */
#include <curl/curl.h>
#include <dirent.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <jansson.h>
#include <microhttpd.h>
#include <openssl/evp.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backend/backend.h"
#include "base/str.h"

/* This keeps CUDA's runtime out of the link, or its allocations would be failed too, and it does not survive that. */
rf_backend *rf_cuda_open(rf_error *err)
{
    rf_error_set(err, RF_ERR_UNSUPPORTED, "this program has no CUDA back end");
    return NULL;
}

enum { N_CALLERS = 6, MAX_FRAMES = 20, MAX_POINTS = 1 << 14 };

typedef struct {
    _Atomic uint64_t id, n_passes;
    char call[40];
    uint32_t callers[N_CALLERS]; /* offsets in the program */
} point;

static struct {
    _Atomic uint64_t wanted_id, n_passes_left; /* the point with this id fails when n_passes_left reaches 0 */
    _Atomic uint64_t is_lasting;               /* if set, so does every later call with the same errno */
    _Atomic uint64_t is_recording, failed_errno;
    point points[MAX_POINTS];
} * board;

extern const char __executable_start[], etext[];

/* Frames in libraries are left out, which makes a point the same in every run. */
static __attribute__((noinline)) void locate(point *here)
{
    void *frames[MAX_FRAMES];
    int n_frames = backtrace(frames, MAX_FRAMES), first = 0;
    while (first < n_frames && frames[first] != __builtin_return_address(0))
        first++;
    uint64_t id = 0;
    for (int i = first + 2, n = 0; i < n_frames && n < N_CALLERS; i++) { /* past `fails` and the wrapper */
        const char *address = frames[i];
        if (address >= __executable_start && address < etext) {
            here->callers[n] = (uint32_t)(address - __executable_start);
            id = (id + here->callers[n++]) * 0x9E3779B97F4A7C15u;
        }
    }
    here->id = id | 1;
}

static void record(const point *here, const char *call)
{
    for (uint64_t i = 0; i < MAX_POINTS; i++) {
        point *slot = &board->points[((here->id >> 32) + i) % MAX_POINTS];
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&slot->id, &found, here->id)) {
            snprintf(slot->call, sizeof slot->call, "%s", call);
            memcpy(slot->callers, here->callers, sizeof slot->callers);
        } else if (found != here->id) {
            continue;
        }
        slot->n_passes++;
        return;
    }
    abort();
}

static __attribute__((noinline)) bool fails(const char *call, int cause)
{
    if (!board)
        return false;
    bool is_due = board->is_lasting && board->failed_errno == (uint64_t)cause;
    if (board->is_recording || board->n_passes_left) {
        point here = {0};
        locate(&here);
        if (board->is_recording)
            record(&here, call);
        is_due = here.id == board->wanted_id && board->n_passes_left && --board->n_passes_left == 0;
    }
    if (is_due)
        board->failed_errno = errno = cause;
    return is_due;
}

/* faults.cmake reads the names from the lines that begin with these two macros. */
#define WRAP(type, name, parameters) \
    type __real_##name parameters;   \
    type __wrap_##name parameters

#define FALLIBLE(type, name, parameters, arguments, cause, failure)       \
    WRAP(type, name, parameters)                                          \
    {                                                                     \
        return fails(#name, cause) ? (failure) : __real_##name arguments; \
    }

/* clang-format off */
FALLIBLE(void *, malloc, (size_t n), (n), ENOMEM, NULL)
FALLIBLE(void *, calloc, (size_t n, size_t size), (n, size), ENOMEM, NULL)
FALLIBLE(void *, realloc, (void *old, size_t n), (old, n), ENOMEM, NULL)
FALLIBLE(int, posix_memalign, (void **out, size_t to, size_t n), (out, to, n), ENOMEM, ENOMEM)
FALLIBLE(char *, strdup, (const char *text), (text), ENOMEM, NULL)
FALLIBLE(char *, strndup, (const char *text, size_t n), (text, n), ENOMEM, NULL)
FALLIBLE(void *, mmap, (void *at, size_t n, int use, int flags, int fd, off_t from), (at, n, use, flags, fd, from),
         ENOMEM, MAP_FAILED)
FALLIBLE(int, pthread_create, (pthread_t *t, const pthread_attr_t *how, void *(*run)(void *), void *context),
         (t, how, run, context), EAGAIN, EAGAIN)

FALLIBLE(FILE *, fopen, (const char *path, const char *mode), (path, mode), EMFILE, NULL)
FALLIBLE(DIR *, opendir, (const char *path), (path), EMFILE, NULL)
FALLIBLE(int, mkdir, (const char *path, mode_t mode), (path, mode), ENOSPC, -1)
FALLIBLE(int, symlink, (const char *target, const char *path), (target, path), ENOSPC, -1)
FALLIBLE(int, rename, (const char *from, const char *to), (from, to), ENOSPC, -1)
FALLIBLE(int, fsync, (int fd), (fd), ENOSPC, -1)

FALLIBLE(EVP_MD_CTX *, EVP_MD_CTX_new, (void), (), ENOMEM, NULL)
FALLIBLE(CURL *, curl_easy_init, (void), (), ENOMEM, NULL)
FALLIBLE(CURLM *, curl_multi_init, (void), (), ENOMEM, NULL)
FALLIBLE(CURLU *, curl_url, (void), (), ENOMEM, NULL)
FALLIBLE(struct curl_slist *, curl_slist_append, (struct curl_slist *list, const char *text), (list, text), ENOMEM,
         NULL)
FALLIBLE(struct MHD_Response *, MHD_create_response_from_callback,
         (uint64_t n, size_t n_block, MHD_ContentReaderCallback read, void *with, MHD_ContentReaderFreeCallback end),
         (n, n_block, read, with, end), ENOMEM, NULL)
/* clang-format on */

static _Thread_local bool is_parsing_json;

static void *allocate_json(size_t n)
{
    return !is_parsing_json && fails("malloc", ENOMEM) ? NULL : __real_malloc(n);
}

/* A parse fails as a whole. */
WRAP(json_t *, json_loadb, (const char *text, size_t n, size_t flags, json_error_t *problem))
{
    if (fails("json_loadb", ENOMEM))
        return NULL;
    is_parsing_json = true;
    json_t *value = __real_json_loadb(text, n, flags, problem);
    is_parsing_json = false;
    return value;
}

WRAP(int, open, (const char *path, int flags, ...))
{
    va_list more;
    va_start(more, flags);
    mode_t mode = flags & O_CREAT ? va_arg(more, mode_t) : 0;
    va_end(more);
    return fails("open", flags & O_CREAT ? ENOSPC : EMFILE) ? -1 : __real_open(path, flags, mode);
}

static bool is_written_file(int fd)
{
    struct stat info;
    return fstat(fd, &info) == 0 && S_ISREG(info.st_mode) && (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY;
}

static _Thread_local int full_fd = -1;

/* Imitates a disk that fills up: half of the bytes are written, and the next write fails. */
WRAP(ssize_t, write, (int fd, const void *bytes, size_t n))
{
    if (fd != full_fd && n && is_written_file(fd) && fails("write", ENOSPC)) {
        full_fd = fd;
        if (n > 1)
            return __real_write(fd, bytes, n / 2);
    }
    if (fd != full_fd)
        return __real_write(fd, bytes, n);
    errno = ENOSPC;
    return -1;
}

WRAP(int, close, (int fd))
{
    bool can_fail = is_written_file(fd);
    full_fd = fd == full_fd ? -1 : full_fd;
    return __real_close(fd) != 0 || (can_fail && fails("close", ENOSPC)) ? -1 : 0;
}

__attribute__((constructor)) static void open_board(void)
{
    const char *path = getenv("RIFFLE_FAULT_BOARD");
    if (!path)
        return;
    int fd = __real_open(path, O_RDWR);
    void *shared = __real_mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared == MAP_FAILED)
        abort();
    __real_close(fd);
    board = shared;
    json_set_alloc_funcs(allocate_json, free);
}
