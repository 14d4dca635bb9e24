"""Walks the router's table, so that a new route cannot miss the checks on keys, web pages and isolation."""

import json
import re
from pathlib import Path

import pytest
from mock_upstream import Upstream, front
from serving import serve
from test_cache import prose
from test_isolation import keys

SOURCE = (Path(__file__).parent.parent / "src/server/router.c").read_text()
ROWS = re.findall(r'^ {4}\{"([A-Z]+)", "(/[^"]*)",(.*?)\},$', SOURCE, re.MULTILINE | re.DOTALL)
ROUTES = [(method, path.replace("*", "main.js")) for method, path, _ in ROWS]
STATIC = {"/", "/dashboard/main.js"}
ANSWERING = [path for _, path, rest in ROWS if re.search(r"\.dialect|ollama_answer", rest) and path != "/infill"]


def call(server, key, path, body=None, method=None, **headers):
    return server.request(path, body, headers | ({"Authorization": f"Bearer secret-{key}"} if key else {}), method)


def statuses(server, key=None, **headers):
    """For each route, under each spelling that the router accepts."""
    return {
        path: {
            call(server, key, spelling, None if method == "GET" else {}, method, **headers).status
            for spelling in (path, f"/v1{path}", f"/v1//{path.removeprefix('/v1')}/")
            if path not in STATIC or spelling == path
        }
        for method, path in ROUTES
    }


def body_for(path, text):
    body = {"model": "llama", "max_tokens": 1, "stream": False, "options": {"num_predict": 1}}
    if path == "/v1/responses":
        return {"input": text, "max_output_tokens": 1}
    if path in ("/v1/completions", "/completion", "/api/generate"):
        return body | {"prompt": text}
    return body | {"messages": [{"role": "user", "content": text}]}


@pytest.fixture(scope="module")
def locked(build, tiny):
    with serve(build, tiny / "llama", "--log-prompts", *keys("a", "b", "c")) as server:
        yield server


def test_the_whole_table_was_read():
    table = SOURCE.partition("routes[] = {")[2].partition("\n};")[0]
    assert len(ROUTES) == table.count('{"') > 40 and {"/api/chat", "/completion", "/dashboard/ask"} <= set(ANSWERING)


def test_every_route_needs_a_key(locked):
    for key in None, "wrong":
        assert {path for path, seen in statuses(locked, key).items() if seen != {401}} == {"/health", *STATIC}
    assert not any(seen & {401, 403} for seen in statuses(locked, "a").values())


def test_no_route_answers_another_site_or_reaches_the_upstream_for_it(build):
    """The names are only headers: every request goes to the same loopback port."""
    with Upstream() as upstream, front(build, upstream) as server:
        for origin in "https://other.example", "null", "http://localhost.other.example":
            assert {path for path, seen in statuses(server, Origin=origin).items() if seen != {403}} == STATIC
        assert all(seen == {403} for seen in statuses(server, Host="rebound.example").values())
        assert not upstream.calls


def test_a_neighbours_page_cannot_read_the_list_of_requests(build):
    """Any machine on the network can point a name under .local at loopback, and a page's own GET has no Origin."""
    with Upstream() as upstream, front(build, upstream) as server:
        assert call(server, None, "/dashboard/state", Host="neighbour.local").status == 403
        assert call(server, None, "/v1/models", Host="host.docker.internal").status == 200


@pytest.mark.parametrize("path", ANSWERING)
def test_every_route_that_answers_has_a_cache_for_each_key(locked, path):
    def n_cached(key, **fields):
        assert call(locked, key, path, body_for(path, prose(ANSWERING.index(path), 400)) | fields).status == 200
        return call(locked, key, "/dashboard/state").json["requests"][0]["report"]["cached_tokens"]

    hits = [n_cached("a"), n_cached("b"), n_cached("a"), n_cached("a", cache_salt=path)]
    assert [n > 100 for n in hits] == [False, False, True, False]


def test_no_route_shows_what_another_key_did(locked):
    def view(key):
        pages = {path: call(locked, key, path).text for method, path in ROUTES if method == "GET"}
        state = json.loads(pages.pop("/dashboard/state"))
        del state["memory"]["resident"], state["totals"]["running"]
        return re.sub(r"requests_processing \d+", "", pages.pop("/metrics")), state, pages

    before, first_before = view("c"), view("a")
    for path in ANSWERING:
        assert call(locked, "b", path, body_for(path, "one two " * 40) | {"max_tokens": 20}).status == 200
    metrics, state, _ = view("a")
    assert view("c") == before and state == first_before[1]
    assert metrics != first_before[0]  # the first key is the operator's

    assert call(locked, "c", "/v1/completions", {"prompt": [5] * 7, "max_tokens": 1}).status == 200
    metrics, state, _ = view("c")
    assert "\nriffle_sent_tokens_total 7\n" in metrics
    assert (state["totals"]["requests"], [request["id"] for request in state["requests"]]) == (1, [1])
