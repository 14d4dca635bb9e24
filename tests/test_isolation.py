"""What one chat, one API key and one folder's owner must never get from, or lose to, another."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from mock_upstream import Upstream, front
from proxying import LLAMA, OLLAMA
from serving import serve
from test_cache import prose
from test_plan import EAGER, FACTS, FIRST, SECOND, THIRD, document, paste, report, served, then, user

STORED = Path(__file__).parent / "data/stored-1/cache/prompts"
VLLM = {"/v1/models": {"data": [{"id": "big", "owned_by": "vllm", "max_model_len": 100_000}]}}


def keys(*names):
    return [word for name in names for word in ("--api-key", f"secret-{name}")]


def send(server, key, path, body=None):
    response = server.request(path, body, {"Authorization": f"Bearer secret-{key}"})
    assert response.status == 200, response.text
    return response.json


def chat(server, key, messages, **fields):
    messages = [user(messages)] if isinstance(messages, str) else messages
    return send(server, key, "/v1/chat/completions", {"messages": messages, "max_tokens": 1} | fields)


def cached(server, key, messages, **fields):
    return chat(server, key, messages, **fields)["riffle"]["cached_tokens"]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


# Chats


@contextlib.contextmanager
def reader(build, *flags):
    """Gives a function that returns what the model reads of a chat."""
    with Upstream() as upstream, front(build, upstream, flags=(*EAGER, *flags)) as server:

        def read(messages, **options):
            read.report = report(server, messages, **{"compress": "on"} | options)
            return "\n".join(message["content"] for message in upstream.last["messages"])

        yield read


LAYOUTS = {
    "with the question": lambda text, question: [user(f"{text}\n\n{question}")],
    "before the question": lambda text, question: [user(text), user(question)],
    "before a canned reply": lambda text, question: then([user(text)], question),
    "in the system prompt": lambda text, question: [{"role": "system", "content": text}, user(question)],
    "before the start of a reply": lambda text, question: [
        user(f"{text}\n\n{question}"),
        {"role": "assistant", "content": "In short:"},
    ],
}


def test_a_new_chat_is_served_as_if_it_were_the_first(build):
    with reader(build) as fresh, reader(build) as used:
        for seed, layout in enumerate(LAYOUTS.values()):
            text = document(seed)
            used(layout(text, FIRST), keep=0.02, pins=[text[:300]])
            for question in FIRST, THIRD:
                assert used(layout(text, question)) == fresh(layout(text, question))


def test_a_retry_and_a_follow_up_keep_their_own_selection(build):
    with reader(build) as read:
        for seed, layout in enumerate(list(LAYOUTS.values())[:4]):
            opening = layout(document(seed), FIRST)
            first = {keep: read(opening, keep=keep) for keep in (0.05, 0.5)}
            for keep, text in first.items():
                assert read(opening, keep=keep) == text and read.report["score_ms"] == 0
                assert read(then(opening, SECOND), keep=keep).startswith(text)
                assert FACTS[THIRD] in (edited := read(then(opening, THIRD), keep=keep)) and edited.startswith(text)


def test_a_follow_up_that_could_be_either_chats_inherits_from_neither(build):
    with reader(build) as fresh, reader(build) as used:
        used(paste(1), keep=0.9), used(paste(1), keep=0.02)
        assert used(then(paste(1), SECOND)) == fresh(then(paste(1), SECOND))


def test_a_follow_up_to_a_reply_that_the_client_began_keeps_its_selection(build):
    with reader(build) as read:
        first = read([*paste(1), {"role": "assistant", "content": "I"}], keep=0.1)
        assert read(then(paste(1), SECOND)).startswith(first)


@pytest.mark.parametrize("flags", [("--keep", 0.6), ("--prefill-curve", "100:0.6")])
def test_a_restart_with_another_ratio_uses_that_ratio(build, tmp_path, flags):
    with reader(build, "--cache-dir", tmp_path, "--prefill-curve", "100:0.03") as read:
        before = [len(read(paste(seed))) for seed in (1, 2)]
    with reader(build, "--cache-dir", tmp_path, *flags) as read:
        assert len(read(paste(1))) > 3 * before[0] and len(read(then(paste(2), FIRST))) > 3 * before[1]


# Keys


@pytest.mark.parametrize("model", ["llama", "qwen35"])
def test_each_key_has_its_own_cache_whatever_the_order_of_the_keys(build, tiny, tmp_path, model):
    text, other = prose(1, 200), prose(2, 200)
    with serve(build, tiny / model, "--cache-dir", tmp_path, *keys("a", "b")) as server:
        assert [cached(server, key, text) > 0 for key in "abab"] == [False, False, True, True]
        assert cached(server, "a", text, cache_salt="private") == 0 < cached(server, "a", text, cache_salt="private")
        chat(server, "a", other)
    with serve(build, tiny / model, "--cache-dir", tmp_path, *keys("c", "b", "a")) as server:
        assert cached(server, "c", other) == 0 and cached(server, "b", other) < 64 < cached(server, "a", other)
    with serve(build, tiny / model, "--cache-dir", tmp_path) as server:
        assert report(server, [user(other)])["cached_tokens"] == 0
    assert not any(b"secret" in data or "secret" in path.name for path, data in files_in(tmp_path).items())


def test_what_was_stored_without_keys_goes_to_the_first_key_for_good(build, tiny, tmp_path, riffle):
    def server_with(*names):
        return serve(build, tiny / "llama", "--cache-dir", tmp_path, *keys(*names))

    text = prose(1, 200)
    with server_with() as server:
        server.chat(text, max_tokens=1)
    with server_with("a", "b") as server:
        assert cached(server, "b", text) == 0 < cached(server, "a", text)
        riffle("clear-cache", "--cache-dir", tmp_path)
        chat(server, "a", text)
    with server_with("c", "a") as server:
        assert cached(server, "c", text) == 0 < cached(server, "a", text)
    (tmp_path / "riffle-keys.json").write_text("{")
    with server_with("d") as server:
        assert cached(server, "d", text) == 0 and "damaged" in server.log


def test_each_key_has_its_own_selections_and_list_of_requests(build, tiny):
    with serve(build, tiny / "llama", "--log-prompts", *EAGER, *keys("a", "b")) as server:
        first = chat(server, "a", paste(1), riffle={"keep": 0.02})["riffle"]
        assert not send(server, "b", "/dashboard/state")["requests"]
        assert FIRST in json.dumps(send(server, "a", "/dashboard/state")["requests"])
        other = chat(server, "b", paste(1), riffle={"keep": 0.02})["riffle"]
        assert other["reason"] == first["reason"] and other["signals"] and other["cached_tokens"] == 0
        assert cached(server, "a", then(paste(1), SECOND)) > served(first) - 20


def test_an_upstream_gets_a_salt_for_each_key_that_no_client_can_choose(build):
    with Upstream(VLLM) as upstream, front(build, upstream, flags=(*EAGER, *keys("a", "b"))) as server:

        def salt(key, **fields):
            chat(server, key, "Hello.", **fields)
            return upstream.last["cache_salt"]

        own = salt("a")
        assert own == salt("a") and "secret" not in own
        assert len({own, salt("b"), salt("b", cache_salt=own), salt("a", cache_salt="x")}) == 4

        chat(server, "a", paste(1), riffle={"compress": "off"})  # text that is warm is not compressed
        assert [chat(server, key, paste(1))["riffle"]["path"] for key in "ab"] == ["full", "compressed"]


@pytest.mark.parametrize("names, is_shown", [("a", True), ("ab", False)])
def test_hits_in_an_upstream_that_cannot_keep_keys_apart_are_hidden(build, names, is_shown):
    usage = {"prompt_tokens": 900, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 777}}
    with Upstream() as upstream, front(build, upstream, flags=keys(*names)) as server:
        reply = {"choices": [{"message": {"content": "Hi."}}], "usage": usage, "timings": {"cache_n": 777}}
        upstream.usual = lambda call: call.send(reply)
        reply_seen = chat(server, "a", "Hello.")
        assert (reply_seen["riffle"]["cached_tokens"] == 777) == ("timings" in reply_seen) == is_shown
        assert ("cached_tokens" in reply_seen["usage"]["prompt_tokens_details"]) == is_shown
        assert "cache_salt" not in upstream.last


@pytest.mark.parametrize("pages", [LLAMA, OLLAMA, {}])
def test_two_keys_prompts_differ_from_the_start_in_an_upstream_with_one_cache(build, pages):
    with Upstream(pages) as upstream, front(build, upstream, flags=keys("a", "b")) as server:

        def sent(key, messages, **fields):
            assert "a tag" in chat(server, key, messages, **fields)["riffle"]["reason"]
            return upstream.last["messages"]

        [first] = sent("a", "Hello.")
        tag = first["content"].removesuffix("Hello.")
        assert sent("a", then([user("Hello.")], "More."))[0] == first  # its own turns still hit
        assert sent("a", [user([part := {"type": "text", "text": "Hi."}])])[0]["content"] == [
            part | {"text": tag},
            part,
        ]
        for key, fields in ("b", {}), ("a", {"cache_salt": "x"}):
            assert not sent(key, first["content"], **fields)[0]["content"].startswith(tag)
        if pages is LLAMA:
            sent("b", "Hello.", n_cache_reuse=8)
            assert upstream.last["n_cache_reuse"] == 0
            send(server, "b", "/v1/completions", {"prompt": "Hello.", "cache_prompt": True})
            assert upstream.last == {"prompt": "Hello.", "cache_prompt": False}


def test_relayed_routes_carry_the_salt_too(build):
    with Upstream(VLLM) as upstream, front(build, upstream, flags=keys("a", "b")) as server:
        chat(server, "a", "Hello.")
        assert upstream.last["messages"] == [user("Hello.")]
        salt = upstream.last["cache_salt"]
        for path in "/v1/embeddings", "/v1/rerank", "/v1/score", "/v1/classify":
            send(server, "a", path, {"input": "a"})
            assert upstream.last["cache_salt"] == salt
            send(server, "b", path, {"input": "a", "cache_salt": salt})
            assert upstream.last["cache_salt"] != salt


def test_no_secret_stays_in_the_process_list(build):
    with Upstream() as upstream:
        flags = "--api-key=secret-a", *keys("b"), "--hf-token", "secret-c", "--upstream-key", "secret-d"
        with front(build, upstream.url.replace("//", "//:secret-e@"), flags=flags) as server:
            arguments = Path(f"/proc/{server.process.pid}/cmdline").read_text()
            assert "--upstream-key" in arguments and "secret" not in arguments
            assert chat(server, "a", "Hello.") and chat(server, "b", "Hello.")
            assert upstream.calls[-1].headers["Authorization"] == "Bearer secret-e"


def test_a_scorers_password_is_neither_stored_nor_quoted(riffle, tiny, tmp_path):
    with Upstream() as scorer:
        url = scorer.url.replace("//", "//me:hunter2@")
        flags = "--drafter", url, "--reranker", "none", "--context", 256, "--threads", 1, "--cache-dir", tmp_path
        printed = riffle("tune", "--model", tiny / "llama", "--json", *flags).stdout
        assert scorer.url in printed and "hunter2" not in printed + str(files_in(tmp_path))
        assert "hunter2" not in riffle("compress", "--reranker", url, "Why?", fails=True).stderr


# Files


def test_weights_that_differ_in_one_row_share_no_stored_prompts(build, tiny, tmp_path):
    def n_cached(model):
        with serve(build, model, "--cache-dir", tmp_path / "cache") as server:
            return server.complete([5] * 200, max_tokens=1)["riffle"]["cached_tokens"]

    tuned, copy = (shutil.copytree(tiny / "llama", tmp_path / name, copy_function=shutil.copyfile) for name in "ab")
    assert n_cached(tuned) == 0 < n_cached(copy)
    content = bytearray((tuned / "model.safetensors").read_bytes())
    n_header = 8 + int.from_bytes(content[:8], "little")
    start, end = json.loads(content[8:n_header])["model.embed_tokens.weight"]["data_offsets"]
    content[n_header + start + (end - start) // 16 * 4] ^= 1  # the fingerprint samples the start, middle and end
    (tuned / "model.safetensors").write_bytes(content)
    assert n_cached(tuned) == 0 < n_cached(tuned) and n_cached(copy) > 0
    assert len(list((tmp_path / "cache/weights").iterdir())) == 1  # all three have one fingerprint


def test_an_input_is_not_written_to(riffle, tmp_path):
    (path := tmp_path / "page.html").write_text("Mine.")
    for flag in "--html", "--trace":
        assert "name a new file" in riffle("compress", "--file", path, flag, path, "Whose?", fails=True).stderr
    assert path.read_text() == "Mine."


def test_only_the_user_can_read_what_is_stored(build, tiny, tmp_path):
    with serve(build, tiny / "llama", "--cache-dir", tmp_path / "cache", *EAGER, *keys("a")) as server:
        chat(server, "a", paste(1))
    modes = {path.name: path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")}
    assert {"pages", "conversations", "riffle-keys.json"} <= modes.keys() and not any(modes.values())


def test_the_log_has_prompts_but_not_their_files(build):
    data, words = "QUJD" * 5000, "Say " + "ab" * 500
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        {"type": "text", "text": words},
    ]
    with Upstream() as upstream, front(build, upstream, flags=["--log-prompts"]) as server:
        server.chat([user(parts)])
        server.request("/api/generate", {"prompt": "What?", "images": [data]})
        assert (
            server.log.count("[20000 characters of base64]") == 2 and words in server.log and "QUJD" not in server.log
        )


def add_users_files(cache_dir, elsewhere):
    """Files that a careless deletion would take. Returns them with their contents."""
    shutil.copytree(STORED, elsewhere, copy_function=shutil.copyfile)
    page = next(elsewhere.glob("pages/*"))
    names = "system.txt", "mine/a.json", "pages/notes.md", "conversations/chat.json", f"conversations/{'1' * 16}.json"
    for name in *names, f"states/{page.name}", f"states/{page.name}.tmp-abcdef":
        (path := cache_dir / "prompts" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"version": 1, "text": "mine " * 2000}))
    shutil.copyfile(page, cache_dir / "prompts/pages/backup")
    (cache_dir / "prompts/pages" / page.name).symlink_to(page)
    (cache_dir / "prompts/linked").symlink_to(elsewhere)
    return files_in(cache_dir / "prompts") | files_in(elsewhere)


def test_clearing_and_eviction_take_only_riffles_own_files(build, tiny, tmp_path, riffle):
    cache_dir, elsewhere = tmp_path / "project", tmp_path / "elsewhere"
    mine = add_users_files(cache_dir, elsewhere)

    def riffles():
        now = files_in(cache_dir / "prompts") | files_in(elsewhere)
        assert mine.items() <= now.items()
        return {path.parent.name for path in now.keys() - mine.keys()}

    def fill():
        with serve(build, tiny / "llama", "--cache-dir", cache_dir, *EAGER) as server:
            report(server, paste(1))
        assert riffles() == {"pages", "conversations"}

    fill()
    with serve(build, tiny / "llama", "--cache-dir", cache_dir, "--cache-disk", "0.1KiB"):
        assert not riffles()
    fill()
    riffle("clear-cache", "--cache-dir", cache_dir)
    assert not riffles()


@pytest.mark.parametrize("link", ["prompts", "prompts/pages"])
def test_clearing_follows_no_link(riffle, tmp_path, link):
    shutil.copytree(STORED, tmp_path / "elsewhere/prompts", copy_function=shutil.copyfile)
    before = files_in(tmp_path / "elsewhere")
    (path := tmp_path / "cache" / link).parent.mkdir(parents=True)
    path.symlink_to(tmp_path / "elsewhere" / link)
    assert "symbolic link" in riffle("clear-cache", "--cache-dir", tmp_path / "cache").stderr
    assert files_in(tmp_path / "elsewhere") == before and path.is_symlink()


def test_selections_count_toward_the_disk_budget(build, tmp_path):
    with reader(build, "--cache-dir", tmp_path, "--cache-disk", "2KiB") as read:
        for seed in range(20):
            read(paste(seed))
            assert 0 < sum(map(len, files_in(tmp_path / "prompts").values())) <= 2048
    with reader(build, "--cache-dir", tmp_path, "--cache-disk", "2KiB") as read:
        assert read(paste(19)) and not read.report["signals"]
        assert read(paste(0)) and read.report["signals"]
