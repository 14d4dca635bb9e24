"""Seeds: a folder of each architecture, shards, draft heads, a reranker, and pages of the hub's listing."""

import json
import math

from model_seeds import (
    ARCHITECTURES,
    BPE,
    CONVERT,
    EMBED,
    QUANTISE,
    RAW,
    SEE,
    TEMPLATE,
    TOKENS,
    bert,
    head_config,
    head_shapes,
    model_config,
    model_shapes,
    tiny_models,
    tiny_vision,
    tower,
    write_seed,
)

CONFIG, HEAD, LISTING, HEAD_CONFIG, WEIGHTS, INDEX, A, B, TOKENIZER, SETTINGS, SPECIAL, GENERATION = range(12)
TEMPLATE_JSON, JINJA, MODULES, TRANSFORMER, PROMPTS, PROCESSOR = range(12, 18)


def dump(value):
    return json.dumps(value, separators=(",", ":")).encode()


def header(shapes, dtype="BF16", dtypes=None):
    """Every tensor begins at 0, so that a change to one leaves the others good."""

    def entry(shape, own):
        size = {"F32": 4, "F8_E4M3": 1, "U8": 1}.get(own, 2)
        return {"dtype": own, "shape": shape, "data_offsets": [0, size * math.prod(shape)]}

    return dump({name: entry(shape, (dtypes or {}).get(name, dtype)) for name, shape in shapes.items()})


def folder(name):
    config = model_config(name)
    weights = header(model_shapes(config), tiny_models.DTYPES.get(name, "BF16"))
    return {CONFIG: dump(config), WEIGHTS: weights, TOKENIZER: dump(BPE)}


def write_models():
    for name in ARCHITECTURES:
        write_seed(name, QUANTISE * (name == "qwen3"), folder(name))
    write_seed("converted", CONVERT, folder("llama") | {JINJA: TEMPLATE.encode()})
    write_seed("converted-hybrid", CONVERT | QUANTISE, folder("qwen35moe"))
    settings = {
        SETTINGS: dump({"eos_token": {"content": TOKENS[4]}, "chat_template": [{"name": "default", "template": "a"}]}),
        SPECIAL: dump({"bos_token": "a"}),
        GENERATION: dump({"eos_token_id": [4, 5]}),
        TEMPLATE_JSON: dump({"chat_template": TEMPLATE}),
    }
    write_seed("settings", 0, folder("qwen2") | settings)
    for name in tiny_models.HEADS:
        config = head_config(name)
        write_seed(name, 0, folder("llama") | {HEAD: header(head_shapes(config)), HEAD_CONFIG: dump(config)})
    small = header({"model.embed_tokens.weight": [2, 2]})
    write_seed("raw", RAW, folder("llama") | {WEIGHTS: len(small).to_bytes(8, "little") + small + bytes(8)})


def write_scaled():
    """FP8 with a scale for each matrix, row and block, and MXFP4."""
    config = model_config("qwen3") | {"intermediate_size": 128, "quantization_config": {"quant_method": "fp8"}}
    shapes = model_shapes(config)
    scales = {"gate": ("_scale", [1]), "up": ("_scale", [128, 1]), "down": ("_scale_inv", [2, 2])}
    names = {f"model.layers.0.mlp.{x}_proj.weight": scale for x, scale in scales.items()}
    shapes |= {name + suffix: shape for name, (suffix, shape) in names.items()}
    files = {CONFIG: dump(config), WEIGHTS: header(shapes, dtypes=dict.fromkeys(names, "F8_E4M3"))}
    write_seed("fp8", CONVERT, files | {TOKENIZER: dump(BPE)})

    config = model_config("gpt-oss") | {"quantization_config": {"quant_method": "mxfp4"}}
    shapes, packed = model_shapes(config), {}
    for name in [name for name in shapes if name.endswith("_proj") and ".experts." in name]:
        n_experts, n_cols, n_rows = shapes.pop(name)
        groups = [n_experts, n_rows, n_cols // 32]
        packed |= {name + "_blocks": [*groups, 16], name + "_scales": groups}
    files = {CONFIG: dump(config), WEIGHTS: header(shapes | packed, dtypes=dict.fromkeys(packed, "U8"))}
    write_seed("mxfp4", 0, files | {TOKENIZER: dump(BPE)})


def write_shards():
    """Inside a multimodal model, with its experts stored singly, and an MTP head that the index leaves out."""
    config = model_config("qwen35moe")
    shapes = {name: shape for name, shape in model_shapes(config).items() if "0.mlp.experts" not in name}
    for at in "model", "mtp":
        names = [f"{at}.layers.0.mlp.experts.{i}.{x}_proj.weight" for i in (0, 1) for x in ("gate", "up", "down")]
        shapes |= dict.fromkeys(names, (32, 32))
    mtp = {name: shapes.pop(name) for name in list(shapes) if name.startswith("mtp")}
    files = {CONFIG: dump({"model_type": "qwen3_5_moe", "text_config": config}), TOKENIZER: dump(BPE)}
    index = dump({"weight_map": {"lm_head.weight": "a.safetensors", "model.norm.weight": "a.safetensors"}})
    write_seed("shards", 0, files | {INDEX: index, A: header(shapes), B: header(mtp)})


def write_reranker():
    config, shapes, tokenizer = bert()
    write_seed("reranker", QUANTISE, {CONFIG: dump(config), WEIGHTS: header(shapes), TOKENIZER: dump(tokenizer)})

    def renamed(name):
        name = name.replace("classifier", "classifier.out_proj").replace("bert.pooler", "classifier")
        return name.replace("bert.", "roberta.")

    model = {"type": "Unigram", "unk_id": 3, "vocab": [[piece, -1] for piece in ("<s>", "a", "</s>", "<unk>")]}
    files = {CONFIG: dump(config | {"model_type": "xlm-roberta"})}
    files |= {WEIGHTS: header({renamed(name): shape for name, shape in shapes.items()})}
    write_seed("xlm-r", 0, files | {TOKENIZER: dump({"model": model, "pre_tokenizer": {"type": "Metaspace"}})})


def write_embedders():
    config, shapes, tokenizer = bert()
    modules = [{"type": f"a.{name}", "path": "head"} for name in ("Transformer", "Pooling", "Normalize")]
    settings = {
        MODULES: dump(modules),
        HEAD_CONFIG: dump({"pooling_mode_mean_tokens": True, "include_prompt": True, "pooling_mode": []}),
        TRANSFORMER: dump({"max_seq_length": 8, "do_lower_case": True}),
        PROMPTS: dump({"default_prompt_name": "a", "prompts": {"a": "b"}}),
    }
    write_seed(
        "embedder", EMBED, settings | {CONFIG: dump(config), WEIGHTS: header(shapes), TOKENIZER: dump(tokenizer)}
    )
    write_seed("embedder-decoder", EMBED, settings | folder("qwen3"))


def write_vision():
    config, tensors = tower()
    weights = header({f"visual.{name}": values.shape for name, values in tensors.items()})
    write_seed(
        "vision",
        SEE,
        {CONFIG: dump({"vision_config": config}), WEIGHTS: weights, PROCESSOR: dump(tiny_vision.PROCESSOR)},
    )


def write_listings():
    def page(*paths):
        return dump([{"type": "file", "path": path, "oid": "a" * 40, "size": 1} for path in paths])

    large = {"type": "file", "path": "m-Q4_K_M.gguf", "lfs": {"oid": "b" * 64, "size": 9}}
    parts = [f"Q8_0/m-UD-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
    write_seed("listing", 0, {LISTING: b"\n" + page("config.json", "model.safetensors", "tokenizer.json")})
    write_seed("listing-large", 0, {LISTING: b"\n" + dump([large, {"type": "directory", "path": "d"}])})
    write_seed("listing-parts", 0, {LISTING: b"q8_0\n" + page("mmproj.gguf", "m-F16.gguf", *parts)})


write_models()
write_scaled()
write_shards()
write_reranker()
write_embedders()
write_vision()
write_listings()
