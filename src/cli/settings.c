#include "cli/settings.h"

#include <stdio.h>

#include "base/log.h"
#include "base/macros.h"
#include "hub/hub.h"
#include "hub/settings.h"
#include "tune/recommend.h"

#define FIELD(field)                                                \
    {                                                               \
        offsetof(rf_config, field), sizeof(((rf_config *)0)->field) \
    }

enum { MAX_SECTIONS = 256 }; /* each is compared with every model that is served */

typedef struct {
    size_t offset, n_bytes;
} field;

/* A section may have the options that set these. The rest are for the whole server or command. */
static const field model_fields[] = {
    FIELD(engine.model),
    FIELD(engine.template_file),
    FIELD(engine.template_source),
    FIELD(engine.ignore_self_test),
    FIELD(engine.n_context),
    FIELD(engine.k_type),
    FIELD(engine.v_type),
    FIELD(engine.n_parallel),
    FIELD(engine.placement),
    FIELD(gpu_layers),
    FIELD(tensor_split),
    FIELD(engine.plan),
    FIELD(engine.background_prefill),
    FIELD(engine.speculation),
    FIELD(engine.vision),
    FIELD(server.alias),
    FIELD(server.tags),
    FIELD(server.defaults),
    FIELD(keep_alive_s),
    FIELD(dry_breakers),
    FIELD(grammar_file),
    FIELD(schema_file),
    FIELD(system),
    FIELD(hf_file),
    FIELD(stops),
};

/* Each of these is a string that suits only one model. */
static const field single_model_fields[] = {
    FIELD(engine.model),         FIELD(server.alias),           FIELD(server.tags), FIELD(engine.speculation.head),
    FIELD(engine.template_file), FIELD(engine.template_source), FIELD(hf_file),     FIELD(engine.vision.mmproj)};

/* These make sense only on a command line. */
static const field flag_fields[] = {FIELD(config_path), FIELD(files), FIELD(json), FIELD(yes)};

/* Each says which models to serve, so a flag for one of them overrides the file's lines for all. */
static const field source_fields[] = {FIELD(engine.model), FIELD(models_dir), FIELD(upstreams)};

#define SETS(option, fields) sets_any(option, fields, RF_COUNT(fields))

static bool sets_any(const rf_option *option, const field *fields, size_t n_fields)
{
    for (size_t i = 0; i < n_fields && option->kind != RF_OPT_IGNORED; i++)
        if (option->offset >= fields[i].offset && option->offset < fields[i].offset + fields[i].n_bytes)
            return true;
    return false;
}

static const char **text_at(rf_config *config, field at)
{
    return (const char **)((char *)config + at.offset);
}

static bool flags_name_models(const rf_settings_file *file)
{
    for (size_t i = 0; i < rf_n_options; i++)
        if (file->is_given[i] && SETS(&rf_options[i], source_fields))
            return true;
    return false;
}

/* Prefers this command's option. `launch` has a --model of another meaning, which the file never sets. */
static const rf_option *find_option(unsigned command, const char *name, rf_error *err)
{
    char word[80];
    snprintf(word, sizeof word, "--%s", name);
    const rf_option *option = rf_option_find(command & ~RF_LAUNCH, rf_cstr(word), err);
    if (!option)
        option = rf_option_find(~0u, rf_cstr(word), err);
    if (!option) /* llama-server's presets have short names too */
        option = rf_option_find(~0u, rf_cstr(word + 1), &(rf_error){0});
    if (option && SETS(option, flag_fields)) {
        rf_error_set(err, RF_ERR_INPUT, "%s cannot be in a config file; give it as a flag", name);
        return NULL;
    }
    return option;
}

/* A relative path starts from the file's folder. A model's name is a path only if there is such a file. */
static const char *locate(const rf_settings_file *file, const rf_option *option, const char *text, rf_arena *arena,
                          rf_error *err)
{
    bool is_model = strcmp(option->value, "MODEL") == 0;
    if (!is_model && strcmp(option->value, "FILE") != 0 && strcmp(option->value, "FOLDER") != 0)
        return text;
    rf_path path;
    int n_folder = (int)(rf_path_name(file->path) - file->path);
    bool is_relative = !rf_path_is_absolute(text) && *text != '~';
    if (!(is_relative ? rf_path_format(&path, err, "%.*s%s", n_folder, file->path, text)
                      : rf_path_from_home(&path, text, err)))
        return NULL;
    if (is_model && !rf_path_exists(path.text))
        return text;
    return rf_arena_copy(arena, rf_cstr(path.text), err).p;
}

static bool set_switch(bool *value, const char *text, rf_error *err)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
    for (size_t i = 0; i < RF_COUNT(words); i++)
        if (strcasecmp(text ? text : "true", words[i]) == 0) {
            *value = i % 2;
            return true;
        }
    return rf_fail(err, RF_ERR_INPUT, "\"%s\" is not known; use true or false", text);
}

static bool set_option(const rf_settings_file *file, rf_config *config, const rf_option *option, const char *text,
                       rf_error *err)
{
    if (option->kind == RF_OPT_IGNORED)
        return !rf_option_refuses(option, text) ||
               rf_fail(err, RF_ERR_INPUT, "it is not supported; %s", option->remedy);
    if (option->kind == RF_OPT_SWITCH)
        return set_switch((bool *)config + option->offset, text, err);
    if (!text || !*text)
        return rf_fail(err, RF_ERR_INPUT, "it needs a value; add = %s", option->value);
    text = locate(file, option, text, &config->arena, err);
    return text && rf_option_set(config, option, text, err);
}

/* A line that is not used is still checked, so that a mistake does not wait for another command line to show. */
static bool check_only(const rf_settings_file *file, const rf_option *option, const char *text, rf_error *err)
{
    rf_config scratch = {0};
    bool ok = set_option(file, &scratch, option, text, err);
    rf_config_free(&scratch);
    return ok;
}

static bool is_overridden(const rf_settings_file *file, const rf_option *option, bool is_in_section)
{
    if (is_in_section && SETS(option, single_model_fields))
        return false; /* a flag overrides those only if this turns out to be the default model */
    return file->is_given[option - rf_options] || (SETS(option, source_fields) && flags_name_models(file));
}

/* A section's list replaces the general one, which it starts by sharing. */
static void unshare_list(rf_config *config, const rf_config *general, const rf_option *option)
{
    rf_words *list = (rf_words *)((char *)config + option->offset);
    if (option->kind == RF_OPT_LIST &&
        list->items == ((const rf_words *)((const char *)general + option->offset))->items)
        *list = (rf_words){0};
}

/* `general` is NULL outside a section. */
static bool apply_line(const rf_settings_file *file, const rf_config_line *line, rf_config *config,
                       const rf_config *general, rf_error *err)
{
    const rf_option *option = find_option(file->command, line->name, err);
    if (!option)
        return false;
    if (general && option->kind != RF_OPT_IGNORED && !SETS(option, model_fields))
        return rf_fail(err, RF_ERR_INPUT, "%s is the same for all models; move it above the first section", line->name);
    if (!(option->commands & file->command) || is_overridden(file, option, general))
        return check_only(file, option, line->value, err) || rf_fail_in(err, "%s", line->name);
    if (general)
        unshare_list(config, general, option);
    return set_option(file, config, option, line->value, err) || rf_fail_in(err, "%s", line->name);
}

/* Applies the lines from `first` to the next section. */
static bool apply_lines(const rf_settings_file *file, size_t first, rf_config *config, const rf_config *general,
                        rf_error *err)
{
    for (size_t i = first; i < file->lines.n && !file->lines.items[i].is_section; i++)
        if (!apply_line(file, &file->lines.items[i], config, general, err))
            return rf_fail_in(err, "%s:%d", file->path, file->lines.items[i].line);
    return true;
}

static bool find_file(rf_settings_file *file, rf_config *config, rf_error *err)
{
    rf_path path;
    if (config->config_path) {
        file->path = strcmp(config->config_path, "none") == 0 ? NULL : config->config_path;
        return true;
    }
    if (!rf_xdg_path(&path, "XDG_CONFIG_HOME", ".config", "riffle/config.ini") || !rf_path_exists(path.text))
        return true;
    file->path = rf_arena_copy(&config->arena, rf_cstr(path.text), err).p;
    return file->path != NULL;
}

bool rf_settings_read(rf_settings_file *file, rf_config *config, rf_error *err)
{
    if (!rf_option_find(file->command, RF_STR("--config"), &(rf_error){0}))
        return true;
    if (!find_file(file, config, err))
        return false;
    if (!file->path)
        return true;
    rf_buf bytes = {.max_bytes = RF_MAX_CONFIG_BYTES};
    bool ok = rf_file_read(file->path, &bytes, err) &&
              rf_config_file_parse(&file->lines, rf_buf_str(&bytes), file->path, &config->arena, err) &&
              apply_lines(file, 0, config, NULL, err);
    rf_buf_free(&bytes);
    if (ok && !config->config_path)
        rf_log("using the settings in %s; --config none ignores them", file->path);
    return ok;
}

static bool add_section(const rf_settings_file *file, size_t at, rf_config *config, rf_error *err)
{
    const rf_config_line *header = &file->lines.items[at];
    if (config->sections.n == MAX_SECTIONS)
        return rf_fail(err, RF_ERR_INPUT, "%s:%d: there are more than %d sections; put shared settings above the first",
                       file->path, header->line, MAX_SECTIONS);
    for (size_t i = 0; i < at; i++)
        if (file->lines.items[i].is_section && strcasecmp(file->lines.items[i].name, header->name) == 0)
            return rf_fail(err, RF_ERR_INPUT, "%s:%d: [%s] is also on line %d; merge the two", file->path, header->line,
                           header->name, file->lines.items[i].line);
    rf_config_section *section = rf_arena_alloc(&config->arena, 1, sizeof *section, err);
    if (!section || !rf_array_push(&config->sections, section, err))
        return false;
    *section = (rf_config_section){header->name, .config = *config};
    rf_config *own = &section->config;
    own->arena = (rf_arena){0};
    own->models = (rf_words){0};
    for (size_t i = 0; i < RF_COUNT(single_model_fields); i++)
        *text_at(own, single_model_fields[i]) = NULL;
    if (!apply_lines(file, at + 1, own, config, err))
        return false;
    if (own->models.n > 1)
        return rf_fail(err, RF_ERR_INPUT, "%s:%d: [%s] has more than one model; give each a section", file->path,
                       header->line, header->name);
    if (own->engine.model && !own->server.alias)
        own->server.alias = section->name;
    section->is_offered = own->engine.model && !flags_name_models(file);
    return rf_config_finish_model(own, err) || rf_fail_in(err, "%s:%d: [%s]", file->path, header->line, header->name);
}

bool rf_settings_add_sections(const rf_settings_file *file, rf_config *config, rf_error *err)
{
    for (size_t i = 0; i < file->lines.n; i++)
        if (file->lines.items[i].is_section && !add_section(file, i, config, err))
            return false;
    return true;
}

bool rf_section_matches(const rf_config_section *section, const rf_downloaded_model *model)
{
    if (strcasecmp(section->name, model->name) == 0)
        return true;
    if (section->config.engine.model)
        return false;
    rf_path path, named;
    rf_hub_options local = {RF_ROLE_ANY, .stays_local = true};
    rf_downloaded_model located = *model;
    if (!located.path && rf_hub_resolve_with(model->name, local, &path, &(rf_error){0}))
        located.path = path.text;
    if (!located.path)
        return false;
    bool is_same_file =
        rf_hub_resolve_with(section->name, local, &named, &(rf_error){0}) && strcmp(named.text, located.path) == 0;
    bool is_repository = !strchr(model->name, ':') && strcasecmp(section->name, rf_path_name(model->name)) == 0;
    return is_same_file || is_repository || rf_downloaded_matches(&located, section->name);
}

rf_config rf_settings_for_model(const rf_config *config, rf_downloaded_model model, bool is_default)
{
    rf_config general = *config->general, result = general;
    for (size_t i = 0; i < RF_COUNT(single_model_fields); i++)
        *text_at(&result, single_model_fields[i]) = NULL;
    for (size_t i = 0; i < config->sections.n; i++)
        if (rf_section_matches(config->sections.items[i], &model)) {
            result = config->sections.items[i]->config;
            break;
        }

    general.engine.model = NULL;
    for (size_t i = 0; is_default && i < RF_COUNT(single_model_fields); i++)
        if (*text_at(&general, single_model_fields[i]))
            *text_at(&result, single_model_fields[i]) = *text_at(&general, single_model_fields[i]);
    if (!result.engine.model)
        result.engine.model = model.name;
    rf_recommendation_complete(&result.engine);
    return result;
}
