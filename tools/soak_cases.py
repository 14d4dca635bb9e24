"""What the soak's clients ask: made-up conversations in every API, and what matters in a reply."""

import base64
import json
import random
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
DASHBOARD = "/dashboard/ask"
VISION_MODEL = "qwen35-vision"
WHOLE: Json = {"riffle": {"compress": "off"}}
THINGS = ["ferry", "mill", "orchard", "glacier", "lantern", "bridge", "harbour", "café", "night train", "lighthouse"]
ACTIONS = ["opens", "closes", "is painted", "is sold", "floods", "is mended", "is counted", "falls silent"]
SCHEMA = {
    "type": "object",
    "properties": {"day": {"type": "integer"}, "place": {"enum": THINGS}, "why": {"type": "string", "maxLength": 12}},
    "required": ["day", "place", "why"],
    "additionalProperties": False,
}

# The fields that two answers to one request must share, at any depth. The rest are ids, times, and counts that
# depend on the cache.
TEXT_FIELDS = {
    "content",
    "text",
    "delta",
    "reasoning_content",
    "thinking",
    "arguments",
    "partial_json",
    "prompt",
    "message",
}
VALUE_FIELDS = {
    "token",
    "tokens",
    "logprob",
    "token_logprobs",
    "input",
    "name",
    "spans",
    "path",
    "code",
    "embedding",
}
FINISH_FIELDS = {"finish_reason", "stop_reason", "completion_tokens", "output_tokens"}


class SoakError(Exception):
    pass


@dataclass(frozen=True)
class Request:
    path: str
    payload: bytes


@dataclass(frozen=True)
class Reply:
    status: int
    documents: list[Any]  # the body's JSON, or that of each event

    def find(self, names: set[str]) -> list[tuple[str, Any]]:
        """Those fields' values that are not empty, at any depth, in order."""

        def walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
            if isinstance(value, dict):
                for key, inner in value.items():
                    yield from walk(key, inner)
            elif isinstance(value, list):
                for inner in value:
                    yield from walk(name, inner)
            elif name in names and value not in (None, ""):
                yield name, value

        return list(walk("", self.documents))

    def comparable_fields(self) -> list[tuple[str, Any]]:
        models = sorted(set(self.find({"model"})))  # heartbeats repeat it
        return [("status", self.status), *models, *self.find(TEXT_FIELDS | VALUE_FIELDS | FINISH_FIELDS)]

    def report(self) -> Json:
        """The `riffle` object, which the dashboard calls `report`; or {}."""
        holders = [each.get("response", each) for each in self.documents]
        reports = [holder[name] for holder in holders for name in ("riffle", "report") if name in holder]
        return reports[-1] if reports else {}

    def has_error(self) -> bool:
        return any(each.get("error") or each.get("type") in ("error", "response.failed") for each in self.documents)

    def text(self) -> str:
        return "".join(str(value) for _, value in self.find({"content", "text", "delta"}))


@dataclass
class Turn:
    request: Request
    right_replies: list[list[tuple[str, Any]]]  # the comparable fields of each
    was_served: bool = False  # by the busy server


def png(rng: random.Random) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    width, height = rng.randrange(20, 130), rng.randrange(20, 130)
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    rows = b"".join(b"\0" + rng.randbytes(width) for _ in range(height))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def image_content(path: str, image: bytes, text: str) -> list[Json]:
    data = base64.b64encode(image).decode()
    url = f"data:image/png;base64,{data}"
    if path == RESPONSES:
        return [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": text}]
    if path == MESSAGES:
        source = {"type": "base64", "media_type": "image/png", "data": data}
        return [{"type": "image", "source": source}, {"type": "text", "text": text}]
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]


def as_request(path: str, body: Json) -> Request:
    return Request(path, json.dumps(body).encode())


class ConversationWriter:
    """Writes the `turns` of one conversation. `ask` sends a request to the reference server."""

    def __init__(
        self, number: int, model: str, rng: random.Random, ask: Callable[[Request], Reply], is_upstream: bool
    ) -> None:
        self.number, self.model, self.rng, self.ask, self.is_upstream = number, model, rng, ask, is_upstream
        self.turns: list[Turn] = []

    def prose(self, n_sentences: int) -> str:
        pick, day = self.rng.choice, self.rng.randrange
        ends = [" ", " ", "\n\n"]
        return "".join(f"The {pick(THINGS)} {pick(ACTIONS)} on day {day(999)}.{pick(ends)}" for _ in range(n_sentences))

    def question(self) -> str:
        return f"On which day is the {self.rng.choice(THINGS)} mended, in book {self.number}?"

    def settings(self) -> Json:
        sampled = {"temperature": 0.9, "seed": self.rng.randrange(1 << 30)}
        sampling: list[Json] = [{"temperature": 0}, sampled, sampled | {"top_p": 0.8, "presence_penalty": 0.5}]
        return self.rng.choice(sampling) | {"stream": self.rng.random() < 0.6, "model": self.model}

    def add_turn(self, request: Request, equivalents: list[Request], is_bad: bool = False) -> Reply:
        """The reference server's reply to any of the `equivalents` is right. Returns the first."""
        replies = [self.ask(each) for each in equivalents]
        for reply in replies:  # or else both servers could agree on an error
            if reply.status >= 500 or (reply.status >= 400) != is_bad or (not is_bad and reply.has_error()):
                raise SoakError(f"a wrong reply from a reference server: {reply}\n{request}")
        self.turns.append(Turn(request, [reply.comparable_fields() for reply in replies]))
        return replies[0]

    def cold(self) -> Json:
        return {"cache_salt": str(self.rng.random())}

    def post(self, path: str, body: Json) -> Reply:
        """The right reply is that of an empty cache, except where compression depends on earlier requests."""
        options, variants = body.get("riffle", {}), list[Json]()
        if "keep" in options:  # a follow-up reuses the selection of the first turn
            variants.append({})
        if "keep" not in options or self.turns:  # unless that has been evicted
            variants.append(self.cold())
        if options.get("compress") == "auto":  # it is served whole once a background prefill has cached it
            variants.append(self.cold() | WHOLE)
        return self.add_turn(as_request(path, body), [as_request(path, body | variant) for variant in variants])

    def converse(self, paths: list[str], opening: str, n_turns: int, fields: Json, image: bytes = b"") -> None:
        path, text = self.rng.choice(paths), opening + self.question()
        messages: list[Json] = [{"role": "user", "content": image_content(path, image, text) if image else text}]
        for _ in range(n_turns):
            n_tokens = self.rng.randrange(1, 32)
            body: Json = {"messages": messages, "max_tokens": n_tokens}
            if path == RESPONSES:
                body = {"input": messages, "max_output_tokens": n_tokens}
            elif path == CHAT:
                body |= {"logprobs": True}
            reply = self.post(path, body | self.settings() | fields)
            messages.append({"role": "assistant", "content": reply.text()[:40].strip() or "Well."})
            messages.append({"role": "user", "content": self.question()})

    def chat(self) -> None:
        opening = self.prose(self.rng.randrange(20))
        self.converse([CHAT, RESPONSES, MESSAGES], opening, self.rng.randrange(1, 4), WHOLE)

    def image_chat(self) -> None:
        self.model = VISION_MODEL
        self.converse([CHAT, RESPONSES, MESSAGES], self.prose(8), self.rng.randrange(1, 3), WHOLE, png(self.rng))

    def background_chat(self) -> None:
        """It fits the context and compression is not forced, so an idle server prefills it whole."""
        image = png(self.rng) if self.model == VISION_MODEL and self.rng.random() < 0.5 else b""
        self.converse([CHAT, MESSAGES], self.prose(38), 2, {"riffle": {"compress": "auto", "keep": 0.2}}, image)

    def embeddings(self) -> None:
        texts = [self.prose(self.rng.randrange(1, 6)) for _ in range(self.rng.randrange(1, 6))]
        self.post("/v1/embeddings", {"input": texts})

    def compressed_chat(self) -> None:
        fields: Json = {"riffle": {"compress": "on", "keep": 0.15}}
        paths = [CHAT, RESPONSES, MESSAGES, DASHBOARD]
        if self.is_upstream:  # how much is kept there follows what was learned of the upstream, so the reply is forced
            fields |= {"logit_bias": {"70": 100}, "logprobs": False}
            paths.remove(DASHBOARD)
        self.converse(paths, self.prose(self.rng.randrange(50, 90)), self.rng.randrange(1, 3), fields)

    def constrained(self) -> None:
        tool = {"type": "function", "function": {"name": "note", "parameters": SCHEMA}}
        formats: list[Json] = [
            {"response_format": {"type": "json_schema", "json_schema": {"name": "note", "schema": SCHEMA}}},
            {"tools": [tool], "tool_choice": "required"},
        ]
        self.converse([CHAT], "", 1, self.rng.choice(formats) | {"max_tokens": 60})

    def completion(self) -> None:
        extras: list[Json] = [{}, {"n": 2}, {"stop": ["e", "th"]}, {"echo": True, "logprobs": 5}]
        prompt = self.prose(self.rng.randrange(1, 6)) * 3  # repeated, so that prompt lookup finds draft tokens
        self.post(COMPLETIONS, {"prompt": prompt, "logprobs": 1} | self.settings() | self.rng.choice(extras))

    def long_reply(self) -> None:
        """It outgrows the pages that it was admitted with, so that some request is preempted."""
        self.post(COMPLETIONS, {"prompt": self.prose(1), "max_tokens": -1, "ignore_eos": True} | self.settings())

    def compress_and_tokenize(self) -> None:
        document = {"document": self.prose(40), "question": self.question(), "keep": 0.2}
        self.post("/v1/compress", document | {"model": self.model})
        if not self.is_upstream:
            self.post("/tokenize", {"content": self.prose(3), "model": self.model})

    def bad_request(self) -> None:
        good: Json = {"messages": [{"role": "user", "content": self.prose(3)}], "max_tokens": 1}
        whole = json.dumps(good).encode()
        payloads = [
            whole[: self.rng.randrange(len(whole))],
            self.rng.randbytes(200),
            b"[" * 5000,
            json.dumps(good | {"messages": 7}).encode(),
            json.dumps(good | {"riffle": {"keep": 2}}).encode(),
        ]
        request = Request(self.rng.choice([CHAT, MESSAGES, RESPONSES, "/v1/none"]), self.rng.choice(payloads))
        self.add_turn(request, [request], is_bad=True)
        if not self.is_upstream:  # whose overflow error quotes an estimate
            request = as_request(COMPLETIONS, {"prompt": self.prose(200), "model": self.model})
            self.add_turn(request, [request], is_bad=True)


Kind = Callable[[ConversationWriter], None]

# A server's conversations go through its kinds in turn.
KINDS: list[Kind] = [
    ConversationWriter.chat,
    ConversationWriter.compressed_chat,
    ConversationWriter.completion,
    ConversationWriter.bad_request,
    ConversationWriter.constrained,
    ConversationWriter.compress_and_tokenize,
    ConversationWriter.chat,
    ConversationWriter.long_reply,
    ConversationWriter.compressed_chat,
    ConversationWriter.completion,
    ConversationWriter.chat,
]
SWAPPING_KINDS: list[Kind] = [ConversationWriter.embeddings, ConversationWriter.image_chat, *KINDS]
PRIVATE_KINDS: list[Kind] = [ConversationWriter.image_chat, ConversationWriter.compressed_chat, ConversationWriter.chat]
