/* attachment.h: documents and files inside a request. Text and PDFs are read; for anything else the error names
 * the format. */
#pragma once

#include "os/pdf.h"
#include "server/parse/field.h"

/* The base64 in a data URL, or else all of `data`. */
rf_str rf_base64_of(rf_str data);

/* `out` needs room for three bytes for every four of `base64`, rounded up. Returns how many it wrote, or -1. `err` is
 * set only if memory ran out. */
int rf_base64_decode(char *out, rf_str base64, rf_error *err);

/* Appends the text of a file that is given in base64, with or without a data URL's prefix. A warning is also
 * logged. */
rf_pdf_warning rf_attachment_decode(rf_buf *out, rf_field data, rf_pdf_usage *usage);

/* Fails if a string that should be a document contains a PDF or another binary file. */
void rf_attachment_check(rf_field document);

/* The same for a message's own text. That may quote anything, so it fails only on a clear file signature. */
void rf_attachment_check_pasted(rf_field text);
