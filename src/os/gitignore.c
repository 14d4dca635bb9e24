#include "os/gitignore.h"

#include <stdio.h>

#include "base/document.h"
#include "base/macros.h"
#include "base/wildcard.h"
#include "os/file.h"

static bool add_rule(rf_gitignore *ignore, rf_str line, size_t folder_length, rf_error *err)
{
    while (rf_str_ends(line, " ") && !rf_str_ends(line, "\\ "))
        line.n--;
    if (!line.n || line.p[0] == '#')
        return true;

    rf_ignore_rule rule = {.folder_length = folder_length};
    rule.is_negated = rf_str_starts(line, "!");
    if (rule.is_negated)
        line = rf_str_from(line, 1);
    rule.matches_only_folders = rf_str_ends(line, "/");
    if (rule.matches_only_folders)
        line.n--;
    rule.is_anchored = memchr(line.p, '/', line.n) != NULL;
    if (rf_str_starts(line, "/"))
        line = rf_str_from(line, 1);
    rule.pattern = rf_arena_copy(&ignore->patterns, line, err).p;
    return rule.pattern && rf_array_push(&ignore->rules, rule, err);
}

bool rf_gitignore_load(rf_gitignore *ignore, const char *folder, const char *name, rf_error *err)
{
    rf_path path;
    if (!rf_path_format(&path, err, "%s%s", folder, name))
        return false;
    if (!rf_is_file(path.text))
        return true;
    rf_buf bytes = {.max_bytes = 16 * RF_MIB}, text = {0};
    bool ok = rf_file_read(path.text, &bytes, err) && rf_document_decode(&text, rf_buf_str(&bytes), path.text, err);
    for (size_t at = 0; ok && at < text.n;) {
        rf_str line = {text.p + at, strcspn(text.p + at, "\n")};
        ok = add_rule(ignore, line, strlen(folder), err);
        at += line.n + 1;
    }
    rf_buf_free(&bytes);
    rf_buf_free(&text);
    return ok;
}

/* The length of the start of `folder` that is the nearest repository's root, or 0. */
static size_t find_repository(const char *folder)
{
    for (size_t length = strlen(folder); length > 0; length--) {
        rf_path git;
        rf_error ignored;
        if (folder[length - 1] != '/' || !rf_path_format(&git, &ignored, "%.*s.git", (int)length, folder))
            continue;
        if (rf_path_exists(git.text))
            return length;
    }
    return 0;
}

bool rf_gitignore_load_parents(rf_gitignore *ignore, const char *folder, rf_error *err)
{
    size_t root_length = find_repository(folder);
    if (!root_length)
        return true;
    rf_path parent;
    bool ok = rf_path_format(&parent, err, "%.*s", (int)root_length, folder) &&
              rf_gitignore_load(ignore, parent.text, ".git/info/exclude", err);
    for (size_t length = root_length; ok && folder[length]; length++)
        if (folder[length - 1] == '/')
            ok = rf_path_format(&parent, err, "%.*s", (int)length, folder) &&
                 rf_gitignore_load(ignore, parent.text, ".gitignore", err);
    return ok;
}

/* The text after the first slash, or NULL. */
static const char *next_component(const char *path)
{
    const char *slash = strchr(path, '/');
    return slash ? slash + 1 : NULL;
}

static bool first_components_match(const char *pattern, const char *path)
{
    char glob[RF_MAX_PATH], name[RF_MAX_PATH];
    snprintf(glob, sizeof glob, "%.*s", (int)strcspn(pattern, "/"), pattern);
    snprintf(name, sizeof name, "%.*s", (int)strcspn(path, "/"), path);
    return rf_wildcard_matches(glob, name);
}

/* Two stars match any number of folders, so wildcards are matched one component at a time. After a
 * mismatch, the latest double star takes one more component. */
static bool path_matches(const char *pattern, const char *path)
{
    const char *retry_pattern = NULL, *retry_path = NULL;
    while (path) {
        if (pattern && strcmp(pattern, "**") == 0)
            return true;
        if (pattern && strncmp(pattern, "**/", 3) == 0) {
            pattern = retry_pattern = next_component(pattern);
            retry_path = path;
        } else if (pattern && first_components_match(pattern, path)) {
            pattern = next_component(pattern);
            path = next_component(path);
        } else if (retry_pattern) {
            pattern = retry_pattern;
            path = retry_path = next_component(retry_path);
        } else {
            return false;
        }
    }
    return !pattern;
}

bool rf_gitignore_matches(const rf_gitignore *ignore, const char *path, bool is_folder)
{
    for (size_t i = ignore->rules.n; i > 0; i--) {
        const rf_ignore_rule *rule = &ignore->rules.items[i - 1];
        if (rule->matches_only_folders && !is_folder)
            continue;
        const char *subject = rule->is_anchored ? path + rule->folder_length : rf_path_name(path);
        if (path_matches(rule->pattern, subject))
            return !rule->is_negated;
    }
    return false;
}

void rf_gitignore_free(rf_gitignore *ignore)
{
    free(ignore->rules.items);
    rf_arena_free(&ignore->patterns);
    *ignore = (rf_gitignore){0};
}
