#include "tokenizer/wordpiece.h"

#include <math.h>
#include <utf8proc.h>
#include <xxhash.h>

#include "base/json.h"
#include "base/macros.h"
#include "base/utf8.h"
#include "os/json_file.h"
#include "tokenizer/alphabet.h"

enum { MAX_WORD_CHARACTERS = 100, MAX_TOKENS = 1 << 21 };

typedef struct {
    rf_str spelling; /* without its ## */
    bool continues;  /* it had the ## prefix, so it continues a word */
} piece;

struct rf_wordpiece {
    rf_arena arena;
    piece *pieces;
    int n_pieces;
    rf_token *table; /* open addressing, by spelling */
    size_t mask;
    size_t longest_bytes;
    rf_token unknown;
    bool lowercase, strip_accents, split_ideographs;
};

/* Where the piece is in the table, or would go. */
static rf_token *slot_of(const rf_wordpiece *vocab, piece wanted)
{
    for (size_t at = XXH3_64bits(wanted.spelling.p, wanted.spelling.n) + wanted.continues;; at++) {
        rf_token *slot = &vocab->table[at & vocab->mask];
        if (*slot == RF_NO_TOKEN || (vocab->pieces[*slot].continues == wanted.continues &&
                                     rf_str_equal(vocab->pieces[*slot].spelling, wanted.spelling)))
            return slot;
    }
}

static piece piece_of(rf_str spelling)
{
    bool continues = spelling.n > 2 && rf_str_starts(spelling, "##");
    return (piece){rf_str_from(spelling, continues ? 2 : 0), continues};
}

static bool allocate_pieces(rf_wordpiece *vocab, size_t n_pieces, rf_error *err)
{
    if (!n_pieces || n_pieces > MAX_TOKENS)
        return rf_fail(err, RF_ERR_INPUT, "it has no usable vocabulary; download it again");
    vocab->n_pieces = (int)n_pieces;
    size_t n_slots = 4;
    while (n_slots < 3 * (size_t)vocab->n_pieces)
        n_slots *= 2;
    vocab->mask = n_slots - 1;
    vocab->pieces = rf_arena_alloc(&vocab->arena, vocab->n_pieces, sizeof(piece), err);
    vocab->table = rf_arena_alloc(&vocab->arena, n_slots, sizeof(rf_token), err);
    if (!vocab->pieces || !vocab->table)
        return false;
    for (size_t i = 0; i < n_slots; i++)
        vocab->table[i] = RF_NO_TOKEN;
    return true;
}

/* Copies the spelling. */
static bool set_piece(rf_wordpiece *vocab, rf_token token, piece p, rf_error *err)
{
    p.spelling = rf_arena_copy(&vocab->arena, p.spelling, err);
    if (!p.spelling.p)
        return false;
    vocab->pieces[token] = p;
    *slot_of(vocab, p) = token;
    vocab->longest_bytes = RF_MAX(vocab->longest_bytes, p.spelling.n);
    return true;
}

static bool set_unknown(rf_wordpiece *vocab, rf_str spelling, rf_error *err)
{
    vocab->unknown = rf_wordpiece_find(vocab, spelling);
    if (vocab->unknown == RF_NO_TOKEN)
        return rf_fail(err, RF_ERR_INPUT, "it has no token for unknown words; download it again");
    return true;
}

static bool read_pieces(rf_wordpiece *vocab, json_t *ids, rf_error *err)
{
    if (!allocate_pieces(vocab, json_object_size(ids), err))
        return false;
    for (void *entry = json_object_iter(ids); entry; entry = json_object_iter_next(ids, entry)) {
        json_t *value = json_object_iter_value(entry);
        json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
        if (id < 0 || id >= vocab->n_pieces || vocab->pieces[id].spelling.p)
            return rf_fail(err, RF_ERR_INPUT, "its token ids have gaps or repeats; download it again");
        if (!set_piece(vocab, (rf_token)id, piece_of(rf_cstr(json_object_iter_key(entry))), err))
            return false;
    }
    return true;
}

static bool read_tokenizer(rf_wordpiece *vocab, const json_t *root, rf_error *err)
{
    json_t *model = json_object_get(root, "model"), *normalizer = json_object_get(root, "normalizer");
    if (!rf_str_is(rf_json_str(json_object_get(model, "continuing_subword_prefix")), "##") ||
        !rf_str_is(rf_json_str(json_object_get(normalizer, "type")), "BertNormalizer"))
        return rf_fail(err, RF_ERR_UNSUPPORTED, "it is not BERT's WordPiece tokenizer; choose another model");
    json_t *strip_accents = json_object_get(normalizer, "strip_accents");
    vocab->lowercase = json_is_true(json_object_get(normalizer, "lowercase"));
    vocab->strip_accents = json_is_boolean(strip_accents) ? json_is_true(strip_accents) : vocab->lowercase;
    vocab->split_ideographs = json_is_true(json_object_get(normalizer, "handle_chinese_chars"));
    return read_pieces(vocab, json_object_get(model, "vocab"), err) &&
           set_unknown(vocab, rf_json_str(json_object_get(model, "unk_token")), err);
}

rf_wordpiece *rf_wordpiece_open(const char *path, rf_error *err)
{
    json_t *root = rf_json_read(path, err);
    rf_wordpiece *vocab = root ? rf_alloc(1, sizeof *vocab, err) : NULL;
    if (vocab && !read_tokenizer(vocab, root, err)) {
        rf_error_prefix(err, "%s", path);
        rf_wordpiece_free(vocab);
        vocab = NULL;
    }
    json_decref(root);
    return vocab;
}

/* GGUF marks the pieces that begin a word, with U+2581, and leaves special tokens such as [CLS] as they are. */
static piece piece_of_gguf(rf_str spelling)
{
    if (rf_str_starts(spelling, RF_SPACE_MARK))
        return (piece){rf_str_from(spelling, strlen(RF_SPACE_MARK)), .continues = false};
    bool is_special = rf_str_starts(spelling, "[") && rf_str_ends(spelling, "]");
    return (piece){spelling, .continues = !is_special};
}

static bool read_gguf(rf_wordpiece *vocab, const rf_gguf_metadata *metadata, rf_arena *scratch, rf_error *err)
{
    double lowercase = rf_gguf_number(rf_gguf_find(metadata, "tokenizer.ggml.normalizer.lowercase"), 0);
    double strip_accents = rf_gguf_number(rf_gguf_find(metadata, "tokenizer.ggml.normalizer.strip_accents"), 0);
    vocab->lowercase = lowercase != 0; /* also if the key is missing */
    vocab->strip_accents = isnan(strip_accents) ? vocab->lowercase : strip_accents != 0;
    vocab->split_ideographs = true;

    const rf_gguf_value *tokens = rf_gguf_find(metadata, "tokenizer.ggml.tokens");
    if (!allocate_pieces(vocab, tokens && tokens->kind == RF_GGUF_STRING ? tokens->n_items : 0, err))
        return false;
    const rf_str *spellings = rf_gguf_strings(tokens, scratch, err);
    if (!spellings)
        return false;
    for (rf_token token = 0; token < vocab->n_pieces; token++)
        if (!set_piece(vocab, token, piece_of_gguf(spellings[token]), err))
            return false;
    return set_unknown(vocab, RF_STR("[UNK]"), err);
}

rf_wordpiece *rf_wordpiece_from_gguf(const rf_gguf_metadata *metadata, rf_error *err)
{
    rf_arena scratch = {0};
    rf_wordpiece *vocab = rf_alloc(1, sizeof *vocab, err);
    if (vocab && !read_gguf(vocab, metadata, &scratch, err)) {
        rf_wordpiece_free(vocab);
        vocab = NULL;
    }
    rf_arena_free(&scratch);
    return vocab;
}

void rf_wordpiece_free(rf_wordpiece *vocab)
{
    if (vocab)
        rf_arena_free(&vocab->arena);
    free(vocab);
}

typedef struct {
    const rf_wordpiece *vocab;
    rf_tokens *out;
    char bytes[4 * MAX_WORD_CHARACTERS];
    size_t n_bytes, n_characters; /* n_characters keeps counting after `bytes` is full */
} word;

/* Encodes the collected word by greedy longest match. If any part has no piece, the whole word becomes [UNK]. */
static bool end_word(word *w, rf_error *err)
{
    rf_str text = {w->bytes, w->n_bytes};
    bool known = w->n_characters <= MAX_WORD_CHARACTERS;
    size_t n_before = w->out->n;
    w->n_bytes = w->n_characters = 0;
    for (size_t start = 0, end; known && start < text.n; start = end) {
        rf_token token = RF_NO_TOKEN;
        for (end = RF_MIN(text.n, start + w->vocab->longest_bytes); end > start; end--) {
            token = *slot_of(w->vocab, (piece){rf_str_slice(text, start, end), start > 0});
            if (token != RF_NO_TOKEN)
                break;
        }
        known = token != RF_NO_TOKEN;
        if (known && !rf_array_push(w->out, token, err))
            return false;
    }
    if (known)
        return true;
    w->out->n = n_before;
    return rf_array_push(w->out, w->vocab->unknown, err);
}

static bool is_ideograph(int32_t c)
{
    return (c >= 0x3400 && c <= 0x4DBF) || (c >= 0x4E00 && c <= 0x9FFF) || (c >= 0xF900 && c <= 0xFAFF) ||
           (c >= 0x20000 && c <= 0x2A6DF) || (c >= 0x2A700 && c <= 0x2CEAF) || (c >= 0x2F800 && c <= 0x2FA1F);
}

static bool add_character(word *w, int32_t c, rf_error *err)
{
    utf8proc_category_t category = utf8proc_category(c);
    if (c == '\t' || c == '\n' || c == '\r' || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP))
        return end_word(w, err);
    if (category >= UTF8PROC_CATEGORY_CC || c == RF_REPLACEMENT_CHARACTER ||
        (w->vocab->strip_accents && category == UTF8PROC_CATEGORY_MN))
        return true;
    /* For BERT, ASCII symbols such as $ and + count as punctuation. */
    utf8proc_category_t last_category = c < 0x80 ? UTF8PROC_CATEGORY_SO : UTF8PROC_CATEGORY_PO;
    bool is_punctuation = category >= UTF8PROC_CATEGORY_PC && category <= last_category;
    bool is_own_word = is_punctuation || (w->vocab->split_ideographs && is_ideograph(c));
    if (is_own_word && !end_word(w, err))
        return false;
    if (w->n_characters++ < MAX_WORD_CHARACTERS)
        w->n_bytes +=
            utf8proc_encode_char(w->vocab->lowercase ? utf8proc_tolower(c) : c, (uint8_t *)w->bytes + w->n_bytes);
    return !is_own_word || end_word(w, err);
}

bool rf_wordpiece_encode(const rf_wordpiece *vocab, rf_str text, rf_tokens *out, rf_error *err)
{
    word w = {.vocab = vocab, .out = out};
    for (size_t at = 0; at < text.n;) {
        int32_t parts[8] = {rf_utf8_next(text, &at)};
        ptrdiff_t n_parts = 1;
        if (parts[0] >= 0x80 && vocab->strip_accents)
            n_parts = utf8proc_decompose_char(parts[0], parts, RF_COUNT(parts), UTF8PROC_DECOMPOSE, NULL);
        for (ptrdiff_t i = 0; i < n_parts; i++)
            if (!add_character(&w, parts[i], err))
                return false;
    }
    return end_word(&w, err);
}

rf_token rf_wordpiece_find(const rf_wordpiece *vocab, rf_str spelling)
{
    return *slot_of(vocab, piece_of(spelling));
}

int rf_wordpiece_size(const rf_wordpiece *vocab)
{
    return vocab->n_pieces;
}

rf_token rf_wordpiece_unknown(const rf_wordpiece *vocab)
{
    return vocab->unknown;
}

bool rf_wordpiece_is_fragment(const rf_wordpiece *vocab, rf_token token)
{
    piece p = vocab->pieces[token];
    return token == vocab->unknown || (p.continues && rf_utf8_floor(p.spelling, p.spelling.n - 1) == 0);
}
