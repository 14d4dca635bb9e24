"""Upstream mode with several servers: replicas, and remote scoring."""

import time

import pytest
from mock_upstream import Call, Upstream, chunk, fail, front
from proxying import CHAT, HELLO, ON, fixtures
from serving import serve, wait_until
from test_plan import FACTS, FIRST, document, paste, then, user

pair, upstream, server = fixtures()


# Replicas


def visit(server, replicas, messages):
    """The replica that answered."""
    for replica in replicas:
        replica.calls.clear()
    server.chat(messages)
    return next(replica for replica in replicas if replica.calls)


def test_conversations_spread_and_stick(build):
    with Upstream() as a, Upstream() as b, front(build, a, b) as server:
        chats = [[{"role": "system", "content": "Be brief."}, user(f"Story {i}.")] for i in range(30)]
        homes = [visit(server, (a, b), chat) for chat in chats]
        assert set(homes) == {a, b}
        assert [visit(server, (a, b), then(chat, "More.")) for chat in chats] == homes


@pytest.mark.parametrize("fault", [fail(503), fail(429), lambda call: None, lambda call: call.stream()])
def test_a_request_moves_until_it_has_begun_and_then_stays_there(build, fault):
    with Upstream() as a, Upstream() as b, front(build, a, b) as server:
        home = visit(server, (a, b), HELLO["messages"])
        other = a if home is b else b
        home.script.append(fault)
        assert "another replica" in server.stream(CHAT, HELLO)[-2]["riffle"]["reason"]
        assert visit(server, (home, other), then(HELLO["messages"], "More.")) is other
        other.script.append(lambda call: call.stream(chunk({"content": "a"})))
        assert "error" in server.stream(CHAT, HELLO)[-1] and not home.calls


def test_a_replica_that_is_down_is_passed_over_until_it_is_back(build):
    with Upstream() as a, Upstream() as b:
        b.RequestHandlerClass = type("Loading", (Call,), {"do_GET": fail(503)})
        with front(build, a, b) as server:
            assert {visit(server, (b, a), f"Story {i}.") for i in range(30)} == {a}
            b.RequestHandlerClass = Call
            server.wait_for_log(f"{b.url} is up")
            assert {visit(server, (a, b), f"Tale {i}.") for i in range(30)} == {a, b}


# The remote drafter


@pytest.fixture(scope="module")
def scorer(build, tiny):
    with serve(build, "none", "--drafter", tiny / "llama", "--api-key", "scorers-key") as scorer:
        yield scorer


def test_a_server_with_no_target_only_compresses(build):
    with serve(build, "none") as server:
        kept = server.post("/v1/compress", {"document": document(12), "question": FIRST, "keep": 0.1})
        assert FACTS[FIRST] in kept["text"] and kept["kept_tokens"] < 0.15 * kept["document_tokens"]
        assert "only /v1/compress" in server.post(CHAT, HELLO, 400)["error"]["message"]


def test_a_remote_drafter_keeps_what_a_local_one_would(build, tiny, upstream, scorer):
    remote = scorer.url.replace("//", "//:scorers-key@")
    for drafter in (remote, tiny / "llama"):
        with front(build, upstream, flags=("--drafter", drafter)) as server:
            assert server.chat(paste(13), riffle=ON)["riffle"]["signals"] == ["words", "drafter"]
    assert upstream.calls[0].raw == upstream.calls[1].raw
    with serve(build, tiny / "qwen35", "--drafter", remote) as server:
        assert server.chat(paste(13), max_tokens=1, riffle=ON)["riffle"]["signals"] == ["words", "drafter"]


@pytest.mark.parametrize("fault", [fail(500), lambda call: call.send({"trace": {"version": 1}}), lambda call: None])
def test_a_lost_drafter_means_a_full_prefill_or_local_scoring(build, upstream, fault):
    with Upstream() as drafter:
        drafter.usual = fault
        with front(build, upstream, flags=("--drafter", drafter.url, "--context", 3000)) as server:
            report = server.chat(paste(14), max_tokens=1, riffle=ON)["riffle"]
            assert report["path"] == "full" and "the drafter failed" in report["reason"]
            report = server.chat(paste(14, paragraphs=90), max_tokens=1)["riffle"]
            assert (report["path"], report["signals"]) == ("compressed", ["words"]) and drafter.url in report["reason"]


def test_a_short_request_does_not_wait_for_the_scorer(build, upstream):
    with Upstream() as drafter, front(build, upstream, flags=("--drafter", drafter.url)) as server:
        drafter.usual = Call.await_hang_up
        time.sleep(0.2)  # it rests after its failure at the start
        with server.open(CHAT, {"messages": paste(15), "riffle": ON}):
            wait_until(lambda: len(drafter.calls) == 2)
            assert server.post(CHAT, HELLO)["choices"] and not drafter.hung_up.is_set()
        assert drafter.hung_up.wait(10)
