/* calibration_text.h: made-up notes, each with a question that only it answers. They calibrate a drafter and time the
 * signals. */
#pragma once

#include <stdint.h>

#include "base/buf.h"

enum { RF_CALIBRATION_NOTES = 24 };

/* Appends the first `n_notes` of an order that `seed` decides, as paragraphs. */
void rf_calibration_text(rf_buf *out, uint64_t seed, int n_notes);

rf_str rf_calibration_question(int note);
rf_str rf_calibration_evidence(int note); /* the sentence of the note that answers it */
