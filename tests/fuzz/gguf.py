"""Seeds: a GGUF of each architecture, weight type and role, Ollama's forms, a rotated one, and one in parts."""

import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from model_seeds import (
    ARCHITECTURES,
    BPE,
    CONVERT,
    EMBED,
    QUANTISE,
    RAW,
    SEE,
    TEMPLATE,
    bert,
    head_config,
    head_shapes,
    model_config,
    model_shapes,
    tiny_models,
    tiny_vision,
    tower,
    write_folder,
    write_seed,
)

# isort: split
import gguf
from head_tools import DIALECTS, LLAMA_CPP_NAMES, dflash_keys
from test_ollama import BLOBS, fields_of

WHOLE, FIRST_PART, SECOND_PART, HEAD = range(4)
F32, F16 = 0, 1
WEIGHT_TYPES = 2, 8, 12, 19, 29, 30, 34, 35, 39, 40, 41, 42, 43, 142, 143
KINDS = {int: (5, "<i"), float: (6, "<f"), bool: (7, "<?"), str: (8, None)}


def item(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    return struct.pack(KINDS[type(value)][1], value)


def typed(value):
    if isinstance(value, list):
        return struct.pack("<IIQ", 9, KINDS[type(value[0])][0], len(value)) + b"".join(map(item, value))
    return struct.pack("<I", KINDS[type(value)][0]) + item(value)


def header(keys, shapes, types=None):
    """Every tensor begins at 0, so that a change to one leaves the others good."""
    out = b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(keys))
    out += b"".join(item(key) + typed(value) for key, value in keys.items())
    for name, shape in shapes.items():
        kind = (types or {}).get(name, F16 if len(shape) > 1 and shape[-1] % 32 == 0 else F32)
        out += item(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, 0)
    return out


def renamed(shapes, *tables):
    for table in tables:
        for old, new in table.items():
            shapes = {name.replace(old, new): shape for name, shape in shapes.items()}
    return shapes


def read(path):
    keys = {key: value for key, value in fields_of(path).items() if not key.startswith("GGUF.")}
    return keys, {tensor.name: tuple(map(int, tensor.shape[::-1])) for tensor in gguf.GGUFReader(path).tensors}


def model(name, **settings):
    """The keys and shapes that `riffle convert` writes."""
    config = model_config(name) | settings
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), config, model_shapes(config), BPE)
        path = Path(folder, "out.gguf")
        command = [Path(sys.argv[2]).parent / "riffle", "convert", folder, path, "--type", "f16"]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        assert done.returncode == 0, done.stderr
        return read(path)


for name in ARCHITECTURES:
    keys, shapes = model(name)
    write_seed(name, QUANTISE * (name == "qwen2"), {WHOLE: header(keys, shapes)})
    if name in BLOBS:
        changes, names, extras = BLOBS[name](keys)
        keys = {key: value for key, value in (keys | changes).items() if value is not None}
        keys |= {"qwen35.attention.head_count_kv": [0, 1, 0]} if name == "qwen35" else {}
        write_seed(f"ollama-{name}", 0, {WHOLE: header(keys, renamed(shapes, names) | dict.fromkeys(extras, (32,)))})

keys, shapes = model("qwen3", intermediate_size=256)
for kind in WEIGHT_TYPES:
    scale = {"blk.0.ffn_down.scale": (1,)} if kind in (40, 43) else {}
    write_seed(f"type-{kind}", 0, {WHOLE: header(keys, shapes | scale, {"blk.0.ffn_down.weight": kind})})
rotation = {"version": 1, "block_size": 32, "transform": "normalized-sylvester-walsh-hadamard"}
rotation |= {"axis": "input-last-dimension", "sign_mode": "explicit", "sign_widths": [32], "sign_values": [1, -1] * 16}
rotation |= {"weight_names": ["blk.0.attn_output.weight"], "inverse_weight_names": ["token_embd.weight"]}
write_seed("rotated", 0, {WHOLE: header(keys | {f"prism.hadamard.{k}": v for k, v in rotation.items()}, shapes)})

keys, shapes = model("llama")
for name, arch in zip(tiny_models.HEADS, DIALECTS, strict=True):
    config = head_config(name)
    head = renamed(head_shapes(config), LLAMA_CPP_NAMES, DIALECTS[arch])
    head["output_norm.weight"] = head.pop("norm.weight")
    head_keys = {"general.architecture": arch} | dflash_keys(config, arch)
    write_seed(name, 0, {WHOLE: header(keys, shapes), HEAD: header(head_keys, head)})

more = {"general.name": "m", "general.alignment": 8, "tokenizer.chat_template": TEMPLATE}
more |= {"tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 4, "tokenizer.ggml.add_bos_token": True}
write_seed("converted", CONVERT, {WHOLE: header(keys | more, shapes | {"rope_freqs.weight": (8,)})})
write_seed("raw", RAW, {WHOLE: header(keys, {"token_embd.weight": (2, 2)}) + bytes(64)})
last = dict([shapes.popitem()])
write_seed("parts", 0, {FIRST_PART: header(keys | {"split.count": 2}, shapes), SECOND_PART: header({}, last)})

keys, shapes = model("qwen35")
write_seed("converted-hybrid", CONVERT | QUANTISE, {WHOLE: header(keys, shapes)})
mtp = {name: shapes.pop(name) for name in list(shapes) if name.startswith("blk.2")}
write_seed("mtp-beside", 0, {WHOLE: header(keys, shapes), HEAD: header({}, mtp | {"output_norm.weight": (32,)})})

with tempfile.TemporaryDirectory() as folder:
    write_seed("mmproj", SEE, {WHOLE: header(*read(tiny_vision.write_mmproj(Path(folder, "a.gguf"), tower()[1])))})

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 1)
shapes = {names.get_name(name.removeprefix("bert."), (".weight", ".bias")): shape for name, shape in bert()[1].items()}
shapes.pop(None, None)
keys = {"block_count": 1, "embedding_length": 32, "feed_forward_length": 32, "attention.head_count": 2}
keys |= {"attention.layer_norm_epsilon": 1e-12, "pooling_type": 1}
keys = {"general.architecture": "bert"} | {f"bert.{key}": value for key, value in keys.items()}
VOCABULARIES = {
    "bert": {"tokens": ["[UNK]", "[CLS]", "[SEP]", "▁a"]},
    "t5": {"tokens": ["<s>", "a", "</s>", "<unk>"], "scores": [0.0] * 4, "token_type": [3, 1, 3, 2]},
}
for name, vocab in VOCABULARIES.items():
    own = {f"tokenizer.ggml.{key}": value for key, value in (vocab | {"model": name}).items()}
    write_seed(f"embedder-{name}", EMBED, {WHOLE: header(keys | own, shapes)})
keys, shapes = model("qwen3")
write_seed("embedder-decoder", EMBED, {WHOLE: header(keys | {"tokenizer.ggml.add_eos_token": True}, shapes)})
