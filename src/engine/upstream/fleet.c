#include "engine/upstream/fleet.h"

#include <stdatomic.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/macros.h"
#include "base/thread.h"

enum {
    DOWN_CHECK_MS = 2000,
    UP_CHECK_MS = 10000,
    OVERFLOW_MEMORY_MS = 600000, /* it may have been restarted with more */
    LESSON_TOKENS = 256,         /* fewer say more about fixed costs than about tokens */
    UNTIMED_TOK_S = 500,
    BLOCK_BYTES = 512,
    N_BLOCKS = 1 << 19,
    N_HOMES = 1 << 16,
};

/* The ratio of two sums in which recent terms count for more. */
typedef struct {
    double above, below;
} ratio;

static void ratio_add(ratio *r, double above, double below)
{
    *r = (ratio){r->above / 2 + above, r->below / 2 + below};
}

static double ratio_or(ratio r, double unknown)
{
    return r.below > 0 ? r.above / r.below : unknown;
}

typedef struct {
    rf_peer peer; /* never changes */
    rf_traits traits;
    bool is_down;
    double check_due_ms;
    struct {
        uint64_t model;
        int n_context;
        double until_ms;
    } overflow;
    ratio tokens_per_guess, tokens_per_s;
} member;

struct rf_fleet {
    const rf_engine_config *config;
    json_t *names;
    pthread_t watcher;
    bool is_watched;
    atomic_bool closing;

    /* A prompt is filed as a chain of hashes, one for each block of its text. In this table and in `homes` a newcomer
     * takes the place of whatever has the same slot, which at worst costs a prefill. */
    _Atomic uint64_t sent[N_BLOCKS];

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t stirred;
    struct {
        uint64_t conversation;
        int index;
    } homes[N_HOMES];
    int n_members;
    member members[];
};

/* Health */

/* `why` is NULL if it is up. Needs the lock. */
static void set_health(member *m, const rf_error *why)
{
    if (why && !m->is_down)
        rf_warn("an upstream is down: %s", why->message);
    if (!why && m->is_down)
        rf_log("the upstream %s is up", m->peer.url);
    m->is_down = why != NULL;
    m->check_due_ms = rf_deadline(why ? DOWN_CHECK_MS : UP_CHECK_MS);
}

static bool stays_open(void *fleet)
{
    return !((rf_fleet *)fleet)->closing;
}

/* Only one thread checks, so it may read the traits without the lock. */
static void check(rf_fleet *fleet, member *m, json_t *names)
{
    rf_survey survey = {&m->peer, fleet->config->upstream.model, stays_open, fleet};
    rf_traits traits = m->traits;
    rf_error why;
    bool is_up = rf_survey_traits(&survey, &traits, names, &why);
    pthread_mutex_lock(&fleet->lock);
    m->traits = traits;
    if (!fleet->closing)
        set_health(m, is_up ? NULL : &why);
    pthread_mutex_unlock(&fleet->lock);
}

static void *watch(void *context)
{
    rf_fleet *fleet = context;
    pthread_mutex_lock(&fleet->lock);
    while (!fleet->closing) {
        member *next = fleet->members;
        for (member *m = next; m < fleet->members + fleet->n_members; m++)
            next = m->check_due_ms < next->check_due_ms ? m : next;
        if (rf_now_ms() < next->check_due_ms) {
            rf_cond_wait_until(&fleet->stirred, &fleet->lock, next->check_due_ms);
            continue;
        }
        pthread_mutex_unlock(&fleet->lock);
        check(fleet, next, NULL);
        pthread_mutex_lock(&fleet->lock);
    }
    pthread_mutex_unlock(&fleet->lock);
    return NULL;
}

void rf_fleet_lost(rf_fleet *fleet, int index, const rf_error *why)
{
    pthread_mutex_lock(&fleet->lock);
    set_health(&fleet->members[index], why);
    pthread_cond_signal(&fleet->stirred);
    pthread_mutex_unlock(&fleet->lock);
}

/* Routing */

/* Rendezvous hashing: every riffle in front of the same replicas makes the same choice, after a restart too. */
int rf_fleet_route(rf_fleet *fleet, uint64_t conversation, int *order)
{
    uint64_t ranks[RF_MAX_REPLICAS];
    pthread_mutex_lock(&fleet->lock);
    size_t slot = conversation % N_HOMES;
    int home = fleet->homes[slot].conversation == conversation ? fleet->homes[slot].index : -1;
    for (int i = 0; i < fleet->n_members; i++) {
        const member *m = &fleet->members[i];
        ranks[i] = (uint64_t)!m->is_down << 63 | (uint64_t)(i == home) << 62 |
                   XXH3_64bits_withSeed(m->peer.url, strlen(m->peer.url), conversation) >> 2;
        int at = i;
        for (; at > 0 && ranks[order[at - 1]] < ranks[i]; at--)
            order[at] = order[at - 1];
        order[at] = i;
    }
    pthread_mutex_unlock(&fleet->lock);
    return fleet->n_members;
}

static uint64_t next_link(uint64_t link, rf_str text, size_t at)
{
    return XXH3_64bits_withSeed(text.p + at, BLOCK_BYTES, link);
}

size_t rf_fleet_warm_bytes(rf_fleet *fleet, int index, uint64_t model, rf_str text)
{
    size_t n_warm = 0;
    uint64_t link = model + index;
    for (size_t at = 0; at + BLOCK_BYTES <= text.n; at += BLOCK_BYTES) {
        link = next_link(link, text, at);
        if (fleet->sent[link % N_BLOCKS] == link) /* a later link vouches for any earlier one that lost its slot */
            n_warm = at + BLOCK_BYTES;
    }
    return n_warm;
}

void rf_fleet_accepted(rf_fleet *fleet, int index, uint64_t model, uint64_t conversation, rf_str text)
{
    uint64_t link = model + index;
    for (size_t at = 0; at + BLOCK_BYTES <= text.n; at += BLOCK_BYTES) {
        link = next_link(link, text, at);
        fleet->sent[link % N_BLOCKS] = link;
    }
    pthread_mutex_lock(&fleet->lock);
    fleet->homes[conversation % N_HOMES].conversation = conversation;
    fleet->homes[conversation % N_HOMES].index = index;
    pthread_mutex_unlock(&fleet->lock);
}

/* Learning */

static int least_known(int a, int b)
{
    return a && (a < b || !b) ? a : b;
}

rf_replica rf_fleet_replica(rf_fleet *fleet, int index, uint64_t model)
{
    const member *m = &fleet->members[index];
    pthread_mutex_lock(&fleet->lock);
    rf_replica replica = {
        index,     &m->peer, m->traits, ratio_or(m->tokens_per_guess, 1), ratio_or(m->tokens_per_s, UNTIMED_TOK_S),
        m->is_down};
    int shown =
        m->overflow.model == model && rf_now_ms() < m->overflow.until_ms ? m->overflow.n_context : RF_ANY_CONTEXT;
    pthread_mutex_unlock(&fleet->lock);
    replica.traits.n_context = least_known(least_known(replica.traits.n_context, fleet->config->n_context), shown);
    return replica;
}

int rf_fleet_context(rf_fleet *fleet)
{
    int n_context = RF_ANY_CONTEXT;
    for (int i = 0; i < fleet->n_members; i++)
        n_context = least_known(n_context, rf_fleet_replica(fleet, i, 0).traits.n_context);
    return n_context;
}

void rf_fleet_overflowed(rf_fleet *fleet, int index, uint64_t model, int n_context)
{
    member *m = &fleet->members[index];
    pthread_mutex_lock(&fleet->lock);
    m->overflow.model = model;
    m->overflow.n_context = n_context;
    m->overflow.until_ms = rf_deadline(OVERFLOW_MEMORY_MS);
    pthread_mutex_unlock(&fleet->lock);
}

/* A count far from the guess is of something else, such as images, or a prompt that was cut. */
void rf_fleet_counted(rf_fleet *fleet, int index, int n_guessed, int n_tokens)
{
    if (n_guessed < LESSON_TOKENS || n_tokens < 0.6 * n_guessed || n_tokens > 2.0 * n_guessed)
        return;
    pthread_mutex_lock(&fleet->lock);
    ratio_add(&fleet->members[index].tokens_per_guess, n_tokens, n_guessed);
    pthread_mutex_unlock(&fleet->lock);
}

void rf_fleet_timed(rf_fleet *fleet, int index, int n_prefilled, double ms)
{
    if (n_prefilled < LESSON_TOKENS || !(ms > 0))
        return;
    pthread_mutex_lock(&fleet->lock);
    ratio_add(&fleet->members[index].tokens_per_s, n_prefilled, ms / 1e3);
    pthread_mutex_unlock(&fleet->lock);
}

/* Opening */

static void introduce(rf_fleet *fleet, member *m)
{
    check(fleet, m, json_array_size(fleet->names) ? NULL : fleet->names);
    int n_context = least_known(m->traits.n_context, fleet->config->n_context);
    if (n_context)
        rf_log("upstream %s: a context of %d tokens", m->peer.url, n_context);
    else if (m->traits.is_ollama)
        rf_log("upstream %s: Ollama, which tells each model's context when it loads it", m->peer.url);
    else if (!m->is_down)
        rf_warn("%s does not tell its context; give --context, or only an overflow can show it", m->peer.url);
}

static bool start(rf_fleet *fleet, rf_error *err)
{
    const rf_upstream_config *config = &fleet->config->upstream;
    if (config->n_urls > RF_MAX_REPLICAS)
        return rf_fail(err, RF_ERR_INPUT, "there are %d upstreams; give at most %d", config->n_urls, RF_MAX_REPLICAS);
    if (!(fleet->names = json_array()))
        return rf_fail_memory(err);
    for (int i = 0; i < config->n_urls; i++)
        if (!rf_peer_init(&fleet->members[i].peer, config->urls[i], config->key, err))
            return rf_fail_in(err, "--upstream");
    for (int i = 0; i < config->n_urls; i++)
        introduce(fleet, &fleet->members[i]);
    return !config->n_urls || (fleet->is_watched = rf_thread_start(&fleet->watcher, watch, fleet, err));
}

rf_fleet *rf_fleet_open(const rf_engine_config *config, rf_error *err)
{
    rf_fleet *fleet = rf_alloc(1, sizeof *fleet + config->upstream.n_urls * sizeof *fleet->members, err);
    if (!fleet)
        return NULL;
    fleet->config = config;
    fleet->n_members = config->upstream.n_urls;
    pthread_mutex_init(&fleet->lock, NULL);
    rf_cond_init(&fleet->stirred);
    if (start(fleet, err))
        return fleet;
    rf_fleet_close(fleet);
    return NULL;
}

void rf_fleet_close(rf_fleet *fleet)
{
    if (!fleet)
        return;
    pthread_mutex_lock(&fleet->lock);
    fleet->closing = true;
    pthread_cond_signal(&fleet->stirred);
    pthread_mutex_unlock(&fleet->lock);
    if (fleet->is_watched)
        pthread_join(fleet->watcher, NULL);
    json_decref(fleet->names);
    pthread_cond_destroy(&fleet->stirred);
    pthread_mutex_destroy(&fleet->lock);
    free(fleet);
}

const json_t *rf_fleet_models(const rf_fleet *fleet)
{
    return fleet->names;
}
