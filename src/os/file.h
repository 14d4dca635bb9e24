/* file.h: paths, and reading, mapping and atomically replacing whole files. */
#pragma once

#include "base/buf.h"
#include "os/fs.h"

bool rf_path_format(rf_path *path, rf_error *err, const char *format, ...) RF_PRINTF(3, 4);
bool rf_is_path_separator(char c);          /* a slash, or on Windows a backslash too */
const char *rf_path_name(const char *path); /* the part after the last separator */
bool rf_path_is_absolute(const char *path);

bool rf_path_exists(const char *path); /* a link must lead somewhere */
bool rf_is_file(const char *path);
bool rf_is_folder(const char *path);

/* Makes the folder and its parents with permissions `mode`. */
bool rf_folder_make(const char *path, unsigned mode, rf_error *err);

/* Makes a new private folder in the system's temporary one. */
bool rf_folder_make_temporary(rf_path *folder, rf_error *err);

/* Appends the file to `out`, whose cap applies. The path "-" is standard input. */
bool rf_file_read(const char *path, rf_buf *out, rf_error *err);

/* Atomically replaces `path` with the parts, in order. Only the user can read the new file. */
bool rf_file_replace(const char *path, const rf_str *parts, size_t n_parts, rf_error *err);

/* Writes all the bytes to an open file. On failure, errno says why. */
bool rf_file_write_all(int fd, rf_str bytes);

/* A read-only view of a file. */
typedef struct {
    const unsigned char *bytes;
    size_t n_bytes;
    long long modified_ns;
    rf_file_id id;
} rf_mapping;

bool rf_file_map(const char *path, rf_mapping *mapping, rf_error *err);
void rf_file_unmap(rf_mapping *mapping);                             /* accepts {0} */
bool rf_file_is_mapped(const char *path, const rf_mapping *mapping); /* compares inodes, not names */
