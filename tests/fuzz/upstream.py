"""Seeds for upstream.c: each kind of server, with each form of reply and of refusal."""

import itertools
import json
import sys
from pathlib import Path

STREAMED, LONG_PROMPT, TWO_REPLICAS = 1, 2, 4
OK, BAD, UNAUTHORISED, NOT_FOUND, TOO_LARGE, BUSY, FAILED, DOWN, MOVED, BROKEN_OFF = "0123456789"


def answer(value, status=OK):
    return status + json.dumps(value)


def chunk(delta=None, **fields):
    return {"id": "1", "choices": [{"index": 0, "delta": delta or {}} | fields]}


def stream(*events, newline="\n", status=OK):
    lines = (f"data: {event if isinstance(event, str) else json.dumps(event)}" for event in events)
    return status + "".join(line + 2 * newline for line in lines)


def calls(index, **function):
    return {"tool_calls": [{"index": index, "id": f"c{index}", "function": function}]}


TOKENS = answer({"tokens": [0] * 20})
SERVERS = [  # /v1/models, /props, /api/ps, /tokenize
    [NOT_FOUND] * 4,
    [answer({"data": [{"id": "only"}]}), answer({"default_generation_settings": {"n_ctx": 600}}), NOT_FOUND, TOKENS],
    [
        answer({"data": [{"id": "big", "owned_by": "vllm", "max_model_len": 900}, {"context_length": 9}]}),
        "",
        "",
        TOKENS,
    ],
    [answer({"data": []}), NOT_FOUND, answer({"models": [{"name": "big:latest", "context_length": 400}]}), NOT_FOUND],
]
COUNTS = {
    "usage": {
        "prompt_tokens": 400,
        "completion_tokens": 2,
        "prompt_tokens_details": {"cached_tokens": 1},
        "completion_tokens_details": {"reasoning_tokens": 1},
    },
    "timings": {"cache_n": 1, "prompt_n": 399, "prompt_ms": 9.5, "predicted_n": 2, "predicted_ms": 1.5},
}
TEXT = stream(chunk({"reasoning": "A"}), chunk({"content": "é"}, finish_reason="stop", stop_reason="END"), "[DONE]")
MESSAGE = {"content": "A", "reasoning_content": "B"} | calls(0, name="f", arguments={"a": 1})
REPLIES = [
    [TEXT],
    [answer({"choices": [{"message": MESSAGE, "finish_reason": "tool_calls"}]} | COUNTS)],
    [stream({"choices": [{"text": "A", "finish_reason": "length"}]}, {"choices": []} | COUNTS, newline="\r\n")],
    [
        stream(
            chunk(calls(0, name="g", arguments='{"input":')),
            chunk(calls(1, name="f") | {"content": "A"}),
            chunk(calls(0, arguments='"x"}'), finish_reason="tool_calls"),
        )
    ],
    [OK + '\ufeff: ping\revent: a\rdata: {"choices":\rdata: []}\r\rerror: {"code": 503, "message": "A"}\r\r'],
    [stream(chunk({"content": "A"}), chunk(finish_reason="abort"), status=BROKEN_OFF)],
    [answer({"error": {"message": "No the-upstream-key", "type": "a", "code": "b", "param": "c"}}, UNAUTHORISED)],
    [answer({"detail": "The model big does not exist"}, NOT_FOUND), TEXT],
    [answer({"error": "The template wants a user message"}, FAILED), TEXT],
    [answer({"error": {"type": "exceed_context_size_error", "n_prompt_tokens": 800, "n_ctx": 500}}, BAD), TEXT],
    [answer({"object": "error", "message": "maximum context length is 500 tokens; 700 in the messages"}), TEXT],
    [BUSY + "<html>", TEXT],
]

for number, (route, replies, streamed) in enumerate(itertools.product(range(5), REPLIES, (0, STREAMED))):
    options = streamed | (LONG_PROMPT | TWO_REPLICAS if len(replies) > 1 else 0)
    text = f"{route}{options}{route}" + "\f".join(SERVERS[(route + number // 2) % len(SERVERS)] + replies)
    padding = "\f" * (-len(text.encode()) % 4)  # so that it goes the whole way
    (Path(sys.argv[1]) / f"seed-{number}").write_bytes((text + padding).encode())
