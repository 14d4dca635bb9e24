/* The scheduler: batching, preemption, hang-ups and the queue. */
#include <math.h>
#include <pthread.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/random.h"
#include "cache/folder.h"
#include "os/clock.h"
#include "os/file.h"
#include "support/engine_fixture.h"

/* Each user's reply among the others equals the one from an engine that serves one at a time. */
static void compare_with_alone(int n_users, int max_tokens)
{
    reply alone[MAX_USERS];
    rf_stream *streams[MAX_USERS];
    start_engine();
    for (int i = 0; i < n_users; i++)
        alone[i] = good_reply(submit(new_request(i, 1 + i * 37 % 150, max_tokens)));
    start_engine();
    pause_at_step(1);
    for (int i = 0; i < n_users; i++)
        streams[i] = submit(new_request(i, 1 + i * 37 % 150, max_tokens));
    resume_steps();
    for (int i = 0; i < n_users; i++) {
        reply together = good_reply(streams[i]);
        assert_int_equal(together.hash, alone[i].hash);
        assert_int_equal(together.report.reply_tokens, alone[i].report.reply_tokens);
        assert_int_equal(together.finish, RF_FINISH_LENGTH);
    }
    assert_int_equal(spy.n_mixed, 0);
}

static void users_together_get_what_they_would_alone(void **state)
{
    (void)state;
    config.n_parallel = MAX_USERS;
    config.n_context = 8192;
    compare_with_alone(MAX_USERS, 24);
    assert_in_range(spy.most_spans, 4, RF_EXACT_ROWS);
}

static void short_prompts_share_a_step(void **state)
{
    (void)state;
    rf_stream *streams[4];
    start_engine();
    pause_at_step(1);
    rf_stream *first = submit(new_request(9, 1, 1));
    wait_for_pause();
    int n_steps = spy.n_steps;
    for (int i = 0; i < 4; i++)
        streams[i] = submit(new_request(i, 4, 1));
    resume_steps();
    good_reply(first);
    reply together[4];
    for (int i = 0; i < 4; i++)
        together[i] = good_reply(streams[i]);
    assert_in_range(spy.n_steps - n_steps, 1, 2); /* a hybrid stops for a snapshot */
    start_engine();
    for (int i = 0; i < 4; i++)
        assert_int_equal(good_reply(submit(new_request(i, 4, 1))).hash, together[i].hash);
}

static void replies_that_outgrow_the_kv_pool_are_preempted(void **state)
{
    (void)state;
    config.n_context = 1100; /* 29 pages: three are admitted, and each then wants 18 */
    compare_with_alone(3, -1);
    assert_in_range(spy.most_spans, 2, 3);
}

static void a_long_prompt_holds_nobody_up(void **state)
{
    (void)state;
    config.n_context = 8192;
    start_engine();
    spy.chunk_us = 20000;
    pause_at_step(3);
    rf_stream *slow = submit(new_request(1, 4000, 1));
    wait_for_pause();
    rf_stream *quick = submit(new_request(2, 20, 5));
    resume_steps();
    good_reply(quick);
    rf_event event;
    assert_true(rf_stream_next(slow, &event, 0) && event.kind == RF_EVENT_PROGRESS && event.share_done < 0.9);
    rf_stream_close(slow);
}

static void a_hang_up_stops_the_work_and_the_retry_resumes(void **state)
{
    (void)state;
    start_engine();
    reply cold = good_reply(submit(new_request(1, 900, 4)));
    start_engine();
    pause_at_step(5);
    rf_stream *stream = submit(new_request(1, 900, 4));
    wait_for_pause();
    int n_steps = spy.n_steps;
    assert_int_equal(rf_engine_status_get(engine).prefilled_tokens, 4 * CHUNK_ROWS);
    rf_stream_close(stream);
    resume_steps();
    while (rf_engine_status_get(engine).n_requests == 0)
        usleep(200);
    assert_int_equal(spy.n_steps, n_steps);
    assert_int_equal(rf_engine_status_get(engine).n_failed, 0);

    reply retry = good_reply(submit(new_request(1, 900, 4)));
    assert_int_equal(retry.report.cached_tokens, 5 * CHUNK_ROWS);
    assert_int_equal(retry.report.prefilled_tokens, 900 - 5 * CHUNK_ROWS);
    assert_int_equal(retry.hash, cold.hash);
}

static void the_same_prompt_twice_at_once_is_prefilled_once(void **state)
{
    (void)state;
    start_engine();
    pause_at_step(1);
    rf_stream *first = submit(new_request(1, 600, 20)), *second = submit(new_request(1, 600, 20));
    resume_steps();
    reply a = good_reply(first), b = good_reply(second);
    assert_int_equal(a.hash, b.hash);
    assert_int_equal(a.report.prefilled_tokens + b.report.prefilled_tokens, 601);
}

static void a_full_queue_refuses(void **state)
{
    (void)state;
    config.n_parallel = 1;
    config.n_queued = 1;
    start_engine();
    pause_at_step(1);
    rf_stream *running = submit(new_request(1, 10, 3)), *waiting = submit(new_request(2, 10, 3));
    wait_for_pause();
    rf_expect_error(rf_engine_submit(engine, new_request(3, 10, 3), &err), &err, "busy");
    assert_int_equal(err.code, RF_ERR_BUSY);
    rf_engine_status status = rf_engine_status_get(engine);
    assert_true(status.n_running == 1 && status.n_waiting == 1);
    resume_steps();
    good_reply(running);
    good_reply(submit(new_request(3, 10, 3)));
    good_reply(waiting);
    status = rf_engine_status_get(engine);
    assert_true(status.n_requests == 3 && status.reply_tokens == 9 && status.n_running + status.n_waiting == 0);
}

/* A reply's tokens, sent back as a prompt, get the log probabilities that they had; also when that prompt is cached. */
static void prompt_logprobs_equal_the_reply_s(void **state)
{
    (void)state;
    enum { N = 150 };
    rf_token tokens[N] = {0};
    float logprobs[N] = {0};
    start_engine();
    rf_request *request = new_request(1, 1, N - 1);
    request->prompt_logprobs = true;
    rf_stream *stream = submit(request);
    rf_event event;
    for (int n = 0; n < N && rf_stream_next(stream, &event, -1);)
        if (event.kind == RF_EVENT_LOGPROB) {
            assert_int_equal(event.in_prompt, n == 0);
            tokens[n] = event.chosen.token;
            logprobs[n++] = event.chosen.logprob;
        }
    good_reply(stream);
    assert_true(isnan(logprobs[0]));

    request = new_request(1, N, 0);
    request->tokens = tokens;
    request->prompt_logprobs = true;
    request->top_logprobs = 3;
    stream = submit(request);
    for (int n = 0; n < N && rf_stream_next(stream, &event, -1);)
        if (event.kind == RF_EVENT_LOGPROB) {
            assert_true(event.in_prompt && event.chosen.token == tokens[n] && event.n_top == (n ? 3 : 0));
            assert_memory_equal(&event.chosen.logprob, &logprobs[n++], sizeof(float));
        }
    reply end = good_reply(stream);
    assert_true(end.n_logprobs == 0 && end.report.reply_tokens == 0 && end.finish == RF_FINISH_LENGTH);
}

static void a_schema_is_enforced_or_refused(void **state)
{
    (void)state;
    start_engine();
    for (int seed = 0; seed < 10; seed++) {
        rf_request *request = new_request(seed, 8, 400);
        request->schema = rf_json_parse(RF_STR("{\"enum\": [\"north pier\", 17, [true]]}"), &err);
        json_array_append_new(request->held, request->schema);
        reply r = good_reply(submit(request));
        json_t *value = rf_json_parse(rf_cstr(r.text), &err);
        rf_expect_ok(value, &err);
        assert_true(json_integer_value(value) == 17 || json_is_true(json_array_get(value, 0)) ||
                    rf_str_is(rf_json_str(value), "north pier"));
        assert_int_equal(r.finish, RF_FINISH_END);
        json_decref(value);
    }
    rf_request *request = new_request(1, 8, 4);
    request->schema = json_pack("{ssss}", "type", "string", "pattern", "^([a-z$");
    json_array_append_new(request->held, request->schema);
    rf_expect_error(rf_engine_submit(engine, request, &err), &err, "pattern");
    assert_int_equal(rf_engine_status_get(engine).n_waiting, 0);
}

static void *submit_and_hang_up(void *seed)
{
    rf_random random = {*(int *)seed};
    int n_failed = 0;
    for (int n_admitted = 0; n_admitted < 25 && !n_failed;) {
        rf_error error;
        rf_request *request = new_request(rf_random_below(&random, 3), 1 + rf_random_below(&random, 300), 8);
        rf_stream *stream = rf_engine_submit(engine, request, &error);
        rf_engine_status_get(engine);
        n_admitted += stream != NULL;
        if (!stream) {
            n_failed += error.code != RF_ERR_BUSY;
            usleep(1000);
        } else if (rf_random_below(&random, 3) == 0) {
            rf_stream_next(stream, &(rf_event){0}, rf_random_below(&random, 3));
            rf_stream_close(stream);
        } else {
            n_failed += read_reply(stream).report.reply_tokens != 8;
        }
    }
    return n_failed ? seed : NULL;
}

static void many_threads_come_and_go(void **state)
{
    (void)state;
    rf_path temporary;
    rf_expect_ok(rf_folder_make_temporary(&temporary, &err), &err);
    const char *folder = config.cache_dir = temporary.text;
    config.cache_disk_bytes = 2 * RF_MIB;
    config.ignore_self_test = true;
    config.n_context = 320;
    config.n_parallel = 3;
    config.n_queued = 2;
    start_engine();
    int seeds[] = {1, 2, 3, 4, 5, 6};
    pthread_t threads[RF_COUNT(seeds)];
    for (size_t i = 0; i < RF_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, submit_and_hang_up, &seeds[i]), 0);
    for (size_t i = 0; i < RF_COUNT(threads); i++) {
        void *failed;
        pthread_join(threads[i], &failed);
        assert_null(failed);
    }
    assert_true(rf_engine_status_get(engine).cached_tokens > 0);
    tear_down_engine(NULL);
    size_t n_bytes;
    rf_expect_ok(rf_prompts_clear(folder, &n_bytes, &err), &err);
    assert_in_range(n_bytes, 1, config.cache_disk_bytes);
    rf_path prompts;
    rf_expect_ok(rf_prompts_folder(&prompts, folder, &err), &err);
    assert_false(rf_is_folder(prompts.text));
    assert_int_equal(rf_remove_tree(folder), 0);
}

static void an_idle_engine_sleeps(void **state)
{
    (void)state;
    start_engine();
    good_reply(submit(new_request(1, 200, 4)));
    double before_ms = rf_cpu_time_ms();
    usleep(200000);
    assert_true(rf_cpu_time_ms() - before_ms < 5);
}

/* An optional argument is a pattern that chooses among the tests. */
int main(int argc, char **argv)
{
    cmocka_set_test_filter(argc > 1 ? argv[1] : NULL);
    const struct CMUnitTest tests[] = {
        TEST_ON_BOTH(users_together_get_what_they_would_alone),
        TEST_ON_BOTH(short_prompts_share_a_step),
        TEST_ON_BOTH(replies_that_outgrow_the_kv_pool_are_preempted),
        TEST_ON(a_long_prompt_holds_nobody_up, "llama"),
        TEST_ON_BOTH(a_hang_up_stops_the_work_and_the_retry_resumes),
        TEST_ON_BOTH(the_same_prompt_twice_at_once_is_prefilled_once),
        TEST_ON(a_full_queue_refuses, "llama"),
        TEST_ON_BOTH(prompt_logprobs_equal_the_reply_s),
        TEST_ON(a_schema_is_enforced_or_refused, "llama"),
        TEST_ON_BOTH(many_threads_come_and_go),
        TEST_ON(an_idle_engine_sleeps, "llama"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
