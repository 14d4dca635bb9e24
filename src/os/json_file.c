#include "os/json_file.h"

#include "base/document.h"
#include "base/macros.h"
#include "os/file.h"

enum { MAX_FILE_MIB = 256, MAX_RECORD_MIB = 16 };

bool rf_json_read_text(const char *path, rf_buf *text, rf_error *err)
{
    rf_buf bytes = {.max_bytes = MAX_FILE_MIB * RF_MIB};
    *text = (rf_buf){0};
    bool ok = rf_file_read(path, &bytes, err);
    rf_str utf8 = rf_buf_str(&bytes);
    ok = ok && rf_document_ensure_utf8(&utf8, text, path, err);
    if (ok && !text->p) { /* the file was UTF-8 already */
        rf_buf_consume(&bytes, bytes.n - utf8.n);
        RF_SWAP(rf_buf, *text, bytes);
    }
    rf_buf_free(&bytes);
    return ok;
}

json_t *rf_json_read(const char *path, rf_error *err)
{
    rf_buf text;
    bool was_read = rf_json_read_text(path, &text, err);
    json_t *value = was_read ? rf_json_parse(rf_buf_str(&text), err) : NULL;
    if (was_read && !value && err->code != RF_ERR_MEMORY)
        rf_error_set(err, err->code, "%s: %s; repair the file, or download it again", path, err->message);
    rf_buf_free(&text);
    return value;
}

/* Writes as rf_file_replace does, making any missing folder. `value` may be NULL for "out of memory". */
static bool write_json(const char *path, const json_t *value, rf_error *err)
{
    rf_path folder;
    rf_buf text = {0};
    if (!value)
        return rf_fail_memory(err);
    rf_json_dump(&text, value);
    rf_buf_putc(&text, '\n');
    bool ok = rf_buf_check(&text, err) &&
              rf_path_format(&folder, err, "%.*s", (int)(rf_path_name(path) - path), path) &&
              rf_folder_make(folder.text, 0700, err) && rf_file_replace(path, (rf_str[]){rf_buf_str(&text)}, 1, err);
    rf_buf_free(&text);
    return ok;
}

static json_t *parse_file(const char *path, rf_error *err)
{
    rf_buf text = {.max_bytes = MAX_RECORD_MIB * RF_MIB};
    json_t *value = rf_file_read(path, &text, err) ? rf_json_parse(rf_buf_str(&text), err) : NULL;
    rf_buf_free(&text);
    return value;
}

bool rf_record_fail_damaged(rf_error *err)
{
    return rf_fail(err, RF_ERR_INPUT, "it is damaged");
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
        rf_record_fail_damaged(err);
    json_decref(record);
    return NULL;
}

bool rf_record_unpack(json_t *value, rf_error *err, const char *format, ...)
{
    json_error_t problem;
    va_list arguments;
    va_start(arguments, format);
    int failed = json_vunpack_ex(value, &problem, 0, format, arguments);
    va_end(arguments);
    if (!failed)
        return true;
    return json_error_code(&problem) == json_error_out_of_memory ? rf_fail_memory(err) : rf_record_fail_damaged(err);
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
    bool ok = rf_record_is_replaceable(path, version, err) && write_json(path, record, err);
    json_decref(record);
    return ok;
}
