#include "hub/download.h"

#include <errno.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>

#include "base/log.h"
#include "base/macros.h"
#include "hub/cached.h"
#include "os/lock.h"
#include "os/progress.h"

typedef struct {
    rf_hub_client *client;
    const rf_hub_snapshot *snapshot;
    rf_progress progress;
    bool skips_weights;
} job;

/* A file that is being downloaded or verified. Invariant: `digest` covers exactly its first `n_bytes`. */
typedef struct {
    job *job;
    const rf_hub_file *file;
    const char *path;
    int fd;
    uint64_t n_bytes;
    EVP_MD_CTX *digest;
} hashed_file;

static bool fail_errno(rf_error *err, const char *path)
{
    return rf_fail(err, RF_ERR_IO, "cannot write %s: %s; make room there, or set HF_HOME to another folder", path,
                   strerror(errno));
}

typedef struct {
    rf_path blob, partial, link, lock;
} file_paths;

static bool paths_of(file_paths *paths, const rf_hub_snapshot *s, const rf_hub_file *file, rf_error *err)
{
    return rf_path_format(&paths->blob, err, "%s/blobs/%s", s->folder.text, file->hash) &&
           rf_path_format(&paths->partial, err, "%s.incomplete", paths->blob.text) &&
           rf_path_format(&paths->link, err, "%s/snapshots/%s/%s", s->folder.text, s->commit.text, file->path) &&
           rf_path_format(&paths->lock, err, "%s/%s.lock", s->locks.text, file->hash);
}

/* Returns -1 if there is no such file. */
static int64_t size_on_disk(const char *path)
{
    rf_file_info info;
    return rf_fs_info(path, &info) ? info.n_bytes : -1;
}

/* Whether the snapshot has the file: as a link to its blob, or as a copy. */
static bool is_linked(const file_paths *paths, const rf_hub_file *file)
{
    rf_path target;
    bool is_blob = rf_fs_read_link(paths->link.text, &target) && strstr(target.text, "blobs/");
    return size_on_disk(paths->link.text) == (int64_t)file->n_bytes &&
           (!is_blob || strcmp(rf_path_name(target.text), file->hash) == 0);
}

static bool is_cached(const file_paths *paths, const rf_hub_file *file)
{
    return is_linked(paths, file) || size_on_disk(paths->blob.text) == (int64_t)file->n_bytes;
}

static const char *expected_hash(const rf_hub_file *file)
{
    return file->sha256 ? file->sha256 : file->hash;
}

static bool reset_digest(hashed_file *h, rf_error *err)
{
    bool is_git = strlen(expected_hash(h->file)) == 40;
    char header[32];
    int n = snprintf(header, sizeof header, "blob %" PRIu64, h->file->n_bytes);
    h->job->progress.done_bytes -= h->n_bytes;
    h->n_bytes = 0;
    bool ok = EVP_DigestInit_ex(h->digest, is_git ? EVP_sha1() : EVP_sha256(), NULL);
    if (ok && is_git) /* Git hashes this header, with its NUL, before the contents */
        ok = EVP_DigestUpdate(h->digest, header, n + 1);
    return ok || rf_fail_memory(err);
}

static bool start_over(hashed_file *h, rf_error *err)
{
    if (!rf_io_resize(h->fd, 0))
        return fail_errno(err, h->path);
    return reset_digest(h, err);
}

static void hash_bytes(hashed_file *h, rf_str bytes)
{
    EVP_DigestUpdate(h->digest, bytes.p, bytes.n);
    h->n_bytes += bytes.n;
    h->job->progress.done_bytes += bytes.n;
    rf_progress_update(&h->job->progress);
}

static bool hash_contents(hashed_file *h)
{
    char chunk[1 << 16];
    int64_t n;
    while ((n = rf_io_read(h->fd, chunk, sizeof chunk)) > 0)
        hash_bytes(h, (rf_str){chunk, n});
    return n == 0;
}

/* Hashes the partial file that an earlier run left, or empties it if it cannot be used. */
static bool resume(hashed_file *h, rf_error *err)
{
    if (!reset_digest(h, err))
        return false;
    if (size_on_disk(h->path) <= (int64_t)h->file->n_bytes && hash_contents(h))
        return true;
    return start_over(h, err);
}

static bool receive(void *context, uint64_t offset, rf_str bytes, rf_error *err)
{
    hashed_file *h = context;
    if (offset != h->n_bytes && !start_over(h, err))
        return false;
    for (size_t at = 0; at < bytes.n;) {
        /* With an explicit offset, two programs write the same bytes even on a file system without locks. */
        int64_t n = rf_io_write_at(h->fd, bytes.p + at, bytes.n - at, offset + at);
        if (n < 0 && errno != EINTR)
            return fail_errno(err, h->path);
        at += RF_MAX(n, 0);
    }
    h->job->progress.fresh_bytes += bytes.n;
    hash_bytes(h, bytes);
    return true;
}

static bool hash_matches(hashed_file *h)
{
    unsigned char digest[EVP_MAX_MD_SIZE];
    char hex[2 * EVP_MAX_MD_SIZE + 1] = "";
    unsigned n_bytes = 0;
    EVP_DigestFinal_ex(h->digest, digest, &n_bytes);
    for (size_t i = 0; i < n_bytes; i++)
        snprintf(hex + 2 * i, 3, "%02x", digest[i]);
    return strcmp(hex, expected_hash(h->file)) == 0;
}

/* A wrong hash may be caused by an old partial file, so the download starts from the beginning once more. */
static bool fetch_and_verify(hashed_file *h, rf_error *err)
{
    for (int attempt = 0; attempt < 2; attempt++) {
        if (!rf_hub_fetch(h->job->client, &h->job->snapshot->commit, h->file, h->n_bytes, h->file->n_bytes, receive, h,
                          err))
            return false;
        if (hash_matches(h))
            return true;
        if (!start_over(h, err))
            return false;
    }
    rf_fs_delete(h->path);
    return rf_fail(err, RF_ERR_IO,
                   "the bytes received do not match the %s's hash; check any proxy or mirror, and retry",
                   h->file->sha256 ? "catalog" : "hub");
}

static bool rename_to_blob(hashed_file *h, const file_paths *paths, rf_error *err)
{
    if (!rf_io_sync(h->fd))
        return fail_errno(err, h->path);
    if (rf_fs_rename(h->path, paths->blob.text))
        return true;
    bool another_program_did = errno == ENOENT && is_cached(paths, h->file);
    return another_program_did || fail_errno(err, paths->blob.text);
}

static bool write_blob(job *j, const rf_hub_file *file, const file_paths *paths, rf_error *err)
{
    hashed_file h = {j, file, .path = paths->partial.text};
    h.fd = rf_io_open(h.path, RF_OPEN_READ | RF_OPEN_WRITE | RF_OPEN_CREATE);
    if (h.fd < 0)
        return fail_errno(err, h.path);
    h.digest = EVP_MD_CTX_new();
    bool ok = h.digest || rf_fail_memory(err);
    ok = ok && resume(&h, err) && fetch_and_verify(&h, err) && rename_to_blob(&h, paths, err);
    EVP_MD_CTX_free(h.digest);
    rf_io_close(h.fd);
    return ok;
}

static bool fetch_blob(job *j, const rf_hub_file *file, const file_paths *paths, rf_error *err)
{
    if (!is_cached(paths, file))
        return write_blob(j, file, paths, err);
    j->progress.done_bytes += file->n_bytes;
    return true;
}

/* Users may share a cache, so lock files are made group-writable, and one that is not writable is opened read-only. */
static int open_lock(const char *path, bool wait)
{
    int lock = rf_lock_open(path, RF_OPEN_READ | RF_OPEN_WRITE, wait);
    if (lock >= 0)
        rf_io_set_mode(lock, 0664);
    return lock < 0 && errno == EACCES ? rf_lock_open(path, RF_OPEN_READ, wait) : lock;
}

/* On failure: -1, with `err` set. */
static int take_lock(job *j, const rf_hub_file *file, const char *path, rf_error *err)
{
    int lock = open_lock(path, false);
    if (lock < 0 && errno == EWOULDBLOCK) {
        rf_progress_pause(&j->progress);
        rf_log("waiting for another program that is downloading %s", file->path);
        lock = open_lock(path, true);
    }
    if (lock < 0)
        fail_errno(err, path);
    return lock;
}

/* Calls `work` for each file in turn, with that file's lock taken. */
static bool for_each_file(job *j, bool (*work)(job *, const rf_hub_file *, const file_paths *, rf_error *),
                          rf_error *err)
{
    const rf_hub_snapshot *s = j->snapshot;
    bool ok = rf_folder_make(s->locks.text, 0777, err);
    for (const rf_hub_file *file = s->files; ok && file < s->files + s->n_files; file++) {
        file_paths paths;
        if (j->skips_weights && rf_hub_file_is_weights(file))
            continue;
        int lock = paths_of(&paths, s, file, err) ? take_lock(j, file, paths.lock.text, err) : -1;
        ok = lock >= 0 && (work(j, file, &paths, err) || rf_fail_in(err, "%s", file->path));
        if (lock >= 0)
            rf_io_close(lock);
    }
    rf_progress_pause(&j->progress);
    return ok;
}

bool rf_hub_snapshot_inspect(const rf_hub_snapshot *s, rf_local_copy *copy, rf_error *err)
{
    *copy = (rf_local_copy){.is_here = true};
    for (const rf_hub_file *file = s->files; file < s->files + s->n_files; file++) {
        file_paths paths;
        if (!paths_of(&paths, s, file, err))
            return false;
        int64_t n_bytes = size_on_disk(paths.link.text), n_partial = size_on_disk(paths.partial.text);
        copy->is_here &= n_bytes >= 0;
        copy->differs |= n_bytes >= 0 && !is_linked(&paths, file);
        copy->n_bytes += RF_MAX(n_bytes, 0);
        /* A partial file of the full size has not been verified yet, so it counts as lacking one byte. */
        if (!is_cached(&paths, file))
            copy->n_missing_bytes += RF_MAX((int64_t)file->n_bytes - RF_MAX(n_partial, 0), 1);
    }
    return true;
}

bool rf_hub_snapshot_find(const rf_hub_snapshot *s, const rf_hub_file *file, rf_path *path)
{
    file_paths paths;
    if (!paths_of(&paths, s, file, &(rf_error){0}) || !is_cached(&paths, file))
        return false;
    *path = size_on_disk(paths.blob.text) == (int64_t)file->n_bytes ? paths.blob : paths.link;
    return true;
}

/* Hashes the file at `path`. A missing file does not count as damaged. */
static bool find_damage(bool *is_damaged, job *j, const rf_hub_file *file, const char *path, rf_error *err)
{
    *is_damaged = false;
    hashed_file h = {j, file, path, .fd = rf_io_open(path, RF_OPEN_READ)};
    if (h.fd < 0)
        return errno == ENOENT ||
               rf_fail(err, RF_ERR_IO, "cannot read %s: %s; check its permissions", path, strerror(errno));
    h.digest = EVP_MD_CTX_new();
    bool ok = h.digest ? reset_digest(&h, err) : rf_fail_memory(err);
    *is_damaged = ok && !(hash_contents(&h) && hash_matches(&h));
    EVP_MD_CTX_free(h.digest);
    rf_io_close(h.fd);
    return ok;
}

static bool is_same_file(const char *a, const char *b)
{
    rf_file_info x, y;
    return rf_fs_info(a, &x) && rf_fs_info(b, &y) && rf_is_same_file(x.id, y.id);
}

/* A file in a snapshot that is not the repository's may be the user's own work, so it is renamed, never deleted. */
static bool set_aside(job *j, const rf_hub_file *file, const char *path, rf_error *err)
{
    rf_path aside;
    rf_file_info info;
    bool ok = rf_path_format(&aside, err, "%s.altered", path);
    for (int n = 2; ok && rf_fs_own_info(aside.text, &info); n++)
        ok = rf_path_format(&aside, err, "%s.altered-%d", path, n);
    if (!ok)
        return false;
    if (!rf_fs_rename(path, aside.text))
        return fail_errno(err, aside.text);
    rf_progress_pause(&j->progress);
    rf_warn("%s is not the repository's, so it is set aside as %s", file->path, aside.text);
    return true;
}

/* Editing a snapshot's file changes its blob, so changed settings are set aside. Damaged weights are deleted. */
static bool verify_file(job *j, const rf_hub_file *file, const file_paths *paths, rf_error *err)
{
    bool is_damaged;
    if (!find_damage(&is_damaged, j, file, paths->blob.text, err))
        return false;
    if (is_damaged && !rf_hub_file_is_weights(file)) {
        if (!set_aside(j, file, paths->blob.text, err))
            return false;
    } else if (is_damaged) {
        rf_progress_pause(&j->progress);
        rf_warn("%s does not match its hash, and will be downloaded again", file->path);
        if (!rf_fs_delete(paths->blob.text))
            return fail_errno(err, paths->blob.text);
    }
    if (is_same_file(paths->link.text, paths->blob.text))
        return true;
    return find_damage(&is_damaged, j, file, paths->link.text, err) &&
           (!is_damaged || set_aside(j, file, paths->link.text, err));
}

bool rf_hub_snapshot_verify(const rf_hub_snapshot *s, rf_error *err)
{
    rf_local_copy copy;
    if (!rf_hub_snapshot_inspect(s, &copy, err))
        return false;
    if (copy.n_bytes)
        rf_log("verifying %s of cached files for %s", rf_size_spell((double)copy.n_bytes).text, s->name);
    return for_each_file(&(job){NULL, s, .progress = rf_progress_start(copy.n_bytes)}, verify_file, err);
}

static bool check_space(const rf_hub_snapshot *s, uint64_t n_bytes, rf_error *err)
{
    uint64_t total_bytes, free_bytes;
    if (!rf_fs_space(s->folder.text, &total_bytes, &free_bytes) || !total_bytes)
        return true;
    return n_bytes <= free_bytes ||
           rf_fail(err, RF_ERR_IO,
                   "the download needs %s but %s has only %s free; make room, or set HF_HOME to another disk",
                   rf_size_spell((double)n_bytes).text, s->folder.text, rf_size_spell((double)free_bytes).text);
}

static bool make_parent(const rf_path *path, rf_error *err)
{
    rf_path parent;
    return rf_path_format(&parent, err, "%.*s", (int)(rf_path_name(path->text) - path->text), path->text) &&
           rf_folder_make(parent.text, 0777, err);
}

typedef struct {
    rf_file_id blob;
    bool is_used;
} blob_search;

static void note_use(void *context, const char *path, rf_file_id id)
{
    (void)path;
    blob_search *search = context;
    search->is_used |= rf_is_same_file(id, search->blob);
}

/* Whether a later file of this snapshot has the same content, or a link that another program made leads to the blob. */
static bool is_needed_elsewhere(const rf_hub_snapshot *s, const rf_hub_file *file, const char *blob)
{
    for (const rf_hub_file *later = file + 1; later < s->files + s->n_files; later++)
        if (strcmp(later->hash, file->hash) == 0)
            return true;
    rf_file_info info;
    if (!rf_fs_info(blob, &info))
        return false;
    blob_search search = {.blob = info.id};
    return !rf_hub_each_snapshot_file(s->folder.text, note_use, &search, &(rf_error){0}) || search.is_used;
}

/* Without symbolic links, the blob itself is moved into the snapshot, or copied if it must stay. */
static bool place_blob(const rf_hub_snapshot *s, const rf_hub_file *file, const file_paths *paths, rf_error *err)
{
    if (!is_needed_elsewhere(s, file, paths->blob.text))
        return rf_fs_rename(paths->blob.text, paths->link.text) || fail_errno(err, paths->link.text);
    rf_mapping blob;
    bool ok = rf_file_map(paths->blob.text, &blob, err) &&
              rf_file_replace(paths->link.text, &(rf_str){(const char *)blob.bytes, blob.n_bytes}, 1, err);
    rf_file_unmap(&blob);
    if (ok)
        rf_fs_set_mode(paths->link.text, 0644); /* users may share a cache */
    return ok;
}

static bool link_blob(job *j, const rf_hub_file *file, const file_paths *paths, rf_error *err)
{
    const char *link = paths->link.text;
    if (is_linked(paths, file))
        return true;
    if (!make_parent(&paths->link, err) || (rf_is_file(link) && !set_aside(j, file, link, err)))
        return false;
    rf_buf target = {0};
    for (const char *slash = file->path; (slash = strchr(slash, '/')); slash++)
        rf_buf_puts(&target, "../");
    rf_buf_printf(&target, "../../blobs/%s", file->hash);
    rf_fs_delete(link);
    bool ok = rf_buf_check(&target, err);
    if (ok && !rf_fs_make_link(target.p, link) && errno != EEXIST)
        ok = place_blob(j->snapshot, file, paths, err);
    rf_buf_free(&target);
    return ok;
}

bool rf_hub_snapshot_prepare(const rf_hub_snapshot *s, rf_error *err)
{
    rf_path blobs;
    rf_local_copy copy;
    return rf_path_format(&blobs, err, "%s/blobs", s->folder.text) && rf_folder_make(blobs.text, 0777, err) &&
           rf_hub_snapshot_inspect(s, &copy, err) && check_space(s, copy.n_missing_bytes, err);
}

static job start_download(const rf_hub_snapshot *s, rf_hub_client *client, bool skips_weights)
{
    uint64_t n_bytes = 0;
    for (const rf_hub_file *file = s->files; file < s->files + s->n_files; file++)
        if (!skips_weights || !rf_hub_file_is_weights(file))
            n_bytes += file->n_bytes;
    return (job){client, s, rf_progress_start(n_bytes), skips_weights};
}

bool rf_hub_snapshot_download_small_files(const rf_hub_snapshot *s, rf_hub_client *client, rf_error *err)
{
    job j = start_download(s, client, true);
    return for_each_file(&j, fetch_blob, err);
}

bool rf_hub_snapshot_download(const rf_hub_snapshot *s, rf_hub_client *client, rf_error *err)
{
    rf_local_copy copy;
    if (!rf_hub_snapshot_inspect(s, &copy, err))
        return false;
    if (copy.n_missing_bytes)
        rf_log("downloading %s (%s)", s->name, rf_size_spell((double)copy.n_missing_bytes).text);
    job j = start_download(s, client, false);
    return for_each_file(&j, fetch_blob, err) && for_each_file(&j, link_blob, err);
}

bool rf_hub_snapshot_make_main(const rf_hub_snapshot *s, rf_error *err)
{
    rf_path ref;
    rf_str commit = rf_cstr(s->commit.text);
    if (!rf_path_format(&ref, err, "%s/refs/main", s->folder.text) || !make_parent(&ref, err) ||
        !rf_file_replace(ref.text, &commit, 1, err))
        return false;
    rf_fs_set_mode(ref.text, 0644); /* users may share a cache */
    return true;
}
