/* record.h: the small JSON objects that riffle stores for itself, each in a file with the "version" of its format.
 *
 * Several releases may share a folder, so a record of a later version is neither read nor replaced. */
#pragma once

#include "base/json.h"

/* The record, or NULL. Then `err` has RF_OK if there is no such file, and otherwise says why it cannot be used, in
 * words that follow "ignoring PATH: ". RF_ERR_UNSUPPORTED is for a later version. */
json_t *rf_record_read(const char *path, int version, rf_error *err);

/* Whether `path` is free, or holds nothing that a later release may need. */
bool rf_record_is_replaceable(const char *path, int version, rf_error *err);

/* Writes the version and then the `fields`, as rf_file_replace does, making any missing folder. Takes over `fields`,
 * which may be NULL for "out of memory". */
bool rf_record_write(const char *path, int version, json_t *fields, rf_error *err);
