"""How the soak's clients behave on the wire: well, slowly, or by hanging up."""

import http.client
import json
import random
import socket
import struct
import time
from collections.abc import Iterator

from soak_cases import Reply, Request, SoakError

CLIENT_STYLES = ["plain", "slow sender", "slow reader"]
HANG_UPS = ["in the headers", "in the body", "at once", "while waiting", "at the first byte", "in the reply"]


class Client:
    """One connection, which is kept open between requests."""

    def __init__(self, port: int, key: str, rng: random.Random) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port)
        self.port, self.headers, self.rng = port, {"Authorization": f"Bearer {key}"}, rng

    def close(self) -> None:
        self.connection.close()

    def open_socket(self) -> socket.socket:
        """With a window so small that the server soon notices a slow reader."""
        raw = socket.socket()
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        raw.connect(("127.0.0.1", self.port))
        return raw

    def trickle(self, payload: bytes) -> Iterator[bytes]:
        step = len(payload) // 8 + 1
        for at in range(0, len(payload), step):
            time.sleep(self.rng.uniform(0, 0.05))
            yield payload[at : at + step]

    def get(self, path: str) -> bytes:
        self.connection.request("GET", path, headers=self.headers)
        response = self.connection.getresponse()
        if response.status != 200:
            raise SoakError(f"{path} answered {response.status}")
        return response.read()

    def ask(self, request: Request, style: str = "plain") -> Reply:
        if style == "slow reader":
            self.connection.close()
            self.connection.sock = self.open_socket()
        payload = self.trickle(request.payload) if style == "slow sender" else request.payload
        self.connection.request("POST", request.path, payload, self.headers)
        response, pieces = self.connection.getresponse(), list[bytes]()
        while piece := response.read1(1 << 16):
            pieces.append(piece)
            if style == "slow reader" and len(pieces) < 10:
                time.sleep(self.rng.uniform(0, 0.1))
        response.close()
        body = b"".join(pieces)
        if "event-stream" not in response.headers["Content-Type"]:
            return Reply(response.status, [json.loads(body)])
        events = [json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: {")]
        return Reply(response.status, events)

    def hang_up(self, request: Request, stage: str) -> None:
        headers = self.headers | {"Host": "localhost", "Content-Length": len(request.payload)}
        head = "\r\n".join([f"POST {request.path} HTTP/1.1", *(f"{name}: {headers[name]}" for name in headers), "", ""])
        whole = head.encode() + request.payload
        cuts = {"in the headers": self.rng.randrange(len(head)), "in the body": len(whole) - len(request.payload) // 2}
        with self.open_socket() as raw:
            raw.sendall(whole[: cuts.get(stage)])
            if stage in ("at the first byte", "in the reply"):
                raw.recv(1)
            if stage in ("while waiting", "in the reply"):
                time.sleep(10 ** self.rng.uniform(-3, -0.7))
            if self.rng.random() < 0.5:  # a reset, as when a program is killed
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
