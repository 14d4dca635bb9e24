"""Seeds for documents.c: pages with columns and gaps, patterns, rules, and lines in each encoding."""

import sys
from pathlib import Path

COLUMNS = "a b c d e   f g h i j\n" * 5
seeds = [
    f"\0{COLUMNS}\f\f \n\fone\fé\n\f".encode(),
    f"\0{COLUMNS}\f\0a b\n\f\0Syntax Error: Missing language pack".encode(),
    b"\1*[!a-c]?\\*.[[:digit:]]\0xd1*.5",
    b"\1a*[]x-z]b\0a-yb",
    b"\2src/a/b.o\0# c\n*.o \n!/src/**/b.?\r\nbuild/\nsrc/**\n",
]
for i, name in enumerate(["utf-16", "utf-8", "utf-16-le", "utf-32-be", "cp1252", "shift_jis", "gb18030"]):
    seeds.append(bytes([3, i, 2]) + "Un café.\r\n東京 😀\r\n\nend".encode(name, "ignore"))
for i, seed in enumerate(seeds):
    Path(sys.argv[1], f"seed-{i}").write_bytes(seed)
