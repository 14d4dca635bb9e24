"""GBNF and JSON schemas through the server and the command line."""

import json
import re

import pytest
from mock_upstream import Upstream, front
from serving import BIT_EXACT, serve

TIDES = 'root ::= ("ebb " | "flood "){6} "."'
HELLO = [{"role": "user", "content": "ebb flood ebb flood ebb flood"}]


@pytest.fixture(scope="module")
def server(build, tiny):
    flags = "--speculate", "lookup", "--draft-width", 3, "--grammar", 'root ::= "by default"', *BIT_EXACT
    with serve(build, tiny / "llama", *flags) as server:
        yield server


def content(server, messages=HELLO, **fields):
    body = {"messages": messages, "max_tokens": 60, "temperature": 0} | fields
    return server.post("/v1/chat/completions", body)["choices"][0]["message"]["content"]


def test_every_api_takes_a_grammar(server):
    fields = {"grammar": TIDES, "max_tokens": 60}
    texts = [
        content(server, **fields),
        server.complete("a", **fields)["choices"][0]["text"],
        server.post("/v1/messages", {"messages": HELLO, **fields})["content"][0]["text"],
        server.post("/v1/responses", {"input": "a", "grammar": TIDES})["output"][0]["content"][0]["text"],
    ]
    assert all(re.fullmatch(r"((ebb|flood) ){6}\.", text) for text in texts), texts


def test_speculation_does_not_change_a_constrained_reply(server):
    assert content(server, grammar=TIDES) == content(server, grammar=TIDES, riffle={"speculate": "off"})


def test_a_requests_own_format_replaces_the_flag(server):
    assert content(server) == "by default"
    assert content(server, json_schema={"const": 7}) == "7"
    assert content(server, grammar="", max_tokens=3, logit_bias={"x": 100}) == "xxx"


def test_a_bad_grammar_is_refused_before_the_stream(server):
    body = {"messages": HELLO, "grammar": "\nroot ::= x", "stream": True}
    assert "line 2, column 10" in server.post("/v1/chat/completions", body, 400)["error"]["message"]


def test_ask_takes_a_grammar_or_a_schema(riffle, tiny, tmp_path):
    (tmp_path / "g").write_text('root ::= "yes"\n')
    (tmp_path / "s").write_text('{"const": 7}')
    (tmp_path / "empty").touch()
    ask = "ask", "--model", tiny / "llama", "Well?"
    assert riffle(*ask, "--grammar-file", tmp_path / "g").stdout.strip() == "yes"
    assert riffle(*ask, "-jf", tmp_path / "s").stdout.strip() == "7"
    for flags, words in [
        (["--grammar", "root ::= x"], "line 1"),
        (["--json-schema", "[]"], "not a JSON object"),
        (["--json-schema", '{\n"const": 7,\n}'], "line 3"),
        (["--grammar-file", tmp_path / "empty"], "empty is empty"),
        (["--chat-template-file", tmp_path / "empty"], "the chat template is empty"),
        (["-j", "{}", "--grammar", TIDES], "only one"),
    ]:
        assert words in riffle(*ask, *flags, fails=True).stderr


def test_an_upstream_gets_the_grammar(build):
    with Upstream() as upstream, front(build, upstream, flags=("--grammar", TIDES)) as server:
        for path in ("/v1/chat/completions", "/v1/messages"):
            server.post(path, {"messages": HELLO, "max_tokens": 9})
            assert upstream.last["grammar"] == TIDES
            server.post(path, {"messages": HELLO, "max_tokens": 9, "grammar": "root ::= own"})
            assert upstream.last["grammar"] == "root ::= own"


DECK = {"properties": {"deck": {"enum": ["upper"]}, "n": {"const": 12}}, "required": ["deck", "n"]}


def opened(opening):
    return [*HELLO, {"role": "assistant", "content": opening}]


@pytest.mark.parametrize(
    "opening",
    [
        "",
        "{",
        '\n{\r\n\n  "deck" :  "up',
        '{"deck": "upper" , "n": 1',
        '{"deck": "upper", "n": 12 ',
        '{"deck":"upper","n":12}',
    ],
)
def test_json_goes_on_from_an_opening(server, opening):
    fields = {"json_schema": DECK, "max_tokens": 200}
    reply = content(server, opened(opening), continue_final_message=True, **fields)
    assert json.loads(opening + reply) == {"deck": "upper", "n": 12}
    blocks = server.post("/v1/messages", {"messages": opened(opening), **fields})["content"]
    assert json.loads(opening + "".join(block["text"] for block in blocks)) == {"deck": "upper", "n": 12}


@pytest.mark.parametrize(
    ("opening", "quoted"),
    [("Sure: {", "`S`"), ('{"deck": "lo', '`{"deck":"l`'), ('{"n', '`{"n`'), ('{"deck": "upper", "n": 1 2', ":1 `")],
)
def test_an_opening_that_cannot_fit_is_refused(server, opening, quoted):
    body = {"messages": opened(opening), "json_schema": DECK, "max_tokens": 9}
    assert quoted in server.post("/v1/messages", body, 400)["error"]["message"]


def test_an_upstream_learns_which_tools_are_strict(build):
    tools = [{"name": "a", "input_schema": DECK, "strict": True}, {"name": "b", "input_schema": DECK}]
    with Upstream() as upstream, front(build, upstream) as server:
        server.post("/v1/messages", {"messages": HELLO, "max_tokens": 9, "tools": tools})
    assert [tool["function"].get("strict") for tool in upstream.last["tools"]] == [True, None]
