"""What `riffle compress` keeps when the budget follows the evidence. Only the words signal scores."""

import json
import random
from pathlib import Path

import pytest

WORDS_ONLY = ["--drafter", "none", "--reranker", "none", "--threads", 1]
SYLLABLES = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]
NAMES = "ferns roses oaks vines mosses lilies elms reeds palms herbs cacti tulips"
ROMAN = "I II III IV V VI VII VIII IX X XI XII"
HAN = "一 二 三 四 五 六 七 八 九 十 十一 十二"


def paragraphs(seed, n):
    """Prose in a made-up language, so that it shares no word with any question."""
    rng = random.Random(seed)

    def sentence():
        return " ".join("".join(rng.choices(SYLLABLES, k=3)) for _ in range(rng.randint(8, 14))).capitalize() + "."

    return [" ".join(sentence() for _ in range(rng.randint(6, 9))) for _ in range(n)]


def among(*planted, seed=0):
    """The planted passages in order, far apart."""
    filler = paragraphs(seed, 20 * (len(planted) + 3))
    for i, passage in enumerate(planted):
        filler.insert(20 * (i + 1), passage)
    return "\n\n".join(filler)


@pytest.fixture
def compress(riffle):
    def run(document, question):
        line = json.dumps({"document": document, "question": question})
        reply = json.loads(riffle("compress", "--jsonl", *WORDS_ONLY, stdin=line).stdout)
        return b"".join(document.encode()[start:end] for start, end in reply["kept"]).decode(), reply["verdict"]

    return run


def test_a_look_up_reads_little_and_a_question_without_evidence_reads_all(compress):
    document = among(fact := "The boiler was serviced by Ilse in March.")
    kept, verdict = compress(document, "Who serviced the boiler?")
    assert fact in kept and len(kept) < 0.1 * len(document) and verdict == "focused"
    assert compress(document, "Mikä on tärkeintä?") == (document, "flat")


def test_a_question_about_the_whole_text_keeps_all_of_it(compress):
    document = among("The boiler was serviced by Ilse in March.")
    for question in [
        "Summarise what Ilse did to the boiler.",
        "Who never serviced the boiler?",
        "Did Ilse ever fail the boiler?",
    ]:
        assert compress(document, question) == (document, "whole")


def test_a_tiny_file_keeps_its_answer(riffle):
    text = "The shop opens at nine. The boiler was serviced by Ilse in March.\n"
    assert riffle("compress", *WORDS_ONLY, "Who serviced the boiler?", stdin=text).stdout == text


def test_many_passages_that_match_alike_are_all_kept(compress):
    facts = [f"{text} Its roof leaks." for text in paragraphs(1, 30)]
    kept, _ = compress("\n\n".join(facts + paragraphs(2, 25)), "Whose roof leaks?")
    assert all(fact in kept for fact in facts)


def test_the_second_pass_follows_a_chain_of_hops(compress):
    links = ["The boiler was made by Okonkwo Brothers.", "They bought Halvorsen Foundry, said Okonkwo Brothers.",
             "It was in Tromsø that Halvorsen Foundry began."]  # fmt: skip
    chain = [f"{text} {link}" for text, link in zip(paragraphs(3, 3), links, strict=True)]
    document = among(*chain)
    kept, _ = compress(document, "Who made the boiler?")
    assert all(link in kept for link in links) and len(kept) < 0.5 * len(document)


@pytest.mark.parametrize("n", [1, 4, 12])
@pytest.mark.parametrize(
    "title, question",
    [
        ("{n}. Terms", "What is under point {n}?"),
        ("## {n} Regeln", "Was regelt Abschnitt {n}?"),
        ("§ {n} Regeln", "Was steht in §{n}?"),
        ("3.{n} Terms", "And clause 3.{n}?"),
        ("Article {roman}", "Que dit l'article {n} ?"),
        ("第{han}章 总则", "第{n}章说了什么？"),
        ("## Care of {name}", "Tell me about care of {name}."),
        ("{NAME}", "What is under {name}?"),
    ],
)
def test_a_section_that_is_named_is_kept_whole(compress, title, question, n):
    def numbered(form, i):
        name, roman, han = NAMES.split()[i - 1], ROMAN.split()[i - 1], HAN.split()[i - 1]
        return form.format(n=i, roman=roman, han=han, name=name, NAME=name.upper())

    steps = "\n".join(f"{i}. Then wait a little." for i in range(1, 7))
    sections = ["\n\n".join([*paragraphs(i, 4), steps, *paragraphs(-i, 4)]) for i in range(1, 13)]
    document = "\n\n".join(f"{numbered(title, i + 1)}\n\n{text}" for i, text in enumerate(sections))
    kept, verdict = compress(document, numbered(question, n))
    assert sections[n - 1] in kept and verdict == "focused"


def test_a_section_may_be_named_by_its_neighbour_and_is_not_named_by_chance(compress):
    sections = ["\n\n".join(paragraphs(i, 3)) for i in range(12)]
    document = "\n\n".join(f"{i + 1}. {name.upper()}\n\n{sections[i]}" for i, name in enumerate(NAMES.split()))
    for question, wanted in [("What comes after the section on lilies?", 6), ("Which section precedes section 6?", 4)]:
        kept, verdict = compress(document, question)
        assert sections[wanted] in kept and sections[8] not in kept and verdict == "focused"
    assert compress(document, "Where am I liable?") == (document, "flat")


@pytest.mark.parametrize("bullet", ["- ", "{letter}) ", "({letter}) ", "• ", ""])
@pytest.mark.parametrize("between", ["\n", "\n\n"])
def test_a_list_is_kept_with_its_introduction(compress, bullet, between):
    items = [
        bullet.format(letter=c) + text[:150] + "." for c, text in zip("abcdefghij", paragraphs(4, 10), strict=True)
    ]
    passage = between.join(["Before a flight the pilot checks these:", *items])
    document = among(passage)
    kept, _ = compress(document, "What does the pilot check?")
    assert passage in kept and len(kept) < 0.25 * len(document)


def test_a_long_function_and_the_lines_after_a_comment_are_kept(compress):
    def function(name, seed):
        words = " ".join(paragraphs(seed, 2)).lower().replace(".", "").split()
        return f"def {name}(x):\n" + "".join(f"    x = {word}(x, limit=x.size)\n" for word in words[:90])

    wanted = function("rotate_logs", 0)
    document = "\n\n".join([*(function(f"f{i}", i) for i in range(1, 9)), wanted, function("g", 10)])
    kept, _ = compress(document, "Explain rotate_logs.")
    assert wanted in kept and len(kept) < 0.6 * len(document)

    after = paragraphs(5, 1)[0][:400] + "."
    assert after in compress(among(f"BEGIN warranty\n\n{after}"), "What follows BEGIN warranty?")[0]


@pytest.mark.parametrize("keep", [None, 0.2])
@pytest.mark.parametrize(
    "label, question",
    [
        ("# Winter rates", 'Copy the {} lines below "# Winter rates".'),
        ("// -- Wintertarife --", "Die {} Zeilen nach wintertarife?"),
    ],
)
@pytest.mark.parametrize("n_lines", [8, 45])
def test_as_many_lines_as_are_asked_for_follow_a_quoted_line(riffle, keep, label, question, n_lines):
    words = " ".join(paragraphs(6, 9)).lower().replace(".", "").split()
    functions = [
        f"def {a}(order):\n    base = load(order.{b})\n    return round(base)\n"
        for a, b in zip(words[:150], words[150:], strict=False)
    ]
    document = "\n".join([*functions[:70], label + "\n", *functions[70:]])
    line = {"document": document, "question": question.format(n_lines)} | ({"keep": keep} if keep else {})
    reply = json.loads(riffle("compress", "--jsonl", *WORDS_ONLY, stdin=json.dumps(line)).stdout)
    wanted = "\n".join(document[document.index(label) :].split("\n")[: n_lines + 1])
    assert any(wanted in document[start:end] for start, end in reply["kept"])
    assert sum(end - start for start, end in reply["kept"]) < len(document) / 2


def test_the_ends_of_a_text_and_words_between_pastes_are_kept(compress):
    fact, aside = "The boiler was serviced by Ilse in March.", "Voici l'autre, qui est plus ancien."
    document = among(fact, aside)
    kept, _ = compress(document, "Who serviced the boiler?")
    assert aside in kept and kept.startswith(document[:80]) and kept.endswith(document[-80:])


def test_a_key_leads_to_the_records_that_its_record_names(compress):
    rows = [f"E{100 + i},{SYLLABLES[i % 70]},E{100 + (i * 7 + 3) % 400}" for i in range(400)]
    kept, _ = compress("id,name,boss\n" + "\n".join(rows), "Who is the boss of E150?")
    assert rows[50] in kept and rows[353] in kept and "id,name,boss" in kept and kept.count("\n") < 100


@pytest.mark.parametrize(
    "row", ["{0},{1},{2}", "{0};{1} kB;{2}", "| {0} | {1:,} | {2} |", '{{"id": "{0}", "size": {1}, "on": "{2}"}}']
)
def test_a_record_that_is_named_comes_with_the_extremes_of_each_field(compress, row):
    rng = random.Random(row)
    sizes, days = rng.sample(range(5, 90000), 400), rng.sample(range(336 * 9), 400)
    dates = [f"{2011 + day // 336}-{day // 28 % 12 + 1:02}-{day % 28 + 1:02}" for day in days]
    rows = [row.format(f"E{100 + i}", *values) for i, values in enumerate(zip(sizes, dates, strict=True))]
    kept, _ = compress("\n".join(rows), "Onko E150 suurin?")
    extremes = [field.index(pick(field)) for field in (sizes, dates) for pick in (min, max)]
    assert all(rows[i] in kept for i in [50, *extremes]) and kept.count("\n") < 100


def test_every_use_of_a_name_in_code_is_kept(compress):
    def definition(i):
        words = paragraphs(i, 1)[0].lower().replace(".", "").split()[: 4 + i % 30]
        body = "".join(f"    {word} = load({word})\n" for word in words)
        return f"class Kind{i}({'Action' if i % 13 == 5 else 'object'}):\n{body}"

    document = "\n\n".join(
        ['class Action:\n    """Other classes inherit from Action."""\n', *map(definition, range(200))]
    )
    kept, _ = compress(document, "Which classes inherit from Action?")
    assert kept.count("(Action):") == document.count("(Action):") and len(kept) < 0.5 * len(document)


def test_explanations_and_traces_say_why_and_old_traces_replay(riffle, tmp_path):
    document, trace = among("The boiler was serviced by Ilse in March."), tmp_path / "trace"
    done = riffle("compress", *WORDS_ONLY, "--explain", "--trace", trace, "Who serviced the boiler?", stdin=document)
    assert "the passages that match the question" in done.stderr
    assert " match " in next(line for line in done.stdout.splitlines() if "Ilse" in line)
    assert json.loads(trace.read_text())["version"] == 2
    assert riffle("compress", "--replay", trace, "--explain").stdout == done.stdout

    old = Path(__file__).parent / "data/stored-1/trace.jsonl"
    assert riffle("compress", "--replay", old).stdout == riffle("compress", "--replay", old, "--keep", 0.25).stdout
