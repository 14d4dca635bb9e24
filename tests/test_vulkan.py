"""The Vulkan back end as a user meets it, on a GPU or else on lavapipe. tests/unit has its operations and failures."""

import json
import os
import random
import re

import numpy as np
import pytest
from image_tools import RECORDED, ask_log_probs, chat_named, top_log_probs
from model_tools import TINY_MODELS, log_probs
from serving import serve

os.environ.setdefault("GALLIVM_PERF", "nopt")  # lavapipe then compiles faster
NO_DRIVER = os.environ | {"VK_ICD_FILENAMES": "/absent.json", "VK_DRIVER_FILES": "/absent.json"}


@pytest.fixture(scope="module")
def has_real_gpu(riffle):
    devices = re.findall(r"^vulkan\d+: (.* free.*)", riffle("--list-devices").stdout, re.MULTILINE)
    if not devices:
        pytest.skip("no Vulkan driver")
    return "software" not in devices[0]


def ask(riffle, tiny, tmp_path, device, **settings):
    alone = "--drafter", "none", "--reranker", "none", "--cache-dir", tmp_path, "--temperature", 0, "--max-tokens", 4
    return riffle("ask", "--model", tiny / "qwen35moe", "--device", device, *alone, "--json", "Hello?", **settings)


def expect_agreement(build, model, n_tokens, steps):
    """Rounding may change a row's last expert, and a recurrent state then passes that on to some twenty rows."""
    share = 0.9 if model.name == "qwen35moe" else 0.95
    tokens = random.Random(0).choices(range(512), k=n_tokens)
    want = log_probs(build, model, [tokens])[0]
    for step in steps:
        gaps = np.abs(log_probs(build, model, [tokens], device="vulkan", step=step)[0] - want)
        assert np.quantile(gaps, share) < 0.02, step
        assert gaps.max() < (1 if re.search("moe|oss", model.name) else 0.05), step


def test_devices_are_listed(riffle, has_real_gpu):
    listed = riffle("serve", "--list-devices").stdout
    assert re.fullmatch(r"(cuda.*\n)+(vulkan\d+: .*\n)+cpu: .* free\)\n", listed)


def test_a_missing_driver_is_explained(riffle, tiny, tmp_path, has_real_gpu):
    assert "vulkan: none, because there is no Vulkan driver" in riffle("--list-devices", env=NO_DRIVER).stdout
    log = ask(riffle, tiny, tmp_path, "vulkan", env=NO_DRIVER, fails=True).stderr
    assert "install the GPU's" in log and "--device cpu" in log


def test_the_report_names_the_back_end(riffle, tiny, tmp_path, has_real_gpu):
    assert json.loads(ask(riffle, tiny, tmp_path, "vulkan").stdout)["riffle"]["backend"] == "vulkan"
    assert len(list(tmp_path.glob("vulkan/*.pipelines"))) == 1
    chosen = json.loads(ask(riffle, tiny, tmp_path, "auto").stdout)["riffle"]["backend"]
    assert (chosen != "cpu") == has_real_gpu


def test_a_hybrid_with_experts_agrees_with_the_cpu(build, tiny, has_real_gpu):
    expect_agreement(build, tiny / "qwen35moe", 70, [64])


@pytest.mark.parametrize("name", TINY_MODELS)
def test_every_architecture_agrees_with_the_cpu(build, tiny, has_real_gpu, name):
    if not has_real_gpu:
        pytest.skip("no GPU")
    expect_agreement(build, tiny / name, 330, [13, 100, 512])


def test_images_agree_with_transformers(build, tiny, has_real_gpu):
    if not has_real_gpu:
        pytest.skip("no GPU")
    with serve(build, tiny / "qwen35-vision", "--device", "vulkan", "--context", 256) as server:
        reply = ask_log_probs(server, chat_named("one"))
    assert np.abs(top_log_probs(reply) - json.loads(RECORDED.read_text())["one"]["top"]).max() < 0.02
