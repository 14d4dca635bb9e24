#include "hub/settings.h"

#include <stdio.h>

#include "base/utf8.h"
#include "os/env.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

static const char *variable_or(const char *name, const char *older_name)
{
    return rf_env(rf_env(name) ? name : older_name);
}

static bool is_true(const char *value)
{
    return value &&
           (!strcmp(value, "1") || !strcasecmp(value, "true") || !strcasecmp(value, "yes") || !strcasecmp(value, "on"));
}

const char *rf_hub_offline(void)
{
    const char *name = rf_env("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE";
    return is_true(rf_env(name)) ? name : NULL;
}

static bool read_endpoint(rf_peer *hub, rf_error *err)
{
    rf_str stated = rf_cstr(rf_env("HF_ENDPOINT") ? rf_env("HF_ENDPOINT") : "https://huggingface.co");
    if (!rf_is_url(stated.p))
        return rf_fail(err, RF_ERR_INPUT, "HF_ENDPOINT must begin with https:// or http://; correct or unset it");
    while (rf_str_ends(stated, "/"))
        stated.n--;
    if (stated.n >= sizeof hub->url)
        return rf_fail(err, RF_ERR_INPUT, "HF_ENDPOINT is over %d bytes long; correct or unset it", RF_MAX_URL - 1);
    snprintf(hub->url, sizeof hub->url, "%.*s", RF_STR_ARG(stated));
    return true;
}

bool rf_path_from_home(rf_path *path, const char *text, rf_error *err)
{
    bool in_home = text[0] == '~' && (!text[1] || rf_is_path_separator(text[1]));
    const char *home = in_home ? rf_home_folder() : "";
    if (!home)
        return rf_fail(err, RF_ERR_INPUT, "HOME is not set; set it, or set HF_HOME to a folder for downloads");
    return rf_path_format(path, err, "%s%s", home, text + in_home);
}

/* Returns the value of the $NAME or ${NAME} that begins `text`, or NULL. `n_bytes` gets the reference's length. */
static const char *reference_at(const char *text, size_t *n_bytes)
{
    char name[256];
    int is_braced = text[1] == '{', n = (int)strspn(text + 1 + is_braced, NAME_CHARACTERS);
    snprintf(name, sizeof name, "%.*s", n, text + 1 + is_braced);
    *n_bytes = 1 + n + 2 * is_braced;
    return !is_braced || text[2 + n] == '}' ? getenv(name) : NULL;
}

/* Expands ~ and $NAME in `setting`, which no shell has done in a systemd unit, and appends `rest`. */
static bool expand(rf_path *path, const char *setting, const char *rest, rf_error *err)
{
    rf_path text, before;
    bool ok = rf_path_from_home(&text, setting, err);
    *path = (rf_path){""};
    for (size_t at = 0, n = 0; ok && text.text[at]; at += n) {
        const char *here = text.text + at, *value = *here == '$' ? reference_at(here, &n) : NULL;
        if (!value)
            n = 1 + strcspn(here + 1, "$");
        rf_str piece = value ? rf_cstr(value) : (rf_str){here, n};
        before = *path;
        ok = rf_path_format(path, err, "%s%.*s", before.text, RF_STR_ARG(piece));
    }
    before = *path;
    return ok && rf_path_format(path, err, "%s%s", before.text, rest);
}

static bool in_hf_home(rf_path *path, const char *name, rf_error *err)
{
    const char *home = rf_env("HF_HOME"), *xdg = rf_env("XDG_CACHE_HOME");
    const char *user_cache = xdg ? xdg : "~/.cache";
    char rest[32];
    snprintf(rest, sizeof rest, "%s/%s", home ? "" : "/huggingface", name);
    return expand(path, home ? home : user_cache, rest, err);
}

bool rf_hub_cache(rf_path *folder, rf_error *err)
{
    const char *stated = variable_or("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE");
    return stated ? expand(folder, stated, "", err) : in_hf_home(folder, "hub", err);
}

/* Reads the file that `hf auth login` writes. It may be missing or unreadable, since public models need no token. */
static bool read_token_file(rf_buf *text, rf_error *err)
{
    const char *stated = rf_env("HF_TOKEN_PATH");
    rf_path path;
    bool has_path = stated ? expand(&path, stated, "", err) : in_hf_home(&path, "token", err);
    return !has_path || !rf_is_file(path.text) || !rf_fs_is_readable(path.text) || rf_file_read(path.text, text, err);
}

static bool read_token(rf_peer *hub, rf_error *err)
{
    if (is_true(rf_env("HF_HUB_DISABLE_IMPLICIT_TOKEN")))
        return true;
    rf_buf file = {.max_bytes = RF_MAX_KEY};
    rf_str text = rf_str_trim(rf_cstr(variable_or("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")));
    bool ok = text.n || read_token_file(&file, err);
    text = text.n ? text : rf_buf_str(&file);
    text = rf_str_trim(rf_utf8_without_bom(text));
    if (ok && !rf_is_key(text))
        ok = rf_fail(err, RF_ERR_INPUT,
                     "the Hugging Face token is not one line of ASCII under %d bytes; correct HF_TOKEN, or run "
                     "`hf auth login` again",
                     RF_MAX_KEY);
    if (ok)
        snprintf(hub->secret, sizeof hub->secret, "%.*s", RF_STR_ARG(text));
    rf_buf_free(&file);
    return ok;
}

bool rf_hub_peer(rf_peer *hub, rf_error *err)
{
    *hub = (rf_peer){0};
    return read_endpoint(hub, err) && read_token(hub, err);
}
