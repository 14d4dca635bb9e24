"""Seeds: a small vocabulary for each algorithm, under each setting."""

import struct
import sys
from pathlib import Path

NORMAL, UNKNOWN, CONTROL, ADDED = "0", "3", "4", "5"
TEXT = "abaab aab's  12\n<s><t>é e\u0301 世 <b>Ab, b"
CHARSMAP = struct.pack("<5I", 16, 96 << 10, 0, 1 << 10 | 1 << 8 | ord("b"), 1 << 31) + b"a \0"  # as in tokenizer.py
VOCABULARIES = [
    ["a", "b", "▁", "é", "a a", "a b", "b a", "▁ ▁", "▁ ab", "ab aa"],
    ["a a", "a b", "Ġ Ġ", "Ġ ab", "Ã ©", "1 2", "aa aa"],
    ["▁", "a", "b", "▁a", "ab", "aa", "baa", "世"],
    ["[UNK]", "▁a", "▁ab", "a", "b", "aa", "▁e", "▁世", "▁,"],
]

for algorithm, tokens in enumerate(VOCABULARIES):
    lines = [f"{NORMAL}{chr(60 - i // 2)}{token}" for i, token in enumerate(tokens)]
    lines += [f"{UNKNOWN}0<unk>", f"{CONTROL}0<s>"]
    for settings in range(algorithm, 128, 4):
        added = [f"{ADDED}0{token}" for token in ("<t>", "<b>", "▁▁")] if settings % 3 == 0 else []
        seed = bytes([settings]) + f"{TEXT}\0{chr(10).join(lines + added)}\0".encode()
        Path(sys.argv[1], f"seed-{settings}").write_bytes(seed + CHARSMAP * (settings % 16 == 2))
