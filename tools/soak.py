#!/usr/bin/env python3
"""A soak test: sends riffle mixed and badly behaved traffic on loopback, and fails on a wrong reply, a stall or growth.

    make test-programs && tools/soak.py build 30

There are four busy servers, with tiny models and small limits: an attention model, a hybrid, one in upstream mode in
front of the first, and one that swaps three models for three API keys, with images, embeddings and background prefill.
Each has a reference server, which neither speculates nor swaps, and answers one request at a time from an empty cache.
In each round the reference servers answer some new conversations. Then many clients at once repeat new and old ones to
the busy servers, whose replies must be the same, log probabilities included. Between rounds the idle servers are
measured.
"""

import argparse
import contextlib
import json
import os
import random
import re
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, zip_longest
from pathlib import Path
from typing import Any

from soak_cases import (
    KINDS,
    PRIVATE_KINDS,
    SWAPPING_KINDS,
    VISION_MODEL,
    ConversationWriter,
    Kind,
    Reply,
    Request,
    SoakError,
    Turn,
)
from soak_clients import CLIENT_STYLES, HANG_UPS, Client
from soak_monitor import Measurement, Watchdog, check_for_growth, cpu_seconds, file_sizes, measure, thirds

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from serving import serve  # noqa: E402

N_REMEMBERED, N_NEW, N_VISITS = 40, 2, 12  # conversations of a server: in all, and in each round
MIN_ROUNDS, ROUNDS_FOR_ALL_EVENTS = 3, 60
ROUNDS_TO_CHECK_GROWTH = 120  # in fewer, the caches are still filling after the first third
PAGE_TOKENS = 64  # two made-up conversations never begin with so many of the same tokens
COMMON_FLAGS = ["--device", "cpu", "--context", "1280"]
SMALL_LIMITS = ["--parallel", "3", "--queue", "4", "--cache-ram", "512KiB", "--cache-disk", "3MiB"]
REFERENCE_FLAGS = ["--parallel", "1", "--cache-ram", "0", "--cache-disk", "0", "--speculate", "off"]
# Each glibc arena keeps some freed memory. That is bounded, but many arenas fill so slowly that it looks like a leak.
ONE_ARENA = {"MALLOC_ARENA_MAX": "1"}
SWAPPED_MODELS = ["llama", VISION_MODEL, "gemma3"]  # with full attention, recurrent layers and sliding windows
KEYS = ["key-of-a", "key-of-b", "key-of-c"]

# A run goes on until each of these has happened, so that every one of them is tested.
LOGGED_EVENTS = {
    "models unloaded to make room": "to make room for",
    "models unloaded when idle": "idle for its keep-alive time",
    "loads that waited for requests": "waits for the requests to",
    "background prefills finished": "background prefill: all",
}
EVENTS = [
    "replies checked",
    "... refusals of bad requests",
    "... compressed",
    "... embeddings",
    "... that encoded an image",
    "... begun from the cache",
    "... begun from a background prefill",
    "... warm after an unloading",
    "... read again after eviction",
    "... to a slow sender",
    "... to a slow reader",
    "draft tokens drafted",
    "draft tokens accepted",
    "refused by a full queue",
    *(f"hang-ups {stage}" for stage in HANG_UPS),
    "requests that the server cancelled",
    "files evicted from the disk",
    *LOGGED_EVENTS,
    *(f"{what} kept from another key" for what in ("prompts", "images", "selections")),
    "chats shown only to their keys",
]


@dataclass
class Conversation:
    turns: list[Turn]
    keys: list[str]  # that have sent it


@dataclass
class ServerPair:
    """A busy server and its reference server."""

    name: str
    busy: Any
    reference: Any
    folder: Path
    watchdog: Watchdog
    is_upstream: bool = False
    is_swapping: bool = False
    kinds: Iterator[Kind] = field(default_factory=lambda: cycle(KINDS))
    conversations: deque[Conversation] = field(default_factory=lambda: deque(maxlen=N_REMEMBERED))
    last_alone: Conversation | None = None
    senders: list[list[str]] = field(default_factory=list)  # the keys of every conversation so far, by its number
    measurements: list[Measurement] = field(default_factory=list)  # the first is from before any request
    files: set[Path] = field(default_factory=set)
    cancelled: set[int] = field(default_factory=set)
    shown: set[int] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def count_event(self, what: str, n: int = 1) -> None:
        with self.lock:
            self.counts[what] += n

    def connect(self, key: str, rng: random.Random) -> contextlib.closing[Client]:
        return contextlib.closing(Client(self.busy.port, key, rng))

    def must_end(self, what: object) -> contextlib.AbstractContextManager[None]:
        return self.watchdog.limit(lambda: f"a stall: the {self.name} server has not finished {what}")


def open_pairs(stack: contextlib.ExitStack, build: Path, watchdog: Watchdog) -> list[ServerPair]:
    def open_pair(name: str, model: Path | str, both: list[Any], busy: list[Any], reference: list[Any]) -> ServerPair:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        start = [build, model, *COMMON_FLAGS, *both]
        servers = serve(*start, *busy, "--cache-dir", folder, env=os.environ | ONE_ARENA), serve(*start, *reference)
        first, second = map(stack.enter_context, servers)
        watchdog.pids += [first.process.pid, second.process.pid]
        return ServerPair(name, first, second, folder, watchdog, model == "none", name == "swapping")

    tiny = build / "tiny"
    drafter, head = ["--drafter", tiny / "llama"], ["--draft-head", tiny / "qwen35-dflash2"]
    attention = open_pair("attention", tiny / "llama", drafter, [*SMALL_LIMITS, "--draft-width", "3"], REFERENCE_FLAGS)
    hybrid = open_pair("hybrid", tiny / "qwen35", [], SMALL_LIMITS + head, REFERENCE_FLAGS)
    behind = [["--upstream", f"{each.url}/v1", "--cache-ram", "2MiB"] for each in (attention.busy, attention.reference)]
    upstream = open_pair("upstream", "none", drafter, *behind)

    both = [*drafter, "--embedding-model", tiny / "qwen3", "--prefill-threshold", 300, "--min-saving", 0]
    both += [word for model in SWAPPED_MODELS[1:] for word in ("--model", tiny / model)]
    busy = ["--parallel", 3, "--queue", 4, "--cache-ram", "2MiB", "--cache-disk", "8MiB", "--models-max", 2]
    busy += ["--keep-alive", "0.5s", "--background-prefill", "on", "--log-prompts"]
    busy += [word for key in KEYS for word in ("--api-key", key)]
    reference = [*REFERENCE_FLAGS, "--background-prefill", "off"]
    swapping = open_pair("swapping", tiny / SWAPPED_MODELS[0], both, busy, reference)
    swapping.kinds = cycle(SWAPPING_KINDS)
    return [attention, hybrid, upstream, swapping]


def write_conversation(pair: ServerPair, kind: Kind, rng: random.Random) -> Conversation:
    with contextlib.closing(Client(pair.reference.port, "", rng)) as client:

        def ask(request: Request) -> Reply:
            with pair.must_end(f"{request}, as the reference"):
                return client.ask(request)

        model = rng.choice(SWAPPED_MODELS) if pair.is_swapping else "tiny"
        kind(writer := ConversationWriter(len(pair.senders), model, rng, ask, pair.is_upstream))
    pair.senders.append([rng.choice(KEYS)])
    return Conversation(writer.turns, pair.senders[-1])


def is_refused_as_busy(pair: ServerPair, reply: Reply) -> bool:
    """Only a proxy may report it in an event, since its stream can begin before its upstream refuses."""
    has_busy_event = any("server is busy" in text for _, text in reply.find({"message"}))
    return reply.status == 429 or (pair.is_upstream and has_busy_event)


def check(pair: ServerPair, turn: Turn, reply: Reply) -> None:
    fields = reply.comparable_fields()
    if fields in turn.right_replies:
        return
    differences = [
        next(
            f"field {at} is {got}, not {wanted}"
            for at, (got, wanted) in enumerate(zip_longest(fields, right))
            if got != wanted
        )
        for right in turn.right_replies
    ]
    ending = json.dumps(reply.documents[-1:])[-2000:]
    raise SoakError(f"a wrong reply from the {pair.name} server: {'; '.join(differences)}\n{turn.request}\n{ending}")


def count_reply(pair: ServerPair, turn: Turn, reply: Reply) -> None:
    report = reply.report()
    pair.count_event("replies checked")
    pair.count_event("... refusals of bad requests", reply.status >= 400)
    pair.count_event("... compressed", report.get("path") == "compressed")
    pair.count_event("... embeddings", bool(reply.find({"embedding"})))
    pair.count_event("... that encoded an image", report.get("images_encoded", 0) > 0)
    pair.count_event("... begun from the cache", report.get("cached_tokens", 0) >= PAGE_TOKENS)
    pair.count_event("... begun from a background prefill", report.get("background_prefill", False))
    for what, n in reply.find({"drafted", "accepted"}):
        pair.count_event(f"draft tokens {what}", n)
    if turn.was_served and not pair.is_upstream and b'"echo"' not in turn.request.payload:  # which skips the cache
        pair.count_event("... read again after eviction", report.get("prefilled_tokens", 0) >= 2 * PAGE_TOKENS)
    turn.was_served = True


def ask_and_check(pair: ServerPair, client: Client, turn: Turn, style: str = "plain") -> Reply:
    pause_s = 0.1
    with pair.must_end(turn.request):
        while is_refused_as_busy(pair, reply := client.ask(turn.request, style)):
            pair.count_event("refused by a full queue")
            time.sleep(client.rng.uniform(0, pause_s))
            pause_s = min(1.5 * pause_s, 2)
    check(pair, turn, reply)
    count_reply(pair, turn, reply)
    return reply


# Visits


def replay(pair: ServerPair, conversation: Conversation, rng: random.Random) -> None:
    """Sends each turn to the busy server. Sometimes the client hangs up first, and then retries."""
    with pair.connect(rng.choice(conversation.keys), rng) as client:
        for turn in conversation.turns:
            while rng.random() < 0.3:
                with pair.must_end(turn.request):
                    client.hang_up(turn.request, stage := rng.choice(HANG_UPS))
                pair.count_event(f"hang-ups {stage}")
            (style,) = rng.choices(CLIENT_STYLES, [6, 1, 1])
            ask_and_check(pair, client, turn, style)
            pair.count_event(f"... to a {style}", style != "plain")


def find_reused(turn: Turn, reply: Reply) -> list[str]:
    """What a first turn's report says was left by an earlier request."""
    report = reply.report()
    signs = {
        "prompts": report["cached_tokens"] >= PAGE_TOKENS,
        "images": b"base64" in turn.request.payload and not report["images_encoded"],
        "selections": report["path"] == "compressed" and not report["signals"],
    }
    return [what for what, is_reused in signs.items() if is_reused]


def try_another_key(pair: ServerPair, conversation: Conversation, rng: random.Random) -> None:
    """A new conversation must be new to a second key too. That counts only if its first key then finds it cached."""
    turn, (first_key,) = conversation.turns[0], conversation.keys
    conversation.keys.append(rng.choice([key for key in KEYS if key != first_key]))
    with pair.connect(first_key, rng) as first, pair.connect(conversation.keys[1], rng) as second:
        ask_and_check(pair, first, turn)
        if leaked := find_reused(turn, ask_and_check(pair, second, turn)):
            raise SoakError(f"a leak: a key was served from another's {' and '.join(leaked)}\n{turn.request}")
        for what in find_reused(turn, ask_and_check(pair, first, turn)):
            pair.count_event(f"{what} kept from another key")
    pair.conversations.append(conversation)


def visit_alone(pair: ServerPair, rng: random.Random) -> None:
    """Goes on with an old conversation while no model is loaded. Then it has a new one, with a pause between its turns
    that a background prefill may or may not finish in."""
    new = write_conversation(pair, ConversationWriter.background_chat, rng)
    if old := pair.last_alone:
        with pair.connect(old.keys[0], rng) as client:
            n_cached = ask_and_check(pair, client, old.turns[0]).report().get("cached_tokens", 0)
        pair.count_event("... warm after an unloading", n_cached >= PAGE_TOKENS)
    with pair.connect(new.keys[0], rng) as client:
        ask_and_check(pair, client, new.turns[0])
        time.sleep(rng.choice([0.003, 0.03, 0.3]))
        ask_and_check(pair, client, new.turns[1])
    pair.conversations.append(new)
    pair.last_alone = new


def poll_dashboard(pair: ServerPair, key: str) -> bool:
    """Checks that the key is shown only its own requests. Returns whether the server is at rest."""
    with pair.connect(key, random.Random()) as client, pair.must_end("a status request"):
        client.get(client.rng.choice(["/", "/dashboard/main.js", "/metrics", "/props", "/health", "/v1/models"]))
        state = json.loads(client.get("/dashboard/state"))
    for entry in state["requests"]:
        if entry["stage"] == "cancelled":
            pair.cancelled.add(entry["id"])
        for number in map(int, re.findall(r"in book (\d+)\?", entry["excerpt"])):
            if key not in pair.senders[number]:
                raise SoakError(f"a leak: {key} is shown a request of {pair.senders[number]}: {entry}")
            pair.shown.add(number)
    will_unload = pair.is_swapping and any(model["role"] == "answers" for model in state["models"])
    return not (state["totals"]["running"] or state["totals"]["waiting"] or will_unload)


# Rounds


def plan_visits(pair: ServerPair, n_rounds: int, rng: random.Random) -> list[Callable[[random.Random], None]]:
    new = [write_conversation(pair, next(pair.kinds), rng) for _ in range(N_NEW)]
    pair.conversations += new
    visits = [partial(replay, pair, each) for each in new + rng.choices(pair.conversations, k=N_VISITS - N_NEW)]
    if pair.is_swapping:
        private = write_conversation(pair, PRIVATE_KINDS[n_rounds % len(PRIVATE_KINDS)], rng)
        visits.append(partial(try_another_key, pair, private))
    return list(visits)


def run_round(pairs: list[ServerPair], n_rounds: int, rng: random.Random) -> None:
    for pair in pairs:
        if pair.is_swapping:
            visit_alone(pair, rng)
    visits = [visit for pair in pairs for visit in plan_visits(pair, n_rounds, rng)]
    rng.shuffle(visits)
    with ThreadPoolExecutor(len(visits)) as pool:
        running = [pool.submit(visit, random.Random(rng.random())) for visit in visits]
        while not all(future.done() for future in running):
            for pair in pairs:
                poll_dashboard(pair, random.choice(KEYS))
            time.sleep(0.3)
        for future in running:
            future.result()


def measure_at_rest(pair: ServerPair) -> None:
    """With no client left, a server must go back to the descriptors and threads that it started with."""
    with pair.must_end("its work, although it has no client"):
        while not all(poll_dashboard(pair, key) for key in KEYS):
            time.sleep(0.1)
    time.sleep(0 if pair.measurements else 0.2)  # for the threads of those polls to end
    now = measure(pair.busy.process.pid, pair.folder)
    first = pair.measurements[0] if pair.measurements else now
    with pair.watchdog.limit(lambda: f"growth: the {pair.name} server began with {first}, and rests with {now}"):
        while now.descriptors > first.descriptors or now.threads > first.threads:
            time.sleep(0.02)
            now = measure(pair.busy.process.pid, pair.folder)
    pair.measurements.append(now)


def count_at_rest(pair: ServerPair) -> None:
    files, log = set(file_sizes(pair.folder)), pair.busy.log
    pair.counts["files evicted from the disk"] += len(pair.files - files)
    pair.files = files
    pair.counts["requests that the server cancelled"] = len(pair.cancelled)
    pair.counts["chats shown only to their keys"] = len(pair.shown)
    for name, text in LOGGED_EVENTS.items():
        pair.counts[name] = log.count(text)


def print_figures(pairs: list[ServerPair]) -> None:
    def row(label: str, cells: list[str]) -> None:
        print(f"{label:36}" + "".join(f" {cell:>20}" for cell in cells))

    row("", [pair.name for pair in pairs])
    for name in EVENTS:
        row(name, [str(pair.counts[name]) for pair in pairs])
    for name in Measurement._fields:
        medians = [thirds(pair.measurements[1:], name) for pair in pairs]
        row(f"{name}, by thirds", [" ".join(f"{round(value, 2):g}" for value in each) for each in medians])


def missing_events(pairs: list[ServerPair]) -> list[str]:
    return [name for name in EVENTS if not any(pair.counts[name] for pair in pairs)]


def soak(pairs: list[ServerPair], watchdog: Watchdog, minutes: float, cores: float, rng: random.Random) -> None:
    for pair in pairs:
        measure_at_rest(pair)
    started, cpu_before, n_rounds = time.monotonic(), cpu_seconds(watchdog.pids), 0
    while n_rounds < MIN_ROUNDS or missing_events(pairs) or time.monotonic() - started < 60 * minutes:
        if n_rounds == ROUNDS_FOR_ALL_EVENTS and missing_events(pairs):
            raise SoakError(f"there were none of: {', '.join(missing_events(pairs))}")
        run_round(pairs, n_rounds, rng)
        for pair in pairs:
            measure_at_rest(pair)
            count_at_rest(pair)
        n_rounds += 1
        cpu_s = cpu_seconds(watchdog.pids) - cpu_before
        time.sleep(max(0, started + cpu_s / cores - time.monotonic()))
    print(f"{n_rounds} rounds in {time.monotonic() - started:.0f} s, with {cpu_s:.0f} CPU s")
    print(f"The longest wait was {watchdog.longest_s:.1f} s. Waits leave out {watchdog.starved_s:.0f} s without a CPU.")
    print_figures(pairs)
    if n_rounds < ROUNDS_TO_CHECK_GROWTH:
        print(f"Memory and the cache folder are judged only after {ROUNDS_TO_CHECK_GROWTH} rounds.")
        return
    for pair in pairs:
        check_for_growth(pair.name, pair.measurements[1:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=Path, help="the folder with riffle and tiny/")
    parser.add_argument("minutes", type=float)
    parser.add_argument("--cores", type=float, default=0.5, help="the mean load to keep to")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 30), help="for what is asked")
    options = parser.parse_args()
    print(f"seed {options.seed}", flush=True)
    watchdog = Watchdog([os.getpid()])
    try:
        with contextlib.ExitStack() as stack:  # a failure kills the servers, since a stalled one would not exit
            pairs = open_pairs(stack, options.build.resolve(), watchdog)
            watchdog.run(partial(soak, pairs, watchdog, options.minutes, options.cores, random.Random(options.seed)))
    except SoakError as failure:
        print(f"failed: {failure}")
        return 1
    print("passed")
    return 0


if __name__ == "__main__":
    sys.exit(main())
