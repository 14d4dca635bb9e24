#include "sample/sampler.h"

#include <math.h>

#include "base/macros.h"
#include "os/random.h"
#include "sample/dry.h"
#include "sample/logits.h"

#define MIN_TEMPERATURE 1e-6 /* any lower temperature is greedy */
#define MAX_TEMPERATURE 1e6  /* any higher one would be uniform */
#define BANNED (-1e30f)

struct rf_sampler {
    const rf_sampling *settings;
    int n_vocab, n_real_tokens;
    rf_random random;
    rf_logits row;
    rf_token *top; /* [top_k] */
    bool *seen;    /* [n_vocab], all false between calls */
    rf_dry dry;
    float *xtc_values;   /* [n_real_tokens] if XTC is on: the row without its top choices */
    float xtc_max_logit; /* the highest that XTC left in the last draw; INFINITY if it did not apply */
};

static bool check_range(const char *name, double value, double low, double high, rf_error *err)
{
    if (value >= low && value <= high)
        return true;
    return rf_fail(err, RF_ERR_INPUT, "%s is %g; give a value from %g to %g", name, value, low, high);
}

static bool check_settings(const rf_sampling *s, int n_vocab, rf_error *err)
{
    for (int i = 0; i < s->n_biases; i++) {
        if (!check_range("a token in logit_bias", s->biases[i].token, 0, n_vocab - 1, err))
            return false;
        if (s->biases[i].bias != -INFINITY && !check_range("a logit_bias", s->biases[i].bias, -1e30, 1e30, err))
            return false;
    }
    return check_range("temperature", s->temperature, 0, MAX_TEMPERATURE, err) &&
           check_range("top_p", s->top_p, 0, 1, err) && check_range("min_p", s->min_p, 0, 1, err) &&
           check_range("repeat_penalty", s->repeat_penalty, 1e-3, 1e3, err) &&
           check_range("presence_penalty", s->presence_penalty, -1e3, 1e3, err) &&
           check_range("frequency_penalty", s->frequency_penalty, -1e3, 1e3, err);
}

static bool uses_xtc(const rf_sampling *s)
{
    return s->xtc_probability > 0 && s->xtc_threshold <= 0.5; /* two tokens cannot both pass a higher one */
}

rf_sampler *rf_sampler_new(const rf_sampling *settings, const rf_tokenizer *tokenizer, int n_vocab, int n_real_tokens,
                           rf_error *err)
{
    if (!check_settings(settings, n_vocab, err))
        return NULL;
    rf_sampler *sampler = rf_alloc(1, sizeof *sampler, err);
    if (!sampler)
        return NULL;
    uint64_t seed = settings->seeded ? settings->seed : rf_system_random();
    *sampler =
        (rf_sampler){settings, n_vocab, n_real_tokens, .random = {seed}, .dry = {settings, .tokenizer = tokenizer}};
    sampler->top = rf_alloc(RF_MAX(0, RF_MIN(settings->top_k, n_real_tokens)), sizeof(rf_token), err);
    sampler->seen = rf_alloc(n_vocab, sizeof(bool), err);
    sampler->xtc_values = rf_alloc(uses_xtc(settings) ? n_real_tokens : 0, sizeof(float), err);
    if (!sampler->top || !sampler->seen || !sampler->xtc_values || !rf_logits_init(&sampler->row, n_vocab, err)) {
        rf_sampler_free(sampler);
        return NULL;
    }
    return sampler;
}

void rf_sampler_free(rf_sampler *sampler)
{
    if (!sampler)
        return;
    rf_logits_free(&sampler->row);
    rf_dry_free(&sampler->dry);
    free(sampler->xtc_values);
    free(sampler->top);
    free(sampler->seen);
    free(sampler);
}

static bool scan_finite(rf_sampler *sampler, const float *logits, int n, rf_error *err)
{
    if (rf_logits_scan(&sampler->row, logits, n))
        return true;
    return rf_fail(err, RF_ERR_DEVICE,
                   "the model's output is not finite; its file may be damaged, so try `riffle check` on it");
}

/* Marks the token as seen. Returns true the first time, until clear_seen. */
static bool mark_seen(rf_sampler *sampler, rf_token token)
{
    bool seen = sampler->seen[token];
    sampler->seen[token] = true;
    return !seen;
}

static void clear_seen(rf_sampler *sampler, const rf_token *tokens, int n)
{
    for (int i = 0; i < n; i++)
        if (!rf_is_image_token(tokens[i]))
            sampler->seen[tokens[i]] = false;
}

static void penalise_repeats(rf_sampler *sampler, float *logits, rf_token_history past)
{
    int window = sampler->settings->repeat_window;
    int n = window < 0 ? past.n_tokens : RF_MIN(window, past.n_tokens);
    const rf_token *recent = past.tokens + past.n_tokens - n;
    float penalty = sampler->settings->repeat_penalty;
    for (int i = 0; i < n; i++)
        if (!rf_is_image_token(recent[i]) && mark_seen(sampler, recent[i]))
            logits[recent[i]] *= logits[recent[i]] > 0 ? 1 / penalty : penalty;
    clear_seen(sampler, recent, n);
}

static void penalise_reply(rf_sampler *sampler, float *logits, rf_token_history past)
{
    const rf_sampling *s = sampler->settings;
    const rf_token *reply = past.tokens + past.n_prompt;
    int n = past.n_tokens - past.n_prompt;
    for (int i = 0; i < n; i++)
        logits[reply[i]] -= s->frequency_penalty + (mark_seen(sampler, reply[i]) ? s->presence_penalty : 0);
    clear_seen(sampler, reply, n);
}

bool rf_sampler_load(rf_sampler *sampler, float *logits, rf_token_history past, rf_error *err)
{
    const rf_sampling *s = sampler->settings;
    if (!scan_finite(sampler, logits, sampler->n_real_tokens, err))
        return false;
    bool penalises_repeats = s->repeat_penalty != 1;
    bool penalises_reply = s->presence_penalty != 0 || s->frequency_penalty != 0;
    for (int i = 0; i < s->n_biases; i++)
        logits[s->biases[i].token] += s->biases[i].bias;
    if (penalises_repeats)
        penalise_repeats(sampler, logits, past);
    if (penalises_reply)
        penalise_reply(sampler, logits, past);
    if (rf_dry_is_on(s) && !rf_dry_apply(&sampler->dry, logits, sampler->n_vocab, past.tokens, past.n_tokens, err))
        return false;
    bool is_changed = s->n_biases || penalises_repeats || penalises_reply || rf_dry_is_on(s);
    if (is_changed && !rf_sampler_reload(sampler))
        return rf_fail(err, RF_ERR_INPUT, "logit_bias leaves no token to choose; ban fewer of them");
    return true;
}

bool rf_sampler_reload(rf_sampler *sampler)
{
    rf_logits_scan(&sampler->row, sampler->row.values, sampler->n_real_tokens);
    return sampler->row.max > BANNED && sampler->row.max < INFINITY;
}

/* Top-p by rejection sampling, which needs no sort. A token is in the nucleus if the likelier tokens have less than
 * top_p of the mass. If the sampled token is not, the whole nucleus is likelier than it, so the next draw is among
 * those tokens only. */
static rf_token draw_from_nucleus(rf_sampler *sampler, float inv_temperature, float min_logit, double mass,
                                  double nucleus_mass)
{
    rf_logits *row = &sampler->row;
    for (;;) {
        rf_token token = rf_logits_draw(row, inv_temperature, min_logit, mass, &sampler->random);
        if (row->values[token] == row->max)
            return token;
        min_logit = nextafterf(row->values[token], INFINITY);
        mass = rf_logits_mass(row, inv_temperature, min_logit);
        if (mass < nucleus_mass)
            return token;
    }
}

/* The standard deviation of the logits that can be chosen. */
static double spread_of(const rf_logits *row)
{
    double sum = 0, sum_of_squares = 0;
    int n = 0;
    for (rf_token token = 0; token < row->n; token++) {
        if (row->values[token] == -INFINITY)
            continue;
        double below_max = (double)row->max - row->values[token];
        sum += below_max;
        sum_of_squares += below_max * below_max;
        n++;
    }
    return sqrt(fmax(sum_of_squares / n - sum / n * sum / n, 0));
}

/* The lowest logit that top-n-sigma and top-k keep. Neither depends on the temperature. */
static float rank_cutoff(rf_sampler *sampler)
{
    const rf_sampling *s = sampler->settings;
    rf_logits *row = &sampler->row;
    float min_logit = s->top_n_sigma > 0 ? (float)(row->max - s->top_n_sigma * spread_of(row)) : -INFINITY;
    if (s->top_k > 0 && s->top_k < row->n) {
        int n_top = rf_logits_top(row, s->top_k, sampler->top);
        min_logit = fmaxf(min_logit, row->values[sampler->top[n_top - 1]]);
    }
    return min_logit;
}

/* The lowest logit that top-p keeps of those from `min_logit` up, by bisection. */
static float nucleus_cutoff(rf_logits *row, float inv_temperature, float min_logit, double top_p)
{
    double nucleus_mass = top_p * rf_logits_mass(row, inv_temperature, min_logit);
    if (rf_logits_mass(row, inv_temperature, row->max) >= nucleus_mass)
        return row->max;
    float enough = fmaxf(min_logit, row->max - 64 / inv_temperature); /* lower logits have no mass */
    float too_high = row->max;
    for (;;) {
        float middle = enough / 2 + too_high / 2;
        if (middle <= enough || middle >= too_high)
            return enough;
        if (rf_logits_mass(row, inv_temperature, middle) >= nucleus_mass)
            enough = middle;
        else
            too_high = middle;
    }
}

/* The lowest logit that top-n-sigma, top-k, top-p and min-p keep. */
static float filter_cutoff(rf_sampler *sampler, float inv_temperature)
{
    const rf_sampling *s = sampler->settings;
    rf_logits *row = &sampler->row;
    float min_logit = rank_cutoff(sampler);
    if (s->top_p < 1)
        min_logit = nucleus_cutoff(row, inv_temperature, min_logit, s->top_p);
    if (s->min_p > 0)
        min_logit = fmaxf(min_logit, row->max + logf(s->min_p) / inv_temperature);
    return min_logit;
}

/* XTC ("exclude top choices"): of the tokens whose probability reaches the threshold, only the least likely stays. As
 * in llama-server, that probability is among the tokens that the filters keep, and before the temperature.
 *
 * It works on a copy, since a grammar may reject the token and draw from the row again. */
static rf_token draw_without_top_choices(rf_sampler *sampler, bool is_greedy)
{
    const rf_sampling *s = sampler->settings;
    rf_logits *row = &sampler->row;
    float inv_temperature = is_greedy ? 1 : (float)(1 / s->temperature);
    float min_logit = filter_cutoff(sampler, inv_temperature);

    const float *values = row->values;
    float threshold = fmaxf(min_logit, row->max + (float)log(s->xtc_threshold * rf_logits_mass(row, 1, min_logit)));
    float max_logit = row->max;
    for (rf_token token = 0; token < row->n; token++)
        if (values[token] >= threshold && values[token] > BANNED)
            max_logit = fminf(max_logit, values[token]);
    for (rf_token token = 0; token < row->n; token++)
        sampler->xtc_values[token] = values[token] > max_logit ? -INFINITY : values[token];
    sampler->xtc_max_logit = max_logit;

    rf_logits_scan(row, sampler->xtc_values, row->n);
    double mass = rf_logits_mass(row, inv_temperature, min_logit);
    rf_token token =
        is_greedy ? rf_logits_best(row) : rf_logits_draw(row, inv_temperature, min_logit, mass, &sampler->random);
    rf_logits_scan(row, values, row->n);
    return token;
}

rf_token rf_sampler_draw(rf_sampler *sampler)
{
    const rf_sampling *s = sampler->settings;
    rf_logits *row = &sampler->row;
    bool is_greedy = s->temperature < MIN_TEMPERATURE;
    sampler->xtc_max_logit = INFINITY;
    if (s->top_k == 1 || s->top_p == 0)
        return rf_logits_best(row);
    if (uses_xtc(s) && rf_random_unit(&sampler->random) < s->xtc_probability)
        return draw_without_top_choices(sampler, is_greedy);
    if (is_greedy)
        return rf_logits_best(row);

    /* Top-n-sigma, top-k and min-p become a lower bound on the logit. Top-p is a share of what the first two leave. */
    float inv_temperature = 1 / s->temperature;
    float min_logit = rank_cutoff(sampler);
    double mass = s->top_p < 1 ? rf_logits_mass(row, inv_temperature, min_logit) : 0;
    double nucleus_mass = s->top_p * mass;
    if (s->min_p > 0)
        min_logit = fmaxf(min_logit, row->max + logf(s->min_p) / inv_temperature);
    if (s->min_p > 0 || s->top_p == 1)
        mass = rf_logits_mass(row, inv_temperature, min_logit);
    if (s->top_p < 1 && mass > nucleus_mass)
        return draw_from_nucleus(sampler, inv_temperature, min_logit, mass, nucleus_mass);
    return rf_logits_draw(row, inv_temperature, min_logit, mass, &sampler->random);
}

void rf_sampler_distribution(rf_sampler *sampler, rf_token token, bool was_drawn, float *logits)
{
    const rf_sampling *s = sampler->settings;
    const rf_logits *row = &sampler->row;
    for (rf_token other = 0; other < sampler->n_vocab; other++)
        logits[other] = BANNED;
    logits[token] = 0;
    if (!was_drawn || s->temperature < MIN_TEMPERATURE || s->top_k == 1 || s->top_p == 0)
        return;

    float inv_temperature = 1 / s->temperature;
    float min_logit = filter_cutoff(sampler, inv_temperature);
    for (rf_token other = 0; other < row->n; other++) {
        float value = row->values[other];
        if (value >= min_logit && value <= sampler->xtc_max_logit)
            logits[other] = fmaxf((value - row->values[token]) * inv_temperature, BANNED);
    }
}

bool rf_sampler_logprobs(rf_sampler *sampler, const float *logits, int n_top, rf_top_logprobs *logprobs, rf_error *err)
{
    rf_logits *row = &sampler->row;
    if (!scan_finite(sampler, logits, sampler->n_vocab, err))
        return false;
    logprobs->log_total = row->max + log(rf_logits_mass(row, 1, -INFINITY));
    if (n_top && sampler->n_real_tokens < sampler->n_vocab)
        rf_logits_scan(row, logits, sampler->n_real_tokens);
    logprobs->n_top = rf_logits_top(row, RF_MIN(n_top, RF_MAX_TOP_LOGPROBS), logprobs->top);
    return true;
}
