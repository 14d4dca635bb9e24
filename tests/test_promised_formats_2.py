"""What release 0.2.0 added to the stored formats opens whole in every later one.

The sample is tests/data/stored-2, which stored_sample_2.py describes and which is never edited.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from mock_upstream import Upstream, front
from serving import serve
from stored_sample import SETTINGS
from stored_sample_2 import HEIR, OTHER, SALT, ask_about_log, ask_upstream, continue_prompt, write_sliding_model
from test_promised_formats import ROUNDING, copy_for_every_layout, hashed

SAMPLE = Path(__file__).parent / "data/stored-2"
FACTS = json.loads((SAMPLE / "facts.json").read_text())
FINGERPRINT = 0x1A8A26AAD5A414BD
MADE_ON = "cpu-1-avx512-vnni"


def identity(layout):
    return hashed(f"{layout} 64 f16 q8_0 6400 0 1 1", FINGERPRINT)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_sliding_model(tmp_path_factory.mktemp("sample") / "elsewhere")


@pytest.fixture
def cache(tmp_path):
    """The sample, with its pages named for every set of kernels."""
    folder = shutil.copytree(SAMPLE / "cache", tmp_path / "cache", copy_function=shutil.copyfile)
    copy_for_every_layout(folder.glob("prompts/pages/*"), identity, MADE_ON)
    return folder


def serve_from(build, model, cache):
    """The keys are in another order than when the sample was made."""
    return serve(build, model, *SETTINGS, "--api-key", OTHER, "--api-key", HEIR, "--cache-dir", cache)


def test_each_key_and_salt_finds_its_own_prompts(build, model, cache):
    with serve_from(build, model, cache) as server:
        for key, fields, n_stored in (HEIR, {}, 128), (OTHER, {"cache_salt": SALT}, 128), (OTHER, {}, 0):
            n_cached, logprobs = continue_prompt(server, key, **fields)
            assert n_cached == n_stored
            assert logprobs == pytest.approx(FACTS["logprobs"], abs=ROUNDING)
        report = ask_about_log(server, OTHER)
        assert "as it was before" in report["reason"]
        assert report["cached_tokens"] + report["prefilled_tokens"] == FACTS["served_tokens"]
        assert not re.search("warning: ignoring|was damaged", server.log)


def test_the_hash_of_the_weights_is_read(build, model, cache):
    (record,) = cache.glob("weights/*")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"first": "1"}))
    with serve_from(build, model, cache) as server:
        assert continue_prompt(server, HEIR)[0] == 0


def test_records_of_a_later_version_are_left_alone(build, model, cache):
    later = {path: '{"version": 2}' for path in [cache / "riffle-keys.json", *cache.glob("weights/*")]}
    for path, text in later.items():
        path.write_text(text)
    with serve_from(build, model, cache) as server:
        assert continue_prompt(server, HEIR)[0] == 0
    assert {path: path.read_text() for path in later} == later


@pytest.mark.parametrize(("is_stored", "path"), [(True, "full"), (False, "compressed")])
def test_an_upstreams_rates_are_used(build, tmp_path, is_stored, path):
    with Upstream() as upstream:
        if is_stored:
            (tmp_path / "tuning").mkdir()
            name = f"tuning/upstream-{hashed(upstream.url, hashed('')):016x}.json"
            shutil.copyfile(SAMPLE / "upstream.json", tmp_path / name)
        with front(build, upstream, flags=("--cache-dir", tmp_path)) as server:
            assert ask_upstream(server, "pier") == path


def test_a_trace_is_replayed_with_its_verdict_and_reasons(riffle):
    replay = "compress", "--replay", SAMPLE / "trace.jsonl"
    assert json.loads(riffle(*replay, "--jsonl").stdout)["verdict"] == "records"
    assert re.search(r"^keep .* section +Ledger 7 ", riffle(*replay, "--keep", 0.2, "--explain").stdout, re.MULTILINE)
