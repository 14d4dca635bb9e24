#include "hub/hub.h"

#include <dirent.h>
#include <strings.h>

#include "base/log.h"
#include "base/macros.h"
#include "format/safetensors.h"
#include "hub/download.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."

typedef struct {
    char repository[200]; /* OWNER/REPO */
    const char *quant;    /* or NULL */
    bool is_optional;
    rf_path home;
    rf_hub_place place;
} request;

static const char *variable(const char *name) /* NULL if it is empty */
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool is_offline(void)
{
    const char *value = variable("HF_HUB_OFFLINE");
    return value &&
           (!strcmp(value, "1") || !strcasecmp(value, "true") || !strcasecmp(value, "yes") || !strcasecmp(value, "on"));
}

static bool parse_name(request *r, const char *name, rf_error *err)
{
    size_t n_owner = strspn(name, NAME_CHARACTERS);
    size_t n_repo = name[n_owner] == '/' ? strspn(name + n_owner + 1, NAME_CHARACTERS) : 0;
    rf_str repository = {name, n_repo ? n_owner + 1 + n_repo : 0};
    const char *rest = name + repository.n;
    if (!n_owner || !n_repo || name[0] == '.' || name[n_owner + 1] == '.' || repository.n >= sizeof r->repository ||
        (*rest && (*rest != ':' || !rest[1])) || rf_str_ends(repository, ".gguf") ||
        rf_str_ends(repository, ".safetensors"))
        return rf_fail(err, RF_ERR_INPUT,
                       "there is no such file or folder; check the path, or name a repository on huggingface.co as "
                       "OWNER/REPO or OWNER/REPO:QUANT");
    memcpy(r->repository, name, repository.n);
    r->quant = *rest ? rest + 1 : NULL;
    return true;
}

/* `base`/`rest`, where a leading ~ is the user's home, as in huggingface_hub. */
static bool expand(rf_path *path, const char *base, const char *rest, rf_error *err)
{
    bool in_home = base[0] == '~' && (base[1] == '/' || !base[1]);
    const char *home = in_home ? variable("HOME") : "";
    if (!home)
        return rf_fail(err, RF_ERR_INPUT, "HOME is not set; set it, or set HF_HOME to a folder for downloads");
    return rf_path_format(path, err, "%s%s%s", home, base + in_home, rest);
}

static bool locate(request *r, rf_error *err)
{
    const char *home = variable("HF_HOME"), *xdg = variable("XDG_CACHE_HOME"), *stated = variable("HF_HUB_CACHE");
    stated = stated ? stated : variable("HUGGINGFACE_HUB_CACHE");
    bool has_home =
        home ? expand(&r->home, home, "", err) : expand(&r->home, xdg ? xdg : "~/.cache", "/huggingface", err);
    rf_path cache, folder;
    const char *repo = rf_path_name(r->repository);
    return (stated ? expand(&cache, stated, "", err) : has_home && expand(&cache, r->home.text, "/hub", err)) &&
           rf_path_format(&folder, err, "models--%.*s--%s", (int)(repo - 1 - r->repository), r->repository, repo) &&
           rf_path_format(&r->place.folder, err, "%s/%s", cache.text, folder.text) &&
           rf_path_format(&r->place.locks, err, "%s/.locks/%s", cache.text, folder.text);
}

/* From HF_TOKEN, or from where `hf auth login` left it. */
static void read_token(const request *r, rf_buf *token)
{
    rf_error ignored;
    rf_path path;
    const char *stated = variable("HF_TOKEN"), *file = variable("HF_TOKEN_PATH");
    if (stated)
        rf_buf_puts(token, stated);
    else if ((file || *r->home.text) && expand(&path, file ? file : r->home.text, file ? "" : "/token", &ignored))
        rf_file_read(path.text, token, &ignored);
}

/* The files under `root`/`inside`, a few folders deep. A link to a missing blob is no file. */
static bool list_folder(rf_listing *listing, const char *root, const char *inside, int depth, rf_error *err)
{
    rf_path path, relative;
    if (!rf_path_format(&path, err, "%s/%s", root, inside))
        return false;
    DIR *folder = opendir(path.text);
    bool ok = true;
    for (struct dirent *entry; ok && folder && (entry = readdir(folder));) {
        if (entry->d_name[0] == '.')
            continue;
        ok = rf_path_format(&relative, err, "%s%s%s", inside, *inside ? "/" : "", entry->d_name) &&
             rf_path_format(&path, err, "%s/%s", root, relative.text);
        if (ok && rf_is_file(path.text))
            ok = rf_listing_add(listing, (rf_hub_file){.path = relative.text}, err);
        else if (ok && depth > 0)
            ok = list_folder(listing, root, relative.text, depth - 1, err);
    }
    if (folder)
        closedir(folder);
    return ok;
}

static bool path_of_model(rf_path *path, const request *r, const char *commit, const char *gguf_path, rf_error *err)
{
    return rf_path_format(path, err, "%s/snapshots/%s%s%s", r->place.folder.text, commit, gguf_path ? "/" : "",
                          gguf_path ? gguf_path : "");
}

/* Whether a snapshot holds all of the model. If the hub is out of reach, what is here has to stand for the whole. */
static bool find_in_snapshot(const request *r, const char *commit, bool last_resort, rf_path *path)
{
    rf_error ignored;
    rf_listing listing = {0};
    rf_archive shards = {0};
    const char *gguf_path;
    bool found = path_of_model(path, r, commit, NULL, &ignored) && list_folder(&listing, path->text, "", 3, &ignored) &&
                 rf_listing_choose(&listing, r->quant, last_resort, &gguf_path, &ignored) &&
                 (gguf_path ? path_of_model(path, r, commit, gguf_path, &ignored)
                            : rf_safetensors_open(&shards, path->text, &ignored));
    rf_archive_close(&shards);
    rf_listing_free(&listing);
    return found;
}

static bool find_in_main(const request *r, bool last_resort, rf_path *path)
{
    rf_error ignored;
    rf_buf commit = {.max_bytes = 2 * RF_COMMIT_DIGITS};
    bool found = rf_path_format(path, &ignored, "%s/refs/main", r->place.folder.text) &&
                 rf_file_read(path->text, &commit, &ignored) && commit.n >= RF_COMMIT_DIGITS;
    if (found) {
        rf_buf_truncate(&commit, RF_COMMIT_DIGITS);
        found = find_in_snapshot(r, commit.p, last_resort, path);
    }
    rf_buf_free(&commit);
    return found;
}

static bool find_anywhere(const request *r, rf_path *path)
{
    rf_error ignored;
    if (find_in_main(r, true, path))
        return true;
    DIR *snapshots = path_of_model(path, r, "", NULL, &ignored) ? opendir(path->text) : NULL;
    bool found = false;
    for (struct dirent *entry; !found && snapshots && (entry = readdir(snapshots));)
        found = entry->d_name[0] != '.' && find_in_snapshot(r, entry->d_name, true, path);
    if (snapshots)
        closedir(snapshots);
    return found;
}

static bool download(const request *r, rf_path *path, rf_error *err)
{
    rf_buf token = {.max_bytes = 4096};
    read_token(r, &token);
    rf_hub_client *client = rf_hub_client_new(r->repository, rf_str_trim(rf_buf_str(&token)), err);
    rf_commit commit;
    rf_listing listing = {0};
    const char *gguf_path;
    bool ok = client && rf_hub_list(client, r->is_optional, &commit, &listing, err);
    if (ok)
        ok = rf_listing_choose(&listing, r->quant, true, &gguf_path, err) &&
             rf_hub_download(client, &r->place, &commit, &listing, err) &&
             path_of_model(path, r, commit.text, gguf_path, err);
    else if (err->code == RF_ERR_BUSY && (ok = find_anywhere(r, path)))
        rf_warn("the hub cannot be reached, so %s will stand for %s", path->text, r->place.name);
    if (!ok && err->code == RF_ERR_BUSY)
        err->code = RF_ERR_IO;
    rf_listing_free(&listing);
    rf_hub_client_free(client);
    rf_buf_free(&token);
    return ok;
}

static bool resolve_repository(const char *name, bool is_optional, rf_path *path, rf_error *err)
{
    request r = {.is_optional = is_optional, .place.name = name};
    if (!parse_name(&r, name, err) || !locate(&r, err))
        return false;
    if (find_in_main(&r, false, path))
        return true;
    if (!is_offline())
        return download(&r, path, err);
    return find_anywhere(&r, path) ||
           rf_fail(err, RF_ERR_IO, "not a file or folder here, nor whole in %s; unset HF_HUB_OFFLINE to download it",
                   r.place.folder.text);
}

static bool resolve(const char *name, bool is_optional, rf_path *path, rf_error *err)
{
    if (!expand(path, name, "", err))
        return false;
    if (rf_is_file(path->text) || rf_is_folder(path->text))
        return true;
    return resolve_repository(name, is_optional, path, err) || rf_fail_in(err, "%s", name);
}

bool rf_hub_resolve(const char *name, rf_path *path, rf_error *err)
{
    return resolve(name, false, path, err);
}

bool rf_hub_resolve_optional(const char *name, rf_path *path, rf_error *err)
{
    return resolve(name, true, path, err);
}
