#include "hub/listing.h"

#include "base/macros.h"
#include "format/gguf.h"

#define DEFAULT_QUANT "Q4_K_M"
#define MTP_PREFIX "mtp-"
#define MAX_FILE_BYTES (1LL << 44) /* so that no sum of them overflows */

enum { MAX_PATH_BYTES = 1024 };

static const char *const setting_files[] = {
    "config.json",           "generation_config.json",    "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json",   "chat_template.json",
    "chat_template.jinja",   "preprocessor_config.json",  "processor_config.json",
    "modules.json",          "sentence_bert_config.json", "config_sentence_transformers.json",
    "1_Pooling/config.json",
};

bool rf_hub_file_is_weights(const rf_hub_file *file)
{
    return rf_str_ends(rf_cstr(file->path), ".gguf") || rf_str_ends(rf_cstr(file->path), ".safetensors");
}

bool rf_listing_add(rf_listing *listing, rf_hub_file file, rf_error *err)
{
    if (listing->files.n == RF_MAX_LISTED_FILES)
        return rf_fail(err, RF_ERR_UNSUPPORTED, "it has more than %d files; " RF_DOWNLOAD_IT_YOURSELF,
                       RF_MAX_LISTED_FILES);
    file.path = rf_arena_copy(&listing->arena, rf_cstr(file.path), err).p;
    if (!file.path)
        return false;
    if (file.hash) {
        file.hash = rf_arena_copy(&listing->arena, rf_cstr(file.hash), err).p;
        if (!file.hash)
            return false;
    }
    return rf_array_push(&listing->files, file, err);
}

bool rf_is_hash(const char *text, size_t n_digits)
{
    return text && strlen(text) == n_digits && strspn(text, "0123456789abcdef") == n_digits;
}

/* A backslash or a colon could leave the folder on Windows. */
static bool stays_inside(const char *path)
{
    return *path != '/' && *path != '.' && !strstr(path, "/.") && !strstr(path, "//") && !strpbrk(path, "\\:");
}

static bool add_entry(rf_listing *listing, const json_t *entry, rf_error *err)
{
    const json_t *large = json_object_get(entry, "lfs"), *source = json_is_object(large) ? large : entry;
    const char *path = json_string_value(json_object_get(entry, "path"));
    const char *hash = json_string_value(json_object_get(source, "oid"));
    json_int_t n_bytes = json_integer_value(json_object_get(source, "size"));
    if (!rf_str_is(rf_json_str(json_object_get(entry, "type")), "file") || !path || strlen(path) > MAX_PATH_BYTES ||
        !stays_inside(path))
        return true;
    if (hash && *hash == '*') {
        listing->is_gated = true;
        return true;
    }
    if (!rf_is_hash(hash, source == large ? 64 : 40) || n_bytes < 0 || n_bytes > MAX_FILE_BYTES)
        return rf_fail(err, RF_ERR_INPUT, "the hash or size of a file is malformed");
    return rf_listing_add(listing, (rf_hub_file){path, (uint64_t)n_bytes, .hash = hash}, err);
}

bool rf_listing_add_page(rf_listing *listing, const json_t *page, rf_error *err)
{
    bool ok = json_is_array(page) || rf_fail(err, RF_ERR_INPUT, "the list of files is not a list");
    for (size_t i = 0; ok && i < json_array_size(page); i++)
        ok = add_entry(listing, json_array_get(page, i), err);
    return ok;
}

void rf_listing_free(rf_listing *listing)
{
    free(listing->files.items);
    rf_arena_free(&listing->arena);
    *listing = (rf_listing){0};
}

static bool has_file(const rf_listing *listing, const char *path)
{
    for (size_t i = 0; i < listing->files.n; i++)
        if (strcmp(listing->files.items[i].path, path) == 0)
            return true;
    return false;
}

bool rf_listing_has_tokenizer(const rf_listing *listing)
{
    return has_file(listing, "tokenizer.json") || has_file(listing, "tekken.json") || has_file(listing, "vocab.txt");
}

static void keep_safetensors(rf_listing *listing)
{
    bool sharded = !has_file(listing, "model.safetensors");
    bool needs_tekken = !has_file(listing, "tokenizer.json");
    size_t n_kept = 0;
    for (size_t i = 0; i < listing->files.n; i++) {
        rf_str path = rf_cstr(listing->files.items[i].path);
        bool is_shard = rf_str_starts(path, "model") && rf_str_ends(path, ".safetensors") && !strchr(path.p, '/');
        bool keep = sharded ? is_shard || rf_str_is(path, "model.safetensors.index.json")
                            : rf_str_is(path, "model.safetensors");
        for (size_t j = 0; j < RF_COUNT(setting_files); j++)
            keep = keep || rf_str_is(path, setting_files[j]);
        if (keep || rf_str_is(path, "vocab.txt") || (needs_tekken && rf_str_is(path, "tekken.json")))
            listing->files.items[n_kept++] = listing->files.items[i];
    }
    listing->files.n = n_kept;
}

/* A GGUF's path without ".gguf", or without "-00001-of-0000N.gguf" if it is split. Empty for other files. */
static rf_str gguf_stem(const char *path, int *n_parts)
{
    size_t n_stem = rf_gguf_split_stem(path, n_parts);
    if (n_stem)
        return (rf_str){path, n_stem};
    *n_parts = 1;
    return (rf_str){path, rf_str_ends(rf_cstr(path), ".gguf") ? strlen(path) - strlen(".gguf") : 0};
}

static bool is_mtp_head(const char *path)
{
    return strncasecmp(rf_path_name(path), MTP_PREFIX, strlen(MTP_PREFIX)) == 0 && rf_str_ends(rf_cstr(path), ".gguf");
}

/* MTP heads, vision towers and calibration data are GGUF files too, but not models. */
static bool is_auxiliary(const char *path)
{
    bool is_in_mtp_folder = strncasecmp(path, "MTP/", strlen("MTP/")) == 0;
    return is_mtp_head(path) || is_in_mtp_folder || strcasestr(path, "mmproj") ||
           rf_str_starts(rf_cstr(rf_path_name(path)), "imatrix");
}

rf_str rf_listing_stem_of(const char *path)
{
    int n_parts;
    rf_str stem = gguf_stem(path, &n_parts);
    bool is_first = n_parts == 1 || rf_str_starts(rf_cstr(path + stem.n), "-00001-");
    return is_first && !is_auxiliary(path) ? stem : (rf_str){0};
}

rf_str rf_listing_quant_of(const char *path)
{
    rf_str stem = rf_listing_stem_of(path);
    if (!stem.p || !stem.n)
        return (rf_str){0};
    size_t start = stem.n - 1;
    while (start > 0 && !strchr("-./", stem.p[start - 1]))
        start--;
    start -= rf_str_ends(rf_str_slice(stem, 0, start), "-UD-") ? strlen("UD-") : 0;
    return rf_str_from(stem, start);
}

/* VARIANT is a file such as NAME-UD-Q4_K_M.gguf, when Q4_K_M was asked for. */
typedef enum { NO_MATCH, VARIANT, EXACT } match;

static match match_quant(const char *path, const char *quant)
{
    if (rf_str_ends(rf_cstr(path), ".gguf") && (!strcmp(quant, path) || !strcmp(quant, rf_path_name(path))))
        return EXACT;
    rf_str stem = rf_listing_stem_of(path);
    size_t n = strlen(quant);
    if (!stem.p || stem.n < n || strncasecmp(stem.p + stem.n - n, quant, n) != 0)
        return NO_MATCH;
    rf_str before = rf_str_slice(stem, 0, stem.n - n);
    if (before.n && !strchr("-._/", before.p[before.n - 1]))
        return NO_MATCH;
    return rf_str_ends(before, "-UD-") ? VARIANT : EXACT;
}

/* Returns the best match with the shortest path. With no `quant`, a repository's only model also counts. */
static const char *best_gguf(const rf_listing *listing, const char *quant, bool is_complete)
{
    const char *best = NULL, *only = NULL;
    match best_match = is_complete ? VARIANT : EXACT;
    int n_models = 0;
    for (size_t i = 0; i < listing->files.n; i++) {
        const char *path = listing->files.items[i].path;
        match m = match_quant(path, quant ? quant : DEFAULT_QUANT);
        if (m > best_match || (m == best_match && (!best || strlen(path) < strlen(best)))) {
            best = path;
            best_match = m;
        }
        if (rf_listing_stem_of(path).n) {
            only = path;
            n_models++;
        }
    }
    if (!best && is_complete && !quant && n_models == 1)
        return only;
    return best;
}

/* Prefers the head whose name, after "mtp-", shares the longest prefix with the model's, and then the smallest. That
 * picks the right model in a repository of several, and the same quantisation where there is one. */
static rf_hub_file best_mtp_head(const rf_listing *listing, const char *gguf_path)
{
    const char *model_name = rf_path_name(gguf_path);
    rf_hub_file best = {0};
    size_t best_shared = 0;
    for (const rf_hub_file *file = listing->files.items; file < RF_END(&listing->files); file++) {
        if (!is_mtp_head(file->path) || file->path == gguf_path)
            continue;
        const char *name = rf_path_name(file->path) + strlen(MTP_PREFIX);
        size_t n_shared = 0;
        while (name[n_shared] && name[n_shared] == model_name[n_shared])
            n_shared++;
        if (!best.path || n_shared > best_shared || (n_shared == best_shared && file->n_bytes < best.n_bytes)) {
            best = *file;
            best_shared = n_shared;
        }
    }
    return best;
}

/* 16 bits are what the encoders were trained in, so they come first. The empty name matches any file. */
rf_hub_file rf_listing_mmproj(const rf_listing *listing)
{
    static const char *const types[] = {"F16.gguf", "Q8_0.gguf", ""};
    for (size_t i = 0; i < RF_COUNT(types); i++) {
        rf_hub_file best = {0};
        for (const rf_hub_file *file = listing->files.items; file < RF_END(&listing->files); file++) {
            bool suits = strcasestr(file->path, "mmproj") && rf_str_ends(rf_cstr(file->path), ".gguf") &&
                         strcasestr(file->path, types[i]);
            if (suits && (!best.path || strcmp(file->path, best.path) < 0))
                best = *file;
        }
        if (best.path)
            return best;
    }
    return (rf_hub_file){0};
}

static bool fail_with_choices(const rf_listing *listing, const char *quant, rf_error *err)
{
    rf_buf choices = {0};
    for (size_t i = 0; i < listing->files.n; i++) {
        rf_str quant_of_file = rf_listing_quant_of(listing->files.items[i].path);
        if (quant_of_file.n)
            rf_buf_printf(&choices, " :%.*s", RF_STR_ARG(quant_of_file));
    }
    if (choices.failure)
        rf_buf_check(&choices, err);
    else if (choices.n)
        rf_error_set(err, RF_ERR_INPUT, "there is no %s file; end the name with one of%s",
                     quant ? quant : DEFAULT_QUANT, choices.p);
    else if (quant)
        rf_error_set(err, RF_ERR_INPUT, "there are no GGUF files; leave out :%s, or name a GGUF repository", quant);
    else
        rf_error_set(err, RF_ERR_UNSUPPORTED,
                     "there are no safetensors or GGUF weights; name a repository with either");
    rf_buf_free(&choices);
    return false;
}

bool rf_listing_choose(rf_listing *listing, const char *quant, bool is_complete, const char **gguf_path, rf_error *err)
{
    *gguf_path = NULL;
    if (!quant && has_file(listing, "config.json") &&
        (has_file(listing, "model.safetensors") || has_file(listing, "model.safetensors.index.json"))) {
        /* A draft head has no tokenizer at all. */
        if (!rf_listing_has_tokenizer(listing) &&
            (has_file(listing, "tokenizer_config.json") || has_file(listing, "tokenizer.model")))
            return rf_fail(err, RF_ERR_UNSUPPORTED, "there is no tokenizer.json; use a GGUF of this model");
        keep_safetensors(listing);
        return true;
    }
    *gguf_path = best_gguf(listing, quant, is_complete);
    if (!*gguf_path)
        return fail_with_choices(listing, quant, err);
    listing->mtp_head = best_mtp_head(listing, *gguf_path);

    int n_parts, n_other_parts;
    rf_str stem = gguf_stem(*gguf_path, &n_parts);
    size_t n_kept = 0;
    for (size_t i = 0; i < listing->files.n; i++)
        if (rf_str_equal(gguf_stem(listing->files.items[i].path, &n_other_parts), stem) && n_other_parts == n_parts)
            listing->files.items[n_kept++] = listing->files.items[i];
    listing->files.n = n_kept;
    return n_kept == (size_t)n_parts ||
           rf_fail(err, RF_ERR_INPUT, "some parts of %s are missing; choose another quantisation", *gguf_path);
}
