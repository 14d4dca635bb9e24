"""Models in the newer quantised forms, each against a plain twin with the same weights."""

import functools
import subprocess

import gguf
import numpy as np
import pytest
from head_tools import draft_tokens
from model_tools import TINY_TOKENS, edit_json, linked_copy, log_probs, model_info, read_folder, refusal, rewrite_gguf
from quantised_tools import (
    BLOCK_SIZES,
    E4M3,
    F8_E4M3,
    PQ2_0,
    PTQ1_0,
    Q1_0,
    Q2_0,
    Type,
    rewrite_with_new_types,
    round_to,
    to_fp8,
    to_mxfp4,
    to_ternary,
    write_folder,
    write_rotated,
)

TOKENS = TINY_TOKENS[:24]


@functools.cache
def has_gpu(build):
    command = [build / "tests" / "logprobs", build / "tiny" / "llama", "device=cuda"]
    return subprocess.run(command, input=b"", capture_output=True).returncode == 0


def assert_twins(build, model, twin, host_ffn=32):
    """The scalar back end is exact. The others round activations, to 8 bits on the CPU."""
    want = log_probs(build, twin, [TOKENS], device="ref")[0]
    assert log_probs(build, model, [TOKENS], device="ref")[0] == pytest.approx(want, abs=5e-3)
    for device in ["cpu", "cuda"] if has_gpu(build) else ["cpu"]:
        assert np.median(np.abs(log_probs(build, model, [TOKENS], device=device)[0] - want)) < 0.08
        split = {"first_stage": 1, "host_layers": 1, "host_ffn": host_ffn}
        assert np.median(np.abs(log_probs(build, model, [TOKENS], device=device, **split)[0] - want)) < 0.08


@pytest.fixture(scope="module")
def as_gguf(riffle, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")

    def convert(name):
        if not (path := folder / f"{name}.gguf").exists():
            riffle("convert", tiny / name, path, "--type", "f16", "--threads", 1)
        return path

    return convert


def assert_converts(build, riffle, model, twin, path):
    riffle("convert", model, path, "--type", "f16", "--threads", 2)
    assert log_probs(build, path, [TOKENS]) == pytest.approx(log_probs(build, twin, [TOKENS]), abs=0.03)


# Safetensors


def compressed_tensors(form="float-quantized", **weights):
    group = {"weights": {"type": "float", "num_bits": 8} | weights}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


# The config, the suffix of the scales' names, and the block that has one scale, where 0 is the whole side.
FP8_FORMS = {
    "blocks": ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}, "_scale_inv", (128, 128)),
    "small-blocks": (compressed_tensors(block_structure=[16, 32]), "_scale", (16, 32)),
    "rows": (compressed_tensors(strategy="channel"), "_scale", (1, 0)),
    "matrices": ({"quant_method": "fp8"}, "_scale_inv", (0, 0)),
}


def fp8_tensors(tensors, form):
    _, suffix, block = FP8_FORMS[form]
    stored, plain, rng = dict(tensors), dict(tensors), np.random.default_rng(1)
    for name, values in tensors.items():
        if "proj" in name and values.ndim > 1:
            codes, scales, plain[name] = to_fp8(values, block, rng)
            stored[name], stored[name + suffix] = ("F8_E4M3", codes), scales.squeeze() if block == (0, 0) else scales
            stored[name.removesuffix(".weight") + ".input_scale"] = np.ones(1)
    return stored, plain


@pytest.mark.parametrize(
    ("name", "form"),
    [*(("qwen3", form) for form in FP8_FORMS), ("qwen2", "rows"), ("qwen35", "blocks")]
    + [("qwen35moe", "small-blocks"), ("qwen35moe", "matrices")],
)
def test_fp8_safetensors(build, riffle, tiny, tmp_path, name, form):
    stored, plain = fp8_tensors(read_folder(tiny / name), form)
    model = write_folder(tiny / name, tmp_path / "fp8", stored, FP8_FORMS[form][0])
    twin = write_folder(tiny / name, tmp_path / "twin", plain)
    assert_twins(build, model, twin)
    assert_converts(build, riffle, model, twin, tmp_path / "m.gguf")


def test_fp8_experts_stored_singly(build, tiny, tmp_path):
    tensors = read_folder(tiny / "qwen35moe")
    for name in [name for name in tensors if ".experts." in name]:
        at, kind = name.rsplit(".", 1)
        kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for i, matrix in enumerate(tensors.pop(name)):
            tensors |= {f"{at}.{i}.{k}.weight": m for k, m in zip(kinds, np.split(matrix, len(kinds)), strict=True)}
    stored, plain = fp8_tensors(tensors, "blocks")
    model = write_folder(tiny / "qwen35moe", tmp_path / "fp8", stored, FP8_FORMS["blocks"][0])
    assert_twins(build, model, write_folder(tiny / "qwen35moe", tmp_path / "twin", plain))


def test_fp8_scales_are_checked_and_fingerprinted(build, tiny, tmp_path):
    stored, _ = fp8_tensors(read_folder(tiny / "qwen3"), "blocks")
    name = "model.layers.1.mlp.up_proj.weight_scale_inv"

    def with_scales(label, scales):
        tensors = {key: value for key, value in (stored | {name: scales}).items() if value is not None}
        return write_folder(tiny / "qwen3", tmp_path / label, tensors, FP8_FORMS["blocks"][0])

    assert "up_proj.weight has the type F8_E4M3 without scales" in refusal(build, with_scales("none", None))
    assert "with scales of this shape" in refusal(build, with_scales("odd", np.ones((3, 2))))
    first, second = (model_info(build, with_scales(str(factor), stored[name] * factor)) for factor in (1, 2))
    assert first["fingerprint"] != second["fingerprint"]


def test_mxfp4_safetensors(build, riffle, tiny, tmp_path):
    plain = read_folder(tiny / "gpt-oss")
    stored = dict(plain)
    for name in [name for name in plain if ".experts." in name and name.endswith("_proj")]:
        blocks, scales, values = to_mxfp4(stored.pop(name).swapaxes(1, 2))
        stored |= {f"{name}_blocks": ("U8", blocks), f"{name}_scales": ("U8", scales)}
        plain[name] = values.swapaxes(1, 2)
    model = write_folder(tiny / "gpt-oss", tmp_path / "mxfp4", stored, {"quant_method": "mxfp4"})
    twin = write_folder(tiny / "gpt-oss", tmp_path / "twin", plain)
    assert_twins(build, model, twin)
    assert_converts(build, riffle, model, twin, tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt (NVFP4)"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 (e5m2)"),
        ({"quant_method": "fp8", "weight_block_size": [96, 96]}, "weight_block_size"),
        (compressed_tensors("pack-quantized", type="int", num_bits=4), "compressed-tensors (pack-quantized)"),
        (compressed_tensors("int-quantized", type="int"), "int-quantized"),
        (compressed_tensors("nvfp4-pack-quantized", num_bits=4), "nvfp4-pack-quantized"),
        (compressed_tensors() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed_tensors() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"bits": 4, "group_size": 64}, "MLX"),
    ],
)
def test_other_methods_are_refused_from_the_config_alone(build, tiny, tmp_path, config, words):
    folder = linked_copy(tiny / "qwen3", tmp_path / "m")
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", quantization_config=config, quantization=config if "bits" in config else None)
    assert words in refusal(build, folder)


# GGUF


def matrices(tensors):
    return {name: data for name, (data, kind) in tensors.items() if kind == Type.F16}


@pytest.mark.parametrize(
    ("kind", "stated"), [(Q1_0, Q1_0), (Q2_0, Q2_0), (PQ2_0, PQ2_0), (PTQ1_0, PTQ1_0), (PQ2_0, Q2_0)]
)
def test_ternary_gguf(build, as_gguf, tmp_path, kind, stated):
    """The last case is the first Ternary Bonsai, whose blocks of 128 values have the id of Q2_0."""

    def pack(tensors):
        tensors |= {name: (to_ternary(kind, data)[0], stated) for name, data in matrices(tensors).items()}

    def unpack(tensors):
        tensors |= {name: (to_ternary(kind, data)[1], Type.F32) for name, data in matrices(tensors).items()}

    model = rewrite_with_new_types(as_gguf("qwen3"), tmp_path / "m.gguf", {}, pack, {stated: BLOCK_SIZES[kind]})
    assert_twins(build, model, rewrite_gguf(as_gguf("qwen3"), tmp_path / "twin.gguf", {}, unpack))


def to_scaled_type(kind, values, rng):
    """Blocks whose values are about a hundred times too large, and those values."""
    if kind == F8_E4M3:
        return round_to(E4M3, 100 * values.astype(np.float32), 7)
    blocks = rng.integers(0, 256, (*values.shape[:-1], values.shape[-1] // 64, 36), np.uint8)
    blocks[..., :4] = rng.integers(0x40, 0x4C, blocks[..., :4].shape)
    blocks = blocks.reshape(*values.shape[:-1], -1)
    return blocks, gguf.quants.dequantize(blocks, kind)


@pytest.mark.parametrize("kind", [Type.NVFP4, F8_E4M3])
def test_gguf_with_a_scale_for_each_matrix(build, riffle, as_gguf, tmp_path, kind):
    """The experts' gate and up matrices are stored as one, and share their scales."""
    stored, plain, rng = {}, {}, np.random.default_rng(3)

    def fuse(tensors):
        for at in [name.removesuffix("up_exps.weight") for name in tensors if name.endswith("ffn_up_exps.weight")]:
            halves = [tensors.pop(f"{at}{half}_exps.weight")[0] for half in ("gate", "up")]
            tensors[f"{at}gate_up_exps.weight"] = np.concatenate(halves, axis=1), Type.F16
        for name, data in matrices(tensors).items():
            if data.shape[-1] % 64 == 0:
                blocks, values = to_scaled_type(kind, data, rng)
                scales = (rng.uniform(0.6, 1.2, (*data.shape[:-2], 1, 1)) * data.std() / values.std()).astype(
                    np.float32
                )
                stem = name.removesuffix("weight")
                stored[name], plain[name] = (blocks, kind), (values * scales, Type.F32)
                stored[stem + "scale"] = stored[stem + "input_scale"] = scales.ravel(), Type.F32

    fused = rewrite_gguf(as_gguf("qwen35moe"), tmp_path / "fused.gguf", {}, fuse)
    model = rewrite_with_new_types(fused, tmp_path / "m.gguf", {}, lambda tensors: tensors.update(stored))
    twin = rewrite_gguf(fused, tmp_path / "twin.gguf", {}, lambda tensors: tensors.update(plain))
    assert_twins(build, model, twin)
    assert_converts(build, riffle, model, twin, tmp_path / "back.gguf")

    stored["blk.0.ffn_gate_up_exps.scale"] = np.ones(2, np.float32), Type.F32
    rewrite_with_new_types(fused, tmp_path / "bad.gguf", {}, lambda tensors: tensors.update(stored))
    assert "ffn_gate_up_exps.scale is 2 but" in refusal(build, tmp_path / "bad.gguf")


# Rotations


@pytest.mark.parametrize(
    ("name", "block_size", "kind", "signed"),
    [("qwen35", 32, None, True), ("llama", 32, None, False), ("qwen3", 128, PTQ1_0, True), ("qwen3", 256, Q2_0, True)],
)
def test_rotated_gguf(build, as_gguf, tmp_path, name, block_size, kind, signed):
    assert_twins(build, *write_rotated(as_gguf(name), tmp_path, block_size, kind, signed), host_ffn=0)


@pytest.mark.parametrize("head", [None, "qwen35-dflash"])
def test_draft_heads_borrow_a_rotated_embedding_and_head(build, tiny, as_gguf, tmp_path, head):
    """The MTP block in the file is rotated too."""
    models = write_rotated(as_gguf("qwen35"), tmp_path, 32)
    got, want = (draft_tokens(build, model, head and tiny / head, 1)[2] for model in models)
    assert got == pytest.approx(want, abs=0.02)


def test_a_rotation_is_fingerprinted_and_not_lost_by_converting(build, riffle, as_gguf, tmp_path):
    rotated, _ = write_rotated(as_gguf("qwen35"), tmp_path, 32)
    ungrouped = rewrite_gguf(rotated, tmp_path / "m.gguf", {"prism.hadamard.gdn_v_grouped": False})
    assert model_info(build, rotated)["fingerprint"] != model_info(build, ungrouped)["fingerprint"]
    assert "rotated basis" in riffle("convert", rotated, tmp_path / "out.gguf", fails=True).stderr


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"version": 3}, "version"),
        ({"transform": "dct"}, "transform"),
        ({"axis": "output"}, "axis"),
        ({"sign_mode": "seeded"}, "sign_mode"),
        ({"seed": 5}, "prism.hadamard.seed"),
        ({"block_size": 48}, "block_size"),
        ({"block_size": 64, "sign_mode": "identity"}, "block_size"),
        ({"sign_values": [1, -1]}, "sign_values"),
        ({"sign_widths": [32], "sign_values": [2] * 32}, "sign_values"),
        ({"sign_widths": [32], "sign_values": [1] * 32}, "sign_widths"),
        ({"weight_names": ["blk.9.ffn_up.weight"]}, "weight_names"),
        ({"weight_names": ["blk.0.ffn_up.weight"]}, "blk.0.ffn_up.weight"),
        ({"weight_names": ["output_norm.weight"]}, "output_norm.weight"),
    ],
)
def test_a_rotation_that_would_not_be_followed_is_refused(build, as_gguf, tmp_path, keys, words):
    assert words in refusal(build, write_rotated(as_gguf("llama"), tmp_path, 32, keys=keys)[0])
