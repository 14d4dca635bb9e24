/* records.h: the parts of a text that are data, and the records that a question picks out by a key.
 *
 * Ranking, counting, filtering and negation need every record, and no relevance score can tell which of them a
 * question does. So records are cut only when the question names a key that few of them contain. */
#pragma once

#include "compress/segment/segments.h"

/* Consecutive records: table rows, JSON values, log entries, or short lines of data such as bullets. */
typedef struct {
    rf_unit_range units;
    bool keyed; /* the question picks out a few of them, so the others can be dropped */
} rf_record_run;

/* Start from {0}. */
typedef struct {
    RF_ARRAY(rf_record_run) runs;
    bool *picked;           /* [units]: the record contains a key */
    size_t n_unkeyed_bytes; /* in the runs that have no key */
} rf_records;

bool rf_records_find(rf_records *records, const rf_segments *segments, rf_str question, rf_error *err);
void rf_records_free(rf_records *records);

/* Whether the text is mostly records that the question has no key for. That takes no model, so it is worth asking
 * before scoring. */
bool rf_records_dominate(const rf_records *records, const rf_segments *segments);
