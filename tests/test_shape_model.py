"""tools/shape_model.py writes what riffle reads."""

import numpy as np
import pytest
import shape_model
from model_tools import log_probs, model_info


@pytest.mark.parametrize(("experts", "arch"), [(0, "qwen35"), (8, "qwen35moe")])
def test_a_shrunken_shape_runs(build, tiny, tmp_path, monkeypatch, experts, arch):
    monkeypatch.setattr(shape_model, "VOCAB", 512)
    monkeypatch.setattr(shape_model, "KEY_HEADS", 1)
    shape = shape_model.Shape(layers=4, width=256, ffn=256, heads=2, kv_heads=1, value_heads=2, experts=experts)
    shape_model.Model(tmp_path / "m.gguf", shape).write(tiny / "llama" / "tokenizer.json")
    assert model_info(build, tmp_path / "m.gguf")["arch"] == arch
    assert -log_probs(build, tmp_path / "m.gguf", [range(40)]).mean() == pytest.approx(np.log(512) + 0.5, abs=1)
