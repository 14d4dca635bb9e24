#!/usr/bin/env python3
"""How often a real mixture of experts chooses a resident expert, as a Markdown table. It needs torch and transformers.

    bench/expert_use.py TEXT...

The routing comes from transformers, and the rule of src/model/host_experts.c is
applied to that. The first half of each text is the prompt, and the second half stands for the reply.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
N_TOKENS, COUNTED_ROWS = 1024, 256


def route(model: Any, tokens: list[int]) -> list[Any]:
    """Each layer's choices, [tokens, experts used]."""
    choices = []

    def note(router: Any, inputs: Any) -> None:
        weight = next(router.parameters()).float()
        logits = inputs[0].reshape(-1, weight.shape[1]).float() @ weight.T
        choices.append(logits.topk(model.config.num_experts_per_tok).indices.numpy())

    hooks = [layer.block_sparse_moe.router.register_forward_pre_hook(note) for layer in model.model.layers]
    with torch.no_grad():
        model.model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return choices


def hit_rates(choices: Any, n_experts: int, n_resident: int) -> tuple[float, float, float]:
    """In the reply: with the first experts resident, after rebalancing on the prompt, and with the best set."""
    prompt, reply = np.array_split(choices, 2)
    uses, later_uses = (np.bincount(part.ravel(), minlength=n_experts) for part in (prompt[-COUNTED_ROWS:], reply))
    is_resident = np.arange(n_experts) < n_resident
    before = is_resident[reply].mean()
    while True:
        promoted, demoted = np.where(is_resident, -1, uses).argmax(), np.where(is_resident, uses, np.inf).argmin()
        if uses[promoted] - uses[demoted] <= 3 * np.sqrt(uses[promoted] + uses[demoted]):
            break
        is_resident[promoted], is_resident[demoted] = True, False
    return before, is_resident[reply].mean(), np.sort(later_uses)[-n_resident:].sum() / reply.size


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    n_experts = model.config.num_local_experts
    print("| text | resident | as loaded | rebalanced | best possible |\n|---|--:|--:|--:|--:|")
    for path in map(Path, sys.argv[1:]):
        layers = route(model, tokenizer(path.read_text()[: 10 * N_TOKENS]).input_ids[:N_TOKENS])
        for n_resident in n_experts // 4, n_experts // 2:
            rates = np.mean([hit_rates(choices, n_experts, n_resident) for choices in layers], axis=0)
            print(f"| {path.name} | {n_resident} of {n_experts} |", *(f"{rate:.0%} |" for rate in rates))


if __name__ == "__main__":
    main()
