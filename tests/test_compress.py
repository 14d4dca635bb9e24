"""`riffle compress` and `riffle tune`, as a user runs them."""

import json
import random
import shutil
from collections import Counter
from html.parser import HTMLParser

import pytest

WORDS_ONLY = ["--drafter", "none", "--reranker", "none", "--threads", 1]
PLACES = ["harbour", "mill", "school", "chapel", "market", "quarry", "orchard", "foundry", "station", "brewery"]
EVENTS = ["was painted", "got a new roof", "closed for a week", "was inspected", "lost its sign", "was measured"]
NEEDLE = "The café’s safe opens with the number 48151, which is written nowhere else."
QUESTION = "Which number opens the safe?"


def haystack(*needles, n_paragraphs=40, seed=0):
    rng = random.Random(seed)

    def sentence():
        return (
            f"The {rng.choice(PLACES)} by the river {rng.choice(EVENTS)} in the spring of {rng.randrange(1800, 1999)}."
        )

    paragraphs = [f"{sentence()} {sentence()}" for _ in range(n_paragraphs)]
    for needle in needles:
        paragraphs.insert(rng.randrange(n_paragraphs), needle)
    return "\n\n".join(paragraphs) + "\n"


def jsonl(riffle, lines, *options):
    stdin = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines)
    return [json.loads(line) for line in riffle("compress", "--jsonl", *options, stdin=stdin).stdout.splitlines()]


def kept_text(document, reply):
    return b"".join(document.encode()[start:end] for start, end in reply["kept"]).decode()


def test_real_models_find_a_reworded_fact(riffle, smol, reranker, tmp_path):
    fact = "The baker has not slept for three nights and yawns over every loaf."
    document = haystack(fact, NEEDLE, n_paragraphs=24)
    russian = "\n\n".join(
        ["Паром отходит от северного причала в шесть утра.", "Библиотека закрыта на ремонт до осени."] * 3
    )
    lines = [
        {"document": document, "question": "Who is tired?", "keep": 0.06},
        {"document": russian, "question": "Когда отходит паром?"},
    ]
    models = "--drafter", smol, "--reranker", reranker, "--multilingual-reranker", "none"
    found, foreign = jsonl(riffle, lines, *models, "--cache-dir", tmp_path, "-t", 1)
    assert fact in kept_text(document, found) and not found["flat"]
    assert found["signals"] == ["words", "drafter", "reranker"]
    assert foreign["signals"] == ["words", "drafter"]
    assert not list(tmp_path.iterdir()), "this drafter's heads are shipped"


def test_a_question_that_nothing_answers_is_flat(riffle, reranker):
    lines = [{"document": haystack(NEEDLE), "question": question} for question in (QUESTION, "How do I bake a tart?")]
    for options in WORDS_ONLY, [*WORDS_ONLY, "--reranker", reranker]:
        assert [reply["flat"] for reply in jsonl(riffle, lines, *options)] == [False, True]


def test_calibration_finds_the_heads_that_are_shipped(riffle, smol, tmp_path):
    riffle("convert", smol, tmp_path / "smol.gguf", "-t", 1)
    options = ["--drafter", tmp_path / "smol.gguf", "--reranker", "none", "--cache-dir", tmp_path, "-t", 1]
    riffle("compress", *options, QUESTION, stdin=NEEDLE)
    [saved] = (tmp_path / "scoring").iterdir()
    assert json.loads(saved.read_text())["heads"] == [[14, 3], [15, 6], [17, 3], [17, 4], [18, 6], [18, 7]]


def test_a_calibration_is_reused_and_does_no_harm(riffle, tiny, tmp_path):
    def calibrates(cache_dir):
        options = ["--drafter", tiny / "qwen35moe", "--reranker", "none", "--cache-dir", cache_dir, "-t", 1]
        done = riffle("compress", *options, "--keep", 0.05, QUESTION, stdin=haystack(NEEDLE))
        assert NEEDLE in done.stdout and "words, drafter" in done.stderr and "hardly follows" in done.stderr
        return "finding the attention heads" in done.stderr

    assert calibrates(tmp_path)
    assert not calibrates(tmp_path)
    [saved] = (tmp_path / "scoring").iterdir()
    good = json.loads(saved.read_text())
    for damaged in json.dumps(good)[:20], json.dumps(good | {"heads": [[0, 99]]}):
        saved.write_text(damaged)
        assert calibrates(tmp_path)
        assert json.loads(saved.read_text()) == good
    saved.write_text(later := json.dumps(good | {"version": 2}))
    assert calibrates(tmp_path) and saved.read_text() == later
    assert calibrates(saved / "not-a-folder")


def test_the_drafter_reads_a_shortlist_only_when_the_reranker_is_sure(riffle, tiny, reranker, tmp_path):
    path = tmp_path / "long.txt"
    path.write_text(haystack(NEEDLE, n_paragraphs=650))

    def explain(question):
        """The share of the units that have the commonest score from the drafter, and the needle's row."""
        models = "--drafter", tiny / "llama", "--reranker", reranker, "--multilingual-reranker", "none"
        table = riffle("compress", "--explain", "--file", path, *models, question).stdout.splitlines()
        rows = [line.split() for line in table if line.startswith(("keep", "drop"))]
        [(unread_score, n_unread)] = Counter(row[3] for row in rows).most_common(1)
        needle = next(row for row in rows if "café’s" in row)
        return n_unread / len(rows), needle[0] == "keep" and needle[3] != unread_score

    share_unread, has_needle = explain(QUESTION)
    assert 0.1 < share_unread < 0.75 and has_needle
    assert explain("Who is the king of the penguins?")[0] < 0.1


def test_a_drafter_needs_no_template_and_little_context(riffle, tiny, tmp_path):
    folder = shutil.copytree(
        tiny / "qwen2", tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja", "tokenizer_config.json")
    )
    config = json.loads((folder / "config.json").read_text())
    document = haystack(NEEDLE, "A" * 3000)
    for n_context, signals in (96, ["words", "drafter"]), (20, ["words"]):
        (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": n_context}))
        line = {"document": document, "question": f"{haystack(n_paragraphs=3)} {QUESTION}"}
        [reply] = jsonl(riffle, [line], "--drafter", folder, "--reranker", "none", "-t", 1)
        assert reply["signals"] == signals and NEEDLE in kept_text(document, reply)


def test_a_missing_model_drops_out(riffle, tmp_path):
    done = riffle(
        "compress", "--drafter", tmp_path / "no.gguf", "--reranker", tmp_path, QUESTION, stdin=haystack(NEEDLE)
    )
    assert NEEDLE in done.stdout and "without the drafter" in done.stderr and "without the reranker" in done.stderr


def test_kept_text_names_its_file(riffle, tmp_path):
    (tmp_path / "a.txt").write_text(haystack())
    (tmp_path / "b.txt").write_text(haystack(NEEDLE))
    kept = riffle(
        "compress", *WORDS_ONLY, "--keep", 0.025, "-f", tmp_path / "a.txt", "-f", tmp_path / "b.txt", QUESTION
    ).stdout
    assert kept.index("b.txt <==") < kept.index(NEEDLE)


def test_offsets_are_into_the_document_as_given(riffle):
    clean = haystack(NEEDLE)
    forms = [clean, "\ufeff" + clean.replace("\n", "\r\n"), clean.replace("\n\n", " ")]
    replies = jsonl(riffle, [{"document": form, "question": QUESTION, "keep": 0.1} for form in forms], *WORDS_ONLY)
    first, windows, one_line = map(kept_text, forms, replies)
    assert NEEDLE in first and NEEDLE in one_line
    assert windows.replace("\r", "").lstrip("\ufeff") == first
    assert 0.07 < len(first) / len(clean) < 0.11


def test_a_bad_line_does_not_stop_the_rest(riffle):
    good = {"id": [1], "document": NEEDLE, "question": QUESTION, "keep": 1}
    odd = [good | {"document": ""}, good | {"question": " "}, good | {"document": "\0"}]
    replies = jsonl(riffle, ["{", "7", {"id": "x"}, good | {"keep": "0.1"}, "", *odd, good], *WORDS_ONLY)
    assert ["error" in reply for reply in replies] == [True] * 4 + [False] * 4
    assert "one whole object on each line" in replies[0]["error"]
    assert replies[2]["id"] == "x" and "document" in replies[2]["error"] and "keep" in replies[3]["error"]
    assert replies[-1]["id"] == [1] and kept_text(NEEDLE, replies[-1]) == NEEDLE


def test_a_trace_replays_at_another_budget(riffle, tmp_path):
    trace, document = tmp_path / "trace", haystack(NEEDLE)
    lines = [{"document": document, "question": QUESTION, "keep": keep} for keep in (0.5, 0.1)]
    _, narrow = jsonl(riffle, lines, *WORDS_ONLY, "--trace", trace)
    assert len(trace.read_text().splitlines()) == 1, "a repeated document and question are scored once"
    assert trace.stat().st_mode & 0o077 == 0
    assert jsonl(riffle, [], "--replay", trace, "--keep", 0.1) == [narrow | {"id": 1}]
    assert (
        riffle("compress", "--replay", trace).stdout == riffle("compress", *WORDS_ONLY, QUESTION, stdin=document).stdout
    )

    good = json.loads(trace.read_text())
    size = len(document.encode())
    broken = [{"units": [[size, 1, needs, 0, 0, 0, 0]]} for needs in (7, 0, -2)]
    for change in {"version": 3}, {"text": "short"}, {"text": document + "More."}, *broken:
        trace.write_text(json.dumps(good | change))
        assert "line 1" in riffle("compress", "--replay", trace, fails=True).stderr


@pytest.mark.parametrize("above", ["", "Sales report,,,\n,,,\n", "Who,,What,\n", "sep=,\n", "Made on,Monday,,\n,,,\n"])
def test_a_row_keeps_the_names_of_its_columns_whatever_stands_above_them(riffle, above):
    table = above + "id,name,town,sum\n" + "".join(f"{7000 + i},Ann,Graz,{i % 9}\n" for i in range(400))
    kept = riffle("compress", *WORDS_ONLY, "--keep", 0.03, "Where is 7321?", stdin=table).stdout
    assert "id,name,town,sum\n" in kept and "7321,Ann" in kept


def test_values_on_one_endless_line_are_cut_in_good_time(riffle):
    line = '{"part": 1} ' * 300_000 + '{"safe": 48151}'
    assert '{"safe": 48151}' in riffle("compress", *WORDS_ONLY, "--keep", 0.01, QUESTION, stdin=line).stdout


def test_a_page_is_written_through_a_link(riffle, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "page")
    riffle("compress", *WORDS_ONLY, "--html", tmp_path / "link", QUESTION, stdin=haystack(NEEDLE))
    assert (tmp_path / "link").is_symlink() and "48151" in (tmp_path / "page").read_text()


def test_explanations_show_text_as_text(riffle, tmp_path):
    markup = '</pre><script>alert("safe")</script> &amp; \x1b[2J'
    document = haystack(NEEDLE, markup)
    table = riffle(
        "compress",
        *WORDS_ONLY,
        "--keep",
        0.25,
        "--explain",
        "--html",
        tmp_path / "page",
        QUESTION + markup,
        stdin=document,
    ).stdout
    verdicts = {line[:4]: line for line in table.splitlines() if "48151" in line or line.startswith("drop")}
    assert "48151" in verdicts["keep"] and "48151" not in verdicts["drop"] and "\x1b" not in table

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page").read_text())
    assert "mark" in tags and "script" not in tags
    assert document.replace("\x1b", " ") in "".join(texts)


def test_tuning_learns_from_the_cases(riffle, tiny, tmp_path):
    """Here the evidence shares no word with the question, but always follows a paragraph that does."""
    answer = "Nobody could say, although several were asked about precisely that."
    cases = [
        {"document": haystack(f"{NEEDLE}\n\n{answer}", seed=seed), "question": QUESTION, "evidence": [answer]}
        for seed in range(8)
    ]
    stdin = "".join(json.dumps(case) + "\n" for case in cases)
    options = ["--drafter", tiny / "llama", "--reranker", "none", "--cache-dir", tmp_path, "-t", 1]

    def answer_score():
        table = riffle(
            "compress", *options, "--explain", QUESTION, stdin=haystack(f"{NEEDLE}\n\n{answer}", seed=9)
        ).stdout
        return next(float(line.split()[1]) for line in table.splitlines() if answer in line)

    before = answer_score()
    assert "Saved in" in riffle("tune", *options, stdin=stdin).stdout
    assert answer_score() > before + 0.5

    assert "too few" in riffle("tune", *options, stdin=json.dumps(cases[0]), fails=True).stderr
    wrong = stdin + json.dumps(cases[0] | {"evidence": ["Not there."]})
    assert "line 9: evidence 1 is not in the document" in riffle("tune", *options, stdin=wrong, fails=True).stderr
