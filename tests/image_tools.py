"""What the tests of images share: pictures, their files, and chats that have them."""

import base64
import io
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

RECORDED = Path(__file__).parent / "oracle" / "image_log_probs.json"
N_REPLY_TOKENS = 6


def picture(width, height, seed=0, channels=3):
    """Waves with hard-edged blocks and some noise, from integers alone, so that it is the same everywhere."""
    y, x, c = np.ogrid[:height, :width, :channels]
    waves = np.abs((x * (3 + c + seed) + y * (7 - 2 * c) + 50 * seed) % 400 - 200)
    blocks = (x // 23 * 5 + y // 17 * 3 + c + seed) % 7 == 0
    noise = (x * x * 31 + y * y * 17 + x * y * 7 + c * 11) % 50
    return Image.fromarray(np.where(blocks, 255 * ((x // 23 + c) % 2), waves + noise).astype(np.uint8))


def file_of(image, kind="PNG", **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def png(width, height, seed=0):
    return file_of(picture(width, height, seed), compress_level=1)


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def raw_png(width, height, depth, colour, rows, interlace=0):
    """For what Pillow does not write. `rows` are the scanlines with their filter bytes."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlace))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(rows, 1)) + png_chunk(b"IEND", b"")


def in_base64(file):
    return base64.b64encode(file).decode()


def data_url(file):
    return "data:image/png;base64," + in_base64(file)


def message(role, *parts, **fields):
    """A message of OpenAI's chat API, from texts and the bytes of images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": role, "content": content} | fields


# Roles, each with its texts and the width, height and seed of its pictures. Some are scaled up, and one has more
# patches than a step.
CHATS = {
    "one": [("user", (211, 97, 1), "What is this?")],
    "alone": [("user", (33, 47, 2))],
    "turns": [
        ("system", "Look."),
        ("user", "Is ", (80, 208, 3), " like ", (130, 64, 4), (19, 23, 5), "?"),
        ("assistant", "It is not."),
        ("user", "And this one?", (95, 161, 6)),
    ],
    "large": [("user", "See ", (777, 401, 7), " and say what there is.")],
}


def chat_named(name):
    return [message(role, *(p if isinstance(p, str) else png(*p) for p in parts)) for role, *parts in CHATS[name]]


def top_log_probs(reply):
    """For each token of a reply, the log probabilities of the likeliest few, in descending order."""
    tokens = reply["choices"][0]["logprobs"]["content"]
    return np.array([[top["logprob"] for top in token["top_logprobs"]] for token in tokens])


def ask_log_probs(server, messages, **fields):
    return server.chat(messages, max_tokens=N_REPLY_TOKENS, ignore_eos=True, logprobs=True, top_logprobs=5, **fields)


def patches(build, model, file, *max_tokens):
    """The image's rows and columns of tokens, and its patches as [n, 3, 16, 16]."""
    command = [build / "tests" / "image_patches", model, "-", *map(str, max_tokens)]
    done = subprocess.run(command, input=file, capture_output=True)
    assert done.returncode == 0, done.stderr
    values = np.frombuffer(done.stdout, np.float32)
    return (int(values[0]), int(values[1])), values[2:].reshape(-1, 3, 16, 16)
