"""Upstream mode against a mock: the upstream's replies and failures, as the client gets them."""

import json
import random
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from mock_upstream import Call, Upstream, chunk, dead_url, fail, front, whole
from proxying import CHAT, HELLO, fixtures, piece, without_report
from serving import read_events, wait_until
from test_plan import document

pair, upstream, server = fixtures()


def test_a_stream_passes_as_it_comes(upstream, server):
    first, *rest = [chunk({"content": "a", "z": 1}), chunk(finish="stop"), {"choices": [], "usage": {}, "timings": {}}]
    seen = threading.Event()
    upstream.script.append(lambda call: (call.stream(first), seen.wait(30) and call.write(*rest, "[DONE]")))
    with server.open(CHAT, HELLO | {"stream": True}) as connection:
        events = read_events(connection.getresponse())
        assert next(events) == first
        seen.set()
        finish, last, done = events
    assert [finish, without_report(last), done] == [*rest, "[DONE]"] and last["riffle"]["ttft_ms"] > 0
    assert upstream.last == HELLO | {"stream": True}


@pytest.mark.parametrize("seed", range(4))
def test_it_makes_no_difference_where_a_stream_is_cut_into_pieces(upstream, server, seed):
    events = [chunk({"content": "é"}), chunk({"content": "b"}), chunk(finish="length")]
    spread = "".join(f"data: {line}\n" for line in json.dumps(events[1], indent=1).split("\n"))
    text = f": ping\r\n\r\nevent: x\r\ndata:{json.dumps(events[0], ensure_ascii=False)}\r\n\r\n{spread}\n"
    rest, rng = f"{text}data: {json.dumps(events[2])}".encode(), random.Random(seed)

    def dribble(call, rest=rest):
        call.begin()
        while rest:
            rest = rest[call.wfile.write(rest[: rng.randrange(1, 40)]) :]
            time.sleep(0.001)

    upstream.script.append(dribble)
    assert [without_report(event) for event in server.stream(CHAT, HELLO)[:-1]] == events


@pytest.mark.parametrize("newline", ["\n", "\r", "\r\n"])
def test_a_reply_may_have_a_byte_order_mark_and_any_line_ends(upstream, server, newline):
    lines = json.dumps(event := chunk({"content": "a"}, "stop"), indent=1).split("\n")
    streamed = "".join(f"data: {line}{newline}" for line in lines) + newline
    upstream.script += [
        lambda c, text=text: c.send(text.encode("utf-8-sig")) for text in (streamed, newline.join(lines))
    ]
    assert without_report(server.stream(CHAT, HELLO)[0]) == without_report(server.post(CHAT, HELLO)) == event


@pytest.mark.parametrize("number", [1e308, 1e-308, -1, 2**31 - 1, 2**28 - 2])
def test_counts_and_times_that_make_no_sense_do_no_harm(build, number):
    timings = dict.fromkeys(["cache_n", "prompt_n", "predicted_n", "prompt_ms", "predicted_ms"], number)
    with Upstream() as upstream, front(build, upstream) as server:
        upstream.usual = lambda call: call.send(whole(timings=timings))
        for _ in range(2):
            reply = server.post("/v1/responses", {"input": document(1)})
            assert 0 < reply["usage"]["total_tokens"] < 2**31 and 0 <= reply["riffle"]["prefill_ms"] < 1e6


def test_a_client_that_does_not_read_holds_the_upstream_back(upstream, server):
    n_chunks, piece, stalled = 25_000, chunk({"content": "a" * 4000}), threading.Event()

    def flood(call):
        call.begin()
        for _ in range(n_chunks):
            if not select.select([], [call.connection], [], 1)[1]:
                stalled.set()
            call.write(piece)
            if stalled.is_set():
                break
        call.write(chunk(finish="stop"), "[DONE]")

    upstream.script.append(flood)
    with server.open(CHAT, HELLO | {"stream": True}) as connection:
        assert stalled.wait(60)
        *pieces, _, done = read_events(connection.getresponse())
    assert done == "[DONE]" and all(event == piece for event in pieces)


def test_a_reply_in_the_other_form_is_converted(upstream, server):
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    upstream.script.append(lambda c: c.send(whole({"tool_calls": [call]}, "tool_calls", extra=1)))
    only, done = server.stream(CHAT, HELLO)
    assert (only["object"], only["extra"], done) == ("chat.completion.chunk", 1, "[DONE]") and "riffle" in only
    assert only["choices"][0]["delta"]["tool_calls"] == [call | {"index": 0}]
    upstream.script.append(lambda c: c.stream(chunk({"content": "a"}), chunk({"content": "b"}, "length"), "[DONE]"))
    choice = server.post(CHAT, HELLO)["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("ab", "length")


@pytest.mark.parametrize(
    "pieces",
    [
        [piece(0, "", "a"), piece(0, '{"x"'), piece(0, ": 1}"), piece(1, "", "b")],
        [piece(0, '{"x"', "a"), piece(1, "{", "b"), piece(0, ": 1}"), piece(1, "}")],
        [piece(0, {"x": 1}, "a"), piece(0, {}, "b")],
    ],
)
def test_reasoning_and_calls_reach_another_dialect(upstream, server, pieces):
    calls = [chunk({"tool_calls": [piece]}) for piece in pieces]
    upstream.script.append(lambda c: c.stream(chunk({"reasoning": "Hm."}), *calls, chunk(finish="stop")))
    reply = server.post("/v1/messages", HELLO | {"max_tokens": 9})
    thinking, *uses = reply["content"]
    assert (thinking["thinking"], reply["stop_reason"]) == ("Hm.", "tool_use")
    assert [(use["name"], use["input"]) for use in uses] == [("a", {"x": 1}), ("b", {})]


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_cancels_upstream(upstream, server, stream):
    upstream.script.append(lambda call: (stream and call.stream(chunk({"content": "a"})), call.await_hang_up()))
    with server.open(CHAT, HELLO | {"stream": stream}):
        wait_until(lambda: upstream.calls)
    assert upstream.hung_up.wait(10)


def test_two_hundred_streams_run_at_once(upstream, server):
    together = threading.Barrier(200, timeout=60)
    upstream.script += [lambda call: (together.wait(), call.answer())] * 200
    with ThreadPoolExecutor(200) as pool:
        assert {events[-1] for events in pool.map(lambda _: server.stream(CHAT, HELLO), range(200))} == {"[DONE]"}


# Failures


@pytest.mark.parametrize("status", [400, 404, 422, 429, 500, 503])
@pytest.mark.parametrize("stream", [False, True])
def test_an_error_keeps_its_status_and_meaning(upstream, server, status, stream):
    error = {"message": "Not now.", "type": "their_type", "param": "top_k", "code": "their_code"}
    upstream.script.append(
        lambda c: (time.sleep(0.3 * (status == 429)), c.send({"error": error}, status, {"Retry-After": "17"}))
    )
    response = server.request(CHAT, HELLO | {"stream": stream})
    assert (response.status, response.headers["Retry-After"], response.json) == (status, "17", {"error": error})
    assert len(upstream.calls) == 1 and "Not now." not in server.log


def test_an_error_takes_the_shape_of_the_clients_api(upstream, server):
    upstream.script.append(lambda call: call.send({"object": "error", "message": "Slow down."}, 429))
    error = server.post("/v1/messages", HELLO | {"max_tokens": 1}, 429)["error"]
    assert error == {"type": "rate_limit_error", "message": "Slow down."}


@pytest.mark.parametrize(
    "fault, status, words",
    [
        (lambda call: call.send(b"<html>Welcome</html>"), 502, "not JSON"),
        (lambda call: call.send(b'{"choices": [{'), 502, "not JSON"),
        (lambda call: call.send(b""), 502, "not JSON"),
        (lambda call: call.stream("{oops"), 502, "not JSON"),
        (lambda call: call.send(b'{"a": [' + b"0," * 2_000_000), 502, "limit of 2000000"),
        (lambda call: call.send({"status": "ok"}), 502, "no choices"),
        (lambda call: call.send(b"<h1>Bad \xff Gateway</h1>", 502), 502, "HTTP 502: <h1>Bad"),
        (lambda call: call.send(b"", 302, {"Location": "/v1/elsewhere"}), 502, "HTTP 302"),
        (lambda call: call.stream({"error": {"message": "Full.", "code": 503}}), 503, "Full."),
        (lambda call: None, 502, "cannot reach"),
    ],
)
def test_a_reply_that_makes_no_sense_is_a_clear_error(upstream, server, fault, status, words):
    upstream.script += [fault] * 2
    for stream in (False, True):
        assert words in server.post(CHAT, HELLO | {"stream": stream}, status)["error"]["message"]
    assert server.post(CHAT, HELLO)["choices"]


@pytest.mark.parametrize(
    "tail, words",
    [
        (b"", "was cut"),
        (b'data: {"choi', "was cut"),
        (b"data: no\n\n", "not JSON"),
        (b'data: {"error": "Oh."}\n', "Oh."),
    ],
)
def test_a_stream_that_breaks_ends_with_an_error(upstream, server, tail, words):
    upstream.script += [lambda call: (call.stream(chunk({"content": "a"})), call.wfile.write(tail))] * 2
    first, last = server.stream(CHAT, HELLO)
    assert first == chunk({"content": "a"}) and words in last["error"]["message"]
    assert words in server.stream("/v1/messages", HELLO | {"max_tokens": 9})[-1]["error"]["message"]


@pytest.mark.parametrize("reason", ["abort", "error"])
def test_a_reply_that_was_given_up_does_not_pass_for_a_whole_one(upstream, server, reason):
    upstream.script += [lambda call: call.stream(chunk({"content": "a"}, reason), "[DONE]")] * 2
    assert "gave up" in server.post("/v1/messages", HELLO | {"max_tokens": 9}, 502)["error"]["message"]
    assert server.stream(CHAT, HELLO)[0]["choices"][0]["finish_reason"] == reason


def test_a_reply_may_have_only_so_many_calls(upstream, server):
    calls = [piece(i, "{}", "f") for i in range(1025)]
    upstream.script.append(lambda call: call.send(whole({"tool_calls": calls})))
    assert "1024 calls" in server.post("/v1/responses", {"input": "Hello."}, 502)["error"]["message"]


def test_a_stream_is_cut_unless_every_choice_has_ended(upstream, server):
    second = {"choices": [{"index": 1, "delta": {"content": "b"}}]}
    upstream.script.append(lambda call: call.stream(second, chunk({"content": "a"}, "stop")))
    assert "was cut" in server.stream(CHAT, HELLO | {"n": 2})[-1]["error"]["message"]


def test_a_refused_connection_and_a_time_out(build, upstream):
    with dead_url() as url, front(build, url) as server:
        assert f"cannot reach {url}" in server.post(CHAT, HELLO, 502)["error"]["message"]
    upstream.script.append(Call.await_hang_up)
    with front(build, upstream, flags=("--upstream-timeout", 0.2)) as server:
        assert "--upstream-timeout" in server.post(CHAT, HELLO, 504)["error"]["message"]
    assert upstream.hung_up.wait(10)


@pytest.mark.parametrize("source", ["flag", "file", "environment", "url"])
def test_the_key_goes_upstream_and_nowhere_else(build, upstream, tmp_path, monkeypatch, source):
    key = "sk-very-secret"
    (tmp_path / "key").write_text(key + "\r\n", encoding="utf-16")  # as PowerShell saves it
    monkeypatch.setenv("RIFFLE_UPSTREAM_KEY", key if source == "environment" else "unused")
    flags = {"flag": ("--upstream-key", key), "file": ("--upstream-key-file", tmp_path / "key")}.get(source, ())
    url = upstream.url.replace("//", f"//:{key}@") if source == "url" else upstream.url
    upstream.script.append(fail(401, f"{key} is wrong"))
    with front(build, url, flags=(*flags, "--log-prompts")) as server:
        said = [server.request(CHAT, HELLO, {"Authorization": "Bearer the-clients"}) for _ in range(2)]
        assert said[0].status == 401 and "--upstream-key" in said[0].text
        assert key not in said[0].text + said[1].text + server.request("/props").text + server.log
    assert [call.headers["Authorization"] for call in upstream.calls] == [f"Bearer {key}"] * 2
