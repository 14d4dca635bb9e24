/* prefill_images.h: the images of one prompt, as its prefill reaches them.
 *
 * An image is encoded only when a chunk is about to need it, and let go once the sequence has passed it. So one that is
 * in the cached prefix costs nothing, and a prompt holds one embedding at a time. */
#pragma once

#include "engine/image_encoder.h"

enum { RF_DECODED_AHEAD_BYTES = 32 << 20 }; /* the most pixels that a prompt holds before they are encoded */

/* {0} is a prompt without images. */
typedef struct {
    rf_prompt_image *items;
    rf_pixels *pixels; /* of each; {0} unless it was decoded ahead */
    int n;
    rf_rope_positions rope; /* for the prompt's sequence */

    rf_image_encoder *encoder; /* set before `held` is */
    rf_image_embedding *held;  /* that of items[held_index], or NULL */
    int held_index;
    bool has_started_held; /* and has not yet counted it below */

    bool has_new_blank; /* a damaged image was replaced, and the report does not say so yet */
    int n_encoded;
    double encode_ms;
} rf_prefill_images;

/* These two are for any thread. `images` are those in `tokens`, in order, though perhaps at other places. It borrows
 * their files if it `may_encode`. Free the result even on failure. */
bool rf_prefill_images_init(rf_prefill_images *images, const rf_prompt_image *items, int n, const rf_tokens *tokens,
                            bool may_encode, rf_error *err);

/* Decodes the first few images that end after `n_cached` tokens, so that the engine's thread need not. */
bool rf_prefill_images_decode_ahead(rf_prefill_images *images, const rf_image_spec *spec, int n_cached, rf_error *err);

/* The rest are for the engine's thread, once an embedding may be held. */

void rf_prefill_images_free(rf_prefill_images *images); /* leaves {0} */

/* Call it before each chunk of up to `max_rows` from `position`, and with 0 rows after the last. It holds the embedding
 * that the chunk needs, and starts its encoding if need be. */
bool rf_prefill_images_reach(rf_prefill_images *images, rf_image_encoder *encoder, rf_tenant tenant, int position,
                             int max_rows, rf_error *err);

/* If so, no chunk can run. Call rf_prefill_images_reach again when the wait is over. */
static inline bool rf_prefill_images_wait(const rf_prefill_images *images)
{
    return images->held && !images->held->is_done;
}

/* How many of `n_rows` from `position` a chunk can have: it ends before any image but the one that is held. */
int rf_prefill_images_fit(const rf_prefill_images *images, int position, int n_rows);

/* That chunk's `image_rows`, or NULL. */
const float *rf_prefill_images_rows(const rf_prefill_images *images, int position);
