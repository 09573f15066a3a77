"""Requests, replies and the loopback server that carries them."""

from __future__ import annotations

import base64
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

Json = dict[str, Any]
TOKEN_PREFIX = "a+&"  # It does not survive a client that forgets to encode the token.


@dataclass
class Request:
    method: str
    path: str
    query: dict[str, str]
    headers: Message
    raw: bytes
    at: float = field(default_factory=time.time)
    call: str = "unknown"
    parts: dict[str, str] = field(default_factory=dict)  # The path's variables.
    fault: Json = field(default_factory=dict)

    @property
    def bearer(self) -> str | None:
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        return token if scheme.lower() == "bearer" else None


class Reply(Exception):
    """An answer, returned or raised. A body that is a string is sent as plain text."""

    def __init__(self, status: int, body: Any, headers: dict[str, str] | None = None) -> None:
        self.status = status
        is_text = isinstance(body, str)
        self.data = (body if is_text else json.dumps(body)).encode()
        kind = "text/plain" if is_text else "application/json"
        self.headers = {"Content-Type": kind, **(headers or {})}


def page_token(place: object) -> str:
    return TOKEN_PREFIX + base64.b64encode(json.dumps(place).encode()).decode()


def read_page_token(token: str) -> Any:
    """What `page_token` was given, or None if this is no token."""
    try:
        return json.loads(base64.b64decode(token.split(TOKEN_PREFIX)[1]))
    except (IndexError, ValueError):
        return None


class Server(ThreadingTCPServer):
    """Passes each request to `answer`, and drops the connection if that gives None."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, answer: Callable[[Request], Reply | None]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.address = f"127.0.0.1:{self.server_address[1]}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        with suppress(ConnectionError):  # Tests kill their clients.
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """The ledger is the log."""

    def respond(self) -> None:
        url = urlsplit(self.path)
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        reply = self.server.answer(
            Request(self.command, unquote(url.path), query, self.headers, raw)
        )
        if reply is None:
            self.close_connection = True
            return
        self.send_response(reply.status)
        for name, value in {**reply.headers, "Content-Length": len(reply.data)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(reply.data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond
