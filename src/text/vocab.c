/* Reads a tokenizer.json. Each step of its pipeline is either recognised exactly or refused by name. */
#include "base/json.h"
#include "base/macros.h"
#include "text/split.h"
#include "text/tokenizer.h"

enum { MAX_TOKENS = 1 << 22 };

static bool refuse(const char *what, const json_t *definition, rf_error *err)
{
    rf_buf text = {0};
    rf_json_dump(&text, definition ? definition : json_null());
    rf_error_set(err, RF_ERR_UNSUPPORTED,
                 "riffle does not know the %s %.400s; run this model in another server and use --upstream", what,
                 rf_buf_str(&text).p);
    rf_buf_free(&text);
    return false;
}

static bool malformed(const char *what, rf_error *err)
{
    return rf_fail(err, RF_ERR_INPUT, "%s; download the model again", what);
}

static bool field_is(const json_t *object, const char *key, const char *text)
{
    return rf_str_is(rf_json_str(json_object_get(object, key)), text);
}

/* Step `i` of a stage, which is one step or a Sequence that lists them under `key`. NULL past the last. */
static const json_t *step_of(const json_t *stage, const char *key, size_t i)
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

static const rf_split_rule *recognise_split(const json_t *stage)
{
    const char *key = "pretokenizers";
    const json_t *first = step_of(stage, key, 0), *second = step_of(stage, key, 1);
    if (!second)
        return is_byte_level(first, true) ? rf_split_rule_named("gpt-2") : NULL;
    if (step_of(stage, key, 2))
        return NULL;
    if (field_is(first, "type", "Digits") && json_is_true(json_object_get(first, "individual_digits")))
        return is_byte_level(second, true) ? rf_split_rule_named("smollm") : NULL;
    bool keeps_matches = field_is(first, "behavior", "Isolated") ||
                         (field_is(first, "behavior", "Removed") && json_is_true(json_object_get(first, "invert")));
    if (field_is(first, "type", "Split") && keeps_matches && is_byte_level(second, false))
        return rf_split_rule_with(rf_json_str(json_object_get(json_object_get(first, "pattern"), "Regex")));
    return NULL;
}

static bool read_pipeline(rf_vocab *vocab, const json_t *root, rf_error *err)
{
    const json_t *model = json_object_get(root, "model"), *type = json_object_get(model, "type");
    if (!json_is_object(model))
        return malformed("there is no tokenizer in it", err);
    if (type && !field_is(model, "type", "BPE"))
        return refuse("tokenizer model", type, err);

    const json_t *stage = json_object_get(root, "pre_tokenizer"), *step;
    const rf_split_rule *rule = recognise_split(stage);
    if (!rule)
        return refuse("pre-tokenizer", stage, err);
    vocab->pre = rule->name;
    if (json_is_true(json_object_get(model, "ignore_merges")) && !rule->whole_words)
        return refuse("use of ignore_merges with the pre-tokenizer", stage, err);
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < RF_COUNT(affixes); i++)
        if (json_string_length(json_object_get(model, affixes[i])))
            return refuse(affixes[i], json_object_get(model, affixes[i]), err);

    for (size_t i = 0; (step = step_of(json_object_get(root, "normalizer"), "normalizers", i)); i++)
        if (!(vocab->nfc = field_is(step, "type", "NFC")))
            return refuse("normalizer", step, err);
    return true;
}

static bool is_id(const json_t *id)
{
    return json_is_integer(id) && json_integer_value(id) >= 0 && json_integer_value(id) < MAX_TOKENS;
}

/* A BOS is added by a post-processor whose template for one text starts with a special token. */
static void read_bos(rf_vocab *vocab, const json_t *stage)
{
    const json_t *step;
    for (size_t i = 0; (step = step_of(stage, "processors", i)); i++) {
        const json_t *first = json_object_get(json_array_get(json_object_get(step, "single"), 0), "SpecialToken");
        const char *name = json_string_value(json_object_get(first, "id"));
        const json_t *entry = name ? json_object_get(json_object_get(step, "special_tokens"), name) : NULL;
        const json_t *id = json_array_get(json_object_get(entry, "ids"), 0);
        if (is_id(id)) {
            vocab->add_bos = true;
            vocab->bos = (rf_token)json_integer_value(id);
        }
    }
}

typedef struct {
    rf_str text;
    rf_token_kind kind;
    rf_token id;
} entry;

typedef RF_ARRAY(entry) entries;

static bool add_entry(entries *list, rf_str text, rf_token_kind kind, const json_t *id, rf_error *err)
{
    if (!text.p || !is_id(id))
        return malformed("a token lacks its text or a valid id", err);
    return rf_array_push(list, ((entry){text, kind, (rf_token)json_integer_value(id)}), err);
}

static bool list_tokens(entries *list, const json_t *root, rf_error *err)
{
    json_t *normal = json_object_get(json_object_get(root, "model"), "vocab"), *value;
    const char *text;
    json_object_foreach(normal, text,
                        value) if (!add_entry(list, rf_cstr(text), RF_TOKEN_NORMAL, value, err)) return false;
    if (!list->n)
        return malformed("the vocabulary is empty", err);

    size_t i;
    json_array_foreach(json_object_get(root, "added_tokens"), i, value)
    {
        if (json_is_true(json_object_get(value, "lstrip")) || json_is_true(json_object_get(value, "rstrip")) ||
            json_is_true(json_object_get(value, "single_word")))
            return refuse("way of matching the added token", value, err);
        rf_token_kind kind = json_is_true(json_object_get(value, "special")) ? RF_TOKEN_CONTROL : RF_TOKEN_ADDED;
        if (!add_entry(list, rf_json_str(json_object_get(value, "content")), kind, json_object_get(value, "id"), err))
            return false;
    }
    return true;
}

static bool place_tokens(rf_vocab *vocab, const entries *list, rf_arena *arena, rf_error *err)
{
    for (size_t i = 0; i < list->n; i++)
        vocab->n_tokens = RF_MAX(vocab->n_tokens, list->items[i].id + 1);
    if (!(vocab->tokens = rf_arena_alloc(arena, vocab->n_tokens, sizeof *vocab->tokens, err)) ||
        !(vocab->kinds = rf_arena_alloc(arena, vocab->n_tokens, sizeof *vocab->kinds, err)))
        return false;
    for (int i = 0; i < vocab->n_tokens; i++) {
        vocab->tokens[i] = RF_STR("");
        vocab->kinds[i] = RF_TOKEN_UNUSED;
    }
    for (const entry *e = list->items; e < list->items + list->n; e++) {
        vocab->kinds[e->id] = e->kind;
        if (!(vocab->tokens[e->id] = rf_arena_copy(arena, e->text, err)).p)
            return false;
    }
    return true;
}

/* A merge is "left right" in older files and ["left", "right"] in newer ones. */
static bool read_merges(rf_vocab *vocab, const json_t *merges, rf_arena *arena, rf_error *err)
{
    if (!json_is_array(merges))
        return malformed("the tokenizer has no merges", err);
    vocab->n_merges = (int)json_array_size(merges);
    bool ok = (vocab->merges = rf_arena_alloc(arena, vocab->n_merges, sizeof *vocab->merges, err));
    rf_buf pair = {0};
    for (int i = 0; ok && i < vocab->n_merges; i++) {
        const json_t *merge = json_array_get(merges, i);
        rf_buf_truncate(&pair, 0);
        rf_buf_put(&pair, rf_json_str(json_is_array(merge) ? json_array_get(merge, 0) : merge));
        if (json_array_size(merge) == 2) {
            rf_buf_putc(&pair, ' ');
            rf_buf_put(&pair, rf_json_str(json_array_get(merge, 1)));
        }
        ok = rf_buf_check(&pair, err) && (vocab->merges[i] = rf_arena_copy(arena, rf_buf_str(&pair), err)).p;
    }
    rf_buf_free(&pair);
    return ok;
}

bool rf_vocab_read(rf_vocab *vocab, const char *path, rf_arena *arena, rf_error *err)
{
    *vocab = (rf_vocab){.bos = RF_NO_TOKEN, .eos = RF_NO_TOKEN};
    json_t *root = rf_json_read(path, err);
    if (!root)
        return false;
    read_bos(vocab, json_object_get(root, "post_processor"));
    entries list = {0};
    bool ok = read_pipeline(vocab, root, err) && list_tokens(&list, root, err) &&
              place_tokens(vocab, &list, arena, err) &&
              read_merges(vocab, json_object_get(json_object_get(root, "model"), "merges"), arena, err);
    free(list.items);
    json_decref(root);
    return ok || rf_fail_in(err, "%s", path);
}
