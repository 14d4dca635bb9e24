#include "os/walk.h"

#include <errno.h>

#include "base/buf.h"
#include "os/folder.h"
#include "os/fs.h"
#include "os/gitignore.h"

typedef struct {
    rf_entry_visitor *visit;
    void *context;
    rf_buf path;        /* of the current entry; absolute */
    size_t root_length; /* with its last slash */
    rf_gitignore ignore;
} walker;

/* A folder that is to be entered counts as RF_ENTRY_FILE. */
static rf_entry_kind classify(const walker *w, const char *name, bool *is_folder)
{
    rf_file_info info;
    bool exists = rf_fs_own_info(w->path.p, &info);
    *is_folder = exists && info.kind == RF_FILE_FOLDER;
    if (name[0] == '.')
        return RF_ENTRY_HIDDEN;
    if (rf_gitignore_matches(&w->ignore, w->path.p, *is_folder))
        return RF_ENTRY_IGNORED;
    if (!exists)
        return RF_ENTRY_UNREADABLE;
    if (info.kind == RF_FILE_LINK)
        return RF_ENTRY_LINK;
    if (info.kind == RF_FILE_SPECIAL)
        return RF_ENTRY_SPECIAL;
    return rf_fs_is_readable(w->path.p) ? RF_ENTRY_FILE : RF_ENTRY_UNREADABLE;
}

static bool walk_folder(walker *w, rf_error *err);

static bool walk_entry(walker *w, const char *name, rf_error *err)
{
    rf_buf_puts(&w->path, name);
    if (!rf_buf_check(&w->path, err))
        return false;
    bool is_folder;
    rf_entry_kind kind = classify(w, name, &is_folder);
    if (is_folder)
        rf_buf_putc(&w->path, '/');
    if (is_folder && kind == RF_ENTRY_FILE)
        return walk_folder(w, err);
    return w->visit(w->context, kind, w->path.p, w->path.p + w->root_length, err);
}

static bool walk_folder(walker *w, rf_error *err)
{
    if (!rf_buf_check(&w->path, err))
        return false;
    rf_names names = {0};
    size_t path_length = w->path.n, n_outer_rules = w->ignore.rules.n;
    bool ok = rf_folder_list(&names, w->path.p) ||
              rf_fail(err, RF_ERR_IO, "cannot list %s: %s; check its permissions", w->path.p, strerror(errno));
    ok = ok && rf_gitignore_load(&w->ignore, w->path.p, ".gitignore", err);
    for (size_t i = 0; ok && i < names.n; i++) {
        ok = walk_entry(w, names.items[i], err);
        rf_buf_truncate(&w->path, path_length);
    }
    rf_names_free(&names);
    w->ignore.rules.n = n_outer_rules;
    return ok;
}

bool rf_folder_walk(const char *folder, rf_entry_visitor *visit, void *context, rf_error *err)
{
    rf_path root;
    if (!rf_fs_real_path(folder, &root))
        return rf_fail(err, RF_ERR_IO, "cannot read %s: %s; check the path", folder, strerror(errno));
    walker w = {.visit = visit, .context = context};
    rf_buf_printf(&w.path, "%s%s", root.text, rf_str_ends(rf_cstr(root.text), "/") ? "" : "/");
    w.root_length = w.path.n;

    bool ok = rf_buf_check(&w.path, err) && rf_gitignore_load_parents(&w.ignore, w.path.p, err) && walk_folder(&w, err);
    rf_gitignore_free(&w.ignore);
    rf_buf_free(&w.path);
    return ok;
}
