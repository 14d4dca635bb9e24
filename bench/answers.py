#!/usr/bin/env python3
"""Counts right answers with a server's default settings and with compression off, and prints a Markdown table.

    riffle serve --model MODEL --min-saving 0 &
    bench/answers.py http://127.0.0.1:8080 CASES.jsonl

bench/public_cases.py writes the cases, and describes their format. The model must be able to read each document whole.
A reply is right if it contains every number, and 60% of the other words, of one of the answers.

"lost" counts the cases that only the full prefill gets right, and "won" the reverse. "read" is the mean share of the
prompt that the model was given.
"""

import argparse
import json
import re
import statistics
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

Json = Any
FUNCTION_WORDS = {"a", "an", "and", "at", "by", "for", "in", "is", "it", "of", "on", "that", "the", "to", "was", "with"}
MIN_WORD_SHARE = 0.6


@dataclass(frozen=True)
class Reply:
    text: str
    is_right: bool
    share_read: float
    report: Json


def words_of(text: str) -> set[str]:
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text.lower())
    return set(re.findall(r"\d+(?:\.\d+)?|[^\W\d_]+", text)) - FUNCTION_WORDS


def matches(answer: str, reply: str) -> bool:
    wanted, given = words_of(answer), words_of(reply)
    numbers = {word for word in wanted if word[0].isdigit()}
    others = wanted - numbers
    return bool(wanted) and numbers <= given and len(others & given) >= MIN_WORD_SHARE * len(others)


def ask(url: str, case: Json, compress: bool) -> Reply:
    # riffle does not compress text that is already cached, so each compressed request gets a first line of its own.
    label = uuid.uuid4().hex[:8] if compress else "00000000"
    prompt = f"Document {label}.\n\n{case['document']}\n\n{case['question']}\nAnswer briefly."
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": 64,
        "chat_template_kwargs": {"enable_thinking": False},
        "riffle": {} if compress else {"compress": "off"},
    }
    request = urllib.request.Request(
        url + "/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=3600) as response:
        reply = json.load(response)
    text, report = reply["choices"][0]["message"]["content"] or "", reply["riffle"]
    share_read = (report["cached_tokens"] + report["prefilled_tokens"]) / report["prompt_tokens"]
    return Reply(text, any(matches(answer, text) for answer in case["answers"]), share_read, report)


def print_row(name: str, pairs: list[tuple[Reply, Reply]]) -> None:
    verdicts = [(full.is_right, default.is_right) for full, default in pairs]
    n_both, n_lost, n_won = (verdicts.count(verdict) for verdict in ((True, True), (True, False), (False, True)))
    read = statistics.mean(default.share_read for _, default in pairs)
    cells = name, len(pairs), n_both + n_lost, n_both + n_won, n_lost, n_won, f"{read:.0%}"
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("cases", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="requests in flight")
    parser.add_argument("--save", type=argparse.FileType("w"), help="write each reply here, as a line of JSON")
    options = parser.parse_args()

    sets: dict[str, list[Json]] = {}
    with options.cases.open(encoding="utf-8-sig") as lines:
        for case in map(json.loads, filter(str.strip, lines)):
            sets.setdefault(case.get("set", options.cases.stem), []).append(case)

    print("| set | questions | full prefill | default | lost | won | read |\n|---|--:|--:|--:|--:|--:|--:|")
    everything: list[tuple[Reply, Reply]] = []
    with ThreadPoolExecutor(options.jobs) as pool:
        for name, cases in sets.items():
            full = list(pool.map(lambda case: ask(options.url, case, compress=False), cases))
            default = list(pool.map(lambda case: ask(options.url, case, compress=True), cases))
            pairs = list(zip(full, default, strict=True))
            print_row(name, pairs)
            everything += pairs
            if options.save:
                for case, (a, b) in zip(cases, pairs, strict=True):
                    line = {"set": name, "question": case["question"], "answers": case["answers"]}
                    print(json.dumps(line | {"full": asdict(a), "default": asdict(b)}), file=options.save, flush=True)
    print_row("all", everything)


if __name__ == "__main__":
    main()
