"""The server as an HTTP peer: the protocol's corners, the limits on connections, and clients that stall."""

import contextlib
import http.client
import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from serving import serve, wait_until

TOKENIZE = "POST /tokenize HTTP/1.1\r\nHost: localhost\r\n"
RUNNING = "llamacpp:requests_processing"


@pytest.fixture(scope="module")
def server(build, tiny):
    with serve(build, tiny / "llama", "--context", 4096, "--parallel", 2) as server:
        yield server


def dial(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def exchange(server, request):
    """All that the server sends before it closes the connection."""
    with dial(server) as raw, raw.makefile("rb") as reader:
        raw.sendall(request.encode())
        return reader.read().decode()


def test_head_has_the_headers_of_get_and_no_body(server):
    head, _, body = exchange(server, "HEAD /health HTTP/1.0\r\n\r\n").partition("\r\n\r\n")
    assert " 200 " in head and f"Content-Length: {len(server.request('/health').text)}" in head and not body
    assert server.request("/health", {}).headers["Allow"] == "GET, HEAD"


def test_http_1_0_gets_a_stream_without_chunks(server):
    body = json.dumps({"prompt": "Once", "max_tokens": 2, "stream": True})
    reply = exchange(server, f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}")
    assert "\r\n\r\ndata: {" in reply and reply.endswith("data: [DONE]\n\n")


def test_pipelined_requests_are_answered_in_order_after_a_refusal(server):
    reply = exchange(
        server,
        "POST /nowhere HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}"
        f'{TOKENIZE}Transfer-Encoding: chunked\r\n\r\n6\r\n{{"cont\r\n8\r\nent":""}}\r\n0\r\n\r\n'
        "GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n",
    )
    assert [part[:3] for part in reply.split("HTTP/1.1 ")[1:]] == ["404", "200", "200"]


def test_headers_have_a_limit(server):
    assert server.request("/health", None, {"Cookie": "a=" + "b" * 30_000}).status == 200
    with dial(server) as raw:
        with contextlib.suppress(ConnectionError):
            raw.sendall(f"{TOKENIZE}X-Long: {'a' * 140_000}\r\n\r\n".encode())
        assert raw.recv(100).split()[1] == b"431"


def test_a_preflight_may_list_headers_with_tabs(server):
    asking = {"Origin": "http://localhost", "Access-Control-Request-Headers": "x-one,\tx-two"}
    assert (
        server.request("/tokenize", None, asking, "OPTIONS").headers["Access-Control-Allow-Headers"] == "x-one, x-two"
    )
    assert server.request("/tokenize", None, asking | {"Access-Control-Request-Headers": ""}, "OPTIONS").status == 204


def test_ipv6(build, tiny):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with serve(build, tiny / "llama", "--host", "::1") as server:
        assert f"http://[::1]:{server.port}" in server.log
        with contextlib.closing(http.client.HTTPConnection("::1", server.port, timeout=60)) as connection:
            connection.request("GET", "/props")
            assert connection.getresponse().status == 200


def test_a_connection_too_many_is_told_so(server):
    with contextlib.ExitStack() as stack:
        for _ in range(512):
            stack.enter_context(dial(server))
        refused = server.request("/tokenize", {"content": "Hello."})
        assert (refused.status, refused.headers["Connection"]) == (429, "close")
        assert "512 connections" in refused.text
    wait_until(lambda: server.request("/health").status == 200, 30)


def test_stalled_uploads_shut_out_only_large_bodies(server):
    large = b'{"content": ""}' + b" " * (1 << 20)
    upload = f"{TOKENIZE}Content-Length: {32 << 20}\r\n\r\n".encode() + b" " * ((32 << 20) - 1)
    with contextlib.ExitStack() as stack:
        for _ in range(16):  # eight are enough, unless a probe pushes out one that is still arriving
            stack.enter_context(dial(server)).sendall(upload)
            time.sleep(0.05)
            if (probe := server.request("/tokenize", large)).status == 429:
                break
        assert "256 MiB" in probe.text
        assert server.post("/tokenize", {"content": "Hello. " * 1000})["tokens"]
    wait_until(lambda: server.request("/tokenize", large).status == 200, 30)


def test_a_client_that_never_reads_holds_nobody_up(server):
    """Its replies are several times what the sockets hold, and it asks for them one after another."""
    body = json.dumps({"prompt": [5] * 4000, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": True})
    request = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    before = server.metric("riffle_requests_total")
    with socket.socket() as raw:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        raw.connect(("127.0.0.1", server.port))
        raw.sendall(request.encode() * 6)
        wait_until(lambda: server.metric("riffle_requests_total") > before)
        assert server.complete("Once", max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4
        assert server.metric("riffle_requests_total") < before + 6
    wait_until(lambda: server.metric(RUNNING) == 0, 60)


def test_the_memory_of_large_requests_is_given_back(build, tiny):
    def kib(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])

    if re.search(r"RIFFLE_SANITIZE:\w+=\w", (build / "CMakeCache.txt").read_text()):
        pytest.skip("a sanitizer has an allocator of its own")
    body = json.dumps({"prompt": "Once", "max_tokens": 1, "unread": ["ab" * 20] * 50_000}).encode()
    with serve(build, tiny / "llama") as server, ThreadPoolExecutor(8) as pool:
        idle = kib("VmRSS")
        list(pool.map(server.post, ["/v1/completions"] * 8, [body] * 8))
        wait_until(lambda: kib("VmRSS") - idle < (kib("VmHWM") - idle) / 2, 30)
