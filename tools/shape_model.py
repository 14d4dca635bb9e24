#!/usr/bin/env python3
"""Writes a GGUF with the shape and quantisation mix of a Qwen3.5-family model or DFlash head, and random weights.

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

Q4_K, Q6_K, Q8_0, BF16, F32 = (gguf.GGMLQuantizationType[name] for name in ("Q4_K", "Q6_K", "Q8_0", "BF16", "F32"))
VOCAB, HEAD_DIM, STATE_DIM, KEY_HEADS = 248320, 256, 128, 16
EXPERTS_USED = 8
DFLASH_HEAD_DIM, DFLASH_WINDOW = 128, 2048
DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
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
    mtp: bool = False
    taps: tuple[int, ...] = ()  # of a DFlash head, the target's layers that it reads,
    block: int = 0  # its rows in a pass,
    dflash2: bool = False  # and whether it convolves and selects


SHAPES = {
    "27b": Shape(64, 5120, 17408, 24, 4, 48),
    "35b-a3b": Shape(40, 2048, 512, 16, 2, 32, experts=256),
    "0.8b": Shape(24, 1024, 3584, 8, 2, 16, low=BF16, high=BF16, tied=True),
    "27b-dflash": Shape(5, 5120, 17408, 32, 8, 0, low=Q8_0, high=Q8_0, taps=(1, 16, 31, 46, 61), block=16),
    "27b-dflash2": Shape(5, 5120, 17408, 32, 8, 0, taps=(5, 19, 33, 47, 61), block=8, dflash2=True),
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
    elif kind == Q8_0:
        blocks[:, :2] = np.array([sigma / 74], np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = np.array([sigma / 1370], np.float16).view(np.uint8)
    return blocks


class Model:
    """Lists the tensors, then streams them, so that memory stays small."""

    def __init__(self, path: Path, shape: Shape) -> None:
        self.path, self.shape = path, shape
        self.arch = "dflash" if shape.taps else "qwen35moe" if shape.experts else "qwen35"
        self.head_dim = DFLASH_HEAD_DIM if shape.taps else HEAD_DIM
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

    def add_sizes(self, sizes: dict[str, int]) -> None:
        for key, value in sizes.items():
            self.out.add_uint32(f"{self.arch}.{key}", value)

    def add_settings(self) -> None:
        s = self.shape
        settings = {
            "block_count": s.layers + s.mtp,
            "context_length": 262144,
            "vocab_size": VOCAB,
            "embedding_length": s.width,
            "attention.head_count": s.heads,
            "attention.head_count_kv": s.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
        }
        if s.experts:
            settings |= {"expert_count": s.experts, "expert_used_count": EXPERTS_USED}
            settings |= {"expert_feed_forward_length": s.ffn, "expert_shared_feed_forward_length": s.ffn}
        else:
            settings["feed_forward_length"] = s.ffn
        self.add_sizes(settings)
        self.out.add_float32(f"{self.arch}.rope.freq_base", 1e7)
        self.out.add_float32(f"{self.arch}.attention.layer_norm_rms_epsilon", 1e-6)

    def add_hybrid_settings(self) -> None:
        s = self.shape
        settings = {
            "rope.dimension_count": 64,
            "full_attention_interval": 4,
            "ssm.conv_kernel": 4,
            "ssm.state_size": STATE_DIM,
            "ssm.group_count": KEY_HEADS,
            "ssm.time_step_rank": s.value_heads,
            "ssm.inner_size": s.value_heads * STATE_DIM,
        }
        self.add_sizes(settings | ({"nextn_predict_layers": 1} if s.mtp else {}))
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
        s, dim = self.shape, self.head_dim
        self.matrix(at + "attn_q", s.low, (1 if s.taps else 2) * s.heads * dim, s.width)
        self.matrix(at + "attn_k", s.low, s.kv_heads * dim, s.width)
        self.matrix(at + "attn_v", sensitive, s.kv_heads * dim, s.width)
        self.matrix(at + "attn_output", s.low, s.width, s.heads * dim)
        self.filled(at + "attn_q_norm.weight", 1, dim)
        self.filled(at + "attn_k_norm.weight", 1, dim)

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
        self.filled(at + ("ffn_norm.weight" if s.taps else "post_attention_norm.weight"), 1, s.width)
        (self.add_attention if i % 4 == 3 or i == s.layers or s.taps else self.add_delta_net)(at, sensitive)
        if s.experts:
            self.matrix(at + "ffn_gate_inp", F32, s.experts, s.width)
            self.matrix(at + "ffn_gate_inp_shexp", F32, s.width)
            self.add_feed_forward(at, sensitive, "_exps", s.experts)
            self.add_feed_forward(at, sensitive, "_shexp")
        else:
            self.add_feed_forward(at, sensitive)

    def add_hybrid(self) -> None:
        s = self.shape
        self.add_hybrid_settings()
        self.matrix("token_embd", s.low, VOCAB, s.width)
        if not s.tied:
            self.matrix("output", s.high, VOCAB, s.width)
        if s.mtp:
            self.matrix(f"blk.{s.layers}.nextn.eh_proj", Q8_0, s.width, 2 * s.width)
            for name in "enorm", "hnorm", "shared_head_norm":
                self.filled(f"blk.{s.layers}.nextn.{name}.weight", 1, s.width)

    def add_dflash(self) -> None:
        s = self.shape
        self.add_sizes({"block_size": s.block, "attention.sliding_window": DFLASH_WINDOW})
        self.out.add_array("dflash.attention.sliding_window_pattern", [True] * (s.layers - 1) + [s.dflash2])
        self.out.add_array("dflash.target_layers", [layer + 1 for layer in s.taps])
        self.out.add_mask_token_id(VOCAB - 250)
        self.matrix("fc", s.low, s.width, len(s.taps) * s.width)
        self.filled("enc.output_norm.weight", 1, s.width)
        if not s.dflash2:
            return
        self.add_sizes(DFLASH2)
        self.out.add_causal_attention(False)
        rank, lags = DFLASH2["selector_rank"], DFLASH2["conv_kernel_size"]
        self.matrix("selector_hidden", s.low, rank, s.width)
        self.matrix("selector_predecessor", s.low, VOCAB, rank)
        self.matrix("selector_successor", s.low, VOCAB, rank)
        for at in (f"blk.{i}.{part}_conv" for i in range(s.layers) for part in ("attn", "ffn")):
            self.filled(at + "_base", 0.5, 2, lags, s.width)
            self.matrix(at + "_proj", s.low, 2 * lags * s.width // DFLASH2["conv_group_size"], s.width)

    def write(self, tokenizer: Path) -> None:
        s = self.shape
        self.add_settings()
        self.add_tokenizer(tokenizer)
        (self.add_dflash if s.taps else self.add_hybrid)()
        self.filled("output_norm.weight", 1, s.width)
        for i in range(s.layers + s.mtp):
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
    parser.add_argument("--mtp", action="store_true", help="give a model its MTP head")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    if shape.taps and arguments.mtp:
        parser.error("--mtp is for a model, and this is a head")
    shape = replace(shape, layers=arguments.layers or shape.layers, mtp=arguments.mtp)
    Model(arguments.out, shape).write(arguments.tokenizer)


if __name__ == "__main__":
    main()
