/* schema.h: queries on tool definitions and JSON Schemas. Nothing here fails: a malformed part counts as absent. */
#pragma once

#include "base/json.h"

/* A set of JSON types. A number is an INTEGER or a FRACTION. */
enum {
    RF_JSON_NULL = 1,
    RF_JSON_BOOLEAN = 2,
    RF_JSON_INTEGER = 4,
    RF_JSON_FRACTION = 8,
    RF_JSON_STRING = 16,
    RF_JSON_ARRAY = 32,
    RF_JSON_OBJECT = 64,
    RF_JSON_ANY = 127,
};

unsigned rf_json_type_of(const json_t *value);

/* The types that the value of a "type" keyword names: any if it is NULL, and none for an unknown name. */
unsigned rf_schema_named_types(const json_t *type);

/* The types that `schema`, a part of `root`, may allow. The work done is added to `*n_steps`, unless that is NULL. */
unsigned rf_schema_types(const json_t *root, const json_t *schema, size_t *n_steps);

enum { RF_MAX_REFERENCE_BYTES = 1024 };

/* The part of `root` that a reference such as "#/$defs/Node" points to, or NULL. */
json_t *rf_schema_resolve(const json_t *root, rf_str reference);

/* These ask about the property `key` of the object that `root` describes: whether it is declared, the types that it may
 * have, and whether an enum or a const lists the string `text` for it. */
bool rf_schema_declares(const json_t *root, rf_str key);
unsigned rf_schema_property_types(const json_t *root, rf_str key);
bool rf_schema_property_lists(const json_t *root, rf_str key, rf_str text);

/* Whether the property may be left out, but may not be null. Models often write null for such an argument. */
bool rf_schema_wants_absent_for_null(const json_t *root, rf_str key);

/* The object that contains a tool's name and parameters. */
json_t *rf_tool_function(const json_t *tool);

/* That object for the tool with this name, or NULL. */
json_t *rf_tool_find(const json_t *tools, rf_str name);
