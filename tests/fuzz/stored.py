"""Seeds for stored.c: stored.py CORPUS TINY_MODELS"""

import json
import sys
from pathlib import Path

PAGES, STATES, VIEW_TEXT, VIEW_FIELDS, TUNING, PROFILE, SELF_TEST = range(7)
FEATURES = "words_unit words_passage drafter_unit drafter_passage reranker_passage brevity lead neighbour link"


def result(median, **conditions):
    return {"median": median, "conditions": conditions}


def passage(message, host, start, length):
    return bytes([message, host, start // 2]) + length.to_bytes(2, "big")


RATES = {"prefill": result(90.5, date="2026-01-02"), "scoring_words": result(1e5, signature=f"{1:016x}")}
RECORDS = [
    (VIEW_TEXT, {"messages": 3, "keep": 0.5, "wish": "00ff", "passages": [[0, 0, 20, 0]], "check": "1234"}),
    (TUNING, {"results": RATES}),
    (TUNING, {"results": RATES | {f"draft_width_{n}": {"median": 1 + n / 8} for n in range(16)}}),
    (PROFILE, {"heads": [[2, 0], [2, 3]], "lift": 0.5}),
    (PROFILE, {"heads": [[2, 1]], "lift": 2, "weights": dict.fromkeys(FEATURES.split(), 1.5)}),
    (SELF_TEST, {"riffle": "0.1.0", "model": "m", "failures": ""}),
    (SELF_TEST, {"riffle": "0.1.0", "model": "m", "failures": "language: 9 bits"}),
]
EDITS = [
    b"",
    b"\0\1\1\x08\2\n",  # a later version
    b"\0\1\2\0\1\0\n",  # cut short
    b"\0\1\xf8\0\0\x40\xff\x7f\n",  # NaN, with a checksum to match
    b"\0\0\0\1\x88\0\1\0\x7b\n",
    b"\x30\0\0\0\5\x7f\xff\xff\xff\xff\xff\xff\xff\6\0.tmp-abcdef/\6\1" + b"9/",  # a small budget, a late time, litter
]
VIEWS = [
    b"\2\x40" + passage(0, 0, 0, 60) + passage(0, 0, 200, 90) + passage(2, 2, 100, 50),
    b"\4\x40" + passage(0, 0, 0, 0) + passage(2, 2, 40, 50) + passage(0, 4, 300, 40),
]

seeds = [bytes([kind]) + json.dumps({"version": n} | fields).encode() for kind, fields in RECORDS for n in (1, 2)]
seeds += [bytes([kind]) + edits for kind in (PAGES, STATES) for edits in EDITS]
seeds += [bytes([VIEW_FIELDS]) + view for view in VIEWS]
for i, seed in enumerate(seeds):
    (Path(sys.argv[1]) / f"seed-{i}").write_bytes(seed)
