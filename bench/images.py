#!/usr/bin/env python3
"""Times the encoding of screenshots: images.py RIFFLE MODEL MMPROJ [FLAG...]

Each is new to the server. The wait is compared with that for a text of as many tokens. FLAGs go to `riffle serve`.
"""

import base64
import io
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from serving import serve

WIDTH, HEIGHT, N_IMAGES = 1920, 1080, 4


def screenshot(seed: int) -> str:
    """Lines of dark specks on white, which PNG compresses about as well as a page of text."""
    rng = np.random.default_rng(seed)
    is_ink = (rng.random((HEIGHT, WIDTH)) < 0.1) & (np.arange(HEIGHT)[:, None] % 24 < 12)
    grey = np.where(is_ink, rng.integers(0, 200, is_ink.shape), 255).astype(np.uint8)
    out = io.BytesIO()
    Image.fromarray(grey).convert("RGB").save(out, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(out.getvalue()).decode()


def main(riffle: str, model: str, mmproj: str, *flags: str) -> None:
    program = Path(riffle).resolve()
    all_flags = "--mmproj", mmproj, "--context", "16384", "--cache-disk", "0", "--threads", "16", *flags
    with serve(program.parent, model, *all_flags, program=program.name) as server:
        for i in range(N_IMAGES):
            parts: list[Any] = [{"type": "image_url", "image_url": {"url": screenshot(i)}}, "What is this?"]
            image = server.chat([{"role": "user", "content": parts}], max_tokens=1)["riffle"]
            text = server.complete([100 + i] * image["prompt_tokens"], max_tokens=1)["riffle"]
            print(
                f"image {i + 1}: {image['prompt_tokens']} tokens on {image['backend']}, encoded in "
                f"{image['encode_ms']:.0f} ms; first token after {image['ttft_ms']:.0f} ms, "
                f"and {text['ttft_ms']:.0f} ms for text",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
