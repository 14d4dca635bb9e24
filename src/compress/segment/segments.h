/* segments.h: a text cut into units along its own structure, in time linear in its length.
 *
 * A unit is what is kept or dropped whole: a sentence, a function, a table row, a JSON record, a log entry, a hunk of a
 * diff. No cut falls inside a character, a word or a number. A passage is a few units that are read together, such as
 * a paragraph. */
#pragma once

#include <assert.h>

#include "compress/segment/clean.h"

enum { RF_NO_UNIT = -1 };

typedef enum {
    RF_BLOCK_PROSE,
    RF_BLOCK_HEADING,
    RF_BLOCK_CODE,
    RF_BLOCK_TABLE,
    RF_BLOCK_JSON,
    RF_BLOCK_LOG
} rf_block_kind;

static inline bool rf_block_is_record(rf_block_kind kind)
{
    return kind == RF_BLOCK_TABLE || kind == RF_BLOCK_JSON || kind == RF_BLOCK_LOG;
}

typedef struct {
    rf_span span; /* of the clean text, which the units tile */
    int passage;
    /* The unit that it makes no sense without: its heading, table header, class or file name. That one may need another
     * in turn, but never in a circle. */
    int needs;
    bool opens_block; /* a paragraph, a definition or a table starts here */
    rf_block_kind kind;
} rf_segment;

typedef struct {
    int first, end; /* its units */
} rf_unit_range;

/* Start from {0}. */
typedef struct rf_segments {
    rf_clean clean;
    RF_ARRAY(rf_segment) units;
    RF_ARRAY(rf_unit_range) passages;
} rf_segments;

bool rf_segments_make(rf_segments *segments, rf_str text, rf_error *err);
void rf_segments_free(rf_segments *segments);

/* The clean text of the units [first, end). */
static inline rf_str rf_segments_text(const rf_segments *segments, int first, int end)
{
    const rf_segment *units = segments->units.items;
    return rf_str_slice(rf_buf_str(&segments->clean.text), units[first].span.start, units[end - 1].span.end);
}

static inline rf_str rf_segments_unit(const rf_segments *segments, int unit)
{
    rf_str text = rf_segments_text(segments, unit, unit + 1);
    assert(text.p);
    return text;
}

/* The unit before a passage that says what it is about, or RF_NO_UNIT. It is scored with each of its passages, so a
 * very long one is left out: it would cost its length each time, and leave the reranker no room for the passage. */
static inline int rf_segments_heading(const rf_segments *segments, rf_unit_range passage)
{
    enum { MAX_HEADING_BYTES = 2000 };
    int needs = segments->units.items[passage.first].needs;
    if (needs == RF_NO_UNIT || needs >= passage.first)
        return RF_NO_UNIT;
    return rf_segments_unit(segments, needs).n <= MAX_HEADING_BYTES ? needs : RF_NO_UNIT;
}
