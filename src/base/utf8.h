/* utf8.h: decoding, validating and repairing UTF-8. */
#pragma once

#include <stdint.h>

#include "base/buf.h"

#define RF_REPLACEMENT_CHARACTER 0xFFFD

/* Returns the code point at `*at` and advances `*at` past it. A bad byte reads as U+FFFD. Needs *at < text.n. */
int32_t rf_utf8_next(rf_str text, size_t *at);

size_t rf_utf8_length(rf_str text); /* in code points */

/* The start of the character that contains byte `at`, which may be text.n. */
size_t rf_utf8_floor(rf_str text, size_t at);

/* The length of the longest prefix that is valid UTF-8. */
size_t rf_utf8_valid_prefix(rf_str text);

/* The length of the incomplete character at the end of the text, or 0. */
size_t rf_utf8_unfinished(rf_str text);

bool rf_is_ascii(rf_str text);

typedef struct {
    size_t n_multibyte; /* sequences with the form of UTF-8, including surrogates and emoji that lack their last byte */
    size_t n_stray;     /* other bytes above ASCII */
} rf_utf8_counts;

/* Sequences next to stray bytes are not counted, since other encodings make those by chance. */
rf_utf8_counts rf_utf8_count(rf_str text);

/* The text without the byte order mark that some editors put first. */
rf_str rf_utf8_without_bom(rf_str text);

void rf_utf8_put(rf_buf *out, int32_t code_point);

/* Appends `text` with each bad byte replaced by U+FFFD. */
void rf_utf8_repair(rf_buf *out, rf_str text);
