/* options.h: the one table of options. Parsing, range errors and --help come from it, and docs/commands.md from that.
 */
#pragma once

#include <stdio.h>

#include "cli/config.h"
#include "os/file.h"

/* A bit for each command. */
enum {
    RF_SERVE = 1 << 0,
    RF_ASK = 1 << 1,
    RF_COMPRESS = 1 << 2,
    RF_CONVERT = 1 << 3,
    RF_CHECK = 1 << 4,
    RF_BENCH = 1 << 5,
    RF_TUNE = 1 << 6,
    RF_CLEAR_CACHE = 1 << 7,
    RF_MODELS = 1 << 8,
    RF_PULL = 1 << 9,
    RF_CHAT = 1 << 10,
    RF_LAUNCH = 1 << 11,
    RF_PS = 1 << 12,
    RF_RM = 1 << 13,
};

/* The kind of an option's value. Each comment gives the type of its field in rf_config. */
typedef enum {
    RF_OPT_SWITCH,  /* bool, with no value */
    RF_OPT_INT,     /* int */
    RF_OPT_REAL,    /* double */
    RF_OPT_SEED,    /* the seed of an rf_sampling */
    RF_OPT_BYTES,   /* size_t, from 22GiB or 512M; a bare number is GiB */
    RF_OPT_SECONDS, /* double, from 90s, 5m or 2h; a bare number is seconds */
    RF_OPT_TEXT,    /* const char * */
    RF_OPT_MODEL,   /* const char *, NULL for "none" */
    RF_OPT_LIST,    /* rf_words, with an item each time it is given */
    RF_OPT_CHOICE,  /* an enum */
    RF_OPT_CURVE,   /* const char *, from all the TOKENS:KEEP words that follow */
    RF_OPT_IGNORED, /* a llama-server flag that riffle does not follow: see `remedy`. Without a `value`, it consumes
 a following number or one of `choices`. */
} rf_option_kind;

typedef struct {
    const char *name; /* NULL ends a list */
    int value;
} rf_option_choice;

typedef struct {
    const char *spellings; /* separated by spaces; the first is the name */
    const char *value;     /* what --help calls the value */
    unsigned commands;
    rf_option_kind kind;
    size_t offset;       /* in rf_config */
    const char *initial; /* the default, which is parsed like a given value */
    double min, max;
    const rf_option_choice *choices;
    unsigned required;   /* the commands that require it */
    const char *heading; /* of the group that this option begins; or NULL */
    const char *help;
    bool is_secret; /* its value is hidden from the process list */
    bool has_auto;  /* -1 means the default, as in llama-server */

    /* An ignored flag with a remedy would change results, so it is refused and --help omits it. A value among `choices`
     * changes nothing, and is accepted. */
    const char *remedy;
} rf_option;

extern const rf_option rf_options[];
extern const size_t rf_n_options;

/* Fills `config` from the words after the command's name. The words are borrowed. Free `config` even on failure. */
bool rf_options_parse(rf_config *config, unsigned command, int n_words, char **words, rf_error *err);
void rf_config_free(rf_config *config);

/* The option with this spelling, of any of these commands. On failure: NULL, with `err` set. */
const rf_option *rf_option_find(unsigned commands, rf_str word, rf_error *err);

rf_str rf_option_name(const rf_option *option); /* its first spelling */
const rf_option_choice *rf_option_choice_find(const rf_option_choice *choices, const char *text); /* or NULL */

/* Gives every option its default. */
bool rf_config_init(rf_config *config, rf_error *err);

/* Sets an option that takes a value. Borrows `text`. */
bool rf_option_set(rf_config *config, const rf_option *option, const char *text, rf_error *err);

/* Fills in and checks the settings of one model that depend on more than one option. */
bool rf_config_finish_model(rf_config *config, rf_error *err);

/* The same for the settings that all models share. */
bool rf_config_finish(rf_config *config, unsigned command, rf_error *err);

/* The last step: decides which model the command uses, and for what. */
bool rf_config_settle_models(rf_config *config, unsigned command, rf_error *err);

/* $VARIABLE/inside, or else ~/usual/inside. False if neither is set. */
bool rf_xdg_path(rf_path *path, const char *variable, const char *usual, const char *inside);

/* Whether an ignored flag would change results with this value, which may be NULL. */
bool rf_option_refuses(const rf_option *option, const char *text);

/* Lists a command's options, for a terminal. */
void rf_options_help(FILE *out, unsigned command);

/* The two parts of an option's entry: "--keep, --prefill-keep-ratio SHARE", and its help with any default. */
void rf_option_spell(rf_buf *out, const rf_option *option);
void rf_option_explain(rf_buf *out, const rf_option *option);

void rf_option_choices_list(rf_buf *out, const rf_option_choice *choices);
