"""Seeds: the expressions and statements that are compared with jinja2, and a chat template for each kind of chat."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "text"))
from jinja_cases import EXPRESSIONS, STATEMENTS

CHAT = """{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}
<|im_start|>{{ m.role }}
{{ m.content.split('</think>')[-1] | trim }}
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}{{ tools | tojson if tools }}{{ '<|im_start|>assistant\\n<think>' if add_generation_prompt }}"""
PLAIN = "{% for m in messages %}{{ m.role ~ ': ' ~ m.content }}{% endfor %}"

seeds = [(0, source.replace("people", "messages")) for source in [*EXPRESSIONS, *STATEMENTS]]
seeds += [(choice, source) for choice in range(1, 256, 17) for source in (CHAT, PLAIN)]
for i, (choice, source) in enumerate(seeds):
    Path(sys.argv[1], f"seed-{i}").write_bytes(bytes([choice]) + source.encode())
