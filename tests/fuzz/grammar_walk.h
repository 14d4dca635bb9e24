/* grammar_walk.h: a random walk through a grammar, which checks each mask against the matcher's own verdicts. */
#pragma once

#include <time.h>

#include "fuzz.h"

#include "base/random.h"
#include "chat/grammar/grammar.h"
#include "support/vocabulary.h"

enum { MAX_WORK = 100 * 1000, MAX_TOKENS = 200, MASK_WORDS = 8 };

static rf_tokenizer *tokenizer;
static rf_token_trie *trie;

static void open_vocabulary(void)
{
    tokenizer = tokenizer ? tokenizer : rf_small_tokenizer("qwen2", false);
    trie = trie ? trie : rf_token_trie_new(tokenizer, &(rf_error){0});
}

/* An allowed token, with a leaning to those that close something; or RF_NO_TOKEN. */
static rf_token pick(rf_matcher *matcher, rf_match at, rf_random *random)
{
    rf_token closer = (unsigned char)"\"\"]},\\\n:"[rf_random_below(random, 8)];
    if (rf_matcher_next(matcher, at, closer) != RF_NO_MATCH)
        return closer;
    rf_error err;
    uint64_t allowed[MASK_WORDS];
    if (!rf_matcher_mask(matcher, at, allowed, &err)) {
        assert(strstr(err.message, "the limit") || strstr(err.message, "distinct items")); /* there is no dead end */
        return RF_NO_TOKEN;
    }
    int n = rf_tokenizer_size(tokenizer), start = rf_random_below(random, n);
    assert((allowed[start / 64] >> start % 64 & 1) == (rf_matcher_next(matcher, at, start) != RF_NO_MATCH));
    for (int i = 0; i < n; i++) {
        rf_token token = (start + i * 101) % n;
        if (allowed[token / 64] >> token % 64 & 1)
            return token;
    }
    assert(rf_matcher_can_end(matcher, at));
    return RF_NO_TOKEN;
}

/* Writes a reply, and says whether it came to its end. */
static bool walk(const rf_grammar *grammar, rf_random *random, rf_buf *out)
{
    rf_matcher *matcher = rf_matcher_new(grammar, trie, &(rf_error){0});
    if (!matcher)
        return false;
    rf_match at = RF_MATCH_START;
    clock_t deadline = clock() + CLOCKS_PER_SEC / 20; /* a very ambiguous grammar would take the fuzzer's time */
    for (int n = 0; n < MAX_TOKENS && !(rf_matcher_can_end(matcher, at) && rf_random_below(random, 4) == 0); n++) {
        if (n % 8 == 7 && clock() > deadline)
            break;
        rf_token token = pick(matcher, at, random);
        if (token == RF_NO_TOKEN)
            break;
        rf_buf_put(out, rf_token_text(tokenizer, token));
        assert((at = rf_matcher_next(matcher, at, token)) != RF_NO_MATCH);
    }
    bool ended = rf_matcher_can_end(matcher, at);
    rf_matcher_free(matcher);
    return ended;
}
