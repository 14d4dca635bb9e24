/* vision_source.h: finds a model's vision encoder: at --mmproj, among its own safetensors, or in its repository. */
#pragma once

#include "engine/engine.h"

/* Gives a model that may see its encoder, and opens that if it is on this machine. Fails only if the one that the user
 * named cannot be used, or if memory runs out. */
bool rf_vision_attach(rf_model *model, const rf_vision_options *options, rf_error *err);

/* Whether the model can see, or will try to fetch its encoder for the first image. Any thread. */
bool rf_model_sees(const rf_model *model);

/* How the model takes images; with NULL, an upstream's. The first call downloads the encoder if need be, and other
 * calls wait for that. Any thread. On failure: NULL, with `err` set, to RF_ERR_UNSUPPORTED if the model cannot see. The
 * message can follow "this is an image, but", and names no file. */
const rf_image_spec *rf_model_image_spec(const rf_model *model, rf_error *err);
