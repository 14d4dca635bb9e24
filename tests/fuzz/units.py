"""Seeds for units.c: a text of each kind, chats with the request in each place, a trace, and saved documents."""

import json
import sys
from pathlib import Path


def many(text, n):
    return f"\2{text}\1{chr(n)}"


QUESTION = "When was the harbour wall repaired?"
FACT = "Dr. Weber had the harbour wall repaired in 1871, for 1 000 pounds.\n\n"
PROSE = many("The mill stood beside the ferry for many years. Nobody knew its age, i.e. its true one.\n\n", 13)
PASTE = PROSE + FACT + PROSE
CODE = "# Holds things.\nclass Store:\n" + many(
    '    @cached\n    def get(self):\n        """It."""\n        f(x)\n\n', 25
)
TEXTS = [
    "# Town\n\nHarbour\n-------\n\n" + PASTE,
    many("The ferry crossed the river twice a day, and in the well-\nknown winter of that year it did not. So\n", 9),
    "\ufeff" + many("東京は日本の首都です。人口は約1,400万人で、増えています。", 20) + "\u00a0\ufb01\u00ad\r\n",
    "==> a.py <==\n" + CODE + "# A comment, or a heading.\n\nx = f(1)\n",
    "Why?\n\n```c\n"
    + many("/* Adds. */\nint add(int a)\n{\n    goto done;\ndone:\n    return a;\n}\n\n", 25)
    + "```\n",
    "| part | price |\n|---|---|\n" + many("| bolt | 3 |\n", 9),
    "Stock;;\npart;note;price\n" + many('bolt;"two\nlines";3,5\nnut;;1\n', 9),
    '{"kind":"parts","items":[' + many('{"id":123,"note":"a } \\" b\\n","sizes":[1,2,3]},', 40) + "{}]}\n",
    many("2024-05-01 10:00:02 ERROR crashed\n  at main.c:3\n", 9),
    "diff --git a/x b/x\n--- a/x\n+++ b/x\n" + many("@@ -1 +1 @@\n-a\n+b\n", 9),
]
SYSTEM, USER, ASSISTANT, TOOL, ASKS = "\x10", "\x11", "\x12", "\x13", "\x15"
CHATS = [
    [f"{USER}{PASTE}{QUESTION}\nAnswer briefly."],
    [f"{USER}Question:\n{QUESTION}\n\n<doc>\n{PASTE}</doc>\nPlease use my words."],
    [f"{USER}{PROSE}1. Who built it?\n2. Who paid\nfor it?\n\n{PASTE}"],
    [f"{SYSTEM}{QUESTION}", USER + many("Q: How is it opened?\nA: To the left.\n\n", 80)],
    [
        f"{ASKS}{PASTE}How old is the mill?",
        f"{ASSISTANT}Old.",
        f"{ASKS}{QUESTION}",
        f"{ASSISTANT}1871",
        f"{USER}And why?",
    ],
    [f"{ASKS}```\n{PASTE}```\nSummarise this.", f"{ASSISTANT}A mill.", f"{USER}{PASTE}{QUESTION}"],
    [f"{USER}{QUESTION}", f"{TOOL}{PASTE}", f"{TOOL}{CODE}"],
    [f'{USER}{{"text": "{PASTE}", "question": "{QUESTION}"}}'],
]
TRACE = {"version": 1, "question": "é", "text": "# A\nOne é.\nTwo.", "signals": ["words"], "flat": False}
TRACE["units"] = [[4, 2, -1, -0.5, 0, 0, 0], [12, 9, 0, 1.5, 1, 0, 0], [16, 9, 0, 0, 0, 0, 0]]
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]

seeds = [f"\0\x40{QUESTION} id 123\0ferry\0{text}" for text in TEXTS]
seeds += [f"\1\x20{flags}\0\0" + "\0".join(chat) for chat in CHATS for flags in "\x03\x04\x1a"]
seeds += [f"\1\x20\x0b{QUESTION}\0Weber\0" + CHATS[0][0], "\2\x7f" + json.dumps(TRACE)]
saved = [b"\3\x40" + "Un café.\r\n東京 😀\r".encode(form, "ignore") for form in ENCODINGS]
for i, seed in enumerate([seed.encode() for seed in seeds] + saved):
    (Path(sys.argv[1]) / f"seed-{i}").write_bytes(seed)
