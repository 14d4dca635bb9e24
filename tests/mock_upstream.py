"""A server that speaks OpenAI's chat API, records what it is sent, and fails when a test says so.

with Upstream() as upstream:
    upstream.script.append(lambda call: call.send({"error": {"message": "busy"}}, 429))
"""

import contextlib
import json
import select
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from serving import serve


def count_tokens(body):
    return sum(len(json.dumps(message.get("content"))) // 4 + 4 for message in body.get("messages", []))


def chunk(delta=None, finish=None, **fields):
    choice = {"index": 0, "delta": delta or {}, "finish_reason": finish}
    return {"id": "up-1", "object": "chat.completion.chunk", "model": "big", "choices": [choice]} | fields


def whole(message=None, finish="stop", **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": "Hello there."} | (message or {})}
    return {"id": "up-1", "object": "chat.completion", "choices": [choice | {"finish_reason": finish}]} | fields


def fail(status, message="no", headers=None, **details):
    return lambda call: call.send({"error": {"message": message} | details}, status, headers)


class Call(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, status=200, content_type="text/event-stream", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Type": content_type} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()

    def send(self, reply, status=200, headers=None):
        self.begin(status, "application/json", headers)
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply, indent=1).encode())

    def write(self, *events):
        for event in events:
            self.wfile.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())

    def stream(self, *events):
        self.begin()
        self.write(*events)

    def answer(self, **fields):
        n_prompt = count_tokens(self.body)
        usage = {"prompt_tokens": n_prompt, "completion_tokens": 2, "total_tokens": n_prompt + 2}
        if not self.body.get("stream"):
            return self.send(whole(usage=usage, **fields))
        self.stream(chunk({"role": "assistant", "content": "Hello"}), chunk({"content": " there."}))
        self.write(chunk(finish="stop", usage=usage, **fields), "[DONE]")

    def await_hang_up(self):
        if select.select([self.connection], [], [], 30)[0]:
            self.server.hung_up.set()

    def do_GET(self):
        self.send(self.server.pages.get(self.path, {}), 200 if self.path in self.server.pages else 404)

    def do_POST(self):
        self.raw = self.rfile.read(int(self.headers["Content-Length"]))
        self.body = None if self.headers.get_content_maintype() == "multipart" else json.loads(self.raw)
        self.server.calls.append(self)
        if self.path in self.server.pages:
            return self.send(self.server.pages[self.path](self.body))
        with contextlib.suppress(ConnectionError):
            (self.server.script.pop(0) if self.server.script else self.server.usual)(self)


class Upstream(ThreadingHTTPServer):
    """`pages` are its other routes: JSON for a GET, and a function of the body for a POST."""

    request_queue_size = 512

    def __init__(self, pages=None, port=0):
        super().__init__(("127.0.0.1", port), Call)
        self.pages, self.calls, self.script, self.usual = pages or {}, [], [], Call.answer
        self.hung_up = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def last(self):
        return self.calls[-1].body

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def dead_url():
    """A port that is ours, on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}/v1"


def front(build, *upstreams, flags=()):
    """riffle in front of mocks or URLs."""
    urls = [getattr(upstream, "url", upstream) for upstream in upstreams]
    return serve(build, "none", *(word for url in urls for word in ("--upstream", url)), *flags)
