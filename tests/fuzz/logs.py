"""Seeds: logs with variables, rare codes, colours, traces and long lines, and texts that are not logs."""

import sys
from pathlib import Path

LOGS = [
    [
        "?10:00:\1 INFO user \2 came in",
        "@10:01:00 ERROR disk sda failed",
        "E  at f(a.c:\1)",
        "?10:02:\1 ok now 0 failed",
    ],
    ["?GET /a/\1 gave 200 in \1 ms", "?GET /b gave 200 in 1 ms", "@GET /b gave 500 in 1 ms", "A\3 sda \3"],
    ['?{"level":"info","n":\1}', '?{"a":\1}', "@ValueError: sda", "E\x1b[31mtest_\2\x1b[0m panicked at \3", "E"],
    ["?| \2 | \1 |", "?- an item of \2.", "O<a> b c </a>", "Oa,b;c d e"],
]
for i, lines in enumerate(LOGS):
    for share in (4, 41, 255):
        Path(sys.argv[1], f"seed-{i}-{share}").write_bytes(bytes([share]) + "\n".join(["Why sda?", *lines]).encode())
