"""A few rounds of tools/soak.py, and that each of its checks can fail."""

import contextlib
import os
import random
import signal
import subprocess
import time

import pytest
import soak
import soak_monitor
from serving import serve
from soak_cases import ConversationWriter, SoakError
from soak_monitor import Measurement, Watchdog, check_for_growth
from test_plan import EAGER


def test_a_short_soak(build, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["soak.py", str(build), "0", "--cores", "16", "--seed", "3"])
    assert soak.main() == 0, capsys.readouterr().out


@pytest.fixture(scope="module")
def servers(build, tiny):
    """Two that have no keys, so all clients share their caches and lists of requests."""
    start = build, tiny / "qwen35-vision", "--device", "cpu", "--context", 1024, *EAGER, "--log-prompts"
    with serve(*start) as busy, serve(*start) as reference:
        yield busy, reference


def pair_of(busy, reference, folder):
    return soak.ServerPair("test", busy, reference, folder, Watchdog([busy.process.pid]))


@pytest.fixture
def pair(servers, tmp_path, monkeypatch):
    monkeypatch.setattr(soak_monitor, "STALL_S", 0.2)
    return pair_of(*servers, tmp_path)


def test_it_notices_a_reply_that_differs_by_rounding(build, tiny, servers, tmp_path):
    with serve(build, tiny / "qwen35-vision", "--cache-type-k", "q8_0") as busy:
        pair, rng = pair_of(busy, servers[1], tmp_path), random.Random(1)
        with pytest.raises(SoakError, match="a wrong reply.*logprob"):
            soak.replay(pair, soak.write_conversation(pair, ConversationWriter.completion, rng), rng)


@pytest.mark.parametrize(
    "kind, shared",
    [(ConversationWriter.image_chat, "prompts and images"), (ConversationWriter.compressed_chat, "selections")],
)
def test_it_notices_keys_that_share_a_cache(pair, kind, shared):
    rng = random.Random(shared)
    with pytest.raises(SoakError, match=f"a leak: .*{shared}"):
        soak.try_another_key(pair, soak.write_conversation(pair, kind, rng), rng)


def test_it_notices_a_key_that_is_shown_anothers_chat(pair):
    conversation = soak.write_conversation(pair, ConversationWriter.chat, rng := random.Random(2))
    soak.replay(pair, conversation, rng)
    soak.poll_dashboard(pair, conversation.keys[0])
    with pytest.raises(SoakError, match="a leak: stranger is shown"):
        soak.poll_dashboard(pair, "stranger")


def test_it_notices_a_stall(pair):
    conversation = soak.write_conversation(pair, ConversationWriter.completion, rng := random.Random(3))
    with contextlib.ExitStack() as stack, pytest.raises(SoakError, match="a stall"):
        pair.busy.process.send_signal(signal.SIGSTOP)
        stack.callback(pair.busy.process.send_signal, signal.SIGCONT)
        pair.watchdog.run(lambda: soak.replay(pair, conversation, rng))


def test_waiting_for_a_cpu_does_not_count_toward_a_stall():
    with contextlib.ExitStack() as stack:
        spinners = [stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"])) for _ in range(3)]
        for spinner in spinners:
            stack.callback(spinner.kill)
            os.sched_setaffinity(spinner.pid, [min(os.sched_getaffinity(0))])
        watchdog = Watchdog([spinners[0].pid])
        watchdog.run(lambda: time.sleep(0.6))
    assert watchdog.starved_s > watchdog.clock_s


@pytest.mark.parametrize("leaked", ["descriptors", "threads"])
def test_it_notices_a_descriptor_or_thread_that_stays(pair, leaked, monkeypatch):
    monkeypatch.setattr(soak, "KEYS", [])  # nothing is polled
    soak.measure_at_rest(pair)
    pair.measurements[0] = Measurement(*[1000] * 5)._replace(**{leaked: getattr(pair.measurements[0], leaked)})
    with pair.connect("any", random.Random()) as client, pytest.raises(SoakError, match="growth"):
        client.get("/health")  # the connection now has one of each
        pair.watchdog.run(lambda: soak.measure_at_rest(pair))


@pytest.mark.parametrize("growing", soak_monitor.ALLOWED_GROWTH)
def test_it_notices_steady_growth_but_not_a_warm_up(growing):
    def check(values):
        check_for_growth("test", [Measurement(5, 4, 300, 20, 3)._replace(**{growing: value}) for value in values])

    check(min(20 + i, 45) for i in range(90))
    with pytest.raises(SoakError, match=f"growth: .*{growing}"):
        check(40 + i / 3 for i in range(90))


def test_it_fails_if_something_never_happens(pair, monkeypatch):
    monkeypatch.setattr(soak, "ROUNDS_FOR_ALL_EVENTS", 0)
    monkeypatch.setattr(soak, "KEYS", [])
    with pytest.raises(SoakError, match="there were none of: .*models unloaded"):
        soak.soak([pair], pair.watchdog, 0, 1, random.Random())
