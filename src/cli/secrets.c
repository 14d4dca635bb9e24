#include "cli/secrets.h"

#include "cli/options.h"

/* `word` may end in "=VALUE". */
static bool is_secret_option(unsigned command, const char *word)
{
    if (*word != '-')
        return false;
    const rf_option *option = rf_option_find(command, (rf_str){word, strcspn(word, "=")}, &(rf_error){0});
    return option && option->is_secret;
}

/* Overwrites the USER:PASSWORD of a URL. */
static void hide_credentials(char *word)
{
    char *start = strstr(word, "://"), *end = strrchr(word, '@');
    if (!start || !end || end < start)
        return;
    start += strlen("://");
    memset(start, '*', end - start);
}

char **rf_hide_secrets(unsigned command, int n_words, char **words, rf_arena *arena, rf_error *err)
{
    char **copies = rf_arena_alloc(arena, n_words + 1, sizeof *copies, err);
    for (int i = 0; copies && i < n_words; i++) {
        char *word = words[i], *equals = strchr(word, '=');
        copies[i] = (char *)rf_arena_copy(arena, rf_cstr(word), err).p;
        if (!copies[i])
            return NULL;
        if (i > 0 && !strchr(copies[i - 1], '=') && is_secret_option(command, copies[i - 1]))
            memset(word, '*', strlen(word));
        else if (equals && is_secret_option(command, word))
            memset(equals + 1, '*', strlen(equals + 1));
        else
            hide_credentials(word);
    }
    return copies;
}
