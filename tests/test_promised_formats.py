"""What users stored with a release opens whole in every later one.

The sample is tests/data/stored-1, which stored_sample.py describes and which is never edited.
Some names depend on the processor. The recipes for those are written out here, which pins them too.
"""

import ctypes
import hashlib
import json
import os
import platform
import re
import shutil
import struct
from pathlib import Path

import pytest
from serving import serve
from stored_sample import NOTES, QUESTION, SETTINGS, TEMPLATE, ask_about_notes, continue_prompt, write_model

SAMPLE = Path(__file__).parent / "data/stored-1"
FACTS = json.loads((SAMPLE / "facts.json").read_text())
FINGERPRINT = 0x3809224AF69F3C4E
LAYOUTS = [f"cpu-1-{name}" for name in ("avx2", "avx2-vnni", "avx512", "avx512-vnni", "neon-dot", "portable")]
MADE_ON = {"layout": "cpu-1-avx2", "device": "AVX2, 1 thread", "processor": "AMD EPYC"}
HEADER = struct.Struct("<8sIIQ16sQQ")  # magic, version, tokens, identity, key, bytes, checksum
ROUNDING = 0.01  # between instruction sets, in a log probability

xxhash = ctypes.CDLL("libxxhash.so.0").XXH3_64bits_withSeed
xxhash.argtypes, xxhash.restype = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64], ctypes.c_uint64


def hashed(data, seed=0):
    data = data.encode() if isinstance(data, str) else data
    return xxhash(data, len(data), seed)


def identity(layout):
    return hashed(f"{layout} 64 f16 q8_0 6400 10752", FINGERPRINT)


def self_test_name(layout):
    return f"checked/{hashed(TEMPLATE, hashed(layout, FINGERPRINT)):016x}.json"


def tuning_name(layout, device, processor):
    return f"tuning/{FINGERPRINT:016x}-{hashed(f'{FINGERPRINT:016x} {layout} {device} {processor} f16 q8_0'):016x}.json"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("sample") / "elsewhere")


@pytest.fixture(scope="module")
def machine(riffle, model):
    rates = riffle("bench", "-m", model, "--device", "cpu", "--threads", 1, "--prompt", 1, "--generate", 0, "--json")
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return json.loads(rates.stdout)["device"], named[1] if named else platform.machine()


def copy_for_every_layout(paths, identity_of, made_on):
    for path in list(paths):
        data = path.read_bytes()
        assert path.name.startswith(f"{identity_of(made_on):016x}")
        for layout in LAYOUTS:
            renamed = path.with_name(f"{identity_of(layout):016x}{path.name[16:]}")
            renamed.write_bytes(data[:16] + struct.pack("<Q", identity_of(layout)) + data[24:])


@pytest.fixture
def cache(machine, tmp_path):
    """The sample, as it would be named had it been made on this machine, whichever kernels that uses."""
    folder = shutil.copytree(SAMPLE / "cache", tmp_path / "cache", copy_function=shutil.copyfile)
    copy_for_every_layout(folder.glob("prompts/*/*-*"), identity, MADE_ON["layout"])
    for layout in LAYOUTS:
        shutil.copyfile(SAMPLE / "cache" / self_test_name(MADE_ON["layout"]), folder / self_test_name(layout))
        shutil.copyfile(SAMPLE / "cache" / tuning_name(**MADE_ON), folder / tuning_name(layout, *machine))
    return folder


def serve_from(build, model, cache):
    return serve(build, model, *SETTINGS, "--drafter", model, "--speculate", "off", "--cache-dir", cache)


def test_the_cache_folder_is_used_whole(build, model, cache):
    with serve_from(build, model, cache) as server:
        report, logprobs = continue_prompt(server)
        assert report["cached_tokens"] == 140
        assert logprobs == pytest.approx(FACTS["logprobs"], abs=ROUNDING)

        report = ask_about_notes(server)
        assert (report["path"], report["signals"]) == ("compressed", [])
        assert report["prefilled_tokens"] == FACTS["served_tokens"]

        tuned = json.loads((SAMPLE / "cache" / tuning_name(**MADE_ON)).read_text())["results"]
        rates = [tuned[name]["median"] for name in ("prefill", "scoring_words", "scoring_drafter")]
        assert "prefill {:.0f}, words {:.0f}, drafter {:.0f}".format(*rates) in server.log
        assert not re.search("self-test|finding the attention heads|warning: ignoring", server.log)


@pytest.mark.parametrize("slab", ["pages/*-64", "pages/*-128", "states/*-140"])
def test_the_reply_depends_on_each_slab(build, model, cache, slab):
    for path in cache.glob(f"prompts/{slab}"):
        *fields, n_bytes, _ = HEADER.unpack_from(path.read_bytes())
        path.write_bytes(HEADER.pack(*fields, n_bytes, hashed(bytes(n_bytes))) + bytes(n_bytes))
    with serve_from(build, model, cache) as server:
        report, logprobs = continue_prompt(server)
    assert report["cached_tokens"] == 140
    assert logprobs != pytest.approx(FACTS["logprobs"], abs=3 * ROUNDING)


def test_tuned_weights_are_used(riffle, cache, tmp_path):
    def kept(folder):
        flags = "--drafter", "none", "--reranker", "none", "--keep", 0.2, "--cache-dir", folder
        return riffle("compress", *flags, QUESTION, stdin=NOTES).stdout

    assert "Ledger 7 " in kept(tmp_path / "empty")
    assert kept(cache) != kept(tmp_path / "empty")


def test_a_trace_is_replayed(riffle):
    kept = riffle("compress", "--replay", SAMPLE / "trace.jsonl", "--keep", 0.2).stdout
    assert "Ledger 7 was filed in 1807." in kept and len(kept) < len(NOTES) / 3


def test_a_download_is_found_with_no_hub(riffle, model, tmp_path):
    repository, commit = tmp_path / "hub/models--some--model", "c" * 40
    for folder in "blobs", "refs", f"snapshots/{commit}":
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for path in model.iterdir():
        blob = hashlib.sha256(path.read_bytes()).hexdigest()
        shutil.copyfile(path, repository / "blobs" / blob)
        (repository / "snapshots" / commit / path.name).symlink_to(f"../../blobs/{blob}")
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    assert "prefill" in riffle("bench", "--model", "some/model", "--prompt", 1, "--generate", 0, env=env).stdout


@pytest.mark.parametrize(
    ("changes", "is_same"),
    [({"max_position_embeddings": 8192, "transformers_version": "9"}, True), ({"rms_norm_eps": 1e-6}, False)],
)
def test_only_what_changes_the_maths_makes_another_model(build, cache, tmp_path, changes, is_same):
    with serve(build, write_model(tmp_path / "changed", **changes), *SETTINGS, "--cache-dir", cache) as server:
        assert continue_prompt(server)[0]["cached_tokens"] == (140 if is_same else 0)


def test_files_of_a_later_version_are_neither_used_nor_touched(build, riffle, model, cache, tmp_path):
    later = {}
    for path in filter(Path.is_file, cache.rglob("*")):
        data = path.read_bytes()
        is_json = path.suffix == ".json"
        later[path] = json.dumps(json.loads(data) | {"version": 2}).encode() if is_json else data[:8] + b"\2" + data[9:]
        path.write_bytes(later[path])
    with serve_from(build, model, cache) as server:
        report, logprobs = continue_prompt(server)
        assert report["cached_tokens"] == 0 and logprobs == pytest.approx(FACTS["logprobs"], abs=ROUNDING)
        assert ask_about_notes(server)["signals"]
        assert "as tuned on" not in server.log and "is damaged" not in re.sub(
            ".*failed its self-test.*", "", server.log
        )
        for folder in "pages", "conversations", "scoring", "tuning", "checked":
            assert re.search(f"/{folder}/.* is from a later version of riffle", server.log)
    refusal = riffle("tune", "--model", model, "--drafter", "none", *SETTINGS, "--cache-dir", cache, fails=True)
    assert "so it is left alone" in refusal.stderr.splitlines()[-1]
    assert {path: path.read_bytes() for path in later} == later

    (trace := tmp_path / "trace").write_text((SAMPLE / "trace.jsonl").read_text().replace('"version":1', '"version":3'))
    assert "version" in riffle("compress", "--replay", trace, fails=True).stderr


def test_a_failed_self_test_is_tried_again_by_another_release(build, model, cache):
    for path in cache.glob("checked/*"):
        path.write_text(json.dumps({"version": 1, "riffle": "0.0.1", "failures": "an old fault"}))
    with serve_from(build, model, cache) as server:
        assert "running the self-test" in server.log and "an old fault" not in server.log


def test_tune_writes_every_field_that_it_wrote(riffle, model, tmp_path):
    def fields(value, path=""):
        items = value.items() if isinstance(value, dict) else []
        return {path}.union(*(fields(item, f"{path}/{key}") for key, item in items))

    flags = "--model", model, "--drafter", model, "--speculate", "off", *SETTINGS, "--cache-dir", tmp_path, "--json"
    printed = json.loads(riffle("tune", *flags).stdout)
    promised = fields(json.loads((SAMPLE / "cache" / tuning_name(**MADE_ON)).read_text()))
    promised -= {"/results/compression_pays_from/conditions/files/drafter"}  # only where it pays
    assert promised <= fields(printed) == fields(json.loads(Path(printed["path"]).read_text()))
