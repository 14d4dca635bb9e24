"""What the tests of upstream mode share."""

import pytest
from mock_upstream import Upstream, front
from test_plan import EAGER, user

CHAT = "/v1/chat/completions"
HELLO = {"model": "big", "messages": [user("Hello.")]}
ON = {"compress": "on", "keep": 0.2}


def tokenize(field):
    return lambda body: {"tokens": [0] * (len(body[field]) // 2)}


LLAMA = {"/props": {"default_generation_settings": {"n_ctx": 1500}}, "/tokenize": tokenize("content")}
VLLM = {
    "/v1/models": {"data": [{"id": "big", "owned_by": "vllm", "max_model_len": 1500}]},
    "/tokenize": tokenize("prompt"),
}
OLLAMA = {"/api/ps": {"models": [{"name": "big:latest", "context_length": 1500}]}, "/api/generate": lambda body: {}}


def fixtures():
    """The fixtures `pair`, `upstream` and `server`: riffle in front of a mock that each test finds clean."""

    @pytest.fixture(scope="module")
    def pair(build):
        with Upstream() as upstream, front(build, upstream, flags=EAGER) as server:
            yield upstream, server

    @pytest.fixture
    def upstream(pair):
        pair[0].calls.clear()
        pair[0].script.clear()
        pair[0].hung_up.clear()
        return pair[0]

    @pytest.fixture
    def server(pair):
        return pair[1]

    return pair, upstream, server


def without_report(reply):
    return {key: value for key, value in reply.items() if key != "riffle"}


def piece(index, arguments, name=None):
    call = {"index": index, "function": {"arguments": arguments} | ({"name": name} if name else {})}
    return call | ({"id": name} if name else {})
