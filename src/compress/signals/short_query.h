/* short_query.h: a question short enough to follow every window and passage. */
#pragma once

#include "base/buf.h"

/* Appends a short question whole. Of a long one it appends the sentences that ask something, and then those nearest
 * its two ends, as far as they fit and in their order. */
bool rf_query_shorten(rf_buf *out, rf_str question, rf_error *err);
