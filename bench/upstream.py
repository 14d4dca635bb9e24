#!/usr/bin/env python3
"""Measures riffle in front of another server, and prints one JSON object.

    bench/upstream.py first-token MODEL.gguf TEXT    llama-server, from PATH: directly, and through riffle
    bench/upstream.py overhead                       a mock that answers at once: the time that riffle adds
    bench/upstream.py streams                        a mock that holds its streams open: riffle's memory

It starts every server itself, on loopback. TEXT is prose in paragraphs, longer than the prompt. Each request shuffles
them anew, so that nothing of it is cached.
"""

import argparse
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

QUESTION = "Which city is named most often above?"
SENTENCE = "The mill stood beside the ferry for many years. "  # ten tokens
WORDS_ONLY = ("--drafter", "none", "--reranker", "none")


@dataclass(frozen=True)
class Server:
    url: str
    pid: int = 0

    def post(self, path: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        return urllib.request.urlopen(urllib.request.Request(self.url + path, json.dumps(body).encode(), headers))

    def is_healthy(self) -> bool:
        with suppress(OSError), urllib.request.urlopen(self.url + "/health"):
            return True
        return False

    def time_first_token(self, text: str, **fields: Any) -> tuple[float, dict[str, Any]]:
        """The seconds that it took, and the stream's last event."""
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4, "temperature": 0, "stream": True}
        started = time.perf_counter()
        with self.post("/v1/chat/completions", body | fields) as response:
            events = [(time.perf_counter(), json.loads(line[6:])) for line in response if line.startswith(b"data: {")]
        last = events[-1][1]
        if "error" in last:
            sys.exit(last["error"]["message"])
        times = [at for at, event in events if event["choices"] and event["choices"][0]["delta"].get("content")]
        return min(times, default=events[-1][0]) - started, last

    def peak_mb(self) -> float:
        return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) * 1024 / 1e6


@contextmanager
def started(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    words = [*map(str, command), "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        server = Server(f"http://127.0.0.1:{port}", process.pid)
        try:
            while not server.is_healthy():
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{words[0]} stopped before it was ready:\n{log.read()[-2000:]}")
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()


@contextmanager
def fronting(upstream: Server, riffle: str, *flags: object) -> Iterator[Server]:
    with started(riffle, "serve", "--upstream", upstream.url + "/v1", "--cache-disk", 0, *flags) as server:
        yield server


@contextmanager
def mock(n_together: int) -> Iterator[Server]:
    """It sends a token at once, and ends its streams when so many are open."""
    together = threading.Barrier(n_together, timeout=60)

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_: Any) -> None:
            pass

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\ndata: {"choices": [{"delta": {"content": "Yes"}}]}\n\n')
            together.wait()
            self.wfile.write(b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n')

    class Roomy(ThreadingHTTPServer):
        request_queue_size = 1024

    with Roomy(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield Server(f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


def draw_prompt(llama: Server, paragraphs: list[str], n_tokens: int, rng: random.Random) -> str:
    with llama.post("/tokenize", {"content": "\n\n".join(rng.sample(paragraphs, len(paragraphs)))}) as response:
        tokens = json.load(response)["tokens"]
    if len(tokens) < n_tokens:
        sys.exit(f"the text has fewer than {n_tokens} tokens; give a longer one, or lower --tokens")
    with llama.post("/detokenize", {"tokens": tokens[:n_tokens]}) as response:
        return f"{json.load(response)['content']}\n\n{QUESTION}"


def measure_first_token(a: argparse.Namespace) -> dict[str, Any]:
    paragraphs, rng = [part for part in a.text.read_text().split("\n\n") if part.strip()], random.Random(0)
    threads = ("--threads", a.threads) if a.threads else ()

    def median_run(server: Server, **fields: Any) -> tuple[float, dict[str, Any]]:
        prompts = [draw_prompt(llama, paragraphs, a.tokens, rng) for _ in range(a.repeats)]
        runs = sorted((server.time_first_token(prompt, **fields) for prompt in prompts), key=lambda run: run[0])
        return runs[len(runs) // 2]

    with started("llama-server", "-m", a.model, "-c", a.tokens + 512, "-np", 1, *threads) as llama:
        direct_s, _ = median_run(llama)
        figures: dict[str, Any] = {"direct_s": round(direct_s, 2)}
        for name, drafter in (("drafter", a.drafter), ("no_drafter", "none")):
            with fronting(llama, a.riffle, "--drafter", drafter, *threads) as riffle:
                seconds, last = median_run(riffle, riffle={"compress": "on", "keep": a.keep})
            told = {key: last["riffle"][key] for key in ("signals", "prefilled_tokens", "score_ms", "prefill_ms")}
            figures[name] = {"s": round(seconds, 2), "speedup": round(direct_s / seconds, 2)} | told
    return figures


def measure_overhead(a: argparse.Namespace) -> dict[str, Any]:
    figures = {}
    with mock(1) as direct, fronting(direct, a.riffle, *WORDS_ONLY, "--compress", "off") as riffle:
        for n_tokens in (10, a.tokens):
            text = SENTENCE * (n_tokens // 10)
            gaps = [riffle.time_first_token(text)[0] - direct.time_first_token(text)[0] for _ in range(200)]
            median_ms, worst_ms = statistics.median(gaps) * 1e3, statistics.quantiles(gaps, n=20)[-1] * 1e3
            figures[f"{n_tokens}_tokens"] = {"median_ms": round(median_ms, 2), "p95_ms": round(worst_ms, 2)}
    return figures


def measure_streams(a: argparse.Namespace) -> dict[str, Any]:
    texts = [f"Story {i}.\n\n{SENTENCE * (a.tokens // 10)}\n\n{QUESTION}" for i in range(a.streams)]
    with mock(a.streams) as upstream, fronting(upstream, a.riffle, *WORDS_ONLY, "--compress", "off") as riffle:
        idle_mb = riffle.peak_mb()
        with ThreadPoolExecutor(a.streams) as pool:
            list(pool.map(riffle.time_first_token, texts))
        return {"streams": a.streams, "idle_mb": round(idle_mb), "peak_mb": round(riffle.peak_mb())}


def main() -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--riffle", default="build/riffle")
    common.add_argument("--tokens", type=int, default=6000, help="in a prompt")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measures = parser.add_subparsers(required=True)

    first = measures.add_parser("first-token", parents=[common])
    first.set_defaults(measure=measure_first_token)
    first.add_argument("model")
    first.add_argument("text", type=Path)
    first.add_argument("--keep", type=float, default=0.15)
    first.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    first.add_argument("--threads", type=int, help="for both servers")
    first.add_argument("--repeats", type=int, default=1, help="runs that a median is taken of")
    measures.add_parser("overhead", parents=[common]).set_defaults(measure=measure_overhead)
    streams = measures.add_parser("streams", parents=[common])
    streams.set_defaults(measure=measure_streams)
    streams.add_argument("--streams", type=int, default=200)

    arguments = parser.parse_args()
    print(json.dumps(arguments.measure(arguments)))


if __name__ == "__main__":
    main()
