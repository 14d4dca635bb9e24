/* report.h: which path a request really took. Every reply carries it, and the log shows the same. */
#pragma once

#include "base/json.h"
#include "compress/scorer.h"
#include "speculate/proposer.h"

typedef struct {
    bool compressed;
    bool used_background_prefill; /* it was served whole from what was prefilled after a compressed turn */
    char reason[1024];            /* why it took that path, and which signals or proposers were missing */
    const char *backend;
    int prompt_tokens;    /* as sent */
    int cached_tokens;    /* of the prompt as served, those that came from the cache */
    int prefilled_tokens; /* of the prompt as served, those that did not */
    int recalled_tokens;  /* of the prefilled tokens, the excerpts that were added for a follow-up */
    int n_pieces;         /* that the text was read in, or 0. The counts above then include every pass. */
    int reply_tokens, reasoning_tokens;
    int images_encoded; /* for this request: not those in its cached prefix, nor those encoded for an earlier one */
    double score_ms, encode_ms, prefill_ms, decode_ms;
    double ttft_ms; /* from the request's arrival */
    rf_signals signals;
    rf_draft_stats speculation[RF_N_METHODS];
} rf_report;

/* Adds a clause to the reason, and truncates it if there is no room. Always returns true. */
bool rf_report_note(rf_report *report, const char *format, ...) RF_PRINTF(2, 3);

/* The "riffle" object of a reply; NULL when out of memory. */
json_t *rf_report_json(const rf_report *report);

/* The report as one line of text, for the log and the terminal. */
void rf_report_describe(rf_buf *out, const rf_report *report);

/* The JSON and the text for the methods that drafted anything. In the text, each method follows a comma. */
json_t *rf_draft_stats_json(const rf_draft_stats *draft_stats);
void rf_draft_stats_describe(rf_buf *out, const rf_draft_stats *draft_stats);
