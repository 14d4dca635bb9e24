/* There is no index to build or keep: a search is one wmemchr over the text, a small part of any step that attends to
 * that text. */
#include "speculate/lookup.h"

#include <math.h>
#include <wchar.h>

#include "base/macros.h"

enum {
    MAX_MATCH = 32,      /* a longer match is no better */
    BLOCK_TOKENS = 4096, /* the text is searched backwards by so many tokens at a time */
};

/* The last tokens of the text and its draft, in reverse order. */
typedef struct {
    rf_token tokens[MAX_MATCH];
    int n;
} suffix;

typedef struct {
    const rf_token *next; /* the token that followed the match */
    int length;
} match;

static rf_token token_at(const rf_draft *draft, int i)
{
    int n_text = draft->seq->n_tokens + 1;
    return i < n_text ? draft->text[i] : draft->draft_tokens[i - n_text];
}

static suffix suffix_of(const rf_draft *draft)
{
    int n_all = draft->seq->n_tokens + 1 + draft->n_draft_tokens;
    suffix end = {.n = RF_MIN(n_all, MAX_MATCH)};
    for (int i = 0; i < end.n; i++)
        end.tokens[i] = token_at(draft, n_all - 1 - i);
    return end;
}

static const rf_token *find_token(const rf_token *from, const rf_token *to, rf_token token)
{
    if (sizeof(wchar_t) == sizeof token) /* not on Windows */
        return (const rf_token *)wmemchr((const wchar_t *)from, token, to - from);
    while (from < to && *from != token)
        from++;
    return from < to ? from : NULL;
}

/* The last of the longest matches that end in [from, to). */
static match search_block(const rf_token *text, const rf_token *from, const rf_token *to, const suffix *end)
{
    match best = {0};
    for (const rf_token *at = from; at < to; at++) {
        at = find_token(at, to, end->tokens[0]);
        if (!at)
            break;
        int length = 1, most = RF_MIN(end->n, at - text + 1);
        while (length < most && at[-length] == end->tokens[length])
            length++;
        if (length >= best.length)
            best = (match){at + 1, length};
    }
    return best;
}

/* The last of the longest matches in a whole text. One at the very end is useless, since nothing follows it. */
static match search(const rf_token *text, int n_tokens, const suffix *end)
{
    match best = {0};
    for (int to = n_tokens - 1; to > 0 && best.length < MAX_MATCH; to -= BLOCK_TOKENS) {
        match found = search_block(text, text + RF_MAX(to - BLOCK_TOKENS, 0), text + to, end);
        if (found.length > best.length)
            best = found;
    }
    return best;
}

/* Longer matches are more reliable. Each accepted draft token makes the match one token longer. */
static float confidence_of(int length)
{
    return logf(length) / logf(MAX_MATCH);
}

static void continue_draft(rf_draft *draft)
{
    suffix end = suffix_of(draft);
    match own = search(draft->text, draft->seq->n_tokens + 1, &end), other = {0};
    if (own.length < MAX_MATCH)
        other = search(draft->source, draft->n_source, &end);

    /* The source wins a tie, because compression may have dropped what followed the match in the text. */
    if (other.length && other.length >= own.length) {
        int n_following = (int)(draft->source + draft->n_source - other.next);
        for (int i = 0; i < n_following; i++)
            if (rf_is_image_token(other.next[i]) ||
                !rf_draft_add(draft, other.next[i], confidence_of(other.length + i)))
                break;
    } else if (own.length) {
        /* The copy may run past the text's end into the draft itself, as it does when the text repeats. */
        int first = (int)(own.next - draft->text);
        for (int i = 0; !rf_is_image_token(token_at(draft, first + i)); i++)
            if (!rf_draft_add(draft, token_at(draft, first + i), confidence_of(own.length + i)))
                break;
    }
}

static bool propose(rf_proposer *proposer, rf_draft *const *drafts, int n_drafts, rf_error *err)
{
    (void)proposer, (void)err;
    for (int i = 0; i < n_drafts; i++)
        continue_draft(drafts[i]);
    return true;
}

static void close_lookup(rf_proposer *proposer)
{
    (void)proposer;
}

rf_proposer *rf_lookup(void)
{
    static rf_proposer lookup = {RF_LOOKUP, RF_MAX_DRAFT_TOKENS, .is_parallel = true, .close = close_lookup,
                                 .propose = propose};
    return &lookup;
}
