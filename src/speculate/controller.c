/* Costs are in target steps of one row, and a rate is in tokens for each such step. */
#include "speculate/controller.h"

#include <math.h>

#include "base/macros.h"
#include "os/clock.h"
#include "speculate/draft_length.h"

#define MIN_PROBABILITY 0.02f  /* a less likely draft token is not worth a row, even if drafting it is free */
#define HAND_OVER_MARGIN 0.15f /* lookup continues a draft if its acceptance rate is within this of the model's */
#define INITIAL_PASS_COST 0.1
#define INITIAL_TOKEN_COST 0.01

enum {
    MIN_TOKENS_LEFT = 4,
    TOKENS_PER_STEP = 2,      /* what a step with a model's draft usually yields */
    PLAIN_STEP_INTERVAL = 12, /* speculative steps between two plain ones, when speculation barely pays */
    RESUME_STEPS = 8,         /* a head that was paused follows the text for so many steps before it drafts */
    HOPELESS_SLOWDOWN = 3,    /* a proposer that has hardly ever been right is tried so many times more rarely */
    PASS_OVERHEAD_TOKENS = 8, /* a prefill pass costs as much as so many more tokens */
};

/* The drafting for one decode step. */
typedef struct {
    rf_controller *controller;
    rf_decode_slot *slots;
    int n_slots;
    rf_step_budget budget;
    rf_acceptance_rates lookup_rates[RF_EXACT_ROWS];
} step;

/* One way to use a model proposer in a step. */
typedef struct {
    rf_proposer *proposer; /* NULL: only lookup is used */
    double rate;           /* expected */
    int draft_length;
    bool drafts_for[RF_EXACT_ROWS]; /* each slot */
} option;

void rf_controller_init(rf_controller *c, int fixed_length)
{
    *c = (rf_controller){.fixed_length = fixed_length};
    rf_cost_filter_init(&c->costs, NULL);
    for (rf_method method = 0; method < RF_N_METHODS; method++) {
        c->proposer_costs[method].prefill_token = INITIAL_TOKEN_COST;
        for (int i = 0; i < RF_EXACT_ROWS; i++)
            c->proposer_costs[method].pass[i] = INITIAL_PASS_COST;
    }
}

/* Moves a cost only part of the way to a measured time, so that one cold or interrupted call does little harm. */
static void update_cost(const rf_controller *c, double *cost, double ms)
{
    double ratio = ms / rf_cost_filter_plain_ms(&c->costs) / *cost;
    *cost *= pow(RF_MIN(RF_MAX(ratio, 0.25), 4), 0.25);
}

static rf_acceptance_rates expect_rates(const rf_controller *c, const rf_decode_slot *slot, rf_method method)
{
    const rf_speculation *speculation = slot->speculation;
    return rf_acceptance_expect(&speculation->acceptance[method], &c->acceptance[speculation->is_sampled][method]);
}

static rf_draft_outlook outlook_of(const rf_draft *draft)
{
    return (rf_draft_outlook){draft->probabilities, draft->n_draft_tokens};
}

/* Gives the slot two empty drafts. */
static void init_drafts(const step *s, rf_decode_slot *slot)
{
    const rf_speculation *speculation = slot->speculation;
    int max_length = s->controller->fixed_length ? s->controller->fixed_length : RF_MAX_DRAFT_TOKENS;
    int n_room = RF_MIN(slot->n_left - 1, RF_EXACT_ROWS - s->n_slots);
    slot->lookup_draft = (rf_draft){
        .seq = slot->seq,
        .text = slot->text,
        .source = speculation->source ? speculation->source->items : NULL,
        .n_source = speculation->source ? speculation->source->n : 0,
        .owner = speculation,
        .n_wanted = speculation->is_off ? 0 : RF_MIN(n_room, max_length),
    };
    slot->model_draft = slot->lookup_draft;
    slot->method = RF_LOOKUP;
    slot->n_model_tokens = 0;
}

/* Extends a draft of slot `i` by prompt lookup. */
static void run_lookup(const step *s, int i, rf_draft *draft)
{
    rf_proposer *lookup = s->controller->proposers[RF_LOOKUP];
    rf_error unused; /* lookup never fails */
    draft->n_wanted = s->slots[i].lookup_draft.n_wanted;
    draft->can_hand_over = NULL;
    draft->acceptance_rates = s->lookup_rates[i].by_bucket;
    draft->min_probability = s->budget.verifies_all ? 0 : MIN_PROBABILITY;
    if (lookup && draft->n_draft_tokens < draft->n_wanted)
        lookup->propose(lookup, &draft, 1, &unused);
}

/* Choosing a model proposer */

/* The mean of what each longer recent reply had left at this point, and of this reply's own length so far. */
static double expect_tokens_left(const rf_controller *c, const rf_decode_slot *slot)
{
    int n_written = slot->speculation->n_tokens, n_replies = 1;
    double n_left = RF_MIN(n_written + MIN_TOKENS_LEFT, slot->n_left);
    for (int i = 0; i < RF_RECENT_REPLIES; i++)
        if (c->reply_lengths[i] > n_written) {
            n_left += RF_MIN(c->reply_lengths[i] - n_written, slot->n_left);
            n_replies++;
        }
    return n_left / n_replies;
}

static int count_missing(rf_proposer *proposer, const rf_draft *draft)
{
    return proposer->count_missing ? proposer->count_missing(proposer, draft) : 0;
}

/* The cost of prefilling the text that the proposer lacks, spread over the reply's remaining steps. INFINITY if the
 * proposer cannot draft for this slot. */
static double catch_up_cost(const rf_controller *c, rf_proposer *proposer, const rf_decode_slot *slot)
{
    int n_missing = count_missing(proposer, &slot->model_draft);
    if (!slot->model_draft.n_wanted || slot->speculation->failure.code || n_missing < 0)
        return INFINITY;
    if (!n_missing || c->fixed_length)
        return 0;
    double n_steps = expect_tokens_left(c, slot) / TOKENS_PER_STEP;
    return (n_missing + PASS_OVERHEAD_TOKENS) * c->proposer_costs[proposer->method].prefill_token / n_steps;
}

/* What one model proposer is expected to yield and cost for each slot. */
typedef struct {
    float probabilities[RF_EXACT_ROWS][RF_MAX_DRAFT_TOKENS];
    double catch_up_costs[RF_EXACT_ROWS];
} forecast;

/* The option of drafting `draft_length` tokens for each slot where that is expected to beat lookup. */
static option evaluate(const step *s, rf_proposer *proposer, const forecast *f, int draft_length)
{
    option o = {proposer, .draft_length = draft_length};
    rf_draft_outlook drafts[RF_EXACT_ROWS];
    int n_drafts = 0;
    double cost = 0;
    for (int i = 0; i < s->n_slots; i++) {
        rf_draft_outlook by_model = {f->probabilities[i], RF_MIN(draft_length, s->slots[i].model_draft.n_wanted)};
        drafts[i] = outlook_of(&s->slots[i].lookup_draft);
        o.drafts_for[i] = rf_expected_tokens(by_model) - f->catch_up_costs[i] > rf_expected_tokens(drafts[i]);
        if (o.drafts_for[i]) {
            drafts[i] = by_model;
            cost += f->catch_up_costs[i];
            n_drafts++;
        }
    }
    if (!n_drafts)
        return o;
    int lengths[RF_EXACT_ROWS], n_passes = proposer->is_parallel ? 1 : draft_length;
    cost += s->controller->proposer_costs[proposer->method].pass[n_drafts - 1] * n_passes;
    o.rate = rf_draft_lengths_choose(lengths, drafts, s->n_slots, &s->budget, cost);
    return o;
}

/* Replaces `best` if this proposer promises a higher rate at some draft length. */
static void consider(const step *s, rf_proposer *proposer, option *best)
{
    const rf_controller *c = s->controller;
    forecast f;
    for (int i = 0; i < s->n_slots; i++) {
        float rate = expect_rates(c, &s->slots[i], proposer->method).overall, probability = 1;
        for (int j = 0; j < RF_MAX_DRAFT_TOKENS; j++) {
            probability *= rate;
            f.probabilities[i][j] = probability;
        }
        f.catch_up_costs[i] = catch_up_cost(c, proposer, &s->slots[i]);
    }
    int n_room = c->fixed_length ? c->fixed_length : RF_EXACT_ROWS - s->n_slots;
    int longest = RF_MIN(proposer->max_draft_tokens, n_room);
    int shortest = c->fixed_length || proposer->is_parallel ? longest : 1;
    for (int length = shortest; length <= longest; length++) {
        option o = evaluate(s, proposer, &f, length);
        if (o.rate > best->rate)
            *best = o;
    }
}

/* Chooses each slot's draft and its length, and returns the expected rate. */
static double choose_drafts(const step *s, double draft_cost)
{
    rf_draft_outlook drafts[RF_EXACT_ROWS];
    int lengths[RF_EXACT_ROWS];
    for (int i = 0; i < s->n_slots; i++) {
        rf_decode_slot *slot = &s->slots[i];
        float by_model = rf_expected_tokens(outlook_of(&slot->model_draft));
        float by_lookup = rf_expected_tokens(outlook_of(&slot->lookup_draft));
        slot->chosen = by_model > by_lookup ? &slot->model_draft : &slot->lookup_draft;
        drafts[i] = outlook_of(slot->chosen);
    }
    double rate = rf_draft_lengths_choose(lengths, drafts, s->n_slots, &s->budget, draft_cost);
    for (int i = 0; i < s->n_slots; i++)
        s->slots[i].draft_length = lengths[i];
    return rate;
}

/* Running a model proposer */

static bool catch_up(rf_controller *c, rf_proposer *proposer, const rf_draft *draft, rf_error *err)
{
    int n_missing = count_missing(proposer, draft);
    if (n_missing <= 0)
        return true;
    double start_ms = rf_now_ms();
    if (!proposer->catch_up(proposer, draft, err))
        return false;
    double token_ms = (rf_now_ms() - start_ms) / (n_missing + PASS_OVERHEAD_TOKENS);
    update_cost(c, &c->proposer_costs[proposer->method].prefill_token, token_ms);
    return true;
}

/* Runs the proposer, and sets `*cost` to that of its passes. */
static bool propose(rf_controller *c, rf_proposer *proposer, rf_draft **drafts, int n, double *cost, rf_error *err)
{
    for (int i = 0; i < n; i++)
        if (!catch_up(c, proposer, drafts[i], err))
            return false;
    double start_ms = rf_now_ms();
    if (!proposer->propose(proposer, drafts, n, err))
        return false;
    int n_passes = 1;
    for (int i = 0; i < n && !proposer->is_parallel; i++)
        n_passes = RF_MAX(n_passes, drafts[i]->n_draft_tokens);
    double *pass_cost = &c->proposer_costs[proposer->method].pass[n - 1];
    update_cost(c, pass_cost, (rf_now_ms() - start_ms) / n_passes);
    *cost = *pass_cost * n_passes;
    return true;
}

/* Whether each further draft token costs a pass, so that the proposer should stop when that no longer pays. */
static bool may_stop_early(const step *s, const option *o)
{
    return !s->budget.verifies_all && !o->proposer->is_parallel;
}

/* The expected tokens that one more draft token must add, to pay for its pass and its row at the option's rate. */
static double break_even_tokens(const step *s, const option *o, int n_drafts)
{
    if (!may_stop_early(s, o))
        return 0;
    const double *step_costs = s->budget.step_costs;
    int first = s->n_slots - 1;
    int last = RF_MIN(s->n_slots + n_drafts * o->draft_length, RF_EXACT_ROWS - 1);
    double row_cost = RF_MAX(step_costs[last] - step_costs[first], 0) / (last - first);
    double pass_cost = s->controller->proposer_costs[o->proposer->method].pass[n_drafts - 1] / n_drafts;
    return o->rate * (pass_cost + row_cost);
}

/* When a model proposer hands one slot's draft over to lookup. */
typedef struct {
    const step *step;
    int slot;
    float min_rate; /* lookup's acceptance rate for the next token */
} hand_over;

static bool can_lookup_continue(const rf_draft *draft, const void *context)
{
    const hand_over *h = context;
    rf_draft trial = *draft;
    int next = draft->n_draft_tokens;
    run_lookup(h->step, h->slot, &trial);
    return trial.n_draft_tokens > next && trial.acceptance_rates[trial.buckets[next]] >= h->min_rate;
}

/* Runs the option's proposer, and returns the cost. The proposer drafts past the option's length while it is confident.
 * It stops earlier if it is not, or if lookup has found a passage that the reply is copying. */
static double run_option(const step *s, const option *o)
{
    rf_controller *c = s->controller;
    rf_proposer *proposer = o->proposer;
    rf_acceptance_rates rates[RF_EXACT_ROWS];
    hand_over hand_overs[RF_EXACT_ROWS];
    rf_draft *drafts[RF_EXACT_ROWS];
    int n = 0;
    for (int i = 0; i < s->n_slots; i++)
        if (o->drafts_for[i]) {
            rates[n] = expect_rates(c, &s->slots[i], proposer->method);
            hand_overs[n] = (hand_over){s, i, RF_MAX(rates[n].overall - HAND_OVER_MARGIN, 0.5f)};
            drafts[n++] = &s->slots[i].model_draft;
        }
    for (int i = 0; i < n; i++) {
        int n_rows_each = RF_CEIL_DIV(RF_EXACT_ROWS - s->n_slots, n);
        drafts[i]->n_wanted = RF_MIN(drafts[i]->n_wanted, RF_MIN(proposer->max_draft_tokens, n_rows_each));
        drafts[i]->can_hand_over = may_stop_early(s, o) ? can_lookup_continue : NULL;
        drafts[i]->hand_over_context = &hand_overs[i];
        drafts[i]->acceptance_rates = rates[i].by_bucket;
        drafts[i]->min_probability = break_even_tokens(s, o, n) / rates[i].overall;
    }

    rf_error err;
    double cost = 0;
    bool ok = propose(c, proposer, drafts, n, &cost, &err);
    for (int i = 0; i < s->n_slots; i++) {
        rf_decode_slot *slot = &s->slots[i];
        if (o->drafts_for[i] && !ok) {
            slot->model_draft.n_draft_tokens = 0;
            slot->speculation->failure = err;
            rf_error_prefix(&slot->speculation->failure, "%s stopped guessing", rf_method_name(proposer->method));
            rf_controller_forget(c, slot->speculation);
        }
        slot->n_model_tokens = slot->model_draft.n_draft_tokens;
        if (slot->n_model_tokens) {
            slot->method = proposer->method;
            run_lookup(s, i, &slot->model_draft);
        }
    }
    return cost;
}

static bool is_hopeless(const rf_controller *c, rf_method method)
{
    return rf_acceptance_is_hopeless(&c->acceptance[0][method], &c->acceptance[1][method]);
}

/* An unused proposer's acceptance rate and cost drift back to their initial values, so that it is tried again. */
static void decay_unused(const step *s, rf_method method)
{
    rf_controller *c = s->controller;
    if (is_hopeless(c, method) && s->slots[0].speculation->n_steps % HOPELESS_SLOWDOWN)
        return;
    for (int i = 0; i < s->n_slots; i++) {
        double *cost = &c->proposer_costs[method].pass[i];
        *cost = RF_MAX(*cost * 0.999, RF_MIN(*cost, INITIAL_PASS_COST));
        rf_acceptance_decay(&s->slots[i].speculation->acceptance[method]);
    }
    rf_acceptance_decay(&c->acceptance[s->slots[0].speculation->is_sampled][method]);
}

/* Pauses a head that is not wanted and has hardly ever been right, and resumes it once it is wanted again. A paused
 * head gets no keys and values for the tokens that pass, which harms its later drafts. So a head that has been useful
 * is not paused for one hard passage. */
static void pause_if_failing(rf_controller *c, rf_proposer *proposer, bool is_wanted)
{
    rf_method method = proposer->method;
    if (!proposer->set_paused)
        return;
    bool is_paused = !is_wanted && is_hopeless(c, method);
    proposer->set_paused(proposer, is_paused);
    c->n_steps_to_resume[method] = is_paused ? RESUME_STEPS : RF_MAX(c->n_steps_to_resume[method] - 1, 0);
}

/* Step costs are learnt only by comparing steps of different sizes, so now and then a step has no draft. The more that
 * speculation gains, the more rarely that happens. */
static bool is_plain_step_due(const step *s, double rate)
{
    double speed_up = rate * s->budget.step_costs[s->n_slots - 1] / s->n_slots;
    return !s->budget.verifies_all && s->controller->n_speculative_steps >= PLAIN_STEP_INTERVAL * speed_up * speed_up;
}

void rf_controller_draft(rf_controller *c, rf_decode_slot *slots, int n_slots)
{
    step s = {c, slots, n_slots, .budget.verifies_all = c->fixed_length > 0};
    rf_cost_filter_read(&c->costs, s.budget.step_costs);
    for (int i = 0; i < n_slots; i++) {
        s.lookup_rates[i] = expect_rates(c, &slots[i], RF_LOOKUP);
        init_drafts(&s, &slots[i]);
        run_lookup(&s, i, &slots[i].lookup_draft);
    }

    double lookup_rate = choose_drafts(&s, 0);
    option best = {.rate = c->fixed_length ? 0 : lookup_rate};
    bool has_spare_rows = n_slots < RF_EXACT_ROWS;
    for (rf_method method = RF_LOOKUP + 1; method < RF_N_METHODS; method++)
        if (c->proposers[method] && has_spare_rows)
            consider(&s, c->proposers[method], &best);
    for (rf_method method = RF_LOOKUP + 1; method < RF_N_METHODS; method++) {
        rf_proposer *proposer = c->proposers[method];
        if (proposer && proposer != best.proposer)
            decay_unused(&s, method);
        if (proposer)
            pause_if_failing(c, proposer, proposer == best.proposer);
    }

    if (is_plain_step_due(&s, best.rate)) {
        for (int i = 0; i < n_slots; i++)
            slots[i].draft_length = 0;
    } else if (best.proposer && !c->n_steps_to_resume[best.proposer->method]) {
        double draft_cost = run_option(&s, &best);
        choose_drafts(&s, draft_cost);
    }

    bool is_speculative = false;
    for (int i = 0; i < n_slots; i++)
        is_speculative |= slots[i].draft_length > 0;
    c->n_speculative_steps = is_speculative ? c->n_speculative_steps + 1 : 0;
}

void rf_controller_learn(rf_controller *c, rf_decode_slot *slot, const rf_token *sampled, int n_sampled)
{
    rf_speculation *speculation = slot->speculation;
    rf_acceptance *own = speculation->acceptance, *shared = c->acceptance[speculation->is_sampled];
    rf_acceptance_note(&own[RF_LOOKUP], &shared[RF_LOOKUP], &slot->lookup_draft, slot->lookup_draft.n_draft_tokens,
                       sampled, n_sampled);
    rf_acceptance_note(&own[slot->method], &shared[slot->method], &slot->model_draft, slot->n_model_tokens, sampled,
                       n_sampled);
    speculation->n_steps++;
    speculation->n_tokens += n_sampled;
    for (int i = 0; i < slot->draft_length; i++) {
        bool is_from_model = slot->chosen == &slot->model_draft && i < slot->n_model_tokens;
        rf_draft_stats *stats = &speculation->draft_stats[is_from_model ? slot->method : RF_LOOKUP];
        stats->drafted++;
        stats->accepted += i < n_sampled && slot->chosen->draft_tokens[i] == sampled[i];
    }
}

void rf_controller_forget(rf_controller *c, const rf_speculation *speculation)
{
    for (rf_method method = 0; method < RF_N_METHODS; method++)
        if (c->proposers[method] && c->proposers[method]->forget)
            c->proposers[method]->forget(c->proposers[method], speculation);
}

void rf_controller_end_reply(rf_controller *c, const rf_speculation *speculation)
{
    rf_controller_forget(c, speculation);
    if (!speculation->n_tokens)
        return;
    memmove(c->reply_lengths + 1, c->reply_lengths, (RF_RECENT_REPLIES - 1) * sizeof *c->reply_lengths);
    c->reply_lengths[0] = speculation->n_tokens;
}
