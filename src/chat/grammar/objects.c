/* objects.c: the grammar rules for objects. */

#include "base/macros.h"
#include "chat/grammar/compiler.h"
#include "chat/schema.h"

enum { MAX_PROPERTIES = 5000, MAX_OVERLAPPING_PATTERNS = 4 };

static void add_key(rfg_compiler *c, json_t *keys, rf_str key, bool is_required)
{
    if (!key.p || memchr(key.p, 0, key.n))
        rfg_malformed(c, is_required ? "required" : "properties");
    else if (rfg_charge(&c->b, 1 + key.n) && json_object_set_nocheck(keys, key.p, json_boolean(is_required)) != 0)
        rfg_check(&c->b, rf_fail_memory(c->b.err));
    if (json_object_size(keys) > MAX_PROPERTIES)
        rfg_fail(&c->b, RF_ERR_UNSUPPORTED, "an object has more than the limit of %d properties; split it",
                 MAX_PROPERTIES);
}

/* The keys that the schemas declare or require, in order, each mapped to whether it is required. NULL if the builder
 * has failed. */
static json_t *declared_keys(rfg_compiler *c, const rfg_constraint *constraint)
{
    json_t *keys = json_object();
    rfg_check(&c->b, keys || rf_fail_memory(c->b.err));
    for (int i = 0; i < constraint->n_schemas; i++) {
        json_t *properties = json_object_get(constraint->schemas[i], "properties");
        for (void *at = json_object_iter(properties); at && !c->b.failed; at = json_object_iter_next(properties, at))
            add_key(c, keys, (rf_str){json_object_iter_key(at), json_object_iter_key_len(at)}, false);
    }
    for (int i = 0; i < constraint->n_schemas; i++) {
        const json_t *required = json_object_get(constraint->schemas[i], "required");
        for (size_t k = 0; k < json_array_size(required) && !c->b.failed; k++)
            add_key(c, keys, rf_json_str(json_array_get(required, k)), true);
    }
    /* Pydantic leaves a tag that has a default out of `required`, but cannot choose a branch without it. */
    for (int i = 0; i < constraint->n_schemas; i++) {
        const json_t *discriminator = json_object_get(constraint->schemas[i], "discriminator");
        rf_str tag = rf_json_str(json_object_get(discriminator, "propertyName"));
        if (json_object_getn(keys, tag.p, tag.n))
            add_key(c, keys, tag, true);
    }
    if (!c->b.failed)
        return keys;
    json_decref(keys);
    return NULL;
}

/* The patterns of all the schemas' patternProperties, in order. */
static rfg_key_filter key_patterns(rfg_compiler *c, const rfg_constraint *object)
{
    rfg_key_filter filter = {0};
    for (int i = 0; i < object->n_schemas; i++) {
        json_t *patterns = json_object_get(object->schemas[i], "patternProperties");
        if (filter.n_patterns + json_object_size(patterns) > RFG_MAX_KEY_PATTERNS)
            rfg_fail(&c->b, RF_ERR_UNSUPPORTED, "an object has more than the limit of %d patternProperties; merge some",
                     RFG_MAX_KEY_PATTERNS);
        for (void *at = json_object_iter(patterns); at && !c->b.failed; at = json_object_iter_next(patterns, at))
            filter.patterns[filter.n_patterns++] = (rf_str){json_object_iter_key(at), json_object_iter_key_len(at)};
    }
    return filter;
}

/* Adds what the object's schemas ask of a key's value. `matched` has a bit for each of key_patterns. */
static void add_value_schemas(rfg_compiler *c, rfg_constraint *value, const rfg_constraint *object, const char *key,
                              uint32_t matched)
{
    for (int i = 0; i < object->n_schemas; i++) {
        const json_t *own = json_object_get(json_object_get(object->schemas[i], "properties"), key);
        rfg_add_schema(c, value, own);
        bool is_additional = !own;
        json_t *patterns = json_object_get(object->schemas[i], "patternProperties");
        for (void *at = json_object_iter(patterns); at && matched; at = json_object_iter_next(patterns, at)) {
            if (matched & 1) {
                rfg_add_schema(c, value, json_object_iter_value(at));
                is_additional = false;
            }
            matched >>= 1;
        }
        if (is_additional)
            rfg_add_schema(c, value, json_object_get(object->schemas[i], "additionalProperties"));
    }
}

/* The separator and the value after `key`. A NULL key means an undeclared one. */
static rfg_address member_value(rfg_compiler *c, const rfg_constraint *object, const char *key, uint32_t matched,
                                rfg_address next)
{
    rfg_builder *b = &c->b;
    bool is_xml = object->style == RFG_XML_PARAMETERS;
    rfg_constraint constraint = {.root = object->root, .syntax = object->syntax, .is_canonical = object->is_canonical};
    if (is_xml) {
        constraint.style = RFG_XML_VALUE;
        constraint.parsed_types = rf_schema_property_types(object->root, rf_cstr(key));
    }
    add_value_schemas(c, &constraint, object, key, matched);
    if (is_xml)
        return rfg_value(c, &constraint, rfg_spelling(c, c->calls->value_close, rf_cstr(key), next));
    next = rfg_value(c, &constraint, next);
    return rfg_one_of(b, ":", rfg_either(b, next, rfg_one_of(b, " ", next)));
}

static rfg_address declared_member(rfg_compiler *c, const rfg_constraint *object, const char *key, rfg_address next)
{
    rfg_key_filter filter = key_patterns(c, object);
    for (int i = 0; i < filter.n_patterns; i++)
        filter.matched |= (uint32_t)rfg_pattern_finds(&c->b, filter.patterns[i], rf_cstr(key)) << i;
    next = member_value(c, object, key, filter.matched, next);
    if (object->style == RFG_XML_PARAMETERS)
        return rfg_spelling(c, c->calls->value_open, rf_cstr(key), next);
    return rfg_known_string(c, &(rfg_constraint){.style = RFG_KEY, .syntax = object->syntax}, rf_cstr(key), next);
}

/* Keys that are not declared and match no pattern are allowed if a schema has additionalProperties, or in an ordinary
 * object that describes no keys. */
static bool allows_additional_keys(const rfg_constraint *constraint, size_t n_declared)
{
    bool allowed = n_declared == 0 && constraint->style != RFG_ARGUMENTS &&
                   !json_object_size(rfg_keyword(constraint, "patternProperties"));
    for (int i = 0; i < constraint->n_schemas; i++) {
        const json_t *others = json_object_get(constraint->schemas[i], "additionalProperties");
        if (json_is_false(others))
            return false;
        allowed |= others != NULL;
    }
    return allowed;
}

static rfg_constraint key_constraint(rfg_compiler *c, const rfg_constraint *object)
{
    rfg_constraint key = {.root = object->root, .style = RFG_KEY, .syntax = object->syntax};
    for (int i = 0; i < object->n_schemas; i++)
        rfg_add_schema(c, &key, json_object_get(object->schemas[i], "propertyNames"));
    return key;
}

/* A member whose key is undeclared, and matches exactly the patterns that `filter` says. */
static rfg_address undeclared_member(rfg_compiler *c, const rfg_constraint *object, const rfg_constraint *key,
                                     const rfg_key_filter *filter, rfg_address next)
{
    next = member_value(c, object, NULL, filter->matched, next);
    if (!json_object_size(filter->declared) && !filter->n_patterns)
        return rfg_value(c, key, next);
    if (json_object_size(filter->declared) && (rfg_keyword(key, "enum") || rfg_keyword(key, "const")))
        return RFG_FAIL; /* the declared keys are taken to be all of the enum */
    if (rfg_count_values(key) != RFG_UNBOUNDED || rfg_keyword(key, "anyOf") || rfg_keyword(key, "oneOf"))
        return rfg_unsupported(c, "a choice of propertyNames beside other keys or patterns");
    return rfg_call(&c->b, rfg_string(c, key, filter), next);
}

/* As many members with undeclared keys as `count` says but at least one, and then the closing brace. */
static rfg_address undeclared_members(rfg_compiler *c, const rfg_constraint *object, json_t *keys, rfg_bounds count)
{
    rfg_builder *b = &c->b;
    rfg_key_filter filter = key_patterns(c, object);
    filter.declared = keys;
    bool allows_additional = allows_additional_keys(object, json_object_size(keys));
    if (object->style == RFG_XML_PARAMETERS || (!allows_additional && !filter.n_patterns))
        return RFG_FAIL;
    if (object->is_canonical && count.max > 1) { /* the same members in another order would be an equal value */
        if (!json_object_size(keys) && object->n_schemas)
            return rfg_unsupported(c, "uniqueItems on objects whose keys are not declared");
        count.max = 1;
    }
    rfg_constraint key = key_constraint(c, object);
    key.is_canonical = object->is_canonical || count.min > 1;
    if (count.min > count.max || count.min > rfg_count_values(&key))
        return RFG_FAIL;

    rfg_address more = rfg_branch(b, rfg_label(b), rfg_guard(b, count.min, RFG_UNBOUNDED, rfg_closing(c, "}")));
    rfg_address member = allows_additional ? undeclared_member(c, object, &key, &filter, more) : RFG_FAIL;
    /* A key may match any combination of a few patterns, but only one of many. */
    bool may_overlap = filter.n_patterns <= MAX_OVERLAPPING_PATTERNS;
    for (uint64_t bits = 1; bits < (uint64_t)1 << filter.n_patterns; bits = may_overlap ? bits + 1 : bits * 2) {
        filter.matched = (uint32_t)bits;
        member = rfg_either(b, member, undeclared_member(c, object, &key, &filter, more));
    }
    member = rfg_count(b, count.min, count.max, member);
    rfg_branch(b, more, rfg_guard(b, 0, count.max - (count.max != RFG_UNBOUNDED), rfg_punctuation(c, ",", member)));
    return member;
}

/* Emitted from the last key back to the first. After each step, `members` matches one or more of the keys from there
 * on, and then the end of the object. */
static rfg_address object_with(rfg_compiler *c, const rfg_constraint *constraint, json_t *keys, const char **names,
                               rfg_bounds count)
{
    rfg_builder *b = &c->b;
    bool is_xml = constraint->style == RFG_XML_PARAMETERS;
    size_t n = json_object_size(keys), n_required = 0;
    rfg_address end = is_xml ? RFG_RETURN : rfg_closing(c, "}"), members = RFG_FAIL;
    rfg_bounds n_undeclared = {n ? 0 : count.min, count.max == RFG_UNBOUNDED ? count.max : count.max - (uint32_t)n};
    if (count.max > n)
        members = undeclared_members(c, constraint, keys, n_undeclared);
    for (size_t i = n; i-- > 0;) {
        rfg_address rest = is_xml ? members : rfg_punctuation(c, ",", members);
        if (n_required == 0)
            rest = rfg_either(b, end, rest);
        rfg_address with_key = declared_member(c, constraint, names[i], rest);
        bool required = json_is_true(json_object_get(keys, names[i]));
        members = required ? with_key : rfg_either(b, with_key, members);
        n_required += required;
    }
    if ((n && count.min > RF_MAX(n_required, 1)) || count.max < n)
        return rfg_unsupported(c, "this use of minProperties or maxProperties");
    if (n_required == 0 && count.min == 0)
        members = rfg_either(b, members, is_xml ? RFG_RETURN : rfg_one_of(b, "}", RFG_RETURN));
    return is_xml ? members : rfg_opening(c, "{", n_undeclared.min > 1, members);
}

/* Declared keys must match propertyNames too. zod lists them all there, as an enum. */
static void check_property_names(rfg_compiler *c, const rfg_constraint *object, const char **names, size_t n)
{
    rfg_constraint key = key_constraint(c, object);
    for (size_t i = 0; key.n_schemas && i < n && !c->b.failed; i++) {
        json_t *name = json_string_nocheck(names[i]);
        if (!name)
            rfg_check(&c->b, rf_fail_memory(c->b.err));
        else if (rfg_keyword(&key, "anyOf") || rfg_keyword(&key, "oneOf") || !rfg_value_is_valid(c, &key, NULL, name))
            rfg_unsupported(c, "propertyNames that may rule out a named property");
        json_decref(name);
    }
}

static int compare_names(const void *a, const void *b)
{
    const char *x = *(const char *const *)a, *y = *(const char *const *)b;
    int order = strcasecmp(x, y);
    return order ? order : strcmp(x, y);
}

rfg_address rfg_object(rfg_compiler *c, const rfg_constraint *constraint)
{
    json_t *keys = declared_keys(c, constraint);
    const char **names = keys ? rf_alloc(json_object_size(keys), sizeof *names, c->b.err) : NULL;
    rfg_address start = RFG_FAIL;
    if (rfg_check(&c->b, names) && names) {
        size_t n = 0;
        for (void *at = json_object_iter(keys); at; at = json_object_iter_next(keys, at))
            names[n++] = json_object_iter_key(at);
        if (constraint->syntax == RF_ARGUMENTS_GEMMA)
            qsort(names, n, sizeof *names, compare_names);
        check_property_names(c, constraint, names, n);
        start = object_with(c, constraint, keys, names, rfg_bounds_of(c, constraint, "minProperties", "maxProperties"));
    }
    free(names);
    json_decref(keys);
    return start;
}
