/* lookup.h: prompt lookup. Where the end of the text has been before, it guesses what came next then. */
#pragma once

#include "speculate/proposer.h"

/* Searches a draft's text and its `source`. It goes on from any guesses that the draft has, and never fails. */
rf_proposer *rf_lookup(void);
