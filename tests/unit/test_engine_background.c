/* The background prefill of a conversation that was served compressed. */
#include <unistd.h>

#include "base/macros.h"
#include "compress/signals/calibration_text.h"
#include "engine/memory_plan.h"
#include "support/engine_fixture.h"

static void set_up_background(void)
{
    config.background_prefill = RF_BACKGROUND_ON;
    config.plan.min_tokens = 100;
    config.plan.keep = 0.2;
    config.n_context = 4096;
}

static void await_background(void)
{
    while (rf_engine_status_get(engine).n_background)
        usleep(200);
}

/* The first turn about the notes. The schema makes a random model's reply a text that can be sent back. */
static rf_request *new_first_turn(void)
{
    rf_request *request = new_notes_chat(RF_COMPRESS_AUTO);
    request->max_tokens = 100;
    request->schema = json_pack("{ss}", "const", "7 7 7 7 7 7 7 7 7 7 7 7 7 7 7 7");
    json_array_append_new(request->held, request->schema);
    return request;
}

static rf_request *new_second_turn(const reply *first, rf_compress_mode mode)
{
    rf_request *request = new_notes_chat(mode);
    rf_message *messages = rf_arena_alloc(&request->arena, 3, sizeof *messages, &err);
    messages[0] = request->chat.messages[0];
    messages[1] = (rf_message){RF_ASSISTANT, .content = rf_arena_copy(&request->arena, rf_cstr(first->text), &err)};
    messages[2] = (rf_message){RF_USER, .content = rf_calibration_question(0)};
    request->chat = (rf_chat){messages, .n_messages = 3};
    request->max_tokens = 12;
    return request;
}

/* Serves the first turn, and holds the engine's thread in the background prefill's third chunk. */
static reply pause_in_background(void)
{
    spy.chunk_us = 50000;
    reply first = good_reply(submit(new_first_turn()));
    assert_true(first.report.compressed);
    pause_at_step(3);
    wait_for_pause();
    spy.chunk_us = 0;
    return first;
}

static void after_a_background_prefill_the_next_turn_is_exact(void **state)
{
    (void)state;
    set_up_background();
    start_engine();
    reply first = good_reply(submit(new_first_turn()));
    assert_true(first.report.compressed && !first.report.used_background_prefill);
    await_background();
    int n_whole = first.report.prompt_tokens + first.report.reply_tokens - 1;
    assert_in_range(rf_engine_status_get(engine).background_tokens, n_whole - 2 * RF_PAGE_TOKENS, n_whole);

    rf_request *stranger = new_second_turn(&first, RF_COMPRESS_OFF);
    stranger->tenant = rf_tenant_with_salt(stranger->tenant, RF_STR("another"));
    reply cold = good_reply(submit(stranger));
    assert_true(cold.report.cached_tokens == 0 && !cold.report.used_background_prefill);

    reply second = good_reply(submit(new_second_turn(&first, RF_COMPRESS_AUTO)));
    assert_true(!second.report.compressed && second.report.used_background_prefill && !second.report.signals);
    assert_true(second.report.prefilled_tokens < 150);
    assert_int_equal(second.hash, cold.hash);
}

static void a_background_prefill_is_its_tenants_and_includes_the_reply(void **state)
{
    (void)state;
    set_up_background();
    start_engine();
    rf_tenant tenant = rf_tenant_with_salt((rf_tenant){0}, RF_STR("mine"));
    rf_request *request = new_notes_chat(RF_COMPRESS_AUTO);
    request->tenant = tenant;
    request->max_tokens = 20;
    rf_tokens all = {0};
    rf_prompt prompt = {0};
    rf_expect_ok(rf_template_apply(rf_engine_status_get(engine).model->tpl, &request->chat, &prompt, &err), &err);
    RF_SWAP(rf_tokens, all, prompt.tokens);
    rf_stream *stream = submit(request);
    for (rf_event event; rf_stream_next(stream, &event, -1) && event.kind < RF_EVENT_DONE;)
        if (event.kind == RF_EVENT_LOGPROB)
            assert_true(rf_array_push(&all, event.chosen.token, &err));
    assert_true(good_reply(stream).report.compressed);
    await_background();

    reply replies[2];
    for (int is_mine = 0; is_mine < 2; is_mine++) {
        request = new_request(3, 0, 8);
        request->tokens = all.items, request->n_tokens = all.n, request->tenant = is_mine ? tenant : (rf_tenant){0};
        replies[is_mine] = good_reply(submit(request));
        assert_int_equal(replies[is_mine].report.cached_tokens, is_mine ? all.n - 1 : 0);
    }
    assert_int_equal(replies[0].hash, replies[1].hash);
    rf_prompt_free(&prompt);
    free(all.items);
}

static void a_request_preempts_a_background_prefill_which_then_resumes(void **state)
{
    (void)state;
    set_up_background();
    config.speculation.mode = RF_SPECULATE_OFF;
    start_engine();
    reply first = pause_in_background();
    int n_before = rf_engine_status_get(engine).background_tokens;
    rf_stream *stream = submit(new_request(2, 10, 5));
    pause_at_step(5); /* the request's last step, or its last but one on a hybrid */
    wait_for_pause();
    rf_engine_status status = rf_engine_status_get(engine);
    assert_true(status.n_running == 1 && status.n_background == 1);
    assert_in_range(status.background_tokens, n_before + 1, n_before + CHUNK_ROWS);

    /* A turn that comes now is still compressed, and takes the earlier turn's place in the background. */
    rf_stream *early = submit(new_second_turn(&first, RF_COMPRESS_AUTO));
    resume_steps();
    good_reply(stream);
    reply second = good_reply(early);
    assert_true(second.report.compressed);
    await_background();
    assert_true(rf_engine_status_get(engine).background_tokens < (uint64_t)second.report.prompt_tokens + 12);
    assert_true(good_reply(submit(new_second_turn(&first, RF_COMPRESS_AUTO))).report.used_background_prefill);
}

static void a_whole_turn_takes_over_an_unfinished_background_prefill(void **state)
{
    (void)state;
    set_up_background();
    start_engine();
    reply first = pause_in_background();
    pause_at_step(4);
    wait_for_pause();
    int n_done = rf_engine_status_get(engine).background_tokens;
    rf_stream *stream = submit(new_second_turn(&first, RF_COMPRESS_OFF));
    resume_steps();
    reply second = good_reply(stream);
    assert_true(second.report.used_background_prefill && second.report.cached_tokens > n_done);
    assert_int_equal(rf_engine_status_get(engine).n_background, 0);
    start_engine();
    assert_int_equal(good_reply(submit(new_second_turn(&first, RF_COMPRESS_OFF))).hash, second.hash);
}

static void a_background_prefill_evicts_nothing_that_is_in_use(void **state)
{
    (void)state;
    set_up_background();
    for (int is_paused = 0; is_paused < 2; is_paused++) {
        start_engine();
        int n_pool_tokens = rf_engine_status_get(engine).memory->n_pages * RF_PAGE_TOKENS;
        int n_each =
            (n_pool_tokens - 1200) / 2; /* two of these leave room for the compressed text, but not the whole */
        good_reply(submit(new_request(7, n_each, 1)));
        if (is_paused) {
            pause_in_background();
            pause_at_step(10);
            wait_for_pause();
            rf_stream *other = submit(new_request(8, n_each, 1));
            resume_steps();
            good_reply(other);
        } else {
            good_reply(submit(new_request(8, n_each, 1)));
            assert_true(good_reply(submit(new_first_turn())).report.compressed);
        }
        await_background();

        reply again = good_reply(submit(new_first_turn()));
        assert_true(again.report.compressed && again.report.prefilled_tokens <= RF_PAGE_TOKENS);
        for (int seed = 7; seed <= 8; seed++)
            assert_int_equal(good_reply(submit(new_request(seed, n_each, 1))).report.prefilled_tokens, 1);
    }
}

static void there_is_no_background_prefill_on_the_cpu_or_when_compression_is_forced(void **state)
{
    (void)state;
    set_up_background();
    for (int is_forced = 0; is_forced < 2; is_forced++) {
        config.background_prefill = is_forced ? RF_BACKGROUND_ON : RF_BACKGROUND_AUTO;
        start_engine();
        assert_true(
            good_reply(submit(new_notes_chat(is_forced ? RF_COMPRESS_ON : RF_COMPRESS_AUTO))).report.compressed);
        rf_engine_status status = rf_engine_status_get(engine);
        assert_true(status.n_background == 0 && status.background_tokens == 0);
    }
}

/* An optional argument is a pattern that chooses among the tests. */
int main(int argc, char **argv)
{
    cmocka_set_test_filter(argc > 1 ? argv[1] : NULL);
    const struct CMUnitTest tests[] = {
        TEST_ON_BOTH(after_a_background_prefill_the_next_turn_is_exact),
        TEST_ON_BOTH(a_background_prefill_is_its_tenants_and_includes_the_reply),
        TEST_ON_BOTH(a_request_preempts_a_background_prefill_which_then_resumes),
        TEST_ON_BOTH(a_whole_turn_takes_over_an_unfinished_background_prefill),
        TEST_ON_BOTH(a_background_prefill_evicts_nothing_that_is_in_use),
        TEST_ON(there_is_no_background_prefill_on_the_cpu_or_when_compression_is_forced, "llama"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
