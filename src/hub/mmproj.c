#include "hub/mmproj.h"

#include <stdio.h>

#include "hub/cached.h"
#include "hub/download.h"
#include "hub/settings.h"

typedef struct {
    char repository[200]; /* OWNER/REPO */
    rf_hub_snapshot snapshot;
    rf_path root; /* of the snapshot's files */
} origin;

/* Reads CACHE/models--OWNER--REPO/snapshots/COMMIT/FILE. */
static bool find_origin(origin *o, const char *model_path)
{
    const rf_str prefix = RF_STR("/models--"), middle = RF_STR("/snapshots/");
    rf_path cache;
    rf_error ignored;
    rf_str path = rf_cstr(model_path);
    if (!rf_hub_cache(&cache, &ignored) || !rf_str_starts(path, cache.text))
        return false;
    path = rf_str_from(path, strlen(cache.text));
    size_t owner_end = rf_str_find(path, RF_STR("--"), prefix.n), repo_end = rf_str_find(path, middle, 0);
    if (!rf_str_starts(path, prefix.p) || repo_end == RF_NOT_FOUND || owner_end >= repo_end)
        return false;
    rf_str commit = rf_str_from(path, repo_end + middle.n), folder = rf_str_slice(path, 0, repo_end);
    if (commit.n <= RF_COMMIT_DIGITS + 1 || commit.p[RF_COMMIT_DIGITS] != '/')
        return false;

    rf_hub_snapshot *s = &o->snapshot;
    *s = (rf_hub_snapshot){.name = o->repository};
    snprintf(s->commit.text, sizeof s->commit.text, "%.*s", RF_COMMIT_DIGITS, commit.p);
    snprintf(o->repository, sizeof o->repository, "%.*s/%.*s", RF_STR_ARG(rf_str_slice(path, prefix.n, owner_end)),
             RF_STR_ARG(rf_str_slice(path, owner_end + 2, repo_end)));
    return rf_is_hash(s->commit.text, RF_COMMIT_DIGITS) &&
           rf_path_format(&s->folder, &ignored, "%s%.*s", cache.text, RF_STR_ARG(folder)) &&
           rf_path_format(&s->locks, &ignored, "%s/.locks%.*s", cache.text, RF_STR_ARG(folder)) &&
           rf_path_format(&o->root, &ignored, "%s/snapshots/%s", s->folder.text, s->commit.text);
}

bool rf_hub_is_cached_file(const char *model_path)
{
    return find_origin(&(origin){0}, model_path);
}

/* Replaces the listing with the hub's, and downloads the mmproj in that, if there is one. */
static bool download(origin *o, rf_listing *listing, rf_hub_file *file, rf_error *err)
{
    rf_hub_snapshot *s = &o->snapshot;
    rf_listing_free(listing);
    rf_hub_client *client = rf_hub_client_new(o->repository, true, err);
    bool ok = client && rf_hub_list_commit(client, &s->commit, listing, err);
    if (ok)
        *file = rf_listing_mmproj(listing);
    if (ok && file->path) {
        s->name = file->path;
        s->files = file;
        s->n_files = 1;
        ok = rf_hub_snapshot_prepare(s, err) && rf_hub_snapshot_download(s, client, err);
    }
    rf_hub_client_free(client);
    return ok;
}

bool rf_hub_find_mmproj(const char *model_path, bool downloads, rf_path *path, rf_error *err)
{
    origin o;
    *path->text = '\0';
    if (!find_origin(&o, model_path))
        return true;
    rf_listing listing = {0};
    bool ok = rf_hub_list_folder(&listing, o.root.text, err);
    rf_hub_file file = rf_listing_mmproj(&listing);
    if (ok && !file.path && downloads)
        ok = download(&o, &listing, &file, err);
    if (ok && file.path)
        ok = rf_path_format(path, err, "%s/%s", o.root.text, file.path);
    rf_listing_free(&listing);
    return ok;
}
