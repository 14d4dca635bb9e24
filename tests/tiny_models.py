"""Writes a small random model of each architecture, as Hugging Face folders: tiny_models.py OUT_DIR

Their shapes are awkward on purpose, so that a mixed-up head, norm or order changes the output. Between them they use
every layout of files that riffle reads. They share a vocabulary. The hybrids have MTP heads, and some have DFlash heads
in folders beside them.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

N_VOCAB = 512
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
WORDS = """the of and to in is that it was for on are as with they at be this from have or by one had not but what all
were when we there can an your which their said if do will each about how up out them then many some so these would
other into has more two like see time could no make than first been its who now people"""
PARTS = ["user", "assistant", "system", "ing", "ed", "er", "es", "tion", "\n\n"]

TEMPLATE = """{%- if tools -%}
{{- '<|im_start|>system\\nCall these inside <tool_call></tool_call>, as {"name": ..., "arguments": ...}:\\n' -}}
{%- for tool in tools -%}{{- tool | tojson + '\\n' -}}{%- endfor -%}
{{- '<|im_end|>\\n' -}}
{%- endif -%}
{%- for message in messages -%}
{{- '<|im_start|>' + message.role + '\\n' + message.content -}}
{%- for call in message.tool_calls or [] -%}
{{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' -}}
{{- call.function.arguments | tojson + '}\\n</tool_call>' -}}
{%- endfor -%}
{{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}"""

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN2_SPLIT = CONTRACTIONS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + SPACES
LLAMA3_SPLIT = QWEN2_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
QWEN35_SPLIT = CONTRACTIONS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + SPACES


def sizes(layers, width, heads, kv_heads, **more):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": N_VOCAB,
        "max_position_embeddings": 8192,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        **more,
    }


def hybrid(layers, interval, rotated):
    return {
        "layer_types": ["linear_attention" if (i + 1) % interval else "full_attention" for i in range(layers)],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e5, "partial_rotary_factor": rotated},
    }


LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

CONFIGS = {
    # Biases everywhere in attention, Llama 3's RoPE in the old style of config, and a tied head.
    "llama": sizes(3, 96, 6, 2, model_type="llama", head_dim=32, intermediate_size=160, attention_bias=True)
    | {"rope_theta": 5e4, "rope_scaling": LLAMA3_SCALING, "tie_word_embeddings": True},
    # No width is a multiple of 32.
    "qwen2": sizes(2, 72, 6, 3, model_type="qwen2", intermediate_size=100, rope_theta=1e6, use_sliding_window=False),
    # Every width is a multiple of 256.
    "qwen3": sizes(2, 256, 8, 2, model_type="qwen3", head_dim=64, intermediate_size=256)
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    # Laid out as the released models are: inside a multimodal one, in shards, with vision and MTP tensors.
    "qwen35": sizes(6, 96, 4, 2, model_type="qwen3_5_text", head_dim=64, intermediate_size=128) | hybrid(6, 3, 0.25),
    "qwen35moe": sizes(4, 64, 6, 2, model_type="qwen3_5_moe_text", head_dim=32, num_experts=7, num_experts_per_tok=3)
    | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 96}
    | hybrid(4, 2, 0.5),
    "smollm3": sizes(5, 96, 6, 2, model_type="smollm3", intermediate_size=128, rope_theta=5e3, pad_token_id=None)
    | {"no_rope_layers": [1, 1, 1, 0, 1], "tie_word_embeddings": True},
    "granite": sizes(2, 96, 3, 1, model_type="granite", intermediate_size=128, rope_theta=1e3, tie_word_embeddings=True)
    | {"embedding_multiplier": 5.0, "attention_multiplier": 0.3, "residual_multiplier": 0.6, "logits_scaling": 2.5},
}

# Variants of those. YaRN's original context is shorter than the tests' texts.
SHORT_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS |= {
    "smollm3-yarn": CONFIGS["smollm3"] | {"rope_scaling": SHORT_YARN},
    "granite-yarn": CONFIGS["granite"] | {"rope_scaling": SHORT_YARN | {"attention_factor": 1.3}},
    "granite-linear": CONFIGS["granite"] | {"rope_scaling": {"rope_type": "linear", "factor": 2.5}},
    # Settings that GGUF cannot store.
    "smollm3-gelu": CONFIGS["smollm3"] | {"hidden_act": "gelu_pytorch_tanh", "no_rope_layers": [1, 0, 1, 0, 1]},
    "granite-mscale": CONFIGS["granite"]
    | {"rope_scaling": SHORT_YARN | {"truncate": False, "beta_fast": 6.0, "mscale": 3.0, "mscale_all_dim": 0.5}},
}


def sliding(layers, interval, window):
    kinds = ["sliding_attention" if (i + 1) % interval else "full_attention" for i in range(layers)]
    return {"layer_types": kinds, "sliding_window": window}


def gemma4(layers, interval, model_type="gemma4_text", **more):
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 5e3, "partial_rotary_factor": 0.25},
    }
    config = sizes(layers, 96, 4, 2, model_type=model_type, intermediate_size=160, head_dim=32, rope_parameters=rope)
    del config["hidden_act"]
    return config | GEMMA | sliding(layers, interval, 24) | {"hidden_size_per_layer_input": 0} | more


# Every window is a fraction of the tests' texts, and the two types of layer differ in all that they can.
GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True, "final_logit_softcapping": 6.0}
K_AS_V = {"attention_k_eq_v": True}
CONFIGS |= {
    "qwen3moe": sizes(2, 96, 6, 2, model_type="qwen3_moe", head_dim=32, intermediate_size=128, rope_theta=1e4)
    | {"num_local_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 96, "norm_topk_prob": True},
    "gemma3": sizes(7, 96, 4, 2, model_type="gemma3_text", head_dim=32, intermediate_size=160, sliding_window=24)
    | GEMMA
    | {"hidden_act": None, "final_logit_softcapping": None, "query_pre_attn_scalar": 32, "rope_theta": 5e3}
    | {"rope_local_base_freq": 300.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "gemma4": gemma4(6, 3, "gemma4_unified_text", **K_AS_V)
    | {"per_layer_config": {i: {"head_dim": 64, "num_key_value_heads": 1} for i in "25"}},
    # The real models' sizes of heads and of experts.
    "gemma4-moe": gemma4(4, 2, head_dim=256, global_head_dim=512, num_global_key_value_heads=1, **K_AS_V)
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 704},
    "gemma4-e": gemma4(9, 3, global_head_dim=64, num_kv_shared_layers=3, use_double_wide_mlp=True)
    | {"hidden_size_per_layer_input": 40, "vocab_size_per_layer_input": N_VOCAB},
    "gpt-oss": sizes(4, 96, 6, 2, model_type="gpt_oss", head_dim=64, intermediate_size=160, attention_bias=True)
    | sliding(4, 2, 24)
    | {"num_local_experts": 6, "num_experts_per_tok": 4, "rope_theta": 1e3}
    | {"rope_scaling": SHORT_YARN | {"truncate": False, "beta_fast": 6.0, "beta_slow": 1.0}},
    "mistral3": sizes(2, 96, 6, 2, model_type="ministral3", head_dim=32, intermediate_size=160)
    | {
        "rope_parameters": SHORT_YARN
        | {"rope_theta": 1e3, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
    },
    "muse-glimmer": sizes(4, 96, 6, 2, model_type="muse_glimmer_text", head_dim=32, intermediate_size=160)
    | sliding(4, 4, 24)
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3}}
    | {"qk_scale_factor": 1.7, "output_multiplier": 1.4, "final_logit_softcapping": 6.0},
}

# More settings that GGUF cannot store.
CONFIGS |= {
    "qwen3moe-unnormalised": CONFIGS["qwen3moe"] | {"norm_topk_prob": False},
    "gemma3-scalar": CONFIGS["gemma3"] | sliding(7, 3, 70) | {"query_pre_attn_scalar": 12},
    "mistral-sliding": sizes(2, 96, 6, 2, model_type="mistral", intermediate_size=160, sliding_window=40),
}

CONFIGS["granitemoe"] = CONFIGS["granite"] | {"model_type": "granitemoe", "intermediate_size": 64}
CONFIGS["granitemoe"] |= {"num_local_experts": 5, "num_experts_per_tok": 3}

# Those that come inside a multimodal model: its config, with the smallest tower, and the root of the tensors' names.
TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
MULTIMODAL = {
    "gemma3": ({"model_type": "gemma3", "vision_config": TOWER}, "language_model.model"),
    "gemma4-moe": ({"model_type": "gemma4"}, "model.language_model"),
    "gemma4-e": ({"model_type": "gemma4"}, "model.language_model"),
    "mistral3": ({"model_type": "mistral3", "vision_config": TOWER}, "language_model.model"),
    "muse-glimmer": ({"model_type": "muse_glimmer", "vision_config": TOWER}, "model.language_model"),
}


def dflash(target, layer_types, settings, **more):
    width, n_layers = CONFIGS[target]["hidden_size"], CONFIGS[target]["num_hidden_layers"]
    return sizes(len(layer_types), width, 6, 3, model_type="qwen3", head_dim=32, intermediate_size=160) | {
        "num_target_layers": n_layers,
        "layer_types": [kind + "_attention" for kind in layer_types],
        "use_sliding_window": True,
        "sliding_window": 24,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
        "dflash_config": {"mask_token_id": N_VOCAB - 2, **settings},
        **more,
    }


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 512}
DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 16}

# Each is named after its target.
HEADS = {
    "qwen35-dflash": dflash("qwen35", ["sliding", "full"], {"target_layer_ids": [0, 2, 5]}, block_size=16),
    "qwen35-dflash2": dflash(
        "qwen35", ["sliding"] * 2, {"target_layer_ids": [1, 3], "block_size": 8, **DFLASH2}, is_causal=False
    ),
    "llama-dflash": dflash("llama", ["full"], {"target_layer_ids": [1]}, block_size=5, rope_parameters=YARN),
}

# The heads that those families' makers give them.
ASSISTANT = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 96,
    "text_config": gemma4(3, 3, hidden_size=72, num_attention_heads=6, global_head_dim=64, num_kv_shared_layers=3)
    | {"vocab_size_per_layer_input": 0, "final_logit_softcapping": None},
}
MUSE_DFLASH = (
    sizes(2, 96, 6, 3, model_type="muse_glimmer_assistant", head_dim=32, intermediate_size=160)
    | sliding(2, 3, 24)
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3}, "pad_token_id": None}
    | {"block_size": 8, "mask_token_id": N_VOCAB - 2, "target_layer_ids": [0, 2]}
)
DTYPES = {"llama": "BF16", "qwen2": "F32", "qwen3": "F16", "qwen35": "BF16", "qwen35moe": "F32"}


def make_tokenizer(name):
    """Every byte, and merges that build some common words from the left."""
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocab = {symbol: i for i, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    for text in [" " + word for word in WORDS.split()] + PARTS:
        [(word, _)] = bytes_only.pre_tokenize_str(text)
        for end in range(2, len(word) + 1):
            if word[:end] not in vocab:
                vocab[word[:end]] = len(vocab)
                merges.append((word[: end - 1], word[end - 1]))
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    if name.startswith("smollm3"):
        steps = [pre_tokenizers.Split(Regex(LLAMA3_SPLIT), "isolated"), bytes_only]
    elif name == "llama" or name.startswith("granite"):
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    else:
        pattern = QWEN35_SPLIT if name.startswith("qwen35") else QWEN2_SPLIT
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only]
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.add_tokens(ADDED)
    assert tokenizer.get_vocab_size() < N_VOCAB, "some rows of the embedding are to be padding"
    return tokenizer


class Weights(dict):
    """Random tensors by name, scaled so that activations stay near 1."""

    def __init__(self, config, seed):
        self.config, self.width, self.rng = config, config["hidden_size"], np.random.default_rng(seed)
        self.is_hybrid = config["model_type"].startswith("qwen3_5")
        self.norms_add_one = config["model_type"].startswith(("qwen3_5", "gemma3", "muse_glimmer_text"))

    def normal(self, name, shape, deviation, mean=0.0):
        self[name] = (mean + deviation * self.rng.standard_normal(shape)).astype(np.float32)

    def linear(self, name, rows, cols, bias=False):
        self.normal(name + ".weight", (rows, cols), cols**-0.5)
        if bias:
            self.normal(name + ".bias", rows, 0.3)

    def norm(self, name, width):
        self.normal(name + ".weight", width, 0.2, 0.0 if self.norms_add_one else 1.0)

    def attention(self, at):
        c = self.config
        heads, kv_heads = c["num_attention_heads"], c["num_key_value_heads"]
        dim = c.get("head_dim", self.width // heads)
        bias = c.get("attention_bias", False)
        for name, n_heads in ("q", heads * (2 if self.is_hybrid else 1)), ("k", kv_heads), ("v", kv_heads):
            self.linear(f"{at}.{name}_proj", n_heads * dim, self.width, bias or c["model_type"] == "qwen2")
        self.linear(f"{at}.o_proj", self.width, heads * dim, bias)
        if c["model_type"].startswith(("qwen3", "gemma3", "muse_glimmer_assistant")):
            self.norm(f"{at}.q_norm", dim)
            self.norm(f"{at}.k_norm", dim)

    def delta_net(self, at):
        c = self.config
        heads = c["linear_num_value_heads"]
        values = heads * c["linear_value_head_dim"]
        channels = values + 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"]
        for name, rows in ("qkv", channels), ("z", values), ("a", heads), ("b", heads):
            self.linear(f"{at}.in_proj_{name}", rows, self.width)
        self.linear(f"{at}.out_proj", self.width, values)
        self.normal(f"{at}.conv1d.weight", (channels, 1, c["linear_conv_kernel_dim"]), 0.5)
        self.normal(f"{at}.A_log", heads, 1.0, -2.5)
        self.normal(f"{at}.dt_bias", heads, 0.5)
        self.normal(f"{at}.norm.weight", c["linear_value_head_dim"], 0.2, 1.0)

    def feed_forward(self, at, hidden):
        self.linear(f"{at}.gate_proj", hidden, self.width)
        self.linear(f"{at}.up_proj", hidden, self.width)
        self.linear(f"{at}.down_proj", self.width, hidden)

    def mixture(self, at):
        experts = self.config.get("num_experts") or self.config["num_local_experts"]
        hidden = self.config["moe_intermediate_size"]
        self.normal(f"{at}.gate.weight", (experts, self.width), 3 * self.width**-0.5)
        self.normal(f"{at}.experts.gate_up_proj", (experts, 2 * hidden, self.width), self.width**-0.5)
        self.normal(f"{at}.experts.down_proj", (experts, self.width, hidden), hidden**-0.5)
        if shared := self.config.get("shared_expert_intermediate_size"):
            self.feed_forward(f"{at}.shared_expert", shared)
            self.linear(f"{at}.shared_expert_gate", 1, self.width)

    def layer(self, at, kind):
        self.norm(f"{at}.input_layernorm", self.width)
        self.norm(f"{at}.post_attention_layernorm", self.width)
        if kind == "linear_attention":
            self.delta_net(f"{at}.linear_attn")
        else:
            self.attention(f"{at}.self_attn")
        if "num_experts_per_tok" in self.config:
            self.mixture(f"{at}.mlp")
        else:
            self.feed_forward(f"{at}.mlp", self.config["intermediate_size"])

    def mtp(self):
        self.linear("mtp.fc", self.width, 2 * self.width)
        for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
            self.norm(f"mtp.{name}", self.width)
        self.layer("mtp.layers.0", "full_attention")

    def dflash(self):
        settings = self.config.get("dflash_config", self.config)
        self.linear("fc", self.width, len(settings["target_layer_ids"]) * self.width)
        self.norm("hidden_norm", self.width)
        self.norm("norm", self.width)
        for i, kind in enumerate(self.config["layer_types"]):
            self.layer(f"layers.{i}", kind)
        if rank := settings.get("selector_rank"):
            self.linear("candidate_selector.hidden_projection", rank, self.width)
            for side in "predecessor", "successor":
                self.normal(f"candidate_selector.{side}_codebook", (N_VOCAB, rank), 0.4)
            lags, groups = settings["conv_kernel_size"], self.width // settings["conv_group_size"]
            for i in range(len(self.config["layer_types"])):
                for at in f"layers.{i}.attention_conv", f"layers.{i}.mlp_conv":
                    self.normal(f"{at}.base_kernel", (2, lags, self.width), 0.3, 0.5)
                    self.normal(f"{at}.kernel_projection.weight", (2 * lags * groups, self.width), 0.03)
        return self

    def model(self, root):
        c = self.config
        self.normal(
            f"{root}.embed_tokens.weight", (c["vocab_size"], self.width), 0.15 if c["tie_word_embeddings"] else 1.0
        )
        self.norm(f"{root}.norm", self.width)
        if not c["tie_word_embeddings"]:
            head = root.removesuffix("model") + "lm_head" if root.startswith("language_model") else "lm_head"
            self.normal(head + ".weight", (c["vocab_size"], self.width), 1.5 * self.width**-0.5)
        for i, kind in enumerate(c.get("layer_types", ["full_attention"] * c["num_hidden_layers"])):
            self.layer(f"{root}.layers.{i}", kind)
        if self.is_hybrid:
            self.mtp()
        return self


class GemmaWeights(Weights):
    """Gemma 3's, with two more norms in each layer."""

    def layer(self, at, kind):
        super().layer(at, kind)
        self.norm(f"{at}.pre_feedforward_layernorm", self.width)
        self.norm(f"{at}.post_feedforward_layernorm", self.width)


class MuseWeights(GemmaWeights):
    def layer(self, at, kind):
        super().layer(at, kind)
        self.linear(f"{at}.self_attn.gate_proj", len(self[f"{at}.self_attn.q_proj.weight"]), self.width)
        for name in "self_attn.o_proj", "mlp.down_proj":  # so small that the post-norms' own epsilon matters
            self[f"{at}.{name}.weight"] *= 0.01

    def model(self, root):
        super().model(root)
        self[f"{root}.embed_tokens.weight"] *= 3
        self[f"{root}.norm.weight"] += 1
        return self


class Gemma4Weights(Weights):
    """Layers that share keys and values have unused tensors for them, as in the released files."""

    def gemma_attention(self, at, slides):
        c = self.config
        full = {"head_dim": c.get("global_head_dim"), "num_key_value_heads": c.get("num_global_key_value_heads", 2)}
        own = c if slides else c | next(iter(c.get("per_layer_config", {0: full}).values()))
        dim, heads = own["head_dim"], c["num_attention_heads"]
        self.linear(f"{at}.q_proj", heads * dim, self.width)
        self.linear(f"{at}.o_proj", self.width, heads * dim)
        self.normal(f"{at}.q_norm.weight", dim, 0.3 * dim**-0.5, 1.5 * dim**-0.5)
        self.norm(f"{at}.k_norm", dim)
        for name in "kv" if slides or not c.get("attention_k_eq_v") else "k":
            self.linear(f"{at}.{name}_proj", own["num_key_value_heads"] * dim, self.width)

    def layer(self, at, kind):
        c, norms = self.config, ["input_layernorm", "post_attention_layernorm"]
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
        is_shared = int(at.rsplit(".", 1)[1]) >= c["num_hidden_layers"] - c.get("num_kv_shared_layers", 0)
        self.gemma_attention(f"{at}.self_attn", kind == "sliding_attention")
        self.feed_forward(f"{at}.mlp", c["intermediate_size"] * (2 if is_shared and "use_double_wide_mlp" in c else 1))
        self.normal(f"{at}.layer_scalar", 1, 0.1, 0.8)
        if c.get("enable_moe_block"):
            self.mixture(at)
            self[f"{at}.router.proj.weight"] = self.pop(f"{at}.gate.weight")
            self.normal(f"{at}.router.scale", self.width, 0.2 * self.width**0.5, self.width**0.5)
            self.normal(f"{at}.router.per_expert_scale", c["num_experts"], 0.3, 1.0)
            norms += ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
        if size := c["hidden_size_per_layer_input"]:
            self.linear(f"{at}.per_layer_input_gate", size, self.width)
            self.linear(f"{at}.per_layer_projection", self.width, size)
            norms.append("post_per_layer_input_norm")
        for name in norms:
            self.norm(f"{at}.{name}", self.width)

    def model(self, root):
        if size := self.config["hidden_size_per_layer_input"]:
            all_inputs = self.config["num_hidden_layers"] * size
            self.normal(f"{root}.embed_tokens_per_layer.weight", (N_VOCAB, all_inputs), size**-0.5)
            self.linear(f"{root}.per_layer_model_projection", all_inputs, self.width)
            self.norm(f"{root}.per_layer_projection_norm", size)
        return super().model(root)

    def assistant(self, target_width):
        self.linear("pre_projection", self.width, 2 * target_width)
        self.linear("post_projection", target_width, self.width)
        return {name: t for name, t in self.model("model").items() if ".k_" not in name and ".v_" not in name}


class GptOssWeights(Weights):
    def attention(self, at):
        super().attention(at)
        self.normal(f"{at}.sinks", self.config["num_attention_heads"], 1.5, 2.0)

    def mixture(self, at):
        """Gate and up are large enough to be clamped now and then."""
        experts, hidden = self.config["num_local_experts"], self.config["intermediate_size"]
        self.normal(f"{at}.router.weight", (experts, self.width), 3 * self.width**-0.5)
        self.normal(f"{at}.router.bias", experts, 1.0)
        self.normal(f"{at}.experts.gate_up_proj", (experts, self.width, 2 * hidden), 4 * self.width**-0.5)
        self.normal(f"{at}.experts.gate_up_proj_bias", (experts, 2 * hidden), 1.0)
        self.normal(f"{at}.experts.down_proj", (experts, hidden, self.width), 0.07 * hidden**-0.5)
        self.normal(f"{at}.experts.down_proj_bias", (experts, self.width), 0.3)


class GraniteMoeWeights(Weights):
    def mixture(self, at):
        experts, hidden = self.config["num_local_experts"], self.config["intermediate_size"]
        at = at.replace("mlp", "block_sparse_moe")
        self.normal(f"{at}.router.layer.weight", (experts, self.width), 3 * self.width**-0.5)
        self.normal(f"{at}.input_linear.weight", (experts, 2 * hidden, self.width), self.width**-0.5)
        self.normal(f"{at}.output_linear.weight", (experts, self.width, hidden), hidden**-0.5)


def weights_for(config, seed):
    kinds = {"gemma3": GemmaWeights, "gemma4": Gemma4Weights, "gpt_oss": GptOssWeights, "muse": MuseWeights}
    kinds["granitemoe"] = GraniteMoeWeights
    kind = next((kind for prefix, kind in kinds.items() if config["model_type"].startswith(prefix)), Weights)
    return kind(config, seed)


def write_safetensors(path, tensors, dtype):
    """By hand, as the safetensors package cannot write BF16 from numpy."""
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        values = np.ascontiguousarray(values, np.float16 if dtype == "F16" else np.float32)
        stored = (values.view(np.uint32) >> 16).astype(np.uint16) if dtype == "BF16" else values
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + stored.nbytes]}
        data += stored.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1))


def write_shards(folder, tensors, dtype):
    shards = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        write_safetensors(folder / shard, {name: tensors[name] for name in tensors if shards[name] == shard}, dtype)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": shards})


def write_model(folder, name):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    tokenizer = make_tokenizer(name)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = CONFIGS[name] | {"bos_token_id": None, "eos_token_id": tokenizer.token_to_id("<|endoftext|>")}
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    weights = weights_for(config, seed=list(CONFIGS).index(name))
    if name == "qwen35":
        weights.model("model.language_model")
        weights.linear("model.visual.merger.linear_fc2", weights.width, 8)
        write_shards(folder, weights, DTYPES[name])
        write_json(folder / "config.json", {"model_type": "qwen3_5", "text_config": config})
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    else:
        outer, root = MULTIMODAL.get(name, (None, "model"))
        if outer:
            weights.linear("model.embed_audio.stand_in", weights.width, 8)
            config = outer | {"text_config": config, "tie_word_embeddings": config["tie_word_embeddings"]}
        write_safetensors(folder / "model.safetensors", weights.model(root), DTYPES.get(name, "BF16"))
        write_json(folder / "config.json", config)
        tokenizer_config["chat_template"] = TEMPLATE
    write_json(folder / "tokenizer_config.json", tokenizer_config)


def write_head(folder, config, tensors, dtype):
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / "model.safetensors", tensors, dtype)
    write_json(folder / "config.json", config)


def write_makers_heads(folder):
    assistant = Gemma4Weights(ASSISTANT["text_config"], 200).assistant(ASSISTANT["backbone_hidden_size"])
    write_head(folder / "gemma4-e-assistant", ASSISTANT, assistant, "BF16")
    tensors = Weights(MUSE_DFLASH, 201).dflash()
    tensors["encoder.fc.weight"] = tensors.pop("fc.weight")
    tensors["encoder.output_norm_enc.weight"] = tensors.pop("hidden_norm.weight")
    write_head(folder / "muse-glimmer-dflash", MUSE_DFLASH, tensors, "BF16")


if __name__ == "__main__":
    from tiny_vision import write_seeing_model

    for architecture in CONFIGS:
        write_model(Path(sys.argv[1]) / architecture, architecture)
    for head_seed, (head, head_config) in enumerate(HEADS.items(), 100):
        write_head(Path(sys.argv[1]) / head, head_config, Weights(head_config, head_seed).dflash(), "BF16")
    write_makers_heads(Path(sys.argv[1]))
    write_seeing_model(Path(sys.argv[1]) / "qwen35-vision")
