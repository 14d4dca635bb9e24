/* template_tokens.c: turns a rendered chat into a prompt's tokens, with its images and the starts of its turns. */
#include "chat/estimate.h"
#include "chat/template_internal.h"

int rf_chat_image_tokens(const rf_chat *chat)
{
    int n_tokens = 0;
    for (int i = 0; i < chat->n_messages; i++)
        for (int j = 0; j < chat->messages[i].n_images; j++)
            n_tokens += rf_grid_tokens(rf_image_grid(&chat->messages[i].images[j]));
    return n_tokens;
}

void rf_prompt_free(rf_prompt *prompt)
{
    free(prompt->images.items);
    rf_buf_free(&prompt->text);
    free(prompt->tokens.items);
    free(prompt->boundaries.items);
    *prompt = (rf_prompt){.text = prompt->text};
}

static size_t token_limit(const rf_prompt *prompt)
{
    enum { EXTRA_TOKENS = 16384 }; /* so that a prompt that is only a little too long gets an exact count */
    return prompt->max_tokens ? (size_t)prompt->max_tokens + EXTRA_TOKENS : SIZE_MAX;
}

bool rf_prompt_tokenize(rf_prompt *prompt, const rf_tokenizer *tokenizer, rf_str text, rf_spelling spelling,
                        rf_error *err)
{
    rf_str rest;
    if (!rf_tokenize_up_to(tokenizer, text, spelling, token_limit(prompt), &prompt->tokens, &rest, err))
        return false;
    prompt->n_estimated += rf_estimate_tokens(rest);
    return true;
}

static bool add_boundary(rf_prompt *prompt, bool follows_query, rf_error *err)
{
    int n_tokens = (int)prompt->tokens.n;
    if (follows_query)
        prompt->loop_start = n_tokens;
    return n_tokens == 0 || rf_array_push(&prompt->boundaries, n_tokens, err);
}

/* Finds the next markup token that the template wrote. Markup in the client's text stays text. */
static rf_token next_markup(const rf_template *tpl, rfj_text text, size_t from, rf_span *where)
{
    rf_token token = rf_markup_find(tpl->tokenizer, text.s, from, where);
    while (token != RF_NO_TOKEN && rfj_highest_mark(rfj_text_slice(text, where->start, where->end)) != RFJ_TRUSTED)
        token = rf_markup_find(tpl->tokenizer, text.s, where->start + 1, where);
    return token;
}

/* Goes through a chat's images in order. */
typedef struct {
    const rf_chat *chat;
    int message, index;
} image_cursor;

static const rf_message_image *peek_image(image_cursor *at)
{
    for (; at->message < at->chat->n_messages; at->message++, at->index = 0)
        if (at->index < at->chat->messages[at->message].n_images)
            return &at->chat->messages[at->message].images[at->index];
    return NULL;
}

/* A client resends its history, so only an image that the user has just sent may have the request refused. */
static bool add_image(rf_prompt *prompt, image_cursor *at, rf_error *err)
{
    const rf_message_image *image = peek_image(at);
    if (prompt->tokens.n >= token_limit(prompt)) {
        prompt->n_estimated += rf_grid_tokens(rf_image_grid(image));
        return true;
    }
    rf_prompt_image placed;
    if (!rf_image_tokenize(image, &prompt->tokens, &placed, err))
        return false;
    const rf_chat *chat = at->chat;
    placed.may_be_blank = at->message + 1 < chat->n_messages || chat->messages[at->message].role != RF_USER ||
                          json_array_size(chat->tools);
    return rf_array_push(&prompt->images, placed, err);
}

bool rf_template_tokenize(const rf_template *tpl, const rf_chat *chat, rfj_text text, rf_prompt *prompt, rf_error *err)
{
    image_cursor images = {.chat = chat};
    int query = chat->n_messages - 1; /* it may have no text to carry its mark */
    while (query >= 0 && chat->messages[query].role != RF_USER)
        query--;
    bool follows_query = false;
    rf_span markup;
    for (size_t at = 0; at < text.s.n; at = markup.end) {
        rf_token token = next_markup(tpl, text, at, &markup);
        rfj_text plain = rfj_text_slice(text, at, markup.start);
        if (rfj_highest_mark(plain) == RF_MARK_QUERY)
            follows_query = true;
        if (!rf_prompt_tokenize(prompt, tpl->tokenizer, plain.s, at ? RF_PLAIN_AFTER_MARKUP : RF_PLAIN, err))
            return false;
        if (token == RF_NO_TOKEN)
            break;
        if (token == tpl->turn_opener) {
            if (!add_boundary(prompt, follows_query, err))
                return false;
            follows_query = false;
        }
        const rf_message_image *image = peek_image(&images);
        bool is_image = image && token == image->spec->pad;
        if (is_image ? !add_image(prompt, &images, err) : !rf_array_push(&prompt->tokens, token, err))
            return false;
        images.index += is_image;
        follows_query |= is_image && images.message == query;
    }
    return !peek_image(&images) || rf_fail(err, RF_ERR_UNSUPPORTED,
                                           "the chat template leaves out an image; put it in a user's message, or give "
                                           "another template with --chat-template-file");
}
