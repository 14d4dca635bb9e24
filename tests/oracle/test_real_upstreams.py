"""riffle in front of real servers that run SmolLM2-135M, each started here on loopback."""

import contextlib
import os
import random
import shutil
import socket
import subprocess
import urllib.request

import pytest
from mock_upstream import front
from serving import wait_until
from test_plan import then, user

CONTEXT = 1024
FACT, QUESTION = "The password of the north gate is marigold.", "What is the password of the north gate?"
OTHER_QUESTION = "What is the miller's cat called?"
OTHER_FACT = (  # too long to be kept for the first question just because it fills a gap
    "The miller's cat, which sleeps all day on the sacks of flour in the loft above the wheel, and comes down only "
    "when the carts have left the yard and the lamps are lit, is called Biscuit."
)


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url):
        return True


@contextlib.contextmanager
def running(program, arguments, log, env=None):
    """`{port}` in the arguments and in the environment becomes a free one. Gives the server's /v1."""
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [program, *(str(word).format(port=port) for word in arguments)]
    env = os.environ | {name: str(value).format(port=port) for name, value in (env or {}).items()}
    with open(log, "wb") as out, subprocess.Popen(command, stdout=out, stderr=out, env=env) as process:
        try:
            url = f"http://127.0.0.1:{port}/v1"
            wait_until(lambda: answers(url + "/models") or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield url
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def gguf(riffle, smol, tmp_path_factory):
    riffle("convert", smol, path := tmp_path_factory.mktemp("model") / "smol.gguf")
    return path


def running_llama(gguf, *more):
    flags = ["-m", gguf, "-c", CONTEXT, "-np", 1, "-t", 1, "--host", "127.0.0.1", "--port", "{port}", "--no-warmup"]
    return running("llama-server", [*flags, *more], gguf.with_name(f"llama-{len(more)}.log"))


@pytest.fixture(scope="module")
def llama_server(gguf):
    with running_llama(gguf) as url:
        yield url


@pytest.fixture(scope="module")
def ollama(gguf):
    folder = gguf.parent
    env = {"HOME": folder, "OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_NO_CLOUD": 1}
    with running("ollama", ["serve"], folder / "ollama.log", env) as url:
        (folder / "Modelfile").write_text(f"FROM {gguf}\nPARAMETER num_ctx {CONTEXT}\nPARAMETER num_thread 1\n")
        env = os.environ | {"HOME": str(folder), "OLLAMA_HOST": url.removesuffix("/v1")}
        subprocess.run(["ollama", "create", "smol"], cwd=folder, env=env, check=True, capture_output=True)
        yield url


def long_chat(prose, seed):
    paragraphs = prose[: 13 * CONTEXT].split("\n\n")
    random.Random(seed).shuffle(paragraphs)
    paragraphs.insert(len(paragraphs) // 2, FACT)
    paragraphs.insert(len(paragraphs) // 4, OTHER_FACT)
    return [user("\n\n".join([*paragraphs, QUESTION]))]


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def test_llama_server_answers_three_times_its_context_and_then_hits_its_cache(build, llama_server, prose):
    with front(build, llama_server, flags=("--keep", 0.1)) as server:
        chat = long_chat(prose, 0)
        first = server.chat(chat, max_tokens=24)
        assert first["usage"]["prompt_tokens"] >= 3 * CONTEXT and "marigold" in text_of(first)
        assert "first try" not in first["riffle"]["reason"]
        second = server.chat(then(chat, OTHER_QUESTION), max_tokens=24)
        print(first, second, sep="\n")
        assert second["timings"]["cache_n"] >= first["timings"]["cache_n"] + first["timings"]["prompt_n"]
        assert second["riffle"]["cached_tokens"] == second["timings"]["cache_n"]
        assert second["riffle"]["recalled_tokens"] > 0 and "Biscuit" in text_of(second)


def test_llama_server_through_the_other_dialects(build, llama_server):
    with front(build, llama_server) as server:
        body = {"messages": [user("What is the capital of France?")], "max_tokens": 12, "temperature": 0}
        assert "Paris" in server.post("/v1/messages", body)["content"][0]["text"]
        assert server.stream("/v1/chat/completions", body)[-2]["riffle"]["prefilled_tokens"] > 0
        assert "Paris" in server.complete("The capital of France is", max_tokens=12)["choices"][0]["text"]
        assert text_of(server.post("/v1/chat/completions", body | {"grammar": 'root ::= "Lyon"'})) == "Lyon"


def test_llama_server_with_qwens_template_serves_an_agent(build, gguf, qwen_template):
    cut = {"type": "function_call", "call_id": "1", "name": "read", "arguments": '{"path": "a'}
    result = {"type": "function_call_output", "call_id": "1", "output": "Bad arguments."}
    tools = [{"type": "function", "name": name} for name in ("read", "write")]
    with running_llama(gguf, "--chat-template-file", qwen_template) as url, front(build, url) as server:
        for odd in ([cut, result], [{"role": "developer", "content": "Hurry."}]):
            reply = server.post("/v1/responses", {"input": [user("Read a."), *odd], "max_output_tokens": 1})
            assert "made plain" in reply["riffle"]["reason"]
        body = {"input": "Read a.", "tools": tools, "tool_choice": tools[1], "reasoning": {"effort": "none"}}
        output = server.post("/v1/responses", body | {"max_output_tokens": 60, "temperature": 0})["output"]
        assert {item["name"] for item in output if item["type"] == "function_call"} == {"write"}


def test_the_overflow_of_llama_server_is_understood(build, llama_server):
    """Token ids cannot be measured beforehand, so they reach it."""
    with front(build, llama_server) as server:
        error = server.complete([100] * 2000, 400)["error"]
        assert error["code"] == "context_length_exceeded" and f"is {CONTEXT} tokens" in error["message"]


def test_ollama_gets_a_prompt_that_it_need_not_cut(build, ollama, prose):
    with front(build, ollama, flags=("--keep", 0.9)) as server:
        reply = server.chat(long_chat(prose, 1), model="unknown", max_tokens=24)
        print(reply)
        assert "does not fit" in reply["riffle"]["reason"] and "marigold" in text_of(reply)
        assert CONTEXT / 2 < reply["riffle"]["prefilled_tokens"] + reply["riffle"]["cached_tokens"] < CONTEXT - 24
        body = {"model": "smol", "input": "What is the capital of France?", "max_output_tokens": 12, "temperature": 0}
        assert "Paris" in server.stream("/v1/responses", body)[-1]["response"]["output"][0]["content"][0]["text"]
