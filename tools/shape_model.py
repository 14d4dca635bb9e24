#!/usr/bin/env python3
"""Writes a GGUF with the shape and quantisation mix of a real model, DFlash head or vision encoder, and random weights.

For timing only: the arithmetic and the bytes moved are those of the real file, and the output is noise.
TOKENIZER is SmolLM2's tokenizer.json. It is padded to the real vocabulary size, so the file can be served real text.
Needs numpy and the gguf package.
"""

import argparse
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Q4_K, Q6_K, Q8_0, BF16, F32 = (gguf.GGMLQuantizationType[name] for name in ("Q4_K", "Q6_K", "Q8_0", "BF16", "F32"))
Q4_0, MXFP4 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.MXFP4
Q2_0 = 42  # newer than the gguf package
BLOCK_SIZES = {int(kind): sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items()} | {Q2_0: (64, 18)}
STATE_DIM, KEY_HEADS, DFLASH_WINDOW = 128, 16, 2048
DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
IMAGE_MARKUP = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
POOL_VALUES = 1 << 22
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    width: int
    ffn: int  # in a mixture, of each expert
    heads: int
    kv_heads: int
    head_dim: int = 256
    vocab: int = 248320
    context: int = 262144
    value_heads: int = 0
    experts: int = 0
    experts_used: int = 8
    low: Any = Q4_K  # the type of most matrices,
    high: Any = Q6_K  # and of the head and the sensitive ones
    tied: bool = False
    mtp: bool = False
    taps: tuple[int, ...] = ()  # of a DFlash head, the target's layers that it reads,
    block: int = 0  # its rows in a pass,
    dflash2: bool = False  # and whether it convolves and selects
    output_size: int = 0  # of a vision encoder: its model's width


DFLASH = Shape("dflash", 5, 5120, 17408, 32, 8, head_dim=128)
SHAPES = {
    "27b": Shape("qwen35", 64, 5120, 17408, 24, 4, value_heads=48),
    "35b-a3b": Shape("qwen35moe", 40, 2048, 512, 16, 2, value_heads=32, experts=256),
    "0.8b": Shape("qwen35", 24, 1024, 3584, 8, 2, value_heads=16, low=BF16, high=BF16, tied=True),
    "27b-dflash": replace(DFLASH, low=Q8_0, high=Q8_0, taps=(1, 16, 31, 46, 61), block=16),
    "27b-dflash2": replace(DFLASH, taps=(5, 19, 33, 47, 61), block=8, dflash2=True),
    "27b-mmproj": Shape("clip", 27, 1152, 4304, 16, 16, low=BF16, output_size=5120),
    "bonsai-27b": Shape("qwen35", 64, 5120, 17408, 24, 4, value_heads=48, low=Q2_0, high=Q2_0),
    "gemma4-26b-a4b": Shape("gemma4", 30, 2816, 704, 16, 2, 512, vocab=262144, experts=128, low=Q4_0),
    "gpt-oss-20b": Shape(
        "gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, 131072, experts=32, experts_used=4, low=MXFP4, high=Q8_0
    ),
}


@cache
def random_blocks(kind: Any, cols: int) -> Any:
    """Blocks whose values have a deviation near 1/sqrt(cols). An odd number, so that rows differ as they recur."""
    rng, sigma = np.random.default_rng(cols), cols**-0.5
    block_values, block_bytes = BLOCK_SIZES[kind]
    n_blocks = POOL_VALUES // block_values - 3
    if kind in (BF16, F32):
        values = rng.standard_normal((n_blocks, 1), dtype=np.float32) * np.float32(sigma)
        return values.view(np.uint8)[:, -block_bytes:].copy()
    blocks = rng.integers(0, 256, (n_blocks, block_bytes), dtype=np.uint8)
    if kind == Q4_K:
        blocks[:, :4] = np.array([sigma / 260, 7.5 * sigma / 260], np.float16).view(np.uint8)
    elif kind == Q6_K:
        blocks[:, -2:] = np.array([sigma / 1370], np.float16).view(np.uint8)
    elif kind == MXFP4:
        blocks[:, 0] = 127 + round(np.log2(sigma / 2.9))
    else:  # the scale's sign is random, so that the mean is 0
        code_deviation = {Q8_0: 74, Q4_0: 4.6, Q2_0: 1.2}[kind]
        scales = rng.choice([-sigma, sigma], (n_blocks, 1)) / code_deviation
        blocks[:, :2] = scales.astype(np.float16).view(np.uint8)
    return blocks


class Model(ABC):
    """Lists the tensors, then streams them, so that memory stays small."""

    def __init__(self, path: Path, shape: Shape) -> None:
        self.path, self.shape = path, shape
        self.arch = shape.arch
        self.out = gguf.GGUFWriter(path, self.arch)
        self.contents: list[tuple[Any, int]] = []  # blocks to repeat, and how many bytes that is to make

    def add(self, name: str, kind: Any, dims: tuple[int, ...], blocks: Any) -> None:
        block_values, block_bytes = BLOCK_SIZES[kind]
        n_bytes = int(np.prod(dims)) // block_values * block_bytes
        self.out.add_tensor_info(name, dims, np.dtype(np.float32), n_bytes, kind)
        self.contents.append((blocks, n_bytes))

    def matrix(self, name: str, kind: Any, *dims: int) -> None:
        self.add(name + ".weight", kind, dims, random_blocks(kind, dims[-1]))

    def filled(self, name: str, value: float, *dims: int) -> None:
        self.add(name, F32, dims, np.full(dims, value, np.float32))

    def linear(self, name: str, kind: Any, *dims: int) -> None:
        self.matrix(name, kind, *dims)
        self.filled(name + ".bias", 0, *dims[:-1])

    def add_sizes(self, sizes: dict[str, int]) -> None:
        for key, value in sizes.items():
            self.out.add_uint32(f"{self.arch}.{key}", value)

    def add_settings(self) -> None:
        s = self.shape
        settings = {
            "block_count": s.layers + s.mtp,
            "context_length": s.context,
            "vocab_size": s.vocab,
            "embedding_length": s.width,
            "attention.head_count": s.heads,
            "attention.key_length": s.head_dim,
            "attention.value_length": s.head_dim,
        }
        if s.experts:
            settings |= {"expert_count": s.experts, "expert_used_count": s.experts_used}
            settings["expert_feed_forward_length"] = s.ffn
        self.add_sizes(settings)
        self.out.add_layer_norm_rms_eps(1e-6)

    def add_tokenizer(self, path: Path) -> None:
        spec = json.loads(path.read_text(encoding="utf-8"))
        vocab = spec["model"]["vocab"] | {token["content"]: token["id"] for token in spec["added_tokens"]}
        markup = IMAGE_MARKUP if self.arch.startswith(("qwen35", "dflash")) else []
        control = {token["content"] for token in spec["added_tokens"]} | set(markup)
        tokens = sorted(vocab, key=vocab.get) + markup
        tokens += [f"[PAD{i}]" for i in range(len(tokens), self.shape.vocab)]
        self.out.add_tokenizer_model("gpt2")
        self.out.add_tokenizer_pre("smollm")
        self.out.add_token_list(tokens)
        self.out.add_token_types([gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens])
        self.out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]])
        self.out.add_bos_token_id(vocab["<|im_start|>"])
        self.out.add_eos_token_id(vocab["<|im_end|>"])
        self.out.add_add_bos_token(False)
        self.out.add_chat_template(CHAT_TEMPLATE)

    def add_feed_forward(self, name: str, size: int, kind: Any, down_kind: Any, *stack: int) -> None:
        self.matrix(name.format("gate"), kind, *stack, size, self.shape.width)
        self.matrix(name.format("up"), kind, *stack, size, self.shape.width)
        self.matrix(name.format("down"), down_kind, *stack, self.shape.width, size)

    @abstractmethod
    def add_top(self) -> None:
        """The family's own settings, and the tensors outside the layers."""

    @abstractmethod
    def add_layer(self, i: int) -> None: ...

    def write(self, tokenizer: Path) -> None:
        s = self.shape
        self.add_settings()
        self.add_tokenizer(tokenizer)
        self.add_top()
        self.filled("output_norm.weight", 1, s.width)
        for i in range(s.layers + s.mtp):
            self.add_layer(i)
        self.stream()

    def stream(self) -> None:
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


class Qwen(Model):
    """Qwen3.5 and its relatives, and their DFlash heads."""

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

    def add_attention(self, at: str, sensitive: Any) -> None:
        s, dim = self.shape, self.shape.head_dim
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
            self.add_feed_forward(at + "ffn_{}_exps", s.ffn, s.low, sensitive, s.experts)
            self.add_feed_forward(at + "ffn_{}_shexp", s.ffn, s.low, sensitive)
        else:
            self.add_feed_forward(at + "ffn_{}", s.ffn, s.low, sensitive)

    def add_hybrid(self) -> None:
        s = self.shape
        self.add_hybrid_settings()
        self.matrix("token_embd", s.low, s.vocab, s.width)
        if not s.tied:
            self.matrix("output", s.high, s.vocab, s.width)
        if s.mtp:
            self.matrix(f"blk.{s.layers}.nextn.eh_proj", Q8_0, s.width, 2 * s.width)
            for name in "enorm", "hnorm", "shared_head_norm":
                self.filled(f"blk.{s.layers}.nextn.{name}.weight", 1, s.width)

    def add_dflash(self) -> None:
        s = self.shape
        self.add_sizes({"block_size": s.block, "attention.sliding_window": DFLASH_WINDOW})
        self.out.add_array("dflash.attention.sliding_window_pattern", [True] * (s.layers - 1) + [s.dflash2])
        self.out.add_array("dflash.target_layers", [layer + 1 for layer in s.taps])
        self.out.add_mask_token_id(s.vocab - 250)
        self.matrix("fc", s.low, s.width, len(s.taps) * s.width)
        self.filled("enc.output_norm.weight", 1, s.width)
        if not s.dflash2:
            return
        self.add_sizes(DFLASH2)
        self.out.add_causal_attention(False)
        rank, lags = DFLASH2["selector_rank"], DFLASH2["conv_kernel_size"]
        self.matrix("selector_hidden", s.low, rank, s.width)
        self.matrix("selector_predecessor", s.low, s.vocab, rank)
        self.matrix("selector_successor", s.low, s.vocab, rank)
        for at in (f"blk.{i}.{part}_conv" for i in range(s.layers) for part in ("attn", "ffn")):
            self.filled(at + "_base", 0.5, 2, lags, s.width)
            self.matrix(at + "_proj", s.low, 2 * lags * s.width // DFLASH2["conv_group_size"], s.width)

    def add_top(self) -> None:
        s = self.shape
        ffn_key = "expert_shared_feed_forward_length" if s.experts else "feed_forward_length"
        self.add_sizes({"attention.head_count_kv": s.kv_heads, ffn_key: s.ffn})
        self.out.add_rope_freq_base(1e7)
        (self.add_dflash if s.taps else self.add_hybrid)()


class Gemma4(Model):
    """The sliding layers have four times the KV heads of the full ones, at half the size."""

    def slides(self, i: int) -> bool:
        return (i + 1) % min(self.shape.layers, 6) != 0

    def kv_heads(self, i: int) -> int:
        return self.shape.kv_heads * (4 if self.slides(i) else 1)

    def add_top(self) -> None:
        s = self.shape
        swa_keys = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
        self.add_sizes(dict.fromkeys(swa_keys, s.head_dim // 2))
        self.add_sizes({"feed_forward_length": 3 * s.ffn, "rope.dimension_count": s.head_dim})
        self.add_sizes({"attention.sliding_window": 1024, "embedding_length_per_layer_input": 0})
        self.out.add_array("gemma4.attention.sliding_window_pattern", [self.slides(i) for i in range(s.layers)])
        self.out.add_head_count_kv([self.kv_heads(i) for i in range(s.layers)])
        self.out.add_rope_freq_base(1e6)
        self.out.add_float32("gemma4.rope.freq_base_swa", 1e4)
        self.out.add_final_logit_softcapping(30)
        divisors = np.where(np.arange(s.head_dim // 2) < s.head_dim // 8, 1, 1e30).astype(np.float32)
        self.add("rope_freqs.weight", F32, divisors.shape, divisors)
        self.matrix("token_embd", s.high, s.vocab, s.width)

    def add_layer(self, i: int) -> None:
        s, at = self.shape, f"blk.{i}."
        dim = s.head_dim // 2 if self.slides(i) else s.head_dim
        self.matrix(at + "attn_q", s.low, s.heads * dim, s.width)
        for name in "kv" if self.slides(i) else "k":
            self.matrix(at + "attn_" + name, s.low, self.kv_heads(i) * dim, s.width)
        self.matrix(at + "attn_output", s.low, s.width, s.heads * dim)
        self.filled(at + "attn_q_norm.weight", dim**-0.5, dim)
        self.filled(at + "attn_k_norm.weight", 1, dim)
        self.add_feed_forward(at + "ffn_{}", 3 * s.ffn, s.low, s.low)
        self.matrix(at + "ffn_gate_inp", F32, s.experts, s.width)
        self.matrix(at + "ffn_gate_up_exps", s.low, s.experts, 2 * s.ffn, s.width)
        self.matrix(at + "ffn_down_exps", s.low, s.experts, s.width, s.ffn)
        self.filled(at + "ffn_gate_inp.scale", s.width**0.5, s.width)
        self.filled(at + "ffn_down_exps.scale", 1, s.experts)
        self.filled(at + "layer_output_scale.weight", 1, 1)
        for name in "attn_norm", "ffn_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "post_ffw_norm":
            self.filled(f"{at}{name}.weight", 1, s.width)
        # Random attention gives all tokens much the same output. At full size that would send them to the same experts.
        self.filled(at + "post_attention_norm.weight", 0.05, s.width)


class GptOss(Model):
    def add_top(self) -> None:
        s = self.shape
        self.add_sizes({"attention.head_count_kv": s.kv_heads, "attention.sliding_window": 128})
        self.add_sizes({"feed_forward_length": s.ffn, "rope.scaling.original_context_length": 4096})
        self.out.add_rope_freq_base(1.5e5)
        self.out.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        self.out.add_rope_scaling_factor(32)
        self.add("token_embd.weight", s.high, (s.vocab, s.width), random_blocks(s.high, 1))
        self.matrix("output", s.high, s.vocab, s.width)

    def add_layer(self, i: int) -> None:
        s, at = self.shape, f"blk.{i}."
        for name, heads in ("q", s.heads), ("k", s.kv_heads), ("v", s.kv_heads):
            self.linear(at + "attn_" + name, s.high, heads * s.head_dim, s.width)
        self.linear(at + "attn_output", s.high, s.width, s.heads * s.head_dim)
        self.filled(at + "attn_sinks.weight", 1, s.heads)
        self.linear(at + "ffn_gate_inp", F32, s.experts, s.width)
        self.linear(at + "ffn_gate_exps", s.low, s.experts, s.ffn, s.width)
        self.linear(at + "ffn_up_exps", s.low, s.experts, s.ffn, s.width)
        self.linear(at + "ffn_down_exps", s.low, s.experts, s.width, s.ffn)
        self.filled(at + "attn_norm.weight", 0.3, s.width)  # as in Gemma4, to keep the tokens apart
        self.filled(at + "post_attention_norm.weight", 1, s.width)


class VisionEncoder(Model):
    """The mmproj file of Qwen3.5 and its relatives."""

    def layer_norm(self, name: str) -> None:
        self.filled(name + ".weight", 1, self.shape.width)
        self.filled(name + ".bias", 0, self.shape.width)

    def add_top(self) -> None:
        s, patch_values = self.shape, 3 * 16 * 16
        sizes = {"block_count": s.layers, "embedding_length": s.width, "feed_forward_length": s.ffn}
        sizes |= {"attention.head_count": s.heads, "projection_dim": s.output_size}
        sizes |= {"patch_size": 16, "spatial_merge_size": 2, "image_size": 48 * 16}
        self.add_sizes({f"vision.{key}": value for key, value in sizes.items()})
        self.out.add_string("clip.projector_type", "qwen3vl_merger")
        self.out.add_bool("clip.has_vision_encoder", True)
        self.out.add_bool("clip.use_gelu", True)
        self.out.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
        for key in "image_mean", "image_std":
            self.out.add_array(f"clip.vision.{key}", [0.5] * 3)
        for frame in "", ".1":
            self.add("v.patch_embd.weight" + frame, F32, (s.width, 3, 16, 16), random_blocks(F32, patch_values))
        self.filled("v.patch_embd.bias", 0, s.width)
        self.matrix("v.position_embd", F32, 48 * 48, s.width)
        self.layer_norm("v.post_ln")
        self.linear("mm.0", s.low, 4 * s.width, 4 * s.width)
        self.linear("mm.2", s.low, s.output_size, 4 * s.width)

    def add_layer(self, i: int) -> None:
        s, at = self.shape, f"v.blk.{i}."
        self.layer_norm(at + "ln1")
        self.layer_norm(at + "ln2")
        self.linear(at + "attn_qkv", s.low, 3 * s.width, s.width)
        self.linear(at + "attn_out", s.low, s.width, s.width)
        self.linear(at + "ffn_up", s.low, s.ffn, s.width)
        self.linear(at + "ffn_down", s.low, s.width, s.ffn)

    def write(self, tokenizer: Path) -> None:
        self.add_top()
        for i in range(self.shape.layers):
            self.add_layer(i)
        self.stream()


def write_model(path: Path, shape: Shape, tokenizer: Path) -> None:
    families: dict[str, Callable[[Path, Shape], Model]] = {"gemma4": Gemma4, "gpt-oss": GptOss, "clip": VisionEncoder}
    families.get(shape.arch, Qwen)(path, shape).write(tokenizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("tokenizer", type=Path, metavar="TOKENIZER")
    parser.add_argument("out", type=Path, metavar="OUT.gguf")
    parser.add_argument(
        "--layers", type=int, help="write only so many layers: at least 4, and for Gemma 2 to 6 or a multiple of 6"
    )
    parser.add_argument("--mtp", action="store_true", help="give a model its MTP head")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    if arguments.mtp and not shape.value_heads:
        parser.error(f"{arguments.shape} has no MTP head")
    shape = replace(shape, layers=arguments.layers or shape.layers, mtp=arguments.mtp)
    write_model(arguments.out, shape, arguments.tokenizer)


if __name__ == "__main__":
    main()
