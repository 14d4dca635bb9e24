"""PDFs in commands and in requests, through the real pdftotext and through stand-ins that misbehave."""

import base64
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pdfs import pdf
from serving import serve

LETTER = pdf(["The café opens at noon."], ["It closes at four."])
LETTER_TEXT = "The café opens at noon.\n\nIt closes at four.\n"
KEY = "<" + "ab" * 32 + ">"
ENCRYPTION = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O {KEY} /U {KEY} >> /ID [<00> <00>]"
UNREADABLE = {
    "without the password": pdf(["Secret."], trailer=ENCRYPTION),
    "damaged or incomplete": LETTER[:60],
    "OCR": pdf([], []),
}


@pytest.fixture
def read(build, tmp_path):
    def run(content, status=0, path="a.pdf", env=None):
        (tmp_path / "a.pdf").write_bytes(content)
        flags = "--drafter", "none", "--reranker", "none", "--keep", "1", "--file", path, "--", "Why?"
        command = [build / "riffle", "compress", *flags]
        done = subprocess.run(command, cwd=tmp_path, env=env, input=content, capture_output=True, timeout=60)
        assert done.returncode == status, done.stderr
        return done.stdout.decode(), done.stderr.decode()

    return run


@pytest.fixture(scope="module")
def server(build, tiny):
    with serve(build, tiny / "llama", "--context", 1024) as server:
        yield server


def stand_in(folder, code):
    """An environment in which pdftotext is this Python code."""
    (folder / "pdftotext").write_text(f"#!{sys.executable}\nimport os, sys, time\nsys.stdin.buffer.read()\n{code}")
    (folder / "pdftotext").chmod(0o755)
    return {"PATH": str(folder), "HOME": str(folder), "RIFFLE_UPSTREAM_KEY": "secret"}


def user(data, kind="file"):
    code = base64.b64encode(data).decode()
    parts = {
        "file": {"file": {"file_data": f"data:application/pdf;base64,{code}"}},
        "input_file": {"file_data": code},
        "document": {"source": {"type": "base64", "media_type": "application/pdf", "data": code}},
    }
    return {"role": "user", "content": [{"type": kind, **parts[kind]}]}


def prompt_of(server, *messages):
    return server.post("/apply-template", {"messages": messages})["prompt"]


@pytest.mark.parametrize("path", ["a.pdf", "-"])
def test_a_pdf_is_read_from_a_file_or_a_pipe(read, path):
    text, log = read(LETTER, path=path)
    assert text == LETTER_TEXT and "warning" not in log


def test_tables_keep_their_rows_and_columns_of_prose_their_order(read):
    table = [(f"Item{i}", f"{i * 7}", f"{i}.50") for i in range(12)]
    left, right = ([f"the {side} column goes on with line {i}" for i in range(12)] for side in ("left", "right"))
    text = read(pdf(table, zip(left, right, strict=True)))[0]
    lines = [" ".join(line.split()) for line in text.splitlines() if line]
    assert lines == [*map(" ".join, table), *left, *right]


@pytest.mark.parametrize("seed", range(5))
def test_every_page_is_read_or_reported(read, seed):
    has_text = [True, False] + [random.Random(seed * 100 + i).random() < 0.5 for i in range(10)]
    random.Random(seed).shuffle(has_text)
    text, log = read(pdf(*([f"Leaf {n}."] if has else [] for n, has in enumerate(has_text, 1))))
    found = []
    for leaf, first, last in re.findall(r"Leaf (\d+)|read on pages? (\d+)-?(\d*)", text):
        found += [(int(leaf), True)] if leaf else [(n, False) for n in range(int(first), int(last or first) + 1)]
    assert found == list(enumerate(has_text, 1))
    assert ", ".join(re.findall(r"read on pages? ([\d-]+)", text)) + ";" in log


@pytest.mark.parametrize("words", UNREADABLE)
def test_an_unreadable_pdf_has_a_remedy_everywhere(read, server, tmp_path, words):
    data = UNREADABLE[words]
    assert words in read(data, 1)[1]
    (tmp_path / "good.pdf").write_bytes(LETTER)
    text, log = read(data, path=".")
    assert text == f"==> good.pdf <==\n{LETTER_TEXT}" and "skipped: a.pdf" in log and words in log
    assert words in server.chat([user(data)], 400)["error"]["message"]
    assert "left out" in prompt_of(server, user(data), {"role": "user", "content": "Never mind."})


def test_a_missing_pdftotext_names_its_package(read, tmp_path):
    assert "poppler-utils" in read(LETTER, 1, env={"PATH": str(tmp_path), "HOME": str(tmp_path)})[1]


@pytest.mark.parametrize(
    "code, words",
    [
        ("while True: print('a' * 65536)", "over the limit of 16 MiB"),
        ("import mmap\ntry: mmap.mmap(-1, 2**30)\nexcept OSError: os.abort()", "needed over 1024 MiB"),
        ("print('Syntax Error: Missing language pack', file=sys.stderr); print(end='\\f')", "poppler-data"),
    ],
)
def test_pdftotext_runs_under_limits(read, tmp_path, code, words):
    assert words in read(LETTER, 1, env=stand_in(tmp_path, code))[1]


def test_pdftotext_gets_no_keys(read, tmp_path):
    text = read(LETTER, env=stand_in(tmp_path, "print(*os.environ)"))[0]
    assert "PATH" in text and "RIFFLE" not in text


def test_two_run_at_once(build, tmp_path, monkeypatch):
    code = "start = time.time(); time.sleep(0.2); print(start, time.time())"
    monkeypatch.setenv("PATH", stand_in(tmp_path, code)["PATH"])
    body = {"file": base64.b64encode(LETTER).decode()}
    with serve(build, "none") as server, ThreadPoolExecutor(5) as pool:
        replies = pool.map(lambda _: server.post("/dashboard/file-text", body), range(5))
        spans = [[float(time) for time in reply["text"].split()] for reply in replies]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) <= 2


@pytest.mark.parametrize("kind", ["file", "input_file", "document"])
def test_each_api_reads_a_pdf(server, kind):
    assert prompt_of(server, user(LETTER, kind)) == prompt_of(server, {"role": "user", "content": LETTER_TEXT})


def test_a_resent_pdf_hits_the_cache(server):
    history = [user(pdf([f"Shelf {i} holds nothing but dust." for i in range(8)], []))]
    first = server.chat(history, max_tokens=1)["riffle"]
    assert "PDF had no text" in first["reason"]
    history += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    assert server.chat(history, max_tokens=1)["riffle"]["cached_tokens"] >= first["prompt_tokens"] - 1
