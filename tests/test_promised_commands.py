"""What scripts may rely on at the command line.

A program that follows the user docs of a release keeps working, unless users gain from a break and CHANGELOG.md has the
upgrade step.

What `tune --json` prints is a stored format, and is pinned with those.
"""

import json
import re

import pytest

COMMANDS = "serve ask chat launch models pull rm ps compress convert check bench tune clear-cache"
TALK = "ask chat"
ANSWER = "serve ask chat"
PLACE = f"{ANSWER} models tune bench check"
RUN = "serve ask chat models compress check bench tune"

# The spellings of an option, the commands that take it, and values that it takes: none for a switch.
OPTIONS = [
    ("--model -m -hf -hfr --hf-repo", f"{ANSWER} bench tune", "a/b"),
    ("--hf-file -hff", f"{ANSWER} bench tune", "a.gguf"),
    ("--hf-token -hft", "serve", "token"),
    ("--offline", ANSWER, ""),
    ("--models-dir", "serve", "folder"),
    ("--models-max", "serve", "0 4"),
    ("--keep-alive --sleep-idle-seconds", "serve", "-1 0 90s 5m 1.5h"),
    ("--config", f"{ANSWER} launch ps models compress tune clear-cache", "riffle.ini none"),
    ("--yes -y", f"{ANSWER} tune rm", ""),
    (
        "--drafter -md --model-draft --spec-draft-model -hfd --prefill-drafter",
        f"{ANSWER} compress bench tune",
        "a/b none",
    ),
    ("--reranker", f"{ANSWER} compress tune", "a/b none"),
    ("--multilingual-reranker", f"{ANSWER} compress tune", "a/b none"),
    ("--embedding-model", "serve", "a/b none"),
    ("--embedding-context", "serve", "4 8192"),
    ("--pooling", "serve", "auto mean cls last max none rank"),
    ("--auto-truncate", "serve", ""),
    ("--embeddings --embedding", "serve", ""),
    ("--reranking --rerank", "serve", ""),
    ("--mmproj -mm", f"{ANSWER} tune", "mmproj.gguf"),
    ("--no-mmproj", f"{ANSWER} tune", ""),
    ("--image-max-tokens --image-min-tokens", f"{ANSWER} tune", "1 16384"),
    ("--file -f", f"{TALK} compress tune", "notes.txt -"),
    ("--encoding", f"{TALK} compress tune", "utf-8 utf-16 windows-1250 gbk shift-jis"),
    ("--json", "ask models ps bench tune", ""),
    ("--host", "serve launch ps", "127.0.0.1"),
    ("--port", "serve launch ps", "0 65535"),
    ("--url", "launch ps", "http://127.0.0.1:1"),
    ("--model -m", "launch", "name"),
    ("--alias -a", "serve", "name"),
    ("--api-key", "serve launch ps", "key"),
    ("--allow-origin", "serve", "https://example.com *"),
    ("--api-key-file", "serve", "keys.txt"),
    ("--require-api-key --no-api-key", "serve", ""),
    ("--cors-origins", "serve", "https://a.example,https://b.example"),
    ("--no-webui --no-ui --no-slots", "serve", ""),
    ("--log-prompts", "serve", ""),
    ("--parallel -np", "serve", "-1 1 256"),
    ("--queue", "serve", "0 4096"),
    ("--request-ram", "serve", "64MiB 768MiB"),
    ("--upstream --prefill-upstream-base", "serve", "http://127.0.0.1:1/v1"),
    ("--upstream-key --prefill-upstream-key", "serve", "key"),
    ("--upstream-key-file", "serve", "key.txt"),
    ("--upstream-model --prefill-upstream-model", "serve", "name"),
    ("--upstream-timeout", "serve", "0.1 1000000"),
    ("--system", TALK, "text"),
    ("--max-tokens -n --predict --n-predict", ANSWER, "-1 1 16777216"),
    ("--temperature --temp", ANSWER, "0 0.7 100"),
    ("--top-k", ANSWER, "0 16777216"),
    ("--top-p", ANSWER, "0 0.9 1"),
    ("--min-p", ANSWER, "0 0.05 1"),
    ("--repeat-penalty", ANSWER, "0.01 100"),
    ("--repeat-last-n", ANSWER, "-1 0 64"),
    ("--presence-penalty", ANSWER, "-2 2"),
    ("--frequency-penalty", ANSWER, "-2 2"),
    ("--top-n-sigma --top-nsigma", ANSWER, "-1 0 1.5"),
    ("--xtc-probability", ANSWER, "0 0.5 1"),
    ("--xtc-threshold", ANSWER, "0 0.1 1"),
    ("--dry-multiplier", ANSWER, "0 0.8"),
    ("--dry-base", ANSWER, "1 1.75"),
    ("--dry-allowed-length", ANSWER, "0 2"),
    ("--dry-penalty-last-n", ANSWER, "-1 0 64"),
    ("--dry-sequence-breaker", ANSWER, "; none"),
    ("--reasoning -rea", ANSWER, "auto on off"),
    ("--reasoning-budget", ANSWER, "-1 0 1000"),
    ("--chat-template-kwargs", ANSWER, '{} {"a":1}'),
    ("--grammar", ANSWER, "text"),
    ("--grammar-file", ANSWER, "reply.gbnf"),
    ("--json-schema -j", ANSWER, "{}"),
    ("--json-schema-file -jf", ANSWER, "schema.json"),
    ("--reasoning-format", "serve", "auto deepseek none"),
    ("--prefill-assistant --ignore-eos", "serve", ""),
    ("--verbose -v --log-verbose", "serve", ""),
    ("--tags", "serve", "name"),
    ("--seed -s", ANSWER, "-1 0 1000000000000000"),
    ("--stop", TALK, "text"),
    ("--compress --prefill-compression", ANSWER, "auto on always off"),
    ("--keep --prefill-keep-ratio", f"{ANSWER} compress", "0.001 1"),
    ("--prefill-curve", ANSWER, "1000:0.5 1000:0.5,9000:0.2"),
    ("--prefill-threshold", ANSWER, "0 16777216"),
    ("--min-saving", ANSWER, "0 0.5 1000000"),
    ("--max-prompt", ANSWER, "1 16777216"),
    ("--compress-tools", "serve", ""),
    ("--fail-closed", ANSWER, ""),
    ("--ignore-self-test", ANSWER, ""),
    ("--trace", f"{ANSWER} compress", "trace.jsonl"),
    ("--replay", "compress", "trace.jsonl"),
    ("--jsonl", "compress", ""),
    ("--explain", "compress", ""),
    ("--html", "compress", "page.html"),
    ("--speculate", f"{ANSWER} bench tune", "auto off lookup draft mtp dflash dflash2"),
    ("--draft-head", f"{ANSWER} bench tune", "a/b"),
    ("--draft-width", f"{ANSWER} bench", "0 15"),
    ("--context -c --ctx-size --max-ctx", f"{ANSWER} models tune", "0 16777216"),
    ("--cache-type-k -ctk", f"{ANSWER} models bench tune", "f16 q8_0 q4_0 tq3 tq3_0"),
    ("--cache-type-v -ctv", f"{ANSWER} models bench tune", "f16 q8_0 q4_0 tq3 tq3_0"),
    ("--chat-template", ANSWER, "chatml {{messages}}"),
    ("--chat-template-file", ANSWER, "chat.jinja"),
    ("--device -dev", RUN, "auto cpu cuda none CUDA0"),
    ("--threads -t", f"{RUN} convert", "-1 0 256"),
    ("--vram", PLACE, "22 21.5GiB 22G 22GB 512MiB"),
    ("--gpu-layers -ngl --n-gpu-layers", PLACE, "0 99 -1 all auto"),
    ("--n-cpu-moe -ncmoe", PLACE, "0 40"),
    ("--cpu-moe -cmoe", PLACE, ""),
    ("--tensor-split -ts", PLACE, "3,1 0.5/0.5"),
    ("--main-gpu -mg", PLACE, "0 1"),
    ("--split-mode -sm", PLACE, "layer none row"),
    ("--prefill-skip-park", ANSWER, ""),
    ("--prefill-fp8", f"{ANSWER} bench tune", ""),
    ("--prefill-precision", f"{ANSWER} bench tune", "auto f16 int8"),
    ("--prefill-sparse", f"{ANSWER} bench tune", "0 0.01 1"),
    ("--cache-dir", f"{ANSWER} compress models tune clear-cache", "folder"),
    ("--background-prefill", "serve chat", "auto on off"),
    ("--cache-ram", "serve", "0 64KiB 512M 4GiB"),
    ("--cache-disk", "serve", "0 16GiB 1TiB"),
    ("--type", "convert", "f16 bf16 q8_0 q4_0 q4_k"),
    ("--prompt", "bench", "0 16777216"),
    ("--generate", "bench", "0 16777216"),
    ("--repeat", "bench", "1 100"),
    ("-ngld", "serve", "99 -1 all auto"),
    ("-fa --flash-attn", "serve", "on off auto"),
    ("--jinja", "serve", ""),
    ("--metrics", "serve", ""),
    ("--batch-size -b --ubatch-size -ub", "serve", "512"),
]

CATALOG = """qwen3.8-27b qwen3.8-27b-dflash qwen3.8-27b-small qwen3.6-27b qwen3.6-35b-a3b qwen3.5-9b qwen3.5-4b
    qwen3.5-2b qwen3.5-0.8b smollm2-1.7b smollm2-360m smollm2-135m"""

ALONE = "--drafter", "none", "--reranker", "none"


def options_of(command):
    return [(flags.split(), values.split()) for flags, commands, values in OPTIONS if command in commands.split()]


def assert_has(fields, **names_by_type):
    """assert_has(fields, str="text model", int="count")"""
    for kind, names in names_by_type.items():
        assert {name: type(fields[name]).__name__ for name in names.split()} == dict.fromkeys(names.split(), kind)


@pytest.mark.parametrize("command", COMMANDS.split())
def test_a_command_takes_its_options(riffle, command):
    """Words are read in order, so the complaint is about the last one only if all before it were taken."""
    words = []
    for flags, values in options_of(command):
        for flag in flags:
            words += [word for value in values for word in (flag, value, f"{flag}={value}")] or [flag]
    done = riffle(command, *words, "--never-an-option", fails=True)
    assert done.returncode == 2 and "unknown option --never-an-option" in done.stderr


def test_whatever_is_offered_is_in_the_tables(riffle):
    assert set(re.findall(r"^  (\S+)", riffle("--help").stdout, re.MULTILINE)) == set(COMMANDS.split())
    for command in COMMANDS.split():
        entries = re.findall(r"^  ((?:-[\w-]+(?:, )?)+).*\n +(.*)", riffle(command, "--help").stdout, re.MULTILINE)
        offered = {flag for line, _ in entries for flag in line.split(", ")}
        idle = {flag for line, meaning in entries if meaning.startswith("Has no effect") for flag in line.split(", ")}
        assert offered - idle <= {flag for flags, _ in options_of(command) for flag in flags} <= offered, command


def test_defaults_that_others_depend_on(riffle):
    for command, flag, value in (
        ("serve", "--host", "127.0.0.1"),
        ("serve", "--port", "8080"),
        ("convert", "--type", "q8_0"),
    ):
        text = " ".join(riffle(command, "--help").stdout.split())
        assert re.search(rf" {flag} .*?Default: (\S+)\.( |$)", text)[1] == value


def test_version_and_exit_statuses(riffle, tmp_path):
    assert re.fullmatch(r"riffle \d+\.\d+\.\d+\n", riffle("--version").stdout)
    assert riffle("help", "ask").stdout == riffle("ask", "-h").stdout
    assert riffle("check", fails=True).returncode == 2
    assert riffle("check", tmp_path / "absent.gguf", fails=True).returncode == 1


def test_the_fields_of_ask(riffle, tiny):
    reply = json.loads(riffle("ask", "--model", tiny / "llama", *ALONE, "--max-tokens", 2, "--json", "Why?").stdout)
    assert_has(reply, str="text finish_reason", dict="riffle")  # the report is pinned with the API


def test_the_lines_of_check(riffle, tiny):
    lines = riffle("check", tiny / "llama", "--device", "cpu", fails=True).stdout.splitlines()[1:]
    assert [line.split()[1] for line in lines] == ["tokenizer", "template", "language", "copying", "decoding", "card"]
    assert {line.split()[0] for line in lines} == {"ok", "FAIL", "skip"}


def test_the_fields_of_models(riffle):
    listing = json.loads(riffle("models", "--json").stdout)
    assert_has(listing, str="device", list="models")
    assert set(CATALOG.split()) <= {row["name"] for row in listing["models"]}
    for row in listing["models"]:
        assert_has(
            row,
            str="name repository revision licence drafter drafting",
            int="bytes missing_bytes context",
            bool="run_on_real_weights downloaded proposed",
        )
        assert isinstance(row["checkpoint"], str | None)
        assert row["file"] is None or {"path", "as_pinned", "problem", "differences"} <= set(row["file"])


def test_the_fields_of_bench(riffle, tiny):
    command = "bench", "--model", tiny / "llama", "--prompt", 8, "--generate", 8, "--json"
    rates = json.loads(riffle(*command).stdout)
    assert_has(rates, str="model backend device", int="prompt_tokens generated_tokens")
    assert_has(rates, float="prefill_tok_s decode_tok_s")
    rates = json.loads(riffle(*command, "--speculate", "lookup").stdout)
    assert_has(rates, float="plain_decode_tok_s round_steps", dict="speculation")


def test_the_fields_of_compress(riffle):
    case = {"id": "a", "document": "The ferry leaves at nine.\n\nIt rains.", "question": "When?", "keep": 0.5}
    assert_has(json.loads(riffle("compress", "--jsonl", *ALONE, stdin=json.dumps(case)).stdout), str="id", list="kept")
