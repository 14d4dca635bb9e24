#include "cli/operands.h"

#include <ctype.h>

#include "base/log.h"
#include "base/utf8.h"
#include "os/file.h"

static bool exists(const char *path)
{
    rf_file_info info;
    return strcmp(path, "-") == 0 || rf_fs_own_info(path, &info);
}

static bool has_space(const char *word)
{
    return strpbrk(word, " \t\n") != NULL;
}

static bool has_extension(const char *word)
{
    const char *dot = strrchr(word, '.');
    if (!dot || !isalpha((unsigned char)dot[1]))
        return false;
    for (const char *c = dot + 1; *c; c++)
        if (!isalnum((unsigned char)*c))
            return false;
    return true;
}

static bool looks_like_path(const char *word)
{
    return has_extension(word) || (rf_path_name(word) != word && !has_space(word));
}

/* Chinese and Japanese questions have no spaces, so only an ASCII word can be told from a whole question. */
static bool is_single_word(const char *text)
{
    return !has_space(text) && rf_is_ascii(rf_cstr(text));
}

/* Whether the question's first word, which follows the files and does not exist, may be a misspelt file. */
static bool may_be_misspelt_file(const rf_words *question)
{
    const char *first = question->items[0];
    if (question->n == 1)
        return is_single_word(first) && looks_like_path(first);
    if (looks_like_path(first))
        return true;
    bool ends_quoted = has_space(question->items[question->n - 1]);
    return ends_quoted && (question->n == 2 || exists(question->items[1]));
}

/* How the words next to the question were read. */
typedef struct {
    const char *file_before; /* an existing path that was taken as a file, directly before the question's first word */
    const char *last_file;   /* the last word that was taken as a file only because it exists */
    bool question_follows_file; /* the question's first word stands where another file could */
} boundary;

static bool check_question(const rf_words *question, boundary b, rf_error *err)
{
    if (!question->n && b.last_file)
        return rf_fail(err, RF_ERR_INPUT,
                       "there is no question, since \"%s\" names a file; add one in quotes, or put -- before that word",
                       b.last_file);
    if (!question->n)
        return true;

    const char *first = question->items[0];
    if (b.question_follows_file && may_be_misspelt_file(question))
        return rf_fail(err, RF_ERR_INPUT,
                       "there is no file \"%s\"; correct its name, or put -- before it if it begins the question",
                       first);
    bool ends_quoted = question->n > 1 && has_space(question->items[question->n - 1]);
    if (ends_quoted && looks_like_path(first) && exists(first))
        return rf_fail(err, RF_ERR_INPUT,
                       "\"%s\" names a file; put --file before it to read it, or -- if it begins the question", first);

    bool is_unquoted = question->n > 1 && !has_space(first);
    if (!b.file_before || !is_unquoted)
        return true;
    if (!strpbrk(b.file_before, "./"))
        return rf_fail(err, RF_ERR_INPUT,
                       "\"%s\" could be a file or the question's first word; put the question in quotes, or after --",
                       b.file_before);
    rf_log("\"%s\" is read as a file, and the question begins at \"%s\"", b.file_before, first);
    return true;
}

bool rf_operands_sort(const rf_operands *operands, bool takes_question, rf_config *config, rf_error *err)
{
    bool has_dashes = operands->n && operands->items[operands->n - 1].place == RF_OPERAND_AFTER_DASHES;
    bool is_question_unmarked = takes_question && !has_dashes;
    boundary b = {0};
    bool previous_is_file = false;
    for (size_t i = 0; i < operands->n; i++) {
        rf_operand word = operands->items[i];
        bool may_be_file = word.place == RF_OPERAND_AFTER_FILE && previous_is_file;
        bool extends_list = may_be_file && (!is_question_unmarked || exists(word.text));
        if (extends_list) {
            config->has_file_list = true;
            b.last_file = word.text;
        } else if (may_be_file && !config->arguments.n) {
            rf_operand previous = operands->items[i - 1];
            b.question_follows_file = true;
            b.file_before = previous.place == RF_OPERAND_AFTER_FILE ? previous.text : NULL;
        } else if (may_be_file && (looks_like_path(word.text) || has_space(config->arguments.items[0]))) {
            return rf_fail(err, RF_ERR_INPUT,
                           "there is no file \"%s\"; correct its name, or put it in the question's quotes", word.text);
        }
        previous_is_file = extends_list || word.place == RF_OPERAND_FILE;
        rf_words *list = previous_is_file ? &config->files : &config->arguments;
        if (!rf_array_push(list, word.text, err))
            return false;
    }
    return !is_question_unmarked || check_question(&config->arguments, b, err);
}
