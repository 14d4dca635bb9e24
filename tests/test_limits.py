"""docs/limits.md has the code's numbers, and what is past a limit is refused at once, in little memory."""

import contextlib
import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from image_tools import file_of, in_base64, message, picture, png, raw_png
from mock_upstream import Upstream, front
from model_tools import linked_copy
from serving import serve

ROOT = Path(__file__).parent.parent
MIB = 1 << 20

# For each row, the files that define its numbers, and those numbers. said(TEXT, N) is N if the files have TEXT.
ROWS = {
    "the files of one command": ("cli/input.*", "RF_MAX_DOCUMENT_BYTES >> 20, MAX_IMAGES_MIB"),
    "a line of JSON input or a piped chat": ("cli/lines.h", "RF_MAX_LINE_BYTES >> 20"),
    "a file in the dashboard's chat": ("server/dashboard/page/documents.js", "MAX_FILE_BYTES >> 20"),
    "a PDF in a command, or all those of a prompt": ("os/pdf.c", "MAX_SECONDS, MAX_TEXT_MIB, MAX_MEMORY_MIB / 1024"),
    "PDFs that are read at once": ("os/pdf.c", "MAX_RUNNING, MAX_SECONDS"),
    "an image": (
        "image/*",
        "RF_MAX_IMAGE_PIXELS // 10**6, 4 * RF_MAX_IMAGE_PIXELS // 10**6, RF_MAX_ASPECT_RATIO, MAX_SCANS",
    ),
    "images in a request": ("server/parse/*", "RF_MAX_REQUEST_IMAGES"),
    "an input to embed": ("model/embedding/*", "RF_DEFAULT_EMBEDDING_CONTEXT"),
    "a question and passage in the reranker": ("model/encoder/*", "MAX_PAIR_TOKENS"),
    "inputs to embed or rerank": ("server/*/embedding*", "RF_MAX_RETRIEVAL_INPUTS, MAX_VALUES"),
    "units in a text": ("compress/segment/*", "MAX_UNITS"),
    "a question, as the scoring models read it": ("compress/signals/*", "MAX_QUESTION_BYTES"),
    "a heading or table header": ("compress/segment/*", "MAX_HEADING_BYTES"),
    "a line in a log's summary": ("compress/**/log_summary.c", "MAX_LINE_BYTES"),
    "log lines that a question picks out": ("compress/**/log_summary.c", "MAX_KEYED_LINES, MAX_QUESTION_TERMS"),
    "a piece of a text, and its note": ("multipass/*", "MAX_PIECE_TOKENS, MAX_NOTE_TOKENS"),
    "remote scoring": ("compress/signals/remote.c", "BASE_TIMEOUT_MS / 1000, TIMEOUT_FACTOR"),
    "remembered selections": ("plan/*", "MAX_IN_MEMORY, MAX_ON_DISK"),
    "queued background prefills": ("engine/*", "RF_MAX_BACKGROUND_PROMPTS"),
    "connections": ("server/*", "RF_MAX_CONNECTIONS"),
    "request headers": ("server/*", "CONNECTION_BYTES >> 10, said('FIRST_HEADERS] = {15000,', 15)"),
    "an idle connection": ("server/*", "said('NEXT_HEADERS] = {120000,', 120)"),
    "a request body": ("server/*", "RF_HTTP_MAX_BODY_MIB"),
    "a body's JSON": ("server/parse/payload.c base/json.c", "MAX_DEPTH, MAX_OBJECTS, MAX_VALUES"),
    "sending a body, and reading a response": ("server/*", "said('RATE] = 1.024', 1), said('RATE] = 65.536', 64)"),
    "stop strings": ("server/parse/*", "RF_MAX_STOPS"),
    "pins": ("server/parse/*", "MAX_PINS"),
    "DRY's sequence breakers": ("sample/*", "RF_MAX_DRY_BREAKERS, RF_MAX_DRY_BREAKER_BYTES"),
    "how far back DRY looks for a breaker": ("sample/*", "MAX_BREAKER_DISTANCE"),
    "a tool's name": ("server/parse/*", "RF_MAX_TOOL_NAME_BYTES"),
    "replies to one request": ("server/*/*.h", "RF_MAX_CHOICES, RF_MAX_GATHERED_TEXT_MIB"),
    "log probabilities": ("sample/*.h server/api/*.h", "RF_MAX_TOP_LOGPROBS, RF_MAX_LOGPROBS"),
    "unread log probabilities in streams": ("request/*", "MAX_TOTAL_BACKLOG_BYTES >> 20"),
    "llama-server's `response_fields`": ("server/api/*", "MAX_RESPONSE_FIELDS"),
    "Ollama's `context`": ("server/parse/ollama*", "MAX_MIB"),
    "Ollama's tool results out of order": ("server/parse/ollama*", "MAX_SEARCHED"),
    "a number": ("chat/grammar/*", "MAX_DIGITS, MAX_DECIMALS"),
    "tool calls in a reply": ("chat/grammar/*", "MAX_CALLS"),
    "items under `uniqueItems`": ("chat/grammar/*", "said('.{1,15}$', 15), RFG_MAX_UNIQUE_DEPTH"),
    "`patternProperties`": ("chat/grammar/*", "RFG_MAX_KEY_PATTERNS"),
    "a GBNF grammar": ("chat/grammar/gbnf*", "MAX_SOURCE_BYTES >> 20, MAX_DEPTH"),
    "a count in GBNF": ("chat/grammar/gbnf*", "MAX_COUNT, MAX_EMPTY_REPEATS"),
    "following an ambiguous grammar": ("chat/grammar/vm.c", "MAX_STEPS, MAX_WORDS * 4 >> 20"),
    "the config file": ("cli/*", "RF_MAX_CONFIG_BYTES >> 20, MAX_SECTIONS"),
    "a file of keys, a grammar or a schema": ("cli/*", "MAX_OPTION_FILE_MIB"),
    "API keys": ("cli/*", "MAX_API_KEYS"),
    "files in a repository or `--models-dir`": ("hub/*.h", "RF_MAX_LISTED_FILES"),
    "subfolders of `--models-dir`": ("hub/*.c", "MAX_DEPTH"),
    "a Unigram vocabulary": ("tokenizer/unigram* base/json.c", "MAX_PIECE_BYTES, MAX_PIECES, MAX_VALUES // 3"),
    "an attention head": ("backend/*.h model/vision/*", "RF_MAX_HEAD_DIM, MAX_HEAD_DIM"),
    "GPUs": ("model/*.h", "RF_MAX_GPUS"),
    "cached conversations and snapshots on the device": ("cache/*", "RF_MAX_CACHE_ENTRIES"),
    "the shortest conversation stored on disk": ("cache/* backend/*.h", "MIN_SAVED_TOKENS"),
    "free space left on the cache's disk": ("cache/*", "said('MIN(RF_GIB, total', 1), said('total_bytes / 50', 2)"),
    "replicas": ("upstream/*", "RF_MAX_REPLICAS"),
    "connecting": ("net/*", "CONNECT_MS / 1000"),
    "a reply on a [relayed route](upstream.md)": ("upstream/*", "RF_MAX_FORWARDED_REPLY_MIB"),
    "embeddings that are translated for Ollama's or llama-server's route": ("base/json.c", "MAX_VALUES"),
}


def numbers_in_code(patterns, expression):
    paths = [path for pattern in patterns.split() for path in (ROOT / "src").glob(pattern) if path.is_file()]
    source = "".join(path.read_text() for path in paths)

    def expand(text):
        def definition(name):
            values = set(re.findall(rf"\b{name[0]} = ([^,;}}/\n]+)", source))
            assert len(values) == 1, f"{name[0]} is {values} in {patterns}"
            return f"({expand(values.pop())})"

        return re.sub(r"\b[A-Z][A-Z_]+\b", definition, text)

    expression = re.sub(r"said\('(.*?)', (\d+)\)", lambda said: said[2] if said[1] in source else "None", expression)
    return eval(f"[{expand(expression)}]")


def test_every_number_in_the_table_is_the_codes():
    rows = re.findall(r"^\| (.*?) \| (.*?) \| .*\|$", (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    stated = {what: [int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", limit)] for what, limit in rows}
    in_code = {what: numbers_in_code(*where) for what, where in ROWS.items()}
    assert {what: numbers for what, numbers in stated.items() if numbers} == in_code


# Requests


def user(content):
    return [{"role": "user", "content": content}]


def chat(**fields):
    return "/v1/chat/completions", {"messages": user("Hello."), "max_tokens": 1} | fields


def count(*images):
    return "/v1/chat/completions/input_tokens", {"messages": [message("user", *images)]}


def schema(**keywords):
    return chat(response_format={"type": "json_schema", "json_schema": {"name": "it", "schema": keywords}})


def tool(name):
    return [{"type": "function", "function": {"name": name}}]


def ollama_context(n_bytes):
    """A conversation whose JSON has so many bytes, three to an integer."""
    text = json.dumps(user("Hello.")).encode().ljust(n_bytes)
    context = [int.from_bytes(text[i : i + 3].ljust(3), "big") for i in range(0, n_bytes, 3)]
    return "/api/generate", {"prompt": "Hi.", "context": context, "stream": False, "options": {"num_predict": 1}}


def jpeg_of_scans(n_scans):
    file = file_of(picture(16, 16), "JPEG")
    start = file.index(b"\xff\xda")
    return file[:start] + file[start:-2] * n_scans + file[-2:]


def padded_grammar(n_bytes):
    return 'root ::= "a" #'.ljust(n_bytes, "x")


PICTURE = png(8, 8)

# A request for each size; the largest size that is served; one far beyond it; and words of the refusal.
REQUESTS = {
    "images": (lambda n: count(*[PICTURE] * n), 4096, 40_000, "at most 4096"),
    "pixels": (lambda n: count(raw_png(8192, n, 8, 2, b"")), 8192, 1_000_000, "67 megapixels"),
    "aspect ratio": (lambda n: count(raw_png(1, n, 8, 2, b"")), 200, 1_000_000, "at most 200 times"),
    "scans": (lambda n: count(jpeg_of_scans(n)), 100, 10_000, "more than 100 scans"),
    "stop strings": (lambda n: chat(stop=["x"] * n), 64, 200_000, "at most 64"),
    "pins": (lambda n: chat(riffle={"pins": ["x"] * n}), 256, 200_000, "at most 256"),
    "breakers": (lambda n: chat(dry_sequence_breakers=["x"] * n), 256, 200_000, "at most 256"),
    "breakers as text": (lambda n: chat(dry_sequence_breakers="[" + '"",' * (n - 1) + '""]'), 256, 3_000_000, "256"),
    "a breaker": (lambda n: chat(dry_sequence_breakers=["x" * n]), 64, MIB, "over 64 bytes"),
    "a tool's name": (lambda n: chat(tools=tool("x" * n)), 256, MIB, "over 256 bytes"),
    "replies": (lambda n: chat(n=n), 128, 10**9, "128"),
    "alternatives": (lambda n: chat(logprobs=True, top_logprobs=n), 20, 10**9, "20"),
    "response_fields": (
        lambda n: ("/completion", {"prompt": "Hi.", "n_predict": 1, "response_fields": ["content"] * n}),
        *(64, 200_000, "at most 64"),
    ),
    "Ollama's context": (ollama_context, MIB + 2, 2 * MIB, "over 1 MiB"),
    "key patterns": (
        lambda n: schema(type="object", patternProperties={f"^k{i}$": {"type": "null"} for i in range(n)}),
        *(32, 20_000, "32"),
    ),
    "a grammar": (lambda n: chat(grammar=padded_grammar(n)), MIB, 16 * MIB, "1048576 bytes"),
    "a count": (lambda n: chat(grammar=f'root ::= "a"{{{n}}}'), 10**6, 10**30, "to 1000000"),
    "an empty count": (lambda n: chat(grammar=f'root ::= ("a"?){{{n}}}'), 2000, 10**6, "2000 times"),
}

# Those whose exact limit depends on more than one number.
FAR_BEYOND = {
    "logit_bias": (lambda: chat(logit_bias={"a b " * MIB: 1}), "more than the model's"),
    "a grammar's groups": (lambda: chat(grammar="root ::= " + "(" * 500_000), "3000 levels"),
    "a body's brackets": (lambda: ("/v1/chat/completions", b'{"messages":' + b"[" * MIB), "128 levels"),
    "a body's objects": (lambda: chat(x=[{}] * 1_000_000), "200000 objects"),
    "a body's values": (lambda: chat(x=[0] * 2_000_000), "limit of 2000000"),
}


def cpu_seconds(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def capped(server, sanitizer, mib):
    """To so much more memory and 2 s of CPU time, though a sanitizer's own cannot be capped so."""
    pid = server.process.pid
    if not sanitizer:
        used = int(Path(f"/proc/{pid}/statm").read_text().split()[5]) * resource.getpagesize()
        resource.prlimit(pid, resource.RLIMIT_DATA, (used + mib * MIB, resource.RLIM_INFINITY))
    before = cpu_seconds(pid)
    yield
    assert sanitizer or cpu_seconds(pid) - before < 2


@pytest.fixture(scope="module")
def server(build, tiny):
    with serve(build, tiny / "qwen35-vision", "--device", "cpu", "--context", 2048) as server:
        yield server


def refusal(server, request, sanitizer, status=400, mib=200):
    with capped(server, sanitizer, mib):
        response = server.request(*request)
    assert response.status == status, response.text[:300]
    return response.text


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_is_served_at_its_limit_and_refused_past_it(server, sanitizer, name):
    make, largest, huge, words = REQUESTS[name]
    for size in huge, largest + 1:
        assert words in refusal(server, make(size), sanitizer)
    server.post(*make(largest))


@pytest.mark.parametrize("name", FAR_BEYOND)
def test_a_huge_request_is_refused(server, sanitizer, name):
    make, words = FAR_BEYOND[name]
    assert words in refusal(server, make(), sanitizer)


def test_too_many_inputs_are_refused_before_a_model_reads_any(build, reranker, sanitizer):
    flags = "--embedding-model", reranker, "--pooling", "none", "--reranker", reranker, "--threads", 1
    with serve(build, None, *flags, "--multilingual-reranker", "none", "--device", "cpu") as server:
        for n in 16_385, 200_000:
            assert "16384" in refusal(server, ("/embedding", {"input": ["a"] * n}), sanitizer)
            assert "16384" in refusal(server, ("/v1/rerank", {"query": "a", "documents": ["a"] * n}), sanitizer)
        assert "16777216 numbers" in refusal(server, ("/embedding", {"input": ["a " * 400] * 200}), sanitizer)


def test_the_pdfs_of_a_prompt_share_their_limit(build, tiny, sanitizer, tmp_path):
    (tmp_path / "pdftotext").write_text(f"#!{sys.executable}\nprint('a' * (6 << 20))")
    (tmp_path / "pdftotext").chmod(0o755)
    part = {"type": "file", "file": {"file_data": in_base64(b"%PDF-1.4")}}
    with serve(build, tiny / "llama", "--device", "cpu", env=os.environ | {"PATH": str(tmp_path)}) as server:
        said = refusal(server, chat(messages=user([part] * 3)), sanitizer)
    assert "content[2]" in said and "limit of 16 MiB" in said


def test_an_upstreams_huge_reply_is_a_bad_gateway(build, sanitizer):
    with Upstream() as upstream, front(build, upstream) as server:
        upstream.script = [lambda call: call.send(bytes(128 * MIB + 1))]
        assert "128 MiB" in refusal(server, ("/v1/moderations", {"input": "a"}), sanitizer, 502, mib=400)
        upstream.script = [lambda call: call.send(b'{"data": [{"embedding": [' + b"0," * 2_000_000 + b"0]}]}")]
        assert "2000000" in refusal(server, ("/api/embed", {"input": "a"}), sanitizer, 502)


def test_a_result_finds_its_call_among_the_next_256(build):
    calls = [{"id": f"c{i}", "function": {"name": f"f{i}"}} for i in range(300)]
    results = [{"role": "tool", "tool_name": name, "content": "x"} for name in ("f256", "f255", "f256", "")]
    with Upstream() as upstream, front(build, upstream) as server:
        messages = [*user("Go."), {"role": "assistant", "tool_calls": calls}, *results]
        server.post("/api/chat", {"messages": messages, "stream": False})
    assert [result["tool_call_id"] for result in upstream.last["messages"][2:]] == ["", "c255", "c256", "c0"]


# Commands


@pytest.fixture
def complaint(build, sanitizer, tmp_path):
    """What a command says when it fails, within 10 s of CPU time and a cap on its memory."""

    def run(*words, mib=200):
        script = f'ulimit -t 10 && ulimit -d {"unlimited" if sanitizer else mib << 10} && exec "$@"'
        command = ["sh", "-c", script, "sh", build / "riffle", *words]
        done = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode in (1, 2), done.stderr
        return done.stderr

    return run


SETTINGS = {
    "a config file": ("--config", lambda n: "#" * n, MIB, 20 * MIB, "limit of 1048576 bytes"),
    "sections": ("--config", lambda n: "".join(f"[{i}]\n" for i in range(n)), 256, 100_000, "more than 256 sections"),
    "keys": ("--api-key-file", lambda n: "k\n" * n, 1024, MIB, "more than 1024 API keys"),
    "a file of keys": ("--api-key-file", lambda n: "k\n".ljust(n, "#"), 16 * MIB, 20 * MIB, "limit of 16777216 bytes"),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_are_read_up_to_their_limit(complaint, tmp_path, name):
    flag, make, largest, huge, words = SETTINGS[name]
    for size, expected in (huge, words), (largest + 1, words), (largest, "absent is not a folder"):
        (tmp_path / "file").write_text(make(size))
        assert expected in complaint("serve", "--models-dir", "absent", flag, "file")


def test_a_commands_images_have_a_limit_together(complaint, tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURE)
    os.truncate(tmp_path / "a.png", 16 * MIB)
    assert "over the limit of 512 MiB" in complaint(
        "ask", "-m", "./absent", "--file", *["a.png"] * 1000, "What?", mib=800
    )


def test_a_folder_of_models_has_limits(complaint, tmp_path):
    (tmp_path / "deep/1/2/3/4").mkdir(parents=True)
    for level in "1/2/3/4", "1/2/3":
        (tmp_path / "deep" / level / "m.gguf").touch()
        said = complaint("serve", "--port", "0", "--models-dir", "deep")
        assert ("m.gguf is not offered" in said) == (level == "1/2/3")

    (tmp_path / "wide").mkdir()
    for i in range(20):  # so there are 20 ** 4 files
        (tmp_path / "wide" / f"file{i}").touch()
        (tmp_path / "wide" / f"link{i}").symlink_to(".")
    assert "more than 100000 files; name a folder with fewer" in complaint("serve", "--models-dir", "wide")


def test_a_ninth_gpu_has_no_share(complaint):
    assert "up to 8 GPUs" in complaint("serve", "--tensor-split", ",".join("1" * 9))


def test_a_unigram_piece_has_a_limit(complaint, multilingual_reranker, tmp_path):
    folder = linked_copy(multilingual_reranker, tmp_path / "model")
    model = {"type": "Unigram", "unk_id": 0, "vocab": [["a" * 256, 0], ["a" * 257, 0]]}
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "pre_tokenizer": {"type": "Metaspace"}}))
    said = complaint("serve", "--port", "0", "--embedding-model", folder, "--pooling", "mean", mib=1000)
    assert "token 1 is over the limit of 256 bytes" in said


def test_an_ambiguous_grammar_ends_its_reply_at_the_limit(build, tiny, sanitizer):
    palindromes = 'root ::= "a" root "a" | "a"?'
    request = "/completion", {"prompt": "Hi.", "grammar": palindromes, "logit_bias": [["a", 100]], "temperature": 0}
    with serve(build, tiny / "llama", "--device", "cpu", "--context", 8192, "--speculate", "off") as server:
        response = server.request(*request)
    assert "limit of 64 MiB" in response.text, response.text[:300]
