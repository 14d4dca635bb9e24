#include "chat/grammar/unique.h"

enum { EMPTY_ITEM = 1 }; /* the root of the trie, which is interned first */

void rfg_unique_free(rfg_unique *unique)
{
    rfg_interner_free(&unique->trie);
    rfg_interner_free(&unique->lists);
    free(unique->nodes.items);
}

/* On failure: 0, with `err` set. */
static uint32_t child_of(rfg_unique *unique, uint32_t parent, uint8_t byte, rf_error *err)
{
    if (!rf_array_reserve(&unique->nodes, 1, err))
        return 0;
    uint32_t node = rfg_intern(&unique->trie, (uint32_t[]){parent, byte}, 2, err);
    if (node > unique->nodes.n)
        unique->nodes.items[unique->nodes.n++] = (rfg_unique_node){0};
    return node;
}

/* Marks the items of `list` in place of those of the level's last list. Only the items that the two do not share are
 * visited, which is one as an array grows. A list has a higher number than its rest. */
static void mark_items(rfg_unique *unique, uint32_t level, uint32_t list)
{
    uint32_t from = unique->marked_lists[level], to = list;
    while (from != to) {
        uint32_t *later = from > to ? &from : &to;
        const uint32_t *row = rfg_row(&unique->lists, *later, NULL);
        unique->nodes.items[row[0] - 1].in_lists ^= 1 << level; /* an item that is in both flips twice */
        *later = row[1];
    }
    unique->marked_lists[level] = list;
}

static bool complete_item(rfg_unique *unique, rfg_unique_container *container, uint32_t level, rf_error *err)
{
    if (container->item <= EMPTY_ITEM)
        return true;
    mark_items(unique, level, container->earlier);
    if (unique->nodes.items[container->item - 1].in_lists >> level & 1)
        return false;
    for (uint32_t node = container->item; node; node = rfg_row(&unique->trie, node, NULL)[0])
        unique->nodes.items[node - 1].begins_item = true;
    container->earlier = rfg_intern(&unique->lists, (uint32_t[]){container->item, container->earlier}, 2, err);
    return container->earlier != 0;
}

static bool append_to_items(rfg_unique *unique, rfg_unique_container *open, uint32_t n, uint8_t byte, rf_error *err)
{
    for (uint32_t i = 0; i < n; i++) {
        if (!open[i].item)
            continue;
        open[i].item = child_of(unique, open[i].item, byte, err);
        if (!open[i].item)
            return false;
    }
    return true;
}

/* Reads a byte inside at least one open container. */
static bool follow(rfg_unique *unique, rfg_unique_state *s, uint8_t byte, rf_error *err)
{
    if (s->in_string || byte == '"') {
        if (byte == '"' && !s->is_escaped)
            s->in_string = !s->in_string;
        s->is_escaped = byte == '\\' && !s->is_escaped;
        return append_to_items(unique, s->open, s->n_open, byte, err);
    }
    if (rf_is_space((char)byte))
        return true;

    rfg_unique_container *innermost = &s->open[s->n_open - 1];
    bool closes = byte == ']' || byte == '}';
    bool ends_item = s->depth == innermost->depth && (closes || byte == ',' || byte == ':');
    s->depth += byte == '[' || byte == '{';
    s->depth -= closes;
    if (!append_to_items(unique, s->open, s->n_open - ends_item, byte, err))
        return false;
    if (!ends_item)
        return true;
    if (!complete_item(unique, innermost, s->n_open - 1, err))
        return false;
    innermost->item = byte == ',' ? EMPTY_ITEM : 0;
    s->n_open -= closes;
    return true;
}

bool rfg_unique_read(rfg_unique *unique, rfg_unique_state *s, uint8_t byte, bool opens, rf_error *err)
{
    if (s->n_open && !follow(unique, s, byte, err))
        return false;
    if (!opens)
        return true;
    if (s->n_open == RFG_MAX_UNIQUE_DEPTH || !child_of(unique, 0, 0, err))
        return false;
    if (s->n_open == 0)
        s->depth = 1;
    s->open[s->n_open++] = (rfg_unique_container){.depth = s->depth, .item = EMPTY_ITEM};
    return true;
}

bool rfg_unique_may_repeat(const rfg_unique *unique, const rfg_unique_state *s)
{
    for (uint32_t i = 0; i < s->n_open; i++)
        if (s->open[i].earlier && s->open[i].item && unique->nodes.items[s->open[i].item - 1].begins_item)
            return true;
    return false;
}
