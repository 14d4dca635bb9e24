/* size.h: numbers of bytes, for people. */
#pragma once

#include <stddef.h>

typedef struct {
    char text[24];
} rf_size_text;

rf_size_text rf_size_describe(size_t bytes); /* of memory and budgets: "1.50 GiB" or "12 MiB" */
rf_size_text rf_size_spell(double n_bytes);  /* of downloads, as the hub counts them: "16.8 GB" */
