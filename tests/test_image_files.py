"""Image files: each is read as it is displayed and scaled into the budget, or refused with its cause."""

import io
import random
import resource
import struct
import time
from pathlib import Path

import numpy as np
import pytest
from image_tools import (
    file_of,
    message,
    patches,
    picture,
    png,
    png_chunk,
    raw_png,
)
from PIL import Image, ImageOps
from serving import serve
from test_images import CHAT, error_of, work
from tiny_vision import PROCESSOR


@pytest.fixture(scope="module")
def model(tiny):
    return tiny / "qwen35-vision"


@pytest.fixture(scope="module")
def server(build, model):
    with serve(build, model) as server:
        yield server


def pixels_of(build, model, file, *max_tokens):
    """The resized image, rebuilt from its patches."""
    (n_rows, n_cols), values = patches(build, model, file, *max_tokens)
    planes = values.reshape(n_rows, n_cols, 2, 2, 3, 16, 16).transpose(0, 2, 5, 1, 3, 6, 4)
    return np.rint(
        255 * (planes.reshape(32 * n_rows, 32 * n_cols, 3) * PROCESSOR["image_std"] + PROCESSOR["image_mean"])
    )


def as_displayed(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def resized(image, like):
    """Rows first, as torchvision does. Pillow's own order depends on its version."""
    height, width, _ = like.shape
    return np.asarray(image.resize((width, image.height), Image.BICUBIC).resize((width, height), Image.BICUBIC))


def turned(orientation):
    exif = Image.Exif()
    exif.endian = "<>"[orientation % 2]
    exif[0x112] = orientation
    return exif


def animated_with_a_border():
    """The encoder stores only the part of the first frame that is not transparent."""
    canvas = Image.new("RGBA", (160, 120))
    canvas.paste(RGB, (40, 30))
    return file_of(canvas, "WEBP", lossless=True, save_all=True, append_images=[canvas.rotate(180)])


def with_chunk(file, kind, data):
    return file[:33] + png_chunk(kind, data) + file[33:]


RGB, RGBA = picture(101, 75), picture(101, 75, channels=4)
FILES = {
    "RGB": lambda: file_of(RGB),
    "RGBA": lambda: file_of(RGBA),
    "grey": lambda: file_of(RGB.convert("L")),
    "grey with alpha": lambda: file_of(RGBA.convert("LA")),
    "one bit": lambda: file_of(RGB.convert("1")),
    "palette": lambda: file_of(RGB.quantize(13), bits=4),
    "palette with alpha": lambda: file_of(RGBA.quantize(50)),
    "transparent colour": lambda: file_of(RGB, transparency=RGB.getpixel((0, 0))),
    "turned PNG": lambda: file_of(RGB, exif=turned(8)),
    "grey JPEG": lambda: file_of(RGB.convert("L"), "JPEG"),
    "CMYK JPEG": lambda: file_of(RGB.convert("CMYK"), "JPEG"),
    "progressive JPEG": lambda: file_of(RGB, "JPEG", progressive=True, restart_marker_blocks=2),
    "JPEG with a trailer": lambda: file_of(RGB, "JPEG") + b"\xff\xd8 a motion photo's video",
    **{f"JPEG turned {i}": lambda i=i: file_of(RGB, "JPEG", exif=turned(i)) for i in range(1, 9)},
    "WebP": lambda: file_of(RGB, "WEBP"),
    "WebP with alpha": lambda: file_of(RGBA, "WEBP"),
    "lossless turned WebP": lambda: file_of(RGBA, "WEBP", lossless=True, exif=turned(6)),
    "animated WebP": lambda: file_of(RGB, "WEBP", lossless=True, save_all=True, append_images=[picture(101, 75, 1)]),
    "animated WebP with a border": animated_with_a_border,
    "PNG with much metadata": lambda: with_chunk(file_of(RGB), b"prVt", bytes(9 << 20)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_it_is_displayed(build, model, name):
    file = FILES[name]()
    got = pixels_of(build, model, file)
    assert np.abs(got - resized(as_displayed(file), got)).max() <= (2 if "JPEG" in name or "alpha" in name else 0)


def test_sixteen_bits_and_interlacing(build, model):
    want = np.asarray(picture(64, 64))
    for colour, values in (2, want), (0, want[:, :, :1]):
        rows = b"".join(b"\0" + (row.astype(">u2") * 257).astype(">u2").tobytes() for row in values)
        assert (pixels_of(build, model, raw_png(64, 64, 16, colour, rows)) == values).all()
    passes = (0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)
    rows = b"".join(b"\0" + row.tobytes() for y, x, down, across in passes for row in want[y::down, x::across])
    assert (pixels_of(build, model, raw_png(64, 64, 8, 2, rows, interlace=1)) == want).all()


@pytest.mark.parametrize("seed", range(12))
def test_any_size_is_scaled_into_the_budget(build, model, seed):
    rng = random.Random(seed)
    width, height, max_tokens = int(2 ** rng.uniform(3, 10)), int(2 ** rng.uniform(3, 10)), rng.choice([1, 5, 30, 2048])
    got = pixels_of(build, model, png(width, height, seed), max_tokens)
    assert got.size // 3 // 32**2 <= max_tokens
    assert (got == resized(picture(width, height, seed), got)).all()


def with_claimed_size(kind, width, height):
    if kind == "PNG":
        return raw_png(width, height, 8, 2, bytes(100))
    if kind == "JPEG":
        file = file_of(RGB, "JPEG")
        at = file.index(b"\xff\xc0") + 5
        return file[:at] + struct.pack(">HH", height, width) + file[at + 4 :]
    file = file_of(RGB, "WEBP", lossless=True)  # it has 14 bits for each side
    return file[:21] + struct.pack("<I", min(width, 16384) - 1 | min(height, 16384) - 1 << 14) + file[25:]


def test_bad_files_are_refused_quickly_under_a_memory_cap(build, model, sanitizer):
    with serve(build, model, "--device", "cpu", "--context", 4096) as server:
        if not sanitizer:
            used = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[5]) * resource.getpagesize()
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (used + (150 << 20),) * 2)
        start = time.monotonic()
        for kind in "PNG", "JPEG", "WEBP":
            file = file_of(RGB, kind)
            for n_bytes in 20, 100, len(file) // 2, len(file) - 1:
                assert "cut short" in error_of(server, file[:n_bytes]), (kind, n_bytes)
            assert "megapixels; scale it down" in error_of(server, with_claimed_size(kind, 32768, 32768))
            assert "cannot be read" in error_of(server, with_claimed_size(kind, 2000, 2000))
        damaged = {"messages": [message("user", with_claimed_size("PNG", 500, 500))], "stream": True}
        assert server.request(CHAT, damaged).status == 400
        assert "checksum" in error_of(server, png(64, 64)[:80] + b"?" + png(64, 64)[81:])
        assert "crop it" in error_of(server, png(1, 300))
        assert "not a PNG, JPEG or WebP" in error_of(server, file_of(RGB, "GIF"))
        assert time.monotonic() - start < 20
        assert work(server.chat([message("user", png(64, 64))], max_tokens=1)) == (1, 0)


def test_what_the_library_cannot_decode_is_known_from_the_header(server):
    """So in a history it gets the note, and not a blank picture."""
    jpeg = file_of(RGB, "JPEG")
    frame = jpeg.index(b"\xff\xc0")
    files = {
        "hierarchical": jpeg[:frame] + b"\xff\xc5" + jpeg[frame + 2 :],
        "12 bits": jpeg[: frame + 4] + b"\x0c" + jpeg[frame + 5 :],
        "too wide": with_claimed_size("JPEG", 65535, 400),
        "3 bits": raw_png(64, 64, 3, 0, bytes(2000)),
        "no palette": raw_png(64, 64, 8, 3, bytes(65 * 64)),
        "unknown critical chunk": with_chunk(png(64, 64), b"ABCD", b""),
    }
    for name, file in files.items():
        assert "cannot be read" in error_of(server, file), name
        chat = [message("user", file), message("assistant", "Yes."), message("user", "So?")]
        assert "it could not be read" in server.post("/apply-template", {"messages": chat})["prompt"], name


def test_damage_that_a_library_would_pass_over_is_refused(server):
    jpeg = file_of(RGB, "JPEG", restart_marker_blocks=2)
    without_interval = jpeg[: jpeg.index(b"\xff\xd2")] + jpeg[jpeg.index(b"\xff\xd6") :]
    assert "instead of RST2" in error_of(server, without_interval)
    assert "more data than pixels" in error_of(server, raw_png(64, 64, 8, 0, bytes(50 << 20)))


def test_text_may_have_part_of_a_signature(riffle, tmp_path):
    for text in "See the WEBPVP8 chunk.", "The 1AY&SY of bzip2.":
        (tmp_path / "a.txt").write_text(text)
        assert (
            text
            in riffle(
                "compress", "--drafter", "none", "--reranker", "none", "-f", tmp_path / "a.txt", "--", "What?"
            ).stdout
        )
