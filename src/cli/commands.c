#include "cli/commands.h"

#include <limits.h>

#include "base/macros.h"
#include "cli/options.h"

const rf_command rf_commands[] = {
    {"serve", "[--model MODEL... | --models-dir FOLDER | --upstream URL] [OPTIONS]", RF_SERVE, rf_command_serve, 0, 0,
     "Answer OpenAI and Anthropic clients."},
    {"ask", "[--model MODEL] [--file PATH...] [OPTIONS] QUESTION", RF_ASK, rf_command_ask, 1, INT_MAX,
     "Answer one question, about files or a pipe."},
    {"chat", "[--model MODEL] [--file PATH...] [OPTIONS]", RF_CHAT, rf_command_chat, 0, 0,
     "Talk with a model in the terminal."},
    {"launch", "claude|codex|opencode [OPTIONS] [-- ITS OWN ARGUMENTS]", RF_LAUNCH, rf_command_launch, 1, INT_MAX,
     "Start a coding agent that uses a running server."},
    {"models", "[OPTIONS]", RF_MODELS, rf_command_models, 0, 0, "List the catalog: what is downloaded, and what fits."},
    {"pull", "MODEL...", RF_PULL, rf_command_pull, 1, INT_MAX,
     "Download models, or verify and repair those already downloaded."},
    {"rm", "MODEL... [--yes]", RF_RM, rf_command_rm, 1, INT_MAX, "Delete downloaded models."},
    {"ps", "[OPTIONS]", RF_PS, rf_command_ps, 0, 0, "List a running server's models, and which are loaded."},
    {"compress", "[--file PATH...] [OPTIONS] QUESTION", RF_COMPRESS, rf_command_compress, 0, INT_MAX,
     "Print the part of a text that matters to a question."},
    {"convert", "MODEL OUT.gguf [OPTIONS]", RF_CONVERT, rf_command_convert, 2, 2, "Write a model as a GGUF file."},
    {"check", "MODEL [OPTIONS]", RF_CHECK, rf_command_check, 1, 1, "Test whether riffle reads a model correctly."},
    {"bench", "--model MODEL [OPTIONS]", RF_BENCH, rf_command_bench, 0, 0, "Measure the speed of prefill and decode."},
    {"tune", "[--model MODEL | --file CASES.jsonl] [OPTIONS]", RF_TUNE, rf_command_tune, 0, 0,
     "Measure this machine, or fit the scorer to your own cases."},
    {"clear-cache", "[OPTIONS]", RF_CLEAR_CACHE, rf_command_clear_cache, 0, 0, "Delete the prompts kept on disk."},
};

const size_t rf_n_commands = RF_COUNT(rf_commands);

bool rf_print(rf_buf *text, rf_error *err)
{
    bool ok = rf_buf_check(text, err);
    if (ok)
        fwrite(rf_buf_str(text).p, 1, text->n, stdout);
    rf_buf_free(text);
    return ok && (fflush(stdout) == 0 || rf_fail(err, RF_ERR_IO, "cannot write the output; check where it goes"));
}

bool rf_print_json(json_t *value, rf_error *err)
{
    if (!value)
        return rf_fail_memory(err);
    rf_buf line = {0};
    rf_json_dump(&line, value);
    rf_buf_putc(&line, '\n');
    json_decref(value);
    return rf_print(&line, err);
}
