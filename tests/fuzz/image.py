"""Seeds: small images of each format, in each of its kinds."""

import sys
from pathlib import Path

from PIL import Image

exif = Image.Exif()
exif[0x112] = 6
grey = Image.linear_gradient("L").resize((19, 11))
colour = Image.merge("RGBA", [grey, grey.rotate(90), grey.rotate(40), grey.rotate(180)])
SEEDS = [
    *(("PNG", mode, {}) for mode in ("1", "LA", "P", "RGBA", "I;16")),
    *(("JPEG", mode, {"progressive": mode == "RGB"}) for mode in ("L", "RGB", "CMYK")),
    ("WEBP", "RGBA", {}),
    ("WEBP", "RGB", {"lossless": True}),
    ("WEBP", "RGB", {"save_all": True, "append_images": [grey]}),
    ("JPEG", "RGB", {"restart_marker_blocks": 1, "subsampling": 0, "optimize": True}),
    ("PNG", "RGB", {"transparency": (0, 0, 0), "save_all": True, "append_images": [grey.convert("RGB")]}),
]
for i, (kind, mode, options) in enumerate(SEEDS):
    (grey if mode == "I;16" else colour).convert(mode).save(Path(sys.argv[1], f"seed-{i}"), kind, exif=exif, **options)
framed = Image.new("RGBA", (31, 20))
framed.paste(colour, (6, 4))
framed.save(Path(sys.argv[1], "seed-offset"), "WEBP", save_all=True, append_images=[framed.rotate(180)])
