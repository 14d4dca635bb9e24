/* background.h: background prefill. While the engine is idle, a conversation that was served compressed is prefilled
 * whole, with its reply. Its next turn is then served whole from the cache: exact, and with no wait.
 *
 * It is the lowest priority for time: it runs one short chunk at a time, and only while there is no request. It is also
 * the lowest for memory: it evicts only cache entries that are not in use, and gives up if that is not enough.
 * Engine thread only. */
#pragma once

#include "engine/job.h"

enum { RF_MAX_BACKGROUND_PROMPTS = 8 };

typedef struct {
    rf_tenant tenant;
    rf_tokens tokens; /* the prompt as sent, and then the reply */
    int n_prompt;
    rf_snapshot_points snapshots;
    rf_prefill_images images; /* without their files, so only the embeddings that are still kept can be used */
    rf_priority in_use_since; /* a cache entry that was used at this time or later must not be evicted for it */
} rf_background_prompt;

/* Start from {0}. */
typedef struct {
    bool is_on;
    rf_background_prompt prompts[RF_MAX_BACKGROUND_PROMPTS]; /* oldest first */
    int n_prompts;
    rf_cursor cursor; /* of the first prompt; {0} until that has begun */
} rf_background;

struct rf_scheduler;

/* Call for each job that ends well. It replaces any earlier turn of the job's conversation that is still queued. */
void rf_background_note_job(struct rf_scheduler *scheduler, const rf_job *job);

/* Call before a job resumes. If it is served whole and begins with what the unfinished prefill has done, it takes over
 * that sequence. */
void rf_background_hand_over(struct rf_scheduler *scheduler, rf_job *job);

/* Prefills one chunk of the first queued prompt. There must be one. */
void rf_background_step(struct rf_scheduler *scheduler);

/* Drops all queued prompts. Call it before the cache is freed. */
void rf_background_clear(struct rf_scheduler *scheduler);
