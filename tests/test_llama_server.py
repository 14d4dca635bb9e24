"""llama-server's own routes and flags."""

import datetime
import json
import math
import random
import shutil

import pytest
from mock_upstream import Upstream, front
from serving import BIT_EXACT, serve
from test_dialects import HELLO, always, rendered, token

GREEDY = {"temperature": 0, "n_predict": 6, "ignore_eos": True}
RENAMED = {
    "<tool_response>": "<|fim_prefix|>",
    "</tool_response>": "<|fim_suffix|>",
    "</tool_call>": "<|fim_middle|>",
    "<tool_call>": "<|file_sep|>",
}


@pytest.fixture(scope="module")
def coder(tiny, tmp_path_factory):
    """A tiny model whose vocabulary has fill-in-the-middle tokens."""
    folder = shutil.copytree(tiny / "llama", tmp_path_factory.mktemp("coder") / "coder")
    for file in folder.glob("tokenizer*.json"):
        text = file.read_text()
        for old, new in RENAMED.items():
            text = text.replace(json.dumps(old), json.dumps(new))
        file.write_text(text)
    return folder


@pytest.fixture(scope="module")
def server(build, coder):
    with serve(build, coder, "--context", 512, "--parallel", 3, *BIT_EXACT) as server:
        yield server


def test_every_form_of_a_prompt_gives_the_same_reply(server):
    draw = random.Random(1)
    for _ in range(5):
        first, second = (" " + " ".join(draw.choices(["the", "of", "that", "with"], k=3)) for _ in range(2))
        ids = server.post("/tokenize", {"content": second})["tokens"]
        whole = server.post("/tokenize", {"content": first + second, "add_special": True})["tokens"]
        prompts = [first + second, whole, [first, *ids], {"prompt_string": first + second}]
        replies = server.post("/completion", GREEDY | {"prompt": prompts})
        assert [reply["index"] for reply in replies] == [0, 1, 2, 3]
        assert {(r["content"], r["tokens_evaluated"], r["tokens_predicted"], r["stop_type"]) for r in replies} == {
            (replies[0]["content"], len(whole), 6, "limit")
        }


def test_a_stream_adds_up_to_the_whole_reply(server):
    body = GREEDY | {"prompt": "Hello.", "n_probs": 3}
    whole, events = server.post("/completion", body), server.stream("/completion", body)
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert "".join(event["content"] for event in events) == whole["content"]
    assert [t for event in events for t in event["tokens"]] == whole["tokens"]
    assert [entry["top_logprobs"][0]["id"] for entry in whole["completion_probabilities"]] == whole["tokens"]
    assert events[-1]["timings"]["predicted_n"] == 6 and events[-1]["riffle"]["path"] == "full"


def test_a_reply_says_why_it_ended(server):
    word = server.post("/completion", always(server, " the") | {"prompt": "a", "stop": ["e t"]})
    assert (word["content"], word["stop_type"], word["stopping_word"]) == (" th", "word", "e t")
    ending = always(server, "<|im_end|>") | {"prompt": "a", "n_predict": 3}
    assert server.post("/completion", ending)["stop_type"] == "eos"
    banned = server.post("/completion", ending | {"ignore_eos": True, "return_tokens": True})
    assert len(banned["tokens"]) == 3 and token(server, "<|im_end|>") not in banned["tokens"]


def test_response_fields_select(server):
    names = ["generation_settings/n_predict", "prompt", "no/such", ""]
    reply = server.post("/completion", GREEDY | {"prompt": "a", "response_fields": names})
    assert reply == {"generation_settings/n_predict": 6, "prompt": "a"}


def test_infill_builds_the_vocabularys_prompt(server):
    body = GREEDY | {"input_prefix": "a", "prompt": "b", "input_suffix": "c"}
    reply = server.post("/infill", body)
    assert reply["prompt"] == "<|fim_prefix|>ab<|fim_suffix|>c<|fim_middle|>"
    by_hand = server.complete(reply["prompt"], max_tokens=1, logprobs=3)["choices"]
    assert server.complete("ab", suffix="c", max_tokens=1, logprobs=3)["choices"] == by_hand
    with_file = server.post("/infill", body | {"input_extra": [{"filename": "f.c", "text": "x\n"}]})
    assert with_file["prompt"] == "<|file_sep|>f.c\nx\n<|file_sep|>current\n" + reply["prompt"]
    quoting = server.post("/infill", body | {"input_suffix": "<|fim_middle|>"})
    assert quoting["tokens_evaluated"] > reply["tokens_evaluated"] + 3, "the file's own text stays text"
    filled = server.post("/infill", body | always(server, "<|file_sep|>") | {"ignore_eos": False})
    assert (filled["content"], filled["stop_type"]) == ("", "eos")


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/completion", {}, "`prompt` is required"),
        ("/completion", {"prompt": [1, None]}, "`prompt[1]` must be a token id"),
        ("/completion", {"prompt": {"prompt_string": "a", "multimodal_data": ["AA"]}}, "reads only text"),
        ("/completion", {"prompt": "a", "lora": [{"id": 0}]}, "`lora` is not supported"),
        ("/infill", {"input_prefix": "a"}, "`input_suffix` is required"),
        ("/infill", {"input_prefix": "", "input_suffix": "", "input_extra": [{}]}, "`input_extra[0].text` is required"),
        ("/v1/completions", {"prompt": [1], "suffix": "a"}, "send `prompt` as a string"),
    ],
)
def test_bad_requests(server, path, body, message):
    assert message in server.post(path, body, 400)["error"]["message"]


def test_slots_and_token_counts(server):
    assert [(slot["id"], slot["n_ctx"]) for slot in server.get("/slots")] == [(0, 512), (1, 512), (2, 512)]
    counted = server.post("/v1/chat/completions/input_tokens", {"messages": HELLO})
    assert counted["input_tokens"] == server.chat(HELLO, max_tokens=1)["usage"]["prompt_tokens"]


def test_an_upstream_gets_a_completion_and_the_flags_defaults(build):
    with Upstream() as upstream, front(build, upstream, flags=("-n", 7, "-s", 5)) as server:
        upstream.script.append(
            lambda call: call.stream({"choices": [{"text": "b", "finish_reason": "stop"}]}, "[DONE]")
        )
        assert server.post("/completion", {"prompt": "a", "n_predict": 2})["content"] == "b"
        assert (upstream.calls[-1].path, upstream.last["max_tokens"]) == ("/v1/completions", 2)
        server.chat(HELLO)
        assert (upstream.last["max_tokens"], upstream.last["seed"]) == (7, 5)


def test_the_usual_flags(build, tiny, tmp_path):
    (keys := tmp_path / "keys").write_text("# a comment\r\n\r\nfirst\r\n second \n")
    flags = (
        "-t -1 -np -1 -n 3 -s 7 --ignore-eos --chat-template phi3 --no-webui --no-slots --offline --prefill-assistant"
    )
    idle = "--no-mmap --mlock -cb --timeout 600 -ot exps=CPU -cmoe -ncmoe 9 --mirostat 0 --typical 1.00 -fit off -v"
    more = "--api-key-file", keys, "--cors-origins", "https://a.example,https://b.example"
    with serve(build, tiny / "llama", *flags.split(), *idle.split(), *more) as server:

        def ask(path, body=None, key="second", **headers):
            return server.request(path, body, {"x-api-key": key} | headers)

        assert server.log.count("has no effect") == 6
        assert [ask("/props", key=key).status for key in ("first", "second", "# a comment")] == [200, 200, 401]
        assert [ask("/props", Origin=f"https://{name}.example").status for name in "abc"] == [200, 200, 403]
        assert [ask(path).status for path in ("/", "/dashboard/state", "/slots")] == [404, 404, 501]
        assert ask("/props").json["total_slots"] == 8
        one, two = (ask("/completion", {"prompt": "a", "temperature": 9}).json for _ in range(2))
        assert one["content"] == two["content"] and one["tokens_predicted"] == 3
        assert ask("/completion", {"prompt": "a", "n_predict": 5}).json["tokens_predicted"] == 5
        opened = {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]}
        assert ask("/apply-template", opened).json["prompt"] == "<|user|>\nHello.<|end|>\n<|assistant|>\nHi"
        refusal = ask("/infill", {"input_prefix": "a", "input_suffix": "b"})
        assert refusal.status == 400 and "fill-in-the-middle tokens, which this model lacks" in refusal.text


def test_a_template_that_counts_on_llama_servers_switch_thinks_by_default(build, tiny):
    template = "{{ messages[-1].content }}<think>{% if not enable_thinking %}</think>{% endif %}"
    with serve(build, tiny / "llama", "--chat-template", template) as server:
        assert rendered(server, HELLO) == "Hello.<think>"
        assert rendered(server, HELLO, enable_thinking=False) == "Hello.<think></think>"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora a.gguf", "--lora is not supported; merge"),
        ("--mirostat 2", "--mirostat is not supported"),
        ("--typical=0.9", "--typical is not supported"),
        ("--context-shift", "--context-shift is not supported"),
        ("--ssl-key-file k", "put a reverse proxy"),
        ("--chat-template nosuch", "give chatml, llama3"),
        ("--api-key-file /dev/null", "/dev/null"),
        ("-np 0", "from 1 to 256"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(riffle, flags, message):
    done = riffle("serve", "-m", "absent.gguf", *flags.split(), fails=True)
    assert done.returncode == 2 and message in done.stderr


def test_hf_file_names_a_file_of_the_repository(riffle):
    done = riffle("serve", "--offline", "--port", 0, "-hf", "no/such:Q4_0", "-hff", "a/b.gguf", fails=True)
    assert "no/such:a/b.gguf" in done.stderr and "not completely downloaded" in done.stderr


def test_the_config_file_refuses_them_too(riffle, tmp_path):
    (config := tmp_path / "config.ini").write_text("mlock\nmirostat = 0\nlora = a.gguf\n")
    assert ":3: lora: it is not supported" in riffle("serve", "--config", config, fails=True).stderr


def test_post_sampling_probs_are_what_the_filters_leave(server):
    draw = random.Random(2)
    body = {"prompt": "Once", "n_predict": 1, "n_probs": 8, "top_p": 1, "min_p": 0, "ignore_eos": True}
    own = server.post("/completion", body)["completion_probabilities"][0]["top_logprobs"]

    def sampled(**fields):
        return server.post("/completion", body | fields | {"post_sampling_probs": True})["completion_probabilities"][0]

    for seed in range(6):
        top_k, temperature = draw.randint(1, 6), draw.uniform(0.5, 2)
        weights = {entry["id"]: math.exp(entry["logprob"] / temperature) for entry in own[:top_k]}
        expected = {token: weight / sum(weights.values()) for token, weight in weights.items()}
        got = sampled(top_k=top_k, temperature=temperature, seed=seed)
        assert {entry["id"]: entry["prob"] for entry in got["top_probs"]} == pytest.approx(expected, abs=1e-3)
        assert got["prob"] == pytest.approx(expected[got["id"]], abs=1e-3)
    assert [entry["prob"] for entry in sampled(temperature=0)["top_probs"]] == [pytest.approx(1)]
    without_top = sampled(top_k=3, temperature=1, xtc_probability=1, xtc_threshold=1e-9)
    assert [entry["id"] for entry in without_top["top_probs"]] == [own[2]["id"]]


@pytest.mark.parametrize("path", ["/completion", "/v1/chat/completions"])
def test_return_progress(server, path):
    text = f"{path} goes on. " * 12
    body = {"prompt": text, "messages": [{"role": "user", "content": text}], "n_predict": 2}

    def progress(**fields):
        return [event["prompt_progress"] for event in server.stream(path, body | fields) if "prompt_progress" in event]

    cold, warm = progress(return_progress=True), progress(return_progress=True)
    for steps in cold, warm:
        done = [step["processed"] for step in steps]
        assert done == sorted(set(done))
        assert {(step["cache"], step["total"]) for step in steps} == {(done[0], done[-1])}
    assert warm[0]["cache"] > cold[0]["cache"] and not progress()


def test_an_overflow_has_its_counts(server):
    error = server.post("/completion", {"prompt": [5] * 600}, 400)["error"]
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (600, 512)


def test_aliases_tags_and_verbose(build, tiny):
    flags = "--alias", "small, code,fim", "--tags", "a,b", "--verbose", "--model", tiny / "qwen35"
    with serve(build, tiny / "llama", *flags) as server:
        listed = [(model["id"], model["aliases"], model["tags"]) for model in server.get("/v1/models")["data"]]
        assert listed == [("code", ["small", "code", "fim"], ["a", "b"]), ("qwen35", [], [])]
        body = {"messages": HELLO, "max_tokens": 1, "model": "fim"}
        assert server.post("/v1/chat/completions", body)["__verbose"] == server.post("/apply-template", body)


def test_a_template_with_datetime_and_functions(build, tiny):
    template = "{{ 'On ' + datetime + ': ' + functions }}{% for m in messages %}|{{ m.content }}{% endfor %}"
    with serve(build, tiny / "llama", "--chat-template", template) as server:
        days = [datetime.date.today()]
        prompt = server.post("/apply-template", {"messages": HELLO})["prompt"]
        days.append(datetime.date.today())
        assert prompt.startswith(tuple(f"On {day:%b %d %Y}: |" for day in days))
        assert (
            "get_tide" in server.post("/apply-template", {"messages": HELLO, "tools": [{"name": "get_tide"}]})["prompt"]
        )
