#include "speculate/acceptance.h"

#include "base/macros.h"

enum {
    ALL = RF_N_BUCKETS,
    OWN_WINDOW = 48, /* the counts cover about so many recent draft tokens */
    SHARED_WINDOW = 256,
    PRIOR_WEIGHT = 4, /* the prior counts as so many draft tokens */
};

#define INITIAL_RATE 0.7f
#define HOPELESS_RATE 0.1f
#define IDLE_DECAY 0.998f

static float estimate_rate(const rf_acceptance *acceptance, int bucket, float prior)
{
    return (acceptance->counts[bucket].n_accepted + PRIOR_WEIGHT * prior) /
           (acceptance->counts[bucket].n_drafted + PRIOR_WEIGHT);
}

rf_acceptance_rates rf_acceptance_expect(const rf_acceptance *own, const rf_acceptance *shared)
{
    rf_acceptance_rates rates = {.overall = estimate_rate(own, ALL, estimate_rate(shared, ALL, INITIAL_RATE))};
    for (int bucket = 0; bucket < RF_N_BUCKETS; bucket++) {
        float confidence = (bucket + 1.0f) / (RF_N_BUCKETS + 1);
        rates.by_bucket[bucket] = estimate_rate(own, bucket, estimate_rate(shared, bucket, confidence));
    }
    return rates;
}

static void count(rf_acceptance *acceptance, int bucket, bool is_accepted, int window)
{
    float decay = 1 - 1.0f / window;
    acceptance->counts[bucket].n_accepted = acceptance->counts[bucket].n_accepted * decay + is_accepted;
    acceptance->counts[bucket].n_drafted = acceptance->counts[bucket].n_drafted * decay + 1;
}

void rf_acceptance_note(rf_acceptance *own, rf_acceptance *shared, const rf_draft *draft, int n_draft_tokens,
                        const rf_token *sampled, int n_sampled)
{
    for (int i = 0; i < RF_MIN(n_draft_tokens, n_sampled); i++) {
        bool is_accepted = draft->draft_tokens[i] == sampled[i];
        count(own, draft->buckets[i], is_accepted, OWN_WINDOW);
        count(own, ALL, is_accepted, OWN_WINDOW);
        count(shared, draft->buckets[i], is_accepted, SHARED_WINDOW);
        count(shared, ALL, is_accepted, SHARED_WINDOW);
        shared->total.drafted++;
        shared->total.accepted += is_accepted;
        if (!is_accepted)
            break;
    }
}

void rf_acceptance_decay(rf_acceptance *acceptance)
{
    if (acceptance->counts[ALL].n_drafted < 0.01f) /* avoids subnormal numbers */
        return;
    acceptance->counts[ALL].n_accepted *= IDLE_DECAY;
    acceptance->counts[ALL].n_drafted *= IDLE_DECAY;
}

bool rf_acceptance_is_hopeless(const rf_acceptance *greedy, const rf_acceptance *sampled)
{
    double n_accepted = (double)(greedy->total.accepted + sampled->total.accepted);
    return n_accepted < HOPELESS_RATE * (double)(greedy->total.drafted + sampled->total.drafted);
}
