#!/usr/bin/env python3
"""Measures a server's CPU time and memory on jobs of one size and of ten times that, and on jobs past its limits.

    bench/growth.py build smollm2-135m

No job runs the model: they measure what riffle does around it. Each gets a fresh server. It prints Markdown tables.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from serving import serve  # noqa: E402

MB = 10**6
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
Job = tuple[str, Any]  # a route, and a body or its bytes


def prose(n_bytes: int) -> str:
    line = "The mill number {} stood beside the ferry for many years. Nobody knew why it had been built there.\n\n"
    return "".join(line.format(i) for i in range(n_bytes // len(line)))


def user(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


def count(messages: list[dict[str, Any]]) -> Job:
    return "/v1/messages/count_tokens", {"messages": messages}


def compress(document: str) -> Job:
    return "/v1/compress", {"document": document, "question": "Where is mill 7?", "keep": 0.1}


def chat(**fields: Any) -> Job:
    return "/v1/chat/completions", {"messages": user("Hello."), "max_tokens": 1} | fields


def turns(n: int) -> list[dict[str, Any]]:
    return [{"role": ("user", "assistant")[i % 2], "content": f"Line {i} of the talk."} for i in range(n - 1)]


def in_utf16(job: Job) -> Job:
    return job[0], json.dumps(job[1]).encode("utf-16")


def schema_of(**schema: Any) -> Job:
    return chat(response_format={"type": "json_schema", "json_schema": {"name": "it", "schema": schema}})


GROWING: dict[str, Callable[[int], Job]] = {
    "counting the tokens of 1 MB of prose": lambda k: count(user(prose(k * MB))),
    "the same, sent as UTF-16": lambda k: in_utf16(count(user(prose(k * MB)))),
    "one word of 1 MB": lambda k: count(user("a" * k * MB)),
    "1 MB of spaces": lambda k: count(user("a" + " " * k * MB + "b")),
    "10,000 messages": lambda k: count(turns(k * 10_000)),
    "a message of 10,000 parts": lambda k: count(user([{"type": "text", "text": "Word."}] * k * 10_000)),
    "compressing 1 MB of prose, by words alone": lambda k: compress(prose(k * MB)),
    "one line of 1 MB": lambda k: compress("the mill " * (k * MB // 9)),
    "a million brackets": lambda k: compress("[" * k * MB),
    "1 MB of JSON values on one line": lambda k: compress('{"a":1} ' * (k * MB // 8)),
    "1 MB of one-letter lines": lambda k: compress("a\n" * (k * MB // 2)),
}

# Each with the template that it needs, if any.
REFUSED: dict[str, tuple[Job, str]] = {
    "a prompt of one 10 MB word": (chat(messages=user("a" * 10 * MB)), ""),
    "a prompt of 29 MB": (chat(messages=user(prose(29 * MB))), ""),
    "a body of a million brackets": (("/v1/chat/completions", b'{"messages":' + b"[" * MB), ""),
    "a template that would loop ten billion times": (chat(), ENDLESS),
    "a pattern of a billion letters": (schema_of(type="string", pattern="^((a{1000}){1000}){1000}$"), ""),
}


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_mib(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def measure(build: Path, model: str, job: Job, status: int, *flags: Any) -> str:
    with serve(build, model, "--context", 512, *flags) as server:
        pid = server.process.pid
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak of loading
        seconds, mib = cpu_seconds(pid), peak_mib(pid)
        if (response := server.request(*job)).status != status:
            sys.exit(f"{job[0]} gave {response.status}, not {status}: {response.text[:300]}")
        return f"{cpu_seconds(pid) - seconds:.2f} s, {peak_mib(pid) - mib:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=Path)
    parser.add_argument("model")
    arguments = parser.parse_args()
    build, model = arguments.build, arguments.model
    with tempfile.TemporaryDirectory() as folder:
        cache, template_file = ("--cache-dir", folder), Path(folder) / "template.jinja"
        print("| job | as named | ten times that |\n|---|--:|--:|")
        for name, make in GROWING.items():
            cells = [measure(build, model, make(k), 200, *cache, "--max-prompt", 1 << 24) for k in (1, 10)]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        print("\n| past a limit | until the refusal |\n|---|--:|")
        for name, (job, template) in REFUSED.items():
            template_file.write_text(template)
            flags = ("--chat-template-file", template_file) if template else ()
            print(f"| {name} | {measure(build, model, job, 400, *cache, *flags)} |", flush=True)


if __name__ == "__main__":
    main()
