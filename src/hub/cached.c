#include "hub/cached.h"

#include <errno.h>

#include "format/safetensors.h"
#include "model/load/tensors.h"
#include "os/folder.h"

enum { MAX_DEPTH = 3 };

typedef struct {
    const char *folder, *quant;
    rf_cached_scope scope;
    rf_path *path;
    rf_error problem; /* why the latest snapshot would not do */
} search;

/* Lists the files under `root`/`inside`. Links to missing blobs are left out. */
static bool list_folder(rf_listing *listing, const char *root, const char *inside, int depth, rf_error *err)
{
    rf_path path, relative;
    if (!rf_path_format(&path, err, "%s/%s", root, inside))
        return false;
    rf_names names = {0};
    bool ok = rf_folder_list_or_none(&names, path.text, err);
    for (size_t i = 0; ok && i < names.n; i++) {
        if (names.items[i][0] == '.')
            continue;
        ok = rf_path_format(&relative, err, "%s%s%s", inside, *inside ? "/" : "", names.items[i]) &&
             rf_path_format(&path, err, "%s/%s", root, relative.text);
        if (ok && rf_is_file(path.text))
            ok = rf_listing_add(listing, (rf_hub_file){.path = relative.text}, err);
        else if (ok && depth < MAX_DEPTH)
            ok = list_folder(listing, root, relative.text, depth + 1, err);
    }
    rf_names_free(&names);
    return ok;
}

bool rf_hub_list_folder(rf_listing *listing, const char *root, rf_error *err)
{
    return list_folder(listing, root, "", 0, err);
}

bool rf_hub_is_complete_folder(const char *folder, const rf_listing *listing, rf_error *err)
{
    rf_tensor_file shards = {0};
    bool is_complete =
        rf_safetensors_open(&shards, folder, err) && (rf_listing_has_tokenizer(listing) || rf_holds_only_head(&shards));
    rf_tensor_file_close(&shards);
    return is_complete;
}

static bool find_in_snapshot(search *s, const char *commit)
{
    rf_error *problem = &s->problem;
    rf_listing listing = {0};
    const char *gguf_path;
    bool found = rf_path_format(s->path, problem, "%s/snapshots/%s", s->folder, commit) &&
                 rf_hub_list_folder(&listing, s->path->text, problem) &&
                 rf_listing_choose(&listing, s->quant, s->scope == RF_CACHED_ANY, &gguf_path, problem);
    if (found && gguf_path)
        found = rf_path_format(s->path, problem, "%s/snapshots/%s/%s", s->folder, commit, gguf_path);
    else if (found)
        found = rf_hub_is_complete_folder(s->path->text, &listing, problem);
    rf_listing_free(&listing);
    return found;
}

bool rf_hub_main_commit(const char *folder, rf_commit *commit, rf_error *err)
{
    rf_path ref;
    rf_buf text = {.max_bytes = 2 * RF_COMMIT_DIGITS};
    bool found = rf_path_format(&ref, err, "%s/refs/main", folder) && rf_file_read(ref.text, &text, err) &&
                 text.n >= RF_COMMIT_DIGITS;
    if (found) {
        rf_buf_truncate(&text, RF_COMMIT_DIGITS);
        found = rf_is_hash(text.p, RF_COMMIT_DIGITS);
    }
    if (found)
        memcpy(commit->text, text.p, RF_COMMIT_DIGITS + 1);
    rf_buf_free(&text);
    return found;
}

static bool find_in_main(search *s)
{
    rf_commit commit;
    return rf_hub_main_commit(s->folder, &commit, &s->problem) && find_in_snapshot(s, commit.text);
}

static bool find_in_any_snapshot(search *s)
{
    rf_path path;
    rf_names commits = {0};
    if (rf_path_format(&path, &s->problem, "%s/snapshots", s->folder))
        rf_folder_list_or_none(&commits, path.text, &s->problem);
    bool found = false;
    for (size_t i = 0; i < commits.n && !found && s->problem.code != RF_ERR_MEMORY; i++)
        found = commits.items[i][0] != '.' && find_in_snapshot(s, commits.items[i]);
    rf_names_free(&commits);
    return found;
}

bool rf_hub_find_cached(const char *folder, const char *quant, rf_cached_scope scope, rf_path *path, rf_error *err)
{
    search s = {folder, quant, scope, .path = path};
    if (find_in_main(&s))
        return true;
    if (s.problem.code != RF_ERR_MEMORY && scope == RF_CACHED_ANY && find_in_any_snapshot(&s))
        return true;
    *path->text = '\0';
    return s.problem.code != RF_ERR_MEMORY || rf_fail_memory(err);
}

/* The folders that are being visited, innermost first. A link back to one of them is a loop. */
typedef struct ancestor {
    rf_file_id id;
    const struct ancestor *parent;
} ancestor;

/* Returns an errno. */
static int visit_entry(const char *path, const ancestor *parent, rf_snapshot_visitor *visit, void *context)
{
    rf_file_info info;
    if (!rf_fs_info(path, &info))
        return errno == ENOENT || errno == ELOOP ? 0 : errno; /* a link to nothing uses nothing */
    if (info.kind == RF_FILE_REGULAR)
        visit(context, path, info.id);
    if (info.kind != RF_FILE_FOLDER)
        return 0;
    for (const ancestor *above = parent; above; above = above->parent)
        if (rf_is_same_file(above->id, info.id))
            return 0;

    rf_names names = {0};
    int problem = rf_folder_list(&names, path) ? 0 : errno;
    for (size_t i = 0; !problem && i < names.n; i++) {
        rf_buf inner = {0};
        rf_buf_printf(&inner, "%s/%s", path, names.items[i]);
        problem = inner.failure ? ENOMEM : visit_entry(inner.p, &(ancestor){info.id, parent}, visit, context);
        rf_buf_free(&inner);
    }
    rf_names_free(&names);
    return problem;
}

bool rf_hub_each_snapshot_file(const char *folder, rf_snapshot_visitor *visit, void *context, rf_error *err)
{
    rf_path snapshots;
    if (!rf_path_format(&snapshots, err, "%s/snapshots", folder))
        return false;
    int problem = visit_entry(snapshots.text, NULL, visit, context);
    return !problem || rf_fail(err, RF_ERR_IO, "cannot tell which files the other snapshots in %s use: %s",
                               snapshots.text, strerror(problem));
}
