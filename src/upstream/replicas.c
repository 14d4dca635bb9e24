#include "upstream/replicas.h"

#include <stdatomic.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/macros.h"
#include "os/thread.h"
#include "upstream/rates.h"

enum {
    DOWN_CHECK_MS = 2000,
    UP_CHECK_MS = 10000,
    OVERFLOW_EXPIRY_MS = 600000, /* the upstream may have been restarted with a larger context */
    MIN_SAMPLE_TOKENS = 256,     /* in a shorter prompt, fixed costs outweigh the cost per token */
    DEFAULT_PREFILL_TOK_S = 500,
    BLOCK_BYTES = 512,
    N_BLOCKS = 1 << 19,
    N_AFFINITIES = 1 << 16,
};

typedef struct {
    rf_peer peer; /* never changes */
    rf_capabilities capabilities;
    bool is_down;
    double check_due_ms;
    struct {
        uint64_t model;
        int n_context;
        double until_ms;
    } overflow;
    rf_upstream_rates rates;
    bool has_unsaved_rates;
} replica_state;

struct rf_replicas {
    const rf_engine_config *config;
    json_t *names;

    /* A prompt is recorded as a chain of hashes, one for each block of its text. In this table and in `affinities`, a
     * new entry overwrites any other in the same slot, which at worst costs a prefill. */
    _Atomic uint64_t sent_blocks[N_BLOCKS];

    rf_worker checker; /* its lock guards the rest */
    struct {
        uint64_t conversation;
        int index;
    } affinities[N_AFFINITIES];
    int n_replicas;
    replica_state states[];
};

/* Health */

/* `failure` is NULL if the replica is up. Needs the lock. */
static void set_health(replica_state *state, const rf_error *failure)
{
    if (failure && !state->is_down)
        rf_warn("an upstream is down: %s", failure->message);
    if (!failure && state->is_down)
        rf_log("the upstream %s is up", state->peer.url);
    state->is_down = failure != NULL;
    state->check_due_ms = rf_deadline(failure ? DOWN_CHECK_MS : UP_CHECK_MS);
}

static bool is_open(void *replicas)
{
    return !((rf_replicas *)replicas)->checker.closing;
}

/* Only one thread runs checks, so it may read the capabilities without the lock. Fails if the replica is down. */
static bool check_health(rf_replicas *replicas, replica_state *state, json_t *names, rf_error *failure)
{
    rf_capability_probe probe = {&state->peer, replicas->config->upstream.model, is_open, replicas};
    rf_capabilities capabilities = state->capabilities;
    bool is_up = rf_capability_probe_run(&probe, &capabilities, names, failure);
    rf_worker_lock(&replicas->checker);
    state->capabilities = capabilities;
    if (!replicas->checker.closing)
        set_health(state, is_up ? NULL : failure);
    rf_worker_unlock(&replicas->checker);
    return is_up;
}

static void save_rates(rf_replicas *replicas, replica_state *state)
{
    rf_worker_lock(&replicas->checker);
    rf_upstream_rates rates = state->rates;
    bool is_needed = state->has_unsaved_rates;
    state->has_unsaved_rates = false;
    rf_worker_unlock(&replicas->checker);
    if (is_needed)
        rf_upstream_rates_save(replicas->config, state->peer.url, &rates);
}

static void *run_health_checks(void *context)
{
    rf_replicas *replicas = context;
    rf_worker_lock(&replicas->checker);
    while (!replicas->checker.closing) {
        replica_state *next = replicas->states;
        for (replica_state *state = next; state < replicas->states + replicas->n_replicas; state++)
            next = state->check_due_ms < next->check_due_ms ? state : next;
        if (rf_now_ms() < next->check_due_ms) {
            rf_worker_wait(&replicas->checker, next->check_due_ms);
            continue;
        }
        rf_worker_unlock(&replicas->checker);
        save_rates(replicas, next);
        check_health(replicas, next, NULL, &(rf_error){0});
        rf_worker_lock(&replicas->checker);
    }
    rf_worker_unlock(&replicas->checker);
    for (int i = 0; i < replicas->n_replicas; i++)
        save_rates(replicas, &replicas->states[i]);
    return NULL;
}

void rf_replicas_fail(rf_replicas *replicas, int index, rf_error *err)
{
    rf_worker_lock(&replicas->checker);
    set_health(&replicas->states[index], err);
    rf_worker_wake(&replicas->checker);
    rf_worker_unlock(&replicas->checker);
    int status = err->http.status;
    rf_error_set(err, RF_ERR_IO, "the upstream failed: %s; check that it runs%s", err->message,
                 status == 504 ? ", or raise --upstream-timeout" : "");
    err->http.status = status;
}

/* Routing */

/* The order is: replicas that are up, then the one that last served the conversation, then by rendezvous hashing.
 * So every riffle in front of the same replicas makes the same choice, even after a restart. */
int rf_replicas_route(rf_replicas *replicas, uint64_t conversation, int *order)
{
    uint64_t priorities[RF_MAX_REPLICAS];
    rf_worker_lock(&replicas->checker);
    size_t slot = conversation % N_AFFINITIES;
    int preferred = replicas->affinities[slot].conversation == conversation ? replicas->affinities[slot].index : -1;
    for (int i = 0; i < replicas->n_replicas; i++) {
        const replica_state *state = &replicas->states[i];
        uint64_t is_up = !state->is_down, is_preferred = i == preferred;
        uint64_t hash = XXH3_64bits_withSeed(state->peer.url, strlen(state->peer.url), conversation);
        priorities[i] = is_up << 63 | is_preferred << 62 | hash >> 2;
        int at = i; /* insertion sort, highest first */
        for (; at > 0 && priorities[order[at - 1]] < priorities[i]; at--)
            order[at] = order[at - 1];
        order[at] = i;
    }
    rf_worker_unlock(&replicas->checker);
    return replicas->n_replicas;
}

static uint64_t hash_block(uint64_t hash, rf_str text, size_t at)
{
    return XXH3_64bits_withSeed(text.p + at, BLOCK_BYTES, hash);
}

size_t rf_replicas_cached_bytes(rf_replicas *replicas, int index, uint64_t owner, rf_str text)
{
    size_t n_cached = 0;
    uint64_t hash = owner + index;
    for (size_t at = 0; at + BLOCK_BYTES <= text.n; at += BLOCK_BYTES) {
        hash = hash_block(hash, text, at);
        if (replicas->sent_blocks[hash % N_BLOCKS] ==
            hash) /* a later block's hash implies any earlier one that was overwritten */
            n_cached = at + BLOCK_BYTES;
    }
    return n_cached;
}

void rf_replicas_record_prompt(rf_replicas *replicas, int index, uint64_t owner, uint64_t conversation, rf_str text)
{
    uint64_t hash = owner + index;
    for (size_t at = 0; at + BLOCK_BYTES <= text.n; at += BLOCK_BYTES) {
        hash = hash_block(hash, text, at);
        replicas->sent_blocks[hash % N_BLOCKS] = hash;
    }
    rf_worker_lock(&replicas->checker);
    replicas->affinities[conversation % N_AFFINITIES].conversation = conversation;
    replicas->affinities[conversation % N_AFFINITIES].index = index;
    rf_worker_unlock(&replicas->checker);
}

/* Measurements */

static int min_nonzero(int a, int b)
{
    if (!a || !b)
        return a ? a : b;
    return RF_MIN(a, b);
}

rf_replica rf_replicas_get(rf_replicas *replicas, int index, uint64_t model)
{
    const replica_state *state = &replicas->states[index];
    rf_worker_lock(&replicas->checker);
    rf_replica replica = {index,
                          &state->peer,
                          state->capabilities,
                          rf_ratio_or(state->rates.token_scale, 1),
                          rf_ratio_or(state->rates.tokens_per_s, DEFAULT_PREFILL_TOK_S),
                          state->is_down};
    int overflow_context = state->overflow.model == model && rf_now_ms() < state->overflow.until_ms
                               ? state->overflow.n_context
                               : RF_ANY_CONTEXT;
    rf_worker_unlock(&replicas->checker);
    replica.capabilities.n_context =
        min_nonzero(min_nonzero(replica.capabilities.n_context, replicas->config->n_context), overflow_context);
    return replica;
}

int rf_replicas_context(rf_replicas *replicas)
{
    int n_context = RF_ANY_CONTEXT;
    for (int i = 0; i < replicas->n_replicas; i++)
        n_context = min_nonzero(n_context, rf_replicas_get(replicas, i, 0).capabilities.n_context);
    return n_context;
}

void rf_replicas_record_overflow(rf_replicas *replicas, int index, uint64_t model, int n_context)
{
    replica_state *state = &replicas->states[index];
    rf_worker_lock(&replicas->checker);
    state->overflow.model = model;
    state->overflow.n_context = n_context;
    state->overflow.until_ms = rf_deadline(OVERFLOW_EXPIRY_MS);
    rf_worker_unlock(&replicas->checker);
}

/* A count far from the estimate is ignored: it probably includes images, or the prompt was truncated. */
void rf_replicas_record_count(rf_replicas *replicas, int index, int n_estimated, int n_tokens)
{
    if (n_estimated < MIN_SAMPLE_TOKENS || n_tokens < 0.6 * n_estimated || n_tokens > 2.0 * n_estimated)
        return;
    rf_worker_lock(&replicas->checker);
    rf_ratio_add(&replicas->states[index].rates.token_scale, n_tokens, n_estimated);
    replicas->states[index].has_unsaved_rates = true;
    rf_worker_unlock(&replicas->checker);
}

void rf_replicas_record_prefill(rf_replicas *replicas, int index, int n_prefilled, double ms)
{
    if (n_prefilled < MIN_SAMPLE_TOKENS || !(ms > 0))
        return;
    rf_worker_lock(&replicas->checker);
    rf_ratio_add(&replicas->states[index].rates.tokens_per_s, n_prefilled, ms / 1e3);
    replicas->states[index].has_unsaved_rates = true;
    rf_worker_unlock(&replicas->checker);
}

/* Opening */

static bool probe_at_start(rf_replicas *replicas, replica_state *state, rf_error *err)
{
    state->rates = rf_upstream_rates_load(replicas->config, state->peer.url);
    rf_error failure;
    if (!check_health(replicas, state, json_array_size(replicas->names) ? NULL : replicas->names, &failure) &&
        failure.code == RF_ERR_MEMORY)
        return rf_fail_memory(err);
    int n_context = min_nonzero(state->capabilities.n_context, replicas->config->n_context);
    if (n_context)
        rf_log("upstream %s: a context of %d tokens", state->peer.url, n_context);
    else if (state->capabilities.kind == RF_UPSTREAM_OLLAMA)
        rf_log("upstream %s: Ollama, which tells each model's context when it loads it", state->peer.url);
    else if (!state->is_down)
        rf_warn("%s does not tell its context; give --context, or only an overflow can show it", state->peer.url);
    return true;
}

static bool start(rf_replicas *replicas, rf_error *err)
{
    const rf_upstream_config *config = &replicas->config->upstream;
    if (config->n_urls > RF_MAX_REPLICAS)
        return rf_fail(err, RF_ERR_INPUT, "there are %d upstreams; give at most %d", config->n_urls, RF_MAX_REPLICAS);
    if (!(replicas->names = json_array()))
        return rf_fail_memory(err);
    for (int i = 0; i < config->n_urls; i++)
        if (!rf_peer_init(&replicas->states[i].peer, config->urls[i], config->key, err))
            return rf_fail_in(err, "--upstream");
    for (int i = 0; i < config->n_urls; i++)
        if (!probe_at_start(replicas, &replicas->states[i], err))
            return false;
    return !config->n_urls || rf_worker_start(&replicas->checker, run_health_checks, replicas, err);
}

rf_replicas *rf_replicas_open(const rf_engine_config *config, rf_error *err)
{
    rf_replicas *replicas = rf_alloc(1, sizeof *replicas + config->upstream.n_urls * sizeof *replicas->states, err);
    if (!replicas)
        return NULL;
    replicas->config = config;
    replicas->n_replicas = config->upstream.n_urls;
    rf_worker_init(&replicas->checker);
    if (start(replicas, err))
        return replicas;
    rf_replicas_close(replicas);
    return NULL;
}

void rf_replicas_close(rf_replicas *replicas)
{
    if (!replicas)
        return;
    rf_worker_close(&replicas->checker);
    json_decref(replicas->names);
    free(replicas);
}

const json_t *rf_replicas_models(const rf_replicas *replicas)
{
    return replicas->names;
}
