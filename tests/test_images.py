"""Images: the encoder's results, every way in, the cache, compression and speculation."""

import io
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from image_tools import (
    CHATS,
    RECORDED,
    ask_log_probs,
    chat_named,
    data_url,
    file_of,
    in_base64,
    message,
    png,
    top_log_probs,
)
from mock_hub import REPO, Hub
from mock_upstream import Upstream, front
from model_tools import rewrite_gguf
from PIL import Image
from serving import BIT_EXACT, serve, wait_until
from test_plan import EAGER, FACTS, FIRST, TOOLS, document
from tiny_vision import MARKUP, tower_weights, write_mmproj

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
IMAGE_TEXT = "".join(MARKUP)
ON = {"compress": "on", "keep": 0.2}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny / "qwen35-vision"


@pytest.fixture(scope="module")
def mmproj(tiny):
    return tiny / "qwen35-vision-mmproj.gguf"


@pytest.fixture(scope="module")
def model_gguf(riffle, model, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model-F16.gguf"
    riffle("convert", model, path, "--type", "f16")
    return path


@pytest.fixture(scope="module")
def server(build, model):
    with serve(build, model, *BIT_EXACT, *EAGER, "--verbose", "--background-prefill", "off") as server:
        yield server


def new_salt():
    return {"cache_salt": str(random.random())}


def work(reply):
    return reply["riffle"]["images_encoded"], reply["riffle"]["cached_tokens"]


def error_of(server, *parts, status=400):
    return server.chat([message("user", *parts)], status, max_tokens=1)["error"]["message"]


# The encoder


def check_recorded(server, tolerance=0.02, n_tokens=None):
    for name in CHATS:
        reply, want = ask_log_probs(server, chat_named(name)), json.loads(RECORDED.read_text())[name]
        assert reply["usage"]["prompt_tokens"] == want["prompt_tokens"]
        assert np.abs(top_log_probs(reply) - want["top"])[:n_tokens].max() < tolerance, name


def test_log_probs_agree_with_transformers(build, model):
    with serve(build, model) as server:
        check_recorded(server)


def test_a_gguf_pair_agrees_too(build, model_gguf, mmproj, tmp_path):
    with serve(build, model_gguf, "--mmproj", mmproj, "--image-min-tokens", 4) as server:
        check_recorded(server)
    quantised = write_mmproj(tmp_path / "mmproj.gguf", tower_weights(96, 301), gguf.GGMLQuantizationType.Q8_0)
    with serve(build, model_gguf, "--mmproj", quantised, "--image-min-tokens", 4) as server:
        check_recorded(server, 0.2, 1)  # later tokens may differ


def test_the_default_limits_on_tokens(build, model_gguf, mmproj):
    with serve(build, model_gguf, "--mmproj", mmproj) as server:

        def count(*parts):
            return server.post("/v1/chat/completions/input_tokens", {"messages": [message("user", *parts)]})[
                "input_tokens"
            ]

        for size, n_tokens in ((10, 10), 64), ((1920, 1080), 60 * 34), ((4032, 3024), 52 * 39):
            assert count(file_of(Image.new("1", size))) - count("") == n_tokens + 2


def test_a_wrong_encoder_stops_the_start(riffle, tiny, model_gguf, mmproj, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(mmproj.read_bytes()[:-5000])
    cases = {
        "made for a model of width 64": write_mmproj(tmp_path / "narrow.gguf", tower_weights(64, 0)),
        "another kind": rewrite_gguf(mmproj, tmp_path / "kind.gguf", {"clip.projector_type": "gemma3"}),
        "v.blk.2.": rewrite_gguf(mmproj, tmp_path / "deep.gguf", {"clip.vision.block_count": 3}),
        "not a vision encoder": model_gguf,
        "download it again": tmp_path / "cut.gguf",
    }
    for words, path in cases.items():
        assert words in riffle("serve", "--model", model_gguf, "--mmproj", path, fails=True).stderr
    assert "no vision encoder for" in riffle("serve", "--model", tiny / "llama", "--mmproj", mmproj, fails=True).stderr


def test_a_model_without_its_encoder_says_so(build, model, model_gguf):
    for path, flags, remedy in (model_gguf, [], "--mmproj"), (model, ["--no-mmproj"], "as text"):
        with serve(build, path, *flags) as server:
            error = error_of(server, png(64, 64))
            assert "this model cannot see images" in error and remedy in error
            assert server.get("/props")["modalities"]["vision"] is False


def test_a_repositorys_encoder_is_fetched_for_the_first_image(build, riffle, model_gguf, mmproj, tmp_path):
    files = {
        "m-Q4_K_M.gguf": model_gguf.read_bytes(),
        "mmproj-F32.gguf": b"unused",
        "mmproj-F16.gguf": mmproj.read_bytes(),
    }
    with Hub(files) as hub:
        env = hub.environment(tmp_path)
        with serve(build, REPO, env=env) as server:
            server.chat("Hello.", max_tokens=1)
            assert hub.fetched() == ["m-Q4_K_M.gguf"] and server.get("/props")["modalities"]["vision"]
            hub.refusal = 503, {"Retry-After": "600"}
            assert "cannot be downloaded now" in server.request(CHAT, {"messages": [message("user", png(64, 64))]}).text
            hub.refusal = None
            with ThreadPoolExecutor(3) as pool:
                replies = pool.map(lambda i: server.chat([message("user", png(64, 64, i))], max_tokens=1), range(3))
                assert [work(reply)[0] for reply in replies] == [1, 1, 1]
            assert hub.fetched() == ["m-Q4_K_M.gguf", "mmproj-F16.gguf"]
        with serve(build, REPO, "--offline", env=env) as server:
            assert work(server.chat([message("user", png(64, 64))], max_tokens=1))[0] == 1

        riffle("rm", "--yes", REPO, env=env)
        assert not list(tmp_path.rglob("*.gguf"))
        riffle("pull", REPO, env=env)
        assert sorted(path.name for path in tmp_path.rglob("*.gguf")) == ["m-Q4_K_M.gguf", "mmproj-F16.gguf"]


# The ways in


def anthropic_image(file):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(file)}}


def bodies_with(file):
    """The same chat in each API, and how to find the reply's text."""
    as_file = {"type": "file", "file": {"file_data": data_url(file)}}
    greedy, options = (
        {"max_tokens": 8, "temperature": 0},
        {"stream": False, "options": {"num_predict": 8, "temperature": 0}},
    )
    parts = [{"type": "input_image", "image_url": data_url(file)}, {"type": "input_text", "text": "What?"}]
    return [
        (
            CHAT,
            greedy | {"messages": [message("user", file, "What?")]},
            lambda r: r["choices"][0]["message"]["content"],
        ),
        (
            CHAT,
            greedy | {"messages": [{"role": "user", "content": [as_file, "What?"]}]},
            lambda r: r["choices"][0]["message"]["content"],
        ),
        (
            MESSAGES,
            greedy | {"messages": [{"role": "user", "content": [anthropic_image(file), "What?"]}]},
            lambda r: r["content"][0]["text"],
        ),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": parts}], "max_output_tokens": 8, "temperature": 0},
            lambda r: r["output"][0]["content"][0]["text"],
        ),
        (
            "/api/chat",
            options | {"messages": [{"role": "user", "content": "What?", "images": [in_base64(file)]}]},
            lambda r: r["message"]["content"],
        ),
        ("/api/generate", options | {"prompt": "What?", "images": [in_base64(file)]}, lambda r: r["response"]),
    ]


def test_every_api_and_command_gives_the_same_reply(server, riffle, model, tmp_path):
    texts = set()
    for seed in 1, 2:
        file = png(100, 70, seed)
        (tmp_path / "shot").write_bytes(file)
        replies = {text_of(server.post(route, body | new_salt())) for route, body, text_of in bodies_with(file)}
        flags = "--drafter", "none", "--reranker", "none", "--temperature", 0, "--max-tokens", 8, *BIT_EXACT
        replies.add(
            json.loads(riffle("ask", "-m", model, *flags, "--json", "-f", tmp_path / "shot", "--", "What?").stdout)[
                "text"
            ]
        )
        assert len(replies) == 1
        texts |= replies
    assert len(texts) == 2


def test_clients_learn_that_it_can_see(server):
    assert server.get("/props")["modalities"]["vision"] is True
    assert "vision" in server.post("/api/show", {"model": "qwen35-vision"})["capabilities"]


def test_tool_results_have_images_and_tokens_are_counted(server):
    file = png(96, 64)
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "text", "text": "Here:"}, anthropic_image(file)],
    }
    body = {"messages": [{"role": "user", "content": "Look."}, call, {"role": "user", "content": [result]}]}
    reply = server.post(MESSAGES, body | {"max_tokens": 1} | new_salt())
    assert work(reply) == (1, 0)
    assert server.post(MESSAGES + "/count_tokens", body)["input_tokens"] == reply["riffle"]["prompt_tokens"]

    output = {
        "type": "function_call_output",
        "call_id": "a",
        "output": [{"type": "input_image", "image_url": data_url(file)}],
    }
    items = [
        {"role": "user", "content": "Look."},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        output,
    ]
    assert work(server.post(RESPONSES, {"input": items, "max_output_tokens": 1} | new_salt())) == (1, 0)


def test_the_dashboard_hears_how_far_an_encoding_is(server):
    events = server.stream(
        "/dashboard/ask", {"messages": [message("user", png(800, 800))], "max_tokens": 1} | new_salt()
    )
    shares = [event["share_done"] for event in events if event.get("stage") == "encoding"]
    assert len(shares) > 1 and shares == sorted(shares)


def test_a_users_markup_stays_text(server):
    reply = server.chat([message("user", IMAGE_TEXT, png(64, 64), IMAGE_TEXT)], max_tokens=1)
    assert reply["usage"]["prompt_tokens"] > 4 + 2 * len(IMAGE_TEXT) / 2 and work(reply)[0] <= 1


def test_only_bytes_in_the_request_are_read(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(64, 64))
    with Hub({}) as host:
        for url in f"{host.url}/a.png", path.as_uri(), str(path):
            part = {"type": "image_url", "image_url": {"url": url}}
            assert "base64" in server.chat([{"role": "user", "content": [part]}], 400)["error"]["message"]
            block = {"type": "image", "source": {"type": "url", "url": url}}
            server.post(MESSAGES, {"messages": [{"role": "user", "content": [block]}], "max_tokens": 1}, 400)
            server.post("/api/generate", {"prompt": "What?", "images": [url]}, 400)
        assert not host.requests


def test_an_encoding_fits_in_the_scratch_if_room_is_short(build, model):
    with serve(build, model, "--device", "cpu", "--vram", "64MiB", "--image-max-tokens", 400) as server:
        check_recorded(server)


def test_a_bad_image_does_not_end_a_conversation(server):
    bad = message("user", png(64, 64)[:200], "What?")
    for messages, fields in (
        ([bad, message("assistant", "No."), message("user", "Go on.")], {}),
        ([bad], {"tools": TOOLS}),
    ):
        assert "could not be read" in server.chat(messages, max_tokens=1, **fields)["__verbose"]["prompt"]


def test_nor_do_damaged_pixels(server):
    whole = file_of(Image.open(io.BytesIO(png(256, 256))), "JPEG")
    file = whole[: len(whole) // 2] + b"\xff\xd9"
    assert "cannot be read" in error_of(server, file)
    bad = message("user", file, "What?")
    reply = server.chat([bad, message("assistant", "No."), message("user", "Go on.")], max_tokens=1)
    assert reply["riffle"]["reason"].count("blank picture") == 1
    server.chat([bad], max_tokens=1, tools=TOOLS)
    assert "blank picture" in server.log


def test_each_model_can_have_an_encoder(build, model_gguf, mmproj, tmp_path):
    for name in "beside", "named":
        (tmp_path / "models" / name).mkdir(parents=True)
        shutil.copy(model_gguf, tmp_path / "models" / name / f"{name}.gguf")
    shutil.copy(mmproj, tmp_path / "models/beside/mmproj-F16.gguf")
    (tmp_path / "riffle.conf").write_text(f"[named]\nmmproj = {mmproj}\n")
    flags = "--drafter", "none", "--reranker", "none", "--cache-disk", 0, "--threads", 1, "--context", 512
    with serve(
        build, None, "--models-dir", tmp_path / "models", "--config", tmp_path / "riffle.conf", *flags
    ) as server:
        for name in "beside", "named":
            assert work(server.chat([message("user", png(64, 64))], model=name, max_tokens=1))[0] == 1


def test_an_encoder_among_different_models_must_be_named_after_its_own(build, model_gguf, mmproj, tmp_path):
    def sees(name):
        with serve(build, tmp_path / name, "--context", 512) as server:
            return server.get("/props")["modalities"]["vision"]

    for name in "base-Q8_0.gguf", "base-UD-Q4_K_M.gguf":
        shutil.copy(model_gguf, tmp_path / name)
    encoder = shutil.copy(mmproj, tmp_path / "mmproj-F16.gguf")
    assert sees("base-Q8_0.gguf")
    shutil.copy(model_gguf, tmp_path / "tuned-Q8_0.gguf")
    assert not sees("tuned-Q8_0.gguf")
    shutil.move(encoder, tmp_path / "mmproj-base-F16.gguf")
    assert sees("base-Q8_0.gguf") and not sees("tuned-Q8_0.gguf")


def test_the_commands_read_images(riffle, tiny, model, tmp_path):
    for name, content in {
        "a.png": png(640, 480, 1),
        "b.png": png(64, 64, 2),
        "c.txt": b"Notes.",
        "cut.png": png(64, 64)[:99],
    }.items():
        (tmp_path / name).write_bytes(content)
    a, b, c, cut = sorted(tmp_path.iterdir())
    flags = "--drafter", "none", "--reranker", "none", "--max-tokens", 2
    log = riffle("chat", "-m", model, *flags, "-f", a, stdin=f"What?\nWhy?\n/file {b}\nAnd this?\n").stderr
    assert ["1 image encoded" in line for line in log.splitlines() if "prompt tokens" in line] == [True, False, True]
    assert "2 images encoded" in riffle("ask", "-m", model, *flags, "-f", a, b, c, cut, "--", "What?").stderr
    assert "encoded" not in riffle("ask", "-m", model, *flags, "-f", tmp_path, "--", "What?").stderr
    assert "cut short" in riffle("ask", "-m", model, *flags, "-f", cut, "--", "What?", fails=True).stderr

    blind = "ask", "-m", tiny / "llama", *flags, "-f"
    assert "this model cannot see images" in riffle(*blind, a, b, "--", "What?", fails=True).stderr
    assert "skipped, since this model cannot see images" in riffle(*blind, a, c, "--", "What?").stderr


# The cache


def nearly(file):
    """Another image of the same size, which differs only in its last pixel."""
    image = Image.open(io.BytesIO(file))
    image.putpixel((image.width - 1, image.height - 1), (1, 2, 3))
    return file_of(image)


def follow_up(messages, reply):
    return [*messages, reply["choices"][0]["message"], message("user", "And why?")]


@pytest.fixture
def unused_server(build, model):
    """Its cache has room for every snapshot."""
    with serve(build, model, *BIT_EXACT) as server:
        yield server


def test_another_image_misses_the_cache_and_a_follow_up_hits_it(unused_server):
    server = unused_server
    file, salt = png(640, 480, 11), new_salt()
    asked = [message("user", file, "What?")]
    first = ask_log_probs(server, asked, **salt)
    assert work(first) == (1, 0)
    for other in png(640, 480, 12), nearly(file):
        assert work(ask_log_probs(server, [message("user", other, "What?")], **salt)) == (1, 0)

    for messages in (
        follow_up(asked, first),
        [message("user", file, "Where?")],
        [*follow_up(asked, first), message("user", png(70, 90))],
    ):
        warm, cold = ask_log_probs(server, messages, **salt), ask_log_probs(server, messages, **new_salt())
        assert work(warm)[0] == work(cold)[0] - 1 and work(warm)[1] > 300
        assert warm["choices"] == cold["choices"]
    assert work(server.chat([message("user", "Other words, and ", file)], max_tokens=1, **salt)) == (0, 0)


def test_the_disk_tier_tells_images_and_encoders_apart(build, model_gguf, mmproj, tmp_path):
    def ask(encoder, *chats):
        with serve(build, model_gguf, *BIT_EXACT, "--mmproj", encoder, "--cache-dir", tmp_path / "cache") as server:
            return [ask_log_probs(server, messages) for messages in chats]

    file = png(640, 480)
    asked = [message("user", file, "What?")]
    [first] = ask(mmproj, asked)
    other, again = ask(mmproj, [message("user", nearly(file), "What?")], asked)
    assert work(other) == (1, 0) and work(again)[0] == 0 and work(again)[1] > 300
    assert again["choices"] == first["choices"]
    assert work(ask(write_mmproj(tmp_path / "other.gguf", tower_weights(96, 1)), asked)[0]) == (1, 0)


def test_keys_share_no_encoding(build, model):
    with serve(build, model, "--api-key", "one", "--api-key", "two") as server:
        body = {"messages": [message("user", png(320, 320))], "max_tokens": 1}
        replies = [server.request(CHAT, body, {"Authorization": f"Bearer {key}"}).json for key in ("one", "two", "two")]
        assert [work(reply)[0] for reply in replies] == [1, 1, 0] and work(replies[1])[1] == 0


def test_requests_at_once_get_the_replies_that_they_would_alone(server):
    rng, salt = random.Random(0), new_salt()
    files = [png(rng.randrange(30, 500), rng.randrange(30, 500), seed) for seed in range(4)]
    chats = [[message("user", f"Case {i}.", *rng.choices(files, k=i % 4), "What?")] for i in range(10)]
    with ThreadPoolExecutor(len(chats)) as pool:
        together = list(pool.map(lambda messages: ask_log_probs(server, messages, **salt), chats))
    assert sum(work(reply)[0] for reply in together) == len(files)
    assert [reply["choices"] for reply in together] == [
        ask_log_probs(server, c, **new_salt())["choices"] for c in chats
    ]


def test_text_goes_on_beside_an_encoding_and_a_hang_up_ends_it(server):
    messages, salt = [message("user", png(1600, 1280))], new_salt()
    with server.open(CHAT, {"messages": messages, "stream": True} | salt) as connection:
        assert connection.getresponse().status == 200
        wait_until(lambda: server.metric("llamacpp:requests_processing") == 1)
        server.chat("Hello.", max_tokens=2)
    wait_until(lambda: server.metric("llamacpp:requests_processing") == 0)
    assert work(server.chat([message("user", png(64, 64))], max_tokens=1, **salt)) == (1, 0)


# Compression and speculation


def around_a_document(seed):
    paragraphs = document(seed).split("\n\n")
    cuts = sorted(random.Random(seed).sample(range(1, len(paragraphs)), 2))
    texts = ["\n\n".join(paragraphs[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    return png(64, 64, 1), texts[0], png(96, 64, 2), png(64, 96, 3), texts[1], png(70, 70, 4), texts[2] + "\n\n" + FIRST


@pytest.mark.parametrize("seed", range(3))
def test_compression_keeps_every_image(server, seed):
    reply = server.chat([message("user", *around_a_document(seed))], max_tokens=1, riffle=ON, **new_salt())
    assert reply["riffle"]["path"] == "compressed" and work(reply) == (4, 0)
    assert reply["riffle"]["prefilled_tokens"] < reply["riffle"]["prompt_tokens"] / 2


@pytest.mark.parametrize("turns_before", [0, 1])
def test_a_question_with_an_image_is_read_whole_by_default(build, model, turns_before):
    def path(server, *images, **riffle):
        earlier = [message("user", *images, "Look."), {"role": "assistant", "content": "Yes."}] * turns_before
        asked = message("user", document(0), *([] if earlier else images), FIRST)
        return server.chat([*earlier, asked], max_tokens=1, riffle=riffle, **new_salt())["riffle"]["path"]

    with serve(build, model, *EAGER) as server:
        assert path(server) == "compressed"
        assert path(server, png(64, 64)) == "full"
        assert path(server, png(64, 64), query=FIRST) == "compressed"
    with serve(build, model, "--context", 1536, *EAGER) as server:
        assert path(server, png(64, 64)) == "compressed"


def test_a_compressed_chat_is_prefilled_whole_in_the_background(build, model, server):
    messages = [message("user", *around_a_document(0))]
    with serve(build, model, *BIT_EXACT, *EAGER, "--background-prefill", "on") as idle:
        first = ask_log_probs(idle, messages, riffle={"query": FIRST})
        idle.wait_for_log("now cached")
        second = ask_log_probs(idle, follow_up(messages, first))
    assert first["riffle"]["path"] == "compressed" and second["riffle"]["background_prefill"] and work(second)[0] == 0
    assert second["choices"] == ask_log_probs(server, follow_up(messages, first), riffle={"compress": "off"})["choices"]


def test_images_that_cannot_fit_are_refused_and_not_dropped(build, model):
    with serve(build, model, "--context", 512, *EAGER) as server:
        error = error_of(server, png(800, 800), document(1), FIRST)
        assert "images alone" in error and "--image-max-tokens" in error


def test_a_text_that_is_read_in_pieces_keeps_its_images(build, model):
    with serve(build, model, "--context", 1536, *EAGER) as server:
        parts = png(64, 64, 1), document(1), png(320, 320, 2), "Summarise the whole text."
        report = server.chat([message("user", *parts)], max_tokens=2)["riffle"]
        assert (report["path"], report["images_encoded"]) == ("pieces", 2)


@pytest.mark.parametrize("method", ["lookup", "mtp", "draft", "dflash"])
def test_speculation_after_an_image_changes_nothing(build, tiny, model, server, method):
    extra = {"draft": ["--drafter", model], "dflash": ["--draft-head", tiny / "qwen35-dflash"]}.get(method, [])
    messages = [message("user", png(200, 90), "one two", png(64, 150, 1), "one two")]
    fields = {
        "max_tokens": 60,
        "ignore_eos": True,
        "repeat_penalty": 1.01,
        "dry_multiplier": 0.01,
        "dry_penalty_last_n": -1,
    }
    with serve(build, model, *BIT_EXACT, "--speculate", method, "--draft-width", 3, *extra) as drafting:
        reply = drafting.chat(messages, **fields)
    assert reply["riffle"]["speculation"][method]["drafted"] > 0
    assert reply["choices"] == server.chat(messages, riffle={"speculate": "off"}, **fields)["choices"]


# In front of an upstream


@pytest.fixture(scope="module")
def proxy(build):
    with Upstream() as upstream, front(build, upstream, flags=EAGER) as server:
        yield upstream, server


def test_every_api_passes_images_to_an_upstream(proxy):
    upstream, server = proxy
    file = png(100, 70)
    for route, body, text_of in bodies_with(file)[2:]:
        assert text_of(server.post(route, body)) == "Hello there."
        assert upstream.last["messages"] == [message("user", file, "What?")]


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
def test_compressed_text_stays_on_its_side_of_each_image(proxy, route):
    upstream, server = proxy
    parts = around_a_document(1)
    sent = message("user", *parts)
    as_blocks = {"role": "user", "content": [p if isinstance(p, str) else anthropic_image(p) for p in parts]}
    server.post(route, {"messages": [sent if route == CHAT else as_blocks], "max_tokens": 9, "riffle": ON})
    served = upstream.last["messages"][0]["content"]
    assert FACTS[FIRST] in str(served) and len(json.dumps(served)) < len(json.dumps(sent)) - len(document(1)) / 2
    for got, given in zip(served, sent["content"], strict=True):
        assert got == given or all(piece.strip() in given["text"] for piece in got["text"].split("[...]"))


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
def test_an_upstream_that_cannot_see_does_not_end_a_conversation(proxy, route):
    upstream, server = proxy
    asked = [message("user", "A", png(64, 64), "B")]
    upstream.script += [lambda call: call.send({"error": {"message": "image input is not supported"}}, 400)] * 2
    assert "image input" in server.post(route, {"messages": asked, "max_tokens": 9}, 400)["error"]["message"]
    later = [*asked, {"role": "assistant", "content": "No."}, {"role": "user", "content": "Go on."}]
    assert "replaced by a note" in server.post(route, {"messages": later, "max_tokens": 9})["riffle"]["reason"]
    note = "[An image was left out here: this model cannot see images.]"
    assert upstream.last["messages"][0] == message("user", "A", note, "B")
