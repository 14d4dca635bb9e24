"""Every kind of reply, event and error, against the typed models of the `openai` and `anthropic` packages.

Nothing is coerced, and a field that a model lacks must be one of those in ADDED. Where OpenAI's own servers differ from
its package's types, riffle follows the servers, and the test says so in place.
"""

import json
import re
from typing import get_args

import anthropic.types
import openai.types
import pydantic
import pytest
from mock_upstream import Upstream, chunk, front
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from serving import serve
from test_dialects import CHAT, HELLO, MESSAGES, MINIMAL, RESPONSES, TEMPLATE, TEXT, always, some_then

ADDED = {
    *("riffle", "timings"),
    "reasoning_content",  # as other servers name it
    *("store", "name", "status"),  # of a response, its event for finished arguments, and its custom call
}
CLOSED = {"type": "object", "properties": {}, "additionalProperties": False}


@pytest.fixture(scope="module")
def server(build, tiny, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    with serve(build, tiny / "llama", "--chat-template-file", template, "--context", 512) as server:
        yield server


@pytest.fixture(scope="module")
def pair(build):
    with Upstream() as upstream, front(build, upstream) as server:
        yield upstream, server


def unknown_fields(value):
    if isinstance(value, pydantic.BaseModel):
        return set(value.model_extra) | unknown_fields([getattr(value, name) for name in type(value).model_fields])
    return set().union(*map(unknown_fields, value)) if isinstance(value, list) else set()


def check(model, value, added=ADDED):
    assert unknown_fields(model.model_validate_json(json.dumps(value), strict=True)) <= added


def by_type(union):
    return {get_args(model.model_fields["type"].annotation)[0]: model for model in get_args(get_args(union)[0])}


def check_response_events(events):
    models = by_type(ResponseStreamEvent)
    for number, event in enumerate(events):
        check(models[event["type"]], event)
        assert event["sequence_number"] == number
    text = r"content_part.added ((\w+_text).delta )+\w+_text.done content_part.done "
    call = r"((function_call_arguments|custom_tool_call_input).delta )+\w+.done "
    broken = r"(output_item.added (content_part.added )?(\w+.delta )*)?failed "
    order = (
        rf"created in_progress (output_item.added ({text}|{call})output_item.done )*(completed |incomplete |{broken})"
    )
    assert re.fullmatch(order, "".join(event["type"].removeprefix("response.") + " " for event in events))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    output = events[-1]["response"]["output"]
    assert done == output[: len(done)] and all(item["status"] == "incomplete" for item in output[len(done) :])
    assert all(event["item_id"] == output[event["output_index"]]["id"] for event in events if "item_id" in event)
    return events[-1]["response"]


def check_message_events(events):
    models = by_type(anthropic.types.RawMessageStreamEvent) | {"error": anthropic.types.ErrorResponse}
    for event in events:
        check(models[event["type"]], event)
    block = r"content_block_start (content_block_delta )+"
    order = rf"message_start ({block}content_block_stop )*(message_delta message_stop |({block})?error )"
    assert re.fullmatch(order, "".join(event["type"] + " " for event in events))
    starts = [event["index"] for event in events if event["type"] == "content_block_start"]
    assert starts == list(range(len(starts))) and events[0]["message"]["stop_reason"] is None


def check_chunks(model, events, n_choices):
    *chunks, usage, done = events
    assert done == "[DONE]" and usage["usage"] and not usage["choices"]
    assert len({(event["id"], event["created"]) for event in events[:-1]}) == 1
    ends = [choice["index"] for event in chunks for choice in event["choices"] if choice["finish_reason"]]
    assert ends == list(range(n_choices)) and chunks[-1]["choices"][0]["finish_reason"]
    for event in events[:-1]:
        for choice in event["choices"] if model is openai.types.Completion else ():
            choice["finish_reason"] = choice["finish_reason"] or "stop"  # null until the end, as from OpenAI
        check(model, event)


def settings(server, kind):
    """What makes the model write each kind of reply, in any API."""
    return {
        "text": some_then(server, "x", "<|im_end|>"),
        "nothing": always(server, "<|im_end|>"),
        "cut": always(server, "x"),
        "reasoning": some_then(server, "x", "</think>") | {"enable_thinking": True},
        "call": always(server, "<tool_call>") | {"parallel_tool_calls": False},
    }[kind]


KINDS = ["text", "nothing", "cut", "reasoning", "call"]


@pytest.mark.parametrize("kind", KINDS)
def test_chat(server, kind):
    body = {"messages": HELLO, "max_tokens": 60, "n": 2, "logprobs": True, "top_logprobs": 1} | settings(server, kind)
    if kind == "call":
        body |= {"tools": [{"type": "function", "function": {"name": "f", "parameters": CLOSED}}]}
        body |= {"tool_choice": "required", "max_tokens": 200}
    reply = server.post(CHAT, body)
    check(ChatCompletion, reply)
    assert (reply["choices"][0]["finish_reason"] == "tool_calls") == (kind == "call")
    events = server.stream(CHAT, body | {"stream_options": {"include_usage": True}})
    assert events[0]["choices"][0]["delta"]["role"] == "assistant"
    check_chunks(ChatCompletionChunk, events, 2)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_completions(server, kind):
    body = {"prompt": ["One", "Two"], "logprobs": 2} | settings(server, kind)
    check(openai.types.Completion, server.post(TEXT, body))
    check_chunks(openai.types.Completion, server.stream(TEXT, body | {"stream_options": {"include_usage": True}}), 2)


@pytest.mark.parametrize("kind", KINDS)
def test_responses(server, kind):
    body = {"input": "Hello.", "max_output_tokens": 60, "include": ["message.output_text.logprobs"], "top_logprobs": 1}
    if kind == "call":
        body |= {"tools": [{"type": "function", "name": "f", "parameters": CLOSED}], "tool_choice": "required"}
        body |= {"max_output_tokens": 200}
    body |= settings(server, kind)
    check(Response, server.post(RESPONSES, body))
    events = server.stream(RESPONSES, body)
    for token in (token for event in events for token in event.get("logprobs", ())):
        for entry in (token, *token["top_logprobs"]):
            del entry["bytes"]  # an event's type lacks them, though an item's has them
    check_response_events(events)


@pytest.mark.parametrize("kind", KINDS)
def test_messages(server, kind):
    body = {"messages": HELLO, "max_tokens": 60} | settings(server, kind)
    if kind == "call":
        body |= {"tools": [{"name": "f", "input_schema": CLOSED}], "tool_choice": {"type": "any"}, "max_tokens": 200}
    reply = server.post(MESSAGES, body)
    check(anthropic.types.Message, reply)
    assert (reply["usage"]["output_tokens_details"]["thinking_tokens"] > 0) == (kind == "reasoning")
    check_message_events(server.stream(MESSAGES, body))
    check(anthropic.types.MessageTokensCount, server.post(MESSAGES + "/count_tokens", body))


def test_messages_tell_a_full_context_from_the_length_that_was_asked_for(server):
    body = {"messages": [{"role": "user", "content": "Hello."}]} | always(server, "x")
    reasons = [server.post(MESSAGES, body | {"max_tokens": n})["stop_reason"] for n in (0, 3, 600)]
    assert reasons == ["max_tokens", "max_tokens", "model_context_window_exceeded"]


def test_models(server):
    listing = server.get("/v1/models")
    for model in (*listing["data"], server.get("/v1/models/any")):
        check(openai.types.Model, model, set(model))  # each API's clients see the other's fields too
        check(anthropic.types.ModelInfo, model, set(model))
    assert (listing["object"], listing["has_more"], listing["last_id"]) == ("list", False, listing["data"][-1]["id"])


def call(index, name, arguments):
    return chunk({"tool_calls": [{"index": index, "id": name, "function": {"name": name, "arguments": arguments}}]})


def test_every_kind_of_item_in_one_reply(pair):
    upstream, server = pair
    said = [chunk({"reasoning": "Hm."}), chunk({"content": "So."}), call(0, "g", '{"input": "x"}'), call(1, "n__f", "")]
    upstream.script += [lambda call: call.stream(*said, chunk(finish="tool_calls"))] * 3
    tools = [{"type": "custom", "name": "g"}]
    space = {"type": "namespace", "name": "n", "description": "", "tools": [{"type": "function", "name": "f"}]}
    items = [{"type": "additional_tools", "role": "developer", "tools": [space]}, *HELLO]
    output = check_response_events(server.stream(RESPONSES, {"input": items, "tools": tools}))["output"]
    assert [tool["function"]["name"] for tool in upstream.last["tools"]] == ["n__f", "g"]
    assert [item["type"] for item in output] == ["reasoning", "message", "custom_tool_call", "function_call"]
    check_message_events(server.stream(MESSAGES, MINIMAL[MESSAGES] | {"tools": tools}))
    assert server.post(MESSAGES, MINIMAL[MESSAGES] | {"tools": tools})["content"][2]["input"] == {"input": "x"}


def test_a_filtered_reply_does_not_pass_for_a_whole_one(pair):
    upstream, server = pair
    upstream.script += [lambda call: call.stream(chunk({"refusal": "No."}, "content_filter"))] * 3
    response = check_response_events(server.stream(RESPONSES, MINIMAL[RESPONSES]))
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "content_filter"})
    message = server.post(MESSAGES, MINIMAL[MESSAGES])
    assert (message["stop_reason"], message["content"][0]["text"]) == ("refusal", "No.")
    assert server.post(CHAT, MINIMAL[CHAT])["choices"][0]["finish_reason"] == "content_filter"


ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    422: "invalid_request_error",
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


@pytest.mark.parametrize("status, anthropic_type", ERROR_TYPES.items())
def test_errors_before_and_within_a_stream(pair, status, anthropic_type):
    upstream, server = pair
    upstream.script += [lambda call: call.send({"error": {"message": "No.", "code": "theirs"}}, status)] * 2
    error = server.post(RESPONSES, MINIMAL[RESPONSES], status)["error"]
    check(openai.types.ErrorObject, error)
    assert set(error) == {"message", "type", "param", "code"}
    response = server.request(MESSAGES, MINIMAL[MESSAGES])
    check(anthropic.types.ErrorResponse, response.json)
    assert (response.status, response.json["error"]["type"]) == (status, anthropic_type)
    assert response.json["request_id"] == response.headers["request-id"]

    for code in (status, "theirs"):
        said = [chunk({"content": "So"}), {"error": {"message": "No.", "code": code}}]
        upstream.script += [lambda call, said=said: call.stream(*said)] * 3
        assert check_response_events(server.stream(RESPONSES, MINIMAL[RESPONSES]))["status"] == "failed"
        check_message_events(server.stream(MESSAGES, MINIMAL[MESSAGES]))
        check(openai.types.ErrorObject, server.stream(CHAT, MINIMAL[CHAT])[-1]["error"])


@pytest.mark.parametrize("path", MINIMAL)
def test_headers(server, path):
    name = "request-id" if path == MESSAGES else "x-request-id"
    whole, streamed, refused = (server.request(path, MINIMAL[path] | {"stream": s}) for s in (False, True, "yes"))
    assert len({response.headers[name] or "" for response in (whole, streamed, refused)} - {""}) == 3
    assert whole.headers["Content-Type"] == refused.headers["Content-Type"] == "application/json; charset=utf-8"
    assert streamed.headers["Content-Type"] == "text/event-stream; charset=utf-8"
