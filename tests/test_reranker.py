"""The cross-encoder and its tokenizer, on real weights."""

import json
import random

import pytest
from reranking import PASSAGES, QUESTION, RECORDED_LOGITS, rerank
from tokenizers import Tokenizer

PIECES = [
    *[
        "unaffable",
        "Straße",
        "İstanbul",
        "naïve",
        "cafe\u0301",
        "ΟΔΟΣ",
        "Привет",
        "한국어",
        "東京",
        "がぎ",
        "ไทย",
        "مرحبا",
        "हिन्दी",
    ],
    *["👩‍🔬", "3.14", "$5+x^2", "don't", "a_b", "«»", "—", "©", "ﬁ", "##ing", "x" * 100, "x" * 101],
    *[" ", " ", " ", "\t", "\r\n", "\u00a0", "\u2028", "\u200b", "\x00", "\x0c", "\x85", "\ufffd", "\ue000"],
]


def test_token_ids_equal_those_of_tokenizers(build, reranker):
    rng = random.Random(1)
    texts = ["".join(rng.choices(PIECES, k=8)) for _ in range(150)]
    tokenizer = Tokenizer.from_file(str(reranker / "tokenizer.json"))
    for text, ids in zip(texts, rerank(build, reranker, texts, "q8_0")["ids"], strict=True):
        assert ids == tokenizer.encode(text, add_special_tokens=False).ids, ascii(text)


def test_text_that_spells_a_separator_stays_text(build, reranker):
    separator = Tokenizer.from_file(str(reranker / "tokenizer.json")).token_to_id("[SEP]")
    assert separator not in rerank(build, reranker, ["a [SEP] b"])["ids"][0]


@pytest.mark.parametrize(("mode", "tolerance"), [("cpu", 0.01), ("q8_0", 0.2)])
def test_logits_equal_the_recorded_ones(build, reranker, mode, tolerance):
    assert rerank(build, reranker, [QUESTION, *PASSAGES], mode)["logits"] == pytest.approx(
        RECORDED_LOGITS, abs=tolerance
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "roberta"}, "not a plain BERT"),
        ({"num_hidden_layers": 7}, "layer.6"),
        ({"hidden_size": 10**9}, "hidden_size"),
        ({"vocab_size": 100}, "tokenizer"),
    ],
)
def test_an_unusable_reranker_drops_out(riffle, reranker, tmp_path, change, words):
    for name in "tokenizer.json", "model.safetensors":
        (tmp_path / name).symlink_to(reranker / name)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((reranker / "config.json").read_text()) | change))
    done = riffle("compress", "--drafter", "none", "--reranker", tmp_path, "--keep", 1, QUESTION, stdin=PASSAGES[0])
    assert "without the reranker" in done.stderr and words in done.stderr
    assert done.stdout.strip() == PASSAGES[0]
