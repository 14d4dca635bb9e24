"""The command line's contract, and the project's own rules."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_folders_include_only_those_above_them_in_the_architecture():
    order = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert sorted(order) == sorted(folder.name for folder in (ROOT / "src").iterdir())
    for rank, folder in enumerate(order):
        for file in filter(Path.is_file, (ROOT / "src" / folder).rglob("*")):
            used = set(re.findall(r'#include "(\w+)/', file.read_text()))
            assert used <= set(order[: rank + 1]), file


def test_the_architecture_names_every_inner_folder():
    rows = re.findall(r"^\| `(\w+)` \|(.*)", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    named = {ROOT / "src" / outer / inner for outer, row in rows for inner in re.findall(r"`(\w+)/`", row)}
    assert named == set(filter(Path.is_dir, ROOT.glob("src/*/*")))


def test_the_page_of_commands_is_what_help_prints(build):
    import command_page

    assert (ROOT / "docs/commands.md").read_text() == command_page.make(build / "riffle"), (
        "run: python3 tools/command_page.py build/riffle > docs/commands.md"
    )


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize(
    "words, message",
    [
        ("frobnicate", 'unknown command "frobnicate"'),
        ("ask --modle m hello", "did you mean --model?"),
        ("ask --model m --port 1 hello", "unknown option --port"),
        ("serve --model m -z", "unknown option -z for this command"),
        ("ask hello", "--model is missing"),
        ("ask --model m", "an argument is missing"),
        ("ask --model --json hello", "--model needs a value"),
        ("serve --model m extra", '"extra" is one argument too many'),
        ("serve --model m --port 65536", "a whole number from 0 to 65535"),
        ("serve --model m --context 1.5", "a whole number"),
        ("serve --model m --keep=0", "a number from 0.001 to 1"),
        ("serve --model m --keep nan", "a number from"),
        ("serve --model m -ctk q3", "use f16 | q8_0 | q4_0 | tq3"),
        ("serve --model m --vram lots", "write it like 22GiB"),
        ("serve --model m --log-prompts=yes", "takes no value"),
        ("serve --model m --prefill-curve 9000:0.3 100:0.2", "rising order"),
        ("serve --model m --prefill-curve 9000:3", "TOKENS:KEEP"),
    ],
)
def test_a_bad_command_line_names_cause_and_remedy(riffle, words, message):
    done = riffle(*words.split(), fails=True)
    assert done.returncode == 2 and message in done.stderr


def test_the_flags_of_llama_server_and_pflash_are_understood(riffle, tmp_path):
    flags = (
        "-c 4096 -t 1 -np 2 -md none -ctk q8_0 -ctv q4_0 --alias x --api-key k -ngl 99 -fa on --jinja -fa --metrics "
        "-b 2048 -ub 512 -ngld 99 "
        "--prefill-compression always --prefill-threshold 9 --prefill-keep-ratio 0.1 --prefill-skip-park "
        "--prefill-curve 10:0.5 20:0.4,30:0.3 --prefill-drafter none --max-ctx 4096 --port 0"
    )
    done = riffle("serve", "-m", tmp_path / "absent.gguf", *flags.split(), fails=True)
    assert done.returncode == 1 and "absent.gguf" in done.stderr
    assert done.stderr.count("has no effect") == 8


def test_bench_gives_both_rates(riffle, tiny):
    rates = json.loads(riffle("bench", "--model", tiny / "qwen35", "--prompt", 70, "--generate", 3, "--json").stdout)
    assert rates["prefill_tok_s"] > 0 and rates["decode_tok_s"] > 0
    assert "lower --prompt" in riffle("bench", "--model", tiny / "llama", "--prompt", 99999, fails=True).stderr
