"""The config file: its syntax, its sections, and how flags override it."""

import os

import pytest
from serving import serve

ALONE = "drafter = none\nreranker = none\nthreads = 1\n"


def settings(server, model):
    props = server.get(f"/props?model={model}")
    assert props["model_alias"] == model
    defaults = props["default_generation_settings"]
    return defaults["n_ctx"], defaults["params"]["top_k"], defaults["chat_template_kwargs"]


def test_a_flag_overrides_a_section_which_overrides_the_top(build, tiny, tmp_path):
    (tmp_path / "weights").symlink_to(tiny / "qwen3")
    (tmp_path / "only.jinja").write_text("{{ messages[0].content }}!")
    config = tmp_path / "config.ini"
    config.write_text(f"""{ALONE}
        # for all
        model = {tiny / "llama"}
        model = {tiny / "qwen2"}
        chat-template-file = only.jinja
        context = 512
        top-k = 1
        system = only for ask and chat
        jinja

        [qwen2]
        ctx_size = 256
        top-k = 2

        ; a second name, with a path from this file's folder
        [writer]
        model = weights
        chat-template-kwargs = {{"mood": "calm"}}
        dry-sequence-breaker = "\\n"
        dry-sequence-breaker = '#'
    """)
    with serve(build, None, "--config", config) as server:
        assert settings(server, "llama") == (512, 1, {})
        assert settings(server, "qwen2") == (256, 2, {})
        assert settings(server, "writer") == (512, 1, {"mood": "calm"})
        hello = {"messages": [{"role": "user", "content": "Hello"}]}
        assert server.post("/apply-template", hello)["prompt"] == "Hello!"
        assert server.post("/apply-template", hello | {"model": "qwen2"})["prompt"] != "Hello!"
    with serve(build, None, "--config", config, "--top-k", 3, "--model", tiny / "qwen2", "-m", "writer") as server:
        assert [model["id"] for model in server.get("/v1/models")["data"]] == ["qwen2", "writer"]
        assert settings(server, "qwen2") == (256, 3, {})


@pytest.mark.parametrize(
    "encoding, line_end",
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "\n"), ("utf-8", "\r")],
)
def test_the_default_file_is_used_as_people_save_it(riffle, tiny, tmp_path, encoding, line_end):
    config = tmp_path / "riffle/config.ini"
    config.parent.mkdir()
    content = f"{ALONE}[café]\nmodel = {tiny / 'llama'}\ngrammar = 'root ::= \"thé\"'"
    config.write_bytes(content.replace("\n", line_end).encode(encoding))
    done = riffle("ask", "Tea?", env=os.environ | {"XDG_CONFIG_HOME": str(tmp_path)})
    assert done.stdout.strip() == "thé" and f"using the settings in {config}" in done.stderr


def test_the_default_file_can_be_ignored(riffle, tmp_path):
    (tmp_path / ".config/riffle").mkdir(parents=True)
    (tmp_path / ".config/riffle/config.ini").write_text("nonsense")
    env = {"HOME": str(tmp_path)}
    assert "config.ini:1: unknown option --nonsense" in riffle("clear-cache", env=env, fails=True).stderr
    riffle("clear-cache", "--config", "none", env=env)


@pytest.mark.parametrize(
    "content, error",
    [
        ("\n\ncontxt = 5", ":3: unknown option --contxt; did you mean --context?"),
        ("context = many", ':1: context: "many" is not allowed'),
        ("port = 99999", ':1: port: "99999" is not allowed'),  # although a flag overrides it
        ("max-tokens = 0.5", ":1: max-tokens: "),
        ("context", ":1: context: it needs a value"),
        ("context: 5", ":1: this is not a setting"),
        ("log-prompts = perhaps", ":1: log-prompts: "),
        ("api-key = abc # mine", ":1: a comment needs a line of its own"),
        ("api-key = abc\u00a0# mine", ":1: a comment needs a line of its own"),
        ("\u00a0context\u00a0=\u00a0many\u3000", ':1: context: "many" is not allowed'),
        ('alias = "open', ":1: the value begins with a quote"),
        ("[a\ncontext = 5", ":1: this is not a section"),
        ("[a]\nport = 1", ":2: port is the same for all models"),
        ("[a]\n[b]\n[A]", ":3: [A] is also on line 1"),
        ("[a]\nmodel = x\nmodel = y", ":1: [a] has more than one model"),
        ("[a]\nchat-template-kwargs = [1]", ":1: [a]: "),
        ("yes = true", ":1: yes cannot be in a config file"),
        ("config = other.ini", ":1: config cannot be in a config file"),
    ],
)
def test_an_error_names_the_file_and_the_line(riffle, tmp_path, content, error):
    config = tmp_path / "config.ini"
    config.write_text(content, encoding="utf-8")
    done = riffle("serve", "--config", config, "--port", 0, "--model", tmp_path / "absent", fails=True)
    assert done.returncode == 2 and f"{config}{error}" in done.stderr


def test_a_named_file_must_exist(riffle, tmp_path):
    assert "absent.ini" in riffle("serve", "--config", tmp_path / "absent.ini", fails=True).stderr
