/* reranker.h: a cross-encoder's score for each passage, read under its heading.
 *
 * A reranker is a main encoder and, optionally, a multilingual one. The multilingual one reads the texts and questions
 * that are foreign to the main one (language.h), and is loaded when the first such text comes.
 *
 * All logits are on one scale, that of cross-encoder/ms-marco-MiniLM-L6-v2: about -11 for an unrelated passage, and
 * above 0 for most that answer the question. The default multilingual model has a narrower range, so its logits are
 * calibrated to that scale, and thresholds hold for both. Any other model's logits are taken as they are. */
#pragma once

#include "backend/backend.h"
#include "compress/segment/segments.h"

typedef struct rf_reranker rf_reranker;

/* Opens the models' files. `multilingual_folder` may be NULL; if that model is unusable, a warning says so and the main
 * one works alone. Borrows `be`. On failure: NULL, with `err` set. */
rf_reranker *rf_reranker_open(const char *folder, const char *multilingual_folder, rf_backend *be, rf_error *err);
void rf_reranker_close(rf_reranker *reranker); /* accepts NULL */

/* Whether the model in this folder could use a multilingual one beside it. */
bool rf_reranker_wants_multilingual(const char *folder);

/* The most memory that both models take on the back end. */
size_t rf_reranker_bytes(const rf_reranker *reranker, size_t shared_bytes); /* less that part of each workspace */

/* A hash of the main model's work for each token. */
uint64_t rf_reranker_signature(const rf_reranker *reranker);

/* Loads the main model onto the back end, and frees both models' memory there. */
bool rf_reranker_place(rf_reranker *reranker, rf_error *err);
void rf_reranker_park(rf_reranker *reranker);

/* One reranking in progress. */
typedef struct rf_rerank_pass rf_rerank_pass;

/* Chooses the model, and tokenises the question and the passages. Any thread. On failure: NULL, with RF_ERR_UNSUPPORTED
 * if no model can read them. The pass fills logits[passages]. */
rf_rerank_pass *rf_rerank_pass_new(rf_reranker *reranker, const rf_segments *segments, rf_str question, float *logits,
                                   rf_error *err);

/* The same for a client's documents. Their logits are the model's own, without calibration. */
rf_rerank_pass *rf_rerank_pass_of_documents(rf_reranker *reranker, const rf_str *documents, int n_documents,
                                            rf_str query, float *logits, rf_error *err);
void rf_rerank_pass_free(rf_rerank_pass *pass); /* accepts NULL */

/* The length of the question with one passage, and the length to which such a pair is truncated. */
size_t rf_rerank_pass_pair_tokens(const rf_rerank_pass *pass, int passage);
int rf_rerank_pass_max_tokens(const rf_rerank_pass *pass);

/* Whether it uses the main model. */
bool rf_rerank_pass_is_main(const rf_rerank_pass *pass);

/* Runs one batch, on the back end's thread, while the reranker is placed. Call it until `*share_done` is 1. */
bool rf_rerank_pass_step(rf_rerank_pass *pass, double *share_done, rf_error *err);

/* Completes the logits after the last step. Any thread. */
bool rf_rerank_pass_finish(rf_rerank_pass *pass, rf_error *err);
