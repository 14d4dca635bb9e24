"""Downloads of repositories, from a hub that can misbehave."""

import fcntl
import resource
import shutil
import socket
import ssl
import subprocess
import time
from pathlib import Path

import huggingface_hub
import pytest
from mock_hub import REPO, Hub, digest
from model_tools import model_info, refusal, rewrite_gguf

WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(tiny):
    with Hub({path.name: path.read_bytes() for path in (tiny / "llama").iterdir()}) as server:
        yield server


@pytest.fixture
def env(hub, tmp_path):
    return hub.environment(tmp_path)


@pytest.fixture(scope="module")
def ggufs(riffle, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    riffle("convert", tiny / "qwen2", folder / "m.gguf")
    rewrite_gguf(folder / "m.gguf", folder / "m-Q8_0.gguf", split_max_tensors=20)
    names = ["mmproj-F16", "m-UD-Q4_K_M", "m-Q4_K_M", "m-BF16", "m-UD-Q2_K_XL", "m 2-F16"]
    files = {f"{name}.gguf": (folder / "m.gguf").read_bytes() + name.encode() for name in names}
    return files | {f"Q8_0/{path.name}": path.read_bytes() for path in sorted(folder.glob("*-of-*"))}


def blobs(env):
    return Path(env["HF_HOME"]) / "hub" / "models--some--model" / "blobs"


def assert_whole(build, hub, env):
    folder = Path(model_info(build, REPO, env)["path"])
    assert (folder / WEIGHTS).read_bytes() == hub.files[WEIGHTS]
    assert not list(blobs(env).glob("*.incomplete"))
    return folder


def test_fetches_only_what_is_needed_and_only_once(build, hub, env):
    needed = set(hub.files)
    hub.files |= dict.fromkeys(["README.md", "pytorch_model.bin", "onnx/config.json", "consolidated.safetensors"], b"x")
    assert_whole(build, hub, env)
    assert sorted(hub.fetched()) == sorted(needed)
    hub.requests.clear()
    assert model_info(build, REPO, env)["name"] == "model"
    assert not hub.requests


def test_shards(build, tiny, hub, env):
    hub.files = {path.name: path.read_bytes() for path in (tiny / "qwen35").iterdir()}
    folder = Path(model_info(build, REPO, env)["path"])
    (folder / "model-00002-of-00002.safetensors").resolve().unlink()
    hub.requests.clear()
    assert model_info(build, REPO, env)["template"]
    assert hub.fetched() == ["model-00002-of-00002.safetensors"]


def test_huggingface_hub_accepts_our_cache(build, hub, env):
    folder, cache = assert_whole(build, hub, env), Path(env["HF_HOME"]) / "hub"
    assert huggingface_hub.hf_hub_download(REPO, WEIGHTS, cache_dir=cache, local_files_only=True) == str(
        folder / WEIGHTS
    )
    scan = huggingface_hub.scan_cache_dir(cache)
    assert not scan.warnings and [repo.nb_files for repo in scan.repos] == [len(hub.files)]


def test_we_complete_the_cache_of_huggingface_hub(build, hub, env):
    huggingface_hub.hf_hub_download(
        REPO, WEIGHTS, cache_dir=Path(env["HF_HOME"]) / "hub", endpoint=hub.url, token=False
    )
    hub.requests.clear()
    assert_whole(build, hub, env)
    assert set(hub.fetched()) == set(hub.files) - {WEIGHTS}


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"HF_HUB_CACHE": "~/a"}, "a"),
        ({"HF_HOME": "~/b"}, "b/hub"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": "~/c"}, "c/huggingface/hub"),
        ({"HF_HOME": "$HOME/${PLACE}x/$UNSET_HERE", "PLACE": "d"}, "dx/$UNSET_HERE/hub"),
        ({"HF_HOME": ""}, ".cache/huggingface/hub"),
    ],
)
def test_where_the_cache_is(build, env, tmp_path, variables, cache):
    assert model_info(build, REPO, env | variables)["path"].startswith(f"{tmp_path}/{cache}/models--some--model/")


def test_a_transfer_that_keeps_breaking_is_resumed(build, hub, env):
    hub.faults = ["cut"] * 4 + ["503"] + ["cut"] * 4
    assert_whole(build, hub, env)
    assert hub.ranges()[-1] == f"bytes={len(hub.files[WEIGHTS]) // 10 * 8}-"


@pytest.mark.parametrize(
    "faults", [["cut", "no-range"], ["cut", "cut", "no-range cut"], ["corrupt"], ["cut", "corrupt"]]
)
def test_faults_are_survived(build, hub, env, faults):
    hub.faults = list(faults)
    assert_whole(build, hub, env)


def test_a_later_run_resumes(build, hub, env):
    hub.faults = ["cut", "400"]
    assert "HTTP 400" in refusal(build, REPO, env)
    assert_whole(build, hub, env)
    assert hub.ranges()[-1] == f"bytes={len(hub.files[WEIGHTS]) // 10}-"


@pytest.mark.parametrize("fault", ["portal", "other-range", "416"])
def test_an_answer_that_is_not_the_file_costs_no_progress(build, hub, env, fault):
    hub.faults = ["cut", fault]
    assert "another size or part of the file" in refusal(build, REPO, env)
    assert_whole(build, hub, env)
    assert hub.ranges()[-1] == f"bytes={len(hub.files[WEIGHTS]) // 10}-"


def test_a_failed_write_is_reported_and_resumed(build, hub, env):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    command = [build / "riffle", "pull", REPO]
    done = subprocess.run(command, env=env, capture_output=True, text=True, preexec_fn=limit_files)
    assert done.returncode == 1 and "make room there" in done.stderr
    assert_whole(build, hub, env)
    assert hub.ranges() == [None, "bytes=100000-"]


def test_pull_keeps_an_edit_that_was_made_through_a_link(build, riffle, hub, env):
    folder = assert_whole(build, hub, env)
    (folder / "config.json").write_text("mine")
    kept = riffle("pull", REPO, env=env).stderr.partition("set aside as ")[2].splitlines()[0]
    assert Path(kept).read_text() == "mine" and (folder / "config.json").read_bytes() == hub.files["config.json"]


def test_a_download_keeps_a_users_own_files(build, hub, env):
    folder = assert_whole(build, hub, env)
    for text in "first", "second":
        (folder / "config.json").unlink(), (folder / WEIGHTS).unlink()
        (folder / "config.json").write_text(text)
        assert_whole(build, hub, env)
    assert [path.read_text() for path in sorted(folder.glob("config.json.altered*"))] == ["first", "second"]


@pytest.mark.parametrize("n_bytes", [100, 10**7])
def test_a_bad_fragment_is_dropped(build, hub, env, n_bytes):
    blobs(env).mkdir(parents=True)
    (blobs(env) / f"{digest(WEIGHTS, hub.files[WEIGHTS])}.incomplete").write_bytes(bytes(n_bytes))
    assert_whole(build, hub, env)


def test_wrong_bytes_never_take_the_name(build, hub, env):
    hub.faults = ["corrupt"] * 2
    assert "do not match" in refusal(build, REPO, env)
    assert not list(blobs(env).glob(digest(WEIGHTS, hub.files[WEIGHTS]) + "*"))


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_only_to_the_hub(build, hub, env, source):
    Path(env["HF_HOME"]).mkdir()
    (Path(env["HF_HOME"]) / "token").write_text("file\n")
    with Hub(hub.files) as hub.cdn:
        hub.cdn.faults = ["cut"]
        assert_whole(build, hub, env | ({"HF_TOKEN": source} if source == "variable" else {}))
    assert {headers["Authorization"] for _, headers in hub.requests} == {f"Bearer {source}"}
    assert {headers["Authorization"] for _, headers in hub.cdn.requests} == {None}


@pytest.mark.parametrize(
    ("variables", "sent"),
    [
        ({}, "Bearer file"),
        ({"HF_TOKEN": "t" * 2000}, "Bearer " + "t" * 2000),
        ({"HUGGING_FACE_HUB_TOKEN": "old\n"}, "Bearer old"),
        ({"HF_TOKEN": "t", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
    ],
    ids=["file", "long", "older", "disabled"],
)
def test_which_token_is_sent(build, hub, env, variables, sent):
    Path(env["HF_HOME"]).mkdir()
    (Path(env["HF_HOME"]) / "token").write_text("file\r\n", encoding="utf-8-sig")
    assert_whole(build, hub, env | variables)
    assert {headers["Authorization"] for _, headers in hub.requests} == {sent}


@pytest.mark.parametrize("token", ["a\nB: c", "t" * 5000], ids=["lines", "huge"])
def test_a_malformed_token_is_not_sent(build, hub, env, token):
    assert "correct HF_TOKEN" in refusal(build, REPO, env | {"HF_TOKEN": token})
    assert not hub.requests


def test_https_is_verified_and_never_left(build, hub, env, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("making a certificate takes the openssl command")
    pem = tmp_path / "hub.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", pem]
    names = ["-subj", "/CN=hub", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *key, *names, "-out", pem], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with Hub(hub.files, tls=tls) as secure:
        env["HF_ENDPOINT"] = secure.url
        assert "set SSL_CERT_FILE" in refusal(build, REPO, env)
        env["SSL_CERT_FILE"], secure.cdn = str(pem), hub
        assert "will not follow" in refusal(build, REPO, env) and not hub.requests
        secure.cdn = None
        assert_whole(build, secure, env)


@pytest.mark.parametrize("scheme", ["http", "ftp"])
def test_redirects_that_lead_nowhere(build, hub, env, scheme):
    hub.refusal = 302, {"Location": hub.url.replace("http", scheme) + "/again"}
    assert "will not follow" in refusal(build, REPO, env)
    assert len(hub.requests) == (11 if scheme == "http" else 1)


@pytest.mark.parametrize("header", [{"RateLimit": '"api";r=0;t=1'}, {"Retry-After": 1}])
def test_a_rate_limit_is_waited_out(riffle, hub, env, header):
    hub.answers = [(429, b"", header)]
    started = time.monotonic()
    assert "asks for a pause of 1 s" in riffle("pull", REPO, env=env).stderr
    assert time.monotonic() - started >= 1


@pytest.mark.parametrize("link", ["<{}> ;rel=next", '<{0}0>; rel="last", <{0}>; title="a"; rel="next"'])
def test_other_spellings_of_the_next_page(build, hub, env, link):
    hub.link, hub.files = link, dict.fromkeys("abcd", b"x") | hub.files
    assert_whole(build, hub, env)


@pytest.mark.parametrize(
    ("pages", "words"),
    [
        (lambda: [(200, b"[]", {"Link": '<?on>; rel="next"'})] * 100, "more than 100 pages"),
        (lambda: [(200, b" " * (17 << 20))], "16 MiB"),
        (
            lambda: [(200, b'[{"type": "file", "path": "a", "oid": "%s", "size": %d}]' % (b"a" * 40, 1 << 62))],
            "as a Hug",
        ),
    ],
)
def test_a_listing_has_limits(build, hub, env, pages, words):
    hub.answers = [(200, b'{"sha": "%s"}' % hub.commit.encode()), *pages()]
    assert words in refusal(build, REPO, env)


def test_a_lock_that_was_removed_by_its_holder_is_taken_anew(build, hub, env):
    """As the filelock package does, under huggingface_hub."""
    path = Path(env["HF_HOME"], "hub/.locks/models--some--model", digest(WEIGHTS, hub.files[WEIGHTS]) + ".lock")
    path.parent.mkdir(parents=True)
    with path.open("w") as first:
        fcntl.flock(first, fcntl.LOCK_EX)
        run = subprocess.Popen([build / "tests/model_info", REPO], env=env, stderr=subprocess.PIPE, text=True)
        assert any("waiting for another program" in line for line in run.stderr)
        time.sleep(0.1)
        path.unlink()
        with path.open("w") as second:
            fcntl.flock(second, fcntl.LOCK_EX)
            first.close()
            time.sleep(0.3)
            assert WEIGHTS not in hub.fetched()
    run.communicate(timeout=60)
    assert run.returncode == 0 and path.stat().st_mode & 0o777 == 0o664


def test_through_a_proxy(build, hub, env):
    with Hub(hub.files) as proxy:
        assert_whole(build, hub, env | {"http_proxy": proxy.url})
    assert proxy.requests and not hub.requests


def test_two_at_once_fetch_once(build, hub, env):
    hub.faults = ["slow"]
    runs = [subprocess.Popen([build / "tests" / "model_info", REPO], env=env) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert sorted(hub.fetched()) == sorted(hub.files)


@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":f16", ["m 2-F16.gguf"]),
        (":UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        (":Q2_K_XL", ["m-UD-Q2_K_XL.gguf"]),
        (":m-BF16.gguf", ["m-BF16.gguf"]),
        (":Q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_choosing_a_gguf(build, hub, env, ggufs, suffix, files):
    hub.files = ggufs
    path = model_info(build, REPO + suffix, env)["path"]
    assert path.endswith(files[0]) and hub.touched() == files
    assert model_info(build, REPO + suffix, env | {"HF_HUB_OFFLINE": "1"})["path"] == path


def test_an_unknown_quant_lists_the_others(build, hub, env, ggufs):
    hub.files = ggufs
    assert ":UD-Q4_K_M :Q4_K_M :BF16 :UD-Q2_K_XL :F16 :Q8_0" in refusal(build, REPO + ":Q5_K_M", env)


def test_a_draft_head_needs_no_tokenizer(riffle, tiny, hub, env):
    hub.files = {path.name: path.read_bytes() for path in (tiny / "qwen35-dflash").iterdir()}
    flags = "--model", tiny / "qwen35", "--draft-head", REPO, "--drafter", "none", "--reranker", "none"
    for expected in sorted(hub.files), []:
        hub.requests.clear()
        assert "by: lookup, mtp, dflash" in riffle("ask", *flags, "--max-tokens", 1, "Hi.", env=env).stderr
        assert sorted(hub.fetched()) == expected and bool(hub.requests) == bool(expected)


def test_a_model_without_its_tokenizer_is_not_whole(build, hub, env):
    (assert_whole(build, hub, env) / "tokenizer_config.json").unlink()
    (assert_whole(build, hub, env) / "tokenizer.json").unlink()
    assert (assert_whole(build, hub, env) / "tokenizer.json").exists()


def test_pull_updates_and_repairs(riffle, hub, env):
    old = Path(riffle("pull", REPO, env=env).stdout.strip())
    (old / WEIGHTS).write_bytes(bytes(len(hub.files[WEIGHTS])))
    hub.commit, hub.files["config.json"] = "d" * 40, hub.files["config.json"] + b" "
    hub.requests.clear()
    new = Path(riffle("pull", REPO, env=env).stdout.strip())
    assert new.name == hub.commit and sorted(hub.fetched()) == ["config.json", WEIGHTS]
    assert {path.name: path.read_bytes() for path in new.iterdir()} == hub.files


def test_an_older_snapshot_serves_while_the_hub_is_down(build, hub, env, ggufs):
    hub.files = ggufs
    old = model_info(build, REPO + ":BF16", env)["path"]
    hub.commit = "d" * 40
    model_info(build, REPO + ":F16", env)
    hub.refusal = 503, {}
    assert model_info(build, REPO + ":BF16", env)["path"] == old


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((401, {}), "no such repository"),
        ((404, {}), "check the spelling"),
        ((403, {"X-Error-Code": "GatedRepo"}), "accept its terms"),
        ((401, {"X-Error-Message": "Invalid credentials\x1b"}), "HTTP 401: Invalid credentials?"),
        ((404, {"X-Error-Code": "RevisionNotFound"}), "no main branch"),
        ((403, {"X-Error-Code": "EgressLimitReached"}), "no more downloads"),
        ((429, {"Retry-After": 3600}), "try again in 3600 s, or set HF_TOKEN"),
        ((200, {}), "did not answer as a Hugging Face hub"),
    ],
)
def test_refusals_are_explained(build, hub, env, answer, words):
    hub.refusal = answer
    assert words in refusal(build, REPO, env)
    assert len(hub.requests) == 1


def test_too_large_for_the_disk(build, hub, env):
    hub.claimed_size = 1 << 44
    assert "make room" in refusal(build, REPO, env)
    assert not hub.fetched()


def test_a_listing_cannot_write_outside_the_cache(build, hub, env, ggufs):
    hub.files = {"../../../m-Q4_K_M.gguf": ggufs["m-Q4_K_M.gguf"]}
    assert "no safetensors or GGUF" in refusal(build, REPO, env)


def test_a_silent_hub_does_not_hold_up_the_default_scorers(riffle, env):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env["HF_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        started = time.monotonic()
        done = riffle("compress", "--keep", 1, "Who signed?", stdin="The mayor signed.", env=env)
    assert time.monotonic() - started < 25 and "mayor" in done.stdout
    assert "without the drafter" in done.stderr and "without the reranker" in done.stderr


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline(build, hub, env, variable):
    assert f"unset {variable}" in refusal(build, REPO, env | {variable: "true"})
    assert not hub.requests


@pytest.mark.parametrize(
    "name", ["", "model", "models/m.gguf", "./a/b", "../b", "/a/b", "a/b/c", "a/b:", "a--b/c", "~/m"]
)
def test_a_mistyped_path_costs_no_request(build, hub, env, name):
    assert "no such file or folder" in refusal(build, name, env)
    assert not hub.requests
