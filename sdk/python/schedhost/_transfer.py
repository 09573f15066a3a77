"""Moves weights between the model and the exchange folder, as the host's commands direct."""

from __future__ import annotations

import binascii
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ._codec_process import CodecProcess
from ._commands import LoadCommand
from ._exchange import Exchange
from ._processes import Processes
from ._round import RoundSummary
from ._safetensors import write_safetensors
from ._tensor import Tensor
from ._weights import Weights

_T = TypeVar("_T")

_COMPLETED = "completed.safetensors"
_RESULT = "result.safetensors"
_WEIGHTS = "weights.safetensors"


def in_background(work: Callable[[], _T]) -> Future[_T]:
    executor = ThreadPoolExecutor(1)
    future = executor.submit(work)
    executor.shutdown(wait=False)
    return future


class WeightTransfer:
    """Writes this worker's results for the host, and loads the host's weights into the model."""

    def __init__(self, exchange: Exchange, weights: Weights, processes: Processes) -> None:
        self._exchange = exchange
        self._weights = weights
        self._processes = processes
        self._compress: str | None = None
        # Plain rounds do not need the codec process, so it is started when it is first used.
        self._codec_process: CodecProcess | None = None
        # This is the round whose model the codec process holds, if that is known.
        self._held_round: int | None = None
        self._has_initial_weights = True
        # This file has the whole weights that the worker was last given.
        self._weights_file = _WEIGHTS

    def hashes(self, names: Collection[str]) -> dict[str, str]:
        return {name: it.digest() for name, it in self._processes.select(sorted(names)).items()}

    def crc32(self) -> int:
        """Returns the CRC-32 of the tensors of a result, in the order of their names."""
        value = 0
        for _, tensor in sorted(self._processes.result().items()):
            value = binascii.crc32(tensor.read(), value)
        return value

    def write_initial_weights(self, frozen: list[str]) -> None:
        """Writes the trained tensors, and the named frozen ones to a file of their own."""
        self._write(_RESULT, self._processes.select(self._weights.trained))
        if frozen:
            self._write("frozen.safetensors", self._processes.select(frozen))

    def send_result(self, summary: RoundSummary) -> None:
        """Writes a round's result, and tells the host."""
        self.write_result()
        self._exchange.send("trained", **summary)

    def write_result(self) -> None:
        """Writes a round's result, and does not tell the host."""
        # The host has finished with the last result, or it would not have started this round.
        if self._compress:
            self._hand_over_result(keep=False)
            self._codec().wait_for_result()
        else:
            self._write(_RESULT, self._processes.result())

    def send_result_in_background(self, summary: RoundSummary) -> Future[None]:
        """Sends a copy of the result, so that training can go on meanwhile.

        No other method may be called until the future is done.
        """

        def finish() -> None:
            self._codec().wait_for_result()
            self._exchange.send("trained", **summary)

        self._hand_over_result(keep=True)
        return in_background(finish)

    def try_load(self, command: LoadCommand) -> bool:
        """Replaces the model's weights with those of the command.

        Returns False if the worker cannot make them from what it was sent. The host then repeats
        the command with the whole weights.
        """
        self._compress = command["compress"]
        self._use_hosts_file()
        if command["patch"]:
            self._processes.load_file("patch.safetensors", "patch")
        if command["differing"] is not None and not self._try_complete_weights():
            self._exchange.send("astray", update=command["differing"])
            return False
        self._has_initial_weights = False
        if not self._compress:
            # Whatever the codec process holds is now out of date.
            self.close()
            self._processes.load_file(self._weights_file, "load")
        elif self.try_receive(command):
            self._processes.load_stream(self._codec().weights(is_final=command["type"] == "finish"))
        else:
            return False
        return True

    def try_receive(self, command: LoadCommand) -> bool:
        """Gives the codec process the command's model. Returns False if an update has failed."""
        update = command["update"]
        # A worker that stops at the very start of a round may already hold the final model.
        if update is not None and update == self._held_round:
            return True
        self._held_round = None
        if command["differing"] is None:
            self._use_hosts_file()
        if not command["counted"]:
            self._codec().drop_residuals()
        if update is None:
            with self._exchange.reading(self._weights_file) as reader:
                self._weights.check(reader)
            self._codec().read_weights(self._exchange.path(self._weights_file))
        elif not self._codec().read_update(self._exchange.path("update.safetensors")):
            self._exchange.send("astray", update=update)
            return False
        if command["type"] == "train":
            self._held_round = command["round"] - 1
        return True

    def merge(self) -> None:
        """Loads the model that was received, plus what was learnt since the last result."""
        self._processes.load_stream(self._codec().merge(self._processes.result()))

    def compare_with_start(self) -> tuple[bool, str | None]:
        """Returns whether the round has changed the weights, and names one that is not finite.

        An infinity that was there before, as in a mask, is allowed.
        """
        changed, non_finite = self._codec().compare(
            self._processes.result(), self._exchange.path(self._weights_file)
        )
        # An evaluation can change buffers, so they count only if the model has nothing else.
        names = self._weights.trained - set(self._weights.buffers) or self._weights.trained
        return not names.isdisjoint(changed), min(non_finite, default=None)

    def close(self) -> None:
        """Ends the codec process, which frees its copies of the model."""
        if self._codec_process is not None:
            self._codec_process.close()
            self._codec_process = None
            self._held_round = None

    def _codec(self) -> CodecProcess:
        if self._codec_process is None:
            self._codec_process = CodecProcess(self._compress, self._weights.buffers)
        return self._codec_process

    def _write(self, name: str, tensors: dict[str, Tensor]) -> None:
        with self._exchange.writing(name) as file:
            write_safetensors(file, tensors, self._weights.ties(tensors))

    def _hand_over_result(self, *, keep: bool) -> None:
        tensors = self._processes.result()
        ties = self._weights.ties(tensors)
        self._codec().start_result(self._exchange.path(_RESULT), tensors, ties, keep=keep)

    def _use_hosts_file(self) -> None:
        if self._weights_file == _COMPLETED:
            self._exchange.path(_COMPLETED).unlink()
            self._weights_file = _WEIGHTS

    def _try_complete_weights(self) -> bool:
        """Makes the file of whole weights from the worker's own and those that differ from them."""
        if not self._has_initial_weights:
            return False
        self._processes.load_file("differing.safetensors", "load_some")
        with self._exchange.reading("differing.safetensors") as reader:
            names = self._weights.trained | reader.specs.keys()
        # The host may put a later model in the usual file at any moment.
        self._weights_file = _COMPLETED
        self._write(_COMPLETED, self._processes.select(names))
        return True
