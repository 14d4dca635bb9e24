#include "sample/dry.h"

#include "base/macros.h"

#define MAX_PENALTY 1e29 /* finite, so that a grammar can still force the token */

/* Breakers further back than this are not looked for, which bounds the cost of a step in a long loop. */
enum { MAX_BREAKER_DISTANCE = 1024 };

static const char *const default_breakers[] = {"\n", ":", "\"", "*"};

bool rf_dry_is_on(const rf_sampling *settings)
{
    return settings->dry_multiplier > 0 && settings->dry_window != 0;
}

/* Whether the text of the `n` tokens ends with `text`. */
static bool tokens_end_with(const rf_tokenizer *tokenizer, const rf_token *tokens, int n, rf_str text)
{
    while (text.n && n > 0) {
        rf_str piece = rf_token_text(tokenizer, tokens[--n]);
        size_t n_bytes = RF_MIN(piece.n, text.n);
        if (!piece.n || !rf_str_equal(rf_str_from(piece, piece.n - n_bytes), rf_str_from(text, text.n - n_bytes)))
            return false;
        text.n -= n_bytes;
    }
    return !text.n;
}

typedef enum { UNKNOWN, NO_BREAKER, END_OF_BREAKER, WHOLE_BREAKER } overlap;

static int count_breakers(const rf_sampling *s)
{
    return s->dry_breakers ? s->n_dry_breakers : (int)RF_COUNT(default_breakers);
}

static rf_str breaker_at(const rf_sampling *s, int i)
{
    return rf_cstr(s->dry_breakers ? s->dry_breakers[i] : default_breakers[i]);
}

/* Whether `text` begins with the last `n_bytes` of the breaker. */
static bool begins_with_end(rf_str text, rf_str breaker, size_t n_bytes)
{
    return n_bytes <= text.n && memcmp(text.p, breaker.p + breaker.n - n_bytes, n_bytes) == 0;
}

/* A step may ask this of every token in the window, so each is compared with the breakers only once. */
static overlap overlap_of(rf_dry *dry, rf_token token)
{
    if (!dry->tokenizer)
        return NO_BREAKER;
    if (dry->overlaps[token] != UNKNOWN)
        return dry->overlaps[token];
    rf_str text = rf_token_text(dry->tokenizer, token);
    overlap found = NO_BREAKER;
    for (int i = 0; i < count_breakers(dry->settings) && found != WHOLE_BREAKER; i++) {
        rf_str breaker = breaker_at(dry->settings, i);
        for (size_t n_inside = 1; n_inside < breaker.n; n_inside++)
            if (begins_with_end(text, breaker, n_inside))
                found = END_OF_BREAKER;
        if (breaker.n && rf_str_find(text, breaker, 0) != RF_NOT_FOUND)
            found = WHOLE_BREAKER;
    }
    dry->overlaps[token] = found;
    return found;
}

/* Whether a breaker ends within the last of the `n` tokens. It may begin in an earlier one. */
static bool ends_breaker(rf_dry *dry, const rf_token *tokens, int n)
{
    overlap known = overlap_of(dry, tokens[n - 1]);
    if (known != END_OF_BREAKER)
        return known == WHOLE_BREAKER;
    rf_str last = rf_token_text(dry->tokenizer, tokens[n - 1]);
    for (int i = 0; i < count_breakers(dry->settings); i++) {
        rf_str breaker = breaker_at(dry->settings, i);
        for (size_t n_inside = 1; n_inside < breaker.n && n_inside <= last.n; n_inside++)
            if (begins_with_end(last, breaker, n_inside) &&
                tokens_end_with(dry->tokenizer, tokens, n - 1, rf_str_slice(breaker, 0, breaker.n - n_inside)))
                return true;
    }
    return false;
}

/* Lowers `length` to the number of tokens since the last breaker. */
static int limit_to_breaker(rf_dry *dry, const rf_token *tokens, int n, int length)
{
    for (int distance = 0; distance < RF_MIN(length, MAX_BREAKER_DISTANCE); distance++)
        if (ends_breaker(dry, tokens, n - distance))
            return distance;
    return length;
}

/* lengths[shift] = how many of the last tokens equal those `shift` places before them, for 0 < shift < n. This is
 * Gusfield's Z algorithm on the reversed tokens, which takes linear time. Returns the largest length. */
static int find_matches(int *lengths, const rf_token *tokens, int n)
{
    const rf_token *last = tokens + n - 1;
    int longest = 0;
    int box_start = 0, box_end = 0; /* the match that reaches furthest back */
    for (int shift = 1; shift < n; shift++) {
        int length = shift < box_end ? RF_MIN(lengths[shift - box_start], box_end - shift) : 0;
        while (shift + length < n && last[-length] == last[-shift - length])
            length++;
        if (shift + length > box_end) {
            box_start = shift;
            box_end = shift + length;
        }
        lengths[shift] = length;
        longest = RF_MAX(longest, length);
    }
    return longest;
}

static bool reserve(rf_dry *dry, int n_tokens, int n_vocab, rf_error *err)
{
    if (!dry->longest)
        dry->longest = rf_alloc(n_vocab, sizeof *dry->longest, err);
    if (!dry->overlaps)
        dry->overlaps = rf_alloc(n_vocab, sizeof *dry->overlaps, err);
    if (n_tokens > dry->capacity) {
        free(dry->match_lengths);
        dry->match_lengths = rf_alloc(2 * (size_t)n_tokens, sizeof *dry->match_lengths, err);
        dry->capacity = dry->match_lengths ? 2 * n_tokens : 0;
    }
    return dry->longest && dry->overlaps && dry->match_lengths;
}

bool rf_dry_apply(rf_dry *dry, float *logits, int n_vocab, const rf_token *tokens, int n_tokens, rf_error *err)
{
    const rf_sampling *s = dry->settings;
    int n = s->dry_window < 0 ? n_tokens : RF_MIN(s->dry_window, n_tokens);
    for (int distance = 0; distance < n; distance++) /* the window does not reach past an image */
        if (rf_is_image_token(tokens[n_tokens - 1 - distance]))
            n = distance;
    if (n <= s->dry_allowed_length)
        return true;
    if (!reserve(dry, n, n_vocab, err))
        return false;
    tokens += n_tokens - n;
    int max_length = limit_to_breaker(dry, tokens, n, find_matches(dry->match_lengths, tokens, n));

    /* `longest` holds one more than the length, since a length of 0 counts if none is allowed. */
    for (int shift = 1; shift < n; shift++) {
        int length = RF_MIN(dry->match_lengths[shift], max_length);
        rf_token next = tokens[n - shift];
        if (length >= s->dry_allowed_length)
            dry->longest[next] = RF_MAX(dry->longest[next], length + 1);
    }
    double base = s->dry_base < 1 ? RF_DEFAULT_DRY_BASE : s->dry_base;
    for (int i = 1; i < n; i++) {
        int length = dry->longest[tokens[i]] - 1;
        dry->longest[tokens[i]] = 0;
        if (length >= 0 && overlap_of(dry, tokens[i]) != WHOLE_BREAKER)
            logits[tokens[i]] -= fmin(s->dry_multiplier * pow(base, length - s->dry_allowed_length), MAX_PENALTY);
    }
    return true;
}

void rf_dry_free(rf_dry *dry)
{
    free(dry->match_lengths);
    free(dry->longest);
    free(dry->overlaps);
}
