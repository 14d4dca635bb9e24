"""The jobs of growth.py. Each is a function of `k`, which multiplies the size that its name gives."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from image_tools import in_base64, message, raw_png
from pdfs import pdf

KB, MB = 10**3, 10**6
Json = dict[str, Any]


@dataclass
class Request:
    """To a server of one of the tests' tiny models, which cost little beside what is measured."""

    route: str
    body: Json | bytes
    flags: tuple[Any, ...] = ()
    model: str | None = "qwen35"  # None is a mock upstream
    upstream_deltas: list[Json] = field(default_factory=list)  # what that streams, if not its usual short reply


@dataclass
class Text:
    """To tests/drivers/text_driver.c, which has the tokenizers, the reply parser and the grammars, but no model."""

    request: Json
    tokenizer: str = "smollm"


@dataclass
class Command:
    """Runs in a folder that has `files`, where None is a tiny model. `serve` is measured until it is ready."""

    words: list[Any]
    files: dict[str, str | None] = field(default_factory=dict)
    hub_answers: list[Any] = field(default_factory=list)
    exit_status: int = 0


Jobs = dict[str, Callable[[int], Request | Text | Command]]


def repeated(line: str, n_bytes: int) -> str:
    return "".join(line.format(i=i, word=word(i)) for i in range(n_bytes // len(line)))


def word(i: int) -> str:
    return "".join("bcdfghklmn"[int(digit)] + "a" for digit in str(i))


def prose(n_bytes: int) -> str:
    line = "The mill number {i} stood beside the ferry for many years. Nobody knew why it had been built there.\n\n"
    return repeated(line, n_bytes)


def user(content: Any) -> list[Json]:
    return [{"role": "user", "content": content}]


def turns(n: int, text: str = "Line {i} of the talk.") -> list[Json]:
    return [{"role": ("user", "assistant")[i % 2], "content": text.format(i=i)} for i in range(n - 1)]


def count(messages: list[Json], model: str = "qwen35", **fields: Any) -> Request:
    return Request("/v1/chat/completions/input_tokens", {"messages": messages} | fields, model=model)


def chat(messages: list[Json] | None = None, **fields: Any) -> Request:
    return Request("/v1/chat/completions", {"messages": messages or user("Hello."), "max_tokens": 1} | fields)


def complete(**fields: Any) -> Request:
    return Request("/completion", {"prompt": "Hello.", "n_predict": 1} | fields)


def tools(n: int, n_parameters: int = 2) -> list[Json]:
    parameters = {"type": "object", "properties": {word(i): {"type": "string"} for i in range(n_parameters)}}
    return [{"type": "function", "function": {"name": f"f{i}", "parameters": parameters}} for i in range(n)]


# With this template, a long history needs no context.
FIRST_MESSAGE_ONLY = "--chat-template", "{% for m in messages[:1] %}{{ m.content }}{% endfor %}"


def ollama_calls(n: int) -> Request:
    calls = {"role": "assistant", "tool_calls": [{"function": {"name": "f0"}}] * n}
    messages = [*user("Go."), calls, *[{"role": "tool"}] * n]
    body = {"messages": messages, "stream": False, "options": {"num_predict": 1}}
    return Request("/api/chat", body, FIRST_MESSAGE_ONLY)


def ollama_context(text: str) -> Request:
    """In the form that src/server/parse/ollama_context.c gives it."""
    spelled = json.dumps([*user("Go."), {"role": "assistant", "content": text}]).encode()
    context = [int.from_bytes(spelled[i : i + 3].ljust(3), "big") for i in range(0, len(spelled), 3)]
    body = {"prompt": "More.", "context": context, "stream": False, "options": {"num_predict": 1}}
    return Request("/api/generate", body, FIRST_MESSAGE_ONLY)


TOOL_TURN: list[Json] = [
    {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f0", "arguments": '{"ba": "x"}'}}]},
    {"role": "tool", "tool_call_id": "c", "content": "Done."},
]
REQUESTS: Jobs = {
    "counting the tokens of 1 MB of prose": lambda k: count(user(prose(k * MB))),
    "the same, sent as UTF-16": lambda k: Request(
        "/v1/messages/count_tokens", json.dumps({"messages": user(prose(k * MB))}).encode("utf-16")
    ),
    "10,000 messages": lambda k: count(turns(k * 10_000)),
    "a message of 10,000 parts": lambda k: count(user([{"type": "text", "text": "Word."}] * k * 10_000)),
    "3,000 calls and results": lambda k: count(user("Go.") + TOOL_TURN * k * 3000, tools=tools(1)),
    "2,000 tools": lambda k: count(user("Go."), tools=tools(k * 2000)),
    "a tool of 10,000 parameters": lambda k: count(user("Go."), tools=tools(1, k * 10_000)),
    "6,000 calls and results in Ollama's API": lambda k: ollama_calls(k * 6000),
    "a list of 100,000 tokens to detokenise": lambda k: Request("/detokenize", {"tokens": [70] * k * 100_000}),
    "100,000 unknown fields": lambda k: complete(**{f"x{i}": 0 for i in range(k * 100_000)}),
    "50,000 empty words in logit_bias": lambda k: complete(logit_bias=[["", 1]] * k * 50_000),
    "DRY with 256 breakers after 200 tokens": lambda k: complete(
        prompt=[i % 400 for i in range(k * 200)],
        n_predict=40,
        dry_multiplier=1,
        dry_allowed_length=0,
        dry_sequence_breakers=[word(i) for i in range(256)],
    ),
    "an Ollama context of 90 KB": lambda k: ollama_context(prose(k * 90 * KB)),
    "12 replies": lambda k: chat(n=k * 12, max_tokens=8),
    "12 prompts in one request": lambda k: complete(prompt=[[70] * 200 + [i] for i in range(k * 12)]),
}


def blank_png(side: int) -> bytes:
    return bytes(raw_png(side, side, 8, 0, bytes((side + 1) * side)))


def with_pdf(*pages: list[Any]) -> list[Json]:
    return user([{"type": "file", "file": {"file_data": in_base64(pdf(*pages))}}])


def look_at(*images: bytes) -> Request:
    body = {"messages": [message("user", *images, "What is this?")], "max_tokens": 1}
    return Request("/v1/chat/completions", body, ("--image-max-tokens", 4), "qwen35-vision")


PAGE = [("The mill stood beside the ferry for years.", "Nobody knew why it had been built there.")] * 50
ATTACHMENTS: Jobs = {
    "counting the tokens of 400 images": lambda k: count(
        [message("user", *[blank_png(64)] * k * 400)], "qwen35-vision"
    ),
    "compressing 300 KB of prose around 12 images": lambda k: Request(
        "/v1/chat/completions",
        {"messages": [message("user", *[prose(25 * KB), blank_png(64)] * k * 12, "Where is mill 7?")], "max_tokens": 1}
        | {"riffle": {"compress": "on"}},
        ("--image-max-tokens", 4, "--context", 4096),
        "qwen35-vision",
    ),
    "reading 12 images": lambda k: look_at(*(blank_png(64 + i) for i in range(k * 12))),
    "an image of 6 megapixels": lambda k: look_at(blank_png(int((k * 6e6) ** 0.5))),
    "an image file of 2 MB": lambda k: look_at(blank_png(64) + bytes(k * 2 * MB)),
    "a PDF of 50 pages in two columns": lambda k: count(with_pdf(*[PAGE] * k * 50)),
    "a PDF of 500 empty pages": lambda k: count(with_pdf(PAGE, *[[]] * k * 500)),
    "4 PDFs": lambda k: count(with_pdf(PAGE) * k * 4),
}

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKERS = {
    "WordPiece": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "Unigram": "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1",
}


def embed(inputs: Any) -> Request:
    return Request("/v1/embeddings", {"input": inputs, "truncate": True}, ("--embedding-model", MINILM))


def rerank(query: str, documents: list[str], tokenizer: str = "WordPiece") -> Request:
    flags = "--reranker", RERANKERS[tokenizer], "--multilingual-reranker", "none"
    return Request("/v1/rerank", {"query": query, "documents": documents}, flags)


RETRIEVAL: Jobs = {
    "embedding 100 words": lambda k: embed([word(i % 10) for i in range(k * 100)]),
    "embedding 1 MB, truncated": lambda k: embed(prose(k * MB)),
    "reranking 50 words": lambda k: rerank("Which?", ["mill"] * k * 50),
    "reranking for a query of 1 MB": lambda k: rerank(prose(k * MB), ["mill"]),
}

# Each is repeated to 100,000 characters, after an "a".
RUNS = {
    "one word": "a",
    "capitals": "A",
    "spaces": " ",
    "spaces and line ends": " \n",
    "digits": "7",
    "combining marks": "\u0307\u0323",
    "Chinese": "你",
    "the starts of special tokens": "<|im_star",
}


def tokenising(tokenizer: str, unit: str) -> Callable[[int], Request | Text]:
    def job(k: int) -> Request | Text:
        text = "a" + unit * (k * 100 * KB // len(unit))
        if tokenizer in RERANKERS:
            return rerank("Which?", [text], tokenizer)
        return Text({"do": "tokenize", "text": text}, tokenizer)

    return job


TOKENIZERS: Jobs = {
    f"{name}, 100,000 characters, in {tokenizer}": tokenising(tokenizer, unit)
    for tokenizer in ("smollm", "qwen35", "gpt-4o", "SentencePiece", *RERANKERS)
    for name, unit in RUNS.items()
}


BY_WORDS = "compress", "--drafter", "none", "--reranker", "none"


def compress(document: str, question: str = "Where is mill 7?") -> Request:
    return Request("/v1/compress", {"document": document, "question": question})


def compress_file(document: str) -> Command:
    """A command tokenises nothing, so that less hides the cost of scoring."""
    return Command([*BY_WORDS, "--file", "text", "Where is mill 7?"], {"text": document})


def ask(document: str, question: str, **options: Any) -> Request:
    """The text does not fit the context, so it is planned as well as scored. An upstream takes any notes on it."""
    body = {"messages": user(f"{document}\n\n{question}"), "max_tokens": 1, "riffle": options}
    return Request("/v1/chat/completions", body, ("--context", 4096), "qwen35" if options else None)


def unlike_lines(n_bytes: int) -> str:
    rng = random.Random(0)
    lines = (" ".join(word(rng.randrange(10**4)) for _ in range(5)) for _ in range(n_bytes // 60))
    return "".join(f"09:00:00 INFO {line}\n" for line in lines)


def ask_on(document: str, question: str = "Where is mill 7?") -> Request:
    return ask(document, question, compress="on")


LOG = "09:00:00 INFO job {i} finished in 12 ms\n"
WHY = "Why did the job fail?"
DOCUMENTS: Jobs = {
    "compressing 300 KB of prose, by words alone": lambda k: compress(prose(k * 300 * KB)),
    "one line of 300 KB": lambda k: compress("the mill " * (k * 300 * KB // 9)),
    "300,000 brackets": lambda k: compress("[" * k * 300 * KB),
    "300 KB of JSON values on one line": lambda k: compress('{"a":1} ' * (k * 300 * KB // 8)),
    "300 KB of one-letter lines": lambda k: compress("a\n" * (k * 150 * KB)),
    "a table of 300 KB": lambda k: compress("name,mill,size\n" + repeated("{word},{i},12\n", k * 200 * KB)),
    "a table of 9,000 columns": lambda k: compress_file(("|" + repeated(" {word} |", k * 81 * KB) + "\n") * 10),
    "a heading of 100 KB over 1 MB": lambda k: compress_file(f"# {'mill ' * k * 20 * KB}\n\n{prose(k * MB)}"),
    "a signature of 100 KB over 1 MB": lambda k: compress_file(
        f"def mill({'a, ' * k * 33 * KB}b):\n" + repeated("    x{i} = grind({i})\n", k * MB)
    ),
    "300 KB of JSON records": lambda k: compress(repeated('{{"mill": {i}, "owner": "{word}"}}\n', k * 300 * KB)),
    "300 KB of records that all have the key": lambda k: compress(repeated("mill: 7\nowner: {word}\n\n", k * 300 * KB)),
    "300 KB of records that refer to each other": lambda k: compress(
        repeated("id=M-{i} mill={i} next=M-{i}1 owner={word}\n", k * 300 * KB), "Who owns M-7?"
    ),
    "300 KB of numbered sections": lambda k: compress(
        repeated("## 7.{i} Mill {word}\n\nSee section 7.\n\n", k * 300 * KB), "What does section 7 say of the mill?"
    ),
    "a list of 300 KB": lambda k: compress("The mills:\n" + repeated("- mill 7 of {word}\n", k * 300 * KB)),
    "300 KB of code that uses one name": lambda k: compress(
        repeated("def {word}(x):\n    return grind_corn(x)\n\n", k * 300 * KB), "Who calls `grind_corn`?"
    ),
    "300 KB of prose, and a question of 30 KB": lambda k: compress(
        prose(k * 300 * KB), repeated('Is "mill {word}" in section {i}? ', k * 30 * KB)
    ),
    "a chat about 300 KB of prose": lambda k: ask_on(prose(k * 300 * KB)),
    "the same, with a question in each paragraph": lambda k: ask_on(
        repeated("Where is {word}? It stands beside the ferry, and has stood there for many years.\n\n", k * 300 * KB)
    ),
    "the same, with a pin that is not in it": lambda k: ask(
        "a " * k * 150 * KB, "Where is mill 7?", compress="on", pins=["a " * k * 15 * KB + "b"]
    ),
    "the same, read in pieces": lambda k: ask(prose(k * 300 * KB), "Summarise the whole text."),
    "a chat of 4,000 turns that does not fit": lambda k: chat(
        turns(k * 4000, "Is mill {i} the one beside the ferry? Nobody knew."), riffle={"compress": "on"}
    ),
    "a chat of 100 pastes": lambda k: chat(turns(k * 100, prose(3 * KB) + "Where is {i}?"), riffle={"compress": "on"}),
    "a log of 300 KB": lambda k: ask(repeated(LOG, k * 300 * KB), WHY),
    "the same, all errors with traces": lambda k: ask(
        repeated("09:00:00 ERROR job {i} failed\n    at mill.grind(mill.java:{i})\n", k * 300 * KB), WHY
    ),
    "the same, half of it unlike any other line": lambda k: ask(
        repeated(LOG, k * 200 * KB) + unlike_lines(k * 100 * KB), WHY
    ),
    "the same, with 1,000 templates": lambda k: ask(repeated("09:00:00 {word} is up\n", k * 22 * KB) * 12, WHY),
}


def parse(reply: str, calls: str = "hermes", reasoning: str = "think", **rules: Any) -> Text:
    request = {"do": "parse", "bytes": list(reply.encode()), "max_piece": 64, "calls": calls, "tools": tools(1)}
    return Text(request | {"reasoning": "possible", "reasoning_format": reasoning} | rules)


def match(reply: str, **rules: Any) -> Text:
    return Text({"do": "constrain", "calls": "hermes", "texts": [reply]} | rules)


CALL = '<tool_call>\n{"name": "f0", "arguments": {"ba": "%s"}}\n</tool_call>\n'
XML_CALL = "<tool_call>\n<function=f0>\n%s</function>\n</tool_call>"
HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
N = 100 * KB
STREAMED: dict[str, Json] = {
    "/v1/chat/completions": {"messages": user("Go.")},
    "/v1/messages": {"messages": user("Go."), "max_tokens": MB},
    "/v1/responses": {"input": "Go."},
    "/api/chat": {"messages": user("Go.")},
}


def streaming(route: str) -> Callable[[int], Request]:
    def job(k: int) -> Request:
        call = {"tool_calls": [{"index": 0, "id": "c", "function": {"name": "f0", "arguments": '{"ba": "'}}]}
        more, end = ({"tool_calls": [{"index": 0, "function": {"arguments": text}}]} for text in ("word ", '"}'))
        deltas: list[Json] = [{"reasoning_content": "word "}, {"content": "word "}] * k * 2000
        deltas += [call, *[more] * k * 2000, end]
        return Request(route, STREAMED[route] | {"stream": True}, model=None, upstream_deltas=deltas)

    return job


REPLIES: Jobs = {
    **{f"streaming 6,000 pieces through {route}": streaming(route) for route in STREAMED},
    "100 KB of text": lambda k: parse(prose(k * N)),
    "10 KB of line ends": lambda k: parse("a" + "\n" * k * 10 * KB),
    "100 KB of unfinished tags": lambda k: parse('<tool_call> {"name' * (k * N // 18)),
    "1,400 calls": lambda k: parse(CALL % "x" * k * 1400),
    "1,400 calls in reasoning": lambda k: parse("<think>" + CALL % "x" * k * 1400),
    "1,400 calls in code spans": lambda k: parse(f"`{CALL % 'x'}` " * k * 1400),
    "an argument of 100 KB": lambda k: parse(CALL % ("x" * k * N)),
    "the same in XML": lambda k: parse(XML_CALL % f"<parameter=ba>\n{'x' * k * N}\n</parameter>\n", "qwen-xml"),
    "the same in Gemma's format": lambda k: parse(
        f'<|tool_call>call:f0{{ba:<|"|>{"x" * k * N}<|"|>}}<tool_call|>', "gemma", "gemma"
    ),
    "3,000 XML parameters": lambda k: parse(
        XML_CALL % repeated("<parameter={word}>\nx\n</parameter>\n", k * N), "qwen-xml", tools=tools(1, k * 3000)
    ),
    "1,700 of gpt-oss's messages": lambda k: parse(HARMONY * k * 1700, "harmony", "harmony"),
    "10 KB that nearly match a stop string": lambda k: parse(
        ("a" * k * 10 * KB + "c") * 10, stops=["a" * k * 10 * KB + str(i) for i in range(8)]
    ),
    "a grammar of 3,000 rules": lambda k: match(
        "a" * k * 3000,
        gbnf="root ::= r0\n" + "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(k * 3000)) + f'r{k * 3000} ::= ""',
    ),
    "a choice of 6,000 words": lambda k: match(
        "ba", gbnf="root ::= " + "|".join(f'"{word(i)}"' for i in range(k * 6000))
    ),
    "10 KB under a grammar that counts": lambda k: match("a" * k * 10 * KB, gbnf='root ::= "a"{1,1000000}'),
    "10 KB under an ambiguous grammar": lambda k: match("ab " * k * 3333, gbnf='root ::= (w " "?)*\nw ::= [a-z]+'),
    "brackets 5,000 deep under a grammar": lambda k: match(
        "(" * k * 5000 + ")" * k * 5000, gbnf='root ::= "(" root? ")"'
    ),
    "2,000 unique items under a schema": lambda k: match(
        json.dumps(list(range(k * 2000))), schema={"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    ),
    "a required call to one of 100 tools": lambda k: match(CALL.strip() % "x", tools=tools(k * 100), must_call=True),
}


def sections(n: int) -> str:
    return "".join(f"[m{i}]\ntemp = 0.5\n" for i in range(n))


def listing(n_files: int) -> list[Any]:
    files = [{"type": "file", "path": f"m-Q{i}.gguf", "oid": "a" * 40, "size": 1} for i in range(n_files)]
    return [{"id": "some/model", "sha": "c" * 40}, files]


COMMANDS: Jobs = {
    "a config file of 9,000 lines": lambda k: Command(
        ["serve", "--model", "m", "--config", "c.ini"], {"m": None, "c.ini": "temp = 0.5\n" * k * 9000}
    ),
    "a config file of 25 sections": lambda k: Command(
        ["serve", "--model", "m", "--config", "c.ini"], {"m": None, "c.ini": sections(k * 25)}
    ),
    "100 API keys": lambda k: Command(
        ["serve", "--model", "m", "--api-key-file", "keys"],
        {"m": None, "keys": "".join(f"key-{i}\n" for i in range(k * 100))},
    ),
    "a folder of 100 models": lambda k: Command(
        ["serve", "--models-dir", "d"], dict.fromkeys(f"d/m{i}" for i in range(k * 100))
    ),
    "the same, with as many sections as are allowed": lambda k: Command(
        ["serve", "--models-dir", "d", "--config", "c.ini"],
        {"c.ini": sections(256), **dict.fromkeys(f"d/m{i}" for i in range(k * 100))},
    ),
    "a folder of 2,000 files": lambda k: Command(
        [*BY_WORDS, "--file", "d", "Where is mill 7?"],
        {f"d/{i}.txt": f"Mill {i} stood here." for i in range(k * 2000)},
    ),
    "a repository of 9,000 files": lambda k: Command(["pull", "some/model"], {}, listing(k * 9000), exit_status=1),
}

GROUPS = {
    "requests": REQUESTS,
    "attachments": ATTACHMENTS,
    "retrieval": RETRIEVAL,
    "tokenizers": TOKENIZERS,
    "documents": DOCUMENTS,
    "replies": REPLIES,
    "commands": COMMANDS,
}
