"""The worker's end of its exchange folder, as docs/worker-protocol.md describes it."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from ._safetensors import Reader

_FIRST_PAUSE = 0.001
_LONGEST_PAUSE = 0.02
_PEEK_PAUSE = 0.1


class Exchange:
    def __init__(self, folder: Path, bell: str | None) -> None:
        self._folder = folder
        self._bell = bell
        self._last_order: dict[str, Any] | None = None
        self._next_peek = 0.0

    @classmethod
    def from_environment(cls) -> Exchange | None:
        """This process's exchange, or None outside schedhost."""
        folder = os.environ.get("SCHEDHOST_EXCHANGE")
        return cls(Path(folder), os.environ.get("SCHEDHOST_BELL")) if folder else None

    def send(self, kind: str, **fields: object) -> None:
        line = json.dumps({"type": kind, **fields}, allow_nan=False) + "\n"
        # Unbuffered, the line is one write, and so does not mix with another process's.
        with self._exit_if_gone(), open(self._folder / "messages", "ab", buffering=0) as file:
            rest = line.encode()
            while rest:
                rest = rest[file.write(rest) :]
        self._ring()

    def next_order(self) -> dict[str, Any]:
        """Waits for an order that differs from the last."""
        pause = _FIRST_PAUSE
        while True:
            with suppress(FileNotFoundError), self._exit_if_gone():
                order: dict[str, Any] = json.loads((self._folder / "order.json").read_bytes())
                if order != self._last_order:
                    self._last_order = order
                    return order
            time.sleep(pause)
            pause = min(pause * 1.1, _LONGEST_PAUSE)

    def has_order_after(self, number: int) -> bool:
        """Whether the host has gone on past a round. It is cheap enough for every step."""
        if time.monotonic() < self._next_peek:
            return False
        with self._exit_if_gone():
            order = json.loads((self._folder / "order.json").read_bytes())
        if order["type"] == "finish" or order.get("round", 0) > number:
            return True
        self._next_peek = time.monotonic() + _PEEK_PAUSE
        return False

    @contextmanager
    def reading(self, name: str) -> Iterator[Reader]:
        with self._exit_if_gone(), open(self._folder / name, "rb") as file:
            yield Reader(file, name)

    @contextmanager
    def writing(self, name: str) -> Iterator[BufferedIOBase]:
        """A file that takes `name` once it is complete."""
        partial = self._folder / f"{name}.partial"
        with self._exit_if_gone():
            with open(partial, "wb") as file:
                yield file
            partial.replace(self._folder / name)

    def _ring(self) -> None:
        if self._bell:
            with suppress(OSError):
                bell = os.open(self._bell, os.O_WRONLY | os.O_NONBLOCK)
                try:
                    os.write(bell, b"\n")
                finally:
                    os.close(bell)

    @contextmanager
    def _exit_if_gone(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if self._folder.is_dir():
                raise
            sys.exit(f"schedhost: the exchange folder {self._folder} is gone; this worker stops")
