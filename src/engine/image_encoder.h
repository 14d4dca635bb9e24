/* image_encoder.h: runs a model's vision encoder as tasks in the engine's loop, and keeps the latest results in host
 * memory. Prompts that have the same image share one encoding, if they are of the same tenant. Engine thread only. */
#pragma once

#include "cache/tenant.h"
#include "engine/task_queue.h"
#include "model/forward.h"
#include "model/vision/vision.h"

/* What the device's memory has room for, beside the model. */
typedef enum {
    RF_ENCODER_BORROWS, /* nothing: an encoding takes the model's scratch, and its steps are kept to RF_SWAP_ROWS */
    RF_ENCODER_STREAMS, /* an encoding, which loads one layer's weights at a time */
    RF_ENCODER_STAYS,   /* all the weights too, which stay once they are loaded */
} rf_encoder_room;

/* Set the first four fields, which it borrows, and leave the rest {0}. */
typedef struct {
    const rf_vision *vision; /* NULL if the model cannot see */
    rf_task_queue *tasks;
    rf_runner *runner;
    const struct rf_memory_plan *memory;

    rf_vision_weights *weights;            /* if they stay */
    struct rf_image_embedding *embeddings; /* most recently used first */
    bool has_run_short; /* the memory that the plan left free was not, so every encoding now borrows */
    bool has_scratch;   /* an encoding has borrowed it */
} rf_image_encoder;

void rf_image_encoder_close(rf_image_encoder *encoder); /* release every embedding first */

/* The rows that replace an image's tokens. Read the first five fields freely. */
typedef struct rf_image_embedding {
    bool is_done;
    rf_error failure; /* RF_OK unless it is done and has no rows */
    float *rows;      /* [the image's tokens, the model's hidden size] */
    double share_done, encode_ms;

    struct rf_image_embedding *next;
    rf_tenant tenant;
    unsigned char key[RF_IMAGE_HASH_BYTES];
    size_t n_bytes;
    int n_users;
    struct rf_encoder_task *encoding; /* until it is done */
} rf_image_embedding;

/* The image's embedding if it is kept or under way, or else NULL. Release it. */
rf_image_embedding *rf_image_encoder_find(rf_image_encoder *encoder, rf_tenant tenant, const rf_prompt_image *image);

/* Starts to encode the image. It takes ownership of `pixels`, even on failure. Release the result. On failure: NULL,
 * with `err` set. */
rf_image_embedding *rf_image_encoder_start(rf_image_encoder *encoder, rf_tenant tenant, const rf_prompt_image *image,
                                           rf_pixels pixels, rf_error *err);

/* An encoding that nobody waits for any more is cancelled. Accepts NULL. */
void rf_image_encoder_release(rf_image_encoder *encoder, rf_image_embedding *embedding);
