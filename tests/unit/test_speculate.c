/* Speculation below the engine: lookup, verification on every device there is, and the controller on a made-up clock.
 */
#include <math.h>
#include <stdio.h>

#include "base/macros.h"
#include "base/random.h"
#include "engine/decode.h"
#include "os/file.h"
#include "sample/sampler.h"
#include "speculate/heads.h"
#include "speculate/lookup.h"
#include "support/check.h"

enum { N_VOCAB = 512, N_USERS = 3, N_TOKENS = 150 };

static rf_error err;

static rf_draft look_up(const rf_token *text, int n_text, const rf_token *source, int n_source)
{
    rf_seq seq = {.n_tokens = n_text - 1};
    rf_draft draft = {&seq, text, source, n_source, .n_wanted = 5}, *drafts = &draft;
    assert_true(rf_lookup()->propose(rf_lookup(), &drafts, 1, &err));
    return draft;
}

static void test_lookup_follows_loops_and_the_source(void **state)
{
    (void)state;
    rf_draft loop = look_up((rf_token[]){9, 1, 2, 1, 2}, 5, NULL, 0);
    assert_memory_equal(loop.draft_tokens, ((rf_token[]){1, 2, 1, 2, 1}), 5 * sizeof(rf_token));
    assert_int_equal(look_up((rf_token[]){1, 2, 3}, 3, NULL, 0).n_draft_tokens, 0);
    assert_int_equal(look_up((rf_token[]){1}, 1, NULL, 0).n_draft_tokens, 0);

    /* The text has lost 3 and 4, which the source still has. */
    rf_draft left_out = look_up((rf_token[]){1, 2, 0, 7, 1, 2}, 6, (rf_token[]){1, 2, 3, 4}, 4);
    assert_int_equal(left_out.n_draft_tokens, 2);
    assert_memory_equal(left_out.draft_tokens, ((rf_token[]){3, 4}), 2 * sizeof(rf_token));
}

static void test_lookup_takes_the_last_of_the_longest_matches(void **state)
{
    (void)state;
    static rf_token text[10000];
    rf_random random = {1};
    for (int round = 0; round < 200; round++) {
        int n = 2 + rf_random_below(&random, RF_COUNT(text) - 2), n_kinds = 2 + rf_random_below(&random, 60);
        for (int i = 0; i < n; i++)
            text[i] = rf_random_below(&random, n_kinds);
        int longest = 1, want = RF_NO_TOKEN;
        for (int end = 0; end < n - 1; end++) {
            int length = 0;
            while (length <= end && text[end - length] == text[n - 1 - length])
                length++;
            if (length >= longest)
                longest = length, want = text[end + 1];
        }
        rf_draft draft = look_up(text, n, NULL, 0);
        assert_int_equal(draft.n_draft_tokens ? draft.draft_tokens[0] : RF_NO_TOKEN, want);
    }
}

/* A proposer that reads the future tokens from past the end of the draft's text, and gets a given share of them right.
 */
typedef struct {
    rf_proposer base;
    double accuracy;
    rf_random random;
    int n_calls;
    bool fails;
    int n_paused_steps, n_steps_since_pause, n_passes;
} oracle;

static bool propose_future(rf_proposer *proposer, rf_draft *const *drafts, int n_drafts, rf_error *error)
{
    oracle *s = (oracle *)proposer;
    s->n_calls++;
    for (int i = 0; i < n_drafts; i++)
        for (const rf_token *next = drafts[i]->text + drafts[i]->seq->n_tokens + 1;; next++)
            if (!rf_draft_add(drafts[i], *next ^ (rf_random_unit(&s->random) >= s->accuracy), 0.5f))
                break;
    s->n_passes += proposer->is_parallel ? 1 : drafts[0]->n_draft_tokens;
    return !s->fails || rf_fail(error, RF_ERR_DEVICE, "it broke");
}

static oracle new_oracle(rf_method method, double accuracy)
{
    return (oracle){{method, RF_MAX_DRAFT_TOKENS, .propose = propose_future}, accuracy, .random = {method}};
}

typedef struct {
    rf_backend *be;
    rf_model *model;
    rf_kv_pool *kv_pool;
    rf_runner *runner;
    rf_controller controller;
    float logits[RF_EXACT_ROWS * N_VOCAB];
} rig;

static void open_rig(rig *r, const char *name, rf_device device, rf_kv_type kv_type)
{
    rf_path path;
    rf_kv_pool_layout layout;
    rf_expect_ok(rf_path_format(&path, &err, "%s/%s", RF_TINY_MODELS, name), &err);
    rf_expect_ok(r->be = rf_backend_open(device, 1, &err), &err);
    rf_expect_ok(r->model = rf_model_open(path.text, &err), &err);
    rf_expect_ok(rf_model_place(r->model, r->be, (rf_placement){0}, &err), &err);
    if (!rf_kv_pool_layout_get(&layout, r->be, r->model, 0, kv_type, kv_type, &err))
        rf_expect_ok(rf_kv_pool_layout_get(&layout, r->be, r->model, 0, RF_KV_F16, RF_KV_F16, &err), &err);
    rf_expect_ok(r->kv_pool = rf_kv_pool_new(r->be, &layout, 32, 2 * N_USERS, &err), &err);
    rf_expect_ok(r->runner = rf_runner_new(r->model, &err), &err);
}

static void close_rig(rig *r)
{
    rf_runner_free(r->runner);
    rf_kv_pool_free(r->kv_pool);
    rf_model_close(r->model);
    r->be->close(r->be);
}

static rf_seq *decode_plainly(rig *r, const rf_token *text, int n_tokens, float *rows)
{
    rf_seq *seq = rf_seq_new(r->kv_pool, &err);
    for (int i = 0; i < n_tokens; i++) {
        rf_batch_item item = {seq, text + i, 1, 1, .logits = rows + (size_t)i * N_VOCAB};
        rf_expect_ok(rf_forward(r->runner, &item, 1, NULL, &err), &err);
    }
    return seq;
}

/* Users whose text is fixed, with the rows that steps of one token gave for it. */
typedef struct {
    rf_token text[N_TOKENS + 1];
    float rows[N_TOKENS * N_VOCAB];
    int n_read;
    rf_seq *seq;
    rf_speculation speculation;
} user;

static bool check_row(void *context, int i, float *logits, rf_token *token)
{
    user *u = ((user **)context)[i];
    assert_memory_equal(logits, u->rows + (size_t)u->n_read * N_VOCAB, N_VOCAB * sizeof *logits);
    *token = u->text[++u->n_read];
    return true;
}

/* One step, at a random draft length, for a random subset of the unfinished users. False if all are finished. */
static bool step_some(rig *r, user *users, rf_random *random)
{
    user *present[N_USERS];
    rf_decode_slot slots[N_USERS];
    int n = 0;
    for (user *u = users; u < users + N_USERS; u++)
        if (u->n_read < N_TOKENS && (!n || rf_random_below(random, 2))) {
            rf_expect_ok(rf_seq_reserve(u->seq, RF_EXACT_ROWS, &err), &err);
            slots[n] = (rf_decode_slot){&u->speculation, u->seq, u->text, .n_left = N_TOKENS - u->n_read};
            present[n++] = u;
        }
    r->controller.fixed_length = 1 + rf_random_below(random, RF_MAX_DRAFT_TOKENS);
    rf_decode_context decoder = {&r->controller, r->runner, r->logits, N_VOCAB, check_row, present};
    rf_expect_ok(!n || rf_decode_step(&decoder, slots, n, &err), &err);
    for (int i = 0; i < n; i++)
        assert_int_equal(present[i]->seq->n_tokens, present[i]->n_read);
    return n;
}

static void check_rows_are_the_same(const char *name, rf_device device, rf_kv_type kv_type)
{
    static rig r;
    static user users[N_USERS];
    rf_random random = {kv_type + 1};
    oracle proposer = new_oracle(RF_MTP, 0.8);
    open_rig(&r, name, device, kv_type);
    rf_controller_init(&r.controller, 1);
    r.controller.proposers[RF_MTP] = &proposer.base;
    for (user *u = users; u < users + N_USERS; u++) {
        *u = (user){.seq = rf_seq_new(r.kv_pool, &err)};
        for (int i = 0; i <= N_TOKENS; i++)
            u->text[i] = rf_random_below(&random, N_VOCAB);
        rf_seq_free(decode_plainly(&r, u->text, N_TOKENS, u->rows));
    }
    while (step_some(&r, users, &random))
        ;
    for (user *u = users; u < users + N_USERS; u++) {
        rf_draft_stats stats = u->speculation.draft_stats[RF_MTP];
        assert_int_equal(stats.accepted + u->speculation.n_steps, N_TOKENS);
        assert_in_range(stats.accepted, N_TOKENS / 3, stats.drafted - 20);
        rf_seq_free(u->seq);
    }
    close_rig(&r);
}

static void check_all_architectures(rf_device device)
{
    static const char *const names[] = {"llama",     "qwen2",    "qwen3",   "qwen35",
                                        "qwen35moe", "gemma4-e", "gpt-oss", "muse-glimmer"};
    for (size_t i = 0; i < RF_COUNT(names); i++) {
        check_rows_are_the_same(names[i], device, RF_KV_F16);
        check_rows_are_the_same(names[i], device, 1 + i % (RF_KV_TYPE_LIMIT - 1));
    }
}

static void test_verified_rows_are_the_bits_of_plain_steps(void **state)
{
    (void)state;
    check_all_architectures(RF_DEVICE_CPU);
}

static void test_verified_rows_are_the_bits_of_plain_steps_on_a_gpu(void **state)
{
    (void)state;
    rf_backend *best = rf_backend_open(RF_DEVICE_AUTO, 1, &err);
    bool has_gpu = best && best->on_gpu;
    if (best)
        best->close(best);
    if (!has_gpu)
        rf_skip_without_gpu();
    check_all_architectures(RF_DEVICE_AUTO);
}

/* Replies of three tokens, each drawn from the two likeliest, against the probabilities of all eight. */
enum { N_PROMPT = 3, DEPTH = 3, N_PATHS = 1 << DEPTH, N_DRAWS = 1500 };

#define TEMPERATURE 2.0
#define CHI_SQUARE_LIMIT 35 /* seven degrees of freedom pass it once in 100,000 */

typedef struct {
    rf_token text[N_PROMPT + DEPTH], drafted[N_PROMPT + DEPTH];
    int n_written;
    rf_sampler *sampler;
    bool is_broken;
} sample;

static bool draw(void *context, int i, float *logits, rf_token *token)
{
    (void)i;
    sample *s = context;
    int at = N_PROMPT + s->n_written++;
    rf_expect_ok(rf_sampler_load(s->sampler, logits, (rf_token_history){s->text, at, N_PROMPT}, &err), &err);
    /* The classic mistake: after a rejection, drawing from the target again and not from what is left of it. */
    if ((*token = rf_sampler_draw(s->sampler)) != s->drafted[at] && s->is_broken)
        *token = rf_sampler_draw(s->sampler);
    s->text[at] = *token;
    return true;
}

/* Writes the reply whose choices are the bits of `path`, and returns its probability. */
static double walk(rig *r, rf_token *text, int path)
{
    double probability = 1;
    for (int at = N_PROMPT; at < N_PROMPT + DEPTH; at++, path /= 2) {
        rf_seq_free(decode_plainly(r, text, at, r->logits));
        const float *row = r->logits + (size_t)(at - 1) * N_VOCAB;
        rf_top_logprobs top;
        rf_sampler *sampler = rf_sampler_new(&(rf_sampling){.repeat_penalty = 1}, NULL, N_VOCAB, N_VOCAB, &err);
        rf_expect_ok(sampler && rf_sampler_logprobs(sampler, row, 2, &top, &err), &err);
        rf_sampler_free(sampler);
        text[at] = top.top[path % 2];
        probability /= 1 + exp((row[top.top[!(path % 2)]] - row[text[at]]) / TEMPERATURE);
    }
    return probability;
}

static double chi_square(rig *r, bool is_broken)
{
    rf_sampling settings = {TEMPERATURE, .top_k = 2, .top_p = 1, .repeat_penalty = 1, .seeded = true, .seed = 7};
    sample s = {.sampler = rf_sampler_new(&settings, NULL, N_VOCAB, N_VOCAB, &err), .is_broken = is_broken};
    rf_token paths[N_PATHS][N_PROMPT + DEPTH] = {0};
    double probability[N_PATHS], counts[N_PATHS] = {0}, sum = 0;
    for (int path = 0; path < N_PATHS; path++)
        probability[path] = walk(r, paths[path], path);
    memcpy(s.drafted, paths[0], sizeof s.drafted);

    rf_speculation speculation = {0};
    rf_decode_context decoder = {&r->controller, r->runner, r->logits, N_VOCAB, draw, &s};
    rf_seq *prompt = decode_plainly(r, s.text, N_PROMPT - 1, r->logits);
    for (int n = 0; n < N_DRAWS; n++) {
        rf_seq *seq = rf_seq_fork(prompt, prompt->n_tokens, &err);
        memcpy(s.text, s.drafted, sizeof s.text);
        for (s.n_written = 0; s.n_written < DEPTH;) {
            rf_decode_slot slot = {&speculation, seq, s.text, .n_left = DEPTH - s.n_written};
            rf_expect_ok(rf_decode_step(&decoder, &slot, 1, &err), &err);
        }
        for (int path = 0; path < N_PATHS; path++)
            counts[path] += memcmp(s.text, paths[path], sizeof s.text) == 0;
        rf_seq_free(seq);
    }
    rf_seq_free(prompt);
    rf_sampler_free(s.sampler);
    assert_in_range(speculation.draft_stats[RF_MTP].accepted, N_DRAWS / 2,
                    speculation.draft_stats[RF_MTP].drafted - 200);
    for (int path = 0; path < N_PATHS; path++)
        sum += pow(counts[path] - N_DRAWS * probability[path], 2) / (N_DRAWS * probability[path]);
    printf("chi-square of a %s rule: %.1f\n", is_broken ? "broken" : "sound", sum);
    return sum;
}

static void test_sampling_keeps_its_distribution_unless_the_rule_is_broken(void **state)
{
    (void)state;
    static rig r;
    oracle proposer = new_oracle(RF_MTP, 1);
    open_rig(&r, "qwen35", RF_DEVICE_AUTO, RF_KV_F16);
    rf_controller_init(&r.controller, DEPTH - 1);
    r.controller.proposers[RF_MTP] = &proposer.base;
    assert_true(chi_square(&r, false) < CHI_SQUARE_LIMIT);
    assert_true(chi_square(&r, true) > CHI_SQUARE_LIMIT);
    close_rig(&r);
}

static void test_costs_are_measured_for_every_draft_length(void **state)
{
    (void)state;
    static rig r;
    rf_step_costs costs;
    open_rig(&r, "qwen35", RF_DEVICE_AUTO, RF_KV_F16);
    rf_expect_ok(rf_step_costs_measure(&costs, r.model, r.kv_pool, &err), &err);
    for (int length = 0; length < RF_EXACT_ROWS; length++)
        assert_true(costs.ms[length] > 0 && isfinite(costs.ms[length]));
    close_rig(&r);
}

/* A machine on which a row after the first `n_free_rows` costs `row_steps`. Its speed jitters, and jumps now and then.
 * Its steps are so long that the proposers' time is negligible. */
typedef struct {
    int n_free_rows;
    double row_steps;
    rf_controller controller;
    rf_speculation speculation;
    rf_random random;
    double pass_steps; /* if not 0, what the controller finds that a pass of the MTP proposer costs */
} machine;

static void start_machine(machine *m, int n_free_rows, double row_steps, oracle *oracles, int n_oracles)
{
    *m = (machine){n_free_rows, row_steps, .random = {3}};
    rf_controller_init(&m->controller, 0);
    for (int i = 0; i < n_oracles; i++)
        m->controller.proposers[oracles[i].base.method] = &oracles[i].base;
}

/* Returns the speed-up over plain steps. */
static double decode_on(machine *m, int n_tokens)
{
    static rf_token text[8192];
    for (size_t i = 0; i < RF_COUNT(text); i++)
        text[i] = 2 * (rf_token)i;
    rf_seq seq = {0};
    double n_steps = 0, step_ms = 1e4;
    while (seq.n_tokens < n_tokens) {
        rf_decode_slot slot = {&m->speculation, &seq, text, .n_left = n_tokens - seq.n_tokens};
        if (m->pass_steps)
            m->controller.proposer_costs[RF_MTP].pass[0] = m->pass_steps;
        rf_controller_draft(&m->controller, &slot, 1);
        const rf_token *truth = text + seq.n_tokens + 1;
        int n = 1;
        while (n <= slot.draft_length && slot.chosen->draft_tokens[n - 1] == truth[n - 1])
            n++;
        rf_controller_learn(&m->controller, &slot, truth, n);
        double steps = 1 + m->row_steps * RF_MAX(1 + slot.draft_length - m->n_free_rows, 0);
        if (!rf_random_below(&m->random, 100))
            step_ms = 1e4 * (1 + rf_random_below(&m->random, 3));
        rf_cost_filter_note(&m->controller.costs, 1 + slot.draft_length,
                            step_ms * steps * (0.95 + 0.1 * rf_random_unit(&m->random)));
        n_steps += steps;
        seq.n_tokens += n;
    }
    return n_tokens / n_steps;
}

static double best_speed_up(const machine *m, double accuracy)
{
    double best = 1, n_tokens = 1;
    for (int length = 1; length <= RF_MAX_DRAFT_TOKENS; length++) {
        n_tokens += pow(accuracy, length);
        best = RF_MAX(best, n_tokens / (1 + m->row_steps * RF_MAX(1 + length - m->n_free_rows, 0)));
    }
    return best;
}

static void test_the_controller_comes_near_the_best_length_and_never_far_under_plain(void **state)
{
    (void)state;
    static const double accuracies[] = {0, 0.3, 0.6, 0.9}, row_steps[] = {0.02, 0.15, 0.5, 1};
    static machine m;
    for (int n_free_rows = 1; n_free_rows <= 4; n_free_rows += 3)
        for (size_t i = 0; i < RF_COUNT(accuracies) * RF_COUNT(row_steps); i++) {
            oracle proposer = new_oracle(RF_MTP, accuracies[i % RF_COUNT(accuracies)]);
            start_machine(&m, n_free_rows, row_steps[i / RF_COUNT(accuracies)], &proposer, 1);
            double got = decode_on(&m, 6000), best = best_speed_up(&m, proposer.accuracy);
            if (got < RF_MAX(0.97, 0.85 * best))
                fail_msg("accuracy %g, %d free rows, then %g each: %.3f where %.3f is possible", proposer.accuracy,
                         n_free_rows, m.row_steps, got, best);
        }
}

static void test_the_controller_follows_the_better_proposer(void **state)
{
    (void)state;
    static machine m;
    oracle oracles[] = {new_oracle(RF_MTP, 0.2), new_oracle(RF_DFLASH, 0.85)};
    start_machine(&m, 1, 0.1, oracles, 2);
    decode_on(&m, 3000);
    assert_true(oracles[1].n_calls > 10 * oracles[0].n_calls);

    RF_SWAP(double, oracles[0].accuracy, oracles[1].accuracy);
    oracles[0].n_calls = oracles[1].n_calls = 0;
    decode_on(&m, 3000);
    assert_true(oracles[0].n_calls > 5 * oracles[1].n_calls);
}

static void count_pauses(rf_proposer *proposer, bool is_paused)
{
    oracle *head = (oracle *)proposer;
    head->n_paused_steps += is_paused;
    head->n_steps_since_pause = is_paused ? 0 : head->n_steps_since_pause + 1;
}

static bool propose_unless_paused(rf_proposer *proposer, rf_draft *const *drafts, int n_drafts, rf_error *error)
{
    const oracle *head = (oracle *)proposer;
    assert_true(!head->n_paused_steps || head->n_steps_since_pause > 4);
    return propose_future(proposer, drafts, n_drafts, error);
}

static void test_only_a_failing_head_is_paused_and_it_comes_back(void **state)
{
    (void)state;
    static machine m;
    oracle head = new_oracle(RF_MTP, 0.4);
    head.base.set_paused = count_pauses;
    head.base.propose = propose_unless_paused;
    start_machine(&m, 1, 0.15, &head, 1);
    decode_on(&m, 3000);
    assert_int_equal(head.n_paused_steps, 0);

    head.accuracy = 0;
    start_machine(&m, 1, 0.15, &head, 1);
    decode_on(&m, 3000);
    assert_true(head.n_paused_steps > 2200);

    head.accuracy = 0.9;
    assert_true(decode_on(&m, 3000) > 2);

    head.accuracy = 0; /* it has been useful, so a hard passage leaves no gap in its keys and values */
    head.n_paused_steps = 0;
    decode_on(&m, 3000);
    assert_int_equal(head.n_paused_steps, 0);
}

/* The costs are about those of a 27B on a GPU. The first reply pays for the first trials. */
static void test_a_useless_head_costs_under_a_hundredth_of_a_short_reply(void **state)
{
    (void)state;
    enum { N_REPLY = 384 };
    static const double upkeep_steps = 0.018;
    static machine m;
    for (int is_parallel = 0; is_parallel < 2; is_parallel++) {
        oracle head = new_oracle(RF_MTP, 0);
        head.base.set_paused = count_pauses;
        head.base.is_parallel = is_parallel;
        start_machine(&m, 1, 0.04, &head, 1);
        m.pass_steps = is_parallel ? 0.2 : 0.06;
        for (int reply = 0; reply < 4; reply++) {
            m.speculation = (rf_speculation){0};
            head.n_passes = head.n_paused_steps = 0;
            double n_steps = N_REPLY / decode_on(&m, N_REPLY);
            n_steps += head.n_passes * m.pass_steps + (N_REPLY - head.n_paused_steps) * upkeep_steps;
            assert_true(N_REPLY / n_steps > 0.99);
        }
    }
}

static void test_images_do_not_hide_the_language_of_a_text(void **state)
{
    (void)state;
    enum { N_IDS = 100, N_TEXT = 1000 };
    rf_token text[N_TEXT];
    for (rf_token before_image = N_IDS - 1; before_image <= N_IDS; before_image++) {
        for (int i = 0; i < N_TEXT; i++)
            text[i] = i < 300 ? before_image : -2;
        text[N_TEXT - 1] = N_IDS;
        assert_true(rf_is_image_token(text[300]));
        assert_int_equal(rf_text_suits_short_vocab(text, N_TEXT, N_IDS), before_image < N_IDS);
    }
}

static int count_many_missing(rf_proposer *proposer, const rf_draft *draft)
{
    (void)draft;
    return ((oracle *)proposer)->n_calls ? 0 : 500;
}

static bool catch_up(rf_proposer *proposer, const rf_draft *draft, rf_error *error)
{
    (void)proposer, (void)draft, (void)error;
    return true;
}

/* How many tokens of a reply are decoded before a proposer that must first prefill 500 tokens is used. */
static int count_wait(int usual_length)
{
    static machine m;
    static const rf_token text[256];
    oracle proposer = new_oracle(RF_DRAFT_MODEL, 1);
    proposer.base.count_missing = count_many_missing;
    proposer.base.catch_up = catch_up;
    start_machine(&m, 1, 0.1, &proposer, 1);
    for (int i = 0; i < RF_RECENT_REPLIES; i++)
        rf_controller_end_reply(&m.controller, &(rf_speculation){.n_tokens = usual_length});
    for (rf_seq seq = {0}; !proposer.n_calls && seq.n_tokens < 200; seq.n_tokens++) {
        rf_decode_slot slot = {&m.speculation, &seq, text, .n_left = 4096};
        rf_controller_draft(&m.controller, &slot, 1);
        rf_controller_learn(&m.controller, &slot, text, 1);
    }
    return m.speculation.n_tokens - 1;
}

static void test_a_long_prompt_is_not_read_again_for_a_short_reply(void **state)
{
    (void)state;
    assert_int_equal(count_wait(300), 0);
    assert_in_range(count_wait(4), 4, 30);
}

static void test_lookup_takes_over_once_a_model_has_found_the_passage(void **state)
{
    (void)state;
    static machine m;
    rf_token text[100];
    for (int i = 0; i < 100; i++)
        text[i] = i % 50;
    oracle proposer = new_oracle(RF_MTP, 1);
    start_machine(&m, 1, 0.01, &proposer, 1);
    m.controller.proposers[RF_LOOKUP] = rf_lookup();
    m.controller.proposer_costs[RF_MTP].pass[0] = 0.001;
    m.speculation.acceptance[RF_MTP].counts[5].n_accepted = 100;
    m.speculation.acceptance[RF_MTP].counts[5].n_drafted = 100;
    rf_seq seq = {.n_tokens = 49};
    rf_decode_slot slot = {&m.speculation, &seq, text, .n_left = 40};
    rf_controller_draft(&m.controller, &slot, 1);
    assert_in_range(slot.n_model_tokens, 2, 8);
    assert_true(slot.draft_length > slot.n_model_tokens);
    assert_memory_equal(slot.chosen->draft_tokens, text + 50, slot.draft_length * sizeof *text);
}

static void test_a_proposer_that_fails_is_left_out_and_named(void **state)
{
    (void)state;
    static machine m;
    oracle proposer = new_oracle(RF_DFLASH, 1);
    proposer.fails = true;
    start_machine(&m, 1, 0.1, &proposer, 1);
    assert_true(decode_on(&m, 100) == 1);
    assert_int_equal(proposer.n_calls, 1);
    assert_string_equal(m.speculation.failure.message, "dflash stopped guessing: it broke");
}

int main(int argc, char **argv)
{
    cmocka_set_test_filter(argc > 1 ? argv[1] : NULL);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_lookup_follows_loops_and_the_source),
        cmocka_unit_test(test_lookup_takes_the_last_of_the_longest_matches),
        cmocka_unit_test(test_verified_rows_are_the_bits_of_plain_steps),
        cmocka_unit_test(test_verified_rows_are_the_bits_of_plain_steps_on_a_gpu),
        cmocka_unit_test(test_sampling_keeps_its_distribution_unless_the_rule_is_broken),
        cmocka_unit_test(test_costs_are_measured_for_every_draft_length),
        cmocka_unit_test(test_the_controller_comes_near_the_best_length_and_never_far_under_plain),
        cmocka_unit_test(test_the_controller_follows_the_better_proposer),
        cmocka_unit_test(test_only_a_failing_head_is_paused_and_it_comes_back),
        cmocka_unit_test(test_a_useless_head_costs_under_a_hundredth_of_a_short_reply),
        cmocka_unit_test(test_images_do_not_hide_the_language_of_a_text),
        cmocka_unit_test(test_a_long_prompt_is_not_read_again_for_a_short_reply),
        cmocka_unit_test(test_lookup_takes_over_once_a_model_has_found_the_passage),
        cmocka_unit_test(test_a_proposer_that_fails_is_left_out_and_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
