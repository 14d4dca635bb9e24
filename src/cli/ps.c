/* ps.c: `riffle ps` lists the models of a running server, and which of them are loaded. */
#include <stdio.h>
#include <time.h>

#include "base/macros.h"
#include "base/size.h"
#include "cli/commands.h"
#include "cli/remote.h"

static const char *text_of(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static void print_expiry(const json_t *status)
{
    const json_t *expires = json_object_get(status, "expires");
    double left_s = RF_MAX(json_number_value(expires) - (double)time(NULL), 0);
    if (!json_is_number(expires))
        puts("when its memory is needed");
    else if (json_integer_value(json_object_get(status, "requests")))
        puts("once it has been idle");
    else if (left_s < 120)
        printf("in %.0f s\n", left_s);
    else
        printf("in %.0f min\n", left_s / 60);
}

static void print_row(const json_t *model, int name_width)
{
    const json_t *status = json_object_get(model, "status");
    const char *state = json_is_object(status) ? text_of(status, "value") : "remote";
    printf("%-*s  ", name_width, text_of(model, "id"));
    if (strcmp(state, "loaded") != 0) {
        puts(state);
        return;
    }
    printf("%-8s  %-6s  %10s  %7lld  %8lld  ", state, text_of(status, "device"),
           rf_size_describe((size_t)json_integer_value(json_object_get(status, "memory_bytes"))).text,
           (long long)json_integer_value(json_object_get(model, "max_model_len")),
           (long long)json_integer_value(json_object_get(status, "requests")));
    print_expiry(status);
}

static void print_table(const json_t *models)
{
    size_t name_width = strlen("model");
    for (size_t i = 0; i < json_array_size(models); i++)
        name_width = RF_MAX(name_width, strlen(text_of(json_array_get(models, i), "id")));
    printf("%-*s  state     device      memory  context  requests  unloads\n", (int)name_width, "model");
    for (size_t i = 0; i < json_array_size(models); i++)
        print_row(json_array_get(models, i), (int)name_width);
}

bool rf_command_ps(const rf_config *config, rf_error *err)
{
    rf_peer server;
    json_t *reply = rf_remote_find(config, &server, err) ? rf_remote_get(&server, "/v1/models", err) : NULL;
    if (!reply)
        return false;
    const json_t *models = json_object_get(reply, "data");
    bool ok =
        json_is_array(models) || rf_fail(err, RF_ERR_IO, "%s lists no models; check that it is riffle", server.url);
    if (ok && config->json)
        ok = rf_print_json(json_incref(reply), err);
    else if (ok)
        print_table(models);
    json_decref(reply);
    return ok;
}
