#include "tokenizer/unigram.h"

#include <math.h>
#include <xxhash.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "base/white_space.h"
#include "os/json_file.h"
#include "tokenizer/alphabet.h"
#include "tokenizer/charsmap.h"

enum {
    MAX_PIECES = 1 << 21,
    MAX_PIECE_BYTES = 256,
    UNKNOWN_PENALTY = 10, /* an unknown character scores this much less than the rarest piece */
};

typedef struct {
    uint32_t start, n_bytes; /* in `spellings`; a special token has no bytes, so that no text matches it */
    double score;
} piece;

struct rf_unigram {
    rf_arena arena; /* owns the arrays and the charsmap */
    rf_charsmap charsmap;
    rf_buf spellings;
    piece *pieces;
    int n_pieces;
    rf_token *table; /* by spelling, with open addressing */
    size_t table_mask;
    size_t longest_bytes;
    rf_token unknown;
    double unknown_score;
};

static rf_str spelling_of(const rf_unigram *vocab, rf_token token)
{
    return (rf_str){rf_buf_str(&vocab->spellings).p + vocab->pieces[token].start, vocab->pieces[token].n_bytes};
}

/* The slot that has the piece, or the empty one where it would go. */
static rf_token *slot_of(const rf_unigram *vocab, rf_str spelling)
{
    for (size_t at = XXH3_64bits(spelling.p, spelling.n);; at++) {
        rf_token *slot = &vocab->table[at & vocab->table_mask];
        if (*slot == RF_NO_TOKEN || rf_str_equal(spelling_of(vocab, *slot), spelling))
            return slot;
    }
}

/* Reading tokenizer.json */

static bool fail_unsupported(rf_error *err)
{
    return rf_fail(err, RF_ERR_UNSUPPORTED, "it is not XLM-R's Unigram tokenizer; choose another model");
}

static bool has_type(const json_t *object, const char *type)
{
    return rf_str_is(rf_json_str(json_object_get(object, "type")), type);
}

static bool read_normaliser(rf_unigram *vocab, const json_t *normaliser, rf_error *err)
{
    if (has_type(normaliser, "Sequence")) {
        const json_t *steps = json_object_get(normaliser, "normalizers");
        for (size_t i = 0; i < json_array_size(steps); i++)
            if (!read_normaliser(vocab, json_array_get(steps, i), err))
                return false;
        return true;
    }
    if (has_type(normaliser, "Precompiled") && !vocab->charsmap.trie) {
        rf_str base64 = rf_json_str(json_object_get(normaliser, "precompiled_charsmap"));
        return rf_charsmap_read(&vocab->charsmap, base64, &vocab->arena, err);
    }
    /* Splitting at white space already does what these two steps do. */
    rf_str pattern = rf_json_str(json_object_get(json_object_get(normaliser, "pattern"), "Regex"));
    bool merges_spaces = has_type(normaliser, "Replace") && rf_str_is(pattern, " {2,}");
    if (merges_spaces || has_type(normaliser, "Strip") || !json_is_object(normaliser))
        return true;
    return fail_unsupported(err);
}

static bool check_pre_tokenizer(const json_t *pre_tokenizer, rf_error *err)
{
    const json_t *steps = json_object_get(pre_tokenizer, "pretokenizers");
    if (json_array_size(steps) == 2 && has_type(json_array_get(steps, 0), "WhitespaceSplit"))
        pre_tokenizer = json_array_get(steps, 1);
    if (!has_type(pre_tokenizer, "Metaspace"))
        return fail_unsupported(err);
    return true;
}

static bool allocate_pieces(rf_unigram *vocab, size_t n_pieces, rf_error *err)
{
    if (n_pieces > MAX_PIECES)
        return rf_fail(err, RF_ERR_INPUT, "its vocabulary is over the limit of %d pieces; use another model",
                       MAX_PIECES);
    if (!n_pieces)
        return rf_fail(err, RF_ERR_INPUT, "it has no usable vocabulary; download it again");
    vocab->n_pieces = (int)n_pieces;
    vocab->unknown_score = INFINITY;
    vocab->pieces = rf_arena_alloc(&vocab->arena, n_pieces, sizeof(piece), err);
    return vocab->pieces != NULL;
}

static bool set_piece(rf_unigram *vocab, rf_token token, rf_str spelling, double score, rf_error *err)
{
    if (spelling.n > MAX_PIECE_BYTES)
        return rf_fail(err, RF_ERR_INPUT, "its token %d is over the limit of %d bytes; use another model", token,
                       MAX_PIECE_BYTES);
    if (!spelling.p || isnan(score))
        return rf_fail(err, RF_ERR_INPUT, "its token %d is damaged; download it again", token);
    vocab->pieces[token] = (piece){vocab->spellings.n, spelling.n, score};
    rf_buf_put(&vocab->spellings, spelling);
    vocab->longest_bytes = RF_MAX(vocab->longest_bytes, spelling.n);
    vocab->unknown_score = fmin(vocab->unknown_score, score - UNKNOWN_PENALTY);
    return rf_buf_check(&vocab->spellings, err);
}

static bool read_pieces(rf_unigram *vocab, const json_t *list, rf_error *err)
{
    if (!allocate_pieces(vocab, json_array_size(list), err))
        return false;
    for (int i = 0; i < vocab->n_pieces; i++) {
        const json_t *pair = json_array_get(list, i), *score = json_array_get(pair, 1);
        rf_str spelling = rf_json_str(json_array_get(pair, 0));
        if (!set_piece(vocab, i, spelling, json_is_number(score) ? json_number_value(score) : NAN, err))
            return false;
    }
    return true;
}

/* RF_NO_TOKEN unless the value is the id of a piece. */
static rf_token read_token(const rf_unigram *vocab, const json_t *value)
{
    json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
    return id >= 0 && id < vocab->n_pieces ? (rf_token)id : RF_NO_TOKEN;
}

static void hide_special_tokens(rf_unigram *vocab, const json_t *added_tokens)
{
    for (size_t i = 0; i < json_array_size(added_tokens); i++) {
        const json_t *added = json_array_get(added_tokens, i);
        rf_token token = read_token(vocab, json_object_get(added, "id"));
        if (token != RF_NO_TOKEN && json_is_true(json_object_get(added, "special")))
            vocab->pieces[token].n_bytes = 0;
    }
}

static bool build_table(rf_unigram *vocab, rf_error *err)
{
    if (vocab->unknown == RF_NO_TOKEN)
        return rf_fail(err, RF_ERR_INPUT, "it has no token for unknown characters; download it again");
    size_t n_slots = 4;
    while (n_slots < 3 * (size_t)vocab->n_pieces)
        n_slots *= 2;
    vocab->table_mask = n_slots - 1;
    vocab->table = rf_arena_alloc(&vocab->arena, n_slots, sizeof(rf_token), err);
    if (!vocab->table)
        return false;
    for (size_t i = 0; i < n_slots; i++)
        vocab->table[i] = RF_NO_TOKEN;
    for (rf_token token = 0; token < vocab->n_pieces; token++)
        *slot_of(vocab, spelling_of(vocab, token)) = token;
    return true;
}

static bool read_tokenizer(rf_unigram *vocab, const json_t *root, rf_error *err)
{
    const json_t *model = json_object_get(root, "model");
    if (!has_type(model, "Unigram") || json_is_true(json_object_get(model, "byte_fallback")))
        return fail_unsupported(err);
    if (!check_pre_tokenizer(json_object_get(root, "pre_tokenizer"), err) ||
        !read_normaliser(vocab, json_object_get(root, "normalizer"), err) ||
        !read_pieces(vocab, json_object_get(model, "vocab"), err))
        return false;
    vocab->unknown = read_token(vocab, json_object_get(model, "unk_id"));
    hide_special_tokens(vocab, json_object_get(root, "added_tokens"));
    return build_table(vocab, err);
}

rf_unigram *rf_unigram_open(const char *path, rf_error *err)
{
    json_t *root = rf_json_read(path, err);
    rf_unigram *vocab = root ? rf_alloc(1, sizeof *vocab, err) : NULL;
    if (vocab && !read_tokenizer(vocab, root, err)) {
        rf_error_prefix(err, "%s", path);
        rf_unigram_free(vocab);
        vocab = NULL;
    }
    json_decref(root);
    return vocab;
}

/* Reading a GGUF */

static bool read_gguf(rf_unigram *vocab, const rf_gguf_metadata *metadata, rf_arena *scratch, rf_error *err)
{
    enum { GGUF_UNKNOWN_TOKEN = 2 };
    const rf_gguf_value *tokens = rf_gguf_find(metadata, "tokenizer.ggml.tokens");
    const rf_gguf_value *scores = rf_gguf_find(metadata, "tokenizer.ggml.scores");
    const rf_gguf_value *kinds = rf_gguf_find(metadata, "tokenizer.ggml.token_type");
    const rf_gguf_value *charsmap = rf_gguf_find(metadata, "tokenizer.ggml.precompiled_charsmap");
    if (charsmap && !rf_charsmap_view(&vocab->charsmap, charsmap->bytes, err))
        return false;
    if (!allocate_pieces(vocab, tokens && tokens->kind == RF_GGUF_STRING ? tokens->n_items : 0, err))
        return false;
    const rf_str *spellings = rf_gguf_strings(tokens, scratch, err);
    if (!spellings)
        return false;
    vocab->unknown = RF_NO_TOKEN;
    for (rf_token token = 0; token < vocab->n_pieces; token++) {
        double kind = rf_gguf_number(kinds, token);
        if (kind == GGUF_UNKNOWN_TOKEN)
            vocab->unknown = token;
        bool is_text = kind == RF_TOKEN_NORMAL || kind == RF_TOKEN_ADDED;
        if (is_text && !set_piece(vocab, token, spellings[token], rf_gguf_number(scores, token), err))
            return false;
    }
    return build_table(vocab, err);
}

rf_unigram *rf_unigram_from_gguf(const rf_gguf_metadata *metadata, rf_error *err)
{
    rf_arena scratch = {0};
    rf_unigram *vocab = rf_alloc(1, sizeof *vocab, err);
    if (vocab && !read_gguf(vocab, metadata, &scratch, err)) {
        rf_unigram_free(vocab);
        vocab = NULL;
    }
    rf_arena_free(&scratch);
    return vocab;
}

void rf_unigram_free(rf_unigram *vocab)
{
    if (!vocab)
        return;
    rf_arena_free(&vocab->arena);
    rf_buf_free(&vocab->spellings);
    free(vocab);
}

int rf_unigram_size(const rf_unigram *vocab)
{
    return vocab->n_pieces;
}

/* Encoding: the Viterbi algorithm over each word */

/* The best way to cut the first bytes of a word: its total score, and its last piece. */
typedef struct {
    double score;
    rf_token token;
    int n_bytes; /* of that piece; 0 until some cut ends here */
} path;

typedef RF_ARRAY(path) paths;

static void extend_path(path *best, size_t start, size_t end, rf_token token, double score)
{
    double total = best[start].score + score;
    if (!best[end].n_bytes || total > best[end].score)
        best[end] = (path){total, token, (int)(end - start)};
}

/* Tries every piece that begins at `start`, where a character ends at `character_end`. */
static void extend_paths_from(const rf_unigram *vocab, rf_str word, size_t start, size_t character_end, path *best)
{
    for (size_t end = character_end;; rf_utf8_next(word, &end)) {
        rf_token token = *slot_of(vocab, rf_str_slice(word, start, end));
        if (token != RF_NO_TOKEN)
            extend_path(best, start, end, token, vocab->pieces[token].score);
        else if (end == character_end)
            extend_path(best, start, end, vocab->unknown, vocab->unknown_score);
        if (end == word.n || end - start >= vocab->longest_bytes)
            return;
    }
}

/* Appends the tokens of the best path through the whole word. A run of unknown characters is one token. */
static bool append_best_path(const rf_unigram *vocab, const path *best, size_t n_bytes, rf_tokens *out, rf_error *err)
{
    size_t first = out->n;
    for (size_t end = n_bytes; end > 0; end -= best[end].n_bytes) {
        rf_token token = best[end].token;
        bool continues_unknown = token == vocab->unknown && out->n > first && out->items[out->n - 1] == token;
        if (!continues_unknown && !rf_array_push(out, token, err))
            return false;
    }
    for (size_t left = first, right = out->n - 1; left < right; left++, right--)
        RF_SWAP(rf_token, out->items[left], out->items[right]);
    return true;
}

/* Encodes the word in `buffer`, if there is one, and empties the buffer. */
static bool flush_word(const rf_unigram *vocab, rf_buf *buffer, paths *scratch, rf_tokens *out, rf_error *err)
{
    rf_str word = rf_buf_str(buffer);
    if (!rf_buf_check(buffer, err) || !rf_array_reserve(scratch, word.n + 1, err))
        return false;
    if (!word.n)
        return true;
    memset(scratch->items, 0, (word.n + 1) * sizeof(path));
    for (size_t start = 0, end = 0; start < word.n; start = end) {
        rf_utf8_next(word, &end);
        extend_paths_from(vocab, word, start, end, scratch->items);
    }
    rf_buf_truncate(buffer, 0);
    return append_best_path(vocab, scratch->items, word.n, out, err);
}

bool rf_unigram_encode(const rf_unigram *vocab, rf_str text, rf_tokens *out, rf_error *err)
{
    rf_buf normalised = {0}, word = {0};
    paths scratch = {0};
    rf_charsmap_apply(&vocab->charsmap, text, &normalised);
    bool ok = rf_buf_check(&normalised, err);
    for (size_t at = 0; ok && at < normalised.n;) {
        int32_t c = rf_utf8_next(rf_buf_str(&normalised), &at);
        bool is_space = rf_is_white_space(c);
        if (is_space || c == RF_SPACE_MARK_CHARACTER)
            ok = flush_word(vocab, &word, &scratch, out, err);
        if (is_space)
            continue;
        if (!word.n && c != RF_SPACE_MARK_CHARACTER)
            rf_buf_puts(&word, RF_SPACE_MARK);
        rf_utf8_put(&word, c);
    }
    ok = ok && flush_word(vocab, &word, &scratch, out, err);
    free(scratch.items);
    rf_buf_free(&word);
    rf_buf_free(&normalised);
    return ok;
}
