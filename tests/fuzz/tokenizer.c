/* Tokenizer files, and tokenising. Input: a text, a NUL, and a tokenizer.json, which is read as BPE, WordPiece,
 * Unigram and a tekken.json. vocabulary.c checks the algorithms. */
#include "fuzz.h"

#include <utf8proc.h>

#include "base/utf8.h"
#include "chat/grammar/grammar.h"
#include "json_mutator.h"
#include "tokenizer/nfc.h"
#include "tokenizer/unigram.h"
#include "tokenizer/wordpiece.h"

/* Short texts are held to utf8proc: in a longer one a run of marks may be cut. */
static void check_nfc(rf_str text)
{
    rf_error err;
    rf_nfc nfc = {0};
    assert(rf_nfc_apply(&nfc, text, &err) && rf_nfc_source_offset(&nfc, nfc.text.n) == text.n);
    uint8_t *want = NULL;
    if (text.n > 0 && text.n < 250 && rf_utf8_valid_prefix(text) == text.n) {
        ptrdiff_t n =
            utf8proc_map((const uint8_t *)text.p, (ptrdiff_t)text.n, &want, UTF8PROC_STABLE | UTF8PROC_COMPOSE);
        assert(n >= 0 && rf_str_equal(nfc.text, (rf_str){(char *)want, n}));
    }
    free(want);
    rf_nfc_free(&nfc);
}

/* The tokens spell the text, but for the bytes that the vocabulary lacks. */
static void check_spelling(const rf_tokenizer *tokenizer, const rf_tokens *tokens, rf_str text)
{
    size_t at = 0;
    for (size_t i = 0; i < tokens->n; i++) {
        rf_str piece = rf_token_text(tokenizer, tokens->items[i]);
        assert(piece.n > 0);
        for (size_t k = 0; k < piece.n; k++)
            assert((at = rf_str_find(text, rf_str_slice(piece, k, k + 1), at)) != RF_NOT_FOUND && ++at);
    }
}

static void use_bpe(const rf_tokenizer *tokenizer, bool normalises, rf_str text)
{
    rf_error err;
    rf_tokens marked = {0}, plain = {0}, again = {0};
    rf_offsets ends = {0};
    assert(rf_tokenize(tokenizer, text, RF_PLAIN, &plain, &err));
    assert(rf_tokenize_offsets(tokenizer, text, &again, &ends, &err)); /* by what the first pass learned */
    assert(rf_tokenize(tokenizer, text, RF_MARKUP, &marked, &err));
    assert(again.n == plain.n && ends.n == plain.n);
    for (size_t i = 0; i < plain.n; i++) {
        assert(again.items[i] == plain.items[i] && rf_token_kind_of(tokenizer, plain.items[i]) != RF_TOKEN_CONTROL);
        assert(ends.items[i] <= text.n && (i == 0 || ends.items[i - 1] <= ends.items[i]));
    }
    if (!normalises) {
        check_spelling(tokenizer, &plain, text);
        check_spelling(tokenizer, &marked, text);
    }
    rf_span where;
    rf_token markup = rf_markup_find(tokenizer, text, 0, &where);
    assert(rf_str_equal(rf_token_text(tokenizer, markup), rf_str_slice(text, where.start, where.end)));
    assert(rf_tokenizer_bos(tokenizer) < rf_tokenizer_size(tokenizer));
    rf_token_trie_free(rf_token_trie_new(tokenizer, &err));
    free(marked.items);
    free(plain.items);
    free(again.items);
    free(ends.items);
}

/* A SentencePiece vocabulary is refused without a token for each byte, and those would be most of every input. */
static void add_byte_tokens(rf_vocab *vocab, rf_arena *arena)
{
    static char names[256][sizeof "<0x00>"];
    rf_error err;
    int n = vocab->n_tokens;
    vocab->n_tokens += 256;
    vocab->tokens = memcpy(rf_arena_alloc(arena, n + 256, sizeof(rf_str), &err), vocab->tokens, n * sizeof(rf_str));
    vocab->kinds =
        memcpy(rf_arena_alloc(arena, n + 256, sizeof(rf_token_kind), &err), vocab->kinds, n * sizeof(rf_token_kind));
    for (int byte = 0; byte < 256; byte++) {
        snprintf(names[byte], sizeof *names, "<0x%02X>", byte);
        vocab->tokens[n + byte] = rf_cstr(names[byte]);
        vocab->kinds[n + byte] = RF_TOKEN_BYTE;
    }
}

static void try_bpe(bool (*read)(rf_vocab *, const char *, rf_arena *, rf_error *), const char *path, rf_str text)
{
    rf_error err = {0};
    rf_arena arena = {0};
    rf_vocab vocab;
    bool is_read = read(&vocab, path, &arena, &err);
    if (is_read && vocab.is_sentencepiece && text.n)
        add_byte_tokens(&vocab, &arena);
    rf_tokenizer *tokenizer = is_read ? rf_tokenizer_new(&vocab, &err) : NULL;
    rf_arena_free(&arena);
    if (tokenizer)
        use_bpe(tokenizer, vocab.nfc || vocab.is_sentencepiece, text);
    assert(tokenizer || (err.code && strchr(err.message, ';')));
    rf_tokenizer_free(tokenizer);
}

static void try_wordpiece(const char *path, rf_str text)
{
    rf_error err = {0};
    rf_tokens tokens = {0};
    rf_wordpiece *vocab = rf_wordpiece_open(path, &err);
    assert(vocab ? rf_wordpiece_encode(vocab, text, &tokens, &err) : err.code && strchr(err.message, ';'));
    for (size_t i = 0; i < tokens.n; i++) {
        assert(tokens.items[i] >= 0 && tokens.items[i] < rf_wordpiece_size(vocab));
        (void)rf_wordpiece_is_fragment(vocab, tokens.items[i]);
    }
    free(tokens.items);
    rf_wordpiece_free(vocab);
}

static void try_unigram(const char *path, rf_str text)
{
    rf_error err = {0};
    rf_tokens tokens = {0};
    rf_unigram *vocab = rf_unigram_open(path, &err);
    assert(vocab ? rf_unigram_encode(vocab, text, &tokens, &err) : err.code && strchr(err.message, ';'));
    for (size_t i = 0; i < tokens.n; i++)
        assert(tokens.items[i] >= 0 && tokens.items[i] < rf_unigram_size(vocab));
    free(tokens.items);
    rf_unigram_free(vocab);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    rf_str input = {(const char *)bytes, n_bytes}, text = rf_fuzz_field(&input, '\0');
    const char *path = rf_fuzz_file(input);
    check_nfc(text);
    try_bpe(rf_vocab_read, path, text);
    try_bpe(rf_vocab_read_tekken, path, text);
    try_wordpiece(path, text);
    try_unigram(path, text);
    return 0;
}
