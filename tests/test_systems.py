"""Other systems than Debian, as far as Linux can show them, and the container's entry point."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from mock_hub import REPO, Hub
from serving import serve

ROOT = Path(__file__).parent.parent
ENTRY_POINT = ROOT / "packaging/container/riffle-container"
BUILD_PACKAGES = re.findall(
    r"[\w+-]+", re.findall(r"BUILD_PACKAGES =((?:.*\\\n)*.*)", (ROOT / "Makefile").read_text())[0]
)


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def name_missing(folder, manager, lacks, **variables):
    """Runs install-packages on a system with that package manager, whose pkg-config lacks the modules that match."""
    for program in "awk", "cat":
        (folder / program).symlink_to(shutil.which(program))
    for program in manager, "cc", "cmake", "glslang":
        write_script(folder / program, "")
    write_script(folder / "uname", f"echo {'Darwin' if manager == 'brew' else 'Linux'}")
    write_script(folder / "pkg-config", f"case $2 in {lacks}) exit 1 ;; esac")
    command = ROOT / "tools/install-packages", *BUILD_PACKAGES
    return subprocess.run(command, env={"PATH": folder, **variables}, capture_output=True, text=True)


@pytest.mark.parametrize(
    "manager, variables, advice",
    [
        ("dnf", {}, "sudo dnf install libedit-devel jansson-devel"),
        ("pacman", {}, "sudo pacman -S libedit jansson"),
        ("zypper", {}, "sudo zypper install libedit-devel libjansson-devel"),
        ("apk", {}, "sudo apk add libedit-dev jansson-dev"),
        ("brew", {}, "brew install libedit jansson"),
        ("pacman", {"MSYSTEM": "CLANG64"}, "pacman -S mingw-w64-clang-x86_64-jansson"),
        ("emerge", {}, "install what Debian calls libedit-dev libjansson-dev"),
    ],
)
def test_make_names_only_the_missing_packages(tmp_path, manager, variables, advice):
    done = name_missing(tmp_path, manager, "jansson|libedit", **variables)
    assert done.returncode == 1 and done.stderr.splitlines()[-1].strip() == advice


def test_every_package_of_the_build_has_other_names(tmp_path):
    done = name_missing(tmp_path, "dnf", "none")
    assert (done.returncode, done.stderr) == (0, "")


def test_the_formula_has_every_package_of_the_build(tmp_path):
    wanted = name_missing(tmp_path, "brew", "*").stderr.split("brew install")[1].split()
    assert set(wanted) <= set(re.findall(r'depends_on "(.*?)"', (ROOT / "Formula/riffle.rb").read_text()))


def test_a_hub_cache_without_symbolic_links(riffle, tiny, tmp_path):
    source = "#include <errno.h>\nint symlink(const char *a, const char *b) { errno = EPERM; return -1; }"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "no.so"], input=source, text=True, check=True
    )
    files = {path.name: path.read_bytes() for path in (tiny / "llama").iterdir()}
    files["generation_config.json"] = files["special_tokens_map.json"] = b"{}"  # two files with one blob
    with Hub(files) as hub:
        with_links = hub.environment(tmp_path) | {"ASAN_OPTIONS": "verify_asan_link_order=0"}
        env = with_links | {"LD_PRELOAD": str(tmp_path / "no.so")}
        repository = tmp_path / "hf/hub/models--some--model"
        assert "unchecked" not in riffle("pull", REPO, env=env).stderr
        assert {path.name: path.read_bytes() for path in repository.glob("snapshots/*/*")} == files
        assert not any(path.is_symlink() for path in repository.rglob("*")) and not any(repository.glob("blobs/*"))
        riffle("rm", "-y", REPO, env=env)
        assert not any(repository.glob("snapshots/*/*.safetensors"))

        riffle("pull", REPO, env=with_links)
        hub.commit = "d" * 40
        riffle("pull", REPO, env=env)
        for commit in "c" * 40, "d" * 40:  # a blob that another snapshot links to has stayed
            assert (repository / "snapshots" / commit / "model.safetensors").read_bytes() == files["model.safetensors"]


@pytest.mark.parametrize("flags, status", [(["--api-key", "k"], 401), (["--no-api-key"], 200)])
def test_a_required_key_can_be_given_or_waived(riffle, build, tiny, flags, status):
    assert "--no-api-key" in riffle("serve", "--model", tiny / "llama", "--require-api-key", fails=True).stderr
    with serve(build, tiny / "llama", "--require-api-key", *flags) as server:
        assert server.request("/v1/models").status == status


@pytest.mark.parametrize(
    "words, key, command",
    [
        ("", "", "serve --host 0.0.0.0 --port 8080 --require-api-key"),
        ("-m m", "", "serve --host 0.0.0.0 --port 8080 --require-api-key -m m"),
        ("serve", "s$ecret", "serve --host 0.0.0.0 --port 8080 --require-api-key --api-key-file SHM/riffle-key"),
        ("pull m", "", "pull m"),
        ("--version", "", "--version"),
    ],
)
def test_the_container_serves_only_with_a_key(tmp_path, words, key, command):
    write_script(tmp_path / "riffle", 'echo "$@"')
    write_script(tmp_path / "entry", ENTRY_POINT.read_text().replace("/dev/shm", str(tmp_path)))
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RIFFLE_API_KEY": key}
    printed = subprocess.check_output([tmp_path / "entry", *words.split()], env=env, text=True)
    assert printed.strip() == command.replace("SHM", str(tmp_path))
    assert not key or (tmp_path / "riffle-key").read_text() == key + "\n"
