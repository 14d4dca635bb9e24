"""tools/shape_model.py writes what riffle reads."""

from dataclasses import replace

import numpy as np
import pytest
import shape_model
from head_tools import draft_tokens
from image_tools import message, png
from model_tools import log_probs, model_info
from serving import serve


@pytest.mark.parametrize(("experts", "arch"), [(0, "qwen35"), (8, "qwen35moe")])
def test_a_shrunken_shape_runs(build, tiny, tmp_path, monkeypatch, experts, arch):
    monkeypatch.setattr(shape_model, "KEY_HEADS", 1)
    shape = shape_model.Shape(
        arch, vocab=512, layers=4, width=256, ffn=256, heads=2, kv_heads=1, value_heads=2, experts=experts, mtp=True
    )
    shape_model.write_model(tmp_path / "m.gguf", shape, tiny / "llama" / "tokenizer.json")
    assert model_info(build, tmp_path / "m.gguf")["arch"] == arch
    assert -log_probs(build, tmp_path / "m.gguf", [range(40)]).mean() == pytest.approx(np.log(512) + 0.5, abs=1)
    assert draft_tokens(build, tmp_path / "m.gguf", None, 3)[2].std() == pytest.approx(1, abs=0.3)

    for name in "27b-dflash", "27b-dflash2":
        head = replace(
            shape_model.SHAPES[name], vocab=512, layers=2, width=256, ffn=256, heads=2, kv_heads=1, taps=(0, 2)
        )
        shape_model.write_model(tmp_path / "head.gguf", head, tiny / "llama" / "tokenizer.json")
        assert draft_tokens(build, tmp_path / "m.gguf", tmp_path / "head.gguf", 7)[2].std() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("name", ["gemma4-26b-a4b", "gpt-oss-20b", "bonsai-27b"])
def test_each_family_runs_in_its_own_types(build, tiny, tmp_path, monkeypatch, name):
    monkeypatch.setattr(shape_model, "KEY_HEADS", 1)
    shape = replace(shape_model.SHAPES[name], vocab=512, layers=4, width=256, ffn=192, heads=8, kv_heads=2)
    shape = replace(shape, experts=min(shape.experts, 9), value_heads=min(shape.value_heads, 2))
    shape_model.write_model(tmp_path / "m.gguf", shape, tiny / "llama" / "tokenizer.json")
    assert model_info(build, tmp_path / "m.gguf")["arch"] == shape.arch
    assert -log_probs(build, tmp_path / "m.gguf", [range(40)]).mean() == pytest.approx(np.log(512) + 1, abs=1.5)


def test_a_shrunken_vision_encoder_runs(build, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shape_model, "KEY_HEADS", 1)
    shape = shape_model.Shape("qwen35", vocab=512, layers=4, width=256, ffn=256, heads=2, kv_heads=1, value_heads=2)
    encoder = replace(shape_model.SHAPES["27b-mmproj"], layers=2, width=72, ffn=104, heads=1, output_size=256)
    for name, written in ("m.gguf", shape), ("mmproj.gguf", encoder):
        shape_model.write_model(tmp_path / name, written, tiny / "llama" / "tokenizer.json")
    with serve(build, tmp_path / "m.gguf", "--mmproj", tmp_path / "mmproj.gguf", "--context", 512) as server:
        assert server.chat([message("user", png(64, 64))], max_tokens=2)["riffle"]["images_encoded"] == 1
