"""Sampling defaults come from the request, then the flags, then the model's files, then its family."""

import json
import shutil

import gguf
import pytest
from mock_upstream import Upstream, front
from serving import BIT_EXACT, serve

ALONE = "--threads", 1, "--drafter", "none", "--reranker", "none"
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello."}]}
RECOMMENDED = {"temperature": 0.6, "top_k": 3, "repetition_penalty": 1.05, "top_p": None, "min_p": 7}


def settings(server):
    """By parameter: its value and where that came from."""
    shown = server.get("/props")["default_generation_settings"]
    return {name: (value, shown["sources"][name]) for name, value in shown["params"].items() if name != "seed"}


@pytest.fixture(scope="module")
def recommending(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny / "qwen3", tmp_path_factory.mktemp("sampling") / "model")
    (folder / "generation_config.json").write_text(json.dumps(RECOMMENDED))
    return folder


def test_each_parameter_takes_the_first_source_that_has_it(build, recommending):
    with serve(build, recommending, "--temp", 1.5, "--presence-penalty", -0.5, *BIT_EXACT) as server:
        shown = settings(server)
        assert shown == shown | {
            "dry_base": (1.75, "default"),
            "temperature": (1.5, "flag"),
            "presence_penalty": (-0.5, "flag"),
            "top_k": (3, "model"),
            "repeat_penalty": (1.05, "model"),
            "top_p": (0.8, "family"),
            "min_p": (0, "default"),
            "repeat_last_n": (64, "default"),
            "frequency_penalty": (0, "default"),
        }

        def reply(**fields):
            body = HELLO | {"seed": 5, "max_tokens": 48, "ignore_eos": True} | fields
            return server.post(CHAT, body)["choices"][0]["message"]["content"]

        assert reply() == reply(**{name: value for name, (value, _) in shown.items()}) == reply(temperature=None)
        for override in ({"temperature": 0}, {"top_k": 0}, {"top_p": 0.1}, {"repetition_penalty": 9}):
            assert reply(**override) != reply()


def test_convert_keeps_the_recommendation(build, riffle, recommending, tmp_path):
    riffle("convert", recommending, file := tmp_path / "model.gguf")
    fields = gguf.GGUFReader(file).fields
    stored = {key: field.contents() for key, field in fields.items() if key.startswith("general.sampling.")}
    keys = gguf.Keys.General
    assert stored == pytest.approx(
        {keys.SAMPLING_TEMP: 0.6, keys.SAMPLING_TOP_K: 3, keys.SAMPLING_PENALTY_REPEAT: 1.05}
    )
    with serve(build, file) as server:
        assert (settings(server)["temperature"], settings(server)["top_k"]) == ((0.6, "model"), (3, "model"))


def test_a_model_with_no_recommendation_gets_llama_servers(build, tiny):
    with serve(build, tiny / "llama") as server:
        shown = settings(server)
    assert [shown[name][0] for name in ("temperature", "top_k", "top_p", "min_p")] == [0.8, 40, 0.95, 0.05]


def test_smollm2_gets_the_settings_of_its_model_card(build, smol):
    with serve(build, smol) as server:
        shown = settings(server)
    assert (shown["temperature"], shown["top_p"]) == ((0.2, "family"), (0.9, "family"))


@pytest.mark.parametrize(("reasoning", "temperature", "top_p"), [("auto", 0.6, 0.95), ("off", 0.7, 0.8)])
def test_the_family_tells_thinking_from_not(build, tiny, qwen_template, reasoning, temperature, top_p):
    with serve(build, tiny / "qwen3", "--chat-template-file", qwen_template, "--reasoning", reasoning) as server:
        shown = settings(server)
    assert (shown["temperature"], shown["top_p"]) == ((temperature, "family"), (top_p, "family"))


def test_every_switch_of_a_request_beats_the_flags(build, tiny, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ enable_thinking }} {{ mood }} {{ reasoning_effort }}")
    flags = "--reasoning", "off", "--chat-template-kwargs", '{"mood": "calm", "reasoning_effort": "medium"}'
    with serve(build, tiny / "llama", "--chat-template-file", template, *flags) as server:
        for fields, prompt in [
            ({}, "False calm medium"),
            ({"chat_template_kwargs": {"mood": "wry"}}, "False wry medium"),
            ({"chat_template_kwargs": {"enable_thinking": True}}, "True calm medium"),
            ({"enable_thinking": True}, "True calm medium"),
            ({"thinking": {"type": "enabled"}}, "True calm medium"),
            ({"reasoning": {"enabled": True}}, "True calm medium"),
            ({"reasoning_effort": "low"}, "True calm low"),
        ]:
            assert server.post("/apply-template", HELLO | fields)["prompt"] == prompt
        assert "chat_template_kwargs" in server.chat("Hi", 400, chat_template_kwargs=3)["error"]["message"]


def test_an_upstream_gets_only_the_flags_that_were_given(build):
    flags = "--temp", 0.3, "--repeat-penalty", 1.1, "--reasoning", "on"
    filled = {"temperature": 0.3, "repeat_penalty": 1.1, "repetition_penalty": 1.1}
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    with Upstream() as upstream, front(build, upstream, flags=flags) as server:
        server.post(CHAT, HELLO)
        assert upstream.last == HELLO | filled | thinking
        own = HELLO | {"temperature": 1, "repetition_penalty": 2, "reasoning_effort": "none"}
        server.post(CHAT, own)
        assert upstream.last == own
        server.post("/v1/completions", {"prompt": "a"})
        assert upstream.last == {"prompt": "a"} | filled
        server.post("/v1/messages", HELLO | {"max_tokens": 9})
        assert upstream.last.items() >= (filled | thinking).items() and "top_k" not in upstream.last
        assert (settings(server)["temperature"], settings(server)["top_k"][1]) == ((0.3, "flag"), "upstream")


def test_ask_samples_as_the_server_does(build, riffle, recommending):
    flags = "--model", recommending, *ALONE, *BIT_EXACT, "--context", 128, "--seed", 5, "--json"
    asked = json.loads(riffle("ask", *flags, "Hello.").stdout)
    with serve(build, recommending, "--context", 128, *BIT_EXACT) as server:
        served = server.post(CHAT, HELLO | {"seed": 5})
    assert asked["text"] == served["choices"][0]["message"]["content"]


def test_ask_writes_until_the_context_is_full(riffle, tiny):
    done = riffle("ask", "--model", tiny / "llama", *ALONE, "--context", 64, "--temp", 0, "Hello.")
    assert "cut short" in done.stderr and done.stdout


@pytest.mark.parametrize("kwargs", ["[1]", "{broken"])
def test_bad_template_kwargs_are_refused_at_once(riffle, kwargs):
    done = riffle("serve", "--model", "absent.gguf", "--chat-template-kwargs", kwargs, fails=True)
    assert "--chat-template-kwargs is not a JSON object" in done.stderr


def test_a_thinking_reply_gets_a_quarter_of_the_context(build, tiny, qwen_template, tmp_path):
    folder = shutil.copytree(tiny / "llama", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 6000}
    (folder / "config.json").write_text(json.dumps(config))
    flags = "--chat-template-file", qwen_template, "--context", 6000, "--min-saving", 1e6
    with serve(build, folder, *flags) as server:
        lines = ["There is nothing but dust in this corner of the store room.\n\n"] * 1000
        per_line = len(server.post("/tokenize", {"content": "".join(lines[:10])})["tokens"]) / 10
        lines[50] = "A brass lamp stands on the top shelf.\n\n"
        text = "".join(lines[: int(4700 / per_line)]) + "Which shelf holds the lamp?"

        def path(**fields):
            end_of_turn = server.post("/tokenize", {"content": "<|im_end|>"})["tokens"][0]
            return server.chat(text, logit_bias={str(end_of_turn): 100}, **fields)["riffle"]["path"]

        assert path(enable_thinking=False) == "full"
        assert path(riffle={"compress": "off"}) == "full"  # served with less room, not refused
        assert path() == "compressed"
