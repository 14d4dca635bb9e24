/* operators.c: arithmetic, comparison, indexing and slicing, by Python's rules. Strings are indexed by code point. */
#include <limits.h>
#include <math.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "chat/jinja/value.h"

bool rfj_is_truthy(rfj_value v)
{
    if (rfj_is_number(v))
        return rfj_number(v) != 0;
    if (rfj_is_list(v) || v.kind == RFJ_DICT)
        return v.list.n > 0;
    if (v.kind == RFJ_STRING)
        return v.text.s.n > 0;
    return v.kind != RFJ_UNDEFINED && v.kind != RFJ_NONE;
}

static bool same_items(rfj_run *run, rfj_value a, rfj_value b)
{
    if (a.list.n != b.list.n || !rfj_descend(run))
        return false;
    bool same = true;
    for (size_t i = 0; same && i < a.list.n; i++) {
        const rfj_value *other = a.kind == RFJ_DICT ? rfj_dict_find(run, b, a.list.items[2 * i]) : &b.list.items[i];
        same = other && rfj_equal(run, a.list.items[a.kind == RFJ_DICT ? 2 * i + 1 : i], *other);
    }
    run->depth--;
    return same;
}

bool rfj_equal(rfj_run *run, rfj_value a, rfj_value b)
{
    if (!rfj_step(run, 0))
        return false;
    if (rfj_is_number(a) && rfj_is_number(b))
        return a.kind == RFJ_REAL || b.kind == RFJ_REAL ? rfj_number(a) == rfj_number(b) : a.integer == b.integer;
    if (a.kind != b.kind)
        return false;
    if (a.kind == RFJ_STRING)
        return a.text.s.n == b.text.s.n && rfj_step(run, a.text.s.n) && rf_str_equal(a.text.s, b.text.s);
    if (rfj_is_list(a) || a.kind == RFJ_DICT)
        return same_items(run, a, b);
    if (a.kind == RFJ_NAMESPACE)
        return a.scope == b.scope;
    return a.kind == RFJ_UNDEFINED || a.kind == RFJ_NONE;
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

int rfj_compare(rfj_run *run, rfj_value a, rfj_value b)
{
    if (rfj_is_number(a) && rfj_is_number(b))
        return a.kind == RFJ_REAL || b.kind == RFJ_REAL ? ORDER(rfj_number(a), rfj_number(b))
                                                        : ORDER(a.integer, b.integer);
    if (a.kind == RFJ_STRING && b.kind == RFJ_STRING) {
        size_t n = RF_MIN(a.text.s.n, b.text.s.n);
        int order = rfj_step(run, n) ? memcmp(a.text.s.p, b.text.s.p, n) : 0;
        return order ? order : ORDER(a.text.s.n, b.text.s.n);
    }
    if (a.kind != b.kind || !rfj_is_list(a))
        rfj_fail(run, "cannot compare %s with %s", rfj_kind_name(a), rfj_kind_name(b));
    if (run->failed || !rfj_descend(run))
        return 0;
    size_t i = 0, n = RF_MIN(a.list.n, b.list.n);
    while (i < n && rfj_equal(run, a.list.items[i], b.list.items[i]))
        i++;
    int order = i < n ? rfj_compare(run, a.list.items[i], b.list.items[i]) : ORDER(a.list.n, b.list.n);
    run->depth--;
    return order;
}

rfj_items rfj_iterate(rfj_run *run, rfj_value v)
{
    if (rfj_is_list(v))
        return v.list;
    rfj_value list = RFJ_UNDEFINED_VALUE;
    if (v.kind == RFJ_DICT) {
        list = rfj_collection(run, RFJ_LIST, v.list.n);
        for (size_t i = 0; i < v.list.n; i++)
            rfj_append(&list, v.list.items[2 * i]);
    } else if (v.kind == RFJ_STRING) {
        list = rfj_collection(run, RFJ_LIST, rfj_length(run, v));
        for (size_t at = 0; !run->failed && at < v.text.s.n;) {
            size_t start = at;
            rf_utf8_next(v.text.s, &at);
            rfj_append(&list, rfj_string(rfj_text_slice(v.text, start, at)));
        }
    } else if (v.kind != RFJ_UNDEFINED) {
        rfj_fail(run, "cannot loop over %s", rfj_kind_name(v));
    }
    return list.kind == RFJ_LIST ? list.list : (rfj_items){0};
}

size_t rfj_length(rfj_run *run, rfj_value v)
{
    if (v.kind == RFJ_STRING)
        return rfj_step(run, v.text.s.n * 4) ? rf_utf8_length(v.text.s) : 0;
    if (rfj_is_list(v) || v.kind == RFJ_DICT || v.kind == RFJ_LOOP)
        return v.list.n;
    if (v.kind != RFJ_UNDEFINED)
        rfj_fail(run, "%s has no length", rfj_kind_name(v));
    return 0;
}

const rfj_value *rfj_dict_find(rfj_run *run, rfj_value dict, rfj_value key)
{
    for (size_t i = 0; i < dict.list.n && !run->failed; i++)
        if (rfj_equal(run, dict.list.items[2 * i], key))
            return &dict.list.items[2 * i + 1];
    return NULL;
}

static bool contains(rfj_run *run, rfj_value whole, rfj_value part)
{
    if (whole.kind == RFJ_DICT)
        return rfj_dict_find(run, whole, part);
    if (whole.kind == RFJ_STRING) {
        if (part.kind != RFJ_STRING)
            rfj_fail(run, "cannot look for %s in a string", rfj_kind_name(part));
        return rfj_step(run, whole.text.s.n * 4) && rf_str_find(whole.text.s, part.text.s, 0) != RF_NOT_FOUND;
    }
    rfj_items list = rfj_iterate(run, whole);
    for (size_t i = 0; i < list.n && !run->failed; i++)
        if (rfj_equal(run, list.items[i], part))
            return true;
    return false;
}

static rfj_value loop_field(rfj_value loop, rf_str name)
{
    long long i = (long long)loop.index, n = (long long)loop.list.n;
    const struct {
        const char *name;
        rfj_value value;
    } fields[] = {
        {"index0", rfj_int(i)},
        {"index", rfj_int(i + 1)},
        {"first", rfj_bool(i == 0)},
        {"last", rfj_bool(i == n - 1)},
        {"length", rfj_int(n)},
        {"revindex", rfj_int(n - i)},
        {"revindex0", rfj_int(n - i - 1)},
        {"previtem", i > 0 ? loop.list.items[i - 1] : RFJ_UNDEFINED_VALUE},
        {"nextitem", i < n - 1 ? loop.list.items[i + 1] : RFJ_UNDEFINED_VALUE},
    };
    for (size_t f = 0; f < RF_COUNT(fields); f++)
        if (rf_str_is(name, fields[f].name))
            return fields[f].value;
    return RFJ_UNDEFINED_VALUE;
}

/* The characters [start, end), which must be within the text. */
static rfj_value substring(rfj_text text, long long start, long long end)
{
    size_t at = 0, from = 0;
    for (long long i = 0; i < end; i++) {
        rf_utf8_next(text.s, &at);
        if (i < start)
            from = at;
    }
    return rfj_string(rfj_text_slice(text, from, at));
}

static rfj_value fail_undefined(rfj_run *run, rfj_value v)
{
    return rfj_fail(run, "'%.*s' is undefined", RF_STR_ARG(v.name));
}

rfj_value rfj_subscript(rfj_run *run, rfj_value v, rfj_value key)
{
    if (v.kind == RFJ_UNDEFINED)
        return fail_undefined(run, v);
    const rfj_value *found = v.kind == RFJ_DICT ? rfj_dict_find(run, v, key) : NULL;
    if (found)
        return *found;
    if (key.kind == RFJ_STRING && v.kind == RFJ_NAMESPACE)
        return rfj_scope_get(run, v.scope, key.text.s);
    if (key.kind == RFJ_STRING && v.kind == RFJ_LOOP)
        return loop_field(v, key.text.s);
    if ((key.kind == RFJ_INT || key.kind == RFJ_BOOL) && (rfj_is_list(v) || v.kind == RFJ_STRING)) {
        long long n = (long long)rfj_length(run, v), i = key.integer < 0 ? key.integer + n : key.integer;
        if (i >= 0 && i < n)
            return v.kind == RFJ_STRING ? substring(v.text, i, i + 1) : v.list.items[i];
    }
    return (rfj_value){.kind = RFJ_UNDEFINED, .name = key.kind == RFJ_STRING ? key.text.s : RF_STR("the item")};
}

static long long slice_bound(rfj_run *run, rfj_value bound, long long n, bool backwards, long long absent)
{
    if (bound.kind == RFJ_NONE)
        return absent;
    if (bound.kind != RFJ_INT && bound.kind != RFJ_BOOL) {
        rfj_fail(run, "cannot slice at %s", rfj_kind_name(bound));
        return 0;
    }
    long long i = bound.integer < 0 ? bound.integer + n : bound.integer;
    return RF_MAX(-(long long)backwards, RF_MIN(i, n - backwards));
}

static rfj_value join_texts(rfj_run *run, rfj_items strings, long long n_times)
{
    rfj_builder out = {0};
    for (long long time = 0; time < n_times && rfj_step(run, 0); time++)
        for (size_t i = 0; i < strings.n; i++)
            rfj_put(run, &out, rfj_print(run, strings.items[i]));
    return rfj_finish(run, &out);
}

rfj_value rfj_slice(rfj_run *run, rfj_value v, rfj_value start, rfj_value stop, rfj_value step)
{
    if (!rfj_is_list(v) && v.kind != RFJ_STRING)
        return rfj_fail(run, "cannot slice %s", rfj_kind_name(v));
    if (step.kind != RFJ_NONE && (step.kind != RFJ_INT || step.integer == 0))
        return rfj_fail(run, "a slice's step must be an integer other than 0");
    long long n = (long long)rfj_length(run, v);
    long long stride = step.kind == RFJ_NONE ? 1 : RF_MAX(-n - 1, RF_MIN(step.integer, n + 1));
    long long from = slice_bound(run, start, n, stride < 0, stride < 0 ? n - 1 : 0);
    long long to = slice_bound(run, stop, n, stride < 0, stride < 0 ? -1 : n);
    if (stride == 1 && v.kind == RFJ_STRING)
        return substring(v.text, from, RF_MAX(from, to));
    if (stride == 1 && from < to)
        return (rfj_value){.kind = v.kind, .list = {v.list.items + from, to - from}};

    rfj_items all = rfj_iterate(run, v);
    rfj_value picked = rfj_collection(run, v.kind == RFJ_TUPLE ? RFJ_TUPLE : RFJ_LIST, all.n);
    for (long long i = from; (size_t)i < all.n && (stride < 0 ? i > to : i < to); i += stride)
        rfj_append(&picked, all.items[i]);
    return v.kind == RFJ_STRING ? join_texts(run, picked.list, 1) : picked;
}

static rfj_value real_arithmetic(rfj_operator op, double a, double b)
{
    switch (op) {
    case RFJ_ADD:
        return rfj_real(a + b);
    case RFJ_SUBTRACT:
        return rfj_real(a - b);
    case RFJ_MULTIPLY:
        return rfj_real(a * b);
    case RFJ_DIVIDE:
        return rfj_real(a / b);
    case RFJ_FLOOR_DIVIDE:
        return rfj_real(floor(a / b));
    case RFJ_MODULO:
        return rfj_real(a - b * floor(a / b));
    default:
        return rfj_real(pow(a, b));
    }
}

static rfj_value integer_arithmetic(rfj_run *run, rfj_operator op, long long a, long long b)
{
    long long result = 1;
    bool overflows = false;
    if (op == RFJ_ADD) {
        overflows = __builtin_add_overflow(a, b, &result);
    } else if (op == RFJ_SUBTRACT) {
        overflows = __builtin_sub_overflow(a, b, &result);
    } else if (op == RFJ_MULTIPLY) {
        overflows = __builtin_mul_overflow(a, b, &result);
    } else if (op == RFJ_POWER) {
        for (; b > 0 && !overflows && rfj_step(run, 0); b--)
            overflows = __builtin_mul_overflow(result, a, &result);
    } else if (b == 0 || (a == LLONG_MIN && b == -1)) {
        overflows = true;
    } else {
        /* C's division rounds toward zero, and Python's rounds down. */
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        if (op == RFJ_MODULO)
            result = rounded_up ? a % b + b : a % b;
        else
            result = rounded_up ? a / b - 1 : a / b;
    }
    return overflows ? rfj_fail(run, "an integer is too large") : rfj_int(result);
}

static rfj_value join_lists(rfj_run *run, rfj_value a, rfj_items b, long long n_times)
{
    size_t capacity;
    if (__builtin_mul_overflow(a.list.n + b.n, RF_MAX(n_times, 0), &capacity))
        capacity = SIZE_MAX;
    rfj_value joined = rfj_collection(run, a.kind, capacity);
    while (joined.list.items && joined.list.n < capacity)
        for (size_t i = 0; i < a.list.n + b.n; i++)
            rfj_append(&joined, i < a.list.n ? a.list.items[i] : b.items[i - a.list.n]);
    return joined;
}

static rfj_value arithmetic(rfj_run *run, rfj_operator op, rfj_value a, rfj_value b)
{
    if (rfj_is_number(a) && rfj_is_number(b)) {
        if (rfj_number(b) == 0 && (op == RFJ_DIVIDE || op == RFJ_FLOOR_DIVIDE || op == RFJ_MODULO))
            return rfj_fail(run, "division by zero");
        if (a.kind == RFJ_REAL || b.kind == RFJ_REAL || op == RFJ_DIVIDE || (op == RFJ_POWER && b.integer < 0))
            return real_arithmetic(op, rfj_number(a), rfj_number(b));
        return integer_arithmetic(run, op, a.integer, b.integer);
    }
    if (op == RFJ_ADD && a.kind == b.kind && a.kind == RFJ_STRING)
        return rfj_binary_op(run, RFJ_CONCATENATE, a, b);
    if (op == RFJ_ADD && a.kind == b.kind && rfj_is_list(a))
        return join_lists(run, a, b.list, 1);
    if (op == RFJ_MULTIPLY && a.kind == RFJ_INT)
        return arithmetic(run, op, b, a);
    if (op == RFJ_MULTIPLY && b.kind == RFJ_INT && a.kind == RFJ_STRING)
        return join_texts(run, (rfj_items){&a, 1}, b.integer);
    if (op == RFJ_MULTIPLY && b.kind == RFJ_INT && rfj_is_list(a))
        return join_lists(run, a, (rfj_items){0}, b.integer);
    if (a.kind == RFJ_UNDEFINED || b.kind == RFJ_UNDEFINED)
        return fail_undefined(run, a.kind == RFJ_UNDEFINED ? a : b);
    return rfj_fail(run, "cannot do arithmetic on %s and %s", rfj_kind_name(a), rfj_kind_name(b));
}

rfj_value rfj_binary_op(rfj_run *run, rfj_operator op, rfj_value a, rfj_value b)
{
    switch (op) {
    case RFJ_CONCATENATE:
        return join_texts(run, (rfj_items){(rfj_value[]){a, b}, 2}, 1);
    case RFJ_EQUAL:
        return rfj_bool(rfj_equal(run, a, b));
    case RFJ_NOT_EQUAL:
        return rfj_bool(!rfj_equal(run, a, b));
    case RFJ_LESS:
        return rfj_bool(rfj_compare(run, a, b) < 0);
    case RFJ_LESS_EQUAL:
        return rfj_bool(rfj_compare(run, a, b) <= 0);
    case RFJ_GREATER:
        return rfj_bool(rfj_compare(run, a, b) > 0);
    case RFJ_GREATER_EQUAL:
        return rfj_bool(rfj_compare(run, a, b) >= 0);
    case RFJ_IN:
        return rfj_bool(contains(run, b, a));
    default:
        return arithmetic(run, op, a, b);
    }
}
