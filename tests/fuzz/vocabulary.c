/* Every kind of tokenizer, built from a GGUF's metadata and compared with the plain form of its algorithm.
 *
 * Input: a byte of settings, a text, a NUL, a line for each token, a NUL, and a precompiled charsmap. A token's line is
 * a byte for its kind, a byte for its score, and its text; a space in that also makes it a merge. */
#include <math.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "fuzz.h"
#include "model/load/tokenizer_config.h"
#include "tokenizer/alphabet.h"
#include "tokenizer/unigram.h"
#include "tokenizer/wordpiece.h"

enum { SENTENCEPIECE, BYTE_LEVEL, UNIGRAM, WORDPIECE, N_ALGORITHMS };
enum { HAS_MERGES = 4, HAS_OPTION = 8, VARIANT_SHIFT = 4 }; /* the other bits of the settings */
enum { MAX_LISTED = 48, MAX_TOKENS = MAX_LISTED + 256, MAX_TEXT_BYTES = 200, GGUF_UNKNOWN = 2 };

#define KEY(name) "tokenizer.ggml." name

static rf_error err;

static struct {
    unsigned settings;
    int n_listed, n_tokens, n_merges;
    rf_str tokens[MAX_TOKENS], merges[MAX_LISTED], charsmap;
    int kinds[MAX_TOKENS];
    float scores[MAX_TOKENS];
    rf_arena arena;
} given;

static bool is_valid(rf_str text)
{
    return rf_utf8_valid_prefix(text) == text.n;
}

static bool contains(rf_str text, const char *part)
{
    return rf_str_find(text, rf_cstr(part), 0) != RF_NOT_FOUND;
}

/* Takes over `text`. */
static void add_token(rf_buf *text, int kind, float score)
{
    given.tokens[given.n_tokens] = rf_arena_copy(&given.arena, rf_buf_str(text), &err);
    given.kinds[given.n_tokens] = kind;
    given.scores[given.n_tokens++] = score;
    rf_buf_free(text);
}

static void read_tokens(rf_str lines)
{
    static const int kinds[] = {RF_TOKEN_NORMAL,  RF_TOKEN_NORMAL, RF_TOKEN_NORMAL, GGUF_UNKNOWN,
                                RF_TOKEN_CONTROL, RF_TOKEN_ADDED,  RF_TOKEN_UNUSED, RF_TOKEN_BYTE};
    for (; lines.n && given.n_listed < MAX_LISTED; given.n_listed++) {
        int kind = kinds[rf_fuzz_byte(&lines) % RF_COUNT(kinds)];
        float score = (float)rf_fuzz_byte(&lines) - 64;
        rf_str line = rf_fuzz_field(&lines, '\n');
        if (contains(line, " ") && given.settings & HAS_MERGES)
            given.merges[given.n_merges++] = line;
        rf_buf text = {0};
        rf_buf_put(&text, rf_fuzz_field(&line, ' '));
        rf_buf_put(&text, line);
        add_token(&text, kind, score);
    }
}

static void add_byte_tokens(bool is_sentencepiece)
{
    for (int byte = 0; byte < 256; byte++) {
        rf_buf text = {0};
        if (is_sentencepiece)
            rf_buf_printf(&text, "<0x%02X>", byte);
        else
            rf_byte_level_encode(&text, (rf_str){&(char){(char)byte}, 1});
        add_token(&text, is_sentencepiece ? RF_TOKEN_BYTE : RF_TOKEN_NORMAL, 0);
    }
}

static void put_strings(rf_gguf_header *header, const char *key, const rf_str *strings, int n)
{
    rf_gguf_put_array(header, key, RF_GGUF_STRING, n);
    for (int i = 0; i < n; i++)
        rf_gguf_put_string_item(header, strings[i]);
}

static void put_given(rf_gguf_header *header)
{
    static const char *const pre[] = {"gpt-2", "qwen2", "qwen35", "llama-bpe", "smollm", "tekken", "gpt-4o", "refact"};
    unsigned variant = given.settings >> VARIANT_SHIFT;
    bool is_byte_level = given.settings % N_ALGORITHMS == BYTE_LEVEL;
    rf_gguf_put_string(header, KEY("model"), rf_cstr(is_byte_level ? "gpt2" : variant & 4 ? "gemma4" : "llama"));
    rf_gguf_put_string(header, KEY("pre"), rf_cstr(pre[variant % RF_COUNT(pre)]));
    rf_gguf_put_bool(header, KEY("add_space_prefix"), given.settings & HAS_OPTION);
    rf_gguf_put_bool(header, KEY("normalizer.lowercase"), given.settings & HAS_OPTION);
    rf_gguf_put_u32(header, "tokenizer.riffle.space_prefix", variant % 4);
    rf_gguf_put_u32(header, KEY("bos_token_id"), 0);
    if (given.charsmap.n)
        rf_gguf_put_string(header, KEY("precompiled_charsmap"), given.charsmap);
    put_strings(header, KEY("tokens"), given.tokens, given.n_tokens);
    put_strings(header, KEY("merges"), given.merges, given.n_merges);
    rf_gguf_put_array(header, KEY("token_type"), RF_GGUF_I32, given.n_tokens);
    for (int i = 0; i < given.n_tokens; i++)
        rf_gguf_put_i32_item(header, given.kinds[i]);
    rf_gguf_put_array(header, KEY("scores"), RF_GGUF_F32, given.n_tokens);
    for (int i = 0; i < given.n_tokens; i++)
        rf_gguf_put_f32_item(header, given.scores[i]);
}

typedef struct {
    rf_tensor_file mapping;
    rf_gguf_metadata metadata;
} gguf;

static gguf open_gguf(rf_gguf_header *header)
{
    gguf file = {0};
    rf_buf bytes = {0};
    assert(rf_gguf_header_finish(header, &bytes, &err));
    assert(rf_gguf_open(&file.mapping, &file.metadata, rf_fuzz_file(rf_buf_str(&bytes)), &err));
    rf_buf_free(&bytes);
    return file;
}

static void close_gguf(gguf *file)
{
    free(file->metadata.items);
    rf_tensor_file_close(&file->mapping);
}

static bool are_equal(const rf_token *a, const rf_token *b, size_t n)
{
    return !n || memcmp(a, b, n * sizeof *a) == 0;
}

/* BPE */

/* The first listed token that is ordinary and spells `text`, or RF_NO_TOKEN. */
static rf_token find_normal(const rf_tokenizer *tokenizer, rf_str text)
{
    for (rf_token token = 0; token < given.n_listed; token++)
        if (given.kinds[token] == RF_TOKEN_NORMAL && rf_str_equal(rf_token_text(tokenizer, token), text))
            return token;
    return RF_NO_TOKEN;
}

static bool has_only_plain_tokens(void)
{
    for (int i = 0; i < given.n_listed; i++)
        if (given.kinds[i] == RF_TOKEN_ADDED || given.kinds[i] == RF_TOKEN_BYTE || !is_valid(given.tokens[i]))
            return false;
    return true;
}

/* Merges the best pair of the whole text until none is left, with no words, heap or cache. */
static void check_scored_merges(const rf_tokenizer *tokenizer, const rf_tokens *tokens, rf_str text)
{
    size_t ends[MAX_TEXT_BYTES + 2] = {0}, n = 0;
    rf_token symbols[MAX_TEXT_BYTES + 1];
    for (size_t at = 0; at < text.n; n++) {
        rf_utf8_next(text, &at);
        ends[n + 1] = at;
        symbols[n] = find_normal(tokenizer, rf_str_slice(text, ends[n], at));
    }
    for (;; n--) {
        rf_token best = RF_NO_TOKEN;
        size_t left = 0;
        for (size_t i = 0; i + 1 < n; i++) {
            if (symbols[i] == RF_NO_TOKEN || symbols[i + 1] == RF_NO_TOKEN)
                continue;
            rf_token both = find_normal(tokenizer, rf_str_slice(text, ends[i], ends[i + 2]));
            if (both != RF_NO_TOKEN && (best == RF_NO_TOKEN || given.scores[both] > given.scores[best])) {
                best = both;
                left = i;
            }
        }
        if (best == RF_NO_TOKEN)
            break;
        memmove(symbols + left, symbols + left + 1, (n - left - 1) * sizeof *symbols);
        memmove(ends + left + 1, ends + left + 2, (n - left - 1) * sizeof *ends);
        symbols[left] = best;
    }
    size_t n_checked = 0;
    for (size_t i = 0; i < n; i++) {
        assert(symbols[i] == RF_NO_TOKEN || tokens->items[n_checked] == symbols[i]);
        n_checked += symbols[i] == RF_NO_TOKEN ? ends[i + 1] - ends[i] : 1;
    }
    assert(n_checked == tokens->n);
}

static void check_round_trip(const rf_tokenizer *tokenizer, const rf_vocab *vocab, const rf_tokens *tokens, rf_str text)
{
    rf_buf spelled = {0};
    bool has_added = false;
    for (size_t i = 0; i < tokens->n; i++) {
        assert(rf_token_kind_of(tokenizer, tokens->items[i]) != RF_TOKEN_CONTROL);
        has_added |= rf_token_kind_of(tokenizer, tokens->items[i]) == RF_TOKEN_ADDED;
        rf_buf_put(&spelled, rf_token_text(tokenizer, tokens->items[i]));
    }
    bool adds_space = rf_tokenizer_adds_space(tokenizer);
    bool changes_text = vocab->is_sentencepiece ? contains(text, RF_SPACE_MARK) : vocab->nfc && !rf_is_ascii(text);
    if (!changes_text && !(adds_space && has_added)) {
        size_t n_spaces = adds_space && text.n && (vocab->space_prefix == RF_PREFIX_ALWAYS || text.p[0] != ' ');
        assert(spelled.n >= n_spaces && rf_str_equal(rf_str_from(rf_buf_str(&spelled), n_spaces), text));
        if (vocab->scores && has_only_plain_tokens() && is_valid(text))
            check_scored_merges(tokenizer, tokens, rf_buf_str(&spelled));
    }
    rf_buf_free(&spelled);
}

/* With offsets, and up to a limit, the tokens are the same. */
static void check_other_calls(const rf_tokenizer *tokenizer, const rf_tokens *tokens, rf_str text)
{
    rf_tokens again = {0};
    rf_offsets ends = {0};
    assert(rf_tokenize_offsets(tokenizer, text, &again, &ends, &err));
    assert(again.n == tokens->n && ends.n == again.n && are_equal(again.items, tokens->items, again.n));
    for (size_t i = 0; i < ends.n; i++)
        assert(i + 1 < ends.n ? ends.items[i] <= ends.items[i + 1] : ends.items[i] == text.n);

    rf_str rest;
    again.n = 0;
    assert(rf_tokenize_up_to(tokenizer, text, RF_PLAIN, tokens->n / 2, &again, &rest, &err));
    assert(again.n == tokens->n / 2 && are_equal(again.items, tokens->items, again.n));
    assert(!again.n || rest.n == text.n - ends.items[again.n - 1]);
    free(again.items);
    free(ends.items);
}

/* What `riffle convert` writes tokenises alike. An empty token is renamed there. */
static void check_converted(const rf_tokenizer_config *config, const rf_tokenizer *tokenizer, rf_str text)
{
    for (int i = 0; i < given.n_listed; i++)
        if (!given.tokens[i].n || contains(given.tokens[i], RF_SPACE_MARK "]") ||
            contains(given.tokens[i], "<" RF_SPACE_MARK))
            return;
    rf_gguf_header header = {0};
    assert(rf_tokenizer_config_to_gguf(config, given.n_tokens + 1, &header, &err));
    gguf file = open_gguf(&header);
    rf_tokenizer_config converted = {0};
    assert(rf_tokenizer_config_from_gguf(&converted, &file.metadata, &given.arena, &err));
    rf_tokenizer *copy = rf_tokenizer_new(&converted.vocab, &err);
    rf_tokens want = {0}, got = {0};
    assert(copy && rf_tokenizer_bos(copy) == rf_tokenizer_bos(tokenizer));
    assert(rf_tokenize(tokenizer, text, RF_MARKUP, &want, &err) && rf_tokenize(copy, text, RF_MARKUP, &got, &err));
    assert(got.n == want.n && are_equal(got.items, want.items, got.n));
    free(want.items);
    free(got.items);
    rf_tokenizer_free(copy);
    close_gguf(&file);
}

static void try_bpe(const rf_gguf_metadata *metadata, rf_str text)
{
    rf_tokenizer_config config = {0};
    assert(rf_tokenizer_config_from_gguf(&config, metadata, &given.arena, &err));
    rf_tokenizer *tokenizer = rf_tokenizer_new(&config.vocab, &err);
    assert(tokenizer || strchr(err.message, ';'));
    if (!tokenizer)
        return;
    rf_tokens tokens = {0};
    assert(rf_tokenize(tokenizer, text, RF_PLAIN, &tokens, &err));
    check_round_trip(tokenizer, &config.vocab, &tokens, text);
    check_other_calls(tokenizer, &tokens, text);
    if (text.n % 4 == 0) /* it doubles the time */
        check_converted(&config, tokenizer, text);
    free(tokens.items);
    rf_tokenizer_free(tokenizer);
}

/* Unigram and WordPiece. The plain forms take one word of lower-case letters, which no normaliser changes. */

static rf_str first_word(rf_str text, rf_buf *marked)
{
    size_t n = 0;
    while (n < text.n && text.p[n] >= 'a' && text.p[n] <= 'z')
        n++;
    rf_buf_puts(marked, RF_SPACE_MARK);
    rf_buf_append(marked, text.p, n);
    return rf_str_slice(text, 0, n);
}

/* Of equal tokens, the last counts. */
static rf_token find_last(rf_str spelling, bool only_text)
{
    for (rf_token token = given.n_tokens - 1; token >= 0; token--) {
        bool is_text = given.kinds[token] == RF_TOKEN_NORMAL || given.kinds[token] == RF_TOKEN_ADDED;
        if ((is_text || !only_text) && rf_str_equal(given.tokens[token], spelling))
            return token;
    }
    return RF_NO_TOKEN;
}

/* Unless a character is unknown, the pieces spell the word, and no other cut scores higher. */
static void check_best_cut(const rf_tokens *tokens, rf_str word)
{
    float best[MAX_TEXT_BYTES + sizeof RF_SPACE_MARK] = {0}, total = 0;
    size_t at = 0;
    for (size_t i = 0; i < tokens->n; i++) {
        rf_token token = tokens->items[i];
        if (given.kinds[token] == GGUF_UNKNOWN)
            return;
        assert(rf_str_find(word, given.tokens[token], at) == at);
        at += given.tokens[token].n;
        total += given.scores[token];
    }
    for (size_t end = strlen(RF_SPACE_MARK); end <= word.n; end++) {
        best[end] = -INFINITY;
        for (size_t start = 0; start < end; rf_utf8_next(word, &start)) {
            rf_token token = find_last(rf_str_slice(word, start, end), true);
            if (token != RF_NO_TOKEN)
                best[end] = fmaxf(best[end], best[start] + given.scores[token]);
        }
    }
    assert(at == word.n && total == best[word.n]);
}

static void try_unigram(const rf_gguf_metadata *metadata, rf_str text)
{
    rf_unigram *vocab = rf_unigram_from_gguf(metadata, &err);
    assert(vocab || strchr(err.message, ';'));
    if (!vocab)
        return;
    rf_tokens tokens = {0};
    assert(rf_unigram_encode(vocab, text, &tokens, &err));
    for (size_t i = 0; i < tokens.n; i++)
        assert((unsigned)tokens.items[i] < (unsigned)given.n_tokens &&
               given.kinds[tokens.items[i]] != RF_TOKEN_CONTROL);
    rf_buf marked = {0};
    rf_str word = first_word(text, &marked);
    tokens.n = 0;
    assert(rf_unigram_encode(vocab, word, &tokens, &err));
    if (word.n && !given.charsmap.n)
        check_best_cut(&tokens, rf_buf_str(&marked));
    rf_buf_free(&marked);
    free(tokens.items);
    rf_unigram_free(vocab);
}

/* Each piece is the longest that fits. If somewhere none does, the whole word is unknown. */
static void check_longest_matches(const rf_tokens *tokens, rf_str word, rf_token unknown)
{
    enum { MAX_WORD_BYTES = 100 + sizeof RF_SPACE_MARK - 1 };
    rf_token want[MAX_TEXT_BYTES];
    size_t n = 0;
    for (size_t start = 0, end; start < word.n; start = end) {
        size_t shortest = start ? start + 1 : sizeof RF_SPACE_MARK;
        for (end = word.n; end >= shortest && find_last(rf_str_slice(word, start, end), false) == RF_NO_TOKEN;)
            end--;
        if (end < shortest || word.n > MAX_WORD_BYTES) {
            assert(tokens->n == 1 && tokens->items[0] == unknown);
            return;
        }
        want[n++] = find_last(rf_str_slice(word, start, end), false);
    }
    assert(tokens->n == n && are_equal(tokens->items, want, n));
}

static void try_wordpiece(const rf_gguf_metadata *metadata, rf_str text)
{
    rf_wordpiece *vocab = rf_wordpiece_from_gguf(metadata, &err);
    assert(vocab || strchr(err.message, ';'));
    if (!vocab)
        return;
    rf_tokens tokens = {0};
    assert(rf_wordpiece_encode(vocab, text, &tokens, &err));
    for (size_t i = 0; i < tokens.n; i++)
        assert((unsigned)tokens.items[i] < (unsigned)given.n_tokens);
    for (rf_token token = 0; token < given.n_tokens; token++)
        assert(rf_wordpiece_is_fragment(vocab, token) || token != rf_wordpiece_unknown(vocab));
    rf_buf marked = {0};
    rf_str word = first_word(text, &marked);
    tokens.n = 0;
    assert(rf_wordpiece_encode(vocab, word, &tokens, &err));
    if (word.n)
        check_longest_matches(&tokens, rf_buf_str(&marked), rf_wordpiece_unknown(vocab));
    rf_buf_free(&marked);
    free(tokens.items);
    rf_wordpiece_free(vocab);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    static void (*const algorithms[])(const rf_gguf_metadata *, rf_str) = {try_bpe, try_bpe, try_unigram,
                                                                           try_wordpiece};
    rf_str input = {(const char *)bytes, n_bytes};
    memset(&given, 0, sizeof given);
    err = (rf_error){0};
    given.settings = rf_fuzz_byte(&input);
    unsigned algorithm = given.settings % N_ALGORITHMS;
    rf_str text = rf_fuzz_field(&input, '\0');
    read_tokens(rf_fuzz_field(&input, '\0'));
    given.charsmap = input;
    if (algorithm <= BYTE_LEVEL)
        add_byte_tokens(algorithm == SENTENCEPIECE);

    rf_gguf_header header = {0};
    put_given(&header);
    gguf file = open_gguf(&header);
    algorithms[algorithm](&file.metadata, rf_str_slice(text, 0, RF_MIN(text.n, MAX_TEXT_BYTES)));
    close_gguf(&file);
    rf_arena_free(&given.arena);
    return 0;
}
