/* main.c: finds the command, parses its options, runs it, and turns its error into an exit status. */

#include "base/log.h"
#include "cli/choose.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "cli/secrets.h"
#include "os/signals.h"

enum { EXIT_USAGE = 2 };

static const rf_command *find_command(const char *name)
{
    for (size_t i = 0; i < rf_n_commands; i++)
        if (strcmp(rf_commands[i].name, name) == 0)
            return &rf_commands[i];
    return NULL;
}

static bool asks_for_help(const char *word)
{
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

static void print_overview(FILE *out)
{
    fputs("usage: riffle COMMAND [OPTIONS]\n\n", out);
    for (size_t i = 0; i < rf_n_commands; i++)
        fprintf(out, "  %-13s%s\n", rf_commands[i].name, rf_commands[i].summary);
    fputs("\n`riffle COMMAND --help` lists a command's options, and `riffle --version` gives the version.\n", out);
}

static void print_help(const rf_command *c)
{
    printf("usage: riffle %s %s\n\n%s\n", c->name, c->usage, c->summary);
    rf_options_help(stdout, c->bit);
}

static bool asks_for_devices(const char *word)
{
    return strcmp(word, "--list-devices") == 0;
}

static int list_devices(void)
{
    rf_buf list = {0};
    rf_error err;
    bool ok = rf_backend_list_devices(&list, &err);
    if (ok)
        fputs(rf_buf_str(&list).p, stdout);
    else
        rf_log("%s", err.message);
    rf_buf_free(&list);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}

static bool check_arguments(const rf_command *c, const rf_words *arguments, rf_error *err)
{
    if (arguments->n > c->max_arguments)
        return rf_fail(err, RF_ERR_INPUT, "\"%s\" is one argument too many", arguments->items[c->max_arguments]);
    if (arguments->n < c->min_arguments)
        return rf_fail(err, RF_ERR_INPUT, "an argument is missing");
    return true;
}

static bool run_parsed(const rf_command *c, const rf_config *config, rf_error *err)
{
    if (config->engine.cache_dir)
        rf_backend_set_cache_dir(config->engine.cache_dir);
    return c->run(config, err);
}

static int run(const rf_command *c, int n_words, char **words)
{
    for (int i = 0; i < n_words && strcmp(words[i], "--") != 0; i++) {
        if (asks_for_devices(words[i]))
            return list_devices();
        if (asks_for_help(words[i])) {
            print_help(c);
            return EXIT_SUCCESS;
        }
    }
    rf_config config;
    rf_error err;
    int status = EXIT_SUCCESS;
    if (!rf_options_parse(&config, c->bit, n_words, words, &err) || !check_arguments(c, &config.arguments, &err)) {
        rf_log("%s\nusage: riffle %s %s (see riffle %s --help)", err.message, c->name, c->usage, c->name);
        status = EXIT_USAGE;
    } else if (!run_parsed(c, &config, &err)) {
        rf_offer_next_entry(config.engine.model, &config.engine, &err);
        rf_log("%s", err.message);
        status = EXIT_FAILURE;
    }
    rf_config_free(&config);
    return status;
}

static int run_privately(const rf_command *c, int n_words, char **words)
{
    rf_arena arena = {0};
    rf_error err;
    char **copies = rf_hide_secrets(c->bit, n_words, words, &arena, &err);
    if (!copies)
        rf_log("%s", err.message);
    int status = copies ? run(c, n_words, copies) : EXIT_FAILURE;
    rf_arena_free(&arena);
    return status;
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    const rf_command *c = find_command(argv[1]);
    if (c)
        return run_privately(c, argc - 2, argv + 2);
    if (asks_for_devices(argv[1]))
        return list_devices();

    if (strcmp(argv[1], "--version") == 0) {
        puts("riffle " RF_VERSION);
    } else if (!asks_for_help(argv[1]) && strcmp(argv[1], "help") != 0) {
        rf_log("unknown command \"%s\"; use one of these", argv[1]);
        print_overview(stderr);
        return EXIT_USAGE;
    } else if (argc > 2 && find_command(argv[2])) {
        print_help(find_command(argv[2]));
    } else {
        print_overview(stdout);
    }
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    rf_process_set_up();
    int status = dispatch(argc, argv);
    if (status == EXIT_SUCCESS && (fflush(stdout) != 0 || ferror(stdout))) {
        rf_log("cannot write the output; check where it goes, and that there is space");
        return EXIT_FAILURE;
    }
    return status;
}
