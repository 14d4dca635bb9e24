#include "hub/removal.h"

#include <errno.h>

#include "hub/cached.h"
#include "hub/settings.h"

typedef struct rf_removed_file {
    const char *path; /* in the snapshot */
    const char *blob; /* the blob to delete with it, or NULL */
    bool is_link;
    rf_file_info target;
} removed_file;

void rf_removal_free(rf_removal *removal)
{
    free(removal->files.items);
    rf_arena_free(&removal->arena);
}

static rf_path parent_of(const char *path)
{
    rf_path parent = {""};
    memcpy(parent.text, path, rf_path_name(path) - 1 - path);
    return parent;
}

static bool has_no_link(const char *path)
{
    rf_path real;
    return rf_fs_real_path(path, &real) && strcmp(real.text, path) == 0;
}

/* The cache's own folder may be a link. */
static bool find_repository(rf_removal *removal, const char *repository, rf_error *err)
{
    rf_path cache, real;
    if (!rf_hub_cache(&cache, err))
        return false;
    if (!rf_fs_real_path(cache.text, &real))
        return rf_fail(err, RF_ERR_IO, "cannot read %s: %s", cache.text, strerror(errno));
    const char *repo = rf_path_name(repository);
    return rf_path_format(&removal->folder, err, "%s/models--%.*s--%s", real.text, (int)(repo - 1 - repository),
                          repository, repo);
}

static bool add_file(rf_removal *removal, const char *snapshot, const char *inside, rf_error *err)
{
    rf_path path, blobs, target;
    if (!rf_path_format(&path, err, "%s/%s", snapshot, inside) ||
        !rf_path_format(&blobs, err, "%s/blobs", removal->folder.text))
        return false;
    if (!has_no_link(parent_of(path.text).text))
        return rf_fail(err, RF_ERR_INPUT,
                       "%s is reached through a link, which riffle does not follow; delete it yourself", path.text);
    rf_file_info own;
    removed_file file = {0};
    if (!rf_fs_own_info(path.text, &own) || !rf_fs_real_path(path.text, &target) ||
        !rf_fs_info(target.text, &file.target))
        return rf_fail(err, RF_ERR_IO, "cannot read %s: %s", path.text, strerror(errno));
    file.is_link = own.kind == RF_FILE_LINK;
    bool has_blob = file.is_link && strcmp(parent_of(target.text).text, blobs.text) == 0;
    file.path = rf_arena_copy(&removal->arena, rf_cstr(path.text), err).p;
    file.blob = has_blob ? rf_arena_copy(&removal->arena, rf_cstr(target.text), err).p : NULL;
    return file.path && (file.blob || !has_blob) && rf_array_push(&removal->files, file, err);
}

static int count_models(const rf_listing *listing)
{
    int n = 0;
    for (size_t i = 0; i < listing->files.n; i++)
        n += rf_listing_quant_of(listing->files.items[i].path).n > 0;
    return n;
}

/* A separate MTP head and a vision encoder go with the last model that could use them. */
static bool add_files(rf_removal *removal, const rf_downloaded_model *model, rf_error *err)
{
    rf_path snapshot;
    rf_listing listing = {0};
    const char *gguf_path;
    bool ok = rf_path_format(&snapshot, err, "%s/snapshots/%s", removal->folder.text, model->commit) &&
              rf_hub_list_folder(&listing, snapshot.text, err);
    bool is_last = count_models(&listing) == 1;
    const char *mmproj = rf_listing_mmproj(&listing).path;
    ok = ok && rf_listing_choose(&listing, model->gguf_path, false, &gguf_path, err);
    for (size_t i = 0; ok && i < listing.files.n; i++)
        ok = add_file(removal, snapshot.text, listing.files.items[i].path, err);
    if (ok && is_last && listing.mtp_head.path)
        ok = add_file(removal, snapshot.text, listing.mtp_head.path, err);
    if (ok && is_last && mmproj && gguf_path)
        ok = add_file(removal, snapshot.text, mmproj, err);
    rf_listing_free(&listing);
    return ok;
}

static void spare_if_used(void *context, const char *user_path, rf_file_id used)
{
    rf_removal *removal = context;
    removed_file *end = RF_END(&removal->files);
    for (const removed_file *file = removal->files.items; file < end; file++)
        if (strcmp(file->path, user_path) == 0)
            return;
    for (removed_file *file = removal->files.items; file < end; file++)
        if (rf_is_same_file(file->target.id, used))
            file->blob = NULL;
}

static void count_bytes(rf_removal *removal)
{
    removal->n_files = removal->files.n;
    for (size_t i = 0; i < removal->files.n; i++) {
        const removed_file *file = &removal->files.items[i];
        if (file->blob || !file->is_link)
            removal->freed_bytes += file->target.n_bytes;
        else
            removal->kept_bytes += file->target.n_bytes;
    }
}

bool rf_removal_plan(rf_removal *removal, const rf_downloaded_model *model, rf_error *err)
{
    removal->commit = model->commit;
    if (!find_repository(removal, model->repository, err) || !add_files(removal, model, err) ||
        !rf_hub_each_snapshot_file(removal->folder.text, spare_if_used, removal, err))
        return false;
    count_bytes(removal);
    return true;
}

static bool delete_file(const char *path, rf_error *err)
{
    if (!rf_fs_delete(path) && errno != ENOENT) /* two of the files may have one blob */
        return rf_fail(err, RF_ERR_IO, "cannot delete %s: %s", path, strerror(errno));
    return true;
}

/* Removes the folders above `path` that are empty, up to the repository's own. */
static void remove_empty_parents(const rf_removal *removal, const char *path)
{
    rf_path folder = parent_of(path);
    while (strlen(folder.text) >= strlen(removal->folder.text) && rf_fs_delete_folder(folder.text))
        folder = parent_of(folder.text);
}

/* huggingface_hub takes a branch without its snapshot for a damaged cache. */
static bool forget_branch(const rf_removal *removal, rf_error *err)
{
    rf_path snapshot, ref;
    rf_commit main;
    if (!rf_path_format(&snapshot, err, "%s/snapshots/%s", removal->folder.text, removal->commit) ||
        !rf_path_format(&ref, err, "%s/refs/main", removal->folder.text))
        return false;
    bool is_main =
        rf_hub_main_commit(removal->folder.text, &main, &(rf_error){0}) && !strcmp(main.text, removal->commit);
    if (!is_main || rf_is_folder(snapshot.text) || !has_no_link(ref.text))
        return true;
    if (!delete_file(ref.text, err))
        return false;
    remove_empty_parents(removal, ref.text);
    return true;
}

bool rf_removal_run(const rf_removal *removal, rf_error *err)
{
    for (const removed_file *file = removal->files.items; file < RF_END(&removal->files); file++) {
        if (!delete_file(file->path, err) || (file->blob && !delete_file(file->blob, err)))
            return false;
        remove_empty_parents(removal, file->path);
        if (file->blob)
            remove_empty_parents(removal, file->blob);
    }
    return forget_branch(removal, err);
}
