/* settings.h: the tables that map a config's numbers to their keys in both file formats, and the checks on those
 * numbers. The readers in config_file.h and the families in model/arch/ share them.
 *
 * A number is read from a file as a double: NaN if its key is absent, and -1 if the value is not a number. */
#pragma once

#include <math.h>

#include "base/json.h"
#include "format/gguf_header.h"
#include "model/config.h"
#include "tokenizer/vocab.h"

enum {
    RF_MAX_ATTENTION_HEADS = 1024,
    RF_MAX_WIDTH = 1 << 18,
    RF_MAX_CONTEXT = 1 << 24,
};

/* One positive number of rf_model_config. A table of them ends with {0}. If its key is absent, it keeps the family's
 * default, and that may be 0 only if it is optional. */
typedef struct {
    const char *json; /* NULL if the family reads it from config.json in another way */
    const char *gguf; /* follows "ARCH."; NULL if GGUF has no key for it */
    size_t offset;
    int max; /* of an int; 0 for a float */
    bool optional, may_be_zero;
} rf_setting;

/* clang-format off */
#define RF_SIZE(field, json, gguf, max) {json, gguf, offsetof(rf_model_config, field), max, false, false}
#define RF_OPTIONAL_SIZE(field, json, gguf, max) {json, gguf, offsetof(rf_model_config, field), max, true, false}
#define RF_SIZE_OR_ZERO(field, json, gguf, max) {json, gguf, offsetof(rf_model_config, field), max, true, true}
#define RF_OPTIONAL_REAL(field, json, gguf) {json, gguf, offsetof(rf_model_config, field), 0, true, false}
/* clang-format on */

extern const rf_setting rf_common_settings[]; /* every family has these */
extern const rf_setting rf_dense_settings[];  /* a dense FFN's */

/* The i-th setting of a family, counting the common ones first. NULL after the last. */
const rf_setting *rf_setting_at(const rf_arch *arch, int i);

/* These check a value and store it. Their errors name `key`. */
bool rf_setting_store(rf_model_config *config, const rf_setting *setting, double value, const char *key, rf_error *err);
bool rf_setting_size(int *size, double value, const char *key, int max, rf_error *err);
bool rf_setting_real(float *real, double value, const char *key, rf_error *err);

/* Fails with `riffle does not support WHAT "NAME"` and the remedy. */
bool rf_setting_refuse(rf_error *err, const char *what, rf_str name);

/* Refuses a key, or the GGUF key "ARCH.suffix", for the value that it has. */
bool rf_setting_refuse_value(rf_error *err, const char *key);
bool rf_setting_refuse_gguf(rf_error *err, const rf_model_config *config, const char *suffix);

/* Fails because a GGUF cannot store this setting of config.json. */
bool rf_setting_not_in_gguf(rf_error *err, const char *key);

/* A reader starts a config, reads the tables, derives the sizes that were left out, and at the end checks the whole. */
void rf_config_start(rf_model_config *config, const rf_arch *arch);
bool rf_config_derive_sizes(rf_model_config *config, rf_error *err);
bool rf_config_check(const rf_model_config *config, rf_error *err);

/* Checks a RoPE scaling as a file states it, with NaN for what it leaves out, and stores it. With YaRN the context
 * becomes at least the scaled one. */
bool rf_config_extend_rope(rf_model_config *config, rf_rope_extension stated, rf_error *err);

/* A setting of the language model in config.json, which may be inside text_config. NULL if it is absent or null. */
const json_t *rf_config_setting(const json_t *root, const char *key);

/* The same as a number, or `fallback` if it is absent or null. */
double rf_config_number(const json_t *root, const char *key, double fallback);

/* A setting of the RoPE of the layers without a window, wherever the config has it. NULL if it is absent or null. */
const json_t *rf_config_rope_setting(const json_t *root, const char *key);

typedef struct {
    char text[96];
} rf_gguf_key;

/* The key "ARCH.suffix", and the number that a GGUF has under it. */
rf_gguf_key rf_gguf_key_of(const rf_model_config *config, const char *suffix);
double rf_gguf_setting(const rf_model_config *config, const rf_gguf_metadata *metadata, const char *suffix);

/* The same for a key that has either one number, or one for each layer. */
double rf_gguf_layer_setting(const rf_model_config *config, const rf_gguf_metadata *metadata, const char *suffix,
                             int layer);

static inline double rf_or_default(double value, double fallback)
{
    return isnan(value) ? fallback : value;
}
