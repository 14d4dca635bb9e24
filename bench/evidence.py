#!/usr/bin/env python3
"""Counts the cases whose evidence survives compression, by default and at fixed shares, and prints a Markdown table.

    bench/evidence.py CASES.jsonl -- build/riffle compress --drafter smollm2-135m

bench/public_cases.py writes the cases. One counts only if every quotation in its "evidence" is kept whole. "read" is
the mean share of a document's bytes that is kept by default. The questions that lose evidence by default are listed on
standard error.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = Any
KEEPS = (None, 0.25, 0.1, 0.05)  # None follows the evidence


@dataclass(frozen=True)
class Selection:
    has_evidence: bool
    share_read: float


def select(riffle: "subprocess.Popen[str]", case: Json, keep: float | None) -> Selection:
    """riffle scores a case once, however many shares are asked for in a row."""
    assert riffle.stdin and riffle.stdout
    line = {"document": case["document"], "question": case["question"], "keep": keep}
    print(json.dumps(line), file=riffle.stdin, flush=True)
    reply = json.loads(riffle.stdout.readline() or '{"error": "riffle stopped"}')
    if "error" in reply:
        sys.exit(reply["error"])
    document = case["document"].encode()
    parts = [document[start:end] for start, end in reply["kept"]]
    has_evidence = all(any(quotation.encode() in part for part in parts) for quotation in case["evidence"])
    return Selection(has_evidence, sum(map(len, parts)) / len(document))


def print_row(name: str, results: list[list[Selection]]) -> None:
    default, *fixed = (sum(selection.has_evidence for selection in column) for column in zip(*results, strict=True))
    read = statistics.mean(selections[0].share_read for selections in results)
    print("|", " | ".join(map(str, (name, len(results), default, f"{read:.0%}", *fixed))), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("command", nargs="+", help="`riffle compress` and its options, without --jsonl")
    options = parser.parse_args()

    sets: dict[str, list[Json]] = {}
    for case in map(json.loads, filter(bytes.strip, options.cases.read_bytes().splitlines())):
        if case.get("evidence"):
            sets.setdefault(case.get("set", options.cases.stem), []).append(case)
    if not sets:
        parser.error(f'no case in {options.cases} has "evidence"')

    print("| set | cases | default | read |", " | ".join(f"keep {keep}" for keep in KEEPS[1:]), "|")
    print("|---|" + "--:|" * (len(KEEPS) + 2))
    everything: list[list[Selection]] = []
    command = [*options.command, "--jsonl"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as riffle:
        for name, cases in sets.items():
            results = [[select(riffle, case, keep) for keep in KEEPS] for case in cases]
            for case, (default, *_) in zip(cases, results, strict=True):
                if not default.has_evidence:
                    print(f"lost in {name}: {case['question']}", file=sys.stderr)
            print_row(name, results)
            everything += results
    print_row("all", everything)


if __name__ == "__main__":
    main()
