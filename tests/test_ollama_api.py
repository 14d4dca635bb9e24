"""Ollama's API, driven by the official `ollama` package."""

import json
import os
import random
import time

import ollama
import pytest
from mock_upstream import Upstream, chunk, front
from serving import BIT_EXACT, serve, wait_until
from test_dialects import FUNCTION, HELLO, TEMPLATE
from test_llama_server import coder  # noqa: F401

GREEDY = {"temperature": 0, "num_predict": 6}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = '<tool_call>{"name": "look_up", "arguments": {"word": "ferry"}}</tool_call>'


def client_of(server):
    return ollama.Client(server.url, trust_env=False)


@pytest.fixture(scope="module")
def server(build, coder):  # noqa: F811
    with serve(build, coder, "--chat-template", TEMPLATE, "--context", 1024, "--alias", "tiny", *BIT_EXACT) as server:
        yield server


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture(scope="module")
def scripted(build, tiny, tmp_path_factory):
    script = tmp_path_factory.mktemp("script") / "script.json"
    script.write_text(json.dumps([["Think", "Hm.</think>Yes."], ["Call", "Wait." + CALL]]))
    flags = "--chat-template", TEMPLATE, "--speculate", "off", "--reasoning", "off", "--reasoning-format", "none"
    env = os.environ | {"SCRIPT": str(script)}
    with serve(build, tiny / "llama", *flags, env=env, program="tests/scripted_riffle") as server:
        yield server


@pytest.fixture(scope="module")
def upstream():
    with Upstream({"/v1/models": {"data": [{"id": "big"}, {"id": "other:7b"}]}}) as upstream:
        yield upstream


@pytest.fixture(scope="module")
def proxy(build, upstream):
    with front(build, upstream) as server, client_of(server) as client:
        yield client


def test_chat_and_generate_say_what_the_chat_api_says(server, client):
    draw = random.Random(1)
    for _ in range(5):
        options = {"temperature": draw.uniform(0.5, 2), "top_k": draw.randint(2, 50), "seed": draw.randint(0, 999)}
        messages = [{"role": "system", "content": "Be brief."}, *HELLO]
        wanted = server.chat(messages, max_tokens=8, enable_thinking=False, **options)
        text, usage = wanted["choices"][0]["message"]["content"], wanted["usage"]
        options |= {"num_predict": 8, "num_ctx": 4096}
        reply = client.chat("tiny:latest", messages, think=False, options=options)
        assert (reply.model, reply.message.content, reply.done) == ("tiny:latest", text, True)
        assert (reply.prompt_eval_count, reply.eval_count) == (usage["prompt_tokens"], usage["completion_tokens"])
        assert reply.total_duration >= reply.eval_duration > 0
        assert client.generate("tiny", "Hello.", system="Be brief.", think=False, options=options).response == text
        pieces = list(client.chat("tiny", messages, think=False, options=options, stream=True))
        assert "".join(piece.message.content for piece in pieces) == text
        assert [piece.done for piece in pieces] == [False] * (len(pieces) - 1) + [True]
        assert pieces[-1].done_reason == reply.done_reason == wanted["choices"][0]["finish_reason"]


def test_a_reply_is_streamed_unless_the_request_says_otherwise(server):
    response = server.request("/api/generate", {"prompt": "Hello.", "options": GREEDY})
    assert response.headers["Content-Type"] == "application/x-ndjson"
    *pieces, last = map(json.loads, response.text.splitlines())
    assert pieces and last["done"] and last["riffle"]["path"] == "full"


def test_a_model_thinks_unless_it_is_told_not_to(client, scripted):
    assert client.chat("tiny", HELLO, options=GREEDY).message.thinking
    assert client.generate("tiny", "Hello.", options=GREEDY).thinking
    assert "thinking" not in scripted.post("/api/generate", {"prompt": "Think", "stream": False})  # --reasoning off


def test_a_context_continues_the_conversation(upstream, proxy):
    def turn(role, content):
        return {"role": role, "content": content}

    first = proxy.generate("big", 'Größe, "1"?', system="Be brief.")
    *_, second = proxy.generate("big", "Why?", context=first.context, stream=True)
    history = [turn("user", 'Größe, "1"?'), turn("assistant", first.response), turn("user", "Why?")]
    assert upstream.last["messages"] == [turn("system", "Be brief."), *history]
    proxy.generate("big", "How?", context=second.context, system="Be long.")
    history += [turn("assistant", first.response), turn("user", "How?")]
    assert upstream.last["messages"] == [turn("system", "Be long."), *history]
    assert all(0 <= number < 2**31 for number in second.context)


def test_a_context_that_would_be_too_long_is_refused_on_its_return(upstream, proxy):
    upstream.script.append(
        lambda call: call.stream(*[chunk({"content": "a" * 2**16})] * 16, chunk({}, "stop"), "[DONE]")
    )
    context = proxy.generate("big", "Hello.").context
    with pytest.raises(ollama.ResponseError, match="over 1 MiB"):
        proxy.generate("big", "And?", context=context)


def test_what_go_clients_send_is_read_as_ollama_reads_it(server):
    def ask(messages, **fields):
        return server.post("/api/chat", {"messages": messages, "stream": False, "options": GREEDY} | fields)

    wanted = ask(HELLO, tools=TOOLS)
    reply = ask([{"role": "USER", "content": "Hello."}], tools=[TOOLS[0] | {"type": ""}], top_logprobs=2, model="TINY")
    assert (reply["message"], reply["prompt_eval_count"]) == (wanted["message"], wanted["prompt_eval_count"])
    blank = {"name": "f", "parameters": {"type": "", "properties": None, "required": None}}
    plain = {"name": "f", "parameters": {"type": "object", "properties": {}}}
    first, second = (ask(HELLO, tools=[{"function": function}], format="json") for function in (blank, plain))
    assert first["prompt_eval_count"] == second["prompt_eval_count"]
    assert "logprobs" not in reply and "context" not in reply
    assert (reply["model"], ask(HELLO, model="unknown")["model"]) == ("TINY", "tiny")


def test_raw_and_suffix_skip_the_template(server, client):
    for fields in ({"raw": True}, {"suffix": "b"}):
        wanted = server.complete("a", max_tokens=6, logprobs=2, **fields)["choices"][0]
        reply = client.generate("tiny", "a", options=GREEDY, logprobs=True, top_logprobs=2, **fields)
        assert (reply.response, reply.context) == (wanted["text"], None)
        assert [entry.logprob for entry in reply.logprobs] == wanted["logprobs"]["token_logprobs"]


def test_format_is_enforced(build, tiny):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    with serve(build, tiny / "llama", "--chat-template", "chatml") as server, client_of(server) as client:
        reply = client.chat("tiny", HELLO, format=schema, options={"temperature": 0})
        assert json.loads(reply.message.content) in ({"a": 1}, {"a": 2})
        assert client.generate("tiny", "Hello.", format="json", options=GREEDY).response.lstrip().startswith("{")


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_calls(scripted, stream):
    def ask(text, **fields):
        with client_of(scripted) as client:
            reply = client.chat("any", [{"role": "user", "content": text}], stream=stream, **fields)
            return [piece.message for piece in (reply if stream else [reply])]

    for think in (True, "low"):
        messages = ask("Think", think=think)
        assert "".join(message.thinking or "" for message in messages) == "Hm."
        assert "".join(message.content for message in messages) == "Yes."
    messages = ask("Call", tools=TOOLS)
    (call,) = (call for message in messages for call in message.tool_calls or [])
    assert (call.function.name, call.function.arguments) == ("look_up", {"word": "ferry"})
    assert "".join(message.content for message in messages) == "Wait."


def test_reasoning_format_none_leaves_reasoning_in_the_chat_apis_content(scripted):
    message = scripted.chat("Think", enable_thinking=True)["choices"][0]["message"]
    assert message["content"] == "<think>\nHm.\n</think>\n\nYes." and "reasoning_content" not in message


def test_models_are_listed_and_described(server, client):
    (model,) = client.list().models
    assert (model.model, model.details.family, model.details.format) == ("tiny:latest", "llama", "safetensors")
    assert len(bytes.fromhex(model.digest)) == 32
    assert model.size > 0 and model.modified_at.year > 2000
    shown = client.show("tiny:latest")
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"] and shown.template == TEMPLATE
    assert shown.modelinfo["llama.context_length"] == 1024 and "temperature" in shown.parameters
    assert client.generate("tiny").done_reason == client.chat("tiny").done_reason == "load"
    (running,) = client.ps().models
    assert (running.digest, running.context_length) == (model.digest, 1024)
    assert running.expires_at.timestamp() > time.time()
    assert server.get("/api/version")["version"].count(".") == 2


def test_keep_alive_loads_and_unloads(build, tiny):
    with serve(build, tiny / "llama", "--model", tiny / "qwen35") as server, client_of(server) as client:

        def expiries():
            return {model.model: model.expires_at.timestamp() - time.time() for model in client.ps().models}

        assert [model.model for model in client.list().models] == ["llama:latest", "qwen35:latest"]
        assert client.show("qwen35").details.family == "qwen35" and "qwen35:latest" not in expiries()
        for keep_alive, seconds in ("1h30m", 5400), (90, 90), ("2.5m", 150):
            assert client.chat("qwen35:latest", HELLO, options=GREEDY, keep_alive=keep_alive).model == "qwen35:latest"
            wait_until(lambda seconds=seconds: abs(expiries()["qwen35:latest"] - seconds) < 10, 20)
        assert client.generate("qwen35", keep_alive=0).done_reason == "unload"
        wait_until(lambda: "qwen35:latest" not in expiries(), 20)
        client.generate("qwen35", keep_alive=-1)
        wait_until(lambda: expiries()["qwen35:latest"] > 1e9, 20)


def test_models_are_not_changed_by_a_request(server, client):
    assert "riffle convert" in server.post("/api/blobs/sha256:00", b"GGUF", 501)["error"]
    for change in (client.pull, client.push, client.create, client.delete, lambda name: client.copy(name, "b")):
        with pytest.raises(ollama.ResponseError, match="use `riffle pull`") as refusal:
            change("tiny")
        assert refusal.value.status_code == 501


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"keep_alive": "5 minutes"}, "`keep_alive` must be a number of seconds"),
        ({"format": "yaml"}, '`format` must be "json" or a JSON schema'),
        ({"think": 3}, "`think` must be true or false"),
        ({"options": {"num_predict": "all"}}, "`options.num_predict` must be a whole number"),
        ({"options": {"mirostat": 2}}, "`mirostat` is not supported"),
        ({"images": ["AAAA"]}, "cannot see images"),
        ({"context": [1, 2]}, "send the conversation to /api/chat"),
        ({"context": [0x5B7B7D, 0x5D2020]}, "send the conversation to /api/chat"),  # [{}]
        ({"raw": True, "system": "Be brief."}, "`system` is not supported"),
        ({"template": "{{ .Prompt }}"}, "`template` is not supported"),
        ({"prompt": "many words " * 2000, "raw": True}, "context"),
    ],
)
def test_errors_have_ollamas_shape(server, fields, message):
    assert message in server.post("/api/generate", {"prompt": "Hello."} | fields, 400)["error"]


def test_an_upstream_is_asked_in_its_own_api(upstream, proxy):
    assert [model.model for model in proxy.list().models] == ["big:latest", "other:7b"]
    assert len({model.digest for model in proxy.list().models}) == 2
    assert "completion" in proxy.show("big").capabilities
    calls = [{"function": {"name": name, "arguments": {"word": "a"}}} for name in ("first", "second")]
    results = [{"role": "tool", "tool_name": name, "content": name} for name in ("second", "first")]
    messages = [*HELLO, {"role": "assistant", "thinking": "Hm.", "tool_calls": calls}, *results]
    reply = proxy.chat("big:latest", messages, tools=TOOLS, options=GREEDY | {"num_ctx": 9}, keep_alive="1h30m")
    assert reply.message.content == "Hello there."
    sent = upstream.last
    assert sent.keys() == {"model", "messages", "tools", "temperature", "max_tokens", "stream", "stream_options"}
    assert (sent["model"], sent["max_tokens"]) == ("big", 6)
    names = {call["id"]: call["function"]["name"] for call in sent["messages"][1]["tool_calls"]}
    assert [names[result["tool_call_id"]] for result in sent["messages"][2:]] == ["second", "first"]

    upstream.script.append(lambda call: call.stream({"choices": [{"text": "b", "finish_reason": "stop"}]}, "[DONE]"))
    assert proxy.generate("other:7b", "a", suffix="c").response == "b"
    assert upstream.calls[-1].path == "/v1/completions"
    assert [upstream.last[key] for key in ("model", "prompt", "suffix")] == ["other:7b", "a", "c"]


def test_an_upstream_embeds_under_its_own_name(upstream, proxy):
    upstream.script.append(lambda call: call.send({"data": [{"embedding": [3, 4]}]}))
    assert proxy.embed("big:latest", "a", dimensions=0).embeddings == [pytest.approx([0.6, 0.8])]
    assert upstream.last == {"model": "big", "input": "a", "encoding_format": "float"}


def test_a_stream_that_fails_ends_with_an_error(upstream, proxy):
    upstream.script.append(lambda call: call.stream(chunk({"content": "Hel"}), {"error": {"message": "it broke"}}))
    with pytest.raises(ollama.ResponseError, match="it broke"):
        list(proxy.chat("big", HELLO, stream=True))


def test_a_silent_stream_has_heartbeats(upstream, proxy):
    upstream.script.append(lambda call: (time.sleep(5.3), call.answer()))
    first, *rest = proxy.chat("big", HELLO, stream=True)
    assert (first.message.content, first.done) == ("", False)
    assert "".join(piece.message.content for piece in rest) == "Hello there."
