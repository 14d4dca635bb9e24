#include "chat/schema.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/macros.h"

enum { MAX_VISITS = 200, MAX_STEPS = 200 * 1000, STEPS_PER_VISIT = 4, MAX_TYPE_NAMES = 32 };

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
    for (size_t i = 0; i < RF_MIN(json_array_size(type), MAX_TYPE_NAMES); i++)
        types |= type_named(rf_json_str(json_array_get(type, i)));
    return types;
}

/* Undoes the escapes of a URI fragment and of a JSON Pointer, and returns the length. `key` has room for `step`. */
static size_t unescape(char *key, rf_str step)
{
    size_t n = 0;
    for (size_t i = 0; i < step.n; i++) {
        const char *c = step.p + i;
        if (*c == '~' && i + 1 < step.n) {
            key[n++] = c[1] == '1' ? '/' : '~';
            i++;
        } else if (*c == '%' && i + 2 < step.n && isxdigit((unsigned char)c[1]) && isxdigit((unsigned char)c[2])) {
            key[n++] = (char)strtol((char[]){c[1], c[2], 0}, NULL, 16);
            i += 2;
        } else {
            key[n++] = *c;
        }
    }
    key[n] = '\0';
    return n;
}

json_t *rf_schema_resolve(const json_t *root, rf_str reference)
{
    if (reference.n > RF_MAX_REFERENCE_BYTES || (!rf_str_is(reference, "#") && !rf_str_starts(reference, "#/")))
        return NULL;
    json_t *part = (json_t *)root;
    for (size_t start = 2, end; part && start <= reference.n; start = end + 1) {
        end = rf_str_find(reference, RF_STR("/"), start);
        end = RF_MIN(end, reference.n);
        char key[RF_MAX_REFERENCE_BYTES];
        size_t n = unescape(key, rf_str_slice(reference, start, end));
        bool is_index = json_is_array(part) && isdigit((unsigned char)*key);
        part = is_index ? json_array_get(part, strtoul(key, NULL, 10)) : json_object_getn(part, key, n);
    }
    return part;
}

/* A traversal of a schema. It has a budget, because references may form cycles and lists may be long. */
typedef struct {
    const json_t *root;
    int n_visits;
    size_t n_steps;
} walk;

static bool visit(walk *w, const json_t *schema)
{
    w->n_steps += STEPS_PER_VISIT;
    if (!json_is_object(schema))
        return false;
    w->n_visits++;
    return w->n_visits <= MAX_VISITS && w->n_steps <= MAX_STEPS;
}

/* The list under `keyword`. NULL, which reads as an empty list, if it is absent or over the budget. */
static const json_t *list_at(walk *w, const json_t *schema, const char *keyword)
{
    const json_t *list = json_object_get(schema, keyword);
    if (w->n_steps + json_array_size(list) > MAX_STEPS)
        return NULL;
    w->n_steps += json_array_size(list);
    return list;
}

static const json_t *referenced_schema(walk *w, const json_t *schema)
{
    rf_str reference = rf_json_str(json_object_get(schema, "$ref"));
    w->n_steps += RF_MIN(reference.n, RF_MAX_REFERENCE_BYTES);
    return rf_schema_resolve(w->root, reference);
}

static unsigned types_within(walk *w, const json_t *schema)
{
    if (!visit(w, schema))
        return RF_JSON_ANY;
    unsigned types =
        rf_schema_named_types(json_object_get(schema, "type")) & types_within(w, referenced_schema(w, schema));
    const json_t *list = list_at(w, schema, "allOf");
    for (size_t i = 0; i < json_array_size(list); i++)
        types &= types_within(w, json_array_get(list, i));
    if (json_object_get(schema, "const"))
        types &= rf_json_type_of(json_object_get(schema, "const"));

    static const char *const choices[] = {"enum", "anyOf", "oneOf"};
    for (size_t c = 0; c < RF_COUNT(choices); c++) {
        list = list_at(w, schema, choices[c]);
        unsigned any = json_array_size(list) ? 0 : RF_JSON_ANY;
        for (size_t i = 0; i < json_array_size(list); i++)
            any |= c == 0 ? rf_json_type_of(json_array_get(list, i)) : types_within(w, json_array_get(list, i));
        types &= any;
    }
    return types | (json_is_true(json_object_get(schema, "nullable")) ? RF_JSON_NULL : 0);
}

unsigned rf_schema_types(const json_t *root, const json_t *schema, size_t *n_steps)
{
    walk w = {.root = root};
    unsigned types = types_within(&w, schema);
    if (n_steps)
        *n_steps += w.n_steps;
    return types;
}

static const json_t *own_property(const json_t *schema, rf_str key)
{
    return json_object_getn(json_object_get(schema, "properties"), key.p, key.n);
}

/* The intersection of two sets of types, of which 0 means that the property is not declared. */
static unsigned narrow_types(unsigned a, unsigned b)
{
    return a && b ? a & b : a | b;
}

/* 0 if the property is not declared. */
static unsigned property_types_within(walk *w, const json_t *schema, rf_str key)
{
    if (!visit(w, schema))
        return 0;
    unsigned types = own_property(schema, key) ? types_within(w, own_property(schema, key)) : 0;
    types = narrow_types(types, property_types_within(w, referenced_schema(w, schema), key));
    const json_t *list = list_at(w, schema, "allOf");
    for (size_t i = 0; i < json_array_size(list); i++)
        types = narrow_types(types, property_types_within(w, json_array_get(list, i), key));

    static const char *const choices[] = {"anyOf", "oneOf"};
    for (size_t c = 0; c < RF_COUNT(choices); c++) {
        list = list_at(w, schema, choices[c]);
        unsigned any = 0;
        for (size_t i = 0; i < json_array_size(list); i++)
            any |= property_types_within(w, json_array_get(list, i), key);
        types = narrow_types(types, any);
    }
    return types;
}

bool rf_schema_declares(const json_t *root, rf_str key)
{
    return property_types_within(&(walk){.root = root}, root, key) != 0;
}

unsigned rf_schema_property_types(const json_t *root, rf_str key)
{
    unsigned types = property_types_within(&(walk){.root = root}, root, key);
    return types ? types : rf_schema_types(root, json_object_get(root, "additionalProperties"), NULL);
}

static bool is_string(const json_t *value, rf_str text)
{
    return json_is_string(value) && rf_str_equal(rf_json_str(value), text);
}

bool rf_schema_wants_absent_for_null(const json_t *root, rf_str key)
{
    const json_t *required = json_object_get(root, "required");
    for (size_t i = 0; i < json_array_size(required); i++)
        if (is_string(json_array_get(required, i), key))
            return false;
    return rf_schema_declares(root, key) && !(rf_schema_property_types(root, key) & RF_JSON_NULL);
}

/* Whether the schema lists `text`: for its property `key`, or for itself if that is NULL. */
static bool lists_within(walk *w, const json_t *schema, const rf_str *key, rf_str text)
{
    if (!visit(w, schema))
        return false;
    if (key ? lists_within(w, own_property(schema, *key), NULL, text)
            : is_string(json_object_get(schema, "const"), text))
        return true;
    const json_t *list = key ? NULL : list_at(w, schema, "enum");
    for (size_t i = 0; i < json_array_size(list); i++)
        if (is_string(json_array_get(list, i), text))
            return true;

    static const char *const branches[] = {"allOf", "anyOf", "oneOf"};
    for (size_t b = 0; b < RF_COUNT(branches); b++) {
        list = list_at(w, schema, branches[b]);
        for (size_t i = 0; i < json_array_size(list); i++)
            if (lists_within(w, json_array_get(list, i), key, text))
                return true;
    }
    return lists_within(w, referenced_schema(w, schema), key, text);
}

bool rf_schema_property_lists(const json_t *root, rf_str key, rf_str text)
{
    return lists_within(&(walk){.root = root}, root, &key, text);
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
