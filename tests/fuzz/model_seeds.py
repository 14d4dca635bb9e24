"""What the seeds of model files share: the tiny models, shrunk until their headers are a few kilobytes."""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parent.parent)  # in place of this folder, whose names would hide packages
import numpy as np  # noqa: E402
import tiny_models  # noqa: E402
import tiny_vision  # noqa: E402

RAW, QUANTISE, EMBED, SEE, CONVERT = 1, 2, 4, 8, 0xF0
TOKENS = ["a", "b", "ab", "Ġ", "<|im_end|>", "<think>"]
TEMPLATE = "{{ messages[0].content }}"
ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen35", "qwen35moe", "qwen3moe", "smollm3-yarn", "granite", "gemma3"]
ARCHITECTURES += ["gemma4", "gemma4-moe", "gemma4-e", "gpt-oss", "mistral3", "muse-glimmer", "granitemoe"]
BPE = {
    "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(TOKENS[:4])}, "merges": ["a b"]},
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
    "decoder": {"type": "ByteLevel"},
    "added_tokens": [{"id": i, "content": TOKENS[i], "special": i == 4} for i in (4, 5)],
}
tiny_models.N_VOCAB = 8
SMALL = {"vocab_size": 8, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


# These replace a setting only in a config that has it.
SMALLER = {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 1, "top_k_experts": 1}
SMALLER |= {"shared_expert_intermediate_size": 32, "moe_intermediate_size": 32, "global_head_dim": 32}
SMALLER |= {
    "no_rope_layers": None,
    "per_layer_config": {"1": {"head_dim": 32, "num_key_value_heads": 1}},
    "query_pre_attn_scalar": 16,
}
SMALLER |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 8}


def model_config(name):
    config = tiny_models.CONFIGS[name] | SMALL | {"num_hidden_layers": 1, "intermediate_size": 32}
    config |= {key: value for key, value in SMALLER.items() if key in config}
    if "linear_num_key_heads" in config:
        config |= tiny_models.hybrid(2, 2, 0.5) | {"num_hidden_layers": 2, "linear_num_value_heads": 4}
        config |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    elif "layer_types" in config or name == "gemma3":
        kinds = ["sliding_attention", "full_attention"] * (1 + ("num_kv_shared_layers" in config))
        config |= {"num_hidden_layers": len(kinds), "layer_types": kinds}
        config |= {"num_key_value_heads": 2} if name == "gemma4-e" else {}
    return config


def head_config(name):
    config = tiny_models.HEADS[name] | SMALL | {"num_hidden_layers": 1, "intermediate_size": 32, "num_target_layers": 1}
    settings = config["dflash_config"] | {"target_layer_ids": [0], "mask_token_id": 7}
    settings |= {"selector_top_k": 4} if "selector_top_k" in settings else {}
    return config | {"layer_types": config["layer_types"][:1], "dflash_config": settings}


def model_shapes(config):
    return {name: values.shape for name, values in tiny_models.weights_for(config, 0).model("model").items()}


def head_shapes(config):
    return {name: values.shape for name, values in tiny_models.Weights(config, 0).dflash().items()}


def bert():
    """A cross-encoder's config, shapes and tokenizer."""
    config = {"model_type": "bert", "hidden_act": "gelu", "id2label": {"0": ""}, "layer_norm_eps": 1e-12}
    config |= {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config |= {"vocab_size": 4, "max_position_embeddings": 16, "type_vocab_size": 2}
    tables = {"word": 4, "position": 16, "token_type": 2}
    shapes = {f"bert.embeddings.{name}_embeddings.weight": [rows, 32] for name, rows in tables.items()}
    layer = ["attention.self.query", "attention.self.key", "attention.self.value", "intermediate.dense"]
    layer += [f"{at}output.{name}" for at in ("attention.", "") for name in ("dense", "LayerNorm")]
    for name in ["embeddings.LayerNorm", "pooler.dense", *(f"encoder.layer.0.{name}" for name in layer)]:
        shapes |= {f"bert.{name}.weight": [32] if "Norm" in name else [32, 32], f"bert.{name}.bias": [32]}
    shapes |= {"classifier.weight": [1, 32], "classifier.bias": [1]}
    vocab = {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "##a": 3}
    model = {"continuing_subword_prefix": "##", "unk_token": "[UNK]", "vocab": vocab}
    tokenizer = {"model": model, "normalizer": {"type": "BertNormalizer"}}
    return config, shapes, tokenizer


def tower():
    """A vision encoder's config and tensors, for the tiny model that can see."""
    tiny_vision.TOWER |= {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_position_embeddings": 4}
    width = tiny_models.CONFIGS["qwen35"]["hidden_size"]
    return tiny_vision.TOWER | {"out_hidden_size": width}, tiny_vision.tower_weights(width, 0)


def write_folder(folder, config, shapes, tokenizer):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: np.full(shape, 0.1) for name, shape in shapes.items()}
    tiny_models.write_safetensors(folder / "model.safetensors", tensors, "F32")
    tiny_models.write_json(folder / "config.json", config)
    tiny_models.write_json(folder / "tokenizer.json", tokenizer)


def write_seed(name, options, files):
    """`files` are by their place in the target's list of names."""
    parts = [b"\n@@" + bytes([ord("0") + which]) + content for which, content in files.items()]
    (Path(sys.argv[1]) / name).write_bytes(bytes([options]) + b"".join(parts))
