"""The main paths, each a function that sets up a trial (trials.py) in a Lab."""

import contextlib
import json
import re
import string
import subprocess
import zlib
from dataclasses import dataclass
from pathlib import Path

from board import Board
from image_tools import file_of, picture, png
from mock_hub import REPO, Hub
from mock_upstream import Upstream, chunk, count_tokens, whole
from tiny_models import N_VOCAB, Weights, sizes, write_head, write_json
from trials import Outcome, Process, Request, ask, await_ready, finish, stop, without_varying

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
PLAIN = ["--threads", 1, "--reranker", "none"]
NOTES = "# Ledgers\n\n" + "\n\n".join(f"Ledger {n} was filed in {1800 + n}. It is on shelf {n}." for n in range(12))
DOCUMENT = NOTES + '\n\n```python\ndef find(n):\n    return shelves[n]\n```\n\n{"ledger": [7, 8], "lost": false}\n'
QUESTION = "When was ledger 7 filed?"


@dataclass
class Lab:
    build: Path
    folder: Path
    board: Board
    stack: contextlib.ExitStack

    def __post_init__(self):
        self.program, self.tiny, self.home = (
            self.build / "tests/failing_riffle",
            self.build / "tiny",
            self.folder / "home",
        )
        self.home.mkdir()

    def prepare(self, *arguments):
        subprocess.run([self.build / "riffle", *map(str, arguments)], input=b"", check=True, capture_output=True)

    def process(self, run, **patterns):
        return Process(self.program, self.board, self.home, run, **patterns)

    def command(self, *arguments, read=lambda output: output, env=None, **patterns):
        """`arguments` may be paths in `home`, which each attempt has a copy of."""

        def run(start, folder):
            words = [str(word).replace(str(self.home), str(folder)) for word in arguments]
            return finish(start(*words, **PIPES, **({"env": env(folder)} if env else {})), read)

        return self.process(run, **patterns)

    def request(self, flags, path, body, shape):
        return Request(
            self.program, self.board, self.folder, ["--ignore-self-test", "--port", 0, *flags], path, body, shape
        )


def without_cached(documents):
    """A reply without the count of cached tokens, which a failure may lower."""
    return re.sub(r'"(cache\w*|prefilled_tokens|input_tokens|prompt_n)": \d+', "", json.dumps(documents))


def without_counts(documents):
    """In front of an upstream, token counts are estimates that each reply improves. A lost selection is rescored."""
    return re.sub(r'_tokens": \d+|"signals": \[.*?\]', "", json.dumps(documents))


def answer(output):
    return without_varying(json.loads(output))


def asking(lab, model, *flags):
    return (
        "ask",
        "--temp=0",
        "--model",
        model,
        *PLAIN,
        "--ignore-self-test",
        "--context",
        512,
        "--max-tokens",
        4,
        "--cache-dir",
        lab.home,
        "--json",
        *flags,
    )


def load_folder(lab):
    """A hybrid in shards, with its MTP head; the first time, so with the self-test."""
    return lab.command(*asking(lab, lab.tiny / "qwen35", "--drafter", "none", "--threads", 2, "Hi?"), read=answer)


def load_gguf(lab):
    lab.prepare("convert", lab.tiny / "llama", model := lab.folder / "llama.gguf")
    words = asking(lab, model, "--drafter", "none", "--draft-head", lab.tiny / "llama-dflash", "Hi?")
    lab.prepare(*words)
    return lab.command(*words, read=answer)


def ask_about_images(lab):
    (lab.folder / "a.png").write_bytes(png(70, 40))
    (lab.folder / "b.jpg").write_bytes(file_of(picture(40, 70), "JPEG"))
    files = "--file", lab.folder / "a.png", "--file", lab.folder / "b.jpg"
    lab.prepare(*(words := asking(lab, lab.tiny / "qwen35-vision", "--drafter", "none", *files, "--", "Hi?")))
    return lab.command(*words, read=answer)


def convert(lab):
    (lab.home / "out.gguf").write_text("what was there before")
    return lab.command("convert", lab.tiny / "qwen35moe", lab.home / "out.gguf", "--threads", 1)


def pull(lab):
    hub = lab.stack.enter_context(Hub({path.name: path.read_bytes() for path in (lab.tiny / "llama").iterdir()}))
    return lab.command("pull", REPO, env=hub.environment, spare="/blobs/|/.locks/")


def tune(lab):
    words = "tune", "--model", lab.tiny / "qwen2", "--drafter", "none", *PLAIN, "--context", 128, "--json"
    lab.prepare(*words, "--cache-dir", lab.home)

    def outline(output):
        return {name: sorted(result["conditions"]) for name, result in json.loads(output)["results"].items()}

    return lab.command(*words, "--cache-dir", lab.home, read=outline, varying="^tuning/")


def write_reranker(folder):
    config = sizes(1, 32, 2, 2, model_type="bert", intermediate_size=32, type_vocab_size=2, id2label={"0": ""})
    config |= {"hidden_act": "gelu", "max_position_embeddings": 128}
    weights = Weights(config, seed=0)
    for table, n_rows in ("word", N_VOCAB), ("position", 128), ("token_type", 2):
        weights.linear(f"bert.embeddings.{table}_embeddings", n_rows, 32)
    layer = [f"attention.self.{name}" for name in ("query", "key", "value")] + ["intermediate.dense"]
    layer += [f"{part}output.{name}" for part in ("attention.", "") for name in ("dense", "LayerNorm")]
    for name in ["embeddings.LayerNorm", "pooler.dense", *(f"encoder.layer.0.{name}" for name in layer)]:
        weights.normal(f"bert.{name}.weight", 32 if "Norm" in name else (32, 32), 0.5)
        weights.normal(f"bert.{name}.bias", 32, 0.1)
    weights.linear("classifier", 1, 32, bias=True)
    write_head(folder, config, weights, "F32")
    pieces = ["[UNK]", "[CLS]", "[SEP]", *(start + c for start in ("", "##") for c in string.ascii_lowercase)]
    model = {"continuing_subword_prefix": "##", "unk_token": "[UNK]", "vocab": {p: i for i, p in enumerate(pieces)}}
    write_json(folder / "tokenizer.json", {"model": model, "normalizer": {"type": "BertNormalizer"}})
    return folder


def compress(lab):
    """The first time with this drafter, so with the search for its heads."""
    (lab.home / "notes.md").write_text(DOCUMENT)
    (lab.home / "trace").write_text('{"version": 1}\n')
    files = "--file", lab.home / "notes.md", "--trace", lab.home / "trace", "--html", lab.home / "kept.html"
    models = "--drafter", lab.tiny / "qwen2", "--reranker", write_reranker(lab.folder / "reranker")
    models += "--multilingual-reranker", "none"
    return lab.command(
        "compress", *models, "--threads", 1, "--cache-dir", lab.home, *files, QUESTION, outputs="^(trace|kept.html)$"
    )


def ask_compressed(lab):
    (lab.home / "notes.md").write_text(DOCUMENT * 2)
    flags = "--drafter", lab.tiny / "qwen2", "--compress", "on", "--file", lab.home / "notes.md", "--context", 2048
    lab.prepare(*(words := asking(lab, lab.tiny / "llama", *flags, QUESTION)))
    return lab.command(*words, read=answer)


def serving(lab, flags, body):
    """A function that starts a server, asks it once and stops it."""

    def run(start, folder):
        with open(log_file := lab.folder / "log", "wb") as log:
            words = (
                "serve",
                "--ignore-self-test",
                "--port",
                0,
                "--drafter",
                "none",
                *PLAIN,
                *flags,
                "--cache-dir",
                folder,
            )
            process = start(*words, stdout=log, stderr=log)
        try:
            if not (server := await_ready(process, log_file)):
                return Outcome(process.wait(), None, log_file.read_text(errors="replace"))
            reply = ask(server, "/v1/chat/completions", body | {"temperature": 0, "max_tokens": 3})
            return Outcome(
                stop(process), without_cached(reply.result), server.log + reply.log, broke_off=not reply.status
            )
        finally:
            process.kill()

    return run


def serve_with_disk(lab):
    """Restores a compressed conversation from the disk, answers its next turn, and saves that."""
    flags = "--model", lab.tiny / "qwen35moe", "--context", 2048, "--device", "cpu"
    turn = [{"role": "assistant", "content": "In 1807."}, {"role": "user", "content": "And ledger 11?"}]

    def start(*arguments, **streams):
        return subprocess.Popen([lab.build / "riffle", *map(str, arguments)], **streams)

    serving(lab, flags, LONG_CHAT)(start, lab.home)
    assert all(any(lab.home.glob(f"prompts/{kind}/*")) for kind in ("pages", "states", "conversations"))
    body = LONG_CHAT | {"messages": LONG_CHAT["messages"] + turn}
    return lab.process(serving(lab, flags, body), varying="^prompts/states/", outputs="^prompts/conversations/")


# Each API is asked twice: for a stream with tools, and for a whole reply that follows a schema.
SCHEMA = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "pattern": "^[ab]{2}$"},
        "n": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"$ref": "#/$defs/none"}]},
        "tags": {"type": "array", "items": {"enum": ["x", "y"]}, "maxItems": 1},
    },
    "required": ["word", "n", "tags"],
    "additionalProperties": False,
    "$defs": {"none": {"type": "null"}},
}
FUNCTION = {"name": "look", "description": "Finds a word.", "parameters": SCHEMA}
GREEDY = {"temperature": 0, "max_tokens": 60}
CHAT_HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Find it."}]},
    {"role": "assistant", "tool_calls": [{"id": "c1", "function": {"name": "look", "arguments": '{"n": 1}'}}]},
    {"role": "tool", "tool_call_id": "c1", "content": "Not there."},
]
RESPONSES_HISTORY = [
    {"role": "user", "content": [{"type": "input_text", "text": "Find it."}]},
    {"type": "function_call", "call_id": "c1", "name": "look", "arguments": '{"n": 1}'},
    {"type": "function_call_output", "call_id": "c1", "output": "Not there."},
]
MESSAGES_HISTORY = [
    {"role": "user", "content": "Find it."},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "look", "input": {"n": 1}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Not there."}]},
]
HELLO = [{"role": "user", "content": "Count."}]
FORMAT = {"type": "json_schema", "name": "count", "schema": SCHEMA}
REQUESTS = {
    "chat_tools": (
        "/v1/chat/completions",
        {"messages": CHAT_HISTORY, "tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"}
        | {"parallel_tool_calls": False, "stream": True, "stream_options": {"include_usage": True}},
    ),
    "chat_schema": (
        "/v1/chat/completions",
        {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": FORMAT}}
        | {"logprobs": True, "top_logprobs": 2},
    ),
    "responses_tools": (
        "/v1/responses",
        {"input": RESPONSES_HISTORY, "tools": [{"type": "function"} | FUNCTION], "tool_choice": "required"}
        | {"parallel_tool_calls": False, "stream": True, "max_output_tokens": 60},
    ),
    "responses_schema": ("/v1/responses", {"input": "Count.", "text": {"format": FORMAT}, "max_output_tokens": 60}),
    "messages_tools": (
        "/v1/messages",
        {"messages": MESSAGES_HISTORY, "system": "Be brief.", "tools": [{"name": "look", "input_schema": SCHEMA}]}
        | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}, "stream": True},
    ),
    "messages_schema": (
        "/v1/messages",
        {"messages": HELLO, "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    ),
    "completions": (
        "/v1/completions",
        {"prompt": "It was", "echo": True, "logprobs": 1, "stop": ["zz"], "logit_bias": {"70": 2}, "max_tokens": 5}
        | {"temperature": 0.8, "top_p": 0.9, "seed": 1, "presence_penalty": 0.5},
    ),
}
LONG_CHAT = {"messages": [{"role": "user", "content": f"{NOTES * 3}\n\n{QUESTION}"}], "riffle": {"compress": "on"}}
OTHER_REQUESTS = {
    "compress_route": ("/v1/compress", {"document": DOCUMENT, "question": QUESTION, "keep": 0.3, "trace": True}),
    "tokenize": ("/tokenize", {"content": "It was café", "with_pieces": True}),
    "models": ("/v1/models", None),
    "props": ("/props", None),
}
UPSTREAM_REQUESTS = {
    "upstream_relayed": ("/v1/chat/completions", LONG_CHAT | {"stream": True}),
    "upstream_whole": ("/v1/chat/completions", {"messages": HELLO}),
    "upstream_messages": REQUESTS["messages_tools"],
    "upstream_responses": REQUESTS["responses_schema"],
}


def locally(path, body):
    def set_up(lab):
        flags = "--model", lab.tiny / "qwen2", "--drafter", "none", *PLAIN, "--context", 2048, "--cache-disk", 0
        return lab.request([*flags, "--cache-dir", lab.home], path, body, without_cached)

    return set_up


def echo(call):
    """Replies with a hash of what it was sent, so that a spoilt request shows in the reply."""
    text, usage = f"{zlib.crc32(call.raw):x}", {"prompt_tokens": count_tokens(call.body), "completion_tokens": 1}
    if call.body.get("stream"):
        call.stream(chunk({"role": "assistant", "content": text}), chunk(finish="stop", usage=usage), "[DONE]")
    else:
        call.send(whole({"content": text}, usage=usage))


def through_upstream(path, body):
    def set_up(lab):
        upstream = lab.stack.enter_context(Upstream())
        upstream.baseline = echo
        flags = "--upstream", upstream.url, "--drafter", "none", *PLAIN, "--cache-dir", lab.home
        return lab.request(flags, path, GREEDY | body, without_counts)

    return set_up


def start_upstream(lab):
    upstream = lab.stack.enter_context(Upstream({"/v1/models": {"data": [{"id": "big", "max_model_len": 4096}]}}))
    return lab.process(
        serving(lab, ["--upstream", upstream.url], LONG_CHAT), varying="^tuning/", outputs="^prompts/conversations/"
    )


# A point is tried only on the first path that passes it, so the cheap paths come first.
PATHS = (
    {name: locally(path, GREEDY | body) for name, (path, body) in REQUESTS.items()}
    | {name: locally(*request) for name, request in OTHER_REQUESTS.items()}
    | {name: through_upstream(*request) for name, request in UPSTREAM_REQUESTS.items()}
    | {f.__name__: f for f in (convert, pull, load_gguf, load_folder, ask_compressed, compress, tune)}
    | {f.__name__: f for f in (serve_with_disk, start_upstream, ask_about_images)}
)
