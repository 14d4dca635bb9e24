#include "support/engine_fixture.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/random.h"
#include "compress/signals/calibration_text.h"
#include "os/file.h"

enum { N_WORDS = 256 };

backend_spy spy;
rf_engine_config config;
rf_engine *engine;
rf_error err;
static rf_path model_path;

static void spy_begin(rf_backend *be, const rf_batch_span *spans, int n_spans)
{
    int step = ++spy.n_steps, n_rows = spans[n_spans - 1].first_row + spans[n_spans - 1].n_rows;
    spy.most_spans = RF_MAX(spy.most_spans, n_spans);
    spy.n_mixed += n_spans > 1 && n_rows > RF_EXACT_ROWS;
    while (step == spy.paused_step)
        usleep(200);
    if (n_rows > RF_EXACT_ROWS)
        usleep(spy.chunk_us);
    spy.plain.begin(be, spans, n_spans);
}

static bool spy_finish(rf_backend *be, rf_error *error)
{
    int step = spy.n_steps;
    if (spy.fatal_step && step >= spy.fatal_step) {
        spy.plain.finish(be, error);
        be->is_lost = true;
        return rf_fail(error, RF_ERR_DEVICE, "the GPU fell off the bus");
    }
    if (!spy.plain.finish(be, error))
        return false;
    if (step && atomic_compare_exchange_strong(&spy.failing_step, &step, 0))
        return rf_fail(error, RF_ERR_DEVICE, "the GPU fell off the bus");
    return true;
}

static void spy_download(rf_backend *be, void *host, const void *from, size_t bytes)
{
    int step = spy.n_steps;
    spy.plain.download(be, host, from, bytes);
    if (step && atomic_compare_exchange_strong(&spy.poisoned_step, &step, 0))
        *(float *)host = NAN;
}

void pause_at_step(int n_steps)
{
    spy.paused_step = spy.n_steps + n_steps;
}

void wait_for_pause(void)
{
    while (spy.n_steps < spy.paused_step)
        usleep(200);
}

void resume_steps(void)
{
    spy.paused_step = 0;
}

int set_up_engine(void **state)
{
    rf_expect_ok(rf_path_format(&model_path, &err, "%s/%s", RF_TINY_MODELS, (const char *)*state), &err);
    config = (rf_engine_config){model_path.text, .n_context = 2048, .n_parallel = 4, .n_queued = MAX_USERS,
                                .plan = {RF_COMPRESS_OFF, .max_prompt = 1 << 18}};
    return 0;
}

void start_engine(void)
{
    rf_engine_close(engine);
    rf_backend *be = rf_cpu_open(1, NULL, &err);
    assert(be);
    memset(&spy, 0, sizeof spy);
    spy.plain = *be;
    be->begin = spy_begin;
    be->finish = spy_finish;
    be->download = spy_download;
    be->prefill_rows = CHUNK_ROWS;
    engine = rf_engine_open_on(be, &config, &err);
    rf_expect_ok(engine, &err);
}

int tear_down_engine(void **state)
{
    (void)state;
    resume_steps();
    rf_engine_close(engine);
    engine = NULL;
    return 0;
}

rf_request *new_request(uint64_t seed, int n_tokens, int max_tokens)
{
    rf_request *request = rf_request_new(&err);
    rf_token *tokens = rf_arena_alloc(&request->arena, n_tokens, sizeof *tokens, &err);
    rf_random random = {seed};
    for (int i = 0; i < n_tokens; i++)
        tokens[i] = rf_random_below(&random, N_WORDS);
    request->input = RF_INPUT_TOKENS;
    request->tokens = tokens;
    request->n_tokens = n_tokens;
    request->sampling.seeded = true;
    request->sampling.seed = seed;
    request->max_tokens = max_tokens;
    request->ignore_eos = true;
    request->top_logprobs = 0;
    return request;
}

rf_stream *submit(rf_request *request)
{
    rf_stream *stream = rf_engine_submit(engine, request, &err);
    rf_expect_ok(stream, &err);
    return stream;
}

reply read_reply(rf_stream *stream)
{
    reply r = {0};
    for (rf_event event; rf_stream_next(stream, &event, -1);) {
        if (event.kind == RF_EVENT_LOGPROB) {
            uint32_t bits;
            memcpy(&bits, &event.chosen.logprob, sizeof bits);
            r.hash = (r.hash * 1000003 + event.chosen.token) * 1000003 + bits;
            r.n_logprobs++;
        } else if (event.kind == RF_EVENT_TEXT) {
            snprintf(r.text + strlen(r.text), sizeof r.text - strlen(r.text), "%.*s", RF_STR_ARG(event.text));
        } else if (event.kind == RF_EVENT_ERROR) {
            r.error = *event.error;
            break;
        } else if (event.kind == RF_EVENT_DONE) {
            r.report = *event.report;
            r.finish = event.finish;
            break;
        }
    }
    rf_stream_close(stream);
    return r;
}

reply good_reply(rf_stream *stream)
{
    reply r = read_reply(stream);
    rf_expect_ok(r.error.code == RF_OK, &r.error);
    return r;
}

rf_request *new_notes_chat(rf_compress_mode mode)
{
    rf_buf text = {0};
    rf_calibration_text(&text, 1, RF_CALIBRATION_NOTES);
    rf_buf_printf(&text, "\n\n%.*s", RF_STR_ARG(rf_calibration_question(0)));
    rf_request *request = new_request(1, 0, 4);
    rf_message *message = rf_arena_alloc(&request->arena, 1, sizeof *message, &err);
    *message = (rf_message){RF_USER, .content = rf_arena_copy(&request->arena, rf_buf_str(&text), &err)};
    rf_buf_free(&text);
    request->input = RF_INPUT_CHAT, request->chat = (rf_chat){message, .n_messages = 1};
    request->compress.mode = mode;
    return request;
}
