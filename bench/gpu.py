#!/usr/bin/env python3
"""Times models under limits on GPU memory, beside llama.cpp, and prints a Markdown table.

    bench/placement.py build/riffle --llama-bench PATH 35b-a3b.gguf:8:4096 27b.gguf:12:2048

A case is MODEL:GIB:UBATCH. llama.cpp gets that micro-batch, flash attention and pinned host memory, and its own fitter
chooses what stays on the GPU. Several micro-batches may be given with commas, and each gets a row. The peaks come from
nvidia-smi, so nothing else may use the GPU.
"""

import argparse
import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HEADING = "| model | limit, GiB | engine | prefill, tok/s | decode, tok/s | peak, GiB |\n|---|--:|---|--:|--:|--:|"


def gpu_query(field: str) -> list[str]:
    return ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]


def run_watched(command: Sequence[object]) -> tuple[Any, float]:
    """The command's JSON output, and the most GiB that were in use while it ran."""
    with subprocess.Popen([*gpu_query("memory.used"), "-lms", "50"], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            output = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, check=True).stdout
        finally:
            watcher.terminate()
        readings = watcher.communicate()[0].split()
    return json.loads(output), max(int(mib) for mib in readings) / 1024


def print_row(case: str, engine: str, prefill: float, decode: float, peak_gib: float) -> None:
    print(f"| {case} | {engine} | {prefill:,.0f} | {decode:.1f} | {peak_gib:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("riffle", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--llama-bench", type=Path)
    parser.add_argument("--prompt", type=int, default=8192)
    parser.add_argument("--generate", type=int, default=32)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    total_mib = int(subprocess.run(gpu_query("memory.total"), capture_output=True, check=True).stdout)

    print(HEADING)
    for case in args.cases:
        model, gib, ubatches = case.rsplit(":", 2)
        name, common = f"{Path(model).stem} | {gib}", ["-m", model, "-t", args.threads]
        sizes = ["--vram", f"{gib}GiB", "--prompt", args.prompt, "--generate", args.generate]
        ours, peak = run_watched([args.riffle.absolute(), "bench", *common, *sizes, "--json"])
        print_row(name, "riffle", ours["prefill_tok_s"], ours["decode_tok_s"], peak)
        for ubatch in ubatches.split(",") if args.llama_bench else []:
            fit = ["-fitt", total_mib - int(float(gib) * 1024), "-fitc", args.prompt + args.generate]
            flags = ["-fa", 1, "-b", max(int(ubatch), 2048), "-ub", ubatch, "--load-mode", "none", "-r", 1]
            sizes = ["-p", args.prompt, "-n", args.generate]
            (prefill, decode), peak = run_watched([args.llama_bench, *common, *fit, *flags, *sizes, "-o", "json"])
            print_row(name, f"llama.cpp, `-ub {ubatch}`", prefill["avg_ts"], decode["avg_ts"], peak)


if __name__ == "__main__":
    main()
