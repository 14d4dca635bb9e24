"""How tests/data/stored-2 was made: stored_sample_2.py BUILD OUT_DIR

That folder has what release 0.2.0 wrote and 0.1.0 could not, and is never made again: the pages of sliding layers, the
prompts of API keys and salts, the hash of a model's weights, a log's summary, an upstream's rates and a trace.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from mock_upstream import Upstream, front
from serving import serve
from stored_sample import NOTES, PROMPT, QUESTION, SETTINGS, SQUARE, write_model, write_tensors

CONFIG = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "hidden_activation": "gelu_pytorch_tanh",
    "vocab_size": 257,
    "eos_token_id": 256,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_theta": 1e4,
    "rope_local_base_freq": 300.0,
}
NORMS = "input_layernorm post_attention_layernorm pre_feedforward_layernorm post_feedforward_layernorm"
LAYER = dict.fromkeys([*NORMS.split(), "self_attn.q_norm", "self_attn.k_norm"], (32,))
LAYER |= {f"self_attn.{name}_proj": SQUARE for name in "qkvo"}
LAYER |= {f"mlp.{name}_proj": SQUARE for name in ("gate", "up", "down")}

HEIR, OTHER, SALT = "the key that inherits", "another key", "pepper"
LOG = "\n".join(f"09:00:{n % 60:02} INFO job {10000 + 7 * n} finished" for n in range(200))
LOG = LOG.replace("INFO job 10700 finished", "linker: No space left on device")


def write_sliding_model(folder):
    write_model(folder)
    shapes = {"model.embed_tokens.weight": (257, 32), "model.norm.weight": (32,)}
    shapes |= {f"model.layers.{i}.{name}.weight": shape for i in range(2) for name, shape in LAYER.items()}
    write_tensors(folder / "model.safetensors", shapes)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def post(server, key, path, **body):
    return server.request(path, {"temperature": 0, "max_tokens": 1} | body, {"x-api-key": key}).json


def continue_prompt(server, key, **fields):
    """How many tokens were cached, and the log probabilities of the likeliest next ones."""
    reply = post(server, key, "/v1/completions", prompt=PROMPT, logprobs=5, **fields)
    return reply["riffle"]["cached_tokens"], sorted(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())


def ask_about_log(server, key):
    messages = [{"role": "user", "content": f"{LOG}\n\nWhy did the job fail?"}]
    return post(server, key, "/v1/chat/completions", messages=messages)["riffle"]


def ask_upstream(server, place):
    """Whether riffle compresses this depends on the rate that it knows of the upstream."""
    filler = f"Nothing of note happened near the {place} on that day.\n\n" * 400
    return server.chat(f"{filler}The ledger was filed in March.\n\n{filler}When was the ledger filed?")["riffle"][
        "path"
    ]


def make_sample(build, out, work):
    model, cache = write_sliding_model(work / "model"), work / "cache"
    keys = "--api-key", HEIR, "--api-key", OTHER
    with serve(build, model, *SETTINGS, "--cache-dir", cache) as server:
        _, logprobs = continue_prompt(server, "")
    with serve(build, model, *SETTINGS, *keys, "--cache-dir", cache) as server:
        continue_prompt(server, OTHER, cache_salt=SALT)
    with serve(build, model, *SETTINGS, *keys, "--cache-dir", work / "other") as server:
        report = ask_about_log(server, OTHER)
    shutil.copytree(work / "other/prompts/conversations", cache / "prompts/conversations", dirs_exist_ok=True)
    shutil.rmtree(cache / "checked")
    for path in cache.glob("prompts/states/*-141"):
        path.unlink()
    shutil.copytree(cache, out / "cache")

    with Upstream() as upstream, front(build, upstream, flags=("--cache-dir", work / "front")) as server:
        upstream.usual = lambda call: call.answer(timings={"prompt_ms": 10})
        ask_upstream(server, "mill")
    shutil.copyfile(next(work.glob("front/tuning/upstream-*")), out / "upstream.json")

    flags = "--drafter", "none", "--reranker", "none", "--cache-dir", work / "other", "--trace", out / "trace.jsonl"
    subprocess.run(
        [build / "riffle", "compress", *flags, QUESTION], input=NOTES, text=True, check=True, capture_output=True
    )
    facts = {"logprobs": logprobs, "served_tokens": report["cached_tokens"] + report["prefilled_tokens"]}
    (out / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make_sample(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), Path(folder))
