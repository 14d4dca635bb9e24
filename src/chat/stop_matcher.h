/* stop_matcher.h: looks for stop strings in a text that arrives a character at a time.
 *
 * This is Knuth-Morris-Pratt for each string, so the time is linear in the text however long the strings are. */
#pragma once

#include "base/memory.h"

typedef struct {
    struct rf_stop_search *searches;
    int n_searches;
    rf_str prefix; /* the longest end of the text that could still become a stop string */
    rf_str found;  /* the longest stop string that the text ends with, or empty */
} rf_stop_matcher;

/* Borrows the strings, into which `prefix` and `found` point. Free it even on failure. */
bool rf_stop_matcher_init(rf_stop_matcher *matcher, const rf_str *stops, int n_stops, rf_error *err);
void rf_stop_matcher_free(rf_stop_matcher *matcher);

/* Adds one UTF-8 character to the text. */
bool rf_stop_matcher_feed(rf_stop_matcher *matcher, rf_str character, rf_error *err);

/* Starts a new text. `found` stays. */
void rf_stop_matcher_reset(rf_stop_matcher *matcher);
