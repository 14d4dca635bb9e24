/* json_mutator.h: for targets whose input holds JSON objects. Changing bytes nearly always breaks the syntax, so most
 * mutations change the value of one object instead. */
#pragma once

#include "base/json.h"
#include "base/macros.h"
#include "base/random.h"

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t n_bytes, size_t max_bytes);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t n_bytes, size_t max_bytes, unsigned seed);

/* A member of an object, or an item of an array. */
typedef struct {
    json_t *parent, *value;
    const char *key;
    size_t index;
} json_place;

static size_t below(rf_random *random, size_t n)
{
    return n ? rf_random_next(random) % n : 0;
}

/* Picks one of the places within `parent`, each with the same chance. */
static void pick_place(json_t *parent, rf_random *random, size_t *n_seen, json_place *picked)
{
    void *member = json_object_iter(parent);
    for (size_t i = 0; member || i < json_array_size(parent); i++) {
        json_t *value = member ? json_object_iter_value(member) : json_array_get(parent, i);
        if (!below(random, ++*n_seen))
            *picked = (json_place){parent, value, json_object_iter_key(member), i};
        pick_place(value, random, n_seen, picked);
        member = json_object_iter_next(parent, member);
    }
}

static json_t *odd_value(rf_random *random)
{
    static const char odd[] = "[null, true, false, -1, 0, 1, 2, 128, 2.5, 1e308, 1e-308, 536870910, 2147483647,"
                              "9223372036854775807, \"\", \" \", \"a\\u0000b\", \"{\", [], [null], [[]], [\"a\"], {}]";
    json_t *all = json_loads(odd, JSON_ALLOW_NUL, NULL);
    json_t *value = json_incref(json_array_get(all, below(random, json_array_size(all))));
    json_decref(all);
    return value;
}

static json_t *mutated_string(const json_t *string)
{
    uint8_t bytes[512];
    size_t n = RF_MIN(json_string_length(string), sizeof bytes);
    memcpy(bytes, json_string_value(string), n);
    n = LLVMFuzzerMutate(bytes, n, sizeof bytes);
    return rf_json_string((rf_str){(const char *)bytes, n});
}

static void mutate_json(json_t *root, rf_random *random)
{
    enum { REMOVE, INSERT, COPY, ODD, EDIT, N_WAYS };
    json_place to = {0}, from = {0};
    pick_place(root, random, &(size_t){0}, &to);
    pick_place(root, random, &(size_t){0}, &from);
    if (!to.parent || !from.parent)
        return;
    size_t way = below(random, N_WAYS);
    json_t *value = way == REMOVE                             ? NULL
                    : way == EDIT && json_is_string(to.value) ? mutated_string(to.value)
                    : way >= ODD                              ? odd_value(random)
                                                              : json_deep_copy(from.value);
    if (way == REMOVE)
        to.key ? json_object_del(to.parent, to.key) : json_array_remove(to.parent, to.index);
    else if (to.key)
        json_object_set_new(to.parent, way == INSERT && from.key ? from.key : to.key, value);
    else
        (way == INSERT ? json_array_insert_new : json_array_set_new)(to.parent, to.index, value);
}

size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t n_bytes, size_t max_bytes, unsigned seed)
{
    rf_random random = {seed};
    rf_str input = {(const char *)bytes, n_bytes};
    size_t start = rf_str_find(input, RF_STR("{"), below(&random, 2) * below(&random, n_bytes));
    json_error_t end;
    json_t *root = start == RF_NOT_FOUND || !below(&random, 4)
                       ? NULL
                       : json_loadb(input.p + start, n_bytes - start, JSON_ALLOW_NUL | JSON_DISABLE_EOF_CHECK, &end);
    if (!root)
        return LLVMFuzzerMutate(bytes, n_bytes, max_bytes);
    mutate_json(root, &random);
    rf_buf rest = {0};
    rf_json_dump(&rest, root);
    rf_buf_put(&rest, rf_str_from(input, start + end.position));
    if (start + rest.n <= max_bytes) {
        memcpy(bytes + start, rf_buf_str(&rest).p, rest.n);
        n_bytes = start + rest.n;
    }
    rf_buf_free(&rest);
    json_decref(root);
    return n_bytes;
}
