#include "server/parse/field.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>

void rf_field_fail(rf_field field, rf_status code, const char *format, ...)
{
    if (field.err->code)
        return;
    va_list args;
    va_start(args, format);
    rf_error_vset(field.err, code, format, args);
    va_end(args);
    char subject[sizeof field.path + 3];
    snprintf(subject, sizeof subject, "`%s` ", field.path);
    rf_error_prepend(field.err, subject);
}

rf_str rf_field_in_error(const rf_error *err)
{
    const char *end = err->message[0] == '`' ? strchr(err->message + 1, '`') : NULL;
    return end ? (rf_str){err->message + 1, end - err->message - 1} : (rf_str){0};
}

static const char *kind_of(const json_t *value)
{
    if (json_is_object(value))
        return "an object";
    if (json_is_array(value))
        return "a list";
    if (json_is_string(value))
        return "a string";
    return json_is_number(value) ? "a number" : "a boolean";
}

/* Returns `has_type`. A field that is present with another type is an error. */
static bool check_type(rf_field field, bool has_type, const char *wanted)
{
    if (field.value && !has_type && !field.err->code) {
        rf_field_fail(field, RF_ERR_INPUT, "must be %s, not %s", wanted, kind_of(field.value));
        rf_error_mark_unquoted(field.err);
    }
    return has_type;
}

RF_PRINTF(3, 4) static rf_field child(rf_field field, json_t *value, const char *step_format, ...)
{
    size_t n = strlen(field.path);
    va_list args;
    va_start(args, step_format);
    vsnprintf(field.path + n, sizeof field.path - n, step_format, args);
    va_end(args);
    field.value = json_is_null(value) ? NULL : value;
    return field;
}

rf_field rf_field_root(json_t *body, rf_error *err)
{
    err->code = RF_OK;
    return (rf_field){.value = body, .err = err};
}

rf_field rf_field_get(rf_field object, const char *key)
{
    return child(object, json_object_get(rf_field_object(object), key), "%s%s", *object.path ? "." : "", key);
}

rf_field rf_field_either(rf_field object, const char *key, const char *other_key)
{
    rf_field first = rf_field_get(object, key), other = rf_field_get(object, other_key);
    return first.value || !other.value ? first : other;
}

rf_field rf_field_need(rf_field object, const char *key)
{
    rf_field field = rf_field_get(object, key);
    if (!field.value)
        rf_field_fail(field, RF_ERR_INPUT, "is required; add it to the request");
    return field;
}

/* Lua and PHP cannot tell an empty list from an empty object. */
static bool is_empty(const json_t *value)
{
    return (json_is_array(value) || json_is_object(value)) && !json_array_size(value) && !json_object_size(value);
}

size_t rf_field_count(rf_field array)
{
    check_type(array, json_is_array(array.value) || is_empty(array.value), "a list");
    return array.err->code ? 0 : json_array_size(array.value);
}

rf_field rf_field_at(rf_field array, size_t index)
{
    return child(array, json_array_get(array.value, index), "[%zu]", index);
}

json_t *rf_field_object(rf_field field)
{
    check_type(field, json_is_object(field.value) || is_empty(field.value), "an object");
    return json_is_object(field.value) ? field.value : NULL;
}

rf_str rf_field_text(rf_field field)
{
    check_type(field, json_is_string(field.value), "a string");
    return rf_json_str(field.value);
}

bool rf_field_flag(rf_field field, bool absent)
{
    return check_type(field, json_is_boolean(field.value), "true or false") ? json_is_true(field.value) : absent;
}

long long rf_field_integer(rf_field field, long long min, long long max, long long absent)
{
    if (!check_type(field, json_is_number(field.value), "a whole number"))
        return absent;
    double real = json_number_value(field.value); /* some languages write 16 as 16.0 */
    bool whole = json_is_integer(field.value) || (real == floor(real) && fabs(real) < 0x1p63);
    long long value = json_is_real(field.value) && whole ? (long long)real : json_integer_value(field.value);
    if (whole && value >= min && value <= max)
        return value;
    if (max < INT_MAX)
        rf_field_fail(field, RF_ERR_INPUT, "must be a whole number from %lld to %lld, not %.15g", min, max, real);
    else if (whole && value < min)
        rf_field_fail(field, RF_ERR_INPUT, "must be at least %lld, not %lld", min, value);
    else
        rf_field_fail(field, RF_ERR_INPUT, "must be a whole number up to %lld, not %.15g", max, real);
    return absent;
}

double rf_field_number(rf_field field, double min, double max, double absent)
{
    if (!check_type(field, json_is_number(field.value), "a number"))
        return absent;
    double value = json_number_value(field.value);
    if (value >= min && value <= max)
        return value;
    rf_field_fail(field, RF_ERR_INPUT, "must be a number from %g to %g, not %g", min, max, value);
    return absent;
}

int rf_field_word(rf_field field, const char *words, int absent)
{
    rf_str text = rf_field_text(field);
    if (!text.p)
        return absent;
    const char *word = words;
    for (int index = 0; *word; index++) {
        size_t n = strcspn(word, ",");
        if (rf_str_equal(text, (rf_str){word, n}))
            return index;
        word += n + strspn(word + n, ", ");
    }
    rf_field_fail(field, RF_ERR_INPUT, "cannot be '%.40s'; use one of: %s", text.p, words);
    return absent;
}

bool rf_field_is(rf_field field, const char *text)
{
    return json_is_string(field.value) && rf_str_is(rf_json_str(field.value), text);
}

void rf_field_refuse(rf_field field, const char *remedy)
{
    bool empty = rf_field_is(field, "") || (json_is_array(field.value) && !json_array_size(field.value));
    if (field.value && !json_is_false(field.value) && !empty)
        rf_field_fail(field, RF_ERR_UNSUPPORTED, "is not supported: %s", remedy);
}

rf_field_label rf_field_label_of(rf_field field)
{
    rf_field_label label;
    snprintf(label.text, sizeof label.text, "`%s`", field.path);
    return label;
}
