"""DRY, XTC and logit_bias in requests and flags, and the samplers that are refused."""

import pytest
from mock_upstream import Upstream, front
from serving import BIT_EXACT, serve

DEFAULT_ORDER = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]


@pytest.fixture(scope="module")
def server(build, tiny):
    with serve(build, tiny / "llama", "--speculate", "lookup", "--draft-width", 3, *BIT_EXACT) as server:
        yield server


def text(server, prompt="aaaa", **fields):
    return server.complete(prompt, **{"max_tokens": 8} | fields)["choices"][0]["text"]


def test_a_bias_may_name_ids_or_words_in_pairs_or_an_object(server):
    (seven,) = server.post("/tokenize", {"content": "7"})["tokens"]
    for bias in ([[seven, 100]], [["7", 100]], {seven: 100}, [["x7", 100], ["x", False]], {"x7": 100, "x": False}):
        assert text(server, logit_bias=bias) == "7" * 8


@pytest.mark.parametrize("bias", [[[1]], [1, 2], [[None, 1]], [[-1, 1]], [[1, 101]], [[1, True]], [[1.5, 1]], "a"])
def test_a_malformed_bias_is_refused(server, bias):
    assert server.complete("a", 400, logit_bias=bias)["error"]["param"].startswith("logit_bias")


def test_dry_breaks_a_loop_unless_a_breaker_or_samplers_exempts_it(server):
    loop = {"logit_bias": {":": 100}, "dry_multiplier": 500}
    assert text(server, **loop) == ":" * 8
    for breakers in ([], ["x"], '["x"]'):
        reply = server.complete("aaaa", **loop, dry_sequence_breakers=breakers, max_tokens=4, logprobs=1)
        assert [token == ":" for token in reply["choices"][0]["logprobs"]["tokens"]] == [True, True, True, False]
    assert text(server, **loop, dry_sequence_breakers=[], samplers=["temperature"]) == ":" * 8


def test_flags_are_the_defaults_of_those_fields(build, tiny):
    flags = "--dry-multiplier", 500, "--dry-allowed-length", 3, "--dry-sequence-breaker", "none"
    with serve(build, tiny / "llama", *flags) as server:
        reply = server.complete("aaaa", logit_bias={":": 100}, max_tokens=5, logprobs=1)
        assert reply["choices"][0]["logprobs"]["tokens"].count(":") == 4
        assert text(server, logit_bias={":": 100}, dry_sequence_breakers=[":"]) == ":" * 8


def test_xtc_leaves_a_grammar_its_tokens(server):
    fields = {"xtc_probability": 1, "xtc_threshold": 0, "top_k": 5, "temperature": 1, "max_tokens": 30}
    assert text(server, json_schema={"const": "abc"}, **fields).strip() == '"abc"'


@pytest.mark.parametrize(
    "fields",
    [{"dry_multiplier": 0.3}, {"xtc_probability": 0.3, "top_p": 0.9}, {"top_n_sigma": 0.05}],
)
def test_speculation_changes_no_sampled_reply(server, fields):
    base = {"logit_bias": {"x": 100, "y": 100}, "temperature": 8, "max_tokens": 100, "seed": 3}
    fast, slow = (server.complete("xyxxy", **base | fields, riffle={"speculate": mode}) for mode in ("auto", "off"))
    assert fast["riffle"]["speculation"]["lookup"]["accepted"] > 0
    assert fast["choices"][0]["text"] == slow["choices"][0]["text"] != text(server, "xyxxy", **base)


@pytest.mark.parametrize(
    "name, harmless, harmful",
    [
        ("mirostat", 0, 2),
        ("typical_p", 1, 0.9),
        ("dynatemp_range", 0.0, 0.5),
        ("adaptive_target", -1, 0),
        ("min_keep", 1, 5),
        ("bad_words", [], ["a"]),
        ("samplers", DEFAULT_ORDER, ["min_p", "top_k"]),
    ],
)
def test_a_sampler_that_is_not_applied_is_refused(server, name, harmless, harmful):
    assert text(server, **{name: harmless}) == text(server)
    error = server.complete("a", 400, **{name: harmful})["error"]
    assert error["param"] == name and "not supported" in error["message"]


def test_an_upstream_is_sent_what_riffle_would_refuse(build):
    body = {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 1, "mirostat": 2}
    with Upstream() as upstream, front(build, upstream, flags=("--dry-sequence-breaker", ";")) as server:
        server.post("/v1/messages", body)
    assert (upstream.last["mirostat"], upstream.last["dry_sequence_breakers"]) == (2, [";"])


def test_other_servers_fields_that_would_change_the_reply_are_not_ignored(server):
    fields = {
        "documents": [{"text": "A fact."}],
        "regex": "a+",
        "ebnf": 'root ::= "a"',
        "lora": [{"id": 0, "scale": 1}],
        "chat_template": "{{ messages }}",
        "include_stop_str_in_output": True,
        "prompt_logprobs": 1,
        "stop_token_ids": server.post("/tokenize", {"content": "a"})["tokens"],
    }
    for name, value in fields.items():
        assert f"`{name}" in server.chat("Hello.", 400, max_tokens=1, **{name: value})["error"]["message"]
    end = server.post("/tokenize", {"content": "<|im_end|>"})["tokens"]
    server.chat("Hello.", max_tokens=1, stop_token_ids=end, lora=[], include_stop_str_in_output=False)
