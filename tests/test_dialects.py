"""What each API's requests mean and what its replies look like, on a tiny model with random weights."""

import json
import math
import random

import pytest
from serving import BIT_EXACT, serve

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello."}]
MINIMAL = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    TEXT: {"prompt": "Hello.", "max_tokens": 2},
    RESPONSES: {"input": "Hello.", "max_output_tokens": 2},
    MESSAGES: {"messages": HELLO, "max_tokens": 2},
}
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}}
FUNCTION = {"name": "look_up", "description": "Finds a word.", "parameters": SCHEMA}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

# Shows all that a template is given. With thinking on, the reply begins inside <think>.
TEMPLATE = """{%- for tool in tools or [] -%}{{ tool | tojson }} <tool_call>{"name": ..., "arguments": ...}</tool_call>
{% endfor -%}
{%- if reasoning_effort is defined -%}effort={{ reasoning_effort }} {% endif -%}
{%- if enable_thinking is defined -%}thinking={{ enable_thinking }} {% endif -%}
{%- for message in messages -%}
{{- '<|im_start|>' + message.role + '\\n' -}}
{%- if message.reasoning_content -%}<think>{{ message.reasoning_content }}</think>{%- endif -%}
{{- message.content -}}
{%- for call in message.tool_calls or [] -%}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
{%- endfor -%}
{{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}
{%- if enable_thinking -%}{{- '<think>\\n' -}}{%- endif -%}
{%- endif -%}"""


@pytest.fixture(scope="module")
def server(build, tiny, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    with serve(build, tiny / "llama", "--chat-template-file", template, "--context", 2048, "--alias", "tiny") as server:
        yield server


def token(server, text):
    (only,) = server.post("/tokenize", {"content": text})["tokens"]
    return only


def always(server, text):
    """Settings under which the model writes one token for ever."""
    return {"temperature": 0, "logit_bias": {token(server, text): 100}}


def some_then(server, first, second):
    """Settings under which it writes several of the first token before the penalty lets the second win."""
    biases = {token(server, first): 100, token(server, second): 80}
    return {"temperature": 0, "logit_bias": biases, "frequency_penalty": 2}


def rendered(server, messages, **fields):
    return server.post("/apply-template", {"messages": messages} | fields)["prompt"]


def chat_text(events, key="content"):
    return "".join(choice["delta"].get(key, "") for event in events[:-1] for choice in event["choices"])


def test_a_conversation_means_the_same_in_every_api(server):
    call = {"name": "look_up", "arguments": '{"word": "ferry"}'}
    chat = {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "developer", "content": [{"type": "text", "text": "Be kind."}]},
            {"role": "user", "content": "What is a ferry?"},
            {"role": "assistant", "reasoning_content": "Look.", "content": "Wait.", "tool_calls": [{"function": call}]},
            {"role": "tool", "tool_call_id": "1", "content": "A boat."},
            {"role": "developer", "content": "Hurry."},
            {"role": "user", "content": "Go on."},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "reasoning_effort": "none",
    }
    responses = {
        "instructions": "Be brief.",
        "input": [
            {"role": "developer", "content": "Be kind."},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "What is a ferry?"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Look."}]},
            {"type": "web_search_call", "id": "ws_1"},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "1"} | call,
            {"type": "function_call_output", "call_id": "1", "output": "A boat."},
            {"role": "developer", "content": "Hurry."},
            {"role": "user", "content": "Go on."},
        ],
        "tools": [{"type": "function", "strict": False} | FUNCTION, {"type": "web_search"}],
        "reasoning": {"effort": "none"},
    }
    thought = {"type": "thinking", "thinking": "Look.", "signature": ""}
    use = {"type": "tool_use", "id": "1", "name": "look_up", "input": {"word": "ferry"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "A boat."}]}
    messages = {
        "system": [
            {"type": "text", "text": t} for t in ("x-anthropic-billing-header: cch=1;", "Be brief.\n\nBe kind.")
        ],
        "messages": [
            {"role": "user", "content": "What is a ferry?"},
            {
                "role": "assistant",
                "content": [thought, {"type": "redacted_thinking"}, {"type": "text", "text": "Wait."}, use],
            },
            {"role": "user", "content": [result]},
            {"role": "system", "content": "Hurry."},
            {"role": "user", "content": "Go on."},
        ],
        "tools": [{"name": "look_up", "description": "Finds a word.", "input_schema": SCHEMA}],
    }
    prompt = server.post("/apply-template", chat)["prompt"]
    assert "system\nBe brief.\n\nBe kind.<|im_end|>" in prompt
    assert prompt.index("<think>Look.</think>Wait.") < prompt.index("A boat.") < prompt.index("Hurry.")

    greedy = {"temperature": 0, "ignore_eos": True}
    first = server.post(CHAT, chat | greedy | {"max_tokens": 12})
    second = server.post(RESPONSES, responses | greedy | {"max_output_tokens": 12})
    third = server.post(MESSAGES, messages | greedy | {"max_tokens": 12})
    n = first["usage"]["prompt_tokens"]
    assert second["usage"]["input_tokens"] == n == server.post(MESSAGES + "/count_tokens", messages)["input_tokens"]
    assert third["usage"]["input_tokens"] + third["usage"]["cache_read_input_tokens"] == n
    assert second["usage"]["input_tokens_details"]["cached_tokens"] == third["usage"]["cache_read_input_tokens"] > n / 2
    text = first["choices"][0]["message"]["content"]
    assert text == second["output"][0]["content"][0]["text"] == third["content"][0]["text"]


@pytest.mark.parametrize("seed", range(4))
def test_streamed_text_equals_whole_text(server, seed):
    """A random model writes bytes that are seldom whole characters."""
    settings = {"seed": seed, "temperature": 1.5, "ignore_eos": True, "max_tokens": 40, "max_output_tokens": 40}
    bodies = {path: body | settings | {"enable_thinking": False} for path, body in MINIMAL.items()}
    whole = {path: server.post(path, body) for path, body in bodies.items()}
    events = {path: server.stream(path, body) for path, body in bodies.items()}

    text = whole[CHAT]["choices"][0]["message"]["content"]
    assert text and text == chat_text(events[CHAT])
    assert text == "".join(e["delta"] for e in events[RESPONSES] if e["type"] == "response.output_text.delta")
    assert text == "".join(e["delta"]["text"] for e in events[MESSAGES] if e["type"] == "content_block_delta")
    assert whole[TEXT]["choices"][0]["text"] == "".join(e["choices"][0]["text"] for e in events[TEXT][:-1])
    assert [e["sequence_number"] for e in events[RESPONSES]] == list(range(len(events[RESPONSES])))


@pytest.mark.parametrize("path", MINIMAL)
def test_every_reply_carries_the_report(server, path):
    body = MINIMAL[path] | {"ignore_eos": True, "riffle": {"speculate": "off"}}
    last = [event for event in server.stream(path, body) if event != "[DONE]"][-1]
    for reply in (server.post(path, body), last):
        report, timings = reply["riffle"], reply["timings"]
        assert report["path"] == "full"
        assert timings["cache_n"] + timings["prompt_n"] == report["prompt_tokens"]
        assert timings["predicted_n"] == 2


def test_finish_reasons(server):
    endless = always(server, "x")
    ended = always(server, "<|im_end|>")
    for settings, openai, status, anthropic in [
        (endless, "length", "incomplete", "max_tokens"),
        (ended, "stop", "completed", "end_turn"),
    ]:
        assert server.post(CHAT, MINIMAL[CHAT] | settings)["choices"][0]["finish_reason"] == openai
        assert server.post(RESPONSES, MINIMAL[RESPONSES] | settings)["status"] == status
        assert server.stream(RESPONSES, MINIMAL[RESPONSES] | settings)[-1]["type"] == f"response.{status}"
        assert server.post(MESSAGES, MINIMAL[MESSAGES] | settings)["stop_reason"] == anthropic

    stopped = server.post(MESSAGES, MINIMAL[MESSAGES] | endless | {"stop_sequences": ["y", "xx"]})
    assert (stopped["stop_reason"], stopped["stop_sequence"], stopped["content"]) == ("stop_sequence", "xx", [])


def test_n_predict_is_a_length_unless_another_is_given(server):
    for fields, n in [({}, 3), ({"max_tokens": 2}, 2)]:
        assert server.chat("Hello.", n_predict=3, ignore_eos=True, **fields)["usage"]["completion_tokens"] == n


def test_usage_comes_last_if_asked_for(server):
    *chunks, usage, done = server.stream(CHAT, MINIMAL[CHAT] | {"stream_options": {"include_usage": True}})
    assert (done, usage["choices"]) == ("[DONE]", [])
    assert usage["usage"]["total_tokens"] == usage["usage"]["prompt_tokens"] + usage["usage"]["completion_tokens"]
    assert all(chunk["usage"] is None for chunk in chunks)
    assert all("usage" not in chunk for chunk in server.stream(CHAT, MINIMAL[CHAT])[:-1])


@pytest.mark.parametrize(
    ("switch", "shown"),
    [
        ({}, ""),
        ({"reasoning_effort": "none"}, "thinking=False "),
        ({"reasoning_effort": "low"}, "effort=low thinking=True "),
        ({"reasoning_effort": "high"}, "thinking=True "),
        ({"reasoning": {"enabled": False}}, "thinking=False "),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinking=True "),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, "thinking=False "),
    ],
)
def test_reasoning_switches(server, switch, shown):
    assert rendered(server, HELLO, **switch).partition("<|im_start|>")[0] == shown


def test_reasoning_is_split_from_content(server):
    settings = some_then(server, "x", "</think>") | {"enable_thinking": True, "max_tokens": 30, "max_output_tokens": 30}
    reply = server.post(CHAT, MINIMAL[CHAT] | settings)
    message = reply["choices"][0]["message"]
    thought, text = message["reasoning_content"], message["content"]
    assert set(thought) == {"x"} and "x" in text
    assert 0 < reply["usage"]["completion_tokens_details"]["reasoning_tokens"] < 30

    events = server.stream(CHAT, MINIMAL[CHAT] | settings)
    assert (chat_text(events, "reasoning_content"), chat_text(events)) == (thought, text)
    output = server.post(RESPONSES, MINIMAL[RESPONSES] | settings)["output"]
    assert [(item["type"], item["content"][0]["text"]) for item in output] == [
        ("reasoning", thought),
        ("message", text),
    ]
    blocks = server.post(MESSAGES, MINIMAL[MESSAGES] | settings)["content"]
    assert [block[block["type"]] for block in blocks] == [thought, text]


def test_a_last_assistant_message_is_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert rendered(server, messages).endswith("Well,<|im_end|>\n<|im_start|>assistant\n")
    continued = rendered(server, messages, continue_final_message=True, enable_thinking=False)
    assert continued.endswith("assistant\nWell,")
    n = server.post(MESSAGES + "/count_tokens", {"messages": messages})["input_tokens"]
    assert n == len(server.post("/tokenize", {"content": continued})["tokens"])


def test_the_generation_prompt_may_be_left_out(server):
    assert rendered(server, HELLO, add_generation_prompt=False) == "<|im_start|>user\nHello.<|im_end|>\n"


def test_history_is_read_leniently(server):
    calls = [
        {"id": "1", "function": {"name": "gone", "arguments": '{"cut": "sho'}},
        {"function": {"name": "gone", "arguments": {"given": "parsed"}}},
        {"id": "3", "function": {"name": "gone", "arguments": ""}},
    ]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "See."}, IMAGE]},
        {"role": "user", "content": "Never mind \0 that."},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "unknown", "content": {"rows": 3}},
        {"role": "tool", "content": [IMAGE]},
    ]
    prompt = rendered(server, messages)
    assert prompt.count("left out") == 2
    assert all(text in prompt for text in ("Never mind \0 that.", '{"given": "parsed"}', '{"rows":3}', "sho"))
    server.chat(messages, max_tokens=1)


def test_loosely_typed_history_means_what_it_should(server):
    def history(first, no_calls, call_id):
        call = {"id": call_id, "function": {"name": "f", "arguments": "{}"}}
        return [
            {"role": "user", "content": first},
            {"role": "assistant", "content": "Wait.", "tool_calls": no_calls},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": "Done."},
        ]

    part = {"type": "text", "text": "Hello."}
    expected = rendered(server, history("Hello.", [], "1"))
    assert rendered(server, history(part, {}, 1), tools={}, chat_template_kwargs=[], stop={}) == expected
    assert rendered(server, history([part, {"type": "text", "text": None}], None, None)) == expected


def test_what_the_json_library_refuses_is_mended(server):
    call = {"function": {"name": "f", "arguments": {'"\0\\u0000': "\0: \ud83e"}}}
    prompt = rendered(server, [*HELLO, {"role": "assistant", "tool_calls": [call]}])
    assert json.dumps({'"\ufffd\\u0000': "\0: \ufffd"}, ensure_ascii=False) in prompt


def test_a_tool_may_have_bounds_beyond_64_bits(server):
    number = {"description": f'\\" {2**64}', "minimum": -(2**63) - 192, "maximum": 2**64 - 1, "default": 2**63 - 1}
    function = {"name": "count", "parameters": {"properties": {"n": number}}}
    prompt = rendered(server, HELLO, tools=[{"type": "function", "function": function}])
    shown = json.loads(prompt.partition(" <tool_call>")[0])["function"]["parameters"]["properties"]["n"]
    assert shown == number | {"minimum": float(number["minimum"]), "maximum": float(number["maximum"])}


def test_whitespace_in_tool_arguments_survives_both_ways(server):
    text = "    <b>tide</b>\n\t007\n"
    arguments = json.dumps({"text": text})
    history = [*HELLO, {"role": "assistant", "tool_calls": [{"function": {"name": "note", "arguments": arguments}}]}]
    assert arguments in rendered(server, history)

    parameters = {"type": "object", "properties": {"text": {"const": text}}, "required": ["text"]}
    function = {"name": "note", "parameters": parameters | {"additionalProperties": False}}
    body = {"messages": HELLO, "tools": [{"type": "function", "function": function}], "temperature": 0}
    body["tool_choice"] = {"type": "function", "function": {"name": "note"}}
    body["parallel_tool_calls"] = False
    (call,) = server.post(CHAT, body)["choices"][0]["message"]["tool_calls"]
    deltas = [event["choices"][0]["delta"] for event in server.stream(CHAT, body)[:-1]]
    pieces = [delta["tool_calls"][0]["function"]["arguments"] for delta in deltas if "tool_calls" in delta]
    assert json.loads(call["function"]["arguments"]) == {"text": text}
    assert len(pieces) > 2 and "".join(pieces) == call["function"]["arguments"]


def test_a_custom_tool_is_called_with_raw_input(server):
    tool = {"type": "custom", "name": "scribble", "format": {"type": "grammar", "syntax": "lark", "definition": "x+"}}
    body = {"input": "Write.", "tools": [tool], "tool_choice": {"type": "custom", "name": "scribble"}}
    body |= some_then(server, "x", '"') | {"parallel_tool_calls": False, "max_output_tokens": 200}
    (call,) = server.post(RESPONSES, body)["output"]
    assert (call["type"], call["name"], set(call["input"])) == ("custom_tool_call", "scribble", {"x"})

    events = server.stream(RESPONSES, body)
    assert "".join(e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta") == call["input"]
    assert not any("function_call" in event["type"] for event in events)

    answered = [*HELLO, call, {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done."}]
    as_chat = [
        *HELLO,
        {
            "role": "assistant",
            "tool_calls": [{"type": "custom", "custom": {"name": "scribble", "input": call["input"]}}],
        },
        {"role": "tool", "content": "Done."},
    ]
    assert json.dumps({"input": call["input"]}) in rendered(server, as_chat)
    counted = server.post(RESPONSES, {"input": answered, "max_output_tokens": 1})["usage"]["input_tokens"]
    assert counted == server.chat(as_chat, max_tokens=1)["usage"]["prompt_tokens"]


def test_a_call_names_its_namespace(server):
    closed = {"type": "object", "properties": {}, "additionalProperties": False}
    space = {"type": "namespace", "name": "crm", "tools": [{"type": "function", "name": "list", "parameters": closed}]}
    body = {"input": "List.", "tools": [space], "tool_choice": "required", "parallel_tool_calls": False}
    (call,) = server.post(RESPONSES, body | always(server, "<tool_call>"))["output"]
    assert (call["namespace"], call["name"], json.loads(call["arguments"])) == ("crm", "list", {})


def test_allowed_tools_hide_the_others(server):
    tools = [{"type": "function", "function": {"name": name}} for name in ("shown", "hidden")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[:1]}}
    prompt = rendered(server, HELLO, tools=tools, tool_choice=choice)
    assert "shown" in prompt and "hidden" not in prompt


def test_schemas_are_enforced_in_every_api(server):
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"], "additionalProperties": False}
    flat = {"type": "json_schema", "schema": schema}
    plain = {"logit_bias": {token(server, "{"): 100}}  # or the model may choose to think
    chat = server.chat("Count.", response_format={"type": "json_schema", "json_schema": {"schema": schema}}, **plain)
    responses = server.post(RESPONSES, {"input": "Count.", "text": {"format": flat}} | plain)
    messages = server.post(MESSAGES, {"messages": HELLO, "max_tokens": 99, "output_config": {"format": flat}} | plain)
    assert json.loads(chat["choices"][0]["message"]["content"]) == {"n": 7}
    assert json.loads(responses["output"][0]["content"][0]["text"]) == {"n": 7}
    assert json.loads(messages["content"][0]["text"]) == {"n": 7}
    loose = server.chat("Count.", response_format={"type": "json_object"}, max_tokens=8, **plain)
    assert loose["choices"][0]["message"]["content"].lstrip().startswith("{")


def test_chat_logprobs_spell_the_text(server):
    body = MINIMAL[CHAT] | {"max_tokens": 12, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    (choice,) = server.post(CHAT, body)["choices"]
    tokens = choice["logprobs"]["content"]
    assert bytes(b for t in tokens for b in t["bytes"]).decode(errors="ignore") == choice["message"]["content"]
    assert all(len(t["top_logprobs"]) == 3 and t["top_logprobs"][0]["logprob"] == t["logprob"] < 0 for t in tokens)
    streamed = [event["choices"][0]["logprobs"] for event in server.stream(CHAT, body)[:-1]]
    assert [t for logprobs in streamed if logprobs for t in logprobs["content"]] == tokens


def test_echo_scores_the_prompt_as_generation_did(server):
    prompt = server.post("/tokenize", {"content": "The ferry"})["tokens"]
    written = server.complete(prompt, max_tokens=3, logprobs=1, **always(server, "x"))["choices"][0]["logprobs"]
    (choice,) = server.complete([prompt + 3 * [token(server, "x")]], max_tokens=0, echo=True, logprobs=1)["choices"]
    scored = choice["logprobs"]
    assert choice["text"] == "".join(scored["tokens"]) == "The ferryxxx"
    assert scored["token_logprobs"][0] is None and scored["top_logprobs"][0] is None
    assert scored["token_logprobs"][-3:] == pytest.approx(written["token_logprobs"], abs=1e-2)
    assert scored["text_offset"][-3:] == [9, 10, 11]
    assert all(0 < sum(map(math.exp, top.values())) <= 1 for top in scored["top_logprobs"][1:])


def test_several_prompts_and_choices(server):
    settings = {"max_tokens": 6, "ignore_eos": True, "temperature": 1}
    reply = server.complete(["One", "Three more"], n=2, seed=5, **settings)
    alone = [server.complete(p, seed=seed, **settings) for p in ("One", "Three more") for seed in (5, 6)]
    assert [(c["index"], c["text"]) for c in reply["choices"]] == [
        (i, r["choices"][0]["text"]) for i, r in enumerate(alone)
    ]
    assert reply["usage"]["prompt_tokens"] == sum(r["usage"]["prompt_tokens"] for r in alone[::2])
    assert reply["usage"]["completion_tokens"] == 24

    events = server.stream(CHAT, MINIMAL[CHAT] | {"n": 3})
    assert [c["index"] for e in events[:-1] for c in e["choices"] if c["finish_reason"]] == [0, 1, 2]


def test_the_riffle_object_steers_compression(server):
    lines = [f"Line {i} is about nothing at all." for i in range(60)]
    lines[20], lines[40] = "The ferry leaves at noon.", "Pinned for good."
    wish = {"compress": "on", "keep": 0.2, "query": "When does the ferry leave?", "pins": ["Pinned for good."]}
    system = "Answer from the lines. " * 10
    server.post(MESSAGES, MINIMAL[MESSAGES] | {"system": system})

    body = {"system": system, "messages": [{"role": "user", "content": "\n".join(lines)}], "max_tokens": 1}
    reply = server.post(MESSAGES, body | {"riffle": wish})
    report, usage = reply["riffle"], reply["usage"]
    sent = server.post(MESSAGES + "/count_tokens", body)["input_tokens"]
    assert report["path"] == "compressed" and report["prefilled_tokens"] < sent / 2
    assert usage["cache_read_input_tokens"] >= len(server.post("/tokenize", {"content": system})["tokens"])
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == sent


@pytest.mark.parametrize("model", ["llama", "qwen35"])
def test_a_warm_head_is_still_read_when_the_tail_is_compressed(build, tiny, model):
    system = {"role": "system", "content": " ".join(f"Rule {i} holds." for i in range(40))}
    text = "".join(f"Shelf {i} holds nothing but dust.\n\n" for i in range(60)) + "What is on shelf 7?"
    fields = {"max_tokens": 8, "ignore_eos": True, "logprobs": True, "riffle": {"compress": "on", "keep": 0.2}}
    replies = []
    for earlier in ([], [[system, *HELLO]]):
        with serve(build, tiny / model, *BIT_EXACT) as server:
            for messages in earlier:
                server.chat(messages, max_tokens=1)
            replies.append(server.chat([system, {"role": "user", "content": text}], **fields))
    cold, warm = replies
    assert warm["riffle"]["path"] == "compressed" and warm["riffle"]["cached_tokens"] > 120
    assert warm["choices"] == cold["choices"] and warm["usage"]["prompt_tokens"] == cold["usage"]["prompt_tokens"]


def test_compression_leaves_tools_and_system_text_whole(server):
    system = {"role": "system", "content": " ".join(f"Rule {i} holds." for i in range(40))}
    tools = [{"type": "function", "function": FUNCTION}]
    server.chat([system, *HELLO], tools=tools, max_tokens=1)
    head = rendered(server, [system, *HELLO], tools=tools).partition("<|im_start|>user")[0]

    text = "".join(f"Shelf {i} holds nothing but dust.\n\n" for i in range(60)) + "What is on shelf 7?"
    wish = {"compress": "on", "keep": 0.1}
    report = server.chat([system, {"role": "user", "content": text}], tools=tools, max_tokens=1, riffle=wish)["riffle"]
    assert report["path"] == "compressed"
    assert report["cached_tokens"] >= len(server.post("/tokenize", {"content": head})["tokens"])


@pytest.mark.parametrize(
    ("path", "change", "field", "words"),
    [
        (CHAT, {"messages": None}, "messages", "required"),
        (CHAT, {"messages": []}, "messages", "at least one"),
        (CHAT, {"messages": "Hello."}, "messages", "must be a list"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role", "use one of: user"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "string"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]", "cannot see images"),
        (CHAT, {"temperature": -1}, "temperature", "from 0"),
        (CHAT, {"max_tokens": 1.5}, "max_tokens", "whole number"),
        (CHAT, {"stream": "yes"}, "stream", "true or false"),
        (CHAT, {"n": 0}, "n", "from 1"),
        (CHAT, {"top_logprobs": 21}, "top_logprobs", "to 20"),
        (CHAT, {"logit_bias": {"999999": 1}}, "logit_bias", "token ids"),
        (CHAT, {"functions": [FUNCTION]}, "functions", "`tools`"),
        (CHAT, {"guided_regex": "x+"}, "guided_regex", "JSON schema"),
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name", "required"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.schema", "required"),
        (CHAT, {"response_format": {"type": "json_schema", "schema": []}}, "response_format.schema", "an object"),
        (CHAT, {"riffle": {"keep": 2}}, "riffle.keep", "to 1"),
        (CHAT, {"riffle": {"compres": "on"}}, "riffle.compres", "unknown"),
        (TEXT, {"prompt": [1, 999999]}, "prompt[1]", "from 0"),
        (TEXT, {"prompt": []}, "prompt", "at least one"),
        (TEXT, {"prompt": ["One", "Two"], "best_of": 2}, "best_of", "not supported"),
        (TEXT, {"suffix": "."}, "suffix", "fill-in-the-middle tokens"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "`store`"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0]", "web_search"),
        (MESSAGES, {"max_tokens": None}, "max_tokens", "required"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "x"}}, "tool_choice.name", "not in `tools`"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0]", "image"),
    ],
)
def test_a_bad_field_is_named(server, path, change, field, words):
    reply = server.post(path, MINIMAL[path] | change, 400)
    error = reply["error"]
    assert error["type"] == "invalid_request_error"
    assert error["message"].startswith(f"`{field}` ") and words in error["message"]
    assert reply["type"] == "error" if path == MESSAGES else error["param"] == field


@pytest.mark.parametrize("path", MINIMAL)
def test_overflow_is_refused_before_the_stream(server, path):
    long = "a " * 3000
    said = [{"role": "user", "content": long}]
    body = MINIMAL[path] | {TEXT: {"prompt": long}, RESPONSES: {"input": long}}.get(path, {"messages": said})
    error = server.post(path, body | {"stream": True, "riffle": {"compress": "off"}}, 400)["error"]
    if path == MESSAGES:
        assert error["message"].startswith("prompt is too long: ")
    else:
        assert error["code"] == "context_length_exceeded"
        assert error["message"].startswith("This model's maximum context length is 2048 tokens")


def test_no_value_in_any_field_breaks_the_server(server):
    """Puts an odd value at a random place of a request that uses most fields."""
    odd = [None, True, -1, 0, 2.5, 1e300, "", "\0", "custom", [], [None], [[]], {}, {"type": "text"}, {"type": 1}]
    call = {"type": "function_call", "id": "1", "name": "f", "arguments": "{}", "function": {"name": "f"}}
    blocks = [{"type": "text", "text": "a"}, {"type": "tool_use", "name": "f"}, {"type": "tool_result", "content": []}]
    history = [{"role": "assistant", "content": blocks, "tool_calls": [call]}, {"role": "user", "content": "b"}]
    rich = {
        "messages": history,
        "input": [call, {"type": "reasoning", "summary": [{"text": "c"}]}, *history],
        "prompt": [[1, 2], "d"],
        "system": [{"type": "text", "text": "e"}],
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"name": "f"}]},
        "riffle": {"compress": "on", "keep": 0.5, "query": "b", "pins": ["b"]},
        "logit_bias": {"5": 1},
        "stop": ["f"],
        "echo": True,
        "logprobs": True,
        "stream": False,
        "seed": 1,
    }

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    rng = random.Random(1)
    statuses = set()
    for _ in range(400):
        body = json.loads(json.dumps(rich))
        node, key = rng.choice(list(places(body)))
        node[key] = rng.choice(odd)
        response = server.request(rng.choice(list(MINIMAL)), body | {"max_tokens": 1, "max_output_tokens": 1})
        assert response.status in (200, 400), (body, response.text)
        statuses.add(response.status)
    assert statuses == {200, 400}


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_strict_tool_is_constrained_once_the_model_opens_a_call(server, path):
    def request(schema, strict):
        tool = {"name": "look_up", "strict": strict}
        tools = {
            CHAT: {"type": "function", "function": tool | {"parameters": schema}},
            RESPONSES: tool | {"type": "function", "parameters": schema},
            MESSAGES: tool | {"input_schema": schema},
        }
        limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
        return MINIMAL[path] | always(server, "<tool_call>") | {"tools": [tools[path]], limit: 200}

    schema = {"type": "object", "properties": {"word": {"const": "zebra"}}, "required": ["word"]}
    for strict in (True, False):
        reply = server.post(path, request(schema, strict))
        answer = reply[{CHAT: "choices", RESPONSES: "output", MESSAGES: "content"}[path]]
        assert ("zebra" in json.dumps(answer)) == strict


def test_a_chat_can_go_without_the_generation_prompt(server):
    def served(**fields):
        prompt = server.post("/apply-template", {"messages": HELLO} | fields)["prompt"]
        n_tokens = server.chat(HELLO, max_tokens=1, **fields)["usage"]["prompt_tokens"]
        assert n_tokens == len(server.post("/tokenize", {"content": prompt})["tokens"])
        return n_tokens

    assert served(add_generation_prompt=False) < served()
