#include "engine/shelf.h"

#include <pthread.h>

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
    pthread_t writer; /* if there is a disk */

    pthread_mutex_t lock; /* guards the rest, and the parcels apart from their bytes */
    pthread_cond_t changed;
    bool closing;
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
    pthread_mutex_lock(&shelf->lock);
    while (shelf->first_to_write || !shelf->closing) {
        parcel *item = shelf->first_to_write;
        if (!item) {
            pthread_cond_wait(&shelf->changed, &shelf->lock);
            continue;
        }
        rf_rank rank = item->rank;
        pthread_mutex_unlock(&shelf->lock);
        rf_disk_write(shelf->disk, &item->slab, rank, item->bytes, item->n_bytes);
        pthread_mutex_lock(&shelf->lock);
        if (item->rank != rank)
            rf_disk_set_rank(shelf->disk, &item->slab, item->rank);
        shelf->first_to_write = item->next_to_write;
        item->to.write = false;
        pthread_cond_broadcast(&shelf->changed);
        if (!item->to.keep) {
            void *bytes = take_out(shelf, item);
            pthread_mutex_unlock(&shelf->lock); /* unmapping a state takes milliseconds */
            free(bytes);
            pthread_mutex_lock(&shelf->lock);
        }
    }
    pthread_mutex_unlock(&shelf->lock);
    return NULL;
}

rf_shelf *rf_shelf_new(size_t budget_bytes, rf_disk *disk, rf_error *err)
{
    rf_shelf *shelf = rf_alloc(1, sizeof *shelf, err);
    if (!shelf)
        return NULL;
    shelf->budget_bytes = budget_bytes;
    shelf->disk = disk;
    pthread_mutex_init(&shelf->lock, NULL);
    pthread_cond_init(&shelf->changed, NULL);
    if (!disk || rf_thread_start(&shelf->writer, write_parcels, shelf, err))
        return shelf;
    shelf->disk = NULL;
    rf_shelf_free(shelf);
    return NULL;
}

void rf_shelf_free(rf_shelf *shelf)
{
    if (!shelf)
        return;
    pthread_mutex_lock(&shelf->lock);
    shelf->closing = true;
    pthread_cond_broadcast(&shelf->changed);
    pthread_mutex_unlock(&shelf->lock);
    if (shelf->disk)
        pthread_join(shelf->writer, NULL);
    for (int i = 0; i < N_BUCKETS; i++)
        while (shelf->buckets[i])
            free(take_out(shelf, shelf->buckets[i]));
    pthread_cond_destroy(&shelf->changed);
    pthread_mutex_destroy(&shelf->lock);
    free(shelf);
}

rf_destination rf_shelf_raise(rf_shelf *shelf, const rf_slab *slab, rf_rank rank)
{
    pthread_mutex_lock(&shelf->lock);
    parcel *item = *find(shelf, slab);
    rf_destination to = item ? item->to : (rf_destination){0};
    if (item)
        item->rank = RF_MAX(item->rank, rank);
    pthread_mutex_unlock(&shelf->lock);
    return to;
}

void rf_shelf_set_rank(rf_shelf *shelf, const rf_slab *slab, rf_rank rank)
{
    pthread_mutex_lock(&shelf->lock);
    parcel *item = *find(shelf, slab);
    if (item)
        item->rank = rank;
    pthread_mutex_unlock(&shelf->lock);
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
    pthread_mutex_lock(&shelf->lock);
    size_t most = shelf->budget_bytes - n_bytes;
    for (parcel *victim; shelf->kept_bytes > most && (victim = find_victim(shelf, rank, slab->n_tokens));)
        free(take_out(shelf, victim));
    bool fits = shelf->kept_bytes <= most;
    pthread_mutex_unlock(&shelf->lock);
    return fits;
}

bool rf_shelf_await_writer(rf_shelf *shelf, bool wait)
{
    pthread_mutex_lock(&shelf->lock);
    while (wait && shelf->backlog_bytes >= BACKLOG_BYTES)
        pthread_cond_wait(&shelf->changed, &shelf->lock);
    bool ready = shelf->backlog_bytes < BACKLOG_BYTES;
    pthread_mutex_unlock(&shelf->lock);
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
        pthread_cond_broadcast(&shelf->changed);
    }
}

void rf_shelf_put(rf_shelf *shelf, const rf_slab *slab, rf_rank rank, void *bytes, size_t n_bytes, rf_destination to)
{
    pthread_mutex_lock(&shelf->lock);
    parcel **link = find(shelf, slab);
    if (!*link && (*link = malloc(sizeof **link))) {
        **link = (parcel){.slab = *slab, .rank = rank, .bytes = bytes, .n_bytes = n_bytes};
        shelf->backlog_bytes += n_bytes;
    } else {
        free(bytes);
    }
    if (*link)
        send(shelf, *link, to);
    pthread_mutex_unlock(&shelf->lock);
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
    pthread_mutex_lock(&shelf->lock);
    for (int i = 0; i < N_BUCKETS; i++)
        for (parcel *item = shelf->buckets[i]; item; item = item->next_in_bucket)
            if (item->slab.is_state && !rf_array_push(states, item->slab, &ignored))
                break;
    pthread_mutex_unlock(&shelf->lock);
}

const void *rf_shelf_borrow(rf_shelf *shelf, const rf_slab *slab)
{
    pthread_mutex_lock(&shelf->lock);
    parcel *item = *find(shelf, slab);
    if (!item)
        pthread_mutex_unlock(&shelf->lock);
    return item ? item->bytes : NULL;
}

void rf_shelf_return(rf_shelf *shelf)
{
    pthread_mutex_unlock(&shelf->lock);
}
