/* images.h: the image files that go with a message from the terminal. */
#pragma once

#include "model/model.h"

typedef struct {
    rf_message_image image; /* its span is in the document that it was read with */
    const char *name;
    bool may_skip; /* it was only matched by a pattern, so a model that cannot see does without it */
} rf_input_image;

/* Start from {0}. */
typedef struct {
    RF_ARRAY(rf_input_image) list;
    size_t n_file_bytes;
    rf_arena arena; /* owns the files and their names */
} rf_input_images;

/* Checks and copies an image file, which stands at `offset` in its document. */
bool rf_input_images_add(rf_input_images *images, rf_str file, const char *name, size_t offset, bool may_skip,
                         rf_error *err);

/* Makes the images ready for a model, or for an upstream if that is NULL. Fails if it cannot see one that it must. */
bool rf_input_images_admit(rf_input_images *images, const rf_model *model, rf_error *err);

void rf_input_images_free(rf_input_images *images); /* leaves {0} */

/* Gives a message the admitted images, or copies of its own. Their files are then in `arena`. */
bool rf_message_take_images(rf_message *message, const rf_input_images *images, rf_arena *arena, rf_error *err);
bool rf_message_copy_images(rf_message *message, rf_arena *arena, rf_error *err);
