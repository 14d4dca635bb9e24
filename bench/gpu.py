#!/usr/bin/env python3
"""Times prefill and decode on an NVIDIA GPU beside llama.cpp, and prints a Markdown table.

    bench/gpu.py build/riffle --llama-bench PATH 27b.gguf 27b.gguf:12 35b-a3b.gguf:8:4096

A case is MODEL[:GIB[:UBATCH]]. GIB limits GPU memory; llama.cpp's own fitter then chooses what stays on the GPU.
llama.cpp gets flash attention and that micro-batch, by default 2048. It decodes from an empty
context, and riffle after the prompt. The peaks come from nvidia-smi, so nothing else may use the GPU.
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


def measure(args: argparse.Namespace, model: str, gib: str = "", ubatch: str = "2048") -> None:
    name, common = f"{Path(model).stem} | {gib}", ["-m", model, "-t", args.threads]
    flags = ["--device", args.device, "--prompt", args.prompt, "--generate", args.generate, "--repeat", args.repeat]
    limit = ["--vram", f"{gib}GiB"] if gib else []
    ours, peak = run_watched([args.riffle.absolute(), "bench", *common, *flags, *limit, "--json"])
    print_row(name, "riffle", ours["prefill_tok_s"], ours["decode_tok_s"], peak)
    if not args.llama_bench:
        return

    flags = ["-p", args.prompt, "-n", args.generate, "-r", args.repeat, "-fa", 1]
    flags += ["-b", max(int(ubatch), 2048), "-ub", ubatch]
    if gib:
        total_mib = int(subprocess.run(gpu_query("memory.total"), capture_output=True, check=True).stdout)
        flags += ["-fitt", total_mib - int(float(gib) * 1024), "-fitc", args.prompt + args.generate]
        flags += ["--load-mode", "none"]  # pins the weights on the host
    (prefill, decode), peak = run_watched([args.llama_bench, *common, *flags, "-o", "json"])
    print_row(name, "llama.cpp", prefill["avg_ts"], decode["avg_ts"], peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("riffle", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--llama-bench", type=Path, help="built for the same back end")
    parser.add_argument("--device", choices=["cuda", "vulkan"], default="cuda")
    parser.add_argument("--prompt", type=int, default=8192)
    parser.add_argument("--generate", type=int, default=64)
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    print(HEADING)
    for case in args.cases:
        measure(args, *case.split(":"))


if __name__ == "__main__":
    main()
