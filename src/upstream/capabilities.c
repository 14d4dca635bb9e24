#include "upstream/capabilities.h"

#include "base/macros.h"
#include "upstream/json_fields.h"

enum { PROBE_TIMEOUT_MS = 3000, COUNT_TIMEOUT_MS = 10000 };

/* Posts `body`, which it takes ownership of, or sends a GET if that is NULL. Returns the reply's JSON, or NULL if
 * the request failed; `err` is then set only if the server seems to be down or memory ran out. */
static json_t *fetch_json(const rf_capability_probe *probe, const char *route, json_t *body, double timeout_ms,
                          rf_error *err)
{
    rf_buf text = {0};
    if (body)
        rf_json_dump(&text, body);
    json_decref(body);
    rf_fetch fetch = {route, {text.p, text.n}, timeout_ms, .wanted = probe->wanted, .context = probe->context};
    json_t *reply = NULL;
    rf_error problem = {0};
    err->code = RF_OK;
    if (rf_buf_check(&text, err) && rf_fetch_run(probe->peer, &fetch, err) && rf_fetch_succeeded(&fetch))
        reply = rf_json_parse(rf_buf_str(&fetch.content), &problem);
    else if (fetch.status >= 502 && fetch.status <= 504)
        rf_error_set(err, RF_ERR_IO, "%s answered HTTP %d", probe->peer->url, fetch.status);
    if (problem.code == RF_ERR_MEMORY)
        *err = problem;
    rf_buf_free(&fetch.content);
    rf_buf_free(&text);
    return reply;
}

/* If the models differ and none is named, the largest context is used. An overflow error corrects a size that is too
 * large, but nothing would correct one that is too small. */
static void read_models(const rf_capability_probe *probe, const json_t *models, rf_capabilities *capabilities)
{
    int n_largest = 0, n_named = 0;
    for (size_t i = 0; i < json_array_size(models); i++) {
        const json_t *model = json_array_get(models, i);
        int n_context = RF_MAX(rf_count_at(model, "max_model_len"), rf_count_at(model, "context_length"));
        n_largest = RF_MAX(n_largest, n_context);
        if (probe->model && rf_str_is(rf_text_at(model, "id"), probe->model))
            n_named = n_context;
        if (rf_str_is(rf_text_at(model, "owned_by"), "vllm") || rf_str_is(rf_text_at(model, "owned_by"), "sglang"))
            capabilities->kind = RF_UPSTREAM_VLLM;
    }
    if (n_largest)
        capabilities->n_context = n_named ? n_named : n_largest;
    rf_str first = rf_text_at(json_array_get(models, 0), "id");
    if (json_array_size(models) == 1 && first.n && first.n < sizeof capabilities->only_model)
        memcpy(capabilities->only_model, first.p, first.n + 1);
}

static bool list_names(const json_t *models, json_t *names, rf_error *err)
{
    for (size_t i = 0; names && i < json_array_size(models); i++) {
        json_t *id = json_object_get(json_array_get(models, i), "id");
        if (json_string_length(id) && json_array_append(names, id) != 0)
            return rf_fail_memory(err);
    }
    return true;
}

static void read_props(const json_t *props, rf_capabilities *capabilities)
{
    int n_context = rf_count_at(json_object_get(props, "default_generation_settings"), "n_ctx");
    if (n_context) {
        capabilities->n_context = n_context;
        capabilities->kind = RF_UPSTREAM_LLAMA_SERVER;
    }
}

bool rf_capability_probe_run(const rf_capability_probe *probe, rf_capabilities *capabilities, json_t *names,
                             rf_error *err)
{
    json_t *reply = fetch_json(probe, "/v1/models", NULL, PROBE_TIMEOUT_MS, err);
    if (err->code || !list_names(json_object_get(reply, "data"), names, err)) {
        json_decref(reply);
        return false;
    }
    rf_capabilities found = {0};
    rf_error ignored;
    read_models(probe, json_object_get(reply, "data"), &found);
    const json_t *models = json_object_get(reply, "data");
    bool may_be_mlx = json_is_array(models) && !json_object_get(json_array_get(models, 0), "owned_by");
    if (!found.n_context) {
        json_decref(reply);
        reply = fetch_json(probe, "/props", NULL, PROBE_TIMEOUT_MS, &ignored);
        read_props(reply, &found);
    }
    if (!found.n_context) {
        json_decref(reply);
        reply = fetch_json(probe, "/api/ps", NULL, PROBE_TIMEOUT_MS, &ignored);
        if (json_is_array(json_object_get(reply, "models")))
            found.kind = RF_UPSTREAM_OLLAMA;
    }
    if (!found.n_context && !found.kind && may_be_mlx) {
        json_decref(reply);
        reply = fetch_json(probe, "/health", NULL, PROBE_TIMEOUT_MS, &ignored);
        if (rf_str_is(rf_text_at(reply, "status"), "ok"))
            found.kind = RF_UPSTREAM_MLX;
    }
    json_decref(reply);
    if (found.kind == RF_UPSTREAM_MLX && names && json_array_insert_new(names, 0, json_string(RF_MLX_MODEL)) != 0)
        return rf_fail_memory(err);

    /* If a busy server did not answer the probes, what was known before is kept. */
    bool is_identified = found.n_context || found.kind;
    bool was_identified = capabilities->n_context || capabilities->kind;
    if (is_identified || !was_identified)
        *capabilities = found;
    return true;
}

int rf_capability_probe_count(const rf_capability_probe *probe, rf_upstream_kind kind, rf_str text)
{
    json_t *body = json_pack("{s:o}", kind == RF_UPSTREAM_VLLM ? "prompt" : "content", rf_json_string(text));
    json_t *reply = body ? fetch_json(probe, "/tokenize", body, COUNT_TIMEOUT_MS, &(rf_error){0}) : NULL;
    int n_tokens = (int)json_array_size(json_object_get(reply, "tokens"));
    json_decref(reply);
    return n_tokens;
}

/* "NAME" is short for "NAME:latest". */
static bool is_named(const json_t *loaded, const char *name)
{
    rf_str full = rf_text_at(loaded, "name");
    return rf_str_is(full, name) ||
           (rf_str_starts(full, name) && rf_str_is(rf_str_from(full, strlen(name)), ":latest"));
}

int rf_capability_probe_load(const rf_capability_probe *probe, double timeout_ms)
{
    rf_error ignored;
    json_t *body = probe->model ? json_pack("{s:s}", "model", probe->model) : NULL;
    if (!body)
        return 0;
    json_decref(
        fetch_json(probe, "/api/generate", body, timeout_ms, &ignored)); /* with no prompt, this only loads the model */
    json_t *reply = fetch_json(probe, "/api/ps", NULL, PROBE_TIMEOUT_MS, &ignored),
           *loaded = json_object_get(reply, "models");
    int n_context = 0;
    for (size_t i = 0; i < json_array_size(loaded); i++)
        if (is_named(json_array_get(loaded, i), probe->model))
            n_context = rf_count_at(json_array_get(loaded, i), "context_length");
    json_decref(reply);
    return n_context;
}
