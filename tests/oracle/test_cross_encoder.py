"""The reranker against transformers. Run with -s for the values that `make test` expects."""

import pytest
import torch
from reranking import PASSAGES, QUESTION, RECORDED_LOGITS, rerank
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def test_logits(build, reranker, prose):
    passages = PASSAGES + [paragraph for paragraph in prose.split("\n\n") if paragraph.strip()][:20]
    tokenizer = AutoTokenizer.from_pretrained(reranker)
    model = AutoModelForSequenceClassification.from_pretrained(reranker, dtype=torch.float32)
    with torch.no_grad():
        pairs = [tokenizer(QUESTION, passage, truncation="only_second", return_tensors="pt") for passage in passages]
        want = [model(**pair).logits.item() for pair in pairs]
    print([round(logit, 4) for logit in want[: len(PASSAGES)]])

    for mode, n_passages, tolerance in ("ref", 3, 0.01), ("cpu", len(want), 0.01), ("q8_0", len(want), 0.2):
        got = rerank(build, reranker, [QUESTION, *passages[:n_passages]], mode)["logits"]
        print(f"{mode}: largest difference {max(abs(a - b) for a, b in zip(got, want, strict=False)):.4f}")
        assert got == pytest.approx(want[:n_passages], abs=tolerance)
    assert want[: len(PASSAGES)] == pytest.approx(RECORDED_LOGITS, abs=1e-3)
