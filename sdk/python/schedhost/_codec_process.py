"""Hands tensors to the agent's codec process: see docs/contributing/worker-protocol.md."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BufferedReader, BufferedWriter, FileIO
from pathlib import Path
from typing import Any

from ._error import Error
from ._safetensors import Reader, write_safetensors
from ._tensor import Tensor

_BUFFER_BYTES = 1 << 16
_SOCKET_BYTES = 1 << 20
# The script may survive these signals, so the codec process must survive them too.
_SCRIPT_SIGNALS = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}


class CodecProcess:
    """The process that holds this worker's copies of the model, and does all arithmetic on them."""

    def __init__(self, codec: str | None, buffers: list[str]) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            for end in (self._socket, theirs):
                with suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            self._process = _start(theirs)
        # A script's default timeout for sockets would cut a long request short.
        self._socket.settimeout(None)
        self._input = BufferedReader(
            FileIO(self._socket.fileno(), "r", closefd=False), _BUFFER_BYTES
        )
        self._output = BufferedWriter(
            FileIO(self._socket.fileno(), "w", closefd=False), _BUFFER_BYTES
        )
        self._send({"codec": codec, "buffers": buffers})

    def read_weights(self, path: Path) -> None:
        """Takes the job's model from a file of whole weights."""
        self._send({"type": "read_weights", "path": str(path)})

    def read_update(self, path: Path) -> bool:
        """Applies an update to the job's model, and returns whether that gave the host's model."""
        self._send({"type": "read_update", "path": str(path)})
        return bool(self._receive()["matches"])

    def drop_residuals(self) -> None:
        self._send({"type": "drop_residuals"})

    def weights(self, *, is_final: bool) -> Reader:
        """Returns the weights to train from, or the job's exact model. All must be read."""
        self._send({"type": "get_weights", "is_final": is_final})
        return self._receive_weights()

    def merge(self, tensors: Mapping[str, Tensor]) -> Reader:
        """Works like `weights`, and adds the change from the kept result to `tensors`."""
        self._send({"type": "merge"}, tensors)
        return self._receive_weights()

    def start_result(
        self, path: Path, tensors: Mapping[str, Tensor], ties: dict[str, str], *, keep: bool
    ) -> None:
        """Hands over a result. Call `wait_for_result` before any other method."""
        self._send({"type": "write_result", "path": str(path), "keep": keep}, tensors, ties)

    def wait_for_result(self) -> None:
        self._receive()

    def compare(self, tensors: Mapping[str, Tensor], start: Path) -> tuple[list[str], list[str]]:
        """Names the tensors that the round has changed, and those that it has made non-finite."""
        self._send({"type": "compare", "start": str(start)}, tensors)
        reply = self._receive()
        return reply["changed"], reply["non_finite"]

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(ConnectionError):
            self._output.close()
        self._socket.close()

    def _send(
        self,
        request: dict[str, object],
        tensors: Mapping[str, Tensor] | None = None,
        ties: dict[str, str] | None = None,
    ) -> None:
        with self._explaining_exit():
            self._output.write(json.dumps(request).encode() + b"\n")
            if tensors is not None:
                write_safetensors(self._output, tensors, ties or {})
            self._output.flush()

    def _receive(self) -> Any:
        self._wait_for_reply()
        return json.loads(self._input.readline())

    def _receive_weights(self) -> Reader:
        self._wait_for_reply()
        return Reader(self._input, "the job's model")

    def _wait_for_reply(self) -> None:
        with self._explaining_exit():
            if not self._input.peek(1):
                raise ConnectionResetError

    @contextmanager
    def _explaining_exit(self) -> Iterator[None]:
        try:
            yield
        except ConnectionError:
            code = self._process.wait()
            remedy = "the line above says why"
            if code == -signal.SIGKILL:
                remedy = "the machine may lack the memory for its copies of the model"
            raise Error(f"schedhost's codec process has ended with code {code}; {remedy}") from None


def _start(connection: socket.socket) -> subprocess.Popen[bytes]:
    agent = os.environ.get("SCHEDHOST_AGENT", "")
    # The child inherits the blocked signals.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _SCRIPT_SIGNALS)
    try:
        connection.setblocking(True)
        stream = connection.fileno()
        return subprocess.Popen([agent, "--agent", "codec"], stdin=stream, stdout=stream)
    except OSError as error:
        raise Error(
            f"schedhost's agent {agent!r} cannot run here ({error.strerror}); a container must "
            "have the machine's own platform, the job's mounts and the variable SCHEDHOST_AGENT"
        ) from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
