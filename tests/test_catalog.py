"""The catalog as a user meets it: `riffle models`, `riffle pull`, `riffle serve` with no model, and a first load."""

import hashlib
import json
import os
import pty
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from head_tools import dflash_to_gguf
from mock_hub import Hub
from model_tools import edit_json, linked_copy
from serving import serve

CATALOG = json.loads((Path(__file__).parent.parent / "src/hub/catalog.json").read_text())
ENTRIES = {entry["name"]: entry for entry in CATALOG["models"]}
SMOL = "smollm2-135m"
VICTIM = "tokenizer.json"
SMALL_MACHINE = ["--device", "cpu", "--threads", "2", "--vram", "2500MiB"]  # for which the best is qwen3.5-2b


def folder_of(env, name):
    return Path(env["HF_HOME"], "hub", "models--" + ENTRIES[name]["target"]["repository"].replace("/", "--"))


def snapshot_of(env, name):
    return folder_of(env, name) / "snapshots" / ENTRIES[name]["target"]["revision"]


def plant(env, name, gguf):
    """Puts another file where the entry's belongs."""
    snapshot_of(env, name).mkdir(parents=True)
    return shutil.copy(gguf, snapshot_of(env, name) / ENTRIES[name]["target"]["files"][0]["path"])


def listing(riffle, env, *flags):
    return {row["name"]: row for row in json.loads(riffle("models", "--json", *flags, env=env).stdout)["models"]}


@pytest.fixture
def hub():
    with Hub({}, ENTRIES[SMOL]["target"]["repository"]) as server:
        yield server


@pytest.fixture
def env(hub, tmp_path):
    return hub.environment(tmp_path)


@pytest.fixture
def smol_hub(hub, env, smol):
    """The real small files, with the weights already in the cache, as from another revision."""
    *small, weights = ENTRIES[SMOL]["target"]["files"]
    hub.files = {file["path"]: (smol / file["path"]).read_bytes() for file in small}
    hub.is_victim = lambda path: path.endswith(VICTIM)
    (folder_of(env, SMOL) / "blobs").mkdir(parents=True)
    (folder_of(env, SMOL) / "blobs" / weights["sha256"]).symlink_to(smol / weights["path"])
    return hub


@pytest.fixture(scope="module")
def headless(riffle, tiny, tmp_path_factory):
    """A GGUF with no MTP head."""
    riffle("convert", tiny / "llama", path := tmp_path_factory.mktemp("gguf") / "m.gguf")
    return path


@pytest.fixture(scope="module")
def with_mtp(riffle, tiny, tmp_path_factory):
    riffle("convert", tiny / "qwen35", path := tmp_path_factory.mktemp("gguf") / "m.gguf")
    return path


@pytest.fixture
def small_machine(riffle, env):
    if not listing(riffle, env, *SMALL_MACHINE)["qwen3.5-2b"]["proposed"]:
        pytest.skip("this takes two cores and 2.5 GiB of free memory")
    return SMALL_MACHINE


def test_every_entry_is_pinned():
    assert CATALOG["version"] == 1 and len(ENTRIES) == len(CATALOG["models"])
    for entry in ENTRIES.values():
        assert entry["drafter"] in ENTRIES and entry["licence"]
        assert ("checkpoint" in entry) == entry["drafting"].startswith("dflash")
        for pin in filter(None, [entry["target"], entry.get("previous_target"), entry.get("checkpoint")]):
            assert re.fullmatch("[0-9a-f]{40}", pin["revision"])
            assert all(re.fullmatch("[0-9a-f]{64}", file["sha256"]) and file["bytes"] > 0 for file in pin["files"])
            assert pin["files"][-1]["path"].endswith((".gguf", ".safetensors"))


def test_pull_takes_only_what_the_cache_lacks_and_then_works_offline(riffle, smol_hub, env):
    done = riffle("pull", SMOL.upper(), env=env)
    assert done.stdout == f"{snapshot_of(env, SMOL)}\n" and "without its reranker" in done.stderr
    assert sorted(smol_hub.fetched()) == sorted(smol_hub.files)
    assert all(ENTRIES[SMOL]["target"]["revision"] in path for path, _ in smol_hub.requests if "/resolve/" in path)
    assert not (folder_of(env, SMOL) / "refs").exists()

    smol_hub.requests.clear()
    row = listing(riffle, env)[SMOL]
    assert row["downloaded"] and row["file"]["as_pinned"] and row["file"]["differences"] == []
    assert "SmolLM2-135M" in riffle("bench", "--model", SMOL, "--prompt", 1, "--generate", 0, env=env).stdout
    assert not smol_hub.requests


@pytest.mark.parametrize("seed", range(8))
def test_whatever_the_server_does_no_bad_file_takes_a_name(build, smol_hub, env, seed):
    faults = random.Random(seed).choices(["cut", "no-range", "no-range cut", "corrupt", "corrupt", "400"], k=4)
    with Hub(smol_hub.files, smol_hub.repo) as smol_hub.cdn:
        smol_hub.cdn.is_victim, smol_hub.cdn.faults = smol_hub.is_victim, faults
        for _ in range(len(faults) + 1):
            run = subprocess.run([build / "tests/model_info", SMOL], env=env | {"HF_TOKEN": "t"}, capture_output=True)
            named = [blob for blob in (folder_of(env, SMOL) / "blobs").iterdir() if len(blob.name) == 40]
            assert all(blob.read_bytes() in smol_hub.files.values() for blob in named)
            assert snapshot_of(env, SMOL).exists() == (run.returncode == 0)
            if run.returncode == 0:
                break
    assert (snapshot_of(env, SMOL) / VICTIM).read_bytes() == smol_hub.files[VICTIM]
    assert {headers["Authorization"] for _, headers in smol_hub.cdn.requests} == {None}


def test_a_hub_cannot_overrule_the_catalog(riffle, smol_hub, env):
    smol_hub.files[VICTIM] = smol_hub.files[VICTIM].replace(b"a", b"b")
    assert "do not match the catalog's hash" in riffle("pull", SMOL, env=env, fails=True).stderr
    assert not snapshot_of(env, SMOL).exists()


def test_a_replaced_file_is_refused_before_its_bytes(riffle, hub, env):
    pin = ENTRIES["qwen3.5-0.8b"]["target"]
    hub.repo, hub.files = pin["repository"], {pin["files"][0]["path"]: b"new"}
    hub.headers = {"X-Linked-ETag": f'"{hashlib.sha256(b"new").hexdigest()}"'}
    assert "other bytes under this name" in riffle("pull", "qwen3.5-0.8b", env=env, fails=True).stderr
    assert len(hub.requests) == 1


def test_two_pulls_at_once_fetch_once(build, smol_hub, env):
    smol_hub.faults = ["slow"]
    runs = [subprocess.Popen([build / "riffle", "pull", SMOL], env=env) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert sorted(smol_hub.fetched()) == sorted(smol_hub.files)


def test_pull_repairs_damage_and_keeps_a_users_own_file(riffle, smol_hub, env):
    folder = Path(riffle("pull", SMOL, env=env).stdout.strip())
    (folder / VICTIM).write_bytes(bytes(len(smol_hub.files[VICTIM])))
    (folder / "config.json").unlink()
    (folder / "config.json").write_text("{}")
    smol_hub.requests.clear()
    assert listing(riffle, env)[SMOL]["file"]["problem"]
    riffle("pull", SMOL, env=env)
    assert smol_hub.fetched() == [VICTIM] and (folder / "config.json.altered").read_text() == "{}"
    assert all((folder / path).read_bytes() == data for path, data in smol_hub.files.items())


@pytest.mark.parametrize(
    ("name", "refusal", "variables", "words"),
    [
        (SMOL, (403, {"X-Error-Code": "GatedRepo"}), {}, "accept its terms"),
        (SMOL, (404, {}), {}, "it was withdrawn"),
        (SMOL, None, {"HF_HUB_OFFLINE": "1"}, "unset HF_HUB_OFFLINE"),
        ("smollm9", None, {}, "`riffle models` lists"),
    ],
)
def test_a_failed_pull_says_why(riffle, hub, env, name, refusal, variables, words):
    hub.refusal = refusal
    assert words in riffle("pull", name, env=env | variables, fails=True).stderr
    assert len(hub.requests) == bool(refusal)


def test_models_shows_both_where_file_and_catalog_disagree(riffle, hub, env, headless):
    before = listing(riffle, env, "--vram", "1GiB")["qwen3.6-27b"]
    assert (before["downloaded"], before["context"], before["drafting"]) == (False, 0, "mtp")
    plant(env, "qwen3.6-27b", headless)
    after = listing(riffle, env, "--vram", "2GiB")["qwen3.6-27b"]
    assert after["downloaded"] and after["context"] > 0
    assert {"what": "drafting", "catalog": "mtp", "file": "draft"} in after["file"]["differences"]
    table = riffle("models", env=env).stdout
    assert "drafting: the catalog says mtp, the file draft (it has no MTP head)" in table
    assert f"the file {headless.stat().st_size}\n" in table and not hub.requests


def test_models_gives_the_context_that_serve_gets(build, riffle, env, headless, with_mtp):
    plant(env, "qwen3.6-27b", with_mtp), plant(env, "qwen3.5-0.8b", headless)
    flags = "--device", "cpu", "--threads", 1, "--vram"
    low_kib, high_kib = 0, 1 << 16
    for _ in range(12):  # looks for a limit that shortens the context
        kib = (low_kib + high_kib) // 2
        context = listing(riffle, env, *flags, f"{kib}KiB")["qwen3.6-27b"]["context"]
        if 0 < context < 8192:
            break
        low_kib, high_kib = (low_kib, kib) if context else (kib, high_kib)
    with serve(build, None, "--model", "qwen3.6-27b", *flags, f"{kib}KiB", env=env) as server:
        assert context < 8192 and f"for a context of {context} tokens" in server.log


def test_an_mtp_head_in_the_file_is_seen(riffle, env, with_mtp):
    plant(env, "qwen3.6-27b", with_mtp), plant(env, "qwen3.5-9b", with_mtp)
    rows = listing(riffle, env)
    assert "drafting" not in [difference["what"] for difference in rows["qwen3.6-27b"]["file"]["differences"]]
    assert {"what": "drafting", "catalog": "draft", "file": "mtp"} in rows["qwen3.5-9b"]["file"]["differences"]


def test_a_name_brings_its_drafter_and_checkpoint(riffle, tiny, hub, env, with_mtp):
    pin = ENTRIES["qwen3.8-27b-dflash"]["checkpoint"]
    folder = Path(env["HF_HOME"], "hub/models--z-lab--Qwen3.8-27B-DFlash2-GGUF/snapshots", pin["revision"])
    folder.mkdir(parents=True)
    dflash_to_gguf(tiny / "qwen35-dflash2", folder / pin["files"][0]["path"])
    plant(env, "qwen3.8-27b-dflash", with_mtp)
    command = "ask", "--model", "qwen3.8-27b-dflash", "--reranker", "none", "--max-tokens", 1, "Hi."
    assert re.search("drafted ahead by: .*dflash2", riffle(*command, env=env).stderr)
    assert hub.touched() == ["Qwen3.5-0.8B-Q8_0.gguf"]
    hub.requests.clear()
    riffle(*command, "--drafter", "none", env=env)
    assert not hub.requests


def test_a_named_entry_that_cannot_fit_is_warned_of_before_its_download(riffle, env):
    log = riffle("serve", "--model", "qwen3.5-2b", "--vram", "1GiB", "--port", 0, env=env, fails=True).stderr
    assert log.index("will probably not fit") < log.index("downloading")


def test_with_nobody_to_ask_it_serves_what_is_here(build, hub, env, headless, small_machine):
    plant(env, "qwen3.5-0.8b", headless)
    with serve(build, None, *small_machine, env=env) as server:
        assert server.chat("Hello.", max_tokens=2)["usage"]["completion_tokens"]
        assert "taking qwen3.5-0.8b instead: qwen3.5-2b is a download of 1.6 GB, which needs --yes" in server.log
        assert "is not what the catalog has" in server.log and f"without the drafter: {SMOL}" in server.log
    assert not any("Qwen" in path for path in hub.touched())


def test_with_no_model_every_downloaded_chat_model_is_offered(
    build, riffle, tiny, hub, env, headless, with_mtp, small_machine
):
    def download(repository, source):
        folder = Path(env["HF_HOME"], "hub", f"models--{repository}")
        shutil.copytree(source, folder / "snapshots" / ("a" * 40))

    plant(env, "qwen3.5-2b", headless)
    plant(env, "qwen3.5-0.8b", headless)  # the scoring model of larger entries
    plant(env, "qwen3.8-27b", with_mtp)
    download("owner--chatty", tiny / "qwen2")
    download("owner--head", tiny / "llama-dflash")
    download("owner--Small-Embedding", tiny / "qwen3")
    download("HuggingFaceTB--SmolLM2-135M-Instruct", tiny / "llama")
    with serve(build, None, *small_machine, "--context", 1024, env=env) as server:
        default, *others = server.get("/v1/models")["data"]
        small = Path(ENTRIES["qwen3.5-2b"]["target"]["files"][0]["path"]).stem
        assert default["id"].startswith("Qwen3.8-27B") and default["status"]["expires"] is None
        assert {model["id"] for model in others} == {"chatty", small}
        hub.requests.clear()
        for asked, name in {"owner/chatty": "chatty", "qwen3.5-2b": small, "qwen3.5-9b": default["id"]}.items():
            assert server.chat("Hello.", model=asked, max_tokens=1)["model"] == name
        assert not hub.requests
    assert "Qwen3.8-27B" in riffle("ask", *small_machine, "--max-tokens", 1, "Hi.", env=env).stderr
    riffle("rm", "--yes", "qwen3.8-27b-dflash", env=env)
    assert not folder_of(env, "qwen3.8-27b").exists()


def test_with_nobody_to_ask_and_nothing_here_it_fetches_only_a_small_one(riffle, hub, env, small_machine):
    riffle("serve", *small_machine, env=env, fails=True)
    assert [path.split("/")[2] for path, _ in hub.requests] == ["SmolLM2-360M-Instruct"]


@pytest.mark.parametrize(("typed", "agrees"), [("y\n", True), ("\n", True), ("what?\nNo\n", False), ("\x04", False)])
def test_on_a_terminal_it_asks_first(build, hub, env, small_machine, typed, agrees):
    ours, theirs = pty.openpty()
    os.write(ours, typed.encode() + b"n\n")  # to any entry that is offered after a failure
    command = [build / "riffle", "serve", *small_machine]
    assert subprocess.run(command, stdin=theirs, stderr=theirs, env=env, timeout=60).returncode == 1
    assert b"Download it (1.6 GB, licence Apache-2.0)? [Y/n]" in os.read(ours, 1 << 16)
    assert hub.touched()[:1] == ["Qwen3.5-2B-Q4_K_M.gguf"] * agrees
    os.close(ours), os.close(theirs)


def test_yes_needs_no_terminal_and_no_room_is_said(riffle, hub, env, small_machine):
    assert "none of the catalog's models fits" in riffle("serve", "--vram", "9MiB", env=env, fails=True).stderr
    riffle("serve", "--yes", *small_machine, env=env, fails=True)
    assert hub.touched()[0] == "Qwen3.5-2B-Q4_K_M.gguf"


def test_a_copy_of_the_previous_default_file_keeps_working(riffle, hub, env, with_mtp):
    entry = ENTRIES["qwen3.8-27b"]
    assert listing(riffle, env)["qwen3.8-27b"]["revision"] == ENTRIES["qwen3.8-27b-small"]["target"]["revision"]
    old = entry["previous_target"]
    assert (old["revision"][:8], old["files"][0]["path"]) == ("f1bfb127", "Qwen3.8-27B-Q4_K_M.gguf")
    (folder := folder_of(env, "qwen3.8-27b") / "snapshots" / old["revision"]).mkdir(parents=True)
    path = shutil.copy(with_mtp, folder / old["files"][0]["path"])
    os.truncate(path, old["files"][0]["bytes"])  # sparse

    rows = listing(riffle, env)
    assert rows["qwen3.8-27b"]["downloaded"] and rows["qwen3.8-27b"]["revision"] == old["revision"]
    assert rows["qwen3.8-27b"]["file"]["as_pinned"] and rows["qwen3.8-27b-dflash"]["file"]["path"] == str(path)
    flags = "--drafter", "none", "--reranker", "none", "--threads", 1, "--max-tokens", 1
    assert "Qwen3.8-27B-Q4_K_M on" in riffle("ask", "--model", "qwen3.8-27b", *flags, "Hi.", env=env).stderr
    assert not hub.requests

    newer = plant(env, "qwen3.8-27b", with_mtp)
    assert listing(riffle, env)["qwen3.8-27b"]["file"]["path"] == str(newer)


def test_a_failed_download_moves_on_to_the_next_entry(build, hub, env, headless, small_machine):
    plant(env, "qwen3.5-0.8b", headless)
    with serve(build, None, "--yes", *small_machine, env=env) as server:
        assert re.search("qwen3.5-2b: .*withdrawn.*next entry that fits this machine is qwen3.5-0.8b", server.log)
        assert server.chat("Hello.", max_tokens=2)["usage"]["completion_tokens"]


@pytest.mark.parametrize("words", [("pull", "qwen3.5-2b"), ("ask", "--model", "qwen3.5-2b", "Hi.")])
def test_a_failed_download_by_name_offers_an_entry_and_takes_none(riffle, hub, env, words):
    offered = re.search(r"next entry that fits this machine is (\S+),", riffle(*words, env=env, fails=True).stderr)
    assert offered and listing(riffle, env)[offered[1]]["context"] and len(hub.touched()) == 1


def first_load(riffle, model, cache, *flags, command="ask", fails=False):
    """The log of a command that loads the model."""
    words = {"ask": ["--max-tokens", 1, "Hello?"], "chat": [], "serve": ["--port", 0]}[command]
    flags = "--drafter", "none", "--reranker", "none", "--threads", 1, "--cache-dir", cache, *flags
    return riffle(command, "--model", model, *flags, *words, self_test=True, fails=fails).stderr


def test_a_gross_failure_is_refused_at_every_load_but_tested_once(riffle, tiny, tmp_path):
    for command in "ask", "chat", "serve":
        log = first_load(riffle, tiny / "llama", tmp_path, command=command, fails=True)
        assert "failed its self-test (language" in log and "add --ignore-self-test" in log
        assert ("running the self-test" in log) == (command == "ask")
    assert "expect nonsense" in first_load(riffle, tiny / "llama", tmp_path, "--ignore-self-test")

    (record,) = (tmp_path / "checked").iterdir()
    without_severity = {key: value for key, value in json.loads(record.read_text()).items() if key != "gross"}
    for text in "[", json.dumps(without_severity):
        record.write_text(text)
        assert "running the self-test" in first_load(riffle, tiny / "llama", tmp_path, fails=True)


def test_a_misread_model_is_refused_and_a_marginal_one_is_served(riffle, smol, tmp_path):
    folder = linked_copy(smol, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    for is_first in True, False:
        log = first_load(riffle, folder, tmp_path)
        assert "narrowly failed" in log and ("running the self-test" in log) == is_first
    edit_json(folder / "config.json", rope_theta=100)
    assert "would write nonsense" in first_load(riffle, folder, tmp_path, fails=True)
