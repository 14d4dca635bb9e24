/* prefill.h: a scheduler's prefill step: which prompt goes next, its resume from the cache, and its next chunk. */
#pragma once

#include "engine/scheduler.h"

/* Prefills one chunk of up to `max_rows` tokens. False if no job needs prefill. */
bool rf_prefill_step(rf_scheduler *scheduler, int max_rows);
