/* input.h: the document that a command is asked about, read from files, folders or a pipe. */
#pragma once

#include "base/encoding.h"
#include "cli/config.h"
#include "cli/images.h"

enum { RF_MAX_DOCUMENT_BYTES = 64 << 20 };

typedef struct {
    const char *const *paths; /* files and folders; "-" is standard input */
    size_t n_paths;
    const char *encoding;    /* NULL: detect it for each file */
    bool always_headed;      /* a single file gets a heading too */
    bool skips_binaries;     /* a named file that is not text is skipped, as one in a folder is, and is not an error */
    rf_input_images *images; /* gets the images that are named, not those in folders; NULL: they are not text either */
} rf_input_files;

/* Appends the files as UTF-8, each under a heading with its path if there are several. Logs what was skipped, and
 * fails if that is everything. */
bool rf_input_read_files(const rf_input_files *files, rf_buf *document, rf_error *err);

/* The command's --file arguments. */
rf_input_files rf_input_files_of(const rf_config *config);

/* Appends the --file documents, or else what is piped in. `images` is as above. */
bool rf_input_read(const rf_config *config, rf_buf *document, rf_input_images *images, rf_error *err);

/* Appends the command's arguments, joined by spaces, as UTF-8. Fails if they are blank. */
bool rf_input_question(const rf_config *config, rf_buf *question, rf_error *err);

/* Tells the user which encoding was detected, unless it is UTF-8. */
void rf_input_log_encoding(const char *name, const rf_encoding *encoding);
