/* image_part.h: an image in a request. Only bytes that are in the request are read, never a URL or a path. */
#pragma once

#include "server/parse/reader.h"

enum { RF_MAX_REQUEST_IMAGES = 4096 };

/* The field of a part that has the image, in the form of any of the APIs; absent if it has none. */
rf_field rf_image_part_data(rf_field part);

/* Whether a file in base64 begins as an image does. */
bool rf_is_base64_image(rf_field data);

/* Both read `data`, which belongs to `part`, and their error goes to `part.err`. The second is for the lease's model.
 */
bool rf_image_part_open(rf_image *image, rf_field part, rf_field data, rf_arena *arena);
bool rf_image_part_read(rf_reader *reader, rf_field part, rf_field data, rf_message_image *image);
