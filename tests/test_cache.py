"""The prefix cache and the memory plan, as a user of `riffle serve` meets them."""

import contextlib
import json
import os
import random
import re
import resource
from pathlib import Path

import pytest
from serving import BIT_EXACT, serve, wait_until

SENTENCE = "the ferry leaves north pier at noon and old mill stands beside a slow river where our bees fly"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "read_file",
            "description": "Reads a file of the project.",
            "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
        },
    }
]


def prose(seed, n_words):
    return " ".join(random.Random(seed).choices(SENTENCE.split(), k=n_words))


def ask(server, messages, **fields):
    """The report of a short reply, with the reply's tokens and their log probabilities under "reply"."""
    response = server.chat(messages, max_tokens=4, logprobs=True, **fields)
    return response["riffle"] | {"reply": response["choices"][0]["logprobs"]}


def stored(cache_dir):
    return {path for path in cache_dir.glob("prompts/[ps]*/*") if ".tmp-" not in path.name}


def agent_turns():
    """Twenty requests of a coding agent: tool loops with reasoning, and a new task after every fifth."""
    messages = [{"role": "system", "content": prose(0, 200)}, {"role": "user", "content": prose(1, 30)}]
    for turn in range(1, 21):
        yield messages
        thought = {"role": "assistant", "reasoning_content": prose(100 + turn, 15)}
        if turn % 5:
            arguments = json.dumps({"path": f"src/{turn}.c"})
            call = {"id": f"call_{turn}", "type": "function", "function": {"name": "read_file", "arguments": arguments}}
            messages.append(thought | {"content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": prose(200 + turn, 40)})
        else:
            messages.append(thought | {"content": prose(300 + turn, 20)})
            messages.append({"role": "user", "content": prose(400 + turn, 20)})


def test_an_agent_conversation_prefills_only_what_is_new(build, tiny, qwen_template):
    """New is what follows the longest start that a prompt shares with any before it. Titles are asked in between."""
    prompts, n_new, n_prefilled = [], 0, 0
    with serve(build, tiny / "qwen35", "--chat-template-file", qwen_template, "--cache-ram", 0) as server:
        for turn, messages in enumerate(agent_turns()):
            text = server.post("/apply-template", {"messages": messages, "tools": TOOLS})["prompt"]
            tokens = server.post("/tokenize", {"content": text})["tokens"]
            n_new += len(tokens) - max((len(os.path.commonprefix([tokens, old])) for old in prompts), default=0)
            prompts.append(tokens)
            report = ask(server, messages, tools=TOOLS)
            assert report["prompt_tokens"] == len(tokens)
            n_prefilled += report["prefilled_tokens"]
            ask(server, f"Give a title to chat {turn}.")
    print(f"prefilled {n_prefilled} tokens for {n_new} new ones, of {sum(map(len, prompts))} sent")
    assert n_prefilled <= 1.1 * n_new


def test_a_hybrid_resumes_after_an_edit_or_another_question(build, tiny):
    system, document = {"role": "system", "content": prose(1, 150)}, prose(2, 900)
    with serve(build, tiny / "qwen35") as server:
        first = ask(server, [system, {"role": "user", "content": f"{document} Where is the mill?"}])
        again = ask(server, [system, {"role": "user", "content": f"{document} Where is the mill?"}])
        other = ask(server, [system, {"role": "user", "content": f"{document} When does it leave?"}])
        fresh = ask(server, [system, {"role": "user", "content": "Hello."}])
    assert again["reply"] == first["reply"] and again["prefilled_tokens"] < 20
    assert other["prefilled_tokens"] < 350 < first["prefilled_tokens"] / 4
    assert fresh["prefilled_tokens"] < 40


@pytest.mark.parametrize("model", ["llama", "qwen35"])
def test_a_conversation_survives_a_kill(build, tiny, tmp_path, model):
    flags = "--cache-dir", tmp_path, *BIT_EXACT
    with serve(build, tiny / model, *flags, ready=False) as server:
        server.wait_for_log("ready: ")
        assert "--cache-disk 0" in server.log and "clear-cache" in server.log
        cold = ask(server, prose(1, 400))
        n_blocks = cold["prompt_tokens"] // 64 + (2 if model == "qwen35" else 0)
        wait_until(lambda: len(stored(tmp_path)) >= n_blocks)
        ask(server, prose(2, 1500))  # the kill comes while this is being saved

    with serve(build, tiny / model, *flags) as server:
        warm = ask(server, prose(1, 400))
        ask(server, prose(2, 1500))
        assert "ignoring" not in server.log
    assert warm["prefilled_tokens"] <= 64 and warm["reply"] == cold["reply"]


def test_a_new_turn_writes_only_its_own_blocks(build, tiny, tmp_path):
    messages = [{"role": "user", "content": prose(1, 600)}]
    with serve(build, tiny / "llama", "--cache-dir", tmp_path) as server:
        ask(server, messages)
    before = {path: path.stat().st_ino for path in stored(tmp_path)}
    messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": prose(2, 60)}]
    with serve(build, tiny / "llama", "--cache-dir", tmp_path) as server:
        report = ask(server, messages)
    assert all(path.stat().st_ino == inode for path, inode in before.items())
    assert 0 < len(stored(tmp_path)) - len(before) <= report["prefilled_tokens"] // 64 + 1


def test_two_servers_share_a_folder(build, tiny, tmp_path):
    flags = "--cache-dir", tmp_path, *BIT_EXACT
    with serve(build, tiny / "llama", *flags) as first, serve(build, tiny / "llama", *flags) as second:
        cold = ask(first, prose(1, 400))
        wait_until(lambda: len(stored(tmp_path)) >= cold["prompt_tokens"] // 64)
        warm = ask(second, prose(1, 400))
    assert warm["prefilled_tokens"] <= 64 and warm["reply"] == cold["reply"]

    with serve(build, tiny / "qwen2", *flags) as server:
        assert ask(server, prose(1, 400))["cached_tokens"] == 0
        assert "other models or settings" in server.log


def test_failing_writes_lose_nothing_and_stop_nothing(build, tiny, tmp_path):
    with serve(build, tiny / "qwen35", "--cache-dir", tmp_path) as server:
        cold = ask(server, prose(1, 300))
    files = stored(tmp_path)
    with serve(build, tiny / "qwen35", "--cache-dir", tmp_path) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (8192, 8192))  # as good as a full disk
        ask(server, prose(2, 300))
        server.wait_for_log("will not survive a restart")
        warm = ask(server, prose(1, 300))
    assert warm["prefilled_tokens"] < 20 and warm["reply"] == cold["reply"]
    assert set(tmp_path.glob("prompts/[ps]*/*")) == files


def test_a_read_only_folder_is_still_read(build, tiny, tmp_path):
    with serve(build, tiny / "qwen35", "--cache-dir", tmp_path) as server:
        cold = ask(server, prose(1, 300))
    for folder in tmp_path.glob("prompts/*"):
        folder.chmod(0o500)
    obeying_permissions = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    with serve(build, tiny / "qwen35", "--cache-dir", tmp_path, launcher=obeying_permissions) as server:
        ask(server, prose(2, 300))
        server.wait_for_log("will not survive a restart")
        warm = ask(server, prose(1, 300))
    assert warm["prefilled_tokens"] < 20 and warm["reply"] == cold["reply"]


def test_an_unusable_folder_stops_nothing(build, tiny, tmp_path):
    (tmp_path / "file").touch()
    with serve(build, tiny / "llama", "--cache-dir", tmp_path / "file" / "cache") as server:
        ask(server, prose(1, 300))
        server.wait_for_log("will not survive a restart")
        assert ask(server, prose(1, 300))["prefilled_tokens"] == 1


def test_the_disk_tier_can_be_turned_off_and_cleared(build, tiny, tmp_path, riffle):
    with serve(build, tiny / "llama", "--cache-dir", tmp_path, "--cache-disk", 0) as server:
        ask(server, prose(1, 300))
    assert not (tmp_path / "prompts").exists()

    with serve(build, tiny / "llama", "--cache-dir", tmp_path) as server:
        ask(server, prose(1, 300))
    assert stored(tmp_path) and (tmp_path / "prompts").stat().st_mode & 0o077 == 0
    (tmp_path / "other").touch()
    for _ in range(2):
        riffle("clear-cache", "--cache-dir", tmp_path)
        assert {path.name for path in tmp_path.iterdir()} == {"checked", "weights", "other"}


def test_a_context_that_cannot_fit_is_refused_with_one_that_can(build, tiny, riffle):
    flags = "--device", "cpu", "--vram", "16MiB", "--drafter", "none", "--reranker", "none"
    message = riffle("serve", "--model", tiny / "qwen3", "--port", 0, "--context", 8192, *flags, fails=True).stderr
    assert "weights" in message and "of 16 MiB" in message
    context = message.split("To fit: --context ")[1].split(",")[0]
    with serve(build, tiny / "qwen3", "--context", context, *flags) as server:
        assert f"for a context of {context} tokens" in server.log
        ask(server, "Hello.")


def test_a_scorer_visits_when_room_is_short(build, tiny):
    def answer(*flags):
        with serve(build, tiny / "qwen35", "--device", "cpu", "-np", 1, "--drafter", tiny / "qwen3", *flags) as server:
            question = f"{prose(1, 1500)}\n\nWhere is the mill?"
            return server.log, ask(server, question, riffle={"compress": "on", "keep": 0.2})

    log, roomy = answer("--cache-ram", 0)
    assert "only while it scores" not in log and "drafter" in roomy["signals"]
    needed_mib = int(re.search(r"= (\d+) MiB of", log)[1])
    log, tight = answer("--context", 8192, "--vram", f"{needed_mib - 1}MiB")
    assert "only while it scores" in log and tight["reply"] == roomy["reply"]


def test_a_context_beyond_the_models_is_capped(build, tiny):
    with serve(build, tiny / "llama", "--context", 100000) as server:
        assert "using its 8192" in server.log


def test_a_drafter_that_is_missing_or_broken_stops_nothing(build, tiny, tmp_path):
    (tmp_path / "broken.gguf").write_bytes(b"GGUF")
    flags = "--drafter", tmp_path / "broken.gguf", "--reranker", tmp_path / "missing"
    with serve(build, tiny / "llama", *flags) as server:
        assert "without the drafter" in server.log and "without the reranker" in server.log
        assert ask(server, "Hello.")["path"] == "full"


@pytest.mark.parametrize("model", ["llama", "qwen35"])
def test_small_chats_stay_warm_in_a_cache_full_of_larger_ones(build, tiny, model):
    with serve(build, tiny / model, "--cache-disk", 0) as server:
        for i in range(135):
            server.chat(f"{i:03} " * 40, max_tokens=1)
        chats = [[{"role": "user", "content": f"{name} " * 12}] for name in ("ferry", "mill")]
        sizes = [server.chat(chat, max_tokens=2)["riffle"]["prompt_tokens"] for chat in chats]
        for chat, size in zip(chats, sizes, strict=True):
            chat += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
            assert server.chat(chat, max_tokens=1)["riffle"]["cached_tokens"] > size - 25


@pytest.mark.parametrize("model", ["llama", "qwen35"])
def test_many_cold_prompts_stay_within_the_budgets(build, sanitizer, tiny, tmp_path, model):
    """The prompts share nothing, and need several times what memory and disk may hold."""
    disk_bytes = 2**20
    flags = "--device", "cpu", "--context", 1024, "--cache-ram", "2MiB", "--cache-disk", "1MiB", "--cache-dir", tmp_path
    flags += "--speculate", "lookup"  # with an MTP head's keys, not one conversation would fit that disk

    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])

    def bytes_on_disk():
        total = 0
        for path in stored(tmp_path):
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    with serve(build, tiny / model, *flags) as server:
        room_bytes = server.get("/dashboard/state")["memory"]["cache"]
        ask(server, prose(0, 250))
        start_bytes, most_on_disk = peak_bytes(), 0
        for seed in range(1, 31):
            ask(server, f"{seed} {prose(seed, 250)}")
            most_on_disk = max(most_on_disk, bytes_on_disk())
        assert sanitizer or peak_bytes() - start_bytes <= room_bytes + 2**21  # a sanitizer holds on to freed memory
        assert 0 < most_on_disk <= disk_bytes * 17 / 16
        assert ask(server, f"30 {prose(30, 250)}")["prefilled_tokens"] < 20
        assert ask(server, f"1 {prose(1, 250)}")["cached_tokens"] < 64


def test_a_state_larger_than_the_disk_budget_is_not_saved(build, tiny, tmp_path):
    with serve(build, tiny / "qwen35", "--cache-dir", tmp_path, "--cache-disk", "4KiB") as server:
        cold = ask(server, prose(1, 300))
        assert ask(server, prose(1, 300))["reply"] == cold["reply"]
    assert not stored(tmp_path)
