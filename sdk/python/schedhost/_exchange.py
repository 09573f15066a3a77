"""The worker's end of its exchange folder, as docs/contributing/worker-protocol.md describes it."""

from __future__ import annotations

import json
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from io import BufferedIOBase, BufferedReader, BufferedWriter, FileIO
from pathlib import Path

from ._commands import Command, round_of
from ._safetensors import Reader

# While the worker waits for a command, the interval between its checks doubles within these bounds.
_MIN_WAIT_SECONDS = 0.005
_MAX_WAIT_SECONDS = 0.02
# While the worker trains, it checks for a command at most this often.
_POLL_INTERVAL_SECONDS = 0.1
# With a buffer, several small tensors are read or written in one system call.
_BUFFER_BYTES = 1 << 16


class Exchange:
    """Sends messages to the host, reads its commands, and opens the files of weights."""

    def __init__(self, folder: Path, host_fifo: str | None) -> None:
        self._folder = folder
        self._commands_file = folder / "orders"
        self._host_fifo = host_fifo
        self._last_returned: Command | None = None
        self._latest_command: Command | None = None
        self._bytes_read = 0
        self._next_poll = 0.0

    @classmethod
    def from_environment(cls) -> Exchange | None:
        """Returns this process's exchange, or None outside schedhost."""
        folder = os.environ.get("SCHEDHOST_EXCHANGE")
        return cls(Path(folder), os.environ.get("SCHEDHOST_BELL")) if folder else None

    def send(self, kind: str, **fields: object) -> None:
        line = json.dumps({"type": kind, **fields}, allow_nan=False) + "\n"
        # Without a buffer the line is one write, so it does not mix with another process's lines.
        with self._exit_if_gone(), open(self._folder / "messages", "ab", buffering=0) as file:
            rest = line.encode()
            while rest:
                rest = rest[file.write(rest) :]
        self._notify_host()

    def next_command(self) -> Command:
        """Waits for a command that differs from the last one that this method returned."""
        self._last_returned = self.wait_for(lambda command: command != self._last_returned)
        return self._last_returned

    def wait_for(self, is_wanted: Callable[[Command], bool]) -> Command:
        """Waits until `is_wanted` accepts the latest command, and returns that command."""
        seconds = _MIN_WAIT_SECONDS
        while True:
            command = self.latest_command()
            if command and is_wanted(command):
                return command
            self.sleep_until_notified(seconds)
            seconds = min(seconds * 2, _MAX_WAIT_SECONDS)

    def latest_command(self) -> Command | None:
        """Returns the host's latest command, or None if there has been none."""
        with suppress(FileNotFoundError), self._exit_if_gone(), FileIO(self._commands_file) as file:
            file.seek(self._bytes_read)
            # The last line may be only half written.
            *lines, rest = file.readall().split(b"\n")
            self._bytes_read = file.tell() - len(rest)
            for line in lines:
                # A line is not JSON if it is empty, or if a full disk has cut it short.
                with suppress(ValueError):
                    self._latest_command = json.loads(line)
        return self._latest_command

    def poll(self) -> Command | None:
        """Returns the latest command, or None if the last poll was only a moment ago.

        This is cheap enough to call at every training step.
        """
        if time.monotonic() < self._next_poll:
            return None
        self._next_poll = time.monotonic() + _POLL_INTERVAL_SECONDS
        return self.latest_command()

    def poll_for_round_after(self, number: int) -> bool:
        """Polls, and returns whether that shows that the host has moved past round `number`."""
        command = self.poll()
        if command is None or round_of(command) <= number:
            return False
        # The next poll is not skipped, so that a second call gives the same answer.
        self._next_poll = 0.0
        return True

    def path(self, name: str) -> Path:
        return self._folder / name

    @contextmanager
    def reading(self, name: str) -> Iterator[Reader]:
        with self._exit_if_gone(), BufferedReader(FileIO(self.path(name)), _BUFFER_BYTES) as file:
            yield Reader(file, name)

    @contextmanager
    def writing(self, name: str) -> Iterator[BufferedIOBase]:
        """Opens a file that nobody reads until this worker says that it is complete.

        The previous file is written over, which is quicker than allocating new blocks.
        """
        with self._exit_if_gone():
            untruncated = FileIO(os.open(self.path(name), os.O_WRONLY | os.O_CREAT, 0o666), "w")
            with BufferedWriter(untruncated, _BUFFER_BYTES) as file:
                yield file
                file.truncate()

    def sleep_until_notified(self, seconds: float = _MAX_WAIT_SECONDS) -> None:
        """Sleeps for `seconds`, or until the host announces a new command."""
        if self._worker_fifo is None:
            time.sleep(seconds)
            return
        poll = select.poll()
        poll.register(self._worker_fifo, select.POLLIN)
        if poll.poll(seconds * 1000):
            self._worker_fifo.read(4096)

    @cached_property
    def _worker_fifo(self) -> FileIO | None:
        """The FIFO that the host writes to after each command, or None if it cannot be made."""
        with suppress(OSError):
            os.mkfifo(self._folder / "wake")
            return FileIO(os.open(self._folder / "wake", os.O_RDWR | os.O_NONBLOCK))
        return None

    def _notify_host(self) -> None:
        """Notifies the host of a new message, by writing to its FIFO. It would poll anyway."""
        if self._host_fifo:
            with suppress(OSError):
                descriptor = os.open(self._host_fifo, os.O_WRONLY | os.O_NONBLOCK)
                try:
                    os.write(descriptor, b"\n")
                finally:
                    os.close(descriptor)

    @contextmanager
    def _exit_if_gone(self) -> Iterator[None]:
        """Ends the process if a file is missing because the whole folder has been removed."""
        try:
            yield
        except FileNotFoundError:
            if self._folder.is_dir():
                raise
            sys.exit(f"schedhost: the exchange folder {self._folder} is gone; this worker stops")
