#include "base/record.h"

#include "base/file.h"
#include "base/macros.h"

#define MAX_BYTES (16 * RF_MIB)

static json_t *parse_file(const char *path, rf_error *err)
{
    rf_buf text = {.max_bytes = MAX_BYTES};
    json_t *value = rf_file_read(path, &text, err) ? rf_json_parse(rf_buf_str(&text), err) : NULL;
    rf_buf_free(&text);
    return value;
}

json_t *rf_record_read(const char *path, int version, rf_error *err)
{
    *err = (rf_error){0};
    if (!rf_is_file(path))
        return NULL;
    json_t *record = parse_file(path, err);
    json_int_t found = json_integer_value(json_object_get(record, "version"));
    if (record && found == version)
        return record;
    if (found > version)
        rf_error_set(err, RF_ERR_UNSUPPORTED, "it is from a later version of riffle");
    else if (record || err->code == RF_ERR_INPUT)
        rf_error_set(err, RF_ERR_INPUT, "it is damaged");
    json_decref(record);
    return NULL;
}

bool rf_record_is_replaceable(const char *path, int version, rf_error *err)
{
    rf_error problem;
    json_decref(rf_record_read(path, version, &problem));
    if (problem.code == RF_OK || problem.code == RF_ERR_INPUT)
        return true;
    if (problem.code == RF_ERR_UNSUPPORTED)
        return rf_fail(err, RF_ERR_UNSUPPORTED,
                       "%s is from a later version of riffle, so it is left alone; delete it, or name another "
                       "--cache-dir",
                       path);
    *err = problem;
    return false;
}

bool rf_record_write(const char *path, int version, json_t *fields, rf_error *err)
{
    json_t *record = rf_json_merge(json_pack("{s:i}", "version", version), fields);
    bool ok = rf_record_is_replaceable(path, version, err) && rf_json_write(path, record, err);
    json_decref(record);
    return ok;
}
