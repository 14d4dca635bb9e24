/* The body of any POST, through to the prompt of a local model or the body for an upstream, and back as a reply.
 *
 * The input is the route's index as a byte from '0' on, a digit for the back end, and the body. */
#include "chat/schema.h"
#include "engine/vision_source.h"
#include "json_mutator.h"
#include "offline.h"
#include "os/process.h"

enum { LOCAL, UPSTREAM, PICKY_UPSTREAM, N_BACK_ENDS };

static unsigned back_end;
static int n_posted;
static rf_model *model;

static void check_text(rf_str text)
{
    assert(rf_utf8_valid_prefix(text) == text.n);
}

/* What request.h and chat.h promise to the engine. */
static void check_request(const rf_request *request)
{
    const rf_chat *chat = &request->chat;
    assert((request->input == RF_INPUT_CHAT) == (chat->n_messages > 0));
    for (int i = 0; i < chat->n_messages; i++) {
        check_text(chat->messages[i].content);
        check_text(chat->messages[i].reasoning);
        for (int j = 0; j < chat->messages[i].n_images; j++)
            assert(chat->messages[i].images[j].span.end <= chat->messages[i].content.n);
        for (int j = 0; j < chat->messages[i].n_calls; j++)
            check_text(chat->messages[i].calls[j].arguments);
    }
    assert(!chat->continue_last || chat->messages[chat->n_messages - 1].role == RF_ASSISTANT);
    assert(request->tool_choice != RF_TOOLS_NAMED || rf_tool_find(chat->tools, request->tool_name));
    assert(request->tool_choice != RF_TOOLS_REQUIRED || json_array_size(chat->tools));
    assert(request->max_tokens >= -1 && request->top_logprobs >= -1 && request->top_logprobs <= RF_MAX_TOP_LOGPROBS);
    for (int i = 0; i < request->n_stops; i++)
        assert(request->stops[i].n);
    for (int i = 0; i < request->sampling.n_biases; i++)
        assert((unsigned)request->sampling.biases[i].token < (unsigned)rf_tokenizer_size(model->tokenizer));
}

static void say(rf_stream *stream, rf_event event)
{
    bool written = rf_stream_write(stream, &event, &(rf_error){0});
    assert(written);
}

/* Renders the prompt, and answers with every kind of event that the request allows. */
static rf_stream *submit_locally(rf_request *request, rf_error *err)
{
    rf_target target = {.render = rf_target_of(model, 0).render};
    rf_prompt prompt = {0};
    rf_report report = {.reply_tokens = 2};
    bool ok = target.render(model, request, &prompt, err);
    report.prompt_tokens = report.prefilled_tokens = rf_prompt_length(&prompt);
    rf_prompt_free(&prompt);
    if (!ok) {
        rf_request_free(request);
        return NULL;
    }
    rf_stream *stream = rf_stream_new(request, report.prompt_tokens, err);
    const json_t *tool = rf_tool_function(json_array_get(request->chat.tools, 0));
    rf_logprob half = {.text = RF_STR("\xC3"), .logprob = -1};
    if (request->input == RF_INPUT_CHAT)
        say(stream, (rf_event){RF_EVENT_REASONING, .text = RF_STR("Hm.")});
    if (request->top_logprobs >= 0)
        say(stream, (rf_event){RF_EVENT_LOGPROB, .chosen = half, .top = &half, .n_top = request->top_logprobs > 0});
    say(stream, (rf_event){RF_EVENT_TEXT, .text = RF_STR("é\n")});
    if (tool) {
        say(stream, (rf_event){RF_EVENT_CALL, .text = rf_json_str(json_object_get(tool, "name"))});
        say(stream, (rf_event){RF_EVENT_ARGUMENTS, .text = RF_STR("{\"input\": \"x\"}")});
    }
    if (request->n_stops)
        rf_stream_finish(stream, RF_FINISH_STOP_STRING, request->stops[0], &report);
    else
        rf_stream_finish(stream, tool ? RF_FINISH_TOOL_CALLS : RF_FINISH_LENGTH, RF_STR(""), &report);
    return stream;
}

static rf_stream *submit(rf_engine *calls, rf_request *request, rf_error *err)
{
    check_request(request);
    return back_end == LOCAL ? submit_locally(request, err) : submit_upstream(calls, request, err);
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
bool __wrap_rf_fetch_run(const rf_peer *peer, rf_fetch *fetch, rf_error *err)
{
    (void)peer;
    if (!fetch->take) { /* a capability probe */
        fetch->status = 200;
        rf_buf_puts(&fetch->content, "{\"default_generation_settings\": {\"n_ctx\": 1024}}");
        return true;
    }
    json_t *body = json_loadb(fetch->body.p, fetch->body.n, JSON_ALLOW_NUL, NULL);
    assert(json_is_object(body) && !json_object_get(body, "riffle"));
    assert(json_array_size(json_object_get(body, "messages")) || json_object_get(body, "prompt"));
    json_decref(body);
    if (back_end == PICKY_UPSTREAM && !n_posted++) {
        fetch->status = 400;
        rf_buf_puts(&fetch->content, "The template refuses this.");
        return true;
    }
    fetch->status = 200;
    return fetch->take(fetch->context, RF_STR("{\"choices\": [{\"message\": {\"content\": \"Hi.\"}}]}"), err);
}

/* The `context` that /api/generate returns is accepted in the next request. */
static void check_context(const route *to, const json_t *last)
{
    json_t *context = json_object_get(last, "context");
    if (!context || back_end != LOCAL)
        return;
    json_t *body = json_pack("{s:s, s:O}", "prompt", "More.", "context", context);
    rf_buf text = {0};
    rf_json_dump(&text, body);
    json_decref(post(to, rf_buf_str(&text)));
    assert(received.status == 200);
    rf_buf_free(&text);
    json_decref(body);
}

/* documents.c has what pdftotext writes. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
bool __wrap_rf_process_run(const rf_process *process, rf_process_result *result, rf_error *err)
{
    (void)err;
    *result = (rf_process_result){.end = RF_PROCESS_EXITED};
    rf_buf_put(&result->output, rf_str_from(process->input, strlen("%PDF-")));
    return true;
}

/* A stand-in that has gone stale could have every request refused, which the fuzzer would not mind. */
static void check_plain_request_passes(void)
{
    lease.model = model;
    lease.tokenizer = model->tokenizer;
    json_decref(post(&routes[0], RF_STR("{\"messages\": [{\"role\": \"user\", \"content\": \"Hi.\"}]}")));
    assert(received.status == 200);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    static rf_backend no_backend;
    if (!model) {
        rf_error err;
        open_service();
        engine.submit = submit;
        proxy.replicas = rf_replicas_open(&config, &err);
        model = rf_model_open(RF_TINY_MODELS "/qwen35-vision", &err);
        assert(proxy.replicas && model && rf_vision_attach(model, &(rf_vision_options){.max_tokens = 8}, &err));
        model->weights.be = &no_backend; /* no weight is read */
        check_plain_request_passes();
    }
    rf_str input = {(const char *)bytes, n_bytes};
    const route *to = &routes[(rf_fuzz_byte(&input) - '0') % (sizeof routes / sizeof *routes)];
    back_end = rf_fuzz_byte(&input) % N_BACK_ENDS;
    lease.model = back_end == LOCAL ? model : NULL;
    lease.tokenizer = back_end == LOCAL ? model->tokenizer : NULL;
    n_posted = 0;
    json_t *replies = post(to, input);
    assert(received.status == 200 || received.status == 400);
    check_context(to, json_array_get(replies, json_array_size(replies) - 1));
    json_decref(replies);
    return 0;
}
