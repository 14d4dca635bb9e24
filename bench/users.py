#!/usr/bin/env python3
"""Measures a running server: several users against one, and what enforcing a schema costs.

    riffle serve --model MODEL --parallel 8 &
    bench/users.py http://127.0.0.1:8080

Every prompt is read once before anything is timed, so the figures are those of decoding. The exit status is 1 if any
user's text differed from the text that they got alone.
"""

import argparse
import json
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

TOPICS = ("a ferry", "an old mill", "bees", "a lighthouse", "the tide", "a night train", "an orchard", "a glacier")
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "role": {"enum": ["pilot", "miller", "keeper"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Reply:
    text: str
    n_tokens: int
    decode_tok_s: float


@dataclass(frozen=True)
class Client:
    url: str
    n_tokens: int

    def ask(self, prompt: str, **fields: Any) -> Reply:
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": self.n_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "riffle": {"speculate": "off"},
        }
        payload = json.dumps(body | fields).encode()
        with urllib.request.urlopen(self.url.rstrip("/") + "/v1/chat/completions", payload) as response:
            reply = json.load(response)
        message = reply["choices"][0]["message"]
        text = message.get("reasoning_content", "") + message["content"]
        return Reply(text, reply["usage"]["completion_tokens"], reply["timings"]["predicted_per_second"])

    def serve_users(self, prompts: list[str], at_once: int) -> tuple[list[str], float]:
        """The texts, and the total tokens a second by the clock."""
        started = time.perf_counter()
        with ThreadPoolExecutor(at_once) as pool:
            replies = list(pool.map(self.ask, prompts))
        elapsed = time.perf_counter() - started
        return [reply.text for reply in replies], sum(reply.n_tokens for reply in replies) / elapsed


def measure_users(client: Client, n_users: int, n_repeats: int) -> dict[str, float]:
    prompts = [f"Story {user + 1}: tell me about {TOPICS[user % len(TOPICS)]}." for user in range(n_users)]
    for prompt in prompts:
        client.ask(prompt, max_tokens=1)
    texts_alone, rate_alone = client.serve_users(prompts, 1)
    runs = [client.serve_users(prompts, n_users) for _ in range(n_repeats)]
    rate_together = statistics.median(rate for _, rate in runs)
    return {
        "users": n_users,
        "alone_tok_s": rate_alone,
        "together_tok_s": rate_together,
        "speedup": rate_together / rate_alone,
        "same_texts": sum(all(texts[user] == texts_alone[user] for texts, _ in runs) for user in range(n_users)),
    }


def measure_schema(client: Client, n_repeats: int) -> dict[str, float]:
    """The list must be longer than the reply, so that both kinds of run decode the same number of tokens."""
    prompt = "List people in JSON, each with a name, an age and a role."
    schema = {"type": "array", "items": PERSON, "minItems": client.n_tokens // 8 + 1}
    enforced = {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}
    free, bound = [], []
    for _ in range(n_repeats):
        free.append(client.ask(prompt, reasoning_effort="none").decode_tok_s)
        bound.append(client.ask(prompt, reasoning_effort="none", response_format=enforced).decode_tok_s)
    free_rate, bound_rate = statistics.median(free), statistics.median(bound)
    return {
        "free_tok_s": free_rate,
        "schema_tok_s": bound_rate,
        "schema_cost_percent": 100 * (1 - bound_rate / free_rate),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server's root")
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128, help="in each reply")
    parser.add_argument("--repeats", type=int, default=3, help="runs that a median is taken of")
    arguments = parser.parse_args()

    client = Client(arguments.url, arguments.tokens)
    try:
        figures = measure_users(client, arguments.users, arguments.repeats) | measure_schema(client, arguments.repeats)
    except OSError as error:
        sys.exit(f"{arguments.url}: {error}; is `riffle serve` ready there, without an API key?")
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))
    return int(figures["same_texts"] != arguments.users)


if __name__ == "__main__":
    sys.exit(main())
