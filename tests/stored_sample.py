"""The model that tests/data/stored-1 was made from, and how: stored_sample.py BUILD OUT_DIR

That folder is what release 0.1.0 wrote, and is never made again. A new version of a format gets a new folder.
Nothing here may change either: the weights come from a hash, so that they are the same bytes with any library.
"""

import hashlib
import json
import math
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from serving import serve

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
CONFIG = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "vocab_size": 257,
    "eos_token_id": 256,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}
SQUARE = 32, 32
EVERY_LAYER = {"input_layernorm.weight": [32], "post_attention_layernorm.weight": [32]}
EVERY_LAYER |= {f"mlp.{name}_proj.weight": SQUARE for name in ("gate", "up", "down")}
ATTENTION = {"q_proj": (64, 32), "k_proj": SQUARE, "v_proj": SQUARE, "o_proj": SQUARE, "q_norm": [32], "k_norm": [32]}
DELTA_NET = {"in_proj_qkv": (96, 32), "in_proj_z": SQUARE, "in_proj_a": (1, 32), "in_proj_b": (1, 32), "norm": [32]}
DELTA_NET |= {"out_proj": SQUARE, "conv1d": (96, 1, 4)}
MIXERS = {
    "full_attention": {f"self_attn.{name}.weight": shape for name, shape in ATTENTION.items()},
    "linear_attention": {f"linear_attn.{name}.weight": shape for name, shape in DELTA_NET.items()}
    | {"linear_attn.A_log": [1], "linear_attn.dt_bias": [1]},
}

SETTINGS = "--device", "cpu", "--threads", 1, "--reranker", "none", "--context", 2048, "--cache-type-v", "q8_0"
PROMPT = list(hashlib.shake_128(b"prompt").digest(141))
NOTES = "\n\n".join(f"Ledger {n} was filed in {1800 + n}. It is on shelf {n}." for n in range(24))
QUESTION = "When was ledger 7 filed?"
FEATURES = "words_unit words_passage drafter_unit drafter_passage reranker_passage brevity lead neighbour link"


def weights_for(name, n):
    """Small whole numbers over a power of two, which any machine gets exactly. The decay is slow, so states matter."""
    mean = -4 if name.endswith("A_log") else 1 if name.endswith("linear_attn.norm.weight") else 0
    return [mean + (byte - 128) / 256 for byte in hashlib.shake_128(name.encode()).digest(n)]


def write_weights(path):
    shapes = {"model.embed_tokens.weight": (257, 32), "model.norm.weight": [32]}
    for i, kind in enumerate(CONFIG["layer_types"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in (EVERY_LAYER | MIXERS[kind]).items()}
    write_tensors(path, shapes)


def write_tensors(path, shapes):
    header, data = {}, b""
    for name, shape in shapes.items():
        n = math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + 4 * n]}
        data += struct.pack(f"<{n}f", *weights_for(name, n))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def byte_tokenizer():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocab = {chr(byte if byte in visible else 256 + hidden.index(byte)): byte for byte in range(256)}
    bytes_only = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    return {
        "added_tokens": [{"id": 256, "content": "<|end|>", "special": True}],
        "pre_tokenizer": bytes_only,
        "decoder": bytes_only,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def write_model(folder, **changes):
    folder.mkdir(parents=True)
    write_weights(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>", "chat_template": TEMPLATE}))
    return folder


def continue_prompt(server):
    """The report, and the log probabilities of the likeliest next tokens."""
    reply = server.complete(PROMPT, max_tokens=1, logprobs=5)
    return reply["riffle"], sorted(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())


def ask_about_notes(server):
    return server.chat(f"{NOTES}\n\n{QUESTION}", max_tokens=1, riffle={"compress": "on", "keep": 0.2})["riffle"]


def edit_record(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes) + "\n")


def make_sample(build, out, work):
    def run(*words, **more):
        command = [build / "riffle", *map(str, words)]
        return subprocess.run(command, cwd=work, check=True, stdout=subprocess.PIPE, text=True, **more).stdout

    model, cache = write_model(work / "model"), work / "cache"
    run("tune", "--model", "model", "--drafter", "./model", *SETTINGS, "--cache-dir", "cache", "--speculate", "off")
    with serve(build, model, *SETTINGS, "--cache-dir", cache) as server:
        _, logprobs = continue_prompt(server)
    with serve(build, model, *SETTINGS, "--cache-dir", work / "other") as server:
        report = ask_about_notes(server)
    shutil.copytree(work / "other/prompts/conversations", cache / "prompts/conversations")
    for path in cache.glob("prompts/states/*-141"):
        path.unlink()

    # A random model fails the self-test, and only a pass is meant to outlast its release.
    edit_record(next(cache.glob("checked/*")), failures="")
    tuned = shutil.copy(next(cache.glob("scoring/*")), cache / "scoring" / f"{0:016x}.json")
    edit_record(tuned, heads=[], weights=dict.fromkeys(FEATURES.split(), 0) | {"lead": 9})

    shutil.copytree(cache, out / "cache")
    flags = "--drafter", "none", "--reranker", "none", "--cache-dir", "other", "--keep", 0.2
    run("compress", *flags, "--trace", out / "trace.jsonl", QUESTION, input=NOTES)
    facts = {"logprobs": logprobs, "served_tokens": report["prefilled_tokens"]}
    (out / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make_sample(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), Path(folder))
