#include "hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/log.h"
#include "base/macros.h"
#include "base/progress.h"

typedef struct {
    rf_hub_client *client;
    const rf_hub_place *place;
    const rf_commit *commit;
    rf_progress progress;
} job;

/* A blob on its way. Invariant: `digest` has seen exactly the `n_bytes` that the file holds. */
typedef struct {
    job *job;
    const rf_hub_file *file;
    rf_path path;
    int fd;
    uint64_t n_bytes;
    EVP_MD_CTX *digest;
} draft;

static bool fail_errno(rf_error *err, const char *path)
{
    return rf_fail(err, RF_ERR_IO, "cannot write %s: %s; make room there, or set HF_HOME to another folder", path,
                   strerror(errno));
}

static bool blob_path(rf_path *path, const rf_hub_place *place, const rf_hub_file *file, const char *ending,
                      rf_error *err)
{
    return rf_path_format(path, err, "%s/blobs/%s%s", place->folder.text, file->hash, ending);
}

static int64_t size_on_disk(const char *path) /* or -1 */
{
    struct stat info;
    return stat(path, &info) == 0 ? info.st_size : -1;
}

static bool reset_digest(draft *d, rf_error *err)
{
    bool is_git = strlen(d->file->hash) == 40;
    char header[32];
    int n = snprintf(header, sizeof header, "blob %" PRIu64, d->file->n_bytes);
    d->job->progress.done_bytes -= d->n_bytes;
    d->n_bytes = 0;
    return (EVP_DigestInit_ex(d->digest, is_git ? EVP_sha1() : EVP_sha256(), NULL) &&
            (!is_git || EVP_DigestUpdate(d->digest, header, n + 1))) ||
           rf_fail_memory(err);
}

static bool start_over(draft *d, rf_error *err)
{
    return (ftruncate(d->fd, 0) == 0 || fail_errno(err, d->path.text)) && reset_digest(d, err);
}

static void note_bytes(draft *d, rf_str bytes)
{
    EVP_DigestUpdate(d->digest, bytes.p, bytes.n);
    d->n_bytes += bytes.n;
    d->job->progress.done_bytes += bytes.n;
    rf_progress_update(&d->job->progress);
}

/* Takes up what an earlier run left. */
static bool resume(draft *d, rf_error *err)
{
    if (size_on_disk(d->path.text) > (int64_t)d->file->n_bytes)
        return start_over(d, err);
    if (!reset_digest(d, err))
        return false;
    char chunk[1 << 16];
    ssize_t n;
    while ((n = read(d->fd, chunk, sizeof chunk)) > 0)
        note_bytes(d, (rf_str){chunk, n});
    return n == 0 || start_over(d, err);
}

static bool receive(void *context, uint64_t offset, rf_str bytes, rf_error *err)
{
    draft *d = context;
    if (offset != d->n_bytes && !start_over(d, err))
        return false;
    for (size_t at = 0; at < bytes.n;) {
        ssize_t n = write(d->fd, bytes.p + at, bytes.n - at);
        if (n < 0 && errno != EINTR)
            return fail_errno(err, d->path.text);
        at += RF_MAX(n, 0);
    }
    d->job->progress.fresh_bytes += bytes.n;
    note_bytes(d, bytes);
    return true;
}

static bool hash_matches(draft *d)
{
    unsigned char digest[EVP_MAX_MD_SIZE];
    char hex[2 * EVP_MAX_MD_SIZE + 1] = "";
    unsigned n_bytes = 0;
    EVP_DigestFinal_ex(d->digest, digest, &n_bytes);
    for (size_t i = 0; i < n_bytes; i++)
        snprintf(hex + 2 * i, 3, "%02x", digest[i]);
    return strcmp(hex, d->file->hash) == 0;
}

/* One wrong hash may be an old fragment's fault, so it earns a fresh start. */
static bool complete(draft *d, rf_error *err)
{
    for (int attempt = 0; attempt < 2; attempt++) {
        if (!rf_hub_fetch(d->job->client, d->job->commit, d->file, d->n_bytes, receive, d, err))
            return false;
        if (hash_matches(d))
            return true;
        if (!start_over(d, err))
            return false;
    }
    unlink(d->path.text);
    return rf_fail(err, RF_ERR_IO,
                   "the bytes received do not match the hub's hash; check any proxy or mirror, and retry");
}

static bool write_blob(job *j, const rf_hub_file *file, const char *final_path, rf_error *err)
{
    draft d = {.job = j, .file = file};
    if (!blob_path(&d.path, j->place, file, ".incomplete", err))
        return false;
    if ((d.fd = open(d.path.text, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0666)) < 0)
        return fail_errno(err, d.path.text);
    bool ok = ((d.digest = EVP_MD_CTX_new()) || rf_fail_memory(err)) && resume(&d, err) && complete(&d, err) &&
              ((fsync(d.fd) == 0 && rename(d.path.text, final_path) == 0) || fail_errno(err, final_path));
    EVP_MD_CTX_free(d.digest);
    close(d.fd);
    return ok;
}

static bool fetch_blob(job *j, const rf_hub_file *file, rf_error *err)
{
    rf_path path, lock_path;
    if (!blob_path(&path, j->place, file, "", err) ||
        !rf_path_format(&lock_path, err, "%s/%s.lock", j->place->locks.text, file->hash))
        return false;
    int lock = open(lock_path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock < 0)
        return fail_errno(err, lock_path.text);
    if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        rf_progress_pause(&j->progress);
        rf_log("waiting for another program that is downloading %s", file->path);
        while (flock(lock, LOCK_EX) != 0 && errno == EINTR)
            continue;
    }
    bool present = size_on_disk(path.text) == (int64_t)file->n_bytes;
    j->progress.done_bytes += present ? file->n_bytes : 0;
    bool ok = present || write_blob(j, file, path.text, err) || rf_fail_in(err, "%s", file->path);
    close(lock);
    return ok;
}

static bool count_missing_bytes(const rf_hub_place *place, const rf_listing *listing, uint64_t *n_missing,
                                rf_error *err)
{
    for (size_t i = 0; i < listing->files.n; i++) {
        const rf_hub_file *file = &listing->files.items[i];
        rf_path whole, partial;
        if (!blob_path(&whole, place, file, "", err) || !blob_path(&partial, place, file, ".incomplete", err))
            return false;
        int64_t n_partial = size_on_disk(partial.text);
        if (size_on_disk(whole.text) != (int64_t)file->n_bytes)
            *n_missing += file->n_bytes - RF_MIN((uint64_t)RF_MAX(n_partial, 0), file->n_bytes);
    }
    return true;
}

static bool check_room(const rf_hub_place *place, uint64_t n_bytes, rf_error *err)
{
    struct statvfs disk;
    if (statvfs(place->folder.text, &disk) != 0 || disk.f_blocks == 0)
        return true;
    double free_bytes = (double)disk.f_bavail * (double)disk.f_frsize;
    return (double)n_bytes <= free_bytes ||
           rf_fail(err, RF_ERR_IO,
                   "the download needs %s but %s has only %s free; make room, or set HF_HOME to another disk",
                   rf_size_spell((double)n_bytes).text, place->folder.text, rf_size_spell(free_bytes).text);
}

static bool make_parent(const rf_path *path, rf_error *err)
{
    rf_path parent;
    return rf_path_format(&parent, err, "%.*s", (int)(rf_path_name(path->text) - path->text), path->text) &&
           rf_folder_make(parent.text, 0777, err);
}

static bool link_blob(const job *j, const rf_hub_file *file, rf_error *err)
{
    rf_path link, blob;
    if (!rf_path_format(&link, err, "%s/snapshots/%s/%s", j->place->folder.text, j->commit->text, file->path) ||
        !blob_path(&blob, j->place, file, "", err) || !make_parent(&link, err))
        return false;
    if (size_on_disk(link.text) == (int64_t)file->n_bytes)
        return true;
    rf_buf target = {0};
    for (const char *slash = file->path; (slash = strchr(slash, '/')); slash++)
        rf_buf_puts(&target, "../");
    rf_buf_printf(&target, "../../blobs/%s", file->hash);
    unlink(link.text);
    /* Where the file system has no links, the blob itself moves in. */
    bool ok = rf_buf_check(&target, err) && (symlink(target.p, link.text) == 0 || errno == EEXIST ||
                                             rename(blob.text, link.text) == 0 || fail_errno(err, link.text));
    rf_buf_free(&target);
    return ok;
}

static bool publish(const job *j, const rf_listing *listing, rf_error *err)
{
    for (size_t i = 0; i < listing->files.n; i++)
        if (!link_blob(j, &listing->files.items[i], err))
            return false;
    rf_path ref;
    rf_str commit = rf_cstr(j->commit->text);
    if (!rf_path_format(&ref, err, "%s/refs/main", j->place->folder.text) || !make_parent(&ref, err) ||
        !rf_file_replace(ref.text, &commit, 1, err))
        return false;
    chmod(ref.text, 0644); /* users may share a cache */
    return true;
}

bool rf_hub_download(rf_hub_client *client, const rf_hub_place *place, const rf_commit *commit,
                     const rf_listing *listing, rf_error *err)
{
    rf_path blobs;
    uint64_t n_missing = 0, n_total = 0;
    if (!rf_path_format(&blobs, err, "%s/blobs", place->folder.text) || !rf_folder_make(blobs.text, 0777, err) ||
        !rf_folder_make(place->locks.text, 0777, err) || !count_missing_bytes(place, listing, &n_missing, err) ||
        !check_room(place, n_missing, err))
        return false;
    for (size_t i = 0; i < listing->files.n; i++)
        n_total += listing->files.items[i].n_bytes;
    if (n_missing)
        rf_log("downloading %s (%s)", place->name, rf_size_spell((double)n_missing).text);

    job j = {client, place, commit, rf_progress_start(n_total)};
    bool ok = true;
    for (size_t i = 0; ok && i < listing->files.n; i++)
        ok = fetch_blob(&j, &listing->files.items[i], err);
    rf_progress_pause(&j.progress);
    return ok && publish(&j, listing, err);
}
