/* proposer.h: the one interface of everything that guesses a reply's next tokens.
 *
 * A guess is only ever checked against the target, so a proposer may be as wrong, and as inexact, as it likes.
 * One that reads the target's hidden states is a head. A head keeps what it remembers inside the target's own pages and
 * slot, so forks, the prefix cache and its lower tiers carry that along without knowing. Engine thread only. */
#pragma once

#include "model/forward.h"

typedef enum { RF_LOOKUP, RF_DRAFT_MODEL, RF_MTP, RF_DFLASH, RF_DFLASH2, RF_N_METHODS } rf_method;

const char *rf_method_name(rf_method method); /* as flags and reports spell it */

enum {
    RF_MAX_GUESSES = RF_EXACT_ROWS - 1,
    RF_N_GRADES = 10, /* of a proposer's trust in a guess */
};

/* Guesses at the tokens that follow a text. */
typedef struct {
    /* The target has read all of the text but its last token. The sequence has private pages for `reach` more. */
    const rf_seq *seq;
    const rf_token *text; /* [seq->n_tokens + 1] */
    const void *owner;    /* the same for all drafts of one reply */
    int n_wanted;         /* at least 1, and at most the proposer's max_guesses */

    int n_guesses;
    rf_token guesses[RF_MAX_GUESSES];

    /* For rf_guess_add. */
    const float *odds; /* [RF_N_GRADES]: how often a guess of each grade has been right */
    float least_odds;  /* once the whole chain is less likely than this, another guess is not worth making */
    uint8_t grades[RF_MAX_GUESSES];
    float chain_odds[RF_MAX_GUESSES]; /* that this guess and all before it are right */
} rf_guesses;

/* Appends a guess, and says whether another is wanted. `trust` is from 0 to 1: for a model, the guess's probability. */
bool rf_guess_add(rf_guesses *draft, rf_token guess, float trust);

/* Tokens that a sequence has just taken in for good: its last `n_tokens`, from row `first_row` of the runner's step. */
typedef struct {
    const rf_seq *seq;
    const rf_token *tokens;
    int n_tokens, first_row;
} rf_intake;

/* What a proposer takes of the back end's memory. */
typedef struct {
    size_t own_bytes;               /* weights, and anything else that it holds all the time */
    size_t page_bytes, state_bytes; /* in each of the target's pages and slots; multiples of 256 */
} rf_footprint;

/* Where it works. All is borrowed, and the target has been placed. */
typedef struct {
    rf_store *store; /* the target's; a new sequence's slot is all zeros */
    rf_runner *runner;
    size_t page_offset, state_offset; /* of the proposer's part of a page and of a slot */
} rf_berth;

/* Each kind puts this at the start of a struct of its own. Opening one only maps and checks its files. */
typedef struct rf_proposer rf_proposer;

struct rf_proposer {
    rf_method method;
    int max_guesses;
    bool at_once;         /* one pass makes all of its guesses; otherwise each takes a pass */
    int reach;            /* it may write in the target's pages at so many positions from seq->n_tokens on */
    uint64_t fingerprint; /* of whatever decides the bytes that it keeps there */

    void (*close)(rf_proposer *proposer);

    /* Appends at least one guess to each draft, unless it has none to make. At most RF_EXACT_ROWS drafts. After a
     * failure the target's sequences are as good as before. */
    bool (*propose)(rf_proposer *proposer, rf_guesses *const *drafts, int n_drafts, rf_error *err);

    /* The rest may be NULL. First, for planning: `kv` is the target's, and scratch is for steps of `n_rows`. */
    rf_footprint (*footprint)(const rf_proposer *proposer, rf_backend *be, rf_kv_shape kv);
    size_t (*scratch_bytes)(const rf_proposer *proposer, rf_backend *be, int n_rows, int n_context);
    bool (*place)(rf_proposer *proposer, rf_berth berth, rf_error *err);
    void (*trim)(rf_proposer *proposer); /* gives back the scratch until it is next needed */

    /* Comes after EVERY step of the berth's runner, prefill included, and before the next; so it must cost little.
     * The step may have had more rows than these: rejected guesses lie between them. */
    bool (*follow)(rf_proposer *proposer, const rf_intake *intakes, int n_intakes, rf_error *err);

    /* For one that reads the text on its own. With `n_behind` tokens of it unread, `catch_up` reads all but a few. */
    int (*n_behind)(rf_proposer *proposer, const rf_guesses *draft);
    bool (*catch_up)(rf_proposer *proposer, const rf_guesses *draft, rf_error *err);
    void (*forget)(rf_proposer *proposer, const void *owner); /* that reply is over */
};
