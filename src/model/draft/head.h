/* head.h: draft heads, the small networks that read a model's hidden states and propose its next tokens. One kind is
 * the MTP head that the model was trained with, or its assistant, which works much like one. The other is DFlash
 * (arXiv 2602.06036) or DFlash2, which proposes a whole block in one pass.
 *
 * An attached head is part of its target's size, fingerprint, pages and slots, and each step of the target updates the
 * head's keys and values. So forking, saving or restoring a sequence includes the head, and rejected draft tokens need
 * no cleanup. */
#pragma once

#include "model/forward.h"

/* Whether a file or folder contains a draft head and no whole model. */
bool rf_is_draft_head(const char *path);

/* Attaches the head at `path` to a parked model, in place of any of its kind. With no path it looks for the MTP head,
 * in the model's files and then beside them, and succeeds if there is none. A failure leaves the model as it was. */
bool rf_model_attach(rf_model *model, const char *path, rf_error *err);

void rf_model_detach(rf_model *model, rf_draft_head_kind kind); /* the model must be parked; it may have no such head */

/* The output projection is most of an MTP head's work, and BPE gives the commonest tokens the lowest ids. So text that
 * keeps to this many ids can be drafted from a short vocabulary. It is 0 if the vocabulary is too small to shorten. */
int rf_short_vocab_size(const rf_model *head);

/* A request for the draft tokens that follow `token`, which is the next token of `seq`. */
typedef struct {
    rf_seq *seq; /* not empty; it does not advance, but pages are reserved for the head's `reach` */
    rf_token token;
    int n_wanted; /* from 1 to reach - 1 */

    /* Called with each draft token in turn. Returns whether it wants another. */
    bool (*take)(void *context, rf_token draft_token, float probability);
    void *context;
    float *logits; /* NULL, or the host's [n_wanted, n_vocab] */

    bool uses_short_vocab; /* the head may choose among only the first rf_short_vocab_size ids; not with `logits` */
} rf_draft_request;

/* Serves up to RF_EXACT_ROWS requests for distinct sequences, with a head of the runner's model. Do not call it between
 * rf_forward_speculative and rf_forward_commit. A failure leaves the sequences usable. */
bool rf_draft_head_propose(rf_runner *runner, rf_draft_head_kind kind, const rf_draft_request *requests, int n_requests,
                           rf_error *err);
