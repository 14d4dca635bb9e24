/* kv_pool.h: how sequence.c takes pages and slots from their pool. */
#pragma once

#include "model/sequence.h"

/* The pool must have a free page. */
int32_t rf_kv_pool_take_page(rf_kv_pool *kv_pool);

/* Empties an entry of a page table. */
void rf_kv_pool_release_page(rf_kv_pool *kv_pool, int32_t *page);

/* Adds a sequence to the pool, with a slot if the layout needs one. That must be free, and is not initialised. Both
 * calls may move other sequences' pages or states. */
void rf_kv_pool_add_seq(rf_kv_pool *kv_pool, rf_seq *seq);
void rf_kv_pool_remove_seq(rf_kv_pool *kv_pool, rf_seq *seq);

void rf_kv_pool_copy_page(const rf_kv_pool *kv_pool, int32_t to, int32_t from);
void rf_kv_pool_copy_slot(const rf_kv_pool *kv_pool, int to, int from);

/* The addresses of one stage's parts. */
char *rf_kv_pool_page(const rf_kv_pool *kv_pool, int stage, int32_t page);
char *rf_kv_pool_slot(const rf_kv_pool *kv_pool, int stage, int slot);
