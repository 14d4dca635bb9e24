/* json_file.h: JSON files, and the versioned records that riffle stores for itself.
 *
 * Several releases may share a folder, so a record of a later version is neither read nor replaced. */
#pragma once

#include "base/json.h"

/* Parses a file as rf_json_parse does. Its encoding is detected. */
json_t *rf_json_read(const char *path, rf_error *err);
/* Reads the file's text as UTF-8, without parsing it. Free `text` even on failure. */
bool rf_json_read_text(const char *path, rf_buf *text, rf_error *err);

/* Returns the record, or NULL. After NULL, `err` has RF_OK if there is no such file. Otherwise it says why the file
 * cannot be used, in words that can follow "ignoring PATH: ". RF_ERR_UNSUPPORTED means a later version. */
json_t *rf_record_read(const char *path, int version, rf_error *err);

/* Reads fields of a record as json_unpack does. It fails with RF_ERR_MEMORY, or as rf_record_read does on damage. */
bool rf_record_unpack(json_t *value, rf_error *err, const char *format, ...);

/* Returns false, with the error of a record that is damaged. */
bool rf_record_fail_damaged(rf_error *err);

/* Whether `path` may be overwritten: it does not exist, is damaged, or is not from a later version. */
bool rf_record_is_replaceable(const char *path, int version, rf_error *err);

/* Writes the version and then the `fields`, as rf_file_replace does, making any missing folder. Takes ownership of
 * `fields`, which may be NULL for "out of memory". */
bool rf_record_write(const char *path, int version, json_t *fields, rf_error *err);
