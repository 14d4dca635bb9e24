"""The CUDA back end against transformers in float32, on real weights. Run with -s to see the figures."""

import subprocess

import numpy as np
import pytest
from model_tools import SMOL_TEXT, log_probs
from test_transformers import expected, worst_gap
from transformers import AutoTokenizer

N_ROWS, N_TOKENS = 4, 2048


@pytest.fixture(scope="module")
def passages(build, smol, prose):
    """Rows of tokens, and their log probabilities in transformers."""
    probe = subprocess.run([build / "tests" / "logprobs", smol, "device=cuda"], input=b"", capture_output=True)
    if probe.returncode:
        pytest.skip(probe.stderr.decode())
    tokens = AutoTokenizer.from_pretrained(smol).encode(SMOL_TEXT + prose)
    rows = np.reshape(tokens[: N_ROWS * N_TOKENS], (N_ROWS, N_TOKENS)).tolist()
    return rows, np.array([expected(smol, row) for row in rows])


def perplexity_change(got, want):
    change = np.exp(want.mean() - got.mean()) - 1
    print(f"perplexity {np.exp(-got.mean()):.4f} ({change:+.3%}), mean difference {np.abs(got - want).mean():.4f}")
    return abs(change)


@pytest.mark.parametrize("step", [16, 100, 2048])
def test_real_model(build, smol, passages, step):
    rows, want = passages
    got = log_probs(build, smol, rows, device="cuda", step=step)
    assert worst_gap(got, want) < 0.05
    assert perplexity_change(got, want) < 0.001


def test_int8_prefill(build, smol, passages):
    rows, want = passages
    got = log_probs(build, smol, rows, device="cuda", step=N_TOKENS, precision="int8")
    worst_gap(got, want)
    assert perplexity_change(got, want) < 0.01


@pytest.mark.parametrize("step", [16, 2048])
def test_split_model(build, smol, passages, step):
    """Two stages on one GPU, with some layers and half of the other FFNs on the host."""
    rows, want = passages
    got = log_probs(build, smol, rows, device="cuda", step=step, first_stage=10, host_layers=5, host_ffn=32)
    assert perplexity_change(got, want) < 0.005
