#!/usr/bin/env python3
"""Times riffle's scoring beside PyTorch doing the same work on the CPU, turn by turn. Needs torch and transformers.

    bench/scoring_torch.py TEXT

PyTorch runs in float32 with fused attention. Its drafter stops at the deepest chosen head, and computes attention
weights only for the question's rows. It does no cutting, words signal or fusion, all of which riffle's time includes.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

DRAFTER, RERANKER = "HuggingFaceTB/SmolLM2-135M-Instruct", "cross-encoder/ms-marco-MiniLM-L6-v2"
HEAD_LAYERS, WINDOW_TOKENS, PASSAGE_BATCH = (14, 15, 17, 18), 512, 8
QUESTION = "For how long must a written offer of the source code stay valid?"


class TorchScorer:
    def __init__(self) -> None:
        self.tokenizer, self.wordpiece = AutoTokenizer.from_pretrained(DRAFTER), AutoTokenizer.from_pretrained(RERANKER)
        self.drafter = AutoModel.from_pretrained(DRAFTER, dtype=torch.float32)
        self.reranker = AutoModelForSequenceClassification.from_pretrained(RERANKER)

    def attention_mass(self, window: list[int]) -> list[Any]:
        head = self.tokenizer.encode("<|im_start|>user\n")
        tail = self.tokenizer.encode(f"\n\nQuestion: {QUESTION}<|im_end|>\n<|im_start|>assistant\n")
        x = self.drafter.embed_tokens(torch.tensor([head + window + tail]))
        rope = self.drafter.rotary_emb(x, torch.arange(x.shape[1])[None])
        masses = []
        for index, layer in enumerate(self.drafter.layers[: HEAD_LAYERS[-1] + 1]):
            if index in HEAD_LAYERS:
                attention, h = layer.self_attn, layer.input_layernorm(x)
                shape = (1, x.shape[1], -1, attention.head_dim)
                q, k = (project(h).view(shape).transpose(1, 2) for project in (attention.q_proj, attention.k_proj))
                q, k = apply_rotary_pos_emb(q, k, *rope)
                k = k.repeat_interleave(attention.num_key_value_groups, 1)
                masses.append((q[:, :, -len(tail) :] @ k.mT * attention.scaling).softmax(-1).mean(2))
            if index < HEAD_LAYERS[-1]:
                x = layer(x, position_embeddings=rope)
        return masses

    def seconds(self, text: str) -> float:
        start = time.perf_counter()
        with torch.inference_mode():
            tokens = self.tokenizer.encode(text)
            for at in range(0, len(tokens), WINDOW_TOKENS):
                self.attention_mass(tokens[at : at + WINDOW_TOKENS])
            passages = sorted((" ".join(part.split()) for part in text.split("\n\n") if part.strip()), key=len)
            for at in range(0, len(passages), PASSAGE_BATCH):
                batch = passages[at : at + PASSAGE_BATCH]
                pairs = self.wordpiece([QUESTION] * len(batch), batch, padding=True, truncation=True)
                self.reranker(**pairs.convert_to_tensors("pt"))
        return time.perf_counter() - start


def riffle_seconds(riffle: str, text: Path) -> float:
    models = ["--model", DRAFTER, "--drafter", DRAFTER, "--reranker", RERANKER, "--device", "cpu"]
    flags = ["--compress", "on", "--keep", "0.01", "--max-tokens", "1", "--json", "--file", str(text)]
    done = subprocess.run([riffle, "ask", *models, *flags, QUESTION], capture_output=True, check=True)
    report = json.loads(done.stdout)["riffle"]
    assert len(report["signals"]) == 3, report
    return float(report["score_ms"]) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--riffle", default="build/riffle")
    parser.add_argument("--rounds", type=int, default=2, help="of which the best counts")
    options = parser.parse_args()
    scorer, text = TorchScorer(), options.text.read_text()
    runs = [(riffle_seconds(options.riffle, options.text), scorer.seconds(text)) for _ in range(options.rounds)]
    ours, theirs = map(min, zip(*runs, strict=True))
    print(json.dumps({"riffle_s": round(ours, 2), "torch_s": round(theirs, 2), "speedup": round(theirs / ours, 2)}))


if __name__ == "__main__":
    main()
