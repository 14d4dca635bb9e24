"""Seeds: a reply of each form, under each setting."""

import sys
from pathlib import Path

ARGUMENTS = '{"text": "a\\n\\u00e9 😀", "n": -1.5e3, "list": [True, {"k": null},]}'
VALUES = {"text": "a\n</parameter>\nb", "n": "12", "note": "null", "loop": "[1]", "any": "None", "list": ["it's"]}
PARAMETERS = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in VALUES.items())
XML_CALL = f"<tool_call>\n<function=edit>\n{PARAMETERS}</function>\n</tool_call>"
ITEM = f'{{"name": "edit", "arguments": {ARGUMENTS}}}'
NEXT = "<|start|>assistant"

# The row of the call format (from 1) and of the reasoning format (from 0) in src/chat/formats.c, and a reply.
REPLIES = [
    (0, 5, "<think>\nHm.\n</think>\n\nHé, one two STOP"),
    (1, 5, f"Sure.\n<tool_call>\n{ITEM}\n</tool_call>\nDone. {ITEM}</tool_call>"),
    (1, 5, '<tool_call>[{"arguments": "{\\"n\\": 0.1}", "name": "edit"}, {"name": "b"}]</tool_call>'),
    (2, 5, XML_CALL),
    (2, 5, f"Like `this`:\n```\n{XML_CALL}\n```\n~~~\n{XML_CALL}"),
    (3, 0, f'<|tool_call|>[{ITEM}, {{"arguments": {{}}, "name": "b"}}]'),
    (3, 0, "<think>Hm.</think><response>One </response> two</response>"),
    (4, 5, f'```json\n{{"type": "function", "name": "edit", "parameters": {ARGUMENTS}}}\n```'),
    (5, 1, '<|channel>thought\nHm.<channel|><|tool_call>call:edit{n:[{k:1}],text:<|"|>a"\n<|"|>}<tool_call|>'),
    (
        6,
        2,
        f"<|channel|>analysis<|message|>Hm.<|end|>{NEXT} to=functions.edit<|channel|>commentary<|message|>{ARGUMENTS}",
    ),
    (
        7,
        3,
        f' to=self<|message|>Hm.<|eom|>{NEXT} to=edit<|message|><atem:function_calls>\n<atem:invoke name="edit">\n'
        '<atem:parameter name="n">1</atem:parameter>\n</atem:invoke>\n</atem:function_calls>',
    ),
    (8, 4, f'[TOOL_CALLS][{ITEM[:-1]}, "id": "abcdefghi"}}]'),
    (9, 4, f"[THINK]Hm.[/THINK][TOOL_CALLS]edit[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}[TOOL_CALLS]b[ARGS]{{}}"),
    (10, 5, "<tool_call>edit<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>"),
    (11, 5, '<minimax:tool_call><invoke name="edit"><parameter name="n">1</parameter></invoke></minimax:tool_call>'),
    (12, 5, f"<function=edit>{ARGUMENTS}</function>"),
    (13, 5, f"<TOOLCALL>[{ITEM}]</TOOLCALL>"),
    (14, 5, f"<tool_calls>[{ITEM}]</tool_calls>"),
]

for i, (calls, reasoning, reply) in enumerate(REPLIES):
    for start in range(3):
        for flags in (8, (5 * i + 21 * start) % 64):
            settings = bytes([calls, 3 * reasoning + start, flags])
            Path(sys.argv[1], f"seed-{i}-{start}-{flags}").write_bytes(settings + f"STOP,é t\n{reply}".encode())
for calls in range(1, REPLIES[-1][0] + 1):
    for flags in (64, 192):
        Path(sys.argv[1], f"seed-value-{calls}-{flags}").write_bytes(bytes([calls, 0, flags]) + b'\n 1 < "2" \\ }\n')
