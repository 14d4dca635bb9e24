/* All that an upstream says, through to what a client of any API gets. It must not matter where the bytes are split.
 *
 * The input is a digit for the route, a byte of options and a byte that picks the splits. Answers follow, separated by
 * form feeds: one for each of `pages`, and then one for each time that the request is sent. Each begins with a digit
 * that picks its status.
 *
 * The whole way costs twenty times what the reply's parsers do, so only one length of input in four takes it. */
#include "json_mutator.h"
#include "net/sse.h"
#include "offline.h"
#include "upstream/errors.h"
#include "upstream/response.h"

enum { STREAMED = 1, LONG_PROMPT = 2, TWO_REPLICAS = 4 };
enum { N_DIALECTS = 5, BROKEN_OFF = 201 };

static const char *const pages[] = {"/v1/models", "/props", "/api/ps", "/tokenize"};
static const int statuses[] = {200, 400, 401, 404, 413, 429, 500, 503, 302, BROKEN_OFF};

static rf_str page_answers[RF_COUNT(pages)], replies;
static size_t max_piece_bytes;

/* Each piece has an allocation of its own, so that reading past its end is seen. */
static bool deliver(rf_fetch *fetch, rf_str body, rf_error *err)
{
    rf_random random = {max_piece_bytes};
    bool ok = true;
    while (ok && body.n && !fetch->has_enough) {
        size_t n = max_piece_bytes ? 1 + below(&random, RF_MIN(body.n, max_piece_bytes)) : body.n;
        char *piece = malloc(n);
        assert(piece);
        ok = fetch->take(fetch->context, (rf_str){memcpy(piece, body.p, n), n}, err);
        free(piece);
        body = rf_str_from(body, n);
    }
    return ok;
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
bool __wrap_rf_fetch_run(const rf_peer *peer, rf_fetch *fetch, rf_error *err)
{
    (void)peer;
    rf_str answer = fetch->take ? rf_fuzz_field(&replies, '\f') : RF_STR("");
    for (size_t i = 0; i < RF_COUNT(pages); i++)
        if (strcmp(fetch->route, pages[i]) == 0)
            answer = page_answers[i];
    fetch->status = statuses[(rf_fuzz_byte(&answer) - '0') % RF_COUNT(statuses)];
    if (!fetch->take || !rf_fetch_succeeded(fetch))
        rf_buf_put(&fetch->content, answer);
    else if (!deliver(fetch, answer, err))
        return false;
    if (fetch->status != BROKEN_OFF || fetch->has_enough)
        return true;
    rf_error_set(err, RF_ERR_IO, "it broke off");
    err->http.status = 502;
    fetch->failure = RF_FETCH_CONNECTION;
    return false;
}

/* One body suits every API. */
static void write_request(rf_buf *out, unsigned options)
{
    rf_buf text = {0};
    for (int i = 0; options & LONG_PROMPT && i < 70; i++)
        rf_buf_printf(&text, "Shelf %d holds dust.\n\n", i);
    rf_buf_puts(&text, "What is on shelf 7?");
    json_t *body = json_pack("{s:s, s:b, s:s, s:s, s:[{s:s, s:s}, {s:s, s:s}], s:i, s:[s], s:[{s:s}, {s:s, s:s}]}",
                             "model", "big", "stream", options & STREAMED, "prompt", "A", "input", text.p, "messages",
                             "role", "assistant", "content", "A", "role", "user", "content", text.p, "max_tokens", 9,
                             "stop_sequences", "END", "tools", "name", "f", "type", "custom", "name", "g");
    rf_json_dump(out, body);
    json_decref(body);
    rf_buf_free(&text);
}

static void travel(const route *to, unsigned options)
{
    rf_buf body = {0};
    write_request(&body, options);
    config.upstream.n_urls = options & TWO_REPLICAS ? 2 : 1;
    proxy.replicas = rf_replicas_open(&config, &(rf_error){0});
    assert(proxy.replicas && rf_replicas_context(proxy.replicas) > 0);
    json_t *objects = post(to, rf_buf_str(&body));
    const json_t *error = received.status == 200 ? NULL : json_object_get(json_array_get(objects, 0), "error");
    assert(!error || !strstr(json_string_value(json_object_get(error, "message")), config.upstream.key));
    json_decref(objects);
    rf_replicas_close(proxy.replicas);
    rf_buf_free(&body);
}

static bool take_object(void *response, json_t *object, bool is_whole, rf_error *err)
{
    static const rf_peer peer;
    return rf_is_upstream_error(object) ? rf_upstream_error_of_object(&peer, object, err)
                                        : rf_response_add(response, object, is_whole, err);
}

static bool take_bytes(void *framing, rf_str bytes, rf_error *err)
{
    return rf_sse_parser_push(framing, bytes, err);
}

/* Writes out the events that a reply's bytes make. */
static rf_buf events_of(rf_str reply, bool is_relayed, bool streamed)
{
    rf_error err;
    rf_request *request = rf_request_new(&err);
    rf_stream *stream = rf_stream_new(request, 0, &err);
    request->is_relayed = is_relayed;
    json_array_append_new(request->held, request->passed = json_pack("{s:b}", "stream", streamed));
    rf_response response = {request, .stream = stream};
    rf_sse_parser framing = {take_object, .context = &response};
    rf_report report = {.compressed = true};
    if (deliver(&(rf_fetch){.take = take_bytes, .context = &framing}, reply, &err) &&
        rf_sse_parser_end(&framing, &err) && rf_response_end(&response, &report, &err))
        rf_stream_finish(stream, response.finish, response.stop, &report);
    else
        rf_stream_fail(stream, &err);

    rf_buf text = {0};
    rf_event event = {0};
    for (rf_event_kind last = RF_EVENT_TEXT; last != RF_EVENT_DONE && last != RF_EVENT_ERROR; last = event.kind) {
        bool came = rf_stream_next(stream, &event, 0);
        assert(came && rf_utf8_valid_prefix(event.text) == event.text.n && (!event.error || *event.error->message));
        assert(event.kind != RF_EVENT_ARGUMENTS || last == RF_EVENT_CALL || last == RF_EVENT_ARGUMENTS);
        rf_buf_printf(&text, "%d %d %s ", event.kind, event.finish, event.error ? event.error->message : "");
        rf_buf_put(&text, event.text);
    }
    rf_sse_parser_free(&framing);
    rf_response_free(&response);
    rf_stream_close(stream);
    return text;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t n_bytes)
{
    if (!runtime.scorer)
        open_service();
    rf_str input = {(const char *)bytes, n_bytes};
    const route *to = &routes[(rf_fuzz_byte(&input) - '0') % N_DIALECTS];
    unsigned options = rf_fuzz_byte(&input), piece_bytes = rf_fuzz_byte(&input) % 32 + 1;
    for (size_t i = 0; i < RF_COUNT(pages); i++)
        page_answers[i] = rf_fuzz_field(&input, '\f');
    replies = input;

    rf_fuzz_byte(&input); /* the status */
    rf_str reply = rf_fuzz_field(&input, '\f');
    max_piece_bytes = 0;
    rf_buf whole = events_of(reply, to->dialect->read_relayed, options & STREAMED);
    max_piece_bytes = piece_bytes;
    rf_buf split = events_of(reply, to->dialect->read_relayed, options & STREAMED);
    assert(rf_str_equal(rf_buf_str(&whole), rf_buf_str(&split)));
    rf_buf_free(&whole);
    rf_buf_free(&split);
    if (n_bytes % 4 == 0)
        travel(to, options);
    return 0;
}
