/* activity.h: one API key's totals and most recent requests, for the dashboard. Any thread. */
#pragma once

#include "engine/engine.h"

enum { RF_ACTIVITY_ENTRIES = 100 };

typedef struct rf_activity rf_activity;

/* A request's number, counted from 1. Calls for 0, or for a request that has ended or been evicted, do nothing. */
typedef long long rf_activity_id;

rf_activity *rf_activity_new(rf_error *err);  /* on failure: NULL, with `err` set */
void rf_activity_free(rf_activity *activity); /* accepts NULL */

/* `route` must outlive the activity. When the list is full, the oldest
 * finished entry is evicted, or else the oldest running one. */
rf_activity_id rf_activity_begin(rf_activity *activity, const char *route);

/* Sets the prompt's length, and an excerpt from the end of `prompt`, which may be empty. */
void rf_activity_set_prompt(rf_activity *activity, rf_activity_id entry, int prompt_tokens, rf_str prompt);

/* Updates the entry with an event of its stream. Errors go to rf_activity_fail instead, since they may need redacting.
 */
void rf_activity_update(rf_activity *activity, rf_activity_id entry, const rf_event *event);
void rf_activity_fail(rf_activity *activity, rf_activity_id entry, rf_status code, const char *message);

/* {"sent", "cached", "dropped"}: prompt tokens, summed over all answered requests. NULL when out of memory. */
json_t *rf_activity_tokens_json(rf_activity *activity);

/* Replaces the totals in `status`, which count every key's requests, with this key's. */
void rf_activity_set_totals(rf_activity *activity, rf_engine_status *status);

/* The requests, newest first; NULL when out of memory. */
json_t *rf_activity_json(rf_activity *activity);

/* A reply's "riffle" object, plus its token count and decode time. */
json_t *rf_activity_report_json(const rf_report *report);
