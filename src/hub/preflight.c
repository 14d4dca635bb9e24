#include "hub/preflight.h"

#include <errno.h>
#include <stdio.h>

#include "base/log.h"
#include "base/macros.h"
#include "format/gguf.h"
#include "model/draft/head.h"
#include "model/embedding/embedder.h"
#include "os/io.h"

/* A header's length is not known in advance, so the range that is asked for grows until it covers the header. */
enum { FIRST_RANGE_BYTES = 64 * 1024, RANGE_GROWTH = 4, MAX_HEADER_MIB = 128 };

typedef enum { ACCEPTED, FAILED, UNCHECKED } verdict; /* the last two come with an error */

/* One file of the snapshot. It is either in the cache, or replaced by its header. */
typedef struct {
    const rf_hub_file *file;
    rf_buf header; /* empty until it is fetched */
} stand_in;

typedef struct {
    const rf_hub_snapshot *snapshot;
    rf_hub_client *client;
    rf_hub_role role;
    const char *target_path;
    stand_in *stand_ins; /* [snapshot->n_files] */
} preflight;

static bool is_gguf(const rf_hub_file *file)
{
    return rf_str_ends(rf_cstr(file->path), ".gguf");
}

static verdict cannot_create(const char *what, rf_error *err)
{
    rf_error_set(err, RF_ERR_IO, "cannot create %s: %s", what, strerror(errno));
    return UNCHECKED;
}

static bool append_to_header(void *header, uint64_t offset, rf_str bytes, rf_error *err)
{
    rf_buf_truncate(header, offset);
    rf_buf_put(header, bytes);
    return rf_buf_check(header, err);
}

static bool ends_inside_header(const rf_hub_file *file, rf_str start)
{
    if (is_gguf(file))
        return rf_gguf_ends_inside_header(start);
    uint64_t json_bytes = 0; /* a safetensors file begins with the length of its header */
    if (start.n < sizeof json_bytes)
        return true;
    memcpy(&json_bytes, start.p, sizeof json_bytes);
    return json_bytes > start.n - sizeof json_bytes && json_bytes <= MAX_HEADER_MIB * RF_MIB;
}

static verdict fetch_header(const preflight *p, const rf_hub_file *file, rf_buf *header, rf_error *err)
{
    uint64_t max_bytes = RF_MIN(file->n_bytes, MAX_HEADER_MIB * RF_MIB);
    for (uint64_t end = FIRST_RANGE_BYTES; header->n < max_bytes; end *= RANGE_GROWTH) {
        if (!rf_hub_fetch(p->client, &p->snapshot->commit, file, header->n, RF_MIN(end, max_bytes), append_to_header,
                          header, err)) {
            rf_error_prefix(err, "%s", file->path);
            return err->code == RF_ERR_UNSUPPORTED ? UNCHECKED : FAILED;
        }
        if (!ends_inside_header(file, rf_buf_str(header)))
            break;
    }
    return ACCEPTED;
}

/* Writes a sparse file of `n_bytes` that begins with `start`. */
static verdict write_stand_in(const char *path, rf_str start, uint64_t n_bytes, rf_error *err)
{
    int fd = rf_io_open(path, RF_OPEN_WRITE | RF_OPEN_NEW);
    bool is_written = fd >= 0 && rf_io_resize(fd, n_bytes) && rf_file_write_all(fd, start);
    verdict result = is_written ? ACCEPTED : cannot_create(path, err);
    if (fd >= 0)
        rf_io_close(fd);
    return result;
}

/* Where there are no symbolic links, a cached file gets a stand-in too. */
static verdict link_or_copy(const char *cached, const char *link, rf_error *err)
{
    rf_path source;
    if (rf_fs_real_path(cached, &source) && rf_fs_make_link(source.text, link))
        return ACCEPTED;
    rf_mapping file;
    if (!rf_file_map(cached, &file, err))
        return UNCHECKED;
    rf_str start = {(const char *)file.bytes, RF_MIN(file.n_bytes, MAX_HEADER_MIB * RF_MIB)};
    verdict result = write_stand_in(link, start, file.n_bytes, err);
    rf_file_unmap(&file);
    return result;
}

/* A GGUF leaves its subfolder, and a setting such as 1_Pooling/config.json stays in it. `parent` gets the link's
 * folder. */
static bool find_link(rf_path *link, rf_path *parent, const char *folder, const rf_hub_file *file, rf_error *err)
{
    const char *name = rf_path_name(file->path);
    int n_inside = is_gguf(file) ? 0 : (int)(name - file->path);
    return rf_path_format(parent, err, "%s/%.*s", folder, n_inside, file->path) &&
           rf_path_format(link, err, "%s%s", parent->text, name);
}

/* Links the file into `folder`, unless it is neither in the cache nor replaced by its header yet. */
static verdict link_file(const preflight *p, const stand_in *s, const char *folder, rf_error *err)
{
    rf_path cached, link, parent;
    if (!s->header.n && !rf_hub_snapshot_find(p->snapshot, s->file, &cached))
        return ACCEPTED;
    if (!find_link(&link, &parent, folder, s->file, err) || !rf_folder_make(parent.text, 0700, err))
        return UNCHECKED;
    if (s->header.n)
        return write_stand_in(link.text, rf_buf_str(&s->header), s->file->n_bytes, err);
    return link_or_copy(cached.text, link.text, err);
}

static void remove_folder(const preflight *p, const char *folder)
{
    rf_path link, parent;
    for (size_t i = 0; i < p->snapshot->n_files; i++) {
        if (!find_link(&link, &parent, folder, p->stand_ins[i].file, &(rf_error){0}))
            continue;
        rf_fs_delete(link.text);
        rf_fs_delete_folder(parent.text); /* once it is empty */
    }
    rf_fs_delete_folder(folder);
}

static bool opens_as_model(const char *path, rf_error *err)
{
    rf_model *model = rf_model_open(path, err);
    bool ok = model != NULL;
    rf_model_close(model);
    return ok;
}

static bool opens_as_reranker(const char *path, rf_error *err)
{
    rf_backend *cpu = rf_cpu_open(1, NULL, err);
    if (!cpu)
        return false;
    rf_encoder *encoder = rf_encoder_open(path, cpu, err);
    bool ok = encoder != NULL;
    rf_encoder_close(encoder);
    cpu->close(cpu);
    return ok;
}

static bool opens_as_embedder(const char *path, rf_error *err)
{
    rf_backend *cpu = rf_cpu_open(1, NULL, err);
    if (!cpu)
        return false;
    rf_embedder *embedder = rf_embedder_open(path, (rf_embedder_config){0}, cpu, err);
    bool ok = embedder != NULL;
    rf_embedder_close(embedder);
    cpu->close(cpu);
    return ok;
}

static bool opens_as_draft_head(const char *path, const char *target_path, rf_error *err)
{
    rf_model *target = rf_model_open(target_path, err);
    bool ok = target && rf_model_attach(target, path, err);
    rf_model_close(target);
    return ok;
}

static bool opens(const preflight *p, const char *path, rf_error *err)
{
    switch (p->role) {
    case RF_ROLE_RERANKER:
        return opens_as_reranker(path, err);
    case RF_ROLE_EMBEDDING_MODEL:
        return opens_as_embedder(path, err);
    case RF_ROLE_DRAFT_HEAD:
        return opens_as_draft_head(path, p->target_path, err);
    case RF_ROLE_ANY:
        return opens_as_model(path, err) || rf_is_draft_head(path) || opens_as_reranker(path, &(rf_error){0}) ||
               opens_as_embedder(path, &(rf_error){0});
    default:
        return opens_as_model(path, err);
    }
}

/* Removes the temporary folder's path from a loader's message, where it appears as "FOLDER/FILE" or "FOLDER: ". */
static void hide_folder(rf_error *err, const char *folder)
{
    for (char *at = strstr(err->message, folder); at; at = strstr(at, folder)) {
        const char *rest = at + strlen(folder);
        rest += strspn(rest, "/: ");
        memmove(at, rest, strlen(rest) + 1);
    }
}

static verdict open_in_folder(const preflight *p, const char *folder, rf_error *err)
{
    for (size_t i = 0; i < p->snapshot->n_files; i++)
        if (link_file(p, &p->stand_ins[i], folder, err) != ACCEPTED)
            return UNCHECKED;
    const rf_hub_file *first = &p->snapshot->files[0];
    rf_path path;
    if (!rf_path_format(&path, err, "%s/%s", folder, is_gguf(first) ? rf_path_name(first->path) : ""))
        return UNCHECKED;
    if (opens(p, path.text, err))
        return ACCEPTED;
    hide_folder(err, folder);
    if (err->code != RF_ERR_INPUT && err->code != RF_ERR_UNSUPPORTED)
        return UNCHECKED;
    rf_error_prefix(err, "its weights were not downloaded, since riffle cannot use them");
    return FAILED;
}

/* Runs the loader on the files that there are so far. */
static verdict try_loader(const preflight *p, rf_error *err)
{
    rf_path folder;
    if (!rf_folder_make_temporary(&folder, err))
        return UNCHECKED;
    verdict result = open_in_folder(p, folder.text, err);
    remove_folder(p, folder.text);
    return result;
}

/* A model may have hundreds of shards, so its config is checked before their headers are fetched. At this point the
 * loader always fails, if only for the missing weights; only an unsupported config counts. */
static bool has_unsupported_config(const preflight *p, rf_error *err)
{
    bool is_language_model = p->role == RF_ROLE_MODEL || p->role == RF_ROLE_SCORING_MODEL;
    if (!is_language_model || is_gguf(&p->snapshot->files[0]))
        return false;
    return try_loader(p, err) == FAILED && err->code == RF_ERR_UNSUPPORTED;
}

static verdict check(const preflight *p, rf_error *err)
{
    if (!rf_hub_snapshot_download_small_files(p->snapshot, p->client, err) || has_unsupported_config(p, err))
        return FAILED;
    for (stand_in *s = p->stand_ins; s < p->stand_ins + p->snapshot->n_files; s++) {
        if (rf_hub_snapshot_find(p->snapshot, s->file, &(rf_path){""}))
            continue;
        verdict result = fetch_header(p, s->file, &s->header, err);
        if (result != ACCEPTED)
            return result;
    }
    return try_loader(p, err);
}

static bool lacks_weights(const rf_hub_snapshot *snapshot)
{
    for (const rf_hub_file *file = snapshot->files; file < snapshot->files + snapshot->n_files; file++)
        if (rf_hub_file_is_weights(file) && !rf_hub_snapshot_find(snapshot, file, &(rf_path){""}))
            return true;
    return false;
}

bool rf_hub_preflight(const rf_hub_snapshot *snapshot, rf_hub_client *client, rf_hub_role role, const char *target_path,
                      rf_error *err)
{
    if (!lacks_weights(snapshot))
        return true;
    preflight p = {snapshot, client, role, target_path, rf_alloc(snapshot->n_files, sizeof(stand_in), err)};
    if (!p.stand_ins)
        return false;
    for (size_t i = 0; i < snapshot->n_files; i++)
        p.stand_ins[i] = (stand_in){.file = &snapshot->files[i]};

    rf_log("checking that riffle can load %s before downloading it", snapshot->name);
    verdict result = check(&p, err);
    if (result == UNCHECKED)
        rf_warn("downloading %s unchecked: %s", snapshot->name, err->message);

    for (size_t i = 0; i < snapshot->n_files; i++)
        rf_buf_free(&p.stand_ins[i].header);
    free(p.stand_ins);
    return result != FAILED;
}
