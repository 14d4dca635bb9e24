"""The server apart from its dialects: routes, guards, limits, waiting clients, starting and stopping."""

import contextlib
import itertools
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from mock_upstream import Upstream, front
from serving import read_events, serve, wait_until

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 2}
ENDLESS = {"prompt": "Once", "max_tokens": -1, "ignore_eos": True, "stream": True}
RUNNING, WAITING = "llamacpp:requests_processing", "llamacpp:requests_deferred"
PREFILLED = "llamacpp:prompt_tokens_total"


@pytest.fixture(scope="module")
def server(build, tiny):
    flags = "--alias", "tiny", "--context", 1024, "--max-prompt", 4096, "--allow-origin", "https://chat.example"
    with serve(build, tiny / "llama", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def locked(build, tiny):
    with serve(build, tiny / "llama", "--api-key", "key") as server:
        yield server


@pytest.fixture(scope="module")
def narrow(build, smol):
    """Real weights on one thread: slow enough to be caught in the middle of a prompt."""
    with serve(build, smol, "--device", "cpu", "--parallel", 1, "--queue", 4, "--compress", "off") as server:
        yield server


def test_models_and_props(server):
    (model,) = server.get("/v1/models")["data"]
    assert (model["id"], model["max_model_len"]) == ("tiny", 1024)
    assert server.get("/v1/models/any/name") == model
    assert server.chat("Hello.", model="another", max_tokens=1)["model"] == "tiny"
    props = server.get("/props")
    assert props["default_generation_settings"]["n_ctx"] == 1024
    assert "im_start" in props["chat_template"]
    assert props["riffle"]["signals"] == ["words"]


def test_an_upstreams_models_are_found_by_name(build):
    listing = {"data": [{"id": "first"}, {"id": "owner/second"}]}
    with Upstream({"/v1/models": listing}) as upstream, front(build, upstream) as server:
        assert [server.get(f"/v1/models/{name}")["id"] for name in ("first/", "owner/second")] == [
            "first",
            "owner/second",
        ]
        assert "no model third" in server.post("/v1/models/third", None, 404)["error"]["message"]


def test_props_counts_fallbacks_by_reason(build, tiny):
    with serve(build, tiny / "llama", "--prefill-threshold", 100, "--min-saving", 0) as server:
        text = "".join(f"Shelf {i} holds nothing but dust.\n\n" for i in range(100))
        assert server.chat(text + "Summarise this text.", max_tokens=1)["riffle"]["path"] == "full"
        counts = server.get("/props")["riffle"]["fallbacks"]
        assert {reason: n for reason, n in counts.items() if n} == {"whole_document_task": 1}


def test_metrics_count_tokens(server):
    names = "llamacpp:tokens_predicted_total", "riffle_sent_tokens_total"
    before = [server.metric(name) for name in names]
    server.complete([1, 2, 3], max_tokens=5, ignore_eos=True)
    wait_until(lambda: [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [5, 3], 5)


def test_tokenize_and_back(server):
    text = "Grüße 🦩<|im_end|>"
    tokens = server.post("/tokenize", {"content": text})["tokens"]
    assert server.post("/detokenize", {"tokens": tokens})["content"] == text
    assert len(server.post("/tokenize", {"content": text, "parse_special": False})["tokens"]) > len(tokens)
    pieces = [token["piece"] for token in server.post("/tokenize", {"content": text, "with_pieces": True})["tokens"]]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == text.encode()
    assert server.post("/detokenize", {"tokens": [-1]}, 400)["error"]["param"] == "tokens[0]"


def test_compress_keeps_the_evidence(server):
    lines = [f"Über line {i} there is nothing much to be said.\n\n" for i in range(60)]
    lines[33] = "The ferry leaves the north pier at noon.\n\n"
    body = {"document": "".join(lines), "question": "When does the ferry leave?", "keep": 0.1}
    reply = server.post("/v1/compress", body)
    pieces = [body["document"].encode()[start:end].decode() for start, end in reply["spans"]]
    assert any("at noon" in piece for piece in pieces)
    assert all(piece.strip() in reply["text"] for piece in pieces)
    assert 0 < reply["kept_tokens"] <= 0.11 * reply["document_tokens"]

    assert server.post("/v1/compress", body | {"keep": 1})["text"] == body["document"]
    summary = body | {"question": f"Summarise this. {body['question']}", "keep": None}
    assert server.post("/v1/compress", summary)["text"] == body["document"]
    assert server.post("/v1/compress", body | {"document": ""})["spans"] == []
    assert server.post("/v1/compress", body | {"question": " "}, 400)["error"]["param"] == "question"
    assert "--max-prompt" in server.post("/v1/compress", body | {"document": "a " * 9000}, 400)["error"]["message"]


@pytest.mark.parametrize("path", ["/chat/completions", "/v1/chat/completions/", "//v1/v1/chat/completions?beta=true"])
def test_base_urls_may_differ(server, path):
    assert server.post(path, HELLO)["object"] == "chat.completion"


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/assistants", {}, 404, "no route /v1/assistants"),
        (CHAT, None, 405, "use POST"),
        (CHAT, b"", 400, "empty"),
        (CHAT, b"[]", 400, "JSON object"),
        (CHAT, b'{"messages": [}', 400, "line 1, column 15"),
        (CHAT, b"[" * 100_000, 400, "deeper than 128"),
        (CHAT, b"[" + b"0," * 2_000_001, 400, "limit of 2000000"),
        (CHAT, b"[" + b"{}," * 200_001, 400, "200000 objects"),
        (CHAT, b" " * (33 << 20), 413, "32 MiB"),
    ],
    ids=range(9),
)
def test_bad_requests(server, path, body, status, words):
    assert words in server.post(path, body, status)["error"]["message"]


def test_brackets_in_strings_are_not_nesting(server):
    assert server.post("/tokenize", {"content": '\\"' + "[" * 200})["tokens"]


def test_a_chunked_body_has_the_same_limit(server):
    with server.connect() as connection:
        connection.request("POST", "/v1/messages", itertools.repeat(b" " * (1 << 20), 33))
        assert json.load(connection.getresponse())["error"]["type"] == "request_too_large"
        payload = json.dumps(HELLO).encode()
        connection.request("POST", CHAT, (payload[i : i + 3] for i in range(0, len(payload), 3)))
        assert connection.getresponse().status == 200


@pytest.mark.parametrize(("length", "status"), [(10, b"100"), (1 << 30, b"413")])
def test_expect_is_answered_at_once(server, length, status):
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as raw:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n"
        raw.sendall(head.encode())
        assert raw.recv(100).split()[1] == status


@pytest.mark.parametrize(
    ("origin", "allowed"),
    [
        ("http://localhost:5173", True),
        ("http://[::1]:3000", True),
        ("https://chat.example", True),
        ("vscode-webview://1234", True),
        ("https://other.example", False),
        ("https://chat.example.other.example", False),
        ("http://localhost.other.example", False),
        ("http://localhost:80@other.example", False),
        ("null", False),
    ],
)
def test_only_known_pages_may_call(server, origin, allowed):
    asking = {"Origin": origin, "Access-Control-Request-Headers": "x-new"}
    preflight, response = server.request(CHAT, None, asking, "OPTIONS"), server.request(CHAT, HELLO, {"Origin": origin})
    assert (preflight.status, response.status) == ((204, 200) if allowed else (403, 403))
    assert response.headers["Access-Control-Allow-Origin"] == (origin if allowed else None)
    assert preflight.headers["Access-Control-Allow-Headers"] == ("x-new" if allowed else None)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("LocalHost:8080", 200),
        ("[::1]:8080", 200),
        ("host.docker.internal:8080", 200),
        ("chat.example", 200),
        ("rebound.example:8080", 403),
        ("127.0.0.1.rebound.example", 403),
        ("rebound", 403),
    ],
)
def test_only_known_names_are_answered(server, host, status):
    """The name is only a header: the request goes to the same loopback port."""
    assert server.request("/props", None, {"Host": host}).status == status


@pytest.mark.parametrize(
    ("origin", "host", "status", "status_with_key"),
    [
        ("http://192.0.2.7:8080", "192.0.2.7:8080", 200, 200),
        ("http://192.0.2.7:9090", "192.0.2.7:8080", 403, 403),
        ("https://proxy.example", "proxy.example", 403, 200),
        ("http://neighbour.local:8080", "neighbour.local:8080", 403, 200),
        ("https://other.example", "proxy.example", 403, 403),
    ],
)
def test_the_servers_own_page_may_call(server, locked, origin, host, status, status_with_key):
    """These too are only headers."""
    headers = {"Origin": origin, "Host": host}
    assert server.request(CHAT, HELLO, headers).status == status
    assert locked.request(CHAT, HELLO, headers | {"x-api-key": "key"}).status == status_with_key
    assert locked.request(CHAT, HELLO, headers).status in (401, 403)


def test_api_keys(build, tiny):
    with serve(build, tiny / "llama", "--api-key", "first", "--api-key", "second") as server:
        assert server.get("/health") == {"status": "ok"}
        for path in ("/props", "/metrics", "/v1/models", "/tokenize", "/apply-template", "/v1/compress", CHAT):
            assert server.post(path, {}, 401)["error"]["code"] == "invalid_api_key"
        assert server.post("/v1/messages", HELLO, 401)["error"]["type"] == "authentication_error"
        for headers, status in [
            ({"Authorization": "Bearer first"}, 200),
            ({"Authorization": "bearer second", "Host": "proxy.example"}, 200),
            ({"Authorization": "Bearer other", "x-api-key": "second"}, 200),
            ({"Authorization": "Bearer firs"}, 401),
            ({"Authorization": "Bearer first1"}, 401),
            ({"x-api-key": ""}, 401),
            ({"x-api-key": "first", "Origin": "https://other.example"}, 403),
        ]:
            assert server.request(CHAT, HELLO, headers).status == status
        assert server.request(CHAT, None, {"Origin": "http://localhost"}, "OPTIONS").status == 204
        assert "warning: anyone" not in server.log


def test_exposure_without_a_key_is_warned_of(riffle):
    """The model is missing, so nothing is ever served."""
    assert (
        "set --api-key"
        in riffle("serve", "--model", "./missing.gguf", "--host", "0.0.0.0", "--port", 0, fails=True).stderr
    )


def test_prompts_are_logged_only_if_asked(build, tiny, server):
    with serve(build, tiny / "llama", "--log-prompts") as verbose:
        for each in (server, verbose):
            each.chat("my secret", max_tokens=1)
            each.post(CHAT, b'{"messages": secret}', 400)
        assert "secret" not in server.log and verbose.log.count("secret") == 2


@pytest.mark.parametrize(
    "path, body, status, words",
    [
        (CHAT, {"messages": [{"role": "user", "content": "secret"}], "max_tokens": 1}, 200, "full on "),
        (CHAT, {"messages": [{"role": "secret"}]}, 400, "`messages[0].role` cannot be '..."),
        (CHAT, {"messages": "secret"}, 400, "`messages` must be a list, not a string"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "secret"}]}]}, 400, "'...', but riffle reads only"),
        (CHAT, {"messages": [{"role": "user"}], "json_schema": {"$ref": "secret"}}, 400, "schema"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": "secret " * 9000}], "riffle": {"compress": "off"}},
            400,
            "tokens",
        ),
        (CHAT, b'{"messages": secret}', 400, "send a JSON object"),
        ("/v1/none%0Ariffle:%1B", {}, 404, "/v1/none?riffle:?: there is no route"),
    ],
)
def test_a_log_line_has_the_time_the_id_the_status_and_the_cause(server, path, body, status, words):
    response = server.request(path, body)
    line = server.wait_for_log(rf"(?m)^(\S+) riffle: {response.headers['x-request-id']} (\d+) POST (.*)\n")
    assert abs(datetime.fromisoformat(line[1]).timestamp() - time.time()) < 60
    assert response.status == int(line[2]) == status and words in line[3] and "secret" not in server.log


def test_a_port_in_use_is_reported_before_the_model_is_touched(riffle, server):
    done = riffle("serve", "--model", "./missing.gguf", "--port", server.port, fails=True)
    assert f"port {server.port} is already in use" in done.stderr and "missing" not in done.stderr


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_a_template_file_may_be_saved_in_any_usual_way(build, tiny, tmp_path, encoding):
    (file := tmp_path / "template").write_bytes("Gruß,\r\n{{ messages[0].content }}".encode(encoding))
    with serve(build, tiny / "llama", "--chat-template-file", file) as server:
        assert server.post("/apply-template", HELLO)["prompt"] == "Gruß,\nHello."


def test_health_while_loading(build, tiny, tmp_path):
    os.mkfifo(pipe := tmp_path / "template")
    with serve(build, tiny / "llama", "--chat-template-file", pipe, ready=False) as server:
        for response in (server.request("/health"), server.request(CHAT, HELLO)):
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
        pipe.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
        wait_until(lambda: server.request("/health").status == 200)


def test_users_at_once_get_what_they_would_alone(server):
    def write(user):
        return server.complete(f"User {user} " * user, max_tokens=24, ignore_eos=True)["choices"][0]["text"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(write, range(1, 9))) == [write(user) for user in range(1, 9)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_a_prefill_and_keeps_its_work(narrow, stream):
    text = f"{stream}. " + "The old mill stands beside a slow river. " * 850
    tokens = narrow.post("/tokenize", {"content": text})["tokens"]
    before = narrow.metric(PREFILLED)
    with narrow.open("/v1/completions", {"prompt": tokens, "stream": stream}):
        wait_until(lambda: narrow.metric(PREFILLED) > before)
    wait_until(lambda: narrow.metric(RUNNING) == 0)
    n_read = int(narrow.metric(PREFILLED) - before)
    assert n_read < len(tokens) / 2
    retry = narrow.complete(tokens[: n_read + 1], max_tokens=1)
    assert retry["usage"]["prompt_tokens_details"]["cached_tokens"] > n_read / 2


def queue_a_stream_of_each_api(server, stack):
    """The events of four streams that wait behind an endless request."""
    bodies = {CHAT: HELLO, "/v1/completions": {"prompt": "Hi"}, "/v1/responses": {"input": "Hi"}, "/v1/messages": HELLO}
    stack.enter_context(server.open("/v1/completions", ENDLESS))
    wait_until(lambda: server.metric(RUNNING) == 1)
    connections = [stack.enter_context(server.open(path, body | {"stream": True})) for path, body in bodies.items()]
    wait_until(lambda: server.metric(WAITING) == 4)
    return [read_events(stack.enter_context(connection.getresponse())) for connection in connections]


def test_waiting_streams_hear_real_events_and_a_full_queue_says_so(narrow):
    with contextlib.ExitStack() as stack:
        started = time.monotonic()
        chat, text, responses, messages = queue_a_stream_of_each_api(narrow, stack)
        refused = narrow.request("/v1/messages", HELLO | {"stream": True})
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert refused.json["error"]["type"] == "rate_limit_error"

        assert [next(responses)["type"] for _ in range(3)] == ["response.created"] + 2 * ["response.in_progress"]
        assert [next(messages)["type"] for _ in range(2)] == ["message_start", "ping"]
        assert [next(chat)["choices"][0]["delta"] for _ in range(2)] == [{"role": "assistant", "content": ""}, {}]
        assert next(text)["choices"][0]["text"] == ""
        assert time.monotonic() - started < 9
    wait_until(lambda: narrow.metric(RUNNING) + narrow.metric(WAITING) == 0)


def test_sigterm_lets_running_requests_finish(build, tiny):
    body = json.dumps(HELLO).encode()
    with serve(build, tiny / "llama") as server, socket.create_connection(("127.0.0.1", server.port)) as raw:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
        raw.sendall(head.encode())
        assert b" 100 " in raw.recv(100)
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("stopping")
        assert server.request("/health").status == 503
        raw.sendall(body)
        assert b" 200 " in raw.recv(100)
        assert server.process.wait(20) == 0


def test_a_second_signal_ends_streams_with_each_apis_error(build, smol):
    with serve(build, smol, "--device", "cpu", "--parallel", 1) as server, contextlib.ExitStack() as stack:
        streams = queue_a_stream_of_each_api(server, stack)
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("stopping")
        server.process.send_signal(signal.SIGINT)
        chat, text, responses, messages = (list(events)[-1] for events in streams)
        assert (responses["type"], messages["type"]) == ("response.failed", "error")
        assert all("shutting down" in e["error"]["message"] for e in (chat, text, responses["response"], messages))
        assert server.process.wait(60) == 0
