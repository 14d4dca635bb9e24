/* unique.h: keeps the items of an array, or the keys of an object, distinct. No context-free grammar can do that, so
 * this follows the JSON text beside the matcher.
 *
 * Items are compared as text, without white space. The compiler therefore allows only one spelling of each: see
 * rfg_constraint's `is_canonical`. */
#pragma once

#include "chat/grammar/intern.h"

enum { RFG_MAX_UNIQUE_DEPTH = 8 };

/* An open array or object whose items or keys must be distinct. */
typedef struct {
    uint32_t depth;   /* of brackets, just inside it */
    uint32_t item;    /* the current item's text so far, as a node of the trie; 0 in an object's value */
    uint32_t earlier; /* the list of its complete items, or 0 */
} rfg_unique_container;

/* A plain value. {0} is outside any such container, where nothing is followed. */
typedef struct {
    uint32_t depth, in_string, is_escaped, n_open;
    rfg_unique_container open[RFG_MAX_UNIQUE_DEPTH];
} rfg_unique_state;

typedef struct {
    bool begins_item; /* its text begins some complete item */
    uint8_t in_lists; /* bit i: its text is an item of marked_lists[i] */
} rfg_unique_node;

/* The tables that states refer to. Start from {0}. */
typedef struct {
    rfg_interner trie;                           /* a node is (parent, byte) */
    rfg_interner lists;                          /* a list is (item, rest) */
    RF_ARRAY(rfg_unique_node) nodes;             /* [node - 1] */
    uint32_t marked_lists[RFG_MAX_UNIQUE_DEPTH]; /* the last that was searched, for each level of containers */
} rfg_unique;

void rfg_unique_free(rfg_unique *unique);

/* Advances `state` by a byte. `opens` says that it is the opening bracket of such a container. Returns false if the
 * byte completes a duplicate or nests too deeply, or if memory ran out, which sets `err`. */
bool rfg_unique_read(rfg_unique *unique, rfg_unique_state *state, uint8_t byte, bool opens, rf_error *err);

/* False if every open item is sure to be new, however it goes on. */
bool rfg_unique_may_repeat(const rfg_unique *unique, const rfg_unique_state *state);
