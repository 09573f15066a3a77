"""The port through which an instance is reached, as Docker forwards it. It counts the traffic."""

from __future__ import annotations

import socket
import threading
from contextlib import suppress


class Meter:
    """The bytes that an instance has received and sent."""

    def __init__(self) -> None:
        self.bytes = {"inbound": 0, "outbound": 0}
        self._lock = threading.Lock()

    def add(self, direction: str, count: int) -> None:
        with self._lock:
            self.bytes[direction] += count


class Relay:
    """While sshd is down it accepts connections and closes them, as Docker's proxy does."""

    def __init__(self, host: str, target: tuple[str, int], meter: Meter) -> None:
        self._listener = socket.create_server((host, 0))
        self._target, self._meter = target, meter
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        """The socket stays open, so that no other test's server is given the port."""
        self._target = ("", 0)

    def _accept(self) -> None:
        while True:
            with suppress(ConnectionError):
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, suppress(OSError):
            if not self._target[1]:
                return
            with socket.create_connection(self._target) as server:
                upload = threading.Thread(
                    target=self._copy, args=[client, server, "inbound"], daemon=True
                )
                upload.start()
                self._copy(server, client, "outbound")
                upload.join()

    def _copy(self, source: socket.socket, sink: socket.socket, direction: str) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                self._meter.add(direction, len(data))
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
