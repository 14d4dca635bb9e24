"""Prints docs/commands.md from what a built riffle says with --help: command_page.py build/riffle"""

import re
import subprocess
import sys
from pathlib import Path

INTRODUCTION = """# Commands and options

`tools/command_page.py` makes this page from `riffle --help`. The exit status is 0 on success, 2 for a bad command
line, and 1 for any other failure. Options may be written `--name value` or `--name=value`, and `--` ends them.
"""


def make(riffle: Path) -> str:
    def help_for(*words: str) -> str:
        return subprocess.run([riffle, *words, "--help"], capture_output=True, text=True, check=True).stdout

    lines = [INTRODUCTION, "| command | does |", "|---|---|"]
    users: dict[tuple[str, str], list[str]] = {}
    for name, summary in re.findall(r"^  (\S+) +(.+)$", help_for(), re.MULTILINE):
        page = help_for(name)
        usage = page.splitlines()[0].removeprefix("usage: ").replace("|", r"\|")
        lines.append(f"| `{usage}` | {summary} |")
        for spellings, meaning in re.findall(r"^  (-.*)\n((?: {6}.*\n)+)", page, re.MULTILINE):
            users.setdefault((spellings.replace("|", r"\|"), " ".join(meaning.split())), []).append(name)
    lines += ["", "| option | for | meaning |", "|---|---|---|"]
    lines += [f"| `{spellings}` | {', '.join(names)} | {meaning} |" for (spellings, meaning), names in users.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(make(Path(sys.argv[1])), end="")
