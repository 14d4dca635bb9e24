#!/usr/bin/env python3
"""Measures what speculation gains on a running server, and optionally what llama.cpp's gains on the same prompts.

    riffle serve --model MODEL.gguf --drafter DRAFT.gguf &
    bench/speculation.py riffle http://127.0.0.1:8080
    bench/speculation.py llama FOLDER MODEL.gguf DRAFT.gguf

Each prompt is answered with and without speculation, in alternating order, and gives one ratio of decode rates. A row
has the median ratio and the range. riffle's two replies must be the same text, or the exit status is 1. FOLDER holds
llama-lookup and llama-speculative-simple, whose prompts are in ChatML.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import urllib.request
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

INVENTORY = '''def restock(items, threshold, supplier):
    """Orders more of every item that has run low."""
    orders = []
    for item in items:
        if item.count < threshold and not item.discontinued:
            amount = item.capacity - item.count
            orders.append(supplier.order(item.code, amount))
            item.pending += amount
    if orders:
        supplier.confirm(orders, urgent=len(orders) > 10)
    return sum(order.price for order in orders)'''

QUEUE = """class RetryQueue {
  constructor(limit, delay) {
    this.limit = limit;
    this.delay = delay;
    this.tasks = [];
  }

  add(task) {
    if (this.tasks.length >= this.limit) {
      throw new Error("the queue is full");
    }
    this.tasks.push({ task, attempts: 0, due: Date.now() + this.delay });
  }
}"""

SETTINGS = """{
  "service": "harbour-gateway",
  "port": 8443,
  "workers": 12,
  "log": {"level": "info", "path": "/var/log/harbour/gateway.log", "rotate_days": 14},
  "upstreams": ["berths.internal:7001", "tides.internal:7002", "pilots.internal:7003"],
  "retry": {"attempts": 4, "backoff_ms": 250}
}"""

NOTICE = (
    "The ferry to Skarvik leaves the north quay at a quarter past seven on weekdays, and an hour later on Saturday. "
    "Cars must be in the lane twenty minutes before departure, while foot passengers may board until the ramp is "
    "raised. In a strong westerly wind the crossing takes longer, and the cafe on the upper deck stays closed. "
    "Season tickets are sold at the harbour office, which also keeps lost property for six weeks."
)

WORKLOADS = {
    "copy and edit": [
        f"Rename `orders` to `placed` in this function. Reply with the whole function.\n\n```python\n{INVENTORY}\n```",
        f"Rename `limit` to `capacity` in this class. Reply with the whole class.\n\n```js\n{QUEUE}\n```",
        f"Change the port to 9000 in this file. Reply with the whole file.\n\n```json\n{SETTINGS}\n```",
        f"Repeat this text word for word, but with Sunday in place of Saturday.\n\n{NOTICE}",
    ],
    "code": [
        "Write a Python function that merges two sorted lists. Reply with code only.",
        "Write a C function that reverses a singly linked list. Reply with code only.",
        "Write a JavaScript class for a least-recently-used cache. Reply with code only.",
        "Write a Python script that counts the words in a file and prints the ten most common. Reply with code only.",
    ],
    "prose": [
        "Write a story about a lighthouse keeper who finds something odd on the beach.",
        "Explain why the sea has tides, for a curious child.",
        "Write a poem about an orchard in late autumn.",
        "Schreibe einen kurzen Reisebericht über eine Fahrt mit dem Nachtzug.",
    ],
    "short answers": [
        f"{NOTICE}\n\nIs it a good idea to arrive by car at ten past seven? Answer in one sentence.",
        f"```python\n{INVENTORY}\n```\n\nSay in one sentence what could go wrong with this.",
        f"```js\n{QUEUE}\n```\n\nSuggest a better name for this class, and say why in one sentence.",
        f"```json\n{SETTINGS}\n```\n\nGuess in one sentence who might use this software.",
    ],
}


@dataclass(frozen=True)
class Case:
    prompt: str
    temperature: float
    seed: int
    n_tokens: int


@dataclass(frozen=True)
class Run:
    tok_s: float
    text: str = ""
    counts: Counter[str] = field(default_factory=Counter)


Method = Callable[[Case], Run]


def riffle(url: str, speculate: str) -> Method:
    def run(case: Case) -> Run:
        body = {
            "messages": [{"role": "user", "content": case.prompt}],
            "max_tokens": case.n_tokens,
            "temperature": case.temperature,
            "seed": case.seed,
            "riffle": {"speculate": speculate},
        }
        with urllib.request.urlopen(url.rstrip("/") + "/v1/chat/completions", json.dumps(body).encode()) as response:
            reply = json.load(response)
        tallies = reply["riffle"]["speculation"]
        counts = Counter({f"{method} {key}": n for method in tallies for key, n in tallies[method].items()})
        return Run(reply["timings"]["predicted_per_second"], json.dumps(reply["choices"][0]["message"]), counts)

    return run


def llama(*command: str | Path) -> Method:
    def run(case: Case) -> Run:
        prompt = f"<|im_start|>user\n{case.prompt}<|im_end|>\n<|im_start|>assistant\n"
        sampling = ["--temp", case.temperature, "--seed", case.seed, "--top-k", 0, "--top-p", 1, "--min-p", 0]
        words = [*command, "-p", prompt, "-n", case.n_tokens, "-c", 1024, *sampling]
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace", check=True)
        log = done.stdout + done.stderr
        counts = Counter({key: int(n) for key, n in re.findall(r"n_(drafted|accept) += (\d+)", log)})
        return Run(float(re.findall(r"decoded +\d+ tokens in .* speed: +([\d.]+) t/s", log)[0]), counts=counts)

    return run


def describe(plain: list[Run], drafted: list[Run]) -> str:
    ratios = [after.tok_s / before.tok_s for before, after in zip(plain, drafted, strict=True)]
    rates = [statistics.median(run.tok_s for run in runs) for runs in (plain, drafted)]
    counts = sum((run.counts for run in drafted), Counter[str]())
    verdict = ", inconclusive" if min(ratios) <= 1 <= max(ratios) else ""
    return (
        f"{rates[0]:.1f} -> {rates[1]:.1f} tok/s, {statistics.median(ratios):.2f}x "
        f"({min(ratios):.2f} to {max(ratios):.2f}{verdict}); " + ", ".join(f"{key} {n}" for key, n in counts.items())
    )


def compare(title: str, cases: list[Case], plain: Method, methods: dict[str, Method]) -> bool:
    """Prints a row for each method, and says whether all wrote the plain text."""
    everything = {"plain": plain} | methods
    runs: dict[str, list[Run]] = {name: [] for name in everything}
    for i, case in enumerate(cases):
        for name in reversed(everything) if i % 2 else everything:
            runs[name].append(everything[name](case))
    for name in methods:
        print(f"{title}, {name}: {describe(runs['plain'], runs[name])}", flush=True)
    return all(run.text == same.text for name in methods for run, same in zip(runs[name], runs["plain"], strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=64, help="the longest reply")
    parser.add_argument("--temperature", type=float, action="append", help="may be repeated; 0 and 0.8 unless given")
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="may be repeated; all unless given")
    engines = parser.add_subparsers(dest="engine", required=True)
    engines.add_parser("riffle").add_argument("url")
    other = engines.add_parser("llama")
    for name in ("folder", "model", "draft"):
        other.add_argument(name, type=Path)
    other.add_argument("--threads", default="2")
    args = parser.parse_args()

    if args.engine == "riffle":
        plain, methods = riffle(args.url, "off"), {"auto": riffle(args.url, "auto")}
        methods["auto"](Case("Count to twenty in words.", 0, 0, 32))
    else:
        common = ["-m", args.model, "-t", args.threads]
        lookup = [args.folder / "llama-lookup", *common]
        draft = [args.folder / "llama-speculative-simple", *common, "-md", args.draft, "-td", args.threads]
        plain = llama(*lookup, "--spec-draft-n-max", "0")
        methods = {"lookup": llama(*lookup), "draft": llama(*draft, "--spec-type", "draft-simple")}

    is_same = True
    for name in args.workload or WORKLOADS:
        for temperature in args.temperature or (0, 0.8):
            cases = [Case(prompt, temperature, seed, args.tokens) for seed, prompt in enumerate(WORKLOADS[name], 1)]
            is_same &= compare(f"{name} at {temperature:g}", cases, plain, methods)
    if not is_same:
        print("speculation changed a reply", file=sys.stderr)
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main())
