#include "text/schema.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/macros.h"

enum { MAX_VISITS = 200 }; /* references may form cycles */

unsigned rf_json_type_of(const json_t *value)
{
    static const unsigned types[] = {
        [JSON_OBJECT] = RF_JSON_OBJECT,   [JSON_ARRAY] = RF_JSON_ARRAY,   [JSON_STRING] = RF_JSON_STRING,
        [JSON_INTEGER] = RF_JSON_INTEGER, [JSON_REAL] = RF_JSON_FRACTION, [JSON_TRUE] = RF_JSON_BOOLEAN,
        [JSON_FALSE] = RF_JSON_BOOLEAN,   [JSON_NULL] = RF_JSON_NULL,
    };
    return types[json_typeof(value)];
}

static unsigned type_named(rf_str name)
{
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"null", RF_JSON_NULL},       {"boolean", RF_JSON_BOOLEAN},
                 {"integer", RF_JSON_INTEGER}, {"number", RF_JSON_INTEGER | RF_JSON_FRACTION},
                 {"string", RF_JSON_STRING},   {"array", RF_JSON_ARRAY},
                 {"object", RF_JSON_OBJECT}};
    for (size_t i = 0; i < RF_COUNT(names); i++)
        if (rf_str_is(name, names[i].name))
            return names[i].types;
    return 0;
}

unsigned rf_schema_named_types(const json_t *type)
{
    unsigned types = type ? type_named(rf_json_str(type)) : RF_JSON_ANY;
    for (size_t i = 0; i < json_array_size(type); i++)
        types |= type_named(rf_json_str(json_array_get(type, i)));
    return types;
}

static unsigned types_within(const json_t *root, const json_t *schema, int *visits)
{
    if (!json_is_object(schema) || ++*visits > MAX_VISITS)
        return RF_JSON_ANY;
    unsigned types = rf_schema_named_types(json_object_get(schema, "type"));
    types &= types_within(root, rf_schema_resolve(root, rf_json_str(json_object_get(schema, "$ref"))), visits);
    const json_t *list = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(list); i++)
        types &= types_within(root, json_array_get(list, i), visits);
    if (json_object_get(schema, "const"))
        types &= rf_json_type_of(json_object_get(schema, "const"));

    static const char *const choices[] = {"enum", "anyOf", "oneOf"};
    for (size_t c = 0; c < RF_COUNT(choices); c++) {
        list = json_object_get(schema, choices[c]);
        unsigned any = json_array_size(list) ? 0 : RF_JSON_ANY;
        for (size_t i = 0; i < json_array_size(list); i++)
            any |=
                c == 0 ? rf_json_type_of(json_array_get(list, i)) : types_within(root, json_array_get(list, i), visits);
        types &= any;
    }
    return types | (json_is_true(json_object_get(schema, "nullable")) ? RF_JSON_NULL : 0);
}

unsigned rf_schema_types(const json_t *root, const json_t *schema)
{
    return types_within(root, schema, &(int){0});
}

/* Undoes the escapes of a URI fragment and of a JSON Pointer. */
static void put_unescaped(rf_buf *out, rf_str step)
{
    for (size_t i = 0; i < step.n; i++) {
        const char *c = step.p + i;
        if (*c == '~' && i + 1 < step.n) {
            rf_buf_putc(out, c[1] == '1' ? '/' : '~');
            i++;
        } else if (*c == '%' && i + 2 < step.n && isxdigit((unsigned char)c[1]) && isxdigit((unsigned char)c[2])) {
            rf_buf_putc(out, (char)strtol((char[]){c[1], c[2], 0}, NULL, 16));
            i += 2;
        } else {
            rf_buf_putc(out, *c);
        }
    }
}

json_t *rf_schema_resolve(const json_t *root, rf_str reference)
{
    if (!rf_str_is(reference, "#") && !rf_str_starts(reference, "#/"))
        return NULL;
    json_t *part = (json_t *)root;
    rf_buf step = {0};
    for (size_t start = 2, end; part && start <= reference.n; start = end + 1) {
        end = rf_str_find(reference, RF_STR("/"), start);
        end = RF_MIN(end, reference.n);
        rf_buf_truncate(&step, 0);
        put_unescaped(&step, rf_str_slice(reference, start, end));
        const char *key = rf_buf_str(&step).p;
        bool is_index = json_is_array(part) && isdigit((unsigned char)*key);
        part = is_index ? json_array_get(part, strtoul(key, NULL, 10)) : json_object_get(part, key);
    }
    rf_buf_free(&step);
    return part;
}

static const json_t *property_within(const json_t *root, const json_t *schema, rf_str key, int *visits)
{
    if (!json_is_object(schema) || ++*visits > MAX_VISITS)
        return NULL;
    const json_t *found = json_object_getn(json_object_get(schema, "properties"), key.p, key.n);
    if (!found)
        found =
            property_within(root, rf_schema_resolve(root, rf_json_str(json_object_get(schema, "$ref"))), key, visits);
    static const char *const lists[] = {"allOf", "anyOf", "oneOf"};
    for (size_t l = 0; l < RF_COUNT(lists); l++)
        for (size_t i = 0; !found && i < json_array_size(json_object_get(schema, lists[l])); i++)
            found = property_within(root, json_array_get(json_object_get(schema, lists[l]), i), key, visits);
    return found;
}

const json_t *rf_schema_property(const json_t *root, rf_str key)
{
    const json_t *found = property_within(root, root, key, &(int){0});
    return found ? found : json_object_get(root, "additionalProperties");
}

json_t *rf_tool_function(const json_t *tool)
{
    json_t *function = json_object_get(tool, "function");
    return function ? function : (json_t *)tool;
}

json_t *rf_tool_find(const json_t *tools, rf_str name)
{
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *function = rf_tool_function(json_array_get(tools, i));
        if (rf_str_equal(rf_json_str(json_object_get(function, "name")), name))
            return function;
    }
    return NULL;
}
