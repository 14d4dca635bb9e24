"""Seeds: a config file with each construct, in several encodings; and a line for each option in the manual."""

import re
import sys
from pathlib import Path

CONFIG = """# a comment
port = 8081
--compress-tools
; another
["a café"] # its settings
ctx_size=4096
system = "two\\nlines \\"quoted\\" \\u00e9" # a comment
grammar = 'root ::= "a" # b'
"""
for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
    Path(sys.argv[1], f"seed-{encoding}").write_bytes(CONFIG.replace("\n", "\r\n").encode(encoding))

VALUES = "1", "0.5", "2h", "4GiB", "auto", "on", "3,1", "8000:0.5 9000:0.2", '{"a": 1}', "q8_0", "a/b:c", "chatml"
manual = (Path(__file__).parents[2] / "docs/commands.md").read_text(encoding="utf-8")
for name in sorted(set(re.findall(r"--([a-z][-a-z0-9]+)", manual))):
    Path(sys.argv[1], f"seed-{name}").write_text(f"{name}\n")
    Path(sys.argv[1], f"seed-{name}-sections").write_text(f"{name} = 1\n[a]\nmodel = m\n{name} = 1\n[b]\n")
    for i, value in enumerate(VALUES):
        Path(sys.argv[1], f"seed-{name}-{i}").write_text(f"{name} = {value}\n")
