#!/usr/bin/env python3
"""Measures how settings change a model's perplexity on a text, and prints a Markdown table.

    bench/perplexity.py build MODEL.gguf TEXT --base device=cuda precision=int8 k=q8_0,v=q8_0 device=vulkan

The settings are those of tests/drivers/logprobs.c, joined by commas. Each row adds its own to the base's, and gives
the change with its standard error. Needs `make test-programs`.
"""

import argparse
import json
import math
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def run(*command: object, stdin: str) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, input=stdin + "\n", stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("rows", nargs="+", metavar="SETTINGS")
    parser.add_argument("--base", default="device=cuda", metavar="SETTINGS")
    parser.add_argument("--tokens", type=int, default=8192, help="from the start of the text")
    parser.add_argument("--jobs", type=int, default=1, help="rows at once")
    args = parser.parse_intermixed_args()

    request = json.dumps({"do": "tokenize", "plain": True, "text": args.text.read_text()})
    tokens = json.loads(run(args.build / "tests/text_driver", args.model, stdin=request))["ids"][: args.tokens]

    def log_probs(row: str) -> list[float]:
        settings = f"{row},{args.base},step=4096".split(",")  # the first of a name counts
        output = run(args.build / "tests/logprobs", args.model, *settings, stdin=" ".join(map(str, tokens)))
        return [float(word) for word in output.split()]

    with ThreadPoolExecutor(args.jobs) as pool:
        results = pool.map(log_probs, [args.base, *args.rows])
        base = next(results)
        print(
            f"| {args.model.stem}, {len(tokens)} tokens | perplexity | change | mean difference of a log probability |"
        )
        print(f"|---|--:|--:|--:|\n| {args.base} | {math.exp(-statistics.fmean(base)):.4f} | | |", flush=True)
        for row, got in zip(args.rows, results, strict=True):
            losses = [before - after for before, after in zip(base, got, strict=True)]
            change, error = math.expm1(statistics.fmean(losses)), statistics.pstdev(losses) / math.sqrt(len(losses))
            perplexity, difference = math.exp(-statistics.fmean(got)), statistics.fmean(map(abs, losses))
            print(f"| {row} | {perplexity:.4f} | {change:+.2%} ± {error:.2%} | {difference:.4f} |", flush=True)


if __name__ == "__main__":
    main()
