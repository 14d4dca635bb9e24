"""Finding the request in a chat, and telling a look-up from a task that needs the whole text."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

DATA = Path(__file__).parent / "data"
QUESTION = "When was the harbour wall repaired?"


def filler(seed, paragraphs=12):
    rng = random.Random(seed)
    nouns = ["mill", "ferry", "orchard", "bridge", "market", "chapel", "quarry", "school"]

    def sentence():
        return f"The {rng.choice(nouns)} stood beside the {rng.choice(nouns)} for {rng.randrange(90)} years."

    return "\n\n".join(" ".join(sentence() for _ in range(rng.randint(3, 16))) for _ in range(paragraphs))


@pytest.fixture(scope="module")
def find(build):
    def run(*chats):
        lines = "".join(json.dumps({"messages": chat}) + "\n" for chat in chats)
        done = subprocess.run([build / "tests/find_question"], input=lines, capture_output=True, text=True, check=True)
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


A, B = filler(1), filler(2)
PLACES = {
    "after": [["user", f"{A}\n\n{QUESTION}"]],
    "after, on the same line": [["user", f"{A} {QUESTION}"]],
    "after, with an instruction": [["user", f"{A}\n\n{QUESTION}\nAnswer briefly."]],
    "before": [["user", f"{QUESTION}\n\n{A}"]],
    "in the middle": [["user", f"{A}\n\n{QUESTION}\n\n{B}"]],
    "inside one endless line": [["user", f"{A} {QUESTION} {B}".replace("\n\n", " ")]],
    "between pointers": [["user", f"Read the following text.\n\n{A}\n\n{QUESTION}\n\n{B}\n\nAnswer the question."]],
    "with CRLF": [["user", f"{A}\n\n{QUESTION}\n\n{B}".replace("\n", "\r\n")]],
    "in the system prompt": [["system", f"You are a helpful assistant.\n\n{QUESTION}"], ["user", A]],
    "in an earlier turn": [["user", QUESTION], ["assistant", "Paste the text."], ["user", A]],
    "in the system prompt, with no user": [["system", QUESTION], ["tool", A]],
    "in a later turn": [["user", A], ["user", QUESTION]],
    "before a go-ahead": [["user", f"{QUESTION}\n\n{A}"], ["user", "Go ahead."]],
    "in tags": [["user", f"<doc>\n{A}\n</doc>\n<query>\n{QUESTION}\n</query>\nFirst find relevant quotes."]],
    "as a field of JSON": [["user", json.dumps({"text": A, "question": QUESTION, "notes": B})]],
    "in quotation marks": [["user", f'{A}\n\nMy aunt asks: "{QUESTION}"']],
    "after other questions": [["user", f"{A}\n\nQ: Who built the mill?\nA: A monk.\n\n{B}\n\n{QUESTION}"]],
}


@pytest.mark.parametrize("place", PLACES)
def test_the_question_is_found_wherever_it_stands(find, place):
    (found,) = find(PLACES[place])
    assert QUESTION in found["query"]
    assert len(found["query"]) < 2 * len(QUESTION)
    assert any(QUESTION in pin for pin in found["pins"])
    assert sum(map(len, found["pins"])) < 1500
    assert found["found"] and not found["whole"]


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_line_ends_make_no_difference(find, newline):
    chats = [chat for place, chat in PLACES.items() if place != "with CRLF"]
    saved = find(*([[role, text.replace("\n", newline)] for role, text in chat] for chat in chats))
    for found, want in zip(saved, find(*chats), strict=True):
        assert found | {"pins": [pin.replace(newline, "\n") for pin in found["pins"]]} == want


def test_a_long_request_is_pinned_whole(find):
    request = f"{QUESTION} {filler(3, 1)}\n\n(a) in 1901\n(b) in 1950\n\n{filler(4, 1)}"
    (found,) = find([["user", f"{A}\n\n{request}"]])
    assert any(request in pin for pin in found["pins"])


@pytest.mark.parametrize("form", ["{A}\n\n{request}", "{request}\n\n{A}", "{A}\n\n{request}\n\n{B}"])
@pytest.mark.parametrize("between", ["\n", "\n\n", "\r\n"])
def test_a_request_of_several_lines_is_taken_whole(find, form, between):
    asked = [f"{i + 1}. Who built the {noun}?" for i, noun in enumerate(["wall", "pier", "barn", "gate", "well"])]
    several = between.join(["It is for my thesis.", *asked, "In French."])
    choice = between.join(["One letter only.", QUESTION, "(a) in 1901", "(b) in 1950"])
    mixed = "\n".join([*asked, "6. Summarise the text."])
    found = find(*([["user", form.format(A=A, B=B, request=request)]] for request in (several, choice, mixed)))
    assert all(found[0]["query"].count(question) == 1 for question in asked) and not found[0]["whole"]
    assert any(several in pin for pin in found[0]["pins"])
    assert any(choice in pin for pin in found[1]["pins"])
    assert found[2]["whole"]


@pytest.mark.parametrize("role", ["system", "user"])
def test_the_questions_of_a_transcript_do_not_hide_an_earlier_request(find, role):
    talk = "\n".join(f"Ann: Did you send invoice {i}?\nBob: Yes, on day {i}." for i in range(99))
    summary, look_up, own = find(
        [[role, "Summarise the call."], ["user", talk]],
        [[role, QUESTION], ["user", talk]],
        [[role, "Please rewrite what I send."], ["user", f"{talk}\n{QUESTION}"]],
    )
    assert summary["whole"] and QUESTION in look_up["query"]
    assert QUESTION in own["query"] and not own["whole"]


@pytest.mark.parametrize("mark", ["## ", "Q: ", "**", "> "])
def test_a_page_of_questions_does_not_hide_the_request(find, mark):
    page = "\n\n".join(f"{mark}How is valve {i} opened?\n\nIt turns to the left, {i} times." for i in range(60))
    alone, *asked = find(
        [["user", page]],
        [["user", f"{QUESTION}\n{page}"]],
        [["user", f"{page}\n\n{QUESTION}\n\n{page}"]],
        [["user", f"# Question\n{QUESTION}\n\n# Text\n{page}"]],
        [["system", QUESTION], ["user", page]],
        [["user", QUESTION], ["user", page], ["user", page]],
    )
    assert not alone["found"]
    for found in asked:
        assert found["found"] and QUESTION in found["query"] and found["query"].count("valve") <= 1


MANNERS = [
    "Put the answer in a JSON object.",
    "Write your answer in one sentence.",
    "Keep it short. Do not add anything else.",
    "Please answer in French.",
    "Make sure to cite the source.",
    "If you don't know, say so.",
]


@pytest.mark.parametrize("form", ["{A}\n\n{asked} {manner}", "{manner}\n{asked}\n\n{A}", "{asked}\n\n{A}\n\n{manner}"])
def test_how_to_answer_does_not_change_what_is_asked(find, form):
    for asked, is_whole in [(QUESTION, False), ("Summarise the text.", True)]:
        results = find(*([["user", form.format(A=A, asked=asked, manner=manner)]] for manner in MANNERS))
        for manner, found in zip(MANNERS, results, strict=True):
            assert asked in found["query"] and bool(found["whole"]) == is_whole, manner
            assert any(manner in pin for pin in found["pins"])


@pytest.mark.parametrize("form", ["{A}\n\n{request}", "{request}\n\n{A}", "{A}\n\n{request}\n\n{B}"])
def test_the_users_own_paragraphs_stay_with_the_request(find, form):
    story = [f"I gave talk {i} last spring. {filler(i, 1)[:250]}" for i in range(3)]
    rules = "\n".join(["Rules:", *(f"- The wording follows house style {i} of the society." for i in range(20))])
    for request in ["\n\n".join([*story, QUESTION]), f"{rules}\n{QUESTION}", f"{QUESTION}\n\n{rules}"]:
        (found,) = find([["user", form.format(A=A, B=B, request=request)]])
        assert any(request in pin for pin in found["pins"])
        assert sum(map(len, found["pins"])) < len(request) + 1000


@pytest.mark.parametrize("opening, closing", [("<context>", "</context>"), ("```text", "```"), ('"""', '"""')])
def test_all_outside_a_marked_paste_is_pinned(find, opening, closing):
    before = f"### Task:\nRespond to the user query using the context, when it has one.\n\n{filler(5, 2)}"
    after = f"<user_query>\n{QUESTION}\n</user_query>"
    (found,) = find([["user", "\n".join([before, opening, A, closing, after])]])
    assert QUESTION in found["query"] and not found["whole"]
    assert found["pins"][0] == f"{before}\n{opening}" and found["pins"][-1].endswith(f"{closing}\n{after}")


@pytest.mark.parametrize("label, fence", [("Doc", "```"), ("Doc", '"""'), ("Text:", "-----"), ("Text:", "~~~~~")])
def test_a_label_as_wide_as_its_fence_is_no_heading(find, label, fence):
    before, after = f"{filler(5, 2)}\n\n{label}\n{fence}", f"{fence}\n{QUESTION}"
    (found,) = find([["user", "\n".join([before, A, after])]])
    assert found["pins"][0] == before and found["pins"][-1].endswith(after)


@pytest.mark.parametrize("rule", "-=~")
@pytest.mark.parametrize("title", ["Old mills", "Mühlenweg"])
def test_two_underlined_headings_mark_no_paste(find, rule, title):
    first, last = (f"{heading}\n{rule * 9}" for heading in (title, "New walls"))
    (found,) = find([["user", "\n\n".join([filler(5, 2), first, A, last, filler(6, 2), QUESTION])]])
    assert QUESTION in found["query"] and not any(rule * 9 in pin for pin in found["pins"])


def test_a_stated_limit_is_looked_up_and_not_counted(find):
    limits = ["How many words may a title have at most?", "How many files can I upload?", "How often must I call?"]
    counts = ["How many words does this have?", "How many errors can you find?", "How many requests came in May?"]
    results = find(*([["user", f"{A}\n\n{request}"]] for request in limits + counts))
    assert [bool(found["whole"]) for found in results] == [False] * 3 + [True] * 3


def test_a_request_that_was_wrapped_before_a_name_is_read_whole(find):
    request = "In which year of the last century did the\nBoard repair the wall?"
    assert find([["user", f"{A}\n\n{request}"]])[0]["query"] == request


@pytest.mark.parametrize("aside", ["", "    return done ? 0 : n_left;\n    }", "## What the mill grinds"])
def test_a_paste_alone_has_no_question(find, aside):
    (found,) = find([["user", f"{A}\n\n{aside}\n\n{B}"]])
    assert not found["found"] and not found["whole"] and found["query"]


@pytest.mark.parametrize("form", ["{text}\n\n{request}", "{request}.\n\n{text}", "{request}:\n{text}"])
@pytest.mark.parametrize("text", [A, f"{A}\n\nWho would cross such a bridge?\n\n{B}"], ids=["plain", "rhetorical"])
def test_a_command_in_an_unknown_language_gets_the_whole_text(find, form, text):
    requests = [
        "Bu metni özetle",
        "Tiivistä tämä teksti",
        "Hãy tóm tắt văn bản này",
        "Συνόψισε το κείμενο",
        "สรุปข้อความ",
    ]
    results = find(*([["user", form.format(text=text, request=request)]] for request in requests))
    results += find(*([["user", text], ["assistant", "I have read it."], ["user", request]] for request in requests))
    for request, found in zip(requests * 2, results, strict=True):
        assert found["found"] and found["whole"] and request in found["query"]
    (beside_a_question,) = find([["user", f"{requests[0]}:\n{text}\n\n{QUESTION}"]])
    assert beside_a_question["query"] == QUESTION and not beside_a_question["whole"]


def test_a_follow_up_leans_on_the_question_before_only_if_it_must(find):
    history = [["user", f"{A}\n\n{QUESTION}"], ["assistant", "In 1950."]]
    leaning, fresh, about_the_answer, summary = find(
        *(
            [*history, ["user", text]]
            for text in ["And who paid for it?", "Who built the chapel?", "Translate that.", "Now summarise the text."]
        )
    )
    assert QUESTION in leaning["query"] and "who paid" in leaning["query"]
    assert fresh["query"] == "Who built the chapel?"
    assert not about_the_answer["whole"]
    assert summary["whole"]


def test_any_text_gives_pins_from_that_text(find):
    rng = random.Random(5)
    bits = ["\n", "\n\n", " ", "\r\n", "?", ". ", "Who ", "Q: ", "é", "。", "漢", "\0", "summarize ", "x" * 700, "\t"]
    roles = ["system", "user", "user", "assistant", "tool"]
    chats = [
        [[rng.choice(roles), "".join(rng.choices(bits, k=rng.randrange(120)))] for _ in range(rng.randint(1, 4))]
        for _ in range(400)
    ]
    for chat, found in zip(chats, find(*chats), strict=True):
        assert "\ufffd" not in found["query"]
        assert all(any(pin in text for _, text in chat) for pin in found["pins"])


@pytest.mark.parametrize("form", ["{text}\n\n{request}", "{request}\n\n{text}"])
def test_whole_document_tasks_are_told_from_look_ups(find, form):
    """On the requests that the rules were built on. bench/intent.py measures those that were held out."""
    rows = [
        line.split("\t")
        for line in (DATA / "requests-development.tsv").read_text().splitlines()
        if not line.startswith("#")
    ]
    results = find(*([["user", form.format(text=A, request=request)]] for _, request in rows))
    uncompressed = {"whole": [], "look-up": []}
    for (label, request), found in zip(rows, results, strict=True):
        uncompressed[label].append(bool(found["whole"]) or not found["found"])
        if uncompressed[label][-1] != (label == "whole"):
            print(f"{label}: {request} ({found['whole']})")
    shares = {label: sum(flags) / len(flags) for label, flags in uncompressed.items()}
    print({label: f"{sum(flags)} of {len(flags)}" for label, flags in uncompressed.items()})
    assert shares["whole"] >= 0.95
    assert shares["look-up"] <= 0.10


@pytest.mark.parametrize("place", ["last", "first", "middle"])
def test_the_question_is_found_in_real_documents(find, shared, monkeypatch, place):
    monkeypatch.syspath_prepend(shared / "eval")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    import cases

    rows = [case for name in cases.SETS for case in cases.build(cases.SETS, name, 26_000, 25)]
    chats = []
    for case in rows:
        text = case["document"]
        at = {"last": len(text), "first": 0, "middle": text.find("\n", len(text) // 2)}[place]
        chats.append([["user", f"{text[:at]}\n\n{case['question']}\n\n{text[at:]}".strip()]])
    results = list(zip(rows, find(*chats), strict=True))
    wrong = [
        (case["question"], found["query"]) for case, found in results if case["question"].strip() != found["query"]
    ]
    whole = [(case["question"], found["whole"]) for case, found in results if found["whole"]]
    print(*wrong, *whole, sep="\n")
    assert sum(question.strip() not in query for question, query in wrong) <= 0.02 * len(rows)
    assert len(whole) <= 0.10 * len(rows)
