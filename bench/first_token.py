#!/usr/bin/env python3
"""Times the first token of long prompts as an HTTP client sees it, and prints Markdown tables.

    bench/first_token.py TEXT -- build/riffle serve --model 27b.gguf --drafter 0.8b.gguf --reranker none

Random weights need --ignore-self-test there.
It starts the server itself, on a free port and with an empty cache. TEXT is prose in paragraphs, at least as long as
the longest prompt. Each request shuffles them anew, so that nothing of it is cached. The last compressed conversation
then gets a follow-up, and another after the server has been restarted.

With --look-ups, TEXT has cases from bench/public_cases.py, and each is sent with default settings.
"""

import argparse
import json
import math
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

QUESTIONS = ("Which city is named most often above?", "And who was born there?", "In which year was that?")
COLOURS = ("#555555", "#1f6fb5", "#d1590f", "#2b8a3e")
HEADING = "| request | prompt | cached | prefilled | scoring, s | prefill, s | first token, s |\n|---|" + "--:|" * 6

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Reply:
    seconds: float  # until the first token
    text: str
    report: dict[str, Any]

    def row(self, name: str) -> str:
        r = self.report
        cells = f"{r['prompt_tokens']:,} | {r['cached_tokens']:,} | {r['prefilled_tokens']:,}"
        return f"| {name} | {cells} | {r['score_ms'] / 1e3:.2f} | {r['prefill_ms'] / 1e3:.2f} | {self.seconds:.2f} |"


@dataclass(frozen=True)
class Client:
    url: str

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return urllib.request.urlopen(self.url + path, json.dumps(body).encode())

    def is_ready(self) -> bool:
        with suppress(OSError), urllib.request.urlopen(self.url + "/health"):
            return True
        return False

    def count_tokens(self, text: str) -> int:
        with self.post("/tokenize", {"content": text}) as response:
            return len(json.load(response)["tokens"])

    def ask(self, messages: Messages, keep: float | None) -> Reply:
        """A keep of 1 turns compression off, and None leaves it to the server."""
        steering: dict[str, Any] = {}
        if keep is not None:
            steering = {"compress": "on", "keep": keep} if keep < 1 else {"compress": "off"}
        body = {"messages": messages, "max_tokens": 8, "temperature": 0, "stream": True, "riffle": steering}
        report: dict[str, Any] = {}
        started, seconds, text = time.perf_counter(), math.inf, ""
        with self.post("/v1/chat/completions", body | {"ignore_eos": True}) as response:
            for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
                if "error" in event:
                    sys.exit(event["error"]["message"])
                delta = event["choices"][0]["delta"] if event["choices"] else {}
                if delta.get("content") or delta.get("reasoning_content"):
                    seconds = min(seconds, time.perf_counter() - started)
                text += delta.get("content") or ""
                report = event.get("riffle", report)
        return Reply(seconds, text, report)


@contextmanager
def serving(command: list[str], cache: str) -> Iterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    client, started = Client(f"http://127.0.0.1:{port}"), time.perf_counter()
    with subprocess.Popen([*command, "--port", str(port), "--cache-dir", cache], stdin=subprocess.DEVNULL) as server:
        try:
            while not client.is_ready():
                if server.poll() is not None:
                    sys.exit("the server stopped before it was ready")
                time.sleep(0.05)
            print(f"ready after {time.perf_counter() - started:.1f} s", file=sys.stderr)
            yield client
        finally:
            server.terminate()


@contextmanager
def watching_card_memory() -> Iterator[None]:
    """Prints the most that the first GPU held, by all programs together, if there is an nvidia-smi."""
    if not shutil.which("nvidia-smi"):
        yield
        return
    command = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=50"]
    with tempfile.TemporaryFile("w+") as readings:
        with subprocess.Popen(command, stdout=readings) as watcher:
            try:
                yield
            finally:
                watcher.terminate()
        readings.seek(0)
        print(f"\nPeak GPU memory: {max(map(int, readings.read().split()), default=0) / 1024:.2f} GiB")


class Documents:
    def __init__(self, text: str, client: Client) -> None:
        self.client = client
        self.paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph.strip()]
        self.random = random.Random(0)

    def draw(self, n_tokens: int) -> Messages:
        self.random.shuffle(self.paragraphs)
        text = "\n\n".join(self.paragraphs)
        length = min(len(text), 4 * n_tokens)
        for _ in range(2):
            length = length * n_tokens // self.client.count_tokens(text[:length])
        if length > len(text):
            sys.exit(f"the text has fewer than {n_tokens} tokens; give a longer one, or shorter --lengths")
        return [{"role": "user", "content": f"{text[:length]}\n\n{QUESTIONS[0]}"}]


def name_of(keep: float) -> str:
    return f"keep {keep}" if keep < 1 else "nothing dropped"


def plot(curves: dict[str, list[tuple[int, float]]]) -> str:
    """An SVG of seconds against tokens, both on logarithmic scales."""
    points = [point for curve in curves.values() for point in curve]
    x_low, x_high = math.log(min(n for n, _ in points) / 1.2), math.log(max(n for n, _ in points) * 1.2)
    y_low, y_high = math.log(min(s for _, s in points) / 1.5), math.log(max(s for _, s in points) * 1.5)

    def x(n_tokens: float) -> int:
        return round(60 + 430 * (math.log(n_tokens) - x_low) / (x_high - x_low))

    def y(seconds: float) -> int:
        return round(320 - 290 * (math.log(seconds) - y_low) / (y_high - y_low))

    def label(text: str, at_x: int, at_y: int, anchor: str, colour: str = "#222222") -> str:
        return f'<text x="{at_x}" y="{at_y}" text-anchor="{anchor}" fill="{colour}">{text}</text>'

    parts = ['<rect width="640" height="370" fill="white"/>', label("prompt tokens", 275, 360, "middle")]
    parts.append(label("seconds to the first token", 20, 18, "start"))
    for seconds in (s for s in (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300) if y_low < math.log(s) < y_high):
        parts.append(f'<path d="M60 {y(seconds)}H490" stroke="#dddddd"/>')
        parts.append(label(str(seconds), 52, y(seconds) + 4, "end"))
    parts += [label(f"{n:,}", x(n), 338, "middle") for n in sorted({n for n, _ in points})]
    for i, (name, curve) in enumerate(curves.items()):
        colour, path = COLOURS[i % len(COLOURS)], " ".join(f"{x(n)},{y(s)}" for n, s in curve)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x(n)}" cy="{y(s)}" r="3" fill="{colour}"/>' for n, s in curve]
        parts.append(label(f"{name}: {curve[-1][1]:.1f} s", 484, y(curve[-1][1]) + 4, "start", colour))
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 370" font-family="sans-serif" font-size="12">'
    return "\n".join([head, *parts, "</svg>\n"])


def follow_up(client: Client, messages: Messages, reply: Reply, question: str, keep: float) -> Reply:
    messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": question}]
    return client.ask(messages, keep)


def measure(arguments: argparse.Namespace, cache: str) -> dict[str, list[tuple[int, float]]]:
    keeps = sorted(arguments.keeps, reverse=True)
    curves: dict[str, list[tuple[int, float]]] = {name_of(keep): [] for keep in keeps}
    with serving(arguments.command, cache) as client:
        documents = Documents(arguments.text.read_text(), client)
        print(HEADING)
        for keep in keeps:
            for n_tokens in sorted(arguments.lengths):
                reply = client.ask(messages := documents.draw(n_tokens), keep)
                curves[name_of(keep)].append((n_tokens, reply.seconds))
                print(reply.row(name_of(keep)), flush=True)
        reply = follow_up(client, messages, reply, QUESTIONS[1], keep)
        print(reply.row("follow-up"), flush=True)
    with serving(arguments.command, cache) as client:
        print(follow_up(client, messages, reply, QUESTIONS[2], keep).row("follow-up after a restart"))
    return curves


def measure_look_ups(arguments: argparse.Namespace, cache: str) -> None:
    cases = [json.loads(line) for line in arguments.text.read_bytes().splitlines()]
    seconds = []
    with serving(arguments.command, cache) as client:
        print(HEADING)
        for case in cases:
            reply = client.ask([{"role": "user", "content": f"{case['document']}\n\n{case['question']}"}], None)
            seconds.append(reply.seconds)
            print(reply.row(case["question"][:40]), flush=True)
    print(f"\nMedian: {statistics.median(seconds):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192, 32768, 131072], help="in tokens")
    parser.add_argument("--keeps", type=float, nargs="+", default=[1, 0.225, 0.05], help="1 drops nothing")
    parser.add_argument("--look-ups", action="store_true", help="TEXT has documents and their questions")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    parser.add_argument("command", nargs="+", help="the server's, without --port and --cache-dir")
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as cache, watching_card_memory():
            if arguments.look_ups:
                measure_look_ups(arguments, cache)
                return
            curves = measure(arguments, cache)
    except urllib.error.HTTPError as error:
        sys.exit(f"{error.url}: {error.read().decode()}")
    except OSError as error:
        sys.exit(str(error))
    if arguments.plot:
        arguments.plot.write_text(plot(curves))


if __name__ == "__main__":
    main()
