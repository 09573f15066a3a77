"""The worker's end of its exchange folder, as docs/worker-protocol.md describes it."""

from __future__ import annotations

import json
import math
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from io import BufferedIOBase, BufferedReader, BufferedWriter, FileIO
from pathlib import Path
from typing import Any

from ._safetensors import Reader

_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.02
_PEEK_PAUSE = 0.1
_BUFFER = 1 << 16  # Small tensors share a system call.

Order = dict[str, Any]


def round_of(order: Order) -> float:
    """Returns a command's round number. The end of the job counts as later than every round."""
    number: float = math.inf if order["type"] == "finish" else order.get("round", 0)
    return number


class Exchange:
    """Sends messages to the host, and reads its commands, which the protocol calls orders."""

    def __init__(self, folder: Path, bell: str | None) -> None:
        self._folder = folder
        self._orders = folder / "orders"
        self._bell = bell
        self._last_order: Order | None = None
        self._newest_order: Order = {}
        self._orders_read = 0
        self._next_peek = 0.0

    @classmethod
    def from_environment(cls) -> Exchange | None:
        """Returns this process's exchange, or None outside schedhost."""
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

    def next_order(self) -> Order:
        """Waits for a command that differs from the last one, and returns it."""
        self._last_order = self.wait_for(lambda order: order != self._last_order)
        return self._last_order

    def wait_for(self, is_wanted: Callable[[Order], bool]) -> Order:
        pause = _FIRST_PAUSE
        while True:
            if (order := self.current_order()) and is_wanted(order):
                return order
            self.doze(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

    def current_order(self) -> Order:
        """Returns the newest command, or an empty dict if there has been none."""
        with suppress(FileNotFoundError), self._exit_if_gone(), FileIO(self._orders) as file:
            file.seek(self._orders_read)
            # The last line may be only half written.
            *lines, rest = file.readall().split(b"\n")
            self._orders_read = file.tell() - len(rest)
            for line in lines:
                with suppress(ValueError):  # It is empty, or a full disk has torn it.
                    self._newest_order = json.loads(line)
        return self._newest_order

    def peek(self) -> Order | None:
        """Returns the newest command, or None if asked too soon, so every step can call this."""
        if time.monotonic() < self._next_peek:
            return None
        self._next_peek = time.monotonic() + _PEEK_PAUSE
        return self.current_order()

    def has_order_after(self, number: int) -> bool:
        """Returns whether `peek` shows that the host has moved past round `number`."""
        if (order := self.peek()) and round_of(order) > number:
            self._next_peek = 0.0
            return True
        return False

    @contextmanager
    def reading(self, name: str) -> Iterator[Reader]:
        with self._exit_if_gone(), BufferedReader(FileIO(self._folder / name), _BUFFER) as file:
            yield Reader(file, name)

    @contextmanager
    def writing(self, name: str, *, reuse: bool = False) -> Iterator[BufferedIOBase]:
        """Opens a temporary file, and renames it to `name` once it is complete.

        With `reuse`, the previous file is overwritten, which is quicker than allocating new blocks.
        """
        partial = self._folder / f"{name}.partial"
        with self._exit_if_gone():
            if reuse:
                with suppress(FileNotFoundError):
                    os.rename(self._folder / name, partial)
            untruncated = FileIO(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o666), "w")
            with BufferedWriter(untruncated, _BUFFER) as file:
                yield file
                file.truncate()
            partial.replace(self._folder / name)

    def doze(self, seconds: float = _LONGEST_PAUSE) -> None:
        """Sleeps for `seconds`, or until the host signals a new command through the wake FIFO."""
        if self._wake is None:
            time.sleep(seconds)
            return
        poll = select.poll()
        poll.register(self._wake, select.POLLIN)
        if poll.poll(seconds * 1000):
            self._wake.read(4096)

    @cached_property
    def _wake(self) -> FileIO | None:
        with suppress(OSError):
            os.mkfifo(self._folder / "wake")
            return FileIO(os.open(self._folder / "wake", os.O_RDWR | os.O_NONBLOCK))
        return None

    def _ring(self) -> None:
        """Notifies the host of a new message, by writing to the host's wake FIFO."""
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
