"""Upstream mode against a mock: fitting a prompt to the upstream's context, and when compression pays."""

import pytest
from mock_upstream import Call, Upstream, count_tokens, fail, front
from proxying import CHAT, HELLO, LLAMA, OLLAMA, ON, VLLM, fixtures
from test_plan import FACTS, FIRST, TOOLS, document, paste, user

pair, upstream, server = fixtures()


@pytest.mark.parametrize(
    "pages, flags, bytes_per_token", [(LLAMA, (), 2), (VLLM, (), 2), (OLLAMA, (), 4), ({}, ("--context", 1500), 4)]
)
def test_a_prompt_is_fitted_to_the_context(build, pages, flags, bytes_per_token):
    with Upstream(pages) as upstream, front(build, upstream, flags=(*flags, "--keep", 0.9)) as server:
        messages = paste(6, paragraphs=60)
        report = server.chat(messages, model="big", max_tokens=10)["riffle"]
        assert "does not fit" in report["reason"] and "first try" not in report["reason"]
        assert 750 < len(upstream.last["messages"][0]["content"]) / bytes_per_token < 1490
        assert server.chat(messages, 400, model="big", tools=TOOLS)["error"]["code"] == "context_length_exceeded"
        server.chat(paste(6, paragraphs=8), model="big", max_tokens=9999, riffle={"keep": 0.5, "compress": "on"})
        assert 700 < upstream.last["max_tokens"] < 1400


@pytest.mark.parametrize("options", [{}, {"keep": 0.3}, {"compress": "on"}])
def test_a_look_up_gets_its_passage_or_the_overflow_error(build, options):
    """The system prompt grows until it fills the context."""
    fact = "The harbour wall was repaired in 1950, " + "and then again, " * 12 + "by the same masons."
    question = user(f"{document(1, 30)}\n\n{fact}\n\n{document(2, 30)}\n\n{FIRST}".replace(FACTS[FIRST], ""))
    errors = []
    with Upstream() as upstream, front(build, upstream, flags=("--context", 1500)) as server:
        for n_words in range(500, 1100, 12):
            messages = [{"role": "system", "content": "calm " * n_words}, question]
            reply = server.request(CHAT, {"messages": messages, "max_tokens": 10, "riffle": options})
            if reply.status == 200:
                assert fact in upstream.last["messages"][-1]["content"] and not errors
            else:
                assert reply.json["error"]["code"] == "context_length_exceeded"
                errors.append(reply.json["error"]["message"])
    assert 0 < len(errors) < 45 and "leaves no room" in errors[0] and "too long by itself" in errors[-1]


def chapters(n_paragraphs):
    sizes = {1: 60, 2: n_paragraphs, 3: 60}
    return "\n\n".join(f"# Chapter {i}\n\n{document(i, n)}" for i, n in sizes.items())


def orders(n_of_customer):
    customers = ["C-77" if i < n_of_customer else f"C-{i}x" for i in range(2000)]
    rows = (f"{5000 + i},{customer},{37 * i % 991},{'left at the door ' * 10}" for i, customer in enumerate(customers))
    return "order,customer,grams,note\n" + "\n".join(rows)


@pytest.mark.parametrize(
    "text, question, path",
    [
        (chapters(3), "What happens in chapter 2?", "compressed"),
        (chapters(40), "What happens in chapter 2?", "pieces"),
        (chapters(40), "In chapter 2, when was the harbour wall repaired?", "compressed"),
        (orders(5), "What did C-77 order?", "compressed"),
        (orders(40), "What did C-77 order?", "pieces"),
    ],
    ids=["short section", "long section", "look-up in it", "few records", "many records"],
)
def test_what_the_question_names_is_not_cut_to_fit(build, text, question, path):
    messages = [user(f"{text}\n\n{question}")]
    with Upstream() as upstream, front(build, upstream, flags=("--context", 2000)) as server:
        assert server.chat(messages, max_tokens=10)["riffle"]["path"] == path
        forced = server.chat(messages, max_tokens=10, riffle={"compress": "on"})["riffle"]
        assert forced["path"] == "compressed" and (path == "compressed" or "evidence did not fit" in forced["reason"])


@pytest.mark.parametrize("pages, shown, choice", [(LLAMA, ["b"], "required"), (VLLM, ["a", "b"], None)])
def test_a_named_tool_is_the_only_one_where_its_name_would_be_ignored(build, pages, shown, choice):
    body = {"tools": [{"name": "a"}, {"name": "b"}], "tool_choice": {"type": "tool", "name": "b"}, "max_tokens": 9}
    with Upstream(pages) as upstream, front(build, upstream) as server:
        server.post("/v1/messages", HELLO | body)
    assert [tool["function"]["name"] for tool in upstream.last["tools"]] == shown
    assert upstream.last["tool_choice"] == (choice or {"type": "function", "function": {"name": "b"}})


OVERFLOWS = [
    "request ({n} tokens) exceeds the available context size (1000 tokens), try increasing it",
    "This model's maximum context length is 1000 tokens. However, your request has {n} input tokens.",
    "This model's maximum context length is 1000 tokens. However, you requested 9 tokens ({n} in the messages)",
    "The input ({n} tokens) is longer than the model's context length (1000 tokens).",
    "Input length ({n} tokens) exceeds the maximum allowed length (1000 tokens).",
    "This model's maximum context length is 1000 tokens.",
]


@pytest.mark.parametrize("wording", OVERFLOWS)
def test_an_overflow_is_compressed_harder_and_remembered(build, wording):
    def strict(call):
        n = count_tokens(call.body)
        (fail(400, wording.format(n=n)) if n > 1000 else Call.answer)(call)

    with Upstream() as upstream, front(build, upstream, flags=("--keep", 0.9)) as server:
        upstream.usual = strict
        assert "first try too long" in server.chat(paste(7, paragraphs=30), max_tokens=9)["riffle"]["reason"]
        assert len(upstream.calls) == 2 and FACTS[FIRST] in upstream.last["messages"][0]["content"]
        assert server.chat(paste(8, paragraphs=30), max_tokens=9)["riffle"]["path"] == "compressed"
        assert len(upstream.calls) == 3


def test_an_overflow_is_tried_again_only_once(upstream, server):
    upstream.script += [fail(400, "Too much.", code="context_length_exceeded")] * 3
    assert server.chat(paste(9), 400, riffle=ON)["error"]["code"] == "context_length_exceeded"
    first, second = (len(call.raw) for call in upstream.calls)
    assert second < 0.7 * first
    error = server.post("/v1/messages", HELLO | {"max_tokens": 1}, 400)["error"]
    assert error["message"].startswith("prompt is too long") and len(upstream.calls) == 3


def test_an_error_that_quotes_an_overflow_teaches_nothing(upstream, server):
    upstream.script += [fail(400, "Bad input: 'maximum context length is 900 tokens'")] * 2
    server.chat(paste(16), 400)
    assert server.chat(paste(16), riffle={"compress": "off"})["riffle"]["prompt_tokens"] > 900


def test_a_length_that_overflows_is_trimmed(build):
    with Upstream() as upstream, front(build, upstream) as server:
        upstream.script.append(fail(400, OVERFLOWS[2].format(n=12)))
        assert server.post(CHAT, HELLO | {"max_tokens": 5000})["riffle"]["path"] == "full"
        assert 900 < upstream.last["max_tokens"] <= 988


@pytest.mark.parametrize("tok_s, path", [(100, "compressed"), (100000, "full")])
def test_the_prefill_rate_decides_whether_compression_pays(build, tok_s, path):
    with Upstream() as upstream, front(build, upstream, flags=("--prefill-threshold", 500)) as server:
        upstream.usual = lambda call: call.answer(timings={"prompt_ms": 1000 * count_tokens(call.body) / tok_s})
        server.chat(paste(10), riffle={"compress": "off"})
        assert server.chat(paste(11))["riffle"]["path"] == path


def test_an_unknown_model_means_the_only_one(build):
    def picky(call):
        name = call.body["model"]
        (Call.answer if name == "big" else fail(404, f"The model `{name}` does not exist."))(call)

    with Upstream(VLLM) as upstream:
        upstream.usual = picky
        for flags, names in [((), ["other", "big"]), (("--prefill-upstream-model", "big"), ["big"])]:
            with front(build, upstream, flags=flags) as server:
                upstream.calls.clear()
                server.chat("Hello.", model="other")
                assert [call.body["model"] for call in upstream.calls] == names
                assert [(m["id"], m["max_model_len"]) for m in server.get("/v1/models")["data"]] == [("big", 1500)]


def test_the_routes_that_need_a_tokenizer(server):
    assert 5 < server.post("/v1/messages/count_tokens", HELLO)["input_tokens"] < 20
    for route in ("/tokenize", "/detokenize", "/apply-template"):
        assert "needs a model" in server.post(route, HELLO, 400)["error"]["message"]


@pytest.mark.parametrize("prompt_ms, path", [(10, "full"), (600_000, "compressed")])
def test_a_restart_changes_no_decision_to_compress(build, tmp_path, prompt_ms, path):
    def chat(word):
        filler = f"Nothing of note happened near the {word} on that day.\n\n" * 400
        return [
            {"role": "user", "content": f"{filler}The ledger was filed in March.\n\n{filler}When was the ledger filed?"}
        ]

    flags = "--cache-dir", tmp_path, "--min-saving", 5 if path == "full" else 100
    with Upstream() as upstream:
        upstream.usual = lambda call: call.answer(timings={"prompt_ms": prompt_ms})
        with front(build, upstream, flags=flags) as server:
            assert server.chat(chat("mill"))["riffle"]["path"] != path  # by the assumed rate
            assert server.chat(chat("pier"))["riffle"]["path"] == path
            served = upstream.last["messages"]
        with front(build, upstream, flags=flags) as server:
            assert server.chat(chat("forge"))["riffle"]["path"] == path
            follow_up = [
                {"role": "assistant", "content": "In March."},
                {"role": "user", "content": "Which ledger was filed?"},
            ]
            server.chat(chat("pier") + follow_up)
            assert upstream.last["messages"][:1] == served
