"""Images against transformers and llama.cpp. Run as a program, this records the values that `make test` expects:

PYTHONPATH=tests python tests/oracle/test_image_log_probs.py build/tiny
"""

import io
import json
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
from image_tools import (
    CHATS,
    N_REPLY_TOKENS,
    RECORDED,
    ask_log_probs,
    chat_named,
    file_of,
    message,
    patches,
    picture,
    png,
    top_log_probs,
)
from PIL import Image, ImageOps
from serving import serve
from test_real_upstreams import running
from tiny_vision import MARKUP, tower_weights, write_mmproj, write_seeing_model
from transformers import AutoModelForImageTextToText, AutoTokenizer, Qwen2VLImageProcessor


def expected(folder, name, template=None):
    """The prompt's length, and top_log_probs of a greedy reply. Without a template that takes parts, it writes them."""
    tokenizer, processor = AutoTokenizer.from_pretrained(folder), Qwen2VLImageProcessor.from_pretrained(folder)
    model, loading = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"], "transformers would have made these up"
    pixels = processor(
        [picture(*p) for _, *parts in CHATS[name] for p in parts if not isinstance(p, str)], return_tensors="pt"
    )
    messages = chat_named(name)
    for m in [] if template else messages:
        m["content"] = "".join(part.get("text", "".join(MARKUP)) for part in m["content"])
    texts = tokenizer.apply_chat_template(messages, chat_template=template, add_generation_prompt=True, tokenize=False)
    first, *rest = texts.split(MARKUP[1])
    counts = (pixels["image_grid_thw"].prod(1) // 4).tolist()
    tokens = tokenizer.encode(first + "".join(MARKUP[1] * n + text for n, text in zip(counts, rest, strict=True)))

    n_prompt, rows = len(tokens), []
    for _ in range(N_REPLY_TOKENS):
        ids = torch.tensor([tokens])
        is_image = (ids == model.config.image_token_id) & (torch.arange(len(tokens)) < n_prompt)
        with torch.no_grad():
            row = model(ids, mm_token_type_ids=is_image.int(), **pixels).logits[0, -1].log_softmax(-1)
        row = row[: len(tokenizer)]  # riffle offers none of the ids that pad the vocabulary
        rows.append(row.topk(5).values.tolist())
        tokens.append(int(row.argmax()))
    return n_prompt, np.array(rows)


def check(server, name, want):
    reply = ask_log_probs(server, chat_named(name))
    gap = np.abs(top_log_probs(reply) - want[1]).max()
    print(f"{name}: largest difference {gap:.4f}")
    assert reply["usage"]["prompt_tokens"] == want[0] and gap < 0.02


@pytest.mark.parametrize(("family", "sections"), [("qwen35", (3, 3, 2)), ("qwen35moe", (5, 1, 2))])
def test_log_probs_with_the_real_template(build, tmp_path, qwen_template, family, sections):
    folder = write_seeing_model(tmp_path / "model", family, sections)
    with serve(build, folder, "--chat-template-file", qwen_template) as server:
        for name in CHATS:
            check(server, name, expected(folder, name, qwen_template.read_text()))


@pytest.mark.parametrize("name", CHATS)
def test_the_recorded_values(tiny, name):
    n_prompt, rows = expected(tiny / "qwen35-vision", name)
    recorded = json.loads(RECORDED.read_text())[name]
    assert recorded["prompt_tokens"] == n_prompt and np.abs(rows - recorded["top"]).max() < 1e-3


@pytest.mark.parametrize("seed", range(30))
def test_preprocessed_pixels(build, tiny, seed):
    rng, folder = np.random.default_rng(seed), tiny / "qwen35-vision"
    width, height = (int(2 ** rng.uniform(3, 10.5)) for _ in range(2))
    exif = Image.Exif()
    exif[0x112] = int(rng.integers(1, 9))
    kind = ["PNG", "JPEG", "WEBP"][seed % 3]
    file = file_of(picture(width, height, seed, 3 if kind == "JPEG" else 3 + seed % 2), kind, exif=exif)
    max_tokens = int(rng.choice([200, 2048]))
    size = {"shortest_edge": 4 * 32 * 32, "longest_edge": max_tokens * 32 * 32}
    want = Qwen2VLImageProcessor.from_pretrained(folder, size=size)(
        [ImageOps.exif_transpose(Image.open(io.BytesIO(file)))]
    )
    grid, got = patches(build, folder, file, max_tokens)
    assert [1, 2 * grid[0], 2 * grid[1]] == want["image_grid_thw"][0].tolist()
    frames = np.asarray(want["pixel_values"]).reshape(-1, 3, 2, 16, 16)
    assert np.abs(got[:, :, None] - frames).max() < 2.5 / 255 / 0.3  # two levels: torchvision rounds in another way


@pytest.mark.parametrize("sizes", [[(256, 256)] * 3, [(288, 416), (640, 128), (320, 256)]])
def test_the_gguf_pair_agrees_with_llama_cpp(build, riffle, tiny, tmp_path, sizes):
    """llama.cpp resizes images in another way, and so do its older builds the table of positions. So the sides are
    multiples of 32, and the table either has the images' size or is the same everywhere."""
    tower, table = tower_weights(96, 301), np.random.default_rng(0).standard_normal((16 * 16, 144), np.float32)
    tower["pos_embed.weight"] = table if sizes[0] == (256, 256) else np.tile(table[0], (len(table), 1))
    model, mmproj = tmp_path / "model.gguf", write_mmproj(tmp_path / "mmproj.gguf", tower)
    riffle("convert", tiny / "qwen35-vision", model, "--type", "f16")
    a, b, c = (png(*size, seed) for seed, size in enumerate(sizes))
    chats = [
        [message("user", a, "What is this?")],
        [message("user", a), message("assistant", "A map."), message("user", b, c, "And these?")],
    ]
    flags = "-m", model, "--mmproj", mmproj, "--port", "{port}", "-t", 1, "-c", 2048, "-np", 1
    with running("llama-server", flags, tmp_path / "log") as url, serve(build, model, "--mmproj", mmproj) as server:
        for messages in chats:
            body = {"messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 20}
            with urllib.request.urlopen(url + "/chat/completions", json.dumps(body).encode()) as response:
                want = json.load(response)
            got = server.post("/v1/chat/completions", body)
            theirs = want["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            theirs = [top["logprob"] for top in theirs if top["bytes"]][:8]  # it offers the padding too
            ours = [
                top["logprob"] for top in got["choices"][0]["logprobs"]["content"][0]["top_logprobs"] if top["bytes"]
            ][:8]
            print(f"largest difference {np.abs(np.subtract(ours, theirs)).max():.4f}")
            assert got["usage"]["prompt_tokens"] == want["usage"]["prompt_tokens"]
            assert ours == pytest.approx(theirs, abs=0.02)


if __name__ == "__main__":
    results = {name: expected(Path(sys.argv[1]) / "qwen35-vision", name) for name in CHATS}
    lines = [
        f'"{name}": {json.dumps({"prompt_tokens": n, "top": rows.round(4).tolist()})}'
        for name, (n, rows) in results.items()
    ]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
