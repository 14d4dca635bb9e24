"""Seeds for dialects.c: between them, the bodies use every field that riffle reads."""

import base64
import io
import json
import sys
from pathlib import Path

from PIL import Image

CHAT, TEXT, RESPONSES, MESSAGES, DASHBOARD, COUNT, COMPRESS, TOKENIZE, DETOKENIZE, TEMPLATE = range(10)
COMPLETION, INFILL, OLLAMA_CHAT, OLLAMA_GENERATE, COUNT_CHAT, FILE_TEXT = range(10, 16)
Image.new("1", (1, 1)).save(png := io.BytesIO(), "PNG")
IMAGE = base64.b64encode(png.getvalue()).decode()
HISTORY = b'[{"role":"user","content":"A"},{"role":"assistant","content":"B"}]'
CONTEXT = [int.from_bytes(HISTORY[i : i + 3].ljust(3), "big") for i in range(0, len(HISTORY), 3)]
LONG = "".join(f"Shelf {i} holds dust.\n\n" for i in range(50)) + "What is on shelf 7?"
HELLO = [{"role": "user", "content": "Hello."}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "x+"}
CALL = {"name": "f", "arguments": '{"a": 1}'}
FILE = {"filename": "a.txt", "file_data": "data:text/plain;base64,//5IAGkADQAKAA=="}
SAMPLING = {
    **dict.fromkeys(["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repeat_penalty"], 0.5),
    **dict.fromkeys(["top_k", "repeat_last_n", "seed", "n", "top_logprobs", "n_predict"], 2),
    **dict.fromkeys(["ignore_eos", "logprobs", "enable_thinking", "add_generation_prompt"], True),
    "logit_bias": {"5": 1, "the end": -1},
    "stream_options": {"include_usage": True},
    "chat_template_kwargs": {"a": 1},
    "reasoning_effort": "low",
    "stop": ["a"],
}
WISH = {"compress": "on", "keep": 0.2, "query": "dust", "pins": ["Shelf 3"], "speculate": "off"}


def text(words, kind="text"):
    return {"type": kind, "text": words}


CHATS = [
    {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": FORMAT}} | SAMPLING,
    {"messages": [*HELLO, {"role": "assistant", "content": "A"}], "continue_final_message": True, "json_schema": {}},
    {"messages": [{"role": "user", "content": [{"type": "file", "file": FILE}]}], "modalities": ["text"]},
    {
        "messages": [{"role": "system", "content": "A"}, {"role": "user", "content": [text(LONG), text("?")]}],
        "riffle": WISH,
        "max_completion_tokens": 5000,
    },
    {
        "messages": [
            {"role": "developer", "content": "x-anthropic-billing-header: 1\nA"},
            {"role": "user", "content": [text("B"), {"type": "image_url"}, {"type": "image_url", "image_url": IMAGE}]},
            {"role": "assistant", "reasoning_content": "C", "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": {"rows": 1}},
            {"role": "assistant", "function_call": CALL, "tool_calls": [{"custom": {"name": "g", "input": "x"}}]},
            {"role": "system", "content": "D"},
            {"role": "user", "content": "E"},
        ],
        "tools": [
            {"type": "function", "function": {"name": "f", "description": "F", "parameters": SCHEMA}},
            {"type": "custom", "custom": {"name": "g", "format": {"grammar": GRAMMAR}}},
        ],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "parallel_tool_calls": False,
    },
]
ITEMS = [
    {"role": "user", "content": [text("A", "input_text"), {"type": "input_file"} | FILE]},
    {"type": "agent_message", "author": "a", "recipient": "b", "content": [text("A", "input_text")]},
    {"type": "reasoning", "summary": [text("B", "summary_text")], "content": []},
    {"type": "message", "role": "assistant", "content": [text("C", "output_text"), {"type": "refusal"}]},
    {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": '{"cut'},
    {"type": "function_call_output", "call_id": "1", "output": "D"},
    {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "x"},
    {"type": "custom_tool_call_output", "call_id": "2", "output": [text("E", "input_text")]},
]
TOOLS = [
    {"type": "custom", "name": "g", "format": GRAMMAR},
    {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]},
    {"type": "web_search"},
]
ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": [{"name": "g"}, {"namespace": "n", "name": "f"}]}
RESPONSE_BODIES = [
    {"instructions": "A", "input": ITEMS, "tools": TOOLS, "tool_choice": ALLOWED, "max_output_tokens": 9},
    {"input": "A", "text": {"format": FORMAT}, "include": ["message.output_text.logprobs"], "top_logprobs": 1},
    {"input": LONG, "riffle": WISH, "reasoning": {"effort": "high", "enabled": True}, "metadata": {"a": "b"}},
]
DOCUMENTS = [
    {"type": "document", "title": "A", "source": {"type": "text", "data": "B"}},
    {"type": "document", "source": {"type": "content", "content": [text("C")]}},
    {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0xLjQKAAE="}},
    {"type": "image", "source": {"type": "base64", "data": IMAGE}},
    {"type": "tool_reference", "tool_name": "f"},
    {"type": "search_result", "title": "D", "content": [text("E")]},
]
BLOCKS = [{"type": "thinking", "thinking": "F"}, {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]
MESSAGE_BODIES = [
    {
        "system": [text("G")],
        "messages": [
            {"role": "user", "content": DOCUMENTS},
            {"role": "assistant", "content": BLOCKS},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "H"}, text("I")]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        "max_tokens": 9,
    },
    {
        "messages": [*HELLO, {"role": "assistant", "content": "A"}],
        "thinking": {"type": "enabled"},
        "output_config": {"format": FORMAT, "effort": "medium"},
        "stop_sequences": ["a"],
        "max_tokens": 9,
    },
]
OLLAMA = {"model": "a:latest", "options": SAMPLING | {"num_predict": 9}, "keep_alive": "1h30m", "top_logprobs": 2}
OLLAMA_MESSAGES = [
    {"role": "user", "content": "A", "images": [IMAGE]},
    {"role": "assistant", "thinking": "B", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]},
    {"role": "tool", "tool_name": "f", "content": "C"},
]
BODIES = {
    COMPLETION: [
        {"prompt": "A", "n_probs": 2, "return_tokens": True} | SAMPLING,
        {"prompt": [["A", 1], {"prompt_string": "B"}], "response_fields": ["content", "timings/prompt_n"]},
    ],
    INFILL: [
        {"input_prefix": "A", "input_suffix": "B", "prompt": "C", "input_extra": [{"filename": "a", "text": "D"}]}
    ],
    OLLAMA_CHAT: [
        OLLAMA
        | {"messages": OLLAMA_MESSAGES, "tools": [{"type": "function", "function": {"name": "f"}}], "think": "low"},
        {"keep_alive": 0},
    ],
    OLLAMA_GENERATE: [
        OLLAMA | {"prompt": "A", "system": "B", "format": SCHEMA, "think": True},
        OLLAMA | {"prompt": "A", "raw": True, "format": "json"},
        {"prompt": "A", "suffix": "B"},
        {"prompt": "A", "context": CONTEXT, "images": [IMAGE], "keep_alive": "-1.5ms", "logprobs": True},
    ],
    CHAT: CHATS,
    TEXT: [{"prompt": "A", "echo": True, "best_of": 1} | SAMPLING, {"prompt": [[1, 2], "B"], "echo": True}],
    RESPONSES: RESPONSE_BODIES,
    MESSAGES: MESSAGE_BODIES,
    DASHBOARD: CHATS[3:4],
    COUNT: MESSAGE_BODIES[:1],
    COMPRESS: [{"document": LONG, "question": "Dust?", "keep": 0.5, "trace": True}],
    TOKENIZE: [{"content": "é<|im_end|>", "add_special": True, "parse_special": False, "with_pieces": True}],
    DETOKENIZE: [{"tokens": [1, 200]}],
    TEMPLATE: CHATS[:1],
    COUNT_CHAT: CHATS[4:],
    FILE_TEXT: [{"file": IMAGE}, {"file": FILE["file_data"]}],
}

seeds = [
    f"{chr(ord('0') + route)}{back_end}{json.dumps(body | {'stream': stream})}".encode()
    for route, bodies in BODIES.items()
    for body in bodies
    for back_end in range(3)
    for stream in (False, True)
]
seeds += [
    b"70" + '{"content": "é😀"}'.encode(name, "replace") for name in ("utf-16", "utf-16-be", "utf-8-sig", "latin-1")
]
for number, seed in enumerate(seeds):
    (Path(sys.argv[1]) / f"seed-{number}").write_bytes(seed)
