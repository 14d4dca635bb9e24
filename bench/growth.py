#!/usr/bin/env python3
"""Measures riffle's CPU time and peak memory on jobs of one size and of ten times that.

    .venv/bin/python bench/growth.py build [--only REGEX]

It needs the build's test programs (`make test-programs`). The jobs, in growth_jobs.py, measure what riffle does around
the model, each in a fresh process. It prints Markdown tables, and fails if a job grows faster than its input.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

sys.path += [str(Path(__file__).parent.parent / folder) for folder in ("tests", "tests/text")]
from growth_jobs import GROUPS, Command, Request, Text
from huggingface_hub import hf_hub_download
from mock_hub import Hub
from mock_upstream import Upstream, chunk, front
from serving import serve
from test_vocabularies import sentencepiece
from text_support import trained

# Ten times the job may cost this much more, which allows for sorting, for cache misses and for buffers that double.
MAX_RATIO = 20
MIN_SECONDS, MIN_MIB = 0.02, 4  # a smaller cost is mostly noise
MAX_SECONDS = 20  # of CPU time, after which a job is killed
SERVER_FLAGS = "--context", 2048, "--max-prompt", 1 << 24, "--device", "cpu", "--cache-disk", 0


@dataclass
class Cost:
    seconds: float
    mib: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.mib:.0f} MiB"


def is_linear(small: Cost, large: Cost) -> bool:
    time_ratio = large.seconds / max(small.seconds, MIN_SECONDS)
    return max(time_ratio, large.mib / max(small.mib, MIN_MIB)) <= MAX_RATIO


def cost_so_far(pid: int) -> Cost:
    """The time includes that of finished children, such as pdftotext."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
    peaks = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())  # none once it has exited
    return Cost(sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), sum(map(int, peaks)) / 1024)


def cap(pid: int) -> None:
    resource.prlimit(pid, resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))


def cost_of(pid: int, work: Callable[[], None]) -> Cost:
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak of starting
    cap(pid)
    before = cost_so_far(pid)
    work()
    after = cost_so_far(pid)
    return Cost(after.seconds - before.seconds, after.mib - before.mib)


def measure_request(build: Path, job: Request) -> Cost:
    def send() -> None:
        if (response := server.request(job.route, job.body)).status != 200:
            raise RuntimeError(f"{job.route} gave {response.status}: {response.text[:300]}")

    flags = *SERVER_FLAGS, *job.flags
    with (
        Upstream() as upstream,
        serve(build, build / "tiny" / job.model, *flags)
        if job.model
        else front(build, upstream, flags=flags) as server,
    ):
        if job.upstream_deltas:
            events = [*map(chunk, job.upstream_deltas), chunk(finish="stop"), "[DONE]"]
            upstream.usual = lambda call: call.stream(*events)
        return cost_of(server.process.pid, send)


def tokenizer_file(name: str, folder: Path) -> str:
    if name == "smollm":
        return str(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    path = str(folder / "tokenizer.json")
    (sentencepiece("gemma") if name == "SentencePiece" else trained(name)).save(path)
    return path


def measure_text(build: Path, job: Text, folder: Path) -> Cost:
    def send(request: object) -> None:
        assert driver.stdin and driver.stdout
        print(json.dumps(request), file=driver.stdin, flush=True)
        answer = driver.stdout.readline() or '{"error": "it was killed"}'
        if answer.startswith(('{"error"', '{"accepts":[false')):
            raise RuntimeError(answer)

    command = [str(build / "tests" / "text_driver"), tokenizer_file(job.tokenizer, folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as driver:
        send({"do": "constrain", "calls": "hermes", "gbnf": 'root ::= "a"'})  # makes all the tokenizer's tables
        return cost_of(driver.pid, lambda: send(job.request))


def write_files(build: Path, job: Command, folder: Path) -> None:
    for name, text in job.files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if text is None:
            path.symlink_to(build / "tiny" / "llama")
        else:
            path.write_text(text)


def measure_command(build: Path, job: Command, folder: Path) -> Cost:
    """Memory is polled, since the peak that wait4 gives includes this script's own from before the exec."""
    write_files(build, job, folder)
    is_server = job.words[0] == "serve"
    flags = ["--port", 0, "--drafter", "none", "--reranker", "none", "--ignore-self-test", *SERVER_FLAGS]
    command = [str(word) for word in (build / "riffle", *job.words, *(flags if is_server else []))]
    log = folder / "log"
    with Hub({}) as hub, log.open("wb") as out:
        hub.answers = [(200, json.dumps(answer).encode()) for answer in job.hub_answers]
        with subprocess.Popen(command, cwd=folder, env=hub.environment(folder), stdout=out, stderr=out) as process:
            cap(process.pid)
            mib = 0.0
            while (cost := cost_so_far(process.pid)).mib and "riffle: ready: " not in log.read_text():
                mib = cost.mib
                time.sleep(0.005)
            if is_server:
                process.terminate()
    if process.returncode != job.exit_status:
        raise RuntimeError(log.read_text()[-300:])
    return Cost(cost.seconds, max(mib, cost.mib))


def measure(build: Path, job: Request | Text | Command) -> Cost:
    if isinstance(job, Request):
        return measure_request(build, job)
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(job, Text):
            return measure_text(build, job, Path(folder))
        return measure_command(build, job, Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=Path)
    parser.add_argument("--only", default="", help="the jobs or groups whose names match")
    arguments = parser.parse_args()
    n_failures = 0
    for group, jobs in GROUPS.items():
        chosen = {name: make for name, make in jobs.items() if re.search(arguments.only, f"{group}: {name}")}
        if chosen:
            print(f"\n| {group} | as named | ten times that |\n|---|--:|--:|")
        for name, make in chosen.items():
            try:
                small, large = (measure(arguments.build.resolve(), make(k)) for k in (1, 10))
                verdict = "" if is_linear(small, large) else " **worse than linear**"
                print(f"| {name} | {small} | {large}{verdict} |", flush=True)
            except (RuntimeError, AssertionError) as error:
                verdict = " ".join(str(error).split())[:300]
                print(f"| {name} | **failed** | {verdict} |", flush=True)
            n_failures += bool(verdict)
    sys.exit(f"{n_failures} jobs failed" if n_failures else None)


if __name__ == "__main__":
    main()
