"""What coding agents ask of the server, request by request: thinking budgets, deferred tools, and `riffle launch`."""

import json
import os
import re

import pytest
import scripted
from mock_upstream import Upstream, dead_url, front
from scripted import call

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello."}]
RAMBLING = "and so " * 1500
THINKS = {"type": "enabled"}


def tool(name, **more):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    return {"name": name, "description": f"The use of {name}.", "input_schema": schema, **more}


@pytest.fixture(scope="module")
def server(build, smol, qwen_template, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    model = scripted.write_model(folder, smol / "tokenizer.json", qwen_template)
    flags = "--context", 8192, "--reasoning-budget", 2500
    with scripted.serve_scripted(build, model, folder / "script.json", *flags) as server:
        yield server


@pytest.mark.parametrize(
    "fields, budget",
    [
        ({}, 2500),
        ({"reasoning_effort": "low"}, 2048),
        ({"reasoning_effort": "medium"}, 2500),
        ({"reasoning": {"max_tokens": 2700}}, 2700),
        ({"thinking_budget_tokens": 0}, 0),
        ({"thinking_token_budget": 30}, 30),
        ({"reasoning_budget_tokens": 900, "max_tokens": 400}, 300),
    ],
)
def test_a_budget_closes_the_reasoning_and_an_answer_follows(server, fields, budget):
    server.say({"": RAMBLING})
    reply = server.chat(HELLO, **{"max_tokens": 4000} | fields)
    message = reply["choices"][0]["message"]
    assert budget <= reply["usage"]["completion_tokens_details"]["reasoning_tokens"] < budget + 20
    assert "and so" in message["content"] and "think>" not in message["content"]
    assert "reasoning was closed at its budget" in reply["riffle"]["reason"]


@pytest.mark.parametrize("budget", [-1, 3100])
def test_reasoning_within_the_budget_is_left_alone(server, budget):
    server.say({"": RAMBLING + "\n</think>\n\nHi."})
    reply = server.chat(HELLO, thinking_budget_tokens=budget)
    assert reply["choices"][0]["message"]["reasoning_content"].strip() == RAMBLING.strip()
    assert reply["choices"][0]["message"]["content"] == "Hi." and "budget" not in reply["riffle"]["reason"]


def test_a_forced_call_follows_the_closed_reasoning(server):
    server.say({"": "Hm, Hm, Hm" + call("count", n=3)})
    body = {"messages": HELLO, "max_tokens": 200, "tools": [tool("count")], "tool_choice": {"type": "any"}}
    reply = server.post(MESSAGES, body | {"thinking": THINKS | {"budget_tokens": 8}, "temperature": 0})
    thought, used = reply["content"]
    assert "answer now" in thought["thinking"] and used["input"] == {"n": 3}


def found(*names):
    references = [{"type": "tool_reference", "tool_name": name} for name in names]
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {"n": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": references}]},
    ]


def count(server, tools, messages=()):
    return server.post(f"{MESSAGES}/count_tokens", {"messages": [*HELLO, *messages], "tools": tools})["input_tokens"]


def test_a_deferred_tool_is_defined_once_where_it_is_found_and_can_be_called(server):
    listed, deferred = [tool("search")], [tool("far", defer_loading=True)]
    assert count(server, listed + deferred) == count(server, listed)
    once, twice = (count(server, listed + deferred, found(*names)) for names in (["far"], ["far", "far"]))
    assert once - count(server, listed, found("far")) > 30 > twice - once
    server.say({"The use of far.": call("far", n=2)})
    reply = server.post(MESSAGES, {"messages": HELLO + found("far"), "tools": listed + deferred, "max_tokens": 99})
    assert [(block["name"], block["input"]) for block in reply["content"]] == [("far", {"n": 2})]


@pytest.mark.parametrize("others", [[], [tool("near"), {"type": "tool_search_tool_bm25_20251119", "name": "search"}]])
def test_tools_that_no_search_could_find_are_not_deferred(server, others):
    assert count(server, [*others, tool("far", defer_loading=True)]) == count(server, [*others, tool("far")])


def test_an_image_is_refused_without_tools_and_noted_with_them(server):
    server.say({"cannot see images": "Blind."})
    body = {"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}], "max_tokens": 9}
    assert "cannot see images" in server.post(MESSAGES, body, 400)["error"]["message"]
    reply = server.post(MESSAGES, body | {"tools": [tool("near")]})
    assert reply["content"][0]["text"] == "Blind." and "replaced by a note" in reply["riffle"]["reason"]


def test_a_message_between_agents_is_read(server):
    server.say({"from the agent /root to /root/a]\nCount.\nQuickly.": "</think>One."})
    content = [{"type": "input_text", "text": "Count."}, {"type": "encrypted_content", "encrypted_content": "Quickly."}]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": content}
    assert server.post(RESPONSES, {"input": [item]})["output"][-1]["content"][0]["text"] == "One."


@pytest.fixture
def launch(riffle, tmp_path):
    """Each client is a stand-in that prints its arguments and its environment."""
    for name in "claude", "codex", "opencode":
        (tmp_path / name).write_text('#!/bin/sh\nprintf "%s\\n" "$@" ---\nexec env\n')
        (tmp_path / name).chmod(0o755)

    def run(*words, **env):
        printed = riffle("launch", *words, env={"PATH": f"{tmp_path}:{os.defpath}", **env}).stdout
        arguments, variables = printed.split("---\n")
        return arguments.splitlines(), dict(re.findall(r"(?m)^(\w+)=(.*)$", variables))

    return run


def test_each_client_gets_the_model_and_context_and_the_key_is_in_no_argument(build, launch):
    name = 'a "b" $(c)'
    with (
        Upstream({"/v1/models": {"data": [{"id": name, "max_model_len": 131072}]}}) as upstream,
        front(build, upstream, flags=("--api-key", "sesame")) as server,
    ):
        options = "--url", server.url, "--api-key", "sesame", "--", "--help", "two words"
        own = {"ANTHROPIC_API_KEY": "mine", "CLAUDE_CODE_USE_BEDROCK": "1"}
        claude, codex, opencode = (launch(client, *options, **own) for client in ("claude", "codex", "opencode"))
    for arguments, _ in claude, codex, opencode:
        assert arguments[-2:] == ["--help", "two words"] and "sesame" not in str(arguments)

    wanted = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_MODEL": name, "CLAUDE_CODE_AUTO_COMPACT_WINDOW": "131072"}
    assert claude[1].items() >= (wanted | dict.fromkeys(own, "") | {"ANTHROPIC_AUTH_TOKEN": "sesame"}).items()
    assert {f"model={json.dumps(name)}", "model_context_window=131072"} <= set(codex[0])
    provider = json.loads(opencode[1]["OPENCODE_CONFIG_CONTENT"])["provider"]["riffle"]
    assert provider["options"] == {"baseURL": f"{server.url}/v1", "apiKey": "sesame"}
    assert provider["models"][name]["limit"]["context"] == 131072
    assert "image" in provider["models"][name]["modalities"]["input"]


def test_an_agent_does_not_reach_this_machine_through_a_proxy(server, launch):
    for given, wanted in ({}, "127.0.0.1"), ({"NO_PROXY": "a.example"}, "a.example,127.0.0.1"):
        _, variables = launch("codex", "--port", server.port, **given)
        assert variables["NO_PROXY"] == variables["no_proxy"] == wanted


def test_a_launch_that_cannot_work_says_why(build, riffle, server, tmp_path):
    def failure(*words):
        return riffle("launch", *words, env={"PATH": str(tmp_path)}, fails=True).stderr

    assert "claude, codex or opencode" in failure("vim")
    assert "after --" in failure("claude", "-p", "Hello")
    assert "npm install -g @openai/codex" in failure("codex", "--port", server.port)
    assert "has no model other" in failure("codex", "--port", server.port, "--model", "other")
    with dead_url() as url:
        assert "start `riffle serve`" in failure("claude", "--url", url)
    with Upstream() as upstream, front(build, upstream, flags=("--api-key", "sesame")) as locked:
        assert "--api-key" in failure("claude", "--url", locked.url)
