/* field.h: typed access to a request's JSON. A field knows its path, so each error can name it.
 *
 * Only the first error is kept, and a bad field reads as absent, so a parser can read all fields and check once at the
 * end. Null counts as absent, and [] and {} are interchangeable. Everything is borrowed from the body. */
#pragma once

#include "base/json.h"

typedef struct {
    json_t *value; /* NULL if absent */
    rf_error *err; /* RF_OK so far, or the first error */
    char path[112];
} rf_field;

rf_field rf_field_root(json_t *body, rf_error *err); /* clears `err` */
rf_field rf_field_get(rf_field object, const char *key);
rf_field rf_field_either(rf_field object, const char *key, const char *other_key);
rf_field rf_field_need(rf_field object, const char *key);

size_t rf_field_count(rf_field array); /* 0 after any error, so that loops stop */
rf_field rf_field_at(rf_field array, size_t index);

json_t *rf_field_object(rf_field field);
rf_str rf_field_text(rf_field field); /* followed by a NUL; {NULL, 0} if absent */
bool rf_field_flag(rf_field field, bool absent);
long long rf_field_integer(rf_field field, long long min, long long max, long long absent);
double rf_field_number(rf_field field, double min, double max, double absent);

/* The index of the field's text among `words`, which are separated by ", ". */
int rf_field_word(rf_field field, const char *words, int absent);

bool rf_field_is(rf_field field, const char *text); /* never sets an error */

/* "`PATH`", to name the field in another function's error. */
typedef struct {
    char text[sizeof((rf_field *)0)->path + 2];
} rf_field_label;

rf_field_label rf_field_label_of(rf_field field);

/* Sets the error to "`PATH` " followed by the formatted text, unless there is an error already. */
void rf_field_fail(rf_field field, rf_status code, const char *format, ...) RF_PRINTF(3, 4);

/* Fails, with "`PATH` is not supported: REMEDY", unless the field is absent, false or empty. */
void rf_field_refuse(rf_field field, const char *remedy);

/* The path that an error from rf_field_fail names, or {NULL, 0}. */
rf_str rf_field_in_error(const rf_error *err);
