#include "plan/selection_store.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/log.h"
#include "os/json_file.h"
#include "os/thread.h"

enum {
    VERSION = 1,
    MAX_IN_MEMORY = 256,
    MAX_ON_DISK = 4096,
    /* A selection is tiny, and the cache blocks of its conversation are useless without it, so it outlasts them. */
    PRIORITY_BONUS_MS = 2 * 3600000,
};

/* The first record for some messages is stored under their hash. A request with the same messages and other options
 * gets a record under a hash of both, and marks the first as ambiguous. */
typedef struct {
    rf_selection selection;
    uint64_t options_hash;
    uint64_t defaults_hash; /* 0 if the file does not say */
    bool is_ambiguous;
} record;

typedef struct {
    uint64_t key, last_use;
    record record;
} entry;

struct rf_selection_store {
    const rf_plan_config *config;
    uint64_t fingerprint;
    rf_path folder; /* empty if nothing is stored on disk */

    pthread_mutex_t lock; /* guards the fields below */
    rf_disk_budget budget;
    uint64_t n_uses, n_saves;
    bool is_failing; /* the last write failed, and a warning has been logged */
    entry entries[MAX_IN_MEMORY];
};

static void warn_of_memory(void)
{
    rf_warn("out of memory, so a compressed conversation may be scored again");
}

/* On failure `to` is left empty. */
static bool copy_selection(rf_selection *to, const rf_selection *from)
{
    rf_error ignored;
    rf_passages passages = to->passages;
    passages.n = 0;
    bool ok = rf_passages_append(&passages, &from->passages, &ignored);
    if (!ok) {
        warn_of_memory();
        passages.n = 0;
    }
    *to = ok ? *from : (rf_selection){0};
    to->passages = passages;
    return ok;
}

static bool copy_record(record *to, const record *from)
{
    rf_selection selection = to->selection;
    *to = *from;
    to->selection = selection;
    return copy_selection(&to->selection, &from->selection);
}

/* Hashes. They name and fill stored files, so none of them may change, and nor may the numbers of the roles. */

/* keys[i] identifies the first i + 1 messages. Reasoning is left out, because clients drop it. */
static uint64_t *hash_messages(const rf_selection_store *store, const rf_request *request)
{
    rf_error ignored;
    uint64_t *keys = rf_alloc(request->chat.n_messages, sizeof *keys, &ignored);
    if (!keys) {
        warn_of_memory();
        return NULL;
    }
    uint64_t hash = store->fingerprint;
    for (int i = 0; i < request->chat.n_messages; i++) {
        const rf_message *message = &request->chat.messages[i];
        hash = XXH3_64bits_withSeed(message->content.p, message->content.n, hash + message->role);
        for (int k = 0; k < message->n_images; k++)
            hash = XXH3_64bits_withSeed(message->images[k].image.hash, RF_IMAGE_HASH_BYTES, hash);
        keys[i] = rf_tenant_hash(request->tenant, hash);
    }
    return keys;
}

/* The options in force: the request's, or else the server's. */
static uint64_t hash_options(const rf_selection_store *store, const rf_request *request)
{
    const rf_compress_options *options = &request->compress;
    rf_compress_mode mode = options->mode != RF_COMPRESS_DEFAULT ? options->mode : store->config->mode;
    double keep = options->keep ? options->keep : store->config->keep;
    uint64_t hash = XXH3_64bits_withSeed(&keep, sizeof keep, mode == RF_COMPRESS_ON);
    hash = XXH3_64bits_withSeed(options->query.p, options->query.n, hash);
    for (int i = 0; i < options->n_pins; i++)
        hash = XXH3_64bits_withSeed(options->pins[i].p, options->pins[i].n, hash);
    return hash;
}

static uint64_t hash_defaults(const rf_plan_config *config)
{
    rf_str curve = rf_cstr(config->curve);
    return XXH3_64bits_withSeed(curve.p, curve.n, XXH3_64bits(&config->keep, sizeof config->keep));
}

static uint64_t key_with_options(rf_tenant tenant, uint64_t key, uint64_t options_hash)
{
    return rf_tenant_hash(tenant, XXH3_64bits_withSeed(&options_hash, sizeof options_hash, key));
}

static uint64_t checksum(const record *r, uint64_t key)
{
    uint64_t sum = key + r->options_hash + r->selection.n_messages;
    for (size_t i = 0; i < r->selection.passages.n; i++) {
        rf_passage p = r->selection.passages.items[i];
        uint64_t fields[] = {p.message, p.span.start, p.span.end, p.host};
        sum = XXH3_64bits_withSeed(fields, sizeof fields, sum) + p.marks_log;
    }
    return sum;
}

/* Records on disk */

typedef struct {
    char digits[17];
} hex;

static hex to_hex(uint64_t value)
{
    hex h;
    snprintf(h.digits, sizeof h.digits, "%016" PRIx64, value);
    return h;
}

static bool path_of(rf_path *path, const rf_selection_store *store, uint64_t key, rf_error *err)
{
    return rf_path_format(path, err, "%s/%s.json", store->folder.text, to_hex(key).digits);
}

static bool parse_record(record *r, json_t *root, uint64_t key, rf_error *err)
{
    rf_selection *selection = &r->selection;
    const char *options_hash, *check, *defaults_hash = "0";
    int is_ambiguous = false;
    json_t *passages;
    if (!rf_record_unpack(root, err, "{s:i, s:F, s:s, s:o, s:s, s?s, s?b}", "messages", &selection->n_messages, "keep",
                          &selection->keep, "wish", &options_hash, "passages", &passages, "check", &check, "defaults",
                          &defaults_hash, "ambiguous", &is_ambiguous))
        return false;
    r->options_hash = strtoull(options_hash, NULL, 16);
    r->defaults_hash = strtoull(defaults_hash, NULL, 16);
    r->is_ambiguous = is_ambiguous;
    selection->passages.n = 0;
    for (size_t i = 0; i < json_array_size(passages); i++) {
        rf_passage p = {0};
        json_int_t start = 0, end = 0;
        json_t *fields = json_array_get(passages, i);
        json_unpack(fields, "[iIIi]", &p.message, &start, &end, &p.host);
        p.marks_log = json_is_true(json_array_get(fields, 4));
        p.span = (rf_span){start, end};
        if (!rf_array_push(&selection->passages, p, err))
            return false;
    }
    if (strtoull(check, NULL, 16) != checksum(r, key))
        return rf_record_fail_damaged(err);
    return true;
}

/* NULL when out of memory. */
static json_t *record_json(const record *r, uint64_t key)
{
    const rf_selection *selection = &r->selection;
    json_t *passages = json_array();
    for (size_t i = 0; i < selection->passages.n; i++) {
        rf_passage p = selection->passages.items[i];
        json_t *passage = json_pack("[iIIi]", p.message, (json_int_t)p.span.start, (json_int_t)p.span.end, p.host);
        if (p.marks_log)
            passage = rf_json_push(passage, json_true());
        passages = rf_json_push(passages, passage);
    }
    return json_pack("{s:i, s:f, s:s, s:o, s:s, s:s, s:b}", "messages", selection->n_messages, "keep", selection->keep,
                     "wish", to_hex(r->options_hash).digits, "passages", passages, "check",
                     to_hex(checksum(r, key)).digits, "defaults", to_hex(r->defaults_hash).digits, "ambiguous",
                     r->is_ambiguous);
}

static rf_priority priority_now(void)
{
    return rf_priority_now() + PRIORITY_BONUS_MS;
}

static bool load_record(const rf_selection_store *store, uint64_t key, record *r)
{
    rf_error err;
    rf_path path;
    if (!store->folder.text[0] || !path_of(&path, store, key, &err))
        return false;
    json_t *root = rf_record_read(path.text, VERSION, &err);
    bool ok = root && parse_record(r, root, key, &err);
    json_decref(root);
    if (!ok && err.code)
        rf_warn("ignoring %s: %s", path.text, err.message);
    /* Release 0.1 also stored each selection under the document alone, with no options, for any chat to inherit. */
    return ok && r->options_hash != 0;
}

static void touch_record(const rf_selection_store *store, uint64_t key)
{
    rf_error ignored;
    rf_path path;
    if (store->folder.text[0] && path_of(&path, store, key, &ignored))
        rf_prompts_set_priority(path.text, priority_now());
}

static void save_record(rf_selection_store *store, uint64_t key, const record *r)
{
    json_t *fields = record_json(r, key);
    rf_stored_file file = {.priority = priority_now()};
    file.n_bytes = json_dumpb(fields, NULL, 0, JSON_COMPACT) + sizeof "\"version\":1,\n";
    if (!rf_disk_budget_reserve(&store->budget, &file)) {
        json_decref(fields);
        return;
    }
    rf_error err;
    rf_path path;
    path_of(&path, store, key, &err); /* rf_selection_store_new has checked that it fits */
    bool ok = rf_record_write(path.text, VERSION, fields, &err);
    if (ok)
        touch_record(store, key);
    else if (!store->is_failing)
        rf_warn("compressed conversations will be scored again after a restart: %s", err.message);
    store->is_failing = !ok;
    if (store->n_saves++ % MAX_IN_MEMORY == 0)
        rf_disk_budget_limit_count(&store->budget, RF_STORED_SELECTION, MAX_ON_DISK);
}

/* Records in memory, in front of those on disk */

/* The entry with this key, or else the least recently used. */
static entry *entry_for(rf_selection_store *store, uint64_t key)
{
    entry *oldest = store->entries;
    for (entry *e = store->entries; e < store->entries + MAX_IN_MEMORY; e++) {
        if (e->key == key)
            return e;
        if (e->last_use < oldest->last_use)
            oldest = e;
    }
    return oldest;
}

static void cache_record(rf_selection_store *store, uint64_t key, const record *r)
{
    entry *e = entry_for(store, key);
    e->key = copy_record(&e->record, r) ? key : 0;
    e->last_use = ++store->n_uses;
}

static bool get_record(rf_selection_store *store, uint64_t key, record *r)
{
    const entry *e = entry_for(store, key);
    bool found = e->key == key ? copy_record(r, &e->record) : load_record(store, key, r);
    if (found) {
        cache_record(store, key, r);
        touch_record(store, key);
    }
    return found;
}

static void put_record(rf_selection_store *store, uint64_t key, const record *r)
{
    cache_record(store, key, r);
    if (store->folder.text[0])
        save_record(store, key, r);
}

/* Which requests are the same conversation */

typedef enum { UNRELATED, RETRY, FOLLOW_UP } relation;

/* How the chat relates to an earlier request that had its first `n_earlier` messages. */
static relation relate(const rf_chat *chat, int n_earlier)
{
    if (n_earlier == chat->n_messages)
        return RETRY;
    if (chat->messages[n_earlier].role != RF_ASSISTANT)
        return UNRELATED;
    return n_earlier + 1 == chat->n_messages ? RETRY : FOLLOW_UP; /* a last assistant message only starts the reply */
}

/* Whether the selection was cut to the ratio that the request asks for. If it names none, the server's must be
 * unchanged. */
static bool has_same_keep(const rf_selection_store *store, const rf_request *request, const record *r)
{
    if (request->compress.keep)
        return fabs(request->compress.keep - r->selection.keep) < 1e-9; /* a stored ratio has lost its last digits */
    return !r->defaults_hash || r->defaults_hash == hash_defaults(store->config);
}

static bool find_record(rf_selection_store *store, const rf_request *request, uint64_t key, relation kind, record *r)
{
    uint64_t options_hash = hash_options(store, request);
    if (get_record(store, key_with_options(request->tenant, key, options_hash), r))
        return has_same_keep(store, request, r);
    if (!get_record(store, key, r) || !has_same_keep(store, request, r))
        return false;
    return r->options_hash == options_hash || (kind == FOLLOW_UP && !r->is_ambiguous);
}

void rf_selection_store_find(rf_selection_store *store, const rf_request *request, rf_selection *selection)
{
    const rf_chat *chat = &request->chat;
    uint64_t *keys = hash_messages(store, request);
    record r = {0};
    relation found = UNRELATED;
    pthread_mutex_lock(&store->lock);
    for (int n = chat->n_messages; keys && n > 0 && found == UNRELATED; n--) {
        relation kind = relate(chat, n);
        if (kind != UNRELATED && find_record(store, request, keys[n - 1], kind, &r))
            found = kind;
    }
    pthread_mutex_unlock(&store->lock);

    if (found == UNRELATED || !rf_selection_suits(&r.selection, chat))
        copy_selection(selection, &(rf_selection){0});
    else if (copy_selection(selection, &r.selection) && found == RETRY)
        selection->n_messages = chat->n_messages;
    free(r.selection.passages.items);
    free(keys);
}

/* The messages that the next turn will repeat. A last assistant message will come back longer, with the reply. */
static int count_repeated_messages(const rf_chat *chat, const rf_selection *selection)
{
    int last = chat->n_messages - 1;
    const rf_passages *passages = &selection->passages;
    bool is_last_cut = passages->n && passages->items[passages->n - 1].host == last;
    bool starts_reply = last > 0 && chat->messages[last].role == RF_ASSISTANT && !is_last_cut;
    return starts_reply ? last : chat->n_messages;
}

void rf_selection_store_put(rf_selection_store *store, const rf_request *request, const rf_selection *selection)
{
    uint64_t *keys = request->chat.n_messages ? hash_messages(store, request) : NULL;
    if (!keys)
        return;
    record added = {*selection, hash_options(store, request), .defaults_hash = hash_defaults(store->config)};
    added.selection.n_messages = count_repeated_messages(&request->chat, selection);
    uint64_t key = keys[added.selection.n_messages - 1];
    free(keys);

    record first = {0};
    pthread_mutex_lock(&store->lock);
    if (!get_record(store, key, &first) || first.options_hash == added.options_hash) {
        added.is_ambiguous = first.is_ambiguous;
        put_record(store, key, &added);
    } else {
        first.is_ambiguous = true;
        put_record(store, key, &first);
        put_record(store, key_with_options(request->tenant, key, added.options_hash), &added);
    }
    pthread_mutex_unlock(&store->lock);
    free(first.selection.passages.items);
}

rf_selection_store *rf_selection_store_new(const rf_plan_config *config, const rf_disk_config *disk,
                                           uint64_t fingerprint, rf_error *err)
{
    rf_selection_store *store = rf_alloc(1, sizeof *store, err);
    if (!store)
        return NULL;
    store->config = config;
    store->fingerprint = fingerprint;
    pthread_mutex_init(&store->lock, NULL);
    if (!disk)
        return store;

    rf_path longest;
    if (!rf_prompts_subfolder(&store->folder, disk->cache_dir, RF_STORED_SELECTION, err) ||
        !path_of(&longest, store, 0, err)) {
        rf_selection_store_free(store);
        return NULL;
    }
    store->budget.config = *disk;
    rf_disk_budget_enforce(&store->budget);
    return store;
}

void rf_selection_store_free(rf_selection_store *store)
{
    if (!store)
        return;
    for (int i = 0; i < MAX_IN_MEMORY; i++)
        free(store->entries[i].record.selection.passages.items);
    pthread_mutex_destroy(&store->lock);
    free(store);
}
