"""Connects the processes of one worker, such as those that torchrun starts.

The first process, the *main* one, talks to the host. Each of the others has a pair of FIFOs to it.
These have no timeout, and do not depend on how the script has set up `torch.distributed`.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ._error import Error, warn

_WARN_AFTER_SECONDS = 120
_EXIT_WAIT_SECONDS = 30


class ProcessEnded(Error):
    """Another process of this worker has ended."""


class Group(NamedTuple):
    """This process's place among the processes of its worker."""

    rank: int = 0
    size: int = 1

    @classmethod
    def find(cls) -> Group:
        if "LOCAL_WORLD_SIZE" in os.environ and "TORCHELASTIC_RUN_ID" in os.environ:
            return cls(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
        distributed = sys.modules.get("torch.distributed")
        if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
            return cls()
        # The script has started its own processes, or has joined those of other workers.
        # The store is used because a collective would need the script to have chosen its GPU.
        store = distributed.distributed_c10d._get_default_store()
        slot = os.environ["SCHEDHOST_RANK"]
        store.set(f"schedhost/slot/{distributed.get_rank()}", slot)
        ranks = range(distributed.get_world_size())
        ours = [rank for rank in ranks if store.get(f"schedhost/slot/{rank}").decode() == slot]
        return cls(ours.index(distributed.get_rank()), len(ours))

    def connect(self, folder: Path) -> list[Channel]:
        """Waits for the other processes. Returns a channel to each, or else to the main one."""
        ranks = [self.rank] if self.rank else range(1, self.size)
        return [Channel(folder, rank, is_main=not self.rank) for rank in ranks]


def is_first_process() -> bool:
    """Returns whether this is its worker's main process, without waiting for the others."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("LOCAL_RANK", "0") in ("0", "-1")


@contextmanager
def reminder_to_join() -> Iterator[None]:
    """Warns if the processes take long to meet, since one of them may never come."""
    text = "some processes of this worker have not called rounds(); every one must do so"
    reminder = threading.Timer(_WARN_AFTER_SECONDS, warn, [text])
    reminder.daemon = True
    reminder.start()
    try:
        yield
    finally:
        reminder.cancel()
        reminder.join()


@contextmanager
def limited_wait_at_exit() -> Iterator[None]:
    """Raises `ProcessEnded` if the body is still waiting for the other processes after a while.

    Python does not say why a process exits. If it has failed, the others may be waiting for it in
    an all-reduce, and only its exit will free them.
    """

    def give_up(*_: object) -> None:
        raise ProcessEnded(
            "its other processes have not stopped training; call finish() in all of them"
        )

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_EXIT_WAIT_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


class Channel:
    """Carries lines of JSON, and tensors' bytes, between the main process and one other."""

    def __init__(self, folder: Path, rank: int, *, is_main: bool) -> None:
        self._peer = rank if is_main else 0
        down = folder / f"to-rank-{rank}"
        up = folder / f"from-rank-{rank}"
        for fifo in (down, up):
            with suppress(FileExistsError):
                os.mkfifo(fifo)
        # Opening a FIFO waits for its other end, so both sides must open them in the same order.
        if is_main:
            self._output = down.open("wb", buffering=0)
            self._input = up.open("rb")
        else:
            self._input = down.open("rb")
            self._output = up.open("wb", buffering=0)

    def send(self, kind: str, **fields: object) -> None:
        self.send_bytes(memoryview(json.dumps({"type": kind, **fields}).encode() + b"\n"))

    def receive(self) -> dict[str, Any]:
        line = self._input.readline()
        if not line.endswith(b"\n"):
            raise self._ended()
        message: dict[str, Any] = json.loads(line)
        return message

    def send_bytes(self, data: memoryview) -> None:
        try:
            while data:
                data = data[self._output.write(data) :]
        except BrokenPipeError:
            raise self._ended() from None

    def receive_bytes(self, buffer: memoryview) -> None:
        if self._input.readinto(buffer) != len(buffer):
            raise self._ended()

    def _ended(self) -> ProcessEnded:
        return ProcessEnded(f"process {self._peer} of this worker has ended; see its own error")
