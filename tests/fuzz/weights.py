"""Seeds: for each type, random blocks with moderate scales, and blocks of one byte."""

import random
import sys
from pathlib import Path

N_TYPES = 31
rng = random.Random(0)
moderate = [byte for byte in range(256) if 0x28 <= byte & 0x7F < 0x48]
for kind in range(N_TYPES):
    for i, blocks in enumerate([bytes(rng.choices(moderate, k=421)), rng.randbytes(211), b"\xff", b"\x77", b"\x80"]):
        Path(sys.argv[1], f"seed-{kind}-{i}").write_bytes(bytes([kind, 33 if i == 0 else 1, i, kind + i]) + blocks)
