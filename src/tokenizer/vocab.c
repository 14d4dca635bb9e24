/* vocab.c: reads a tokenizer.json. Each step of its pipeline is either recognised exactly or refused by name.
 *
 * The two large tables, vocab and merges, are scanned directly from the text. Jansson parses the rest. */
#include "tokenizer/vocab.h"

#include "base/json.h"
#include "base/macros.h"
#include "os/json_file.h"
#include "tokenizer/alphabet.h"
#include "tokenizer/json_scan.h"
#include "tokenizer/pretokenize.h"

static bool fail_unsupported(const char *what, const json_t *definition, rf_error *err)
{
    rf_buf text = {0};
    rf_json_dump(&text, definition ? definition : json_null());
    rf_error_set(err, RF_ERR_UNSUPPORTED,
                 "riffle does not know the %s %.400s; run this model in another server and use --upstream", what,
                 rf_buf_str(&text).p);
    rf_buf_free(&text);
    return false;
}

static bool fail_malformed(const char *what, rf_error *err)
{
    return rf_fail(err, RF_ERR_INPUT, "%s; download the model again", what);
}

static bool fail_too_many(const char *what, rf_error *err)
{
    return rf_fail(err, RF_ERR_INPUT, "it has more %s than the limit of %d; download the model again", what,
                   RF_MAX_VOCAB);
}

static bool field_is(const json_t *object, const char *key, const char *text)
{
    return rf_str_is(rf_json_str(json_object_get(object, key)), text);
}

/* Step `i` of a stage, which is one step or a Sequence that lists them under `key`. NULL past the last. */
static const json_t *pipeline_step(const json_t *stage, const char *key, size_t i)
{
    if (field_is(stage, "type", "Sequence"))
        return json_array_get(json_object_get(stage, key), i);
    return i == 0 && !json_is_null(stage) ? stage : NULL;
}

static bool is_byte_level(const json_t *step, bool with_regex)
{
    return field_is(step, "type", "ByteLevel") && json_is_false(json_object_get(step, "add_prefix_space")) &&
           json_is_false(json_object_get(step, "use_regex")) != with_regex;
}

static const rf_pretokenizer_rule *recognise_pretokenizer(const json_t *stage)
{
    const char *key = "pretokenizers";
    const json_t *first = pipeline_step(stage, key, 0), *second = pipeline_step(stage, key, 1);
    if (!second)
        return is_byte_level(first, true) ? rf_pretokenizer_rule_named("gpt-2") : NULL;
    if (pipeline_step(stage, key, 2))
        return NULL;
    if (field_is(first, "type", "Digits") && json_is_true(json_object_get(first, "individual_digits")))
        return is_byte_level(second, true) ? rf_pretokenizer_rule_named("smollm") : NULL;
    bool keeps_matches = field_is(first, "behavior", "Isolated") ||
                         (field_is(first, "behavior", "Removed") && json_is_true(json_object_get(first, "invert")));
    if (field_is(first, "type", "Split") && keeps_matches && is_byte_level(second, false))
        return rf_pretokenizer_rule_with(rf_json_str(json_object_get(json_object_get(first, "pattern"), "Regex")));
    return NULL;
}

static bool read_byte_level_steps(rf_vocab *vocab, const json_t *root, rf_error *err)
{
    const json_t *stage = json_object_get(root, "pre_tokenizer");
    const rf_pretokenizer_rule *rule = recognise_pretokenizer(stage);
    if (!rule)
        return fail_unsupported("pre-tokenizer", stage, err);
    vocab->pre = rule->name;
    if (json_is_true(json_object_get(json_object_get(root, "model"), "ignore_merges")) && !rule->whole_words)
        return fail_unsupported("use of ignore_merges with the pre-tokenizer", stage, err);

    const json_t *normalizer = json_object_get(root, "normalizer");
    for (size_t i = 0; pipeline_step(normalizer, "normalizers", i); i++) {
        const json_t *step = pipeline_step(normalizer, "normalizers", i);
        if (!field_is(step, "type", "NFC"))
            return fail_unsupported("normalizer", step, err);
        vocab->nfc = true;
    }
    return true;
}

static bool acts_on_spaces(const json_t *step, const char *type)
{
    return field_is(step, "type", type) && field_is(json_object_get(step, "pattern"), "String", " ");
}

static bool read_metaspace(rf_vocab *vocab, const json_t *step, rf_error *err)
{
    if (!field_is(step, "type", "Metaspace") || !field_is(step, "replacement", RF_SPACE_MARK) ||
        !json_is_false(json_object_get(step, "split")))
        return fail_unsupported("pre-tokenizer", step, err);
    if (vocab->space_prefix == RF_PREFIX_NONE && !field_is(step, "prepend_scheme", "never"))
        vocab->space_prefix = field_is(step, "prepend_scheme", "first") ? RF_PREFIX_FIRST : RF_PREFIX_IF_MISSING;
    return true;
}

/* Either the normalizer or a Metaspace step replaces the spaces, and may add the prefix. */
static bool read_sentencepiece_steps(rf_vocab *vocab, const json_t *root, rf_error *err)
{
    vocab->is_sentencepiece = true;
    const json_t *ignores_merges = json_object_get(json_object_get(root, "model"), "ignore_merges");
    if (json_is_true(ignores_merges))
        return fail_unsupported("use of byte_fallback with ignore_merges", ignores_merges, err);

    bool replaces_spaces = false;
    const json_t *normalizer = json_object_get(root, "normalizer");
    for (size_t i = 0; pipeline_step(normalizer, "normalizers", i); i++) {
        const json_t *step = pipeline_step(normalizer, "normalizers", i);
        if (acts_on_spaces(step, "Replace") && field_is(step, "content", RF_SPACE_MARK))
            replaces_spaces = true;
        else if (field_is(step, "type", "Prepend") && field_is(step, "prepend", RF_SPACE_MARK))
            vocab->space_prefix = RF_PREFIX_ALWAYS;
        else
            return fail_unsupported("normalizer", step, err);
    }

    const json_t *stage = json_object_get(root, "pre_tokenizer");
    const json_t *first = pipeline_step(stage, "pretokenizers", 0);
    if (pipeline_step(stage, "pretokenizers", 1))
        return fail_unsupported("pre-tokenizer", stage, err);
    /* Gemma splits at spaces when none are left, which does nothing. */
    bool splits_nothing = !first || (acts_on_spaces(first, "Split") && !json_is_true(json_object_get(first, "invert")));
    return (replaces_spaces && splits_nothing) || read_metaspace(vocab, first, err);
}

static bool read_pipeline(rf_vocab *vocab, const json_t *root, rf_error *err)
{
    const json_t *model = json_object_get(root, "model"), *type = json_object_get(model, "type");
    if (!json_is_object(model))
        return fail_malformed("there is no tokenizer in it", err);
    if (type && !field_is(model, "type", "BPE"))
        return fail_unsupported("tokenizer model", type, err);
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < RF_COUNT(affixes); i++)
        if (json_string_length(json_object_get(model, affixes[i])))
            return fail_unsupported(affixes[i], json_object_get(model, affixes[i]), err);

    bool falls_back_to_bytes = json_is_true(json_object_get(model, "byte_fallback"));
    if (falls_back_to_bytes && !recognise_pretokenizer(json_object_get(root, "pre_tokenizer")))
        return read_sentencepiece_steps(vocab, root, err);
    return read_byte_level_steps(vocab, root, err);
}

static long long id_in(const json_t *id) /* or -1 */
{
    return json_is_integer(id) && json_integer_value(id) < RF_MAX_VOCAB ? json_integer_value(id) : -1;
}

/* Whether an item of a post-processor's template is a special token. If so, it sets `token`. */
static bool read_template_token(const json_t *step, const json_t *item, rf_token *token)
{
    const char *name = json_string_value(json_object_get(json_object_get(item, "SpecialToken"), "id"));
    const json_t *entry = name ? json_object_get(json_object_get(step, "special_tokens"), name) : NULL;
    const json_t *id = json_array_get(json_object_get(entry, "ids"), 0);
    if (id_in(id) < 0)
        return false;
    *token = (rf_token)json_integer_value(id);
    return true;
}

/* The template for one text may begin with a BOS, and end with a token too. */
static void read_post_processor(rf_vocab *vocab, const json_t *stage)
{
    for (size_t i = 0; pipeline_step(stage, "processors", i); i++) {
        const json_t *step = pipeline_step(stage, "processors", i), *items = json_object_get(step, "single");
        vocab->add_bos |= read_template_token(step, json_array_get(items, 0), &vocab->bos);
        vocab->add_end |= read_template_token(step, json_array_get(items, json_array_size(items) - 1), &vocab->end);
    }
}

static bool put_string(rf_buf *out, rf_str quoted, rf_error *err)
{
    if (quoted.n < 2 || quoted.p[0] != '"')
        return fail_malformed("a token is not a string", err);
    json_t *string = NULL;
    if (memchr(quoted.p, '\\', quoted.n)) {
        string = rf_json_parse(quoted, err);
        if (!string)
            return err->code == RF_ERR_MEMORY ? false : fail_malformed("a token is not a valid string", err);
    }
    rf_buf_put(out, string ? rf_json_str(string) : rf_str_slice(quoted, 1, quoted.n - 1));
    json_decref(string);
    return rf_buf_check(out, err);
}

typedef struct {
    rf_str text;
    rf_token_kind kind;
    rf_token id;
} entry;

typedef struct {
    rf_arena *arena;
    rf_buf scratch;
    RF_ARRAY(entry) entries;
    RF_ARRAY(rf_str) merges;
} tables;

static bool add_entry(tables *t, rf_str text, rf_token_kind kind, long long id, rf_error *err)
{
    if (t->entries.n == RF_MAX_VOCAB)
        return fail_too_many("tokens", err);
    if (!text.p || id < 0 || id >= RF_MAX_VOCAB)
        return rf_fail(err, RF_ERR_INPUT,
                       "a token lacks its text or a valid id, which is below %d; download the model again",
                       RF_MAX_VOCAB);
    entry e = {rf_arena_copy(t->arena, text, err), kind, (rf_token)id};
    return e.text.p && rf_array_push(&t->entries, e, err);
}

static bool read_tokens(tables *t, rf_str vocab, rf_error *err)
{
    rf_str cursor = rf_json_scan_into(vocab, "{");
    for (rf_str key = rf_json_scan_next(&cursor); key.n; key = rf_json_scan_next(&cursor)) {
        rf_str digits = rf_json_scan_next(&cursor);
        char *end;
        long long id = strtoll(digits.p, &end, 10);
        if (digits.n == 0 || end != digits.p + digits.n)
            id = -1;
        rf_buf_truncate(&t->scratch, 0);
        if (!put_string(&t->scratch, key, err) || !add_entry(t, rf_buf_str(&t->scratch), RF_TOKEN_NORMAL, id, err))
            return false;
    }
    return t->entries.n || fail_malformed("the vocabulary is empty", err);
}

static bool read_added_tokens(tables *t, const json_t *list, rf_error *err)
{
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *token = json_array_get(list, i);
        if (json_is_true(json_object_get(token, "lstrip")) || json_is_true(json_object_get(token, "rstrip")) ||
            json_is_true(json_object_get(token, "single_word")))
            return fail_unsupported("way of matching the added token", token, err);
        rf_token_kind kind = json_is_true(json_object_get(token, "special")) ? RF_TOKEN_CONTROL : RF_TOKEN_ADDED;
        if (!add_entry(t, rf_json_str(json_object_get(token, "content")), kind, id_in(json_object_get(token, "id")),
                       err))
            return false;
    }
    return true;
}

/* A merge is "left right" in older files and ["left", "right"] in newer ones. */
static bool read_merge(tables *t, rf_str merge, rf_error *err)
{
    rf_buf_truncate(&t->scratch, 0);
    rf_str pair = rf_json_scan_into(merge, "[");
    if (pair.n) {
        if (!put_string(&t->scratch, rf_json_scan_next(&pair), err))
            return false;
        rf_buf_putc(&t->scratch, ' ');
    }
    if (!put_string(&t->scratch, pair.n ? rf_json_scan_next(&pair) : merge, err))
        return false;
    rf_str copy = rf_arena_copy(t->arena, rf_buf_str(&t->scratch), err);
    return copy.p && rf_array_push(&t->merges, copy, err);
}

static bool read_merges(tables *t, rf_str merges, rf_error *err)
{
    if (!rf_str_starts(merges, "["))
        return fail_malformed("the tokenizer has no merges", err);
    rf_str cursor = rf_json_scan_into(merges, "[");
    for (rf_str merge = rf_json_scan_next(&cursor); merge.n; merge = rf_json_scan_next(&cursor)) {
        if (t->merges.n == RF_MAX_VOCAB)
            return fail_too_many("merges", err);
        if (!read_merge(t, merge, err))
            return false;
    }
    return true;
}

static bool fill_vocab(rf_vocab *vocab, const tables *t, rf_error *err)
{
    for (size_t i = 0; i < t->entries.n; i++)
        vocab->n_tokens = RF_MAX(vocab->n_tokens, t->entries.items[i].id + 1);
    vocab->tokens = rf_arena_alloc(t->arena, vocab->n_tokens, sizeof *vocab->tokens, err);
    vocab->kinds = rf_arena_alloc(t->arena, vocab->n_tokens, sizeof *vocab->kinds, err);
    vocab->merges = rf_arena_alloc(t->arena, t->merges.n, sizeof *vocab->merges, err);
    if (!vocab->tokens || !vocab->kinds || !vocab->merges)
        return false;
    for (int i = 0; i < vocab->n_tokens; i++) {
        vocab->tokens[i] = RF_STR("");
        vocab->kinds[i] = RF_TOKEN_UNUSED;
    }
    for (size_t i = 0; i < t->entries.n; i++) {
        entry e = t->entries.items[i];
        vocab->tokens[e.id] = e.text;
        bool is_byte = vocab->is_sentencepiece && rf_sentencepiece_byte(e.text) >= 0;
        vocab->kinds[e.id] = is_byte ? RF_TOKEN_BYTE : e.kind;
    }
    for (size_t i = 0; i < t->merges.n; i++)
        vocab->merges[vocab->n_merges++] = t->merges.items[i];
    return true;
}

/* Parses `text` with null in place of two parts of it, either of which may be absent. */
static json_t *parse_without(rf_str text, rf_str one, rf_str other, rf_error *err)
{
    bool swap = one.p && other.p && other.p < one.p;
    const rf_str parts[] = {swap ? other : one, swap ? one : other};
    rf_buf rest = {0};
    for (size_t i = 0; i < RF_COUNT(parts); i++) {
        if (parts[i].p) {
            rf_buf_append(&rest, text.p, parts[i].p - text.p);
            rf_buf_puts(&rest, "null");
            text = rf_str_from(text, parts[i].p + parts[i].n - text.p);
        }
    }
    rf_buf_put(&rest, text);
    json_t *root = rf_buf_check(&rest, err) ? rf_json_parse(rf_buf_str(&rest), err) : NULL;
    rf_buf_free(&rest);
    return root;
}

static bool read_text(rf_vocab *vocab, rf_str text, rf_arena *arena, rf_error *err)
{
    rf_str model = rf_json_scan_member(rf_str_trim(text), "\"model\"");
    rf_str tokens = rf_json_scan_member(model, "\"vocab\""), merges = rf_json_scan_member(model, "\"merges\"");
    json_t *root = parse_without(text, tokens, merges, err);
    if (!root)
        return err->code == RF_ERR_MEMORY ? false : fail_malformed(err->message, err);
    read_post_processor(vocab, json_object_get(root, "post_processor"));
    tables t = {.arena = arena};
    bool ok = read_pipeline(vocab, root, err) && read_tokens(&t, tokens, err) &&
              read_added_tokens(&t, json_object_get(root, "added_tokens"), err) && read_merges(&t, merges, err) &&
              fill_vocab(vocab, &t, err);
    rf_buf_free(&t.scratch);
    free(t.entries.items);
    free(t.merges.items);
    json_decref(root);
    return ok;
}

bool rf_vocab_read(rf_vocab *vocab, const char *path, rf_arena *arena, rf_error *err)
{
    *vocab = (rf_vocab){.bos = RF_NO_TOKEN, .eos = RF_NO_TOKEN};
    rf_buf text;
    bool ok = rf_json_read_text(path, &text, err) &&
              (read_text(vocab, rf_buf_str(&text), arena, err) || rf_fail_in(err, "%s", path));
    rf_buf_free(&text);
    return ok;
}

/* Maps the result of each merge to the rank of its first merge. NULL if memory runs out. */
static json_t *first_merges(const rf_vocab *vocab)
{
    json_t *ranks = json_object();
    rf_buf joined = {0};
    bool ok = ranks != NULL;
    for (int i = vocab->n_merges - 1; ok && i >= 0; i--) {
        rf_str pair = vocab->merges[i];
        size_t gap = rf_str_find(pair, RF_STR(" "), 1);
        if (gap == RF_NOT_FOUND)
            continue;
        rf_buf_truncate(&joined, 0);
        rf_buf_put(&joined, rf_str_slice(pair, 0, gap));
        rf_buf_put(&joined, rf_str_from(pair, gap + 1));
        ok = !joined.failure && json_object_setn_new_nocheck(ranks, joined.p, joined.n, json_integer(i)) == 0;
    }
    rf_buf_free(&joined);
    if (ok)
        return ranks;
    json_decref(ranks);
    return NULL;
}

bool rf_vocab_score_merges(const rf_vocab *vocab, float *scores, rf_error *err)
{
    json_t *ranks = first_merges(vocab);
    if (!ranks)
        return rf_fail_memory(err);
    for (int i = 0; i < vocab->n_tokens; i++) {
        const json_t *rank = json_object_getn(ranks, vocab->tokens[i].p, vocab->tokens[i].n);
        scores[i] = -(float)(rank ? json_integer_value(rank) : vocab->n_merges);
    }
    json_decref(ranks);
    return true;
}
