/* launch.c: `riffle launch`, which starts a coding agent against a running server.
 *
 * The agent gets its settings in arguments and environment variables, so the user's own files are not touched. The API
 * key goes only in the environment, because other users of the machine can see arguments. */
#include "base/log.h"
#include "base/macros.h"
#include "cli/commands.h"
#include "cli/remote.h"
#include "os/env.h"
#include "os/exec.h"

#define KEY_VARIABLE "RIFFLE_API_KEY"

enum {
    MAX_REPLY_TOKENS = 32000,
    MIN_CLAUDE_WINDOW = 100000, /* Claude Code warns of a compaction window outside this range */
    MAX_CLAUDE_WINDOW = 1000000,
    SMALL_CONTEXT = 32768, /* an agent's first prompt takes about half of this */
};

typedef struct {
    rf_str url; /* without /v1 */
    const char *key, *model;
    int n_context, max_reply;

    rf_words arguments;
    rf_arena arena;
} launch;

/* Returns a copy of `text` that lasts as long as the launch, and frees `text`. On failure: NULL, with `err` set. */
static const char *keep(launch *l, rf_buf *text, rf_error *err)
{
    const char *copy = rf_buf_check(text, err) ? rf_arena_copy(&l->arena, rf_buf_str(text), err).p : NULL;
    rf_buf_free(text);
    return copy;
}

/* `prefix` followed by the JSON of `value`, which this takes ownership of. */
static const char *with_json(launch *l, const char *prefix, json_t *value, rf_error *err)
{
    rf_buf text = {0};
    rf_buf_puts(&text, prefix);
    rf_json_dump(&text, value);
    json_decref(value);
    return keep(l, &text, err);
}

static bool add_option(launch *l, const char *name, const char *value, rf_error *err)
{
    return value && rf_array_push(&l->arguments, name, err) && rf_array_push(&l->arguments, value, err);
}

static json_t *openai_url(const launch *l)
{
    return json_sprintf("%.*s/v1", RF_STR_ARG(l->url));
}

static json_t *claude_variables(const launch *l)
{
    static const char *const models[] = {"ANTHROPIC_MODEL",
                                         "ANTHROPIC_DEFAULT_FABLE_MODEL",
                                         "ANTHROPIC_DEFAULT_OPUS_MODEL",
                                         "ANTHROPIC_DEFAULT_SONNET_MODEL",
                                         "ANTHROPIC_DEFAULT_HAIKU_MODEL",
                                         "CLAUDE_CODE_SUBAGENT_MODEL"};
    /* With any of these, Claude Code would ignore the URL, or send the user's own key to it. */
    static const char *const cleared[] = {"CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX",
                                          "CLAUDE_CODE_USE_FOUNDRY", "ANTHROPIC_API_KEY"};
    json_t *variables =
        json_pack("{s:o, s:o, s:o}", "ANTHROPIC_BASE_URL", rf_json_string(l->url), "CLAUDE_CODE_MAX_CONTEXT_TOKENS",
                  json_sprintf("%d", l->n_context), "CLAUDE_CODE_MAX_OUTPUT_TOKENS", json_sprintf("%d", l->max_reply));
    if (l->n_context >= MIN_CLAUDE_WINDOW && l->n_context <= MAX_CLAUDE_WINDOW)
        variables = rf_json_with(variables, "CLAUDE_CODE_AUTO_COMPACT_WINDOW", json_sprintf("%d", l->n_context));
    for (size_t i = 0; i < RF_COUNT(models); i++)
        variables = rf_json_with(variables, models[i], json_string(l->model));
    for (size_t i = 0; i < RF_COUNT(cleared); i++)
        variables = rf_json_with(variables, cleared[i], json_string(""));
    return variables;
}

static bool set_unless_given(const char *name, const char *value, rf_error *err)
{
    return rf_env(name) || rf_env_set(name, value, err);
}

/* The user's settings files can override the environment, and --settings overrides them. So the variables go in both.
 */
static bool prepare_claude(launch *l, rf_error *err)
{
    json_t *variables = claude_variables(l), *value;
    bool ok = variables || rf_fail_memory(err);
    const char *name;
    json_object_foreach(variables, name, value) ok = ok && rf_env_set(name, json_string_value(value), err);
    const char *settings = with_json(l, "", json_pack("{s:o}", "env", variables), err);
    return ok && add_option(l, "--settings", settings, err) && rf_env_set("ANTHROPIC_AUTH_TOKEN", l->key, err) &&
           set_unless_given("ENABLE_TOOL_SEARCH", "true", err) &&
           set_unless_given("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1", err);
}

/* The values are TOML, whose strings and integers are written as in JSON. */
static bool prepare_codex(launch *l, rf_error *err)
{
    const struct {
        const char *key;
        json_t *value;
    } settings[] = {
        {"model_provider=", json_string("riffle")},
        {"model_providers.riffle.name=", json_string("riffle")},
        {"model_providers.riffle.base_url=", openai_url(l)},
        {"model_providers.riffle.wire_api=", json_string("responses")},
        {"model_providers.riffle.env_key=", json_string(KEY_VARIABLE)},
        {"model=", json_string(l->model)},
        {"model_context_window=", json_integer(l->n_context)},
        {"model_auto_compact_token_limit=", json_integer(l->n_context - l->max_reply)},
    };
    bool ok = true;
    for (size_t i = 0; i < RF_COUNT(settings); i++)
        ok = add_option(l, "-c", with_json(l, settings[i].key, settings[i].value, err), err) && ok;
    return ok && rf_env_set(KEY_VARIABLE, l->key, err);
}

/* OpenCode drops images unless it is told that the model takes them. riffle itself deals with one that does not. */
static bool prepare_opencode(launch *l, rf_error *err)
{
    json_t *model =
        json_pack("{s:{s:i, s:i}, s:b, s:{s:[s, s], s:[s]}}", "limit", "context", l->n_context, "output", l->max_reply,
                  "attachment", true, "modalities", "input", "text", "image", "output", "text");
    json_t *provider =
        json_pack("{s:s, s:s, s:{s:o, s:s}, s:{s:o}}", "npm", "@ai-sdk/openai-compatible", "name", "riffle", "options",
                  "baseURL", openai_url(l), "apiKey", l->key, "models", l->model, model);
    json_t *settings = json_pack("{s:{s:o}, s:s+, s:s+}", "provider", "riffle", provider, "model", "riffle/", l->model,
                                 "small_model", "riffle/", l->model);
    const char *text = with_json(l, "", settings, err);
    return text && rf_env_set("OPENCODE_CONFIG_CONTENT", text, err);
}

typedef struct {
    const char *program, *package;
    bool (*prepare)(launch *l, rf_error *err);
} client;

static const client *find_client(const char *name, rf_error *err)
{
    static const client clients[] = {
        {"claude", "@anthropic-ai/claude-code", prepare_claude},
        {"codex", "@openai/codex", prepare_codex},
        {"opencode", "opencode-ai", prepare_opencode},
    };
    for (size_t i = 0; i < RF_COUNT(clients); i++)
        if (strcmp(clients[i].program, name) == 0)
            return &clients[i];
    rf_error_set(err, RF_ERR_INPUT, "riffle cannot launch \"%s\"; name claude, codex or opencode", name);
    return NULL;
}

/* Takes the server's first model, unless one is named. */
static bool describe_model(launch *l, const json_t *models, const char *wanted, rf_error *err)
{
    const json_t *list = json_object_get(models, "data");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *model = json_array_get(list, i);
        const char *name = json_string_value(json_object_get(model, "id"));
        json_int_t n_context = json_integer_value(json_object_get(model, "max_model_len"));
        if (!name || n_context <= 0 || (wanted && strcmp(name, wanted) != 0))
            continue;
        l->model = name;
        l->n_context = (int)RF_MIN(n_context, 1 << 24);
        l->max_reply = RF_MIN(l->n_context / 4, MAX_REPLY_TOKENS);
        return true;
    }
    if (wanted)
        return rf_fail(err, RF_ERR_INPUT, "the server has no model %s; %.*s/v1/models lists those that it has", wanted,
                       RF_STR_ARG(l->url));
    return rf_fail(err, RF_ERR_INPUT, "%.*s lists no model with a context size; check that it is riffle",
                   RF_STR_ARG(l->url));
}

/* An agent would otherwise send its prompts and the key to the user's HTTP proxy, which cannot reach this machine. */
static bool bypass_proxy(launch *l, rf_error *err)
{
    const char *given = rf_env("no_proxy") ? rf_env("no_proxy") : rf_env("NO_PROXY");
    if (rf_str_is(rf_cstr(given), "*"))
        return true;
    const char *host = strstr(l->url.p, "://") + strlen("://");
    bool is_bracketed = *host == '[';
    host += is_bracketed;
    rf_buf text = {0};
    rf_buf_printf(&text, "%s%s%.*s", given ? given : "", given ? "," : "",
                  (int)strcspn(host, is_bracketed ? "]" : ":/"), host);
    const char *hosts = keep(l, &text, err);
    return hosts && rf_env_set("no_proxy", hosts, err) && rf_env_set("NO_PROXY", hosts, err);
}

static bool start(launch *l, const client *c, const rf_words *words, rf_error *err)
{
    if (!rf_array_push(&l->arguments, c->program, err) || !c->prepare(l, err))
        return false;
    for (size_t i = 1; i <= words->n; i++) {
        const char *word = i < words->n ? words->items[i] : NULL;
        if (!rf_array_push(&l->arguments, word, err))
            return false;
    }
    rf_log("starting %s with %s, which has a context of %d tokens", c->program, l->model, l->n_context);
    if (l->n_context < SMALL_CONTEXT)
        rf_warn("a coding agent needs a context of about %d tokens or more; raise the server's --context",
                SMALL_CONTEXT);
    rf_exec(l->arguments.items, err);
    if (err->code == RF_ERR_UNSUPPORTED)
        rf_error_set(err, RF_ERR_INPUT, "%s; install it with `npm install -g %s`", err->message, c->package);
    return false;
}

bool rf_command_launch(const rf_config *config, rf_error *err)
{
    const client *c = find_client(config->arguments.items[0], err);
    rf_peer server;
    if (!c || !rf_remote_find(config, &server, err))
        return false;
    if (*server.user)
        return rf_fail(err, RF_ERR_INPUT, "the clients cannot send a user name; give the key alone, with --api-key");
    launch l = {rf_cstr(server.url), .key = *server.secret ? server.secret : "none"};
    if (rf_str_ends(l.url, "/v1"))
        l.url.n -= strlen("/v1");
    json_t *models = rf_remote_get(&server, "/v1/models", err);
    bool ok = models && describe_model(&l, models, config->remote_model, err) &&
              (!server.bypasses_proxy || bypass_proxy(&l, err)) && start(&l, c, &config->arguments, err);
    json_decref(models);
    free(l.arguments.items);
    rf_arena_free(&l.arena);
    return ok;
}
