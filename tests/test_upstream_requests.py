"""Upstream mode against a mock: what is sent to the upstream, and what each kind of server needs."""

import json
import random

import pytest
from mock_upstream import Upstream, count_tokens, fail, front, whole
from proxying import CHAT, HELLO, OLLAMA, ON, VLLM, fixtures, without_report
from test_plan import EAGER, FACTS, FIRST, SECOND, THIRD, TOOLS, document, paste, then, user

pair, upstream, server = fixtures()


def random_json(rng, depth=0):
    makers = [
        lambda: rng.choice([None, True, False, "", 'a"\\\n\0é😀', 2**63 - 1, -0.0, 1.0, 1e300]),
        lambda: rng.random() * 10 ** rng.randrange(-9, 9),
        lambda: [random_json(rng, depth + 1) for _ in range(rng.randrange(4))],
        lambda: {f"k{rng.random()}": random_json(rng, depth + 1) for _ in range(rng.randrange(4))},
    ]
    return rng.choice(makers[: 2 if depth > 3 else 4])()


@pytest.mark.parametrize("seed", range(8))
def test_unknown_fields_pass_both_ways_untouched(upstream, server, seed):
    rng = random.Random(seed)
    extra = [random_json(rng) for _ in range(20)]
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        {"role": "developer", "content": "Be brief.", "name": "a"},
        {"role": "system", "content": [{"type": "text", "text": "Be kind.", "cache_control": {}}]},
        {"role": "user", "content": [{"type": "text", "text": "What is this?"}, picture], "extra": extra},
    ]
    body = {
        "model": "any",
        "messages": messages,
        "n": 2,
        "guided_regex": "a+",
        "logit_bias": {"9999999": 1},
        "x": extra,
    }
    reply = whole({"annotations": extra}, "content_filter", usage={"prompt_tokens": 9, "cost": 0.1 + 0.2}, y=extra)
    upstream.script.append(lambda call: call.send(reply))
    got = server.post(CHAT, body | {"riffle": {"compress": "auto"}})
    assert json.dumps(upstream.last) == json.dumps(body)
    assert json.dumps(without_report(got)) == json.dumps(reply)
    assert (got["riffle"]["path"], got["riffle"]["backend"], got["riffle"]["prompt_tokens"]) == ("full", "upstream", 9)


def test_compression_changes_only_the_long_text(upstream, server):
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    parts = [picture, {"type": "text", "text": document(1), "mark": 1}, {"type": "text", "text": FIRST}]
    leading = [{"role": "system", "content": "One."}, {"role": "system", "content": "Two."}, user("Hi.")]
    messages = [
        *leading,
        {"role": "assistant", "content": None, "x": 1},
        {"role": "user", "content": parts, "name": "n"},
    ]
    reply = server.post(CHAT, {"messages": messages, "riffle": ON})
    *earlier, last = upstream.last["messages"]
    text = last["content"][1]["text"]
    assert list(upstream.last) == ["messages"] and earlier == messages[:-1]
    assert last == {"role": "user", "content": [picture, {"type": "text", "text": text, "mark": 1}], "name": "n"}
    assert FACTS[FIRST] in text and text.endswith(FIRST) and len(text) < 0.35 * len(document(1))
    assert (reply["riffle"]["path"], reply["riffle"]["signals"]) == ("compressed", ["words"])
    assert reply["riffle"]["prefilled_tokens"] == count_tokens(upstream.last)
    assert reply["usage"]["prompt_tokens"] == reply["riffle"]["prompt_tokens"] > 2 * count_tokens(upstream.last)


def converse(server, upstream, messages, questions):
    """Each turn must go up as the turn before and more. Yields the text that is new."""
    for question in questions:
        before = upstream.calls[-1].raw.partition(b'}],"')[0]
        server.chat(messages := then(messages, question))
        assert upstream.calls[-1].raw.startswith(before) and len(before) > 300
        yield upstream.last["messages"][-1]["content"]


def test_earlier_turns_stay_byte_for_byte_and_a_follow_up_recalls(upstream, server):
    server.chat(paste(2, paragraphs=40), riffle={"keep": 0.03})
    assert FACTS[SECOND] not in upstream.last["messages"][0]["content"]
    second, third = converse(server, upstream, paste(2, paragraphs=40), [SECOND, THIRD])
    assert FACTS[SECOND] in second and FACTS[THIRD] in json.dumps(upstream.last) and third.endswith(THIRD)


def test_text_that_went_up_whole_stays_whole(upstream, server):
    server.chat(paste(3), riffle={"compress": "off"})
    assert list(converse(server, upstream, paste(3), [SECOND])) == [SECOND]


def test_a_conversation_outlives_a_restart(build, upstream, tmp_path):
    flags = (*EAGER, "--cache-dir", tmp_path)
    with front(build, upstream, flags=flags) as server:
        assert server.chat(paste(4))["riffle"]["path"] == "compressed"
    with front(build, upstream, flags=flags) as server:
        assert len(list(converse(server, upstream, paste(4), [SECOND]))) == 1


def test_completions_are_relayed(upstream, server):
    body, reply = {"prompt": [[1, 2], [3]], "suffix": "x"}, {"choices": [{"text": "a"}, {"text": "b"}]}
    upstream.script.append(lambda call: call.send(reply))
    assert without_report(server.post("/v1/completions", body)) == reply
    assert (upstream.calls[-1].path, upstream.last) == ("/v1/completions", body)


def test_messages_go_up_as_a_chat(upstream, server):
    use = {"type": "tool_use", "id": "t1", "name": "read", "input": {"path": "a"}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "text"}
    shared = {"model": "big", "max_tokens": 9, "top_k": 3, "unheard_of": [1]}
    reply = server.post(
        "/v1/messages",
        shared
        | {"system": "Be brief.", "stop_sequences": ["END"], "metadata": {}, "tool_choice": {"type": "any"}}
        | {"tools": [{"name": "read", "input_schema": {"type": "object"}}]}
        | {"messages": [user("Read."), {"role": "assistant", "content": [use]}, user([result])]},
    )
    call = {"id": "t1", "type": "function", "function": {"name": "read", "arguments": '{"path":"a"}'}}
    assert upstream.last == shared | {
        "messages": [
            {"role": "system", "content": "Be brief."},
            user("Read."),
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "text", "tool_call_id": "t1"},
        ],
        "tools": TOOLS,
        "tool_choice": "required",
        "stop": ["END"],
        "chat_template_kwargs": {"enable_thinking": False},
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert reply["content"] == [{"type": "text", "text": "Hello there."}]
    assert (reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]) == (count_tokens(upstream.last), 2)


def test_responses_are_compressed_too(upstream, server):
    format = {"type": "json_schema", "name": "n", "schema": {"type": "array"}}
    events = server.stream(
        "/v1/responses", {"input": paste(5), "text": {"format": format}, "store": False, "riffle": ON}
    )
    assert set(upstream.last) == {"messages", "response_format", "stream", "stream_options"}
    assert upstream.last["response_format"]["json_schema"]["schema"] == {"type": "array"}
    assert FACTS[FIRST] in upstream.last["messages"][0]["content"] and len(upstream.calls[-1].raw) < 2000
    assert events[-1]["response"]["output"][0]["content"][0]["text"] == "Hello there."


def as_strict_as_a_template(call):
    roles = [message["role"] for message in call.body["messages"]]
    calls = [made for message in call.body["messages"] for made in message.get("tool_calls", [])]
    if {"system", "developer"} & set(roles[1:]):
        return fail(400, "Jinja Exception: System message must be at the beginning.")(call)
    if "user" not in roles:
        return fail(400, "No user query found in messages.")(call)
    if not all(made["function"]["arguments"].endswith("}") for made in calls):
        return fail(500, "Failed to parse tool call arguments as JSON")(call)
    return call.answer()


def made_call(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


SYSTEM, NOTE = {"role": "system", "content": "Be brief."}, {"role": "developer", "content": "Hurry."}
CUT_CALL = {"type": "function_call", "call_id": "1", "name": "read", "arguments": '{"a'}


@pytest.mark.parametrize(
    "path, body, plain",
    [
        ("/v1/messages", {"messages": [SYSTEM, user("Hi."), NOTE]}, [SYSTEM, user("Hi.\n\nHurry.")]),
        (CHAT, {"messages": [SYSTEM, NOTE, user([])]}, [SYSTEM, user("Hurry."), user([])]),
        (CHAT, {"messages": [user("Hi."), made_call("")]}, [user("Hi."), made_call("{}")]),
        (CHAT, {"messages": [user("A"), user("B"), NOTE, user("C")]}, [user("A\n\nB\n\nHurry.\n\nC")]),
        ("/v1/responses", {"input": [SYSTEM]}, [SYSTEM, user("")]),
        ("/v1/responses", {"input": [user("Hi."), CUT_CALL]}, [user("Hi."), made_call('{"arguments":"{\\"a"}')]),
    ],
)
def test_a_history_that_is_refused_is_made_plain(upstream, server, path, body, plain):
    upstream.script += [as_strict_as_a_template] * 2
    assert "made plain" in server.post(path, body | {"max_tokens": 9})["riffle"]["reason"]
    assert len(upstream.calls) == 2 and upstream.last["messages"] == plain


@pytest.mark.parametrize("messages, message", [([user("Hi.")], "Bad template."), ([user("Hi."), NOTE], "Bad top_k.")])
def test_other_refusals_are_not_tried_again(upstream, server, messages, message):
    upstream.script.append(fail(400, message))
    assert server.chat(messages, 400)["error"]["message"] == message and len(upstream.calls) == 1


def test_the_upstream_judges_roles(upstream, server):
    server.chat(messages := [user("Hi."), {"role": "ipython", "content": "4"}])
    assert upstream.last["messages"] == messages


# Kinds of server


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages"])
def test_ollama_gets_its_own_fields_for_thinking(build, route):
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "A"}]}
    past = thought if route == "/v1/messages" else {"role": "assistant", "content": "A", "reasoning_content": "Hm."}
    body = {"messages": [{"role": "user", "content": "Q"}, past, {"role": "user", "content": "R"}], "max_tokens": 5}
    with Upstream({"/api/ps": {"models": []}}) as upstream, front(build, upstream) as server:
        server.post(route, body | {"chat_template_kwargs": {"enable_thinking": False}})
        assert upstream.last["reasoning_effort"] == "none" and upstream.last["messages"][1]["reasoning"] == "Hm."
        server.post(route, body | {"chat_template_kwargs": {"enable_thinking": True}})
        assert "reasoning_effort" not in upstream.last


def test_llama_server_gets_the_reasoning_budget(build):
    pages = {"/props": {"default_generation_settings": {"n_ctx": 4096}}}
    with Upstream(pages) as upstream, front(build, upstream, flags=("--reasoning-budget", 70)) as server:
        server.chat("Hello.")
        assert upstream.last["thinking_budget_tokens"] == 70
        thinking = {"type": "enabled", "budget_tokens": 90}
        server.post(
            "/v1/messages", {"messages": [{"role": "user", "content": "Q"}], "max_tokens": 99, "thinking": thinking}
        )
        assert upstream.last["thinking_budget_tokens"] == 90


def test_mlx_is_asked_for_its_own_model_unless_a_listed_one_is_named(build):
    pages = {"/v1/models": {"data": [{"id": "cached/other"}, {"id": "/models/own"}]}, "/health": {"status": "ok"}}
    with Upstream(pages) as upstream, front(build, upstream) as server:
        assert server.get("/v1/models")["data"][0]["id"] == "default_model"
        for asked, sent in ("gpt-5", "default_model"), ("cached/other", "cached/other"):
            server.chat("Hello.", model=asked)
            assert upstream.last["model"] == sent and upstream.last["max_tokens"] > 512


@pytest.mark.parametrize("pages", [VLLM, OLLAMA])
def test_no_constraint_goes_to_a_server_that_would_ignore_it(build, pages):
    schema = {"type": "array"}
    with Upstream(pages) as upstream, front(build, upstream, flags=("--json-schema", json.dumps(schema))) as server:
        server.chat("Hello.")
        assert upstream.last["response_format"]["json_schema"]["schema"] == schema
        for path in CHAT, "/v1/messages":
            error = server.post(path, HELLO | {"max_tokens": 1, "grammar": 'root ::= "a"'}, 400)["error"]
            assert "would ignore `grammar`" in error["message"] and len(upstream.calls) == 1


def test_ollamas_embedding_requests_reach_ollama_as_they_are(build):
    body = {"model": "small", "input": "a", "truncate": False}
    with (
        Upstream(OLLAMA | {"/api/embed": lambda _: {"embeddings": [[1]]}}) as upstream,
        front(build, upstream) as server,
    ):
        assert server.post("/api/embed", body) == {"embeddings": [[1]]} and upstream.last == body


def test_each_input_must_get_one_vector(upstream, server):
    def answer(*items):
        upstream.script.append(lambda call: call.send({"data": [{"index": i, "embedding": v} for i, v in items]}))

    for items in [(0, [3, 4])], [(0, [3, 4]), (0, [3, 4])], [(0, [3, 4]), (1, [None, 4])]:
        answer(*items)
        server.post("/api/embed", {"input": ["a", "b"]}, 502)
    answer((0, [3, 4]))
    assert server.post("/embedding", {"content": "a", "embd_normalize": -1})[0]["embedding"] == [[3, 4]]
