/* attention.h: the signal from a small language model: how much its question tokens attend to each unit.
 *
 * Each window of the text is a short chat of its own, "WINDOW\n\nQuestion: Q", run up to the assistant's header. The
 * softmax spans that whole chat, so an irrelevant window loses its attention to the sink at the start. Time is
 * linear in the text and memory is bounded, whatever the model's own context. */
#pragma once

#include "cache/tenant.h"
#include "compress/signals/scoring_model.h"
#include "compress/signals/windows.h"

typedef struct {
    const rf_tokenized_text *tokenized;
    rf_str question;
    rf_probe probe;   /* within the placed layers */
    rf_tenant tenant; /* whose cached windows it may use */

    /* NULL, or [units]: only the windows with the highest priorities are read, until they have `max_tokens`. */
    float *priorities;
    int max_tokens;

    float *shares; /* out: [the probe's heads, units]; each head's row adds up to 1 */
    int *n_read;   /* NULL, or [units] of zeros. Out: the tokens of each that were read */
    int n_fresh;   /* out: the tokens that were read afresh, */
    int n_cached;  /* and those whose windows came from the cache */
} rf_probe_job;

/* One job in progress. Several may take turns on one model. */
typedef struct rf_probe_pass rf_probe_pass;

/* Tokenises the question and cuts the text into windows. Borrows the job. Any thread. On failure: NULL. */
rf_probe_pass *rf_probe_pass_new(rf_scoring_model *model, rf_probe_job *job, rf_error *err);
void rf_probe_pass_free(rf_probe_pass *pass); /* accepts NULL */

/* These need the placed model, and the back end's thread. Call `step` until `*share_done` is 1 or it fails. Then, or to
 * give up, call `stop`. */
bool rf_probe_pass_step(rf_probe_pass *pass, double *share_done, rf_error *err);
void rf_probe_pass_stop(rf_probe_pass *pass);

/* Windows are read in groups of a few steps. If another pass takes a step in the middle of a group, it is read again.
 */
bool rf_probe_pass_is_mid_group(const rf_probe_pass *pass);

/* Completes the job's outputs after the last step. Any thread. */
bool rf_probe_pass_finish(rf_probe_pass *pass, rf_error *err);

/* Runs a whole pass on this thread. */
bool rf_scoring_model_probe(rf_scoring_model *model, rf_probe_job *job, rf_error *err);
