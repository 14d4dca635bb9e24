/* manual.c: the man page, riffle(1). */
#include "describe.h"

static const char beginning[] =
    ".TH RIFFLE 1 \"\" \"riffle " RF_VERSION "\" \"User Commands\"\n"
    ".nh\n.ad l\n"
    ".SH NAME\nriffle \\- local language model server that is quick on long prompts\n"
    ".SH SYNOPSIS\n.B riffle\n.I COMMAND\n.RI [ OPTIONS ]\n"
    ".SH DESCRIPTION\n"
    "riffle runs a language model on the CPU or a GPU, or stands in front of another server.\n"
    "It caches prompts, compresses long ones, and decodes speculatively.\n"
    ".PP\n.B riffle serve\nwith no options proposes the best model for this machine, answers OpenAI and Anthropic\n"
    "clients at http://127.0.0.1:8080/v1, and has a dashboard at http://127.0.0.1:8080/.\n";

static const char ending[] =
    ".SH ENVIRONMENT\n"
    ".TP\n.BR HF_HOME \", \" HF_HUB_CACHE \", \" HF_HUB_OFFLINE \", \" HF_ENDPOINT \", \" HF_TOKEN\n"
    "Where downloads are kept and where they come from, as for Hugging Face's own tools.\n"
    ".TP\n.B RIFFLE_UPSTREAM_KEY\nThe API key of an upstream.\n"
    ".TP\n.BR https_proxy \", \" no_proxy \", \" SSL_CERT_FILE \", \" XDG_CACHE_HOME\nThese have their usual "
    "meanings.\n"
    ".SH FILES\n"
    ".TP\n.I \\(ti/.cache/huggingface/hub\nDownloaded models.\n"
    ".TP\n.I \\(ti/.cache/riffle\nCached prompts, and saved measurements.\n"
    ".TP\n.I /etc/default/riffle\nRIFFLE_OPTIONS, the options of the systemd service.\n"
    ".SH EXIT STATUS\n0 on success, 2 for a bad command line, and 1 for any other failure.\n"
    ".SH SEE ALSO\nThe pages in\n.I share/doc/riffle/docs\nunder the prefix that riffle is installed in.\n";

static const char *roff_escape(char c)
{
    switch (c) {
    case '\\':
        return "\\e";
    case '~':
        return "\\(ti";
    case '`':
        return "\\(dq";
    default:
        return NULL;
    }
}

/* The line starts with a zero-width character, so that roff does not take a leading dot for a request. */
static void print_line(rf_str text)
{
    fputs("\\&", stdout);
    for (size_t i = 0; i < text.n; i++) {
        const char *escape = roff_escape(text.p[i]);
        if (escape)
            fputs(escape, stdout);
        else
            print_escaped(rf_str_slice(text, i, i + 1), "-");
    }
    putchar('\n');
}

static void print_option(const rf_option *option)
{
    if (option->heading)
        printf(".SS %s\n", option->heading);
    if (option->remedy)
        return;
    rf_buf spellings = {0}, meaning = {0};
    rf_option_spell(&spellings, option);
    rf_option_explain(&meaning, option);
    const char *separator = " For ";
    EACH_COMMAND (command)
        if (option->commands & command->bit) {
            rf_buf_printf(&meaning, "%s%s", separator, command->name);
            separator = ", ";
        }
    rf_buf_putc(&meaning, '.');
    puts(".TP\n.B");
    print_line(rf_buf_str(&spellings));
    print_line(rf_buf_str(&meaning));
    rf_buf_free(&spellings);
    rf_buf_free(&meaning);
}

void print_manual(void)
{
    printf("%s.SH COMMANDS\n", beginning);
    EACH_COMMAND (command) {
        printf(".TP\n\\fBriffle %s\\fR ", command->name);
        print_line(rf_cstr(command->usage));
        print_line(rf_cstr(command->summary));
    }
    puts(".SH OPTIONS\nA value follows its option after a space or an equals sign, and \\-\\- ends the options.\n"
         ".B riffle\n.I COMMAND\n.B \\-\\-help\nlists those of one command.");
    EACH_OPTION (option)
        print_option(option);
    fputs(ending, stdout);
}
