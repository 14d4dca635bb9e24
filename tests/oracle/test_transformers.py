"""Log probabilities against transformers. Run as a program, this records the values that `make test` expects:

PYTHONPATH=tests python tests/oracle/test_transformers.py build/tiny
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from model_tools import RECORDED, SMOL_TEXT, TINY_MODELS, TINY_TOKENS, log_probs
from tiny_models import MULTIMODAL
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FILES = ["config.json", "tokenizer*.json", "model*.safetensors*"]
# Rows where two experts' router logits are within 0.001, so that an f16 cache may change which is chosen.
TIED_ROUTES = {"gemma4-moe": [572]}


def load(folder):
    """The tiny multimodal models lack their towers, which text never reaches."""
    kind = AutoModelForImageTextToText if Path(folder).name in MULTIMODAL else AutoModelForCausalLM
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    missing = [key for key in loading["missing_keys"] if not re.search("vision|multi_modal", key)]
    assert not missing, "transformers would have made these up"
    return model


def expected(folder, tokens):
    with torch.no_grad():
        table = load(folder)(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return table[range(len(tokens) - 1), tokens[1:]].double().numpy()


def worst_gap(got, want):
    gap = np.abs(got - want).max()
    print(f"largest difference: {gap:.4f}")
    return gap


@pytest.mark.parametrize("name", TINY_MODELS)
def test_tiny_model(build, tiny, name):
    tokens = TINY_TOKENS + np.random.default_rng(0).integers(0, 512, 500).tolist()
    want = expected(tiny / name, tokens)
    compared = np.delete(np.arange(len(want)), TIED_ROUTES.get(name, []))
    for device in "ref", "cpu":
        assert worst_gap(log_probs(build, tiny / name, [tokens], device=device)[0][compared], want[compared]) < 0.02
    assert json.loads(RECORDED.read_text())[name] == pytest.approx(want[: len(TINY_TOKENS) - 1], abs=1e-3)


def test_real_model(build, smol, prose):
    tokens = AutoTokenizer.from_pretrained(smol).encode(SMOL_TEXT + prose[:8000])[:1024]
    assert worst_gap(log_probs(build, smol, [tokens])[0], expected(smol, tokens)) < 0.05


@pytest.mark.parametrize("repository", ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"])
def test_real_family(build, prose, repository):
    """These need 13 GB of memory, and a download of 5 or 6 GB."""
    folder = snapshot_download(repository, allow_patterns=FILES)
    tokens = AutoTokenizer.from_pretrained(folder).encode(prose[:2000])[:200]
    assert worst_gap(log_probs(build, folder, [tokens])[0], expected(folder, tokens)) < 0.05


def test_real_mixture_of_experts(build, prose):
    """Rounding changes some rows' last expert, so the mean is bounded more tightly than the worst."""
    folder = snapshot_download(MIXTURE, allow_patterns=FILES)
    tokens = AutoTokenizer.from_pretrained(folder).encode(prose[:4000])[:400]
    got, want = log_probs(build, folder, [tokens])[0], expected(folder, tokens)
    assert worst_gap(got, want) < 0.5
    assert np.abs(got - want).mean() < 0.01


if __name__ == "__main__":
    smol_tokens = AutoTokenizer.from_pretrained(SMOL).encode(SMOL_TEXT)
    values = {name: expected(Path(sys.argv[1]) / name, TINY_TOKENS) for name in TINY_MODELS}
    values["smol"] = expected(SMOL, smol_tokens)
    lines = [f'"{name}": {json.dumps(row.round(4).tolist())}' for name, row in values.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
