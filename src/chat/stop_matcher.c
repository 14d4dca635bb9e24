#include "chat/stop_matcher.h"

typedef struct rf_stop_search {
    rf_str stop;
    size_t n_matched; /* the text ends with so many of its first bytes */

    /* [i] is the length of the longest proper prefix of its first i + 1 bytes that also ends them. The table grows only
     * as far as the text has matched. */
    RF_ARRAY(size_t) borders;
} search;

bool rf_stop_matcher_init(rf_stop_matcher *matcher, const rf_str *stops, int n_stops, rf_error *err)
{
    *matcher = (rf_stop_matcher){.searches = rf_alloc(n_stops, sizeof(search), err)};
    for (int i = 0; matcher->searches && i < n_stops; i++) {
        bool starts_with_character = stops[i].n && (stops[i].p[0] & 0xC0) != 0x80;
        if (starts_with_character)
            matcher->searches[matcher->n_searches++].stop = stops[i];
    }
    return matcher->searches != NULL;
}

void rf_stop_matcher_free(rf_stop_matcher *matcher)
{
    for (int i = 0; i < matcher->n_searches; i++)
        free(matcher->searches[i].borders.items);
    free(matcher->searches);
}

/* The length of the match when `byte` follows one of `n_matched` bytes. */
static size_t advance(const search *s, size_t n_matched, char byte)
{
    while (n_matched && (n_matched == s->stop.n || s->stop.p[n_matched] != byte))
        n_matched = s->borders.items[n_matched - 1];
    return n_matched + (s->stop.p[n_matched] == byte);
}

static bool feed_byte(search *s, char byte, rf_error *err)
{
    size_t n_known = s->borders.n, n_matched = advance(s, s->n_matched, byte);
    if (n_matched > n_known) {
        size_t border = n_known ? advance(s, s->borders.items[n_known - 1], byte) : 0;
        if (!rf_array_push(&s->borders, border, err))
            return false;
    }
    s->n_matched = n_matched;
    return true;
}

bool rf_stop_matcher_feed(rf_stop_matcher *matcher, rf_str character, rf_error *err)
{
    matcher->prefix = matcher->found = (rf_str){0};
    for (search *s = matcher->searches; s < matcher->searches + matcher->n_searches; s++) {
        for (size_t i = 0; i < character.n; i++)
            if (!feed_byte(s, character.p[i], err))
                return false;
        rf_str *longest = s->n_matched == s->stop.n ? &matcher->found : &matcher->prefix;
        if (s->n_matched > longest->n)
            *longest = rf_str_slice(s->stop, 0, s->n_matched);
    }
    return true;
}

void rf_stop_matcher_reset(rf_stop_matcher *matcher)
{
    for (int i = 0; i < matcher->n_searches; i++)
        matcher->searches[i].n_matched = 0;
    matcher->prefix = (rf_str){0};
}
