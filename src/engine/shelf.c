#include "engine/shelf.h"

#include "base/macros.h"
#include "base/thread.h"

#define BACKLOG_BYTES (64 * RF_MIB)

enum { N_BUCKETS = 1 << 12 };

/* A slab with its bytes. It lives for as long as it has a destination. */
typedef struct parcel {
    struct parcel *next_in_bucket, *next_to_write;
    rf_slab slab;
    rf_rank rank;
    void *bytes;
    size_t n_bytes;
    rf_destination to;
} parcel;

struct rf_shelf {
    size_t budget_bytes;
    rf_disk *disk;

    rf_worker writer; /* runs if there is a disk. Its lock guards the rest, and the parcels apart from their bytes. */
    size_t kept_bytes, backlog_bytes; /* each parcel counts in one of them */
    parcel *first_to_write, *last_to_write;
    parcel *buckets[N_BUCKETS];
};

/* The link that points to the slab, or the NULL that ends its bucket. */
static parcel **find(rf_shelf *shelf, const rf_slab *slab)
{
    parcel **link = &shelf->buckets[(slab->key[0] << 8 | slab->key[1]) % N_BUCKETS];
    while (*link && !rf_slab_equal(&(*link)->slab, slab))
        link = &(*link)->next_in_bucket;
    return link;
}

/* Frees the parcel and returns its bytes. */
static void *take_out(rf_shelf *shelf, parcel *item)
{
    void *bytes = item->bytes;
    *find(shelf, &item->slab) = item->next_in_bucket;
    *(item->to.keep ? &shelf->kept_bytes : &shelf->backlog_bytes) -= item->n_bytes;
    free(item);
    return bytes;
}

static void *write_parcels(void *context)
{
    rf_shelf *shelf = context;
    rf_worker_lock(&shelf->writer);
    while (shelf->first_to_write || !shelf->writer.closing) {
        parcel *item = shelf->first_to_write;
        if (!item) {
            rf_worker_wait(&shelf->writer, INFINITY);
            continue;
        }
        rf_rank rank = item->rank;
        rf_worker_unlock(&shelf->writer);
        rf_disk_write(shelf->disk, &item->slab, rank, item->bytes, item->n_bytes);
        rf_worker_lock(&shelf->writer);
        if (item->rank != rank)
            rf_disk_set_rank(shelf->disk, &item->slab, item->rank);
        shelf->first_to_write = item->next_to_write;
        item->to.write = false;
        rf_worker_wake(&shelf->writer);
        if (!item->to.keep) {
            void *bytes = take_out(shelf, item);
            rf_worker_unlock(&shelf->writer); /* unmapping a state takes milliseconds */
            free(bytes);
            rf_worker_lock(&shelf->writer);
        }
    }
    rf_worker_unlock(&shelf->writer);
    return NULL;
}

rf_shelf *rf_shelf_new(size_t budget_bytes, rf_disk *disk, rf_error *err)
{
    rf_shelf *shelf = rf_alloc(1, sizeof *shelf, err);
    if (!shelf)
        return NULL;
    shelf->budget_bytes = budget_bytes;
    shelf->disk = disk;
    rf_worker_init(&shelf->writer);
    if (!disk || rf_worker_start(&shelf->writer, write_parcels, shelf, err))
        return shelf;
    rf_shelf_free(shelf);
    return NULL;
}

void rf_shelf_free(rf_shelf *shelf)
{
    if (!shelf)
        return;
    rf_worker_close(&shelf->writer);
    for (int i = 0; i < N_BUCKETS; i++)
        while (shelf->buckets[i])
            free(take_out(shelf, shelf->buckets[i]));
    free(shelf);
}

rf_destination rf_shelf_raise(rf_shelf *shelf, const rf_slab *slab, rf_rank rank)
{
    rf_worker_lock(&shelf->writer);
    parcel *item = *find(shelf, slab);
    rf_destination to = item ? item->to : (rf_destination){0};
    if (item)
        item->rank = RF_MAX(item->rank, rank);
    rf_worker_unlock(&shelf->writer);
    return to;
}

void rf_shelf_set_rank(rf_shelf *shelf, const rf_slab *slab, rf_rank rank)
{
    rf_worker_lock(&shelf->writer);
    parcel *item = *find(shelf, slab);
    if (item)
        item->rank = rank;
    rf_worker_unlock(&shelf->writer);
}

/* The first to go of those that go before a slab of this rank and length, or NULL. */
static parcel *find_victim(rf_shelf *shelf, rf_rank rank, int n_tokens)
{
    parcel *victim = NULL;
    for (int i = 0; i < N_BUCKETS; i++)
        for (parcel *item = shelf->buckets[i]; item; item = item->next_in_bucket)
            if (!item->to.write && rf_goes_before(item->rank, item->slab.n_tokens, rank, n_tokens)) {
                victim = item;
                rank = item->rank;
                n_tokens = item->slab.n_tokens;
            }
    return victim;
}

bool rf_shelf_make_room(rf_shelf *shelf, const rf_slab *slab, rf_rank rank, size_t n_bytes)
{
    if (n_bytes > shelf->budget_bytes)
        return false;
    rf_worker_lock(&shelf->writer);
    size_t most = shelf->budget_bytes - n_bytes;
    for (parcel *victim; shelf->kept_bytes > most && (victim = find_victim(shelf, rank, slab->n_tokens));)
        free(take_out(shelf, victim));
    bool fits = shelf->kept_bytes <= most;
    rf_worker_unlock(&shelf->writer);
    return fits;
}

bool rf_shelf_await_writer(rf_shelf *shelf, bool wait)
{
    rf_worker_lock(&shelf->writer);
    while (wait && shelf->backlog_bytes >= BACKLOG_BYTES)
        rf_worker_wait(&shelf->writer, INFINITY);
    bool ready = shelf->backlog_bytes < BACKLOG_BYTES;
    rf_worker_unlock(&shelf->writer);
    return ready;
}

/* Adds destinations to a parcel. */
static void send(rf_shelf *shelf, parcel *item, rf_destination to)
{
    if (to.keep && !item->to.keep) {
        shelf->backlog_bytes -= item->n_bytes;
        shelf->kept_bytes += item->n_bytes;
        item->to.keep = true;
    }
    if (to.write && !item->to.write) {
        item->next_to_write = NULL;
        *(shelf->first_to_write ? &shelf->last_to_write->next_to_write : &shelf->first_to_write) = item;
        shelf->last_to_write = item;
        item->to.write = true;
        rf_worker_wake(&shelf->writer);
    }
}

bool rf_shelf_put(rf_shelf *shelf, const rf_slab *slab, rf_rank rank, void *bytes, size_t n_bytes, rf_destination to)
{
    rf_worker_lock(&shelf->writer);
    parcel **link = find(shelf, slab);
    if (!*link && (*link = malloc(sizeof **link))) {
        **link = (parcel){.slab = *slab, .rank = rank, .bytes = bytes, .n_bytes = n_bytes};
        shelf->backlog_bytes += n_bytes;
    } else {
        free(bytes);
    }
    bool ok = *link != NULL;
    if (ok)
        send(shelf, *link, to);
    rf_worker_unlock(&shelf->writer);
    return ok;
}

bool rf_shelf_has(rf_shelf *shelf, const rf_slab *slab)
{
    bool has = rf_shelf_borrow(shelf, slab) != NULL;
    if (has)
        rf_shelf_return(shelf);
    return has;
}

void rf_shelf_list_states(rf_shelf *shelf, rf_slabs *states)
{
    rf_error ignored;
    rf_worker_lock(&shelf->writer);
    for (int i = 0; i < N_BUCKETS; i++)
        for (parcel *item = shelf->buckets[i]; item; item = item->next_in_bucket)
            if (item->slab.is_state && !rf_array_push(states, item->slab, &ignored))
                break;
    rf_worker_unlock(&shelf->writer);
}

const void *rf_shelf_borrow(rf_shelf *shelf, const rf_slab *slab)
{
    rf_worker_lock(&shelf->writer);
    parcel *item = *find(shelf, slab);
    if (!item)
        rf_worker_unlock(&shelf->writer);
    return item ? item->bytes : NULL;
}

void rf_shelf_return(rf_shelf *shelf)
{
    rf_worker_unlock(&shelf->writer);
}
