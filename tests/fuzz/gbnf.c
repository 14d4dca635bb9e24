/* GBNF. Input: a byte that seeds a random walk through the grammar, and the grammar. The walk's text, and texts near
 * it, are also judged straight from the syntax tree. */
#include "grammar_walk.h"

#include "base/utf8.h"
#include "chat/grammar/gbnf.h"

enum { MAX_CHARACTERS = 40, MAX_STEPS = 20 * 1000, MAX_DEPTH = 200, N_EDITS = 3 };

typedef uint64_t positions; /* a bit for each place between two characters */

typedef struct {
    const rfg_gbnf_tree *tree;
    uint32_t text[MAX_CHARACTERS];
    int n_characters, n_steps, depth;
} judge;

static positions ends_of(judge *j, uint32_t number, positions starts);

static positions ends_of_sequence(judge *j, uint32_t last_child, positions starts)
{
    if (!last_child)
        return starts;
    return ends_of(j, last_child, ends_of_sequence(j, j->tree->nodes.items[last_child].previous_sibling, starts));
}

static positions ends_of_repeat(judge *j, const rfg_node *node, positions starts)
{
    positions ends = node->low == 0 ? starts : 0;
    for (uint32_t count = 1; count <= node->high && starts; count++) {
        positions next = ends_of(j, node->last_child, starts);
        if (next == starts)
            return ends | next;
        starts = next;
        ends |= count >= node->low ? starts : 0;
    }
    return ends;
}

/* Where a match of the node can end, if it begins at any of `starts`. */
static positions ends_of(judge *j, uint32_t number, positions starts)
{
    const rfg_node *nodes = j->tree->nodes.items, *node = &nodes[number];
    if (j->depth == MAX_DEPTH)
        j->n_steps = MAX_STEPS;
    if (!starts || ++j->n_steps > MAX_STEPS)
        return 0;
    j->depth++;
    positions ends = 0;
    if (node->kind == RFG_NODE_SEQUENCE)
        ends = ends_of_sequence(j, node->last_child, starts);
    if (node->kind == RFG_NODE_REPEAT)
        ends = ends_of_repeat(j, node, starts);
    if (node->kind == RFG_NODE_REFERENCE)
        ends = ends_of(j, j->tree->rules.items[node->low].body, starts);
    for (uint32_t i = node->last_child; node->kind == RFG_NODE_CHOICE && i; i = nodes[i].previous_sibling)
        ends |= ends_of(j, i, starts);
    for (int i = 0; node->kind == RFG_NODE_CHARACTERS && i < j->n_characters; i++)
        if (starts >> i & 1 && j->text[i] >= node->low && j->text[i] <= node->high)
            ends |= (positions)2 << i;
    j->depth--;
    return ends;
}

static void check_verdict(judge *j, const rf_grammar *grammar)
{
    rf_error err;
    rf_buf text = {0};
    for (int i = 0; i < j->n_characters; i++)
        rf_utf8_put(&text, (int32_t)j->text[i]);
    rf_matcher *matcher = rf_matcher_new(grammar, trie, &err);
    rf_match at = RF_MATCH_START;
    for (size_t i = 0; i < text.n && at != RF_NO_MATCH; i++)
        at = rf_matcher_next(matcher, at, (unsigned char)text.p[i]);
    bool matches = at != RF_NO_MATCH && rf_matcher_can_end(matcher, at);
    j->n_steps = 0;
    bool should_match = ends_of(j, j->tree->rules.items[0].body, 1) >> j->n_characters & 1;
    uint64_t allowed[MASK_WORDS];
    assert(matches == should_match || j->n_steps > MAX_STEPS ||
           !rf_matcher_mask(matcher, RF_MATCH_START, allowed, &err));
    rf_matcher_free(matcher);
    rf_buf_free(&text);
}

/* Drops a character, doubles it, or moves it to a neighbouring code point. */
static void edit(judge *j, rf_random *random)
{
    uint32_t *c = j->text + rf_random_below(random, j->n_characters);
    size_t tail_bytes = (j->text + j->n_characters - c) * sizeof *c;
    int way = rf_random_below(random, 3);
    if (way == 0) {
        memmove(c, c + 1, tail_bytes - sizeof *c);
        j->n_characters--;
    } else if (way == 1 && j->n_characters < MAX_CHARACTERS) {
        memmove(c + 1, c, tail_bytes);
        j->n_characters++;
    } else if (*c > 0 && *c < 0xD7FF) {
        *c = *c - 1 + 2 * rf_random_below(random, 2);
    }
}

static void check_against_tree(const rf_grammar *grammar, rf_str source, rf_str text, rf_random *random)
{
    rf_error err;
    rfg_builder builder;
    rfg_builder_init(&builder, MAX_WORK, &err);
    rfg_gbnf_tree tree = {&builder, .source = source};
    assert(rfg_gbnf_parse(&tree, tokenizer));
    judge j = {.tree = &tree};
    for (size_t at = 0; at < text.n && j.n_characters < MAX_CHARACTERS;)
        j.text[j.n_characters++] = rf_utf8_next(text, &at);
    check_verdict(&j, grammar);
    for (int i = 0; i < N_EDITS && j.n_characters; i++) {
        edit(&j, random);
        check_verdict(&j, grammar);
    }
    free(tree.nodes.items);
    free(tree.rules.items);
    free(builder.program.code.items);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    open_vocabulary();
    rf_str input = {(const char *)bytes, n_bytes};
    rf_random random = {rf_fuzz_byte(&input)};
    rf_error err = {0};
    rf_grammar *grammar =
        rf_grammar_new_within(&(rf_reply_rules){.gbnf = input, .tokenizer = tokenizer}, MAX_WORK, &err);
    assert(grammar || (err.code && strchr(err.message, ';')));

    rf_buf text = {0};
    bool names_tokens = rf_str_find(input, RF_STR("<"), 0) != RF_NOT_FOUND; /* a token may be part of a character */
    if (grammar && walk(grammar, &random, &text) && !names_tokens)
        assert(rf_utf8_valid_prefix(rf_buf_str(&text)) == text.n);
    if (grammar && !names_tokens)
        check_against_tree(grammar, input, rf_buf_str(&text), &random);
    rf_buf_free(&text);
    rf_grammar_free(grammar);
    return 0;
}
