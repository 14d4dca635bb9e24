/* main.c: finds the command, parses its options, runs it, and turns its error into an exit status. */
#include <limits.h>
#include <signal.h>

#include "base/log.h"
#include "base/macros.h"
#include "cli/commands.h"
#include "cli/options.h"

enum { EXIT_USAGE = 2 };

typedef struct {
    const char *name, *usage;
    unsigned bit;
    bool (*run)(const rf_config *config, rf_error *err);
    size_t min_arguments, max_arguments;
    const char *summary;
} command;

static const command commands[] = {
    {"serve", "[--model MODEL | --upstream URL] [OPTIONS]", RF_SERVE, rf_command_serve, 0, 0,
     "Answer OpenAI and Anthropic clients."},
    {"ask", "--model MODEL [--file FILE]... [OPTIONS] QUESTION", RF_ASK, rf_command_ask, 1, INT_MAX,
     "Answer one question, about files or a pipe."},
    {"models", "[OPTIONS]", RF_MODELS, rf_command_models, 0, 0, "List the catalog: what is downloaded, and what fits."},
    {"pull", "MODEL...", RF_PULL, rf_command_pull, 1, INT_MAX,
     "Download models, or check and mend those that are here."},
    {"compress", "[--file FILE]... [OPTIONS] QUESTION", RF_COMPRESS, rf_command_compress, 0, INT_MAX,
     "Print the part of a text that matters to a question."},
    {"convert", "MODEL OUT.gguf [OPTIONS]", RF_CONVERT, rf_command_convert, 2, 2, "Write a model as a GGUF file."},
    {"check", "MODEL [OPTIONS]", RF_CHECK, rf_command_check, 1, 1, "Test whether riffle reads a model correctly."},
    {"bench", "--model MODEL [OPTIONS]", RF_BENCH, rf_command_bench, 0, 0, "Time plain prefill and decode."},
    {"tune", "[--model MODEL | --file CASES.jsonl] [OPTIONS]", RF_TUNE, rf_command_tune, 0, 0,
     "Measure this machine, or fit the scorer to your own cases."},
    {"clear-cache", "[OPTIONS]", RF_CLEAR_CACHE, rf_command_clear_cache, 0, 0, "Delete the prompts kept on disk."},
};

static const command *find_command(const char *name)
{
    for (size_t i = 0; i < RF_COUNT(commands); i++)
        if (strcmp(commands[i].name, name) == 0)
            return &commands[i];
    return NULL;
}

static bool asks_for_help(const char *word)
{
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

static void print_overview(FILE *out)
{
    fputs("usage: riffle COMMAND [OPTIONS]\n\n", out);
    for (size_t i = 0; i < RF_COUNT(commands); i++)
        fprintf(out, "  %-13s%s\n", commands[i].name, commands[i].summary);
    fputs("\n`riffle COMMAND --help` lists a command's options, and `riffle --version` gives the version.\n", out);
}

static void print_help(const command *c)
{
    printf("usage: riffle %s %s\n\n%s\n\n", c->name, c->usage, c->summary);
    rf_options_help(stdout, c->bit);
}

static bool check_arguments(const command *c, const rf_words *arguments, rf_error *err)
{
    if (arguments->n > c->max_arguments)
        return rf_fail(err, RF_ERR_INPUT, "\"%s\" is one argument too many", arguments->items[c->max_arguments]);
    return arguments->n >= c->min_arguments || rf_fail(err, RF_ERR_INPUT, "an argument is missing");
}

static int run(const command *c, int n_words, char **words)
{
    for (int i = 0; i < n_words && strcmp(words[i], "--") != 0; i++)
        if (asks_for_help(words[i])) {
            print_help(c);
            return EXIT_SUCCESS;
        }
    rf_config config;
    rf_error err;
    int status = EXIT_SUCCESS;
    if (!rf_options_parse(&config, c->bit, n_words, words, &err) || !check_arguments(c, &config.arguments, &err)) {
        rf_log("%s\nusage: riffle %s %s (see riffle %s --help)", err.message, c->name, c->usage, c->name);
        status = EXIT_USAGE;
    } else if (!c->run(&config, &err)) {
        rf_log("%s", err.message);
        status = EXIT_FAILURE;
    } else if (fflush(stdout) != 0 || ferror(stdout)) {
        rf_log("cannot write the output; check where it goes, and that there is space");
        status = EXIT_FAILURE;
    }
    rf_config_free(&config);
    return status;
}

int main(int argc, char **argv)
{
    signal(SIGXFSZ, SIG_IGN); /* a write past the size limit then fails like any other */
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    const command *c = find_command(argv[1]);
    if (c)
        return run(c, argc - 2, argv + 2);

    if (strcmp(argv[1], "--version") == 0) {
        puts("riffle " RF_VERSION);
    } else if (!asks_for_help(argv[1]) && strcmp(argv[1], "help") != 0) {
        rf_log("unknown command \"%s\"; use one of these", argv[1]);
        print_overview(stderr);
        return EXIT_USAGE;
    } else if (argc > 2 && (c = find_command(argv[2]))) {
        print_help(c);
    } else {
        print_overview(stdout);
    }
    return EXIT_SUCCESS;
}
