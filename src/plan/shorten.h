/* shorten.h: compresses the text of a chat that no earlier turn has settled, if policy.h says so. */
#pragma once

#include "plan/policy.h"

typedef struct {
    bool selected; /* some text was compressed */
    bool rebuilt;  /* and nothing of an earlier selection is left */
} rf_shortened;

/* It goes back to earlier turns too if the prompt would not fit otherwise. `*done` changes only if text is cut. */
bool rf_shorten(rf_planning *p, rf_shortened *done, rf_error *err);

/* Consults the policy about a pass of about `n_tokens`, and scores it unless that would change nothing. */
bool rf_shorten_decide(rf_planning *p, rf_pass *pass, int n_tokens, bool fits, rf_decision *decision, rf_error *err);
