#include "hub/downloaded.h"

#include "hub/cached.h"
#include "hub/hub.h"
#include "hub/settings.h"
#include "os/folder.h"

#define REPOSITORY_PREFIX "models--"

void rf_downloaded_free(rf_downloaded *list)
{
    free(list->models.items);
    rf_arena_free(&list->arena);
}

static bool keep(rf_downloaded *list, const char **text, rf_error *err)
{
    if (!*text)
        return true;
    *text = rf_arena_copy(&list->arena, rf_cstr(*text), err).p;
    return *text != NULL;
}

static bool add_model(rf_downloaded *list, rf_downloaded_model model, rf_error *err)
{
    return keep(list, &model.name, err) && keep(list, &model.path, err) && keep(list, &model.repository, err) &&
           keep(list, &model.commit, err) && keep(list, &model.gguf_path, err) &&
           rf_array_push(&list->models, model, err);
}

static int compare_paths(const void *a, const void *b)
{
    return strcmp(((const rf_hub_file *)a)->path, ((const rf_hub_file *)b)->path);
}

static bool list_in_order(rf_listing *listing, const char *folder, rf_error *err)
{
    if (!rf_hub_list_folder(listing, folder, err))
        return false;
    if (listing->files.n)
        qsort(listing->files.items, listing->files.n, sizeof *listing->files.items, compare_paths);
    return true;
}

bool rf_downloaded_add_folder(rf_downloaded *list, const char *folder, rf_error *err)
{
    rf_path root, path;
    if (!rf_path_from_home(&root, folder, err))
        return false;
    if (!rf_is_folder(root.text))
        return rf_fail(err, RF_ERR_INPUT, "%s is not a folder; name one that has models in it", folder);
    for (size_t n = strlen(root.text); n > 1 && root.text[n - 1] == '/'; n--)
        root.text[n - 1] = '\0';
    rf_listing listing = {0};
    bool ok = list_in_order(&listing, root.text, err);
    if (!ok && listing.files.n == RF_MAX_LISTED_FILES)
        rf_error_set(err, RF_ERR_INPUT, "%s has more than %d files; name a folder with fewer", folder,
                     RF_MAX_LISTED_FILES);
    for (size_t i = 0; ok && i < listing.files.n; i++) {
        const char *file = listing.files.items[i].path, *name = rf_path_name(file);
        bool is_safetensors = !strcmp(name, "model.safetensors") || !strcmp(name, "model.safetensors.index.json");
        if (!is_safetensors && !rf_listing_quant_of(file).n)
            continue;
        ok = rf_path_format(&path, err, "%s/%s", root.text, file);
        if (ok && is_safetensors)
            *strrchr(path.text, '/') = '\0';
        ok = ok && add_model(list, (rf_downloaded_model){path.text, .path = path.text}, err);
    }
    rf_listing_free(&listing);
    return ok;
}

static bool is_pinned_at(const rf_pin *pin, const char *path)
{
    rf_path pinned;
    rf_local_copy copy;
    return pin && pin->name && rf_hub_inspect(pin, &pinned, &copy, &(rf_error){0}) && strcmp(pinned.text, path) == 0;
}

static const char *catalog_name(const rf_downloaded_model *model)
{
    const rf_catalog *catalog = rf_catalog_get();
    for (const rf_catalog_model *entry = catalog->entries; entry < catalog->entries + catalog->n; entry++) {
        if (is_pinned_at(&entry->target, model->path) || is_pinned_at(entry->target.previous, model->path))
            return entry->target.name;
        if (is_pinned_at(&entry->checkpoint, model->path))
            return entry->checkpoint.name;
    }
    return NULL;
}

/* `model` has the snapshot's folder as its path, and no name. */
static bool add_cached(rf_downloaded *list, rf_downloaded_model model, rf_error *err)
{
    rf_path name, path;
    if (model.gguf_path) {
        if (!rf_path_format(&name, err, "%s:%.*s", model.repository,
                            RF_STR_ARG(rf_listing_quant_of(model.gguf_path))) ||
            !rf_path_format(&path, err, "%s/%s", model.path, model.gguf_path))
            return false;
        model.path = path.text;
    }
    model.name = catalog_name(&model);
    if (!model.name)
        model.name = model.gguf_path ? name.text : model.repository;
    return add_model(list, model, err);
}

static bool add_snapshot(rf_downloaded *list, const char *folder, const char *repository, const char *commit,
                         rf_error *err)
{
    rf_path root;
    rf_listing listing = {0};
    bool ok = rf_path_format(&root, err, "%s/snapshots/%s", folder, commit) && list_in_order(&listing, root.text, err);
    rf_downloaded_model model = {.path = root.text, .repository = repository, .commit = commit};
    if (ok && rf_hub_is_complete_folder(root.text, &listing, &(rf_error){0}))
        ok = add_cached(list, model, err);
    for (size_t i = 0; ok && i < listing.files.n; i++) {
        model.gguf_path = listing.files.items[i].path;
        if (rf_listing_quant_of(model.gguf_path).n)
            ok = add_cached(list, model, err);
    }
    rf_listing_free(&listing);
    return ok;
}

static bool add_repository(rf_downloaded *list, const char *cache, const char *name, rf_error *err)
{
    if (strncmp(name, REPOSITORY_PREFIX, strlen(REPOSITORY_PREFIX)) != 0)
        return true;
    const char *owner = name + strlen(REPOSITORY_PREFIX), *separator = strstr(owner, "--");
    if (!separator)
        return true;
    rf_path folder, snapshots, repository;
    rf_names commits = {0};
    if (!rf_path_format(&folder, err, "%s/%s", cache, name) ||
        !rf_path_format(&snapshots, err, "%s/snapshots", folder.text) ||
        !rf_path_format(&repository, err, "%.*s/%s", (int)(separator - owner), owner, separator + 2))
        return false;
    rf_commit main = {""};
    bool ok = rf_folder_list_or_none(&commits, snapshots.text, err);
    if (ok && rf_hub_main_commit(folder.text, &main, &(rf_error){0}))
        ok = add_snapshot(list, folder.text, repository.text, main.text, err);
    for (size_t i = 0; ok && i < commits.n; i++) {
        const char *commit = commits.items[i];
        if (commit[0] != '.' && strcmp(commit, main.text) != 0)
            ok = add_snapshot(list, folder.text, repository.text, commit, err);
    }
    rf_names_free(&commits);
    return ok;
}

bool rf_downloaded_add_cache(rf_downloaded *list, rf_error *err)
{
    rf_path cache;
    rf_names folders = {0};
    if (!rf_catalog_check(err) || !rf_hub_cache(&cache, err))
        return false;
    bool ok = rf_folder_list_or_none(&folders, cache.text, err);
    for (size_t i = 0; ok && i < folders.n; i++)
        ok = add_repository(list, cache.text, folders.items[i], err);
    rf_names_free(&folders);
    return ok;
}

static bool is_same(rf_str a, const char *b)
{
    return a.n == strlen(b) && strncasecmp(a.p, b, a.n) == 0;
}

bool rf_downloaded_matches(const rf_downloaded_model *model, const char *name)
{
    if (strcasecmp(name, model->name) == 0 || strcmp(name, model->path) == 0)
        return true;
    const rf_pin *pin = rf_catalog_pin(name); /* two of the catalog's entries may have one file */
    if (pin && is_pinned_at(rf_hub_pin_in_use(pin), model->path))
        return true;
    const char *repository = model->repository, *file = rf_path_name(model->path);
    bool is_gguf = rf_str_ends(rf_cstr(file), ".gguf");
    if (is_gguf ? is_same(rf_listing_stem_of(file), name)
                : strcasecmp(name, repository ? rf_path_name(repository) : file) == 0)
        return true;
    size_t n = repository ? strlen(repository) : 0;
    if (!repository || strncasecmp(name, repository, n) != 0)
        return false;
    if (name[n] != ':' || !model->gguf_path)
        return !name[n];
    const char *quant = name + n + 1;
    return is_same(rf_listing_quant_of(model->gguf_path), quant) || !strcmp(quant, model->gguf_path) ||
           !strcmp(quant, file);
}
