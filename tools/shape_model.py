#!/usr/bin/env python3
"""Writes a GGUF with the shape and quantisation mix of a Qwen3.5-family model, and random weights.

For timing only: the arithmetic and the bytes moved are those of the real file, and the output is noise.
TOKENIZER is SmolLM2's tokenizer.json. It is padded to the real vocabulary size, so the file can be served real text.
Needs numpy and the gguf package.
"""

import argparse
import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Q4_K, Q6_K, BF16, F32 = (gguf.GGMLQuantizationType[name] for name in ("Q4_K", "Q6_K", "BF16", "F32"))
VOCAB, HEAD_DIM, STATE_DIM, KEY_HEADS = 248320, 256, 128, 16
EXPERTS_USED = 8
POOL_VALUES = 1 << 22
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    ffn: int  # in a mixture, of each expert
    heads: int
    kv_heads: int
    value_heads: int
    experts: int = 0
    low: Any = Q4_K  # the type of most matrices,
    high: Any = Q6_K  # and of the head and the sensitive ones
    tied: bool = False


SHAPES = {
    "27b": Shape(64, 5120, 17408, 24, 4, 48),
    "35b-a3b": Shape(40, 2048, 512, 16, 2, 32, experts=256),
    "0.8b": Shape(24, 1024, 3584, 8, 2, 16, low=BF16, high=BF16, tied=True),
}


@cache
def random_blocks(kind: Any, cols: int) -> Any:
    """Blocks whose values have a deviation near 1/sqrt(cols). An odd number, so that rows differ as they recur."""
    rng, sigma = np.random.default_rng(cols), cols**-0.5
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    n_blocks = POOL_VALUES // block_values - 3
    if kind in (BF16, F32):
        values = rng.standard_normal((n_blocks, 1), dtype=np.float32) * np.float32(sigma)
        return values.view(np.uint8)[:, -block_bytes:].copy()
    blocks = rng.integers(0, 256, (n_blocks, block_bytes), dtype=np.uint8)
    if kind == Q4_K:
        blocks[:, :4] = np.array([sigma / 260, 7.5 * sigma / 260], np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = np.array([sigma / 1370], np.float16).view(np.uint8)
    return blocks


class Model:
    """Lists the tensors, then streams them, so that memory stays small."""

    def __init__(self, path: Path, shape: Shape) -> None:
        self.path, self.shape = path, shape
        self.arch = "qwen35moe" if shape.experts else "qwen35"
        self.out = gguf.GGUFWriter(path, self.arch)
        self.contents: list[tuple[Any, int]] = []  # blocks to repeat, and how many bytes that is to make

    def add(self, name: str, kind: Any, dims: tuple[int, ...], blocks: Any) -> None:
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        n_bytes = int(np.prod(dims)) // block_values * block_bytes
        self.out.add_tensor_info(name, dims, np.dtype(np.float32), n_bytes, kind)
        self.contents.append((blocks, n_bytes))

    def matrix(self, name: str, kind: Any, *dims: int) -> None:
        self.add(name + ".weight", kind, dims, random_blocks(kind, dims[-1]))

    def filled(self, name: str, value: float, *dims: int) -> None:
        self.add(name, F32, dims, np.full(dims, value, np.float32))

    def add_settings(self) -> None:
        s = self.shape
        settings = {
            "block_count": s.layers,
            "context_length": 262144,
            "vocab_size": VOCAB,
            "embedding_length": s.width,
            "attention.head_count": s.heads,
            "attention.head_count_kv": s.kv_heads,
            "attention.key_length": HEAD_DIM,
            "attention.value_length": HEAD_DIM,
            "rope.dimension_count": 64,
            "full_attention_interval": 4,
            "ssm.conv_kernel": 4,
            "ssm.state_size": STATE_DIM,
            "ssm.group_count": KEY_HEADS,
            "ssm.time_step_rank": s.value_heads,
            "ssm.inner_size": s.value_heads * STATE_DIM,
        }
        if s.experts:
            settings |= {"expert_count": s.experts, "expert_used_count": EXPERTS_USED}
            settings |= {"expert_feed_forward_length": s.ffn, "expert_shared_feed_forward_length": s.ffn}
        else:
            settings["feed_forward_length"] = s.ffn
        for key, value in settings.items():
            self.out.add_uint32(f"{self.arch}.{key}", value)
        self.out.add_float32(f"{self.arch}.rope.freq_base", 1e7)
        self.out.add_float32(f"{self.arch}.attention.layer_norm_rms_epsilon", 1e-6)
        self.out.add_array(f"{self.arch}.rope.dimension_sections", [11, 11, 10, 0])

    def add_tokenizer(self, path: Path) -> None:
        spec = json.loads(path.read_text(encoding="utf-8"))
        vocab = spec["model"]["vocab"] | {token["content"]: token["id"] for token in spec["added_tokens"]}
        control = {token["content"] for token in spec["added_tokens"]}
        tokens = sorted(vocab, key=vocab.get) + [f"[PAD{i}]" for i in range(len(vocab), VOCAB)]
        self.out.add_tokenizer_model("gpt2")
        self.out.add_tokenizer_pre("smollm")
        self.out.add_token_list(tokens)
        self.out.add_token_types([gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens])
        self.out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]])
        self.out.add_bos_token_id(vocab["<|im_start|>"])
        self.out.add_eos_token_id(vocab["<|im_end|>"])
        self.out.add_add_bos_token(False)
        self.out.add_chat_template(CHAT_TEMPLATE)

    def add_attention(self, at: str, sensitive: Any) -> None:
        s = self.shape
        self.matrix(at + "attn_q", s.low, 2 * s.heads * HEAD_DIM, s.width)
        self.matrix(at + "attn_k", s.low, s.kv_heads * HEAD_DIM, s.width)
        self.matrix(at + "attn_v", sensitive, s.kv_heads * HEAD_DIM, s.width)
        self.matrix(at + "attn_output", s.low, s.width, s.heads * HEAD_DIM)
        self.filled(at + "attn_q_norm.weight", 1, HEAD_DIM)
        self.filled(at + "attn_k_norm.weight", 1, HEAD_DIM)

    def add_delta_net(self, at: str, sensitive: Any) -> None:
        s = self.shape
        values = s.value_heads * STATE_DIM
        channels = values + 2 * KEY_HEADS * STATE_DIM
        self.matrix(at + "attn_qkv", sensitive, channels, s.width)
        self.matrix(at + "attn_gate", s.low, values, s.width)
        self.matrix(at + "ssm_alpha", s.low, s.value_heads, s.width)
        self.matrix(at + "ssm_beta", s.low, s.value_heads, s.width)
        self.matrix(at + "ssm_out", s.low, s.width, values)
        self.filled(at + "ssm_conv1d.weight", 0.4, channels, 4)
        self.filled(at + "ssm_dt.bias", 0, s.value_heads)
        self.filled(at + "ssm_a", -0.05, s.value_heads)
        self.filled(at + "ssm_norm.weight", 1, STATE_DIM)

    def add_feed_forward(self, at: str, sensitive: Any, suffix: str = "", *stack: int) -> None:
        s = self.shape
        self.matrix(f"{at}ffn_gate{suffix}", s.low, *stack, s.ffn, s.width)
        self.matrix(f"{at}ffn_up{suffix}", s.low, *stack, s.ffn, s.width)
        self.matrix(f"{at}ffn_down{suffix}", sensitive, *stack, s.width, s.ffn)

    def add_layer(self, i: int) -> None:
        s, at = self.shape, f"blk.{i}."
        eighth = s.layers // 8
        sensitive = s.high if i < eighth or i >= 7 * s.layers // 8 or (i - eighth) % 3 == 2 else s.low
        self.filled(at + "attn_norm.weight", 1, s.width)
        self.filled(at + "post_attention_norm.weight", 1, s.width)
        (self.add_attention if i % 4 == 3 else self.add_delta_net)(at, sensitive)
        if s.experts:
            self.matrix(at + "ffn_gate_inp", F32, s.experts, s.width)
            self.matrix(at + "ffn_gate_inp_shexp", F32, s.width)
            self.add_feed_forward(at, sensitive, "_exps", s.experts)
            self.add_feed_forward(at, sensitive, "_shexp")
        else:
            self.add_feed_forward(at, sensitive)

    def write(self, tokenizer: Path) -> None:
        s = self.shape
        self.add_settings()
        self.add_tokenizer(tokenizer)
        self.matrix("token_embd", s.low, VOCAB, s.width)
        self.filled("output_norm.weight", 1, s.width)
        if not s.tied:
            self.matrix("output", s.high, VOCAB, s.width)
        for i in range(s.layers):
            self.add_layer(i)
        self.out.write_header_to_file()
        self.out.write_kv_data_to_file()
        self.out.write_ti_data_to_file()
        self.out.close()

        rng = np.random.default_rng(0)
        with self.path.open("ab") as file:
            for blocks, n_bytes in self.contents:
                file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
                start = int(rng.integers(len(blocks))) * blocks[0].nbytes
                while n_bytes:
                    n_bytes -= file.write(memoryview(blocks).cast("B")[start : start + n_bytes])
                    start = 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("tokenizer", type=Path, metavar="TOKENIZER")
    parser.add_argument("out", type=Path, metavar="OUT.gguf")
    parser.add_argument("--layers", type=int, help="write only so many layers, at least 4")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    Model(arguments.out, replace(shape, layers=arguments.layers or shape.layers)).write(arguments.tokenizer)


if __name__ == "__main__":
    main()
