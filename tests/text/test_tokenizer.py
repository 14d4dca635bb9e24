"""Token ids equal those of the tokenizers package, and what riffle does not know is refused by name."""

import json
import random

import pytest
from text_support import CONTROLS, PATTERNS, TAGS, random_text, text_driver, trained, trained_driver
from tokenizers import Tokenizer

KINDS = [*PATTERNS, "smollm", "gpt-2"]


def texts():
    rng = random.Random(1)
    yield from (random_text(rng, rng.randrange(30), [*CONTROLS, *TAGS, "riff", "riffles"]) for _ in range(600))
    # Words that are longer than the window of the merger.
    yield from (piece * 5003 + "x" for piece in (" ", "\n", " \n", "=", "the", "世界", "😀", "7"))
    yield "".join(rng.choices(["the", "quick", "brown", "fox", "e", "t", "привет"], k=8000))


def check_ids(ask, tokenizer):
    for text in texts():
        assert ask("tokenize", text=text)["ids"] == tokenizer.encode(text, add_special_tokens=False).ids, text[:200]


@pytest.mark.parametrize("kind", KINDS)
def test_ids_equal_those_of_tokenizers(build, tmp_path_factory, kind):
    with trained_driver(build, tmp_path_factory, kind) as ask:
        check_ids(ask, trained(kind))
        assert [ask("tokenize", text="")["bos"]] == (trained(kind).encode("").ids or [-1])


def test_ids_equal_those_of_tokenizers_on_a_real_vocabulary(build, smol):
    with text_driver(build, smol / "tokenizer.json") as ask:
        check_ids(ask, Tokenizer.from_file(str(smol / "tokenizer.json")))


def test_a_damaged_file_is_an_error(build, tmp_path):
    whole = trained().to_str(pretty=True)
    for share in (0, 0.001, 0.2, 0.9, 0.9999):
        (tmp_path / "tokenizer.json").write_text(whole[: int(share * len(whole))], encoding="utf-8")
        with text_driver(build, tmp_path / "tokenizer.json") as ask:
            assert "download the model again" in ask("tokenize", text="")["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it(build, tmp_path, encoding):
    (tmp_path / "tokenizer.json").write_text(trained().to_str(pretty=True), encoding=encoding, newline="\r\n")
    with text_driver(build, tmp_path / "tokenizer.json") as ask:
        assert ask("tokenize", text="naïve 世界")["ids"] == trained().encode("naïve 世界").ids


def test_plain_text_makes_no_markup(build, tmp_path_factory):
    text = " ".join([*CONTROLS, *TAGS, "riffle"])
    with trained_driver(build, tmp_path_factory) as ask:
        ids = ask("tokenize", text=text, plain=True)["ids"]
    assert trained().decode(ids) == text
    assert set(ids) & set(trained().get_added_tokens_decoder()) == {trained().token_to_id("riffle")}


def test_offsets_point_into_the_text_as_it_was_given(build, tmp_path_factory):
    rng = random.Random(2)
    with trained_driver(build, tmp_path_factory) as ask:
        for _ in range(200):
            head, tail = random_text(rng, 8) + ".", "riffle" + random_text(rng, 8)
            got = ask("tokenize", text=head + tail, plain=True)
            assert got["ends"] == sorted(got["ends"]) and got["ends"][-1] == len((head + tail).encode())
            assert got["ends"][got["ids"].index(trained().token_to_id("riffle")) - 1] == len(head.encode())


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (["model", "type"], "Unigram", ["Unigram", "--upstream"]),
        (["normalizer"], {"type": "Lowercase"}, ["Lowercase", "--upstream"]),
        (["pre_tokenizer"], {"type": "Metaspace"}, ["Metaspace", "--upstream"]),
        (["pre_tokenizer", "pretokenizers", 0, "pattern", "Regex"], "[a-z]+", ["[a-z]+", "--upstream"]),
        (["pre_tokenizer", "pretokenizers", 1, "add_prefix_space"], True, ["pre-tokenizer", "--upstream"]),
        (["added_tokens", 0, "lstrip"], True, [CONTROLS[0], "--upstream"]),
        (["added_tokens", 0, "id"], 2**40, ["valid id", "download"]),
        (["added_tokens", 0, "content"], "<" * 257, ["limit of 256", "--upstream"]),
        (["model", "merges"], ["ab"], ["not a pair", "download"]),
        (["model", "vocab"], None, ["empty", "download"]),
    ],
)
def test_what_is_unknown_or_broken_is_refused(build, tmp_path, path, value, words):
    holder = definition = json.loads(trained().to_str())
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    with text_driver(build, tmp_path / "tokenizer.json") as ask:
        error = ask("tokenize", text="")["error"]
    assert all(word in error for word in words), error
