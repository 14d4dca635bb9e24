"""Prints docs/commands.md from what a built riffle says with --help: command_page.py build/riffle"""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

INTRODUCTION = """# Commands and options

`tools/command_page.py` makes this page from `riffle --help`. The exit status is 0 on success, 2 for a bad command
line, and 1 for any other failure. Options may be written `--name value` or `--name=value`, and `--` ends them.
`riffle serve --help` also lists the flags of llama-server that are accepted and have no effect.
"""

Options = dict[tuple[str, str], list[str]]  # the commands that take each, by its spellings and meaning


def cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def section(heading: str, options: Options) -> list[str]:
    """The commands are named only where they are not the section's usual ones."""
    users = {option: ", ".join(names) for option, names in options.items()}
    usual = Counter(users.values()).most_common(1)[0][0]
    if set(users.values()) == {usual}:
        table = ["| option | meaning |", "|---|---|", *(f"| `{flags}` | {meaning} |" for flags, meaning in users)]
    else:
        table = ["| option | meaning | for, if not those |", "|---|---|---|"]
        table += [
            f"| `{flags}` | {meaning} | {'' if names == usual else names} |"
            for (flags, meaning), names in users.items()
        ]
    return ["", f"## {heading}", "", f"For {usual}.", "", *table]


def make(riffle: Path) -> str:
    def help_for(*words: str) -> str:
        return subprocess.run([riffle, *words, "--help"], capture_output=True, text=True, check=True).stdout

    lines = [INTRODUCTION, "| command | does |", "|---|---|"]
    sections: dict[str, Options] = {}
    for name, summary in re.findall(r"^  (\S+) +(.+)$", help_for(), re.MULTILINE):
        page = help_for(name)
        lines.append(f"| `{cell(page.splitlines()[0].removeprefix('usage: '))}` | {summary} |")
        for heading, entries in re.findall(r"^(\S.*):\n((?:  .*\n)+)", page, re.MULTILINE):
            for flags, meaning in re.findall(r"^  (-.*)\n(?! +Has no effect)((?: {6}.*\n)+)", entries, re.MULTILINE):
                sections.setdefault(heading, {}).setdefault((cell(flags), cell(meaning)), []).append(name)
    for heading, options in sections.items():
        lines += section(heading, options)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(make(Path(sys.argv[1])), end="")
