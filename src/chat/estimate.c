#include "chat/estimate.h"

#include "chat/json_text.h"

/* Costs are in twelfths of a token. */
enum { TOKEN = 12, FREE_LETTERS = 5, TOOL_PREAMBLE_TOKENS = 100 };

static bool is_lower(char c)
{
    return c >= 'a' && c <= 'z';
}

static bool is_letter(char c)
{
    return is_lower((char)(c | 0x20));
}

static bool is_punctuation(char c)
{
    return c > ' ' && c <= '~' && !is_letter(c) && !(c >= '0' && c <= '9');
}

/* The cost of a byte that is not an ASCII letter. A single space is part of the next word, unless a digit follows. */
static int cost_of(unsigned char c, char before, char after)
{
    if (c >= 0xF0) /* the first of four bytes, as in emoji */
        return 2 * TOKEN;
    if (c >= 0xE0) /* of three, as in CJK */
        return TOKEN;
    if (c >= 0xC0) /* of two, as in Cyrillic */
        return TOKEN / 2;
    if (c >= 0x80) /* a continuation byte */
        return 0;
    if (c == ' ')
        return after >= '0' && after <= '9' ? TOKEN : 0;
    if (c == (unsigned char)before && !(c >= '0' && c <= '9'))
        return TOKEN / 6;
    return is_punctuation((char)c) && is_punctuation(before) ? TOKEN / 3 : TOKEN;
}

/* The cost of the n-th letter of a word, counting from 1. */
static int cost_of_letter(char c, size_t n)
{
    if (n == 1)
        return TOKEN;
    if (!is_lower(c))
        return TOKEN / 3;
    return n > FREE_LETTERS ? TOKEN / 12 : 0;
}

int rf_estimate_tokens(rf_str text)
{
    size_t cost = 0, n_letters = 0;
    char before = '\0';
    for (size_t at = 0; at < text.n; before = text.p[at++]) {
        char c = text.p[at];
        bool continues_word = is_letter(before) && (is_lower(c) || !is_lower(before)); /* camelCase is two words */
        n_letters = continues_word ? n_letters + 1 : 1;
        if (!is_letter(c))
            cost += cost_of((unsigned char)c, before, (char)(at + 1 < text.n ? text.p[at + 1] : 0));
        else
            cost += cost_of_letter(c, n_letters);
    }
    return (int)((cost + TOKEN - 1) / TOKEN);
}

bool rf_estimate_prompt(const rf_chat *chat, rf_prompt *prompt, rf_error *err)
{
    rf_buf *text = &prompt->text;
    rf_prompt_free(prompt);
    if (chat->tools)
        rf_json_put(text, chat->tools);
    for (const rf_message *m = chat->messages; m < chat->messages + chat->n_messages; m++) {
        rf_buf_printf(text, "<%s>\n", rf_role_name(m->role));
        rf_buf_put(text, m->content);
        for (const rf_tool_call *call = m->calls; call && call < m->calls + m->n_calls; call++)
            rf_buf_printf(text, "<call>{\"name\": \"%.*s\", \"arguments\": %.*s}</call>", RF_STR_ARG(call->name),
                          RF_STR_ARG(call->arguments));
        rf_buf_putc(text, '\n');
    }
    rf_buf_printf(text, "<%s>\n", rf_role_name(RF_ASSISTANT));
    prompt->n_estimated = rf_estimate_tokens(rf_buf_str(text)) + (chat->tools ? TOOL_PREAMBLE_TOKENS : 0);
    prompt->n_estimated += rf_chat_image_tokens(chat);
    return rf_buf_check(text, err);
}
