"""A small random model that can see, which tiny_models.py writes beside the others, and its mmproj GGUF."""

import math
import shutil

import gguf
import numpy as np
from model_tools import finish_gguf
from tiny_models import CONFIGS, TEMPLATE, Weights, make_tokenizer, write_json, write_safetensors

MARKUP = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
MIN_TOKENS = 4

# The real encoders' size of head, and an FFN whose width is no multiple of a block.
TOWER = {
    "depth": 2,
    "hidden_size": 144,
    "num_heads": 2,
    "intermediate_size": 100,
    "hidden_act": "gelu_pytorch_tanh",
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 49,
}
PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": MIN_TOKENS * 32 * 32, "longest_edge": 1 << 24},
    "patch_size": 16,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5, 0.45, 0.4],
    "image_std": [0.5, 0.3, 0.4],
}
GGUF_NAMES = {
    "blocks.": "v.blk.",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
}


def tower_weights(output_size, seed):
    weights, width = Weights(TOWER | {"model_type": "tower"}, seed), TOWER["hidden_size"]

    def layer_norm(name):
        weights.norm(name, width)
        weights.normal(name + ".bias", width, 0.2)

    weights.normal("patch_embed.proj.weight", (width, 3, 2, 16, 16), 0.03)
    weights.normal("patch_embed.proj.bias", width, 0.3)
    weights.normal("pos_embed.weight", (TOWER["num_position_embeddings"], width), 0.7)
    for at in (f"blocks.{i}" for i in range(TOWER["depth"])):
        layer_norm(f"{at}.norm1")
        layer_norm(f"{at}.norm2")
        weights.linear(f"{at}.attn.qkv", 3 * width, width, bias=True)
        weights[f"{at}.attn.qkv.weight"] *= 1.5  # so that attention is sharp enough for positions to matter
        weights.linear(f"{at}.attn.proj", width, width, bias=True)
        weights.linear(f"{at}.mlp.linear_fc1", TOWER["intermediate_size"], width, bias=True)
        weights.linear(f"{at}.mlp.linear_fc2", width, TOWER["intermediate_size"], bias=True)
    layer_norm("merger.norm")
    weights.linear("merger.linear_fc1", 4 * width, 4 * width, bias=True)
    weights.linear("merger.linear_fc2", output_size, 4 * width, bias=True)
    return weights


def write_mmproj(path, tower, kind=gguf.GGMLQuantizationType.F32):
    """As llama.cpp's converter does: the matrices have type `kind` where their rows allow it, and else F16."""
    out = gguf.GGUFWriter(path, "clip")
    out.add_bool("clip.has_vision_encoder", True)
    out.add_bool("clip.use_gelu", True)
    out.add_string("clip.projector_type", "qwen3vl_merger")
    sizes = {
        "block_count": TOWER["depth"],
        "embedding_length": TOWER["hidden_size"],
        "feed_forward_length": TOWER["intermediate_size"],
        "attention.head_count": TOWER["num_heads"],
        "patch_size": 16,
        "spatial_merge_size": 2,
        "image_size": math.isqrt(len(tower["pos_embed.weight"])) * 16,
        "projection_dim": len(tower["merger.linear_fc2.bias"]),
    }
    for key, value in sizes.items():
        out.add_uint32(f"clip.vision.{key}", value)
    out.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in "image_mean", "image_std":
        out.add_array(f"clip.vision.{key}", PROCESSOR[key])
    for name, values in tower.items():
        for old, new in GGUF_NAMES.items():
            name = name.replace(old, new)
        if values.ndim == 5:
            out.add_tensor(name, np.ascontiguousarray(values[:, :, 0]))
            out.add_tensor(name + ".1", np.ascontiguousarray(values[:, :, 1]))
        elif values.ndim == 2 and "position" not in name:
            own = kind if values.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] == 0 else gguf.GGMLQuantizationType.F16
            out.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
        else:
            out.add_tensor(name, values)
    finish_gguf(out)
    return path


def write_seeing_model(folder, family="qwen35", sections=(3, 3, 2)):
    """The mmproj goes beside the folder, under the same name."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    tokenizer = make_tokenizer(family)
    tokenizer.add_special_tokens(MARKUP)
    tokenizer.save(str(folder / "tokenizer.json"))
    text = CONFIGS[family] | {"bos_token_id": None, "eos_token_id": tokenizer.token_to_id("<|endoftext|>")}
    text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": sections, "mrope_interleaved": True}
    tower = tower_weights(text["hidden_size"], 301)
    tensors = Weights(text, 300).model("model.language_model") | {f"model.visual.{k}": v for k, v in tower.items()}
    write_safetensors(folder / "model.safetensors", tensors, "F32")

    keys = "vision_start_token_id", "image_token_id", "vision_end_token_id"
    config = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text}
    config["vision_config"] = TOWER | {"out_hidden_size": text["hidden_size"]}
    write_json(folder / "config.json", config | dict(zip(keys, map(tokenizer.token_to_id, MARKUP), strict=True)))
    write_json(folder / "preprocessor_config.json", PROCESSOR)
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    write_json(folder / "tokenizer_config.json", tokenizer_config | {"chat_template": TEMPLATE})
    write_mmproj(folder.with_name(folder.name + "-mmproj.gguf"), tower)
    return folder
