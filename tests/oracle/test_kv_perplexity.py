"""What each type of KV cache costs in perplexity, on real weights. Run with -s for the figures."""

import numpy as np
from model_tools import log_probs
from tokenizers import Tokenizer

MOST_GROWTH = {
    ("q8_0", "q8_0"): 0.005,
    ("q8_0", "q4_0"): 0.03,
    ("q8_0", "tq3"): 0.1,
    ("q4_0", "q4_0"): 1,
    ("tq3", "tq3"): 10,
}


def test_cache_types(build, smol, prose):
    tokens = np.reshape(Tokenizer.from_file(str(smol / "tokenizer.json")).encode(prose).ids[:4096], (4, 1024))
    exact = np.exp(-log_probs(build, smol, tokens).mean())
    print(f"\nf16 f16: {exact:.3f}")
    for (k, v), most in MOST_GROWTH.items():
        perplexity = np.exp(-log_probs(build, smol, tokens, k=k, v=v).mean())
        print(f"{k} {v}: {perplexity:.3f} ({perplexity / exact - 1:+.2%})")
        assert abs(perplexity / exact - 1) < most
