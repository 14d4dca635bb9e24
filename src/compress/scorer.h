/* scorer.h: how much each part of a text matters to a question.
 *
 * The text is cut into units, each signal scores them, and the scores are fused. An unavailable signal is left out, and
 * its error is kept. Once a scorer has started, several threads may call rf_score at once if they pass an executor:
 * it runs the steps of the models, and all else is done on the calling thread. */
#pragma once

#include "backend/backend.h"
#include "base/task.h"
#include "cache/tenant.h"
#include "tokenizer/tokenizer.h"

typedef enum { RF_WORDS, RF_DRAFTER, RF_RERANKER, RF_N_SIGNALS } rf_signal;
typedef unsigned rf_signals; /* a bit for each */

#define RF_SIGNAL(signal) (1u << (signal))
#define RF_ALL_SIGNALS (RF_SIGNAL(RF_N_SIGNALS) - 1)

const char *rf_signal_name(rf_signal signal); /* "words", "drafter", "reranker" */

typedef struct {
    const char *drafter, *reranker;    /* local paths, or NULL; the drafter may be the URL of another riffle */
    const char *cache_dir;             /* where calibrations are kept */
    const char *multilingual_reranker; /* a local path, or NULL */
    rf_backend *host; /* optional: the CPU beside a GPU, where a swapped scoring model keeps its weights */
} rf_scorer_config;

typedef struct rf_scorer rf_scorer;

/* Opens the models' files, but takes none of the back end's memory. Fails only when out of memory. */
rf_scorer *rf_scorer_open(const rf_scorer_config *config, rf_backend *be, rf_error *err);
void rf_scorer_close(rf_scorer *scorer); /* accepts NULL */

/* Its peak memory on the back end, not counting the window cache. */
size_t rf_scorer_bytes(const rf_scorer *scorer);

/* The same if it is swapped, beyond the workspace that another model on the back end has anyway. */
size_t rf_scorer_swapped_bytes(const rf_scorer *scorer);

typedef struct {
    bool is_swapped;     /* the models are loaded for each scoring, and unloaded after it */
    size_t window_bytes; /* the size of the window cache */
} rf_scorer_memory;

/* The settings for a scorer that shares the back end with no other model. */
rf_scorer_memory rf_scorer_memory_alone(rf_backend *be);

/* Places the models, finds the drafter's heads unless they are known, and times the signals. */
void rf_scorer_start(rf_scorer *scorer, rf_scorer_memory memory);

/* Changes the memory of a scorer that has started, while none of its tasks has begun. A scorer that cannot be loaded
 * to stay is swapped instead, so this returns the settings that it has. */
rf_scorer_memory rf_scorer_move(rf_scorer *scorer, rf_scorer_memory memory);

/* Why a configured signal is unavailable, or NULL. */
const rf_error *rf_scorer_problem(const rf_scorer *scorer, rf_signal signal);
rf_signals rf_scorer_signals(const rf_scorer *scorer); /* the available ones */

/* The expected time to score `n_tokens` that are not cached. Any thread. */
double rf_scorer_cost_ms(const rf_scorer *scorer, rf_signals signals, int n_tokens);

/* Replaces a signal's measured rate. */
void rf_scorer_assume(rf_scorer *scorer, rf_signal signal, double tok_s);

/* A hash of the work that a signal does here for each token; 0 if it is absent or remote. */
uint64_t rf_scorer_signature(const rf_scorer *scorer, rf_signal signal);

enum { RF_MAX_NEEDED = 32 }; /* the longest chain of units that need one another */

/* Why a unit is part of the evidence. Where several apply, it has the last. */
typedef enum {
    RF_REASON_NONE,    /* it is not */
    RF_REASON_RECORDS, /* it is one of some records that no key narrows down */
    RF_REASON_MARGIN,  /* it is the next best, and the evidence is short */
    RF_REASON_EDGE,    /* it is at the text's start or end, or a title */
    RF_REASON_ASIDE,   /* it may be the user's own words between two pastes */
    RF_REASON_CONTEXT, /* it is in the function or short section of one of the best matches, or follows one */
    RF_REASON_HOP,     /* one of the best passages refers to it */
    RF_REASON_MATCH,   /* its passage scores above the background */
    RF_REASON_LIST,    /* it is in a list whose introduction or item matches */
    RF_REASON_TURN,    /* it is in the reply to a chat turn that matches */
    RF_REASON_SECTION, /* it is in a section that the question names */
    RF_REASON_KEY,     /* it is a record that the question names */
    RF_N_REASONS,
} rf_reason;

/* Whether the text outside the evidence can be dropped. */
typedef enum {
    RF_VERDICT_UNKNOWN, /* the scores come from a trace of version 1, which has no evidence */
    RF_VERDICT_FOCUSED, /* yes: a few places answer the question */
    RF_VERDICT_FLAT,    /* no: nothing stands out */
    RF_VERDICT_SPREAD,  /* no: most of the text is evidence */
    RF_VERDICT_RECORDS, /* no: it is mostly records, and the question has no key for them */
    RF_VERDICT_WHOLE,   /* no: the question is about the whole text. The scorer never says so; see rf_question_judge. */
    RF_N_VERDICTS,
} rf_verdict;

typedef struct {
    rf_span span; /* the units tile the text, in order */
    int n_tokens;
    int needs;                     /* a unit that is kept whenever this one is, such as its heading; or -1 */
    float score;                   /* fused, in standard deviations over the text's units */
    float by_signal[RF_N_SIGNALS]; /* the same for each signal alone; 0 for one that was not fused */
    rf_reason reason;
} rf_unit;

/* If no signal was available, the scores follow only the text's structure, and are flat. */
typedef struct {
    rf_str text; /* borrowed */
    rf_unit *units;
    int n_units, n_tokens;
    rf_signals signals;              /* those that were fused */
    rf_error problems[RF_N_SIGNALS]; /* RF_ERR_UNSUPPORTED: it cannot read this text; other codes: it failed */
    bool flat;                       /* nothing stands out, so any selection would be arbitrary */
    float confidence;                /* that some passage answers the question, from 0 to 1 */
    rf_verdict verdict;
} rf_scores;

typedef struct {
    rf_str text, question;       /* valid UTF-8 */
    rf_signals signals;          /* the ones to try */
    const rf_tokenizer *counter; /* counts the units, with LF for line ends; NULL: the drafter's, or an estimate */

    /* If not NULL, called from time to time on the calling thread. Returning false cancels. */
    bool (*progress)(void *context, double share_done);
    void *context;

    rf_tenant tenant; /* whose cached windows it may use */

    rf_executor executor; /* {0} if the caller drives the back end */

    const struct rf_segments *segments; /* of the text, if the caller has them already; or NULL */
} rf_score_job;

/* On failure: NULL, with `err` set. */
rf_scores *rf_score(rf_scorer *scorer, const rf_score_job *job, rf_error *err);
void rf_scores_free(rf_scores *scores); /* accepts NULL */

/* The scorer's reranker, or NULL if that signal is unavailable. */
struct rf_reranker *rf_scorer_reranker(const rf_scorer *scorer);

/* Runs and finishes a pass of that reranker over `n_tokens`. Of the job, it uses only `progress` and `executor`. */
struct rf_rerank_pass;
bool rf_scorer_rerank(rf_scorer *scorer, struct rf_rerank_pass *pass, size_t n_tokens, const rf_score_job *job,
                      rf_error *err);
