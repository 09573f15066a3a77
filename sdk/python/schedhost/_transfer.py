"""Moves weights between the model and the exchange folder, as the host's commands direct."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from ._codec import CODECS
from ._commands import LoadCommand
from ._compression import Compressor
from ._exchange import Exchange
from ._floats import FLOAT_WIDTHS, FloatView, difference, ignore_float_errors, is_finite
from ._round import RoundSummary
from ._safetensors import TensorSource, write_safetensors
from ._tensor import Tensor
from ._weights import Weights
from ._weights_copy import MemoryTensor, WeightsCopy


class WeightTransfer:
    """Writes this worker's results for the host, and loads the host's weights into the model.

    The global model is the job's model, which the host averages. The local model is this worker's.
    """

    def __init__(self, exchange: Exchange, weights: Weights) -> None:
        self._exchange = exchange
        self._weights = weights
        self._compressor: Compressor | None = None
        # This is the global model as last received. Only compression and overlap need the copy.
        self._global_model: WeightsCopy | None = None
        # This is the round whose average `_global_model` holds, if that is known.
        self._global_round: int | None = None
        # This is the local model as last sent. Only overlap needs the copy.
        self._sent: WeightsCopy | None = None
        # The current round began from these weights, or from `weights.safetensors` if this is None.
        self._round_start: WeightsCopy | None = None

    def write_initial_weights(self, frozen: list[str]) -> None:
        """Writes the trained tensors, and the named frozen ones to a file of their own."""
        with self._exchange.writing("result.safetensors") as file:
            self._weights.save(file, self._weights.trained)
        if frozen:
            with self._exchange.writing("frozen.safetensors") as file:
                self._weights.save(file, frozen)

    def send_result(self, summary: RoundSummary) -> None:
        """Writes a round's result, and tells the host."""
        self._send(self._weights.result(), summary)

    def write_result(self) -> None:
        """Writes a round's result, and does not tell the host."""
        self._write(self._weights.result())

    def send_result_in_background(self, summary: RoundSummary) -> Future[None]:
        """Sends a copy of the result, so that training can go on meanwhile.

        No other method may be called until the future is done.
        """
        self._sent = self._sent or WeightsCopy()
        self._sent.copy_from(self._weights.result())
        self._round_start = self._sent
        executor = ThreadPoolExecutor(1)
        sending = executor.submit(self._send, self._sent.tensors, summary)
        executor.shutdown(wait=False)
        return sending

    def try_load(self, command: LoadCommand) -> bool:
        """Replaces the local model with the command's global model.

        Returns False if an update failed its checksum. The host then repeats the command with the
        whole weights.
        """
        if command["patch"]:
            with self._exchange.reading("patch.safetensors") as reader:
                self._weights.patch(reader)
        if not command["compress"]:
            with self._exchange.reading("weights.safetensors") as reader:
                self._weights.load(reader)
            self._round_start = None
            return True
        global_model = self._receive(command)
        if global_model is None:
            return False
        self._round_start = global_model
        self._weights.load(global_model)
        return True

    def try_merge(self, command: LoadCommand) -> bool:
        """Works like `try_load`, but keeps what was learnt since `send_result_in_background`."""
        assert self._sent
        global_model = self._receive(command)
        if global_model is None:
            return False
        with ignore_float_errors():
            self._sent.rebase(self._weights.current(), global_model, set(self._weights.buffers))
        self._weights.load(self._sent)
        return True

    def has_trained(self) -> bool:
        """Returns whether the trained weights have changed since the round began."""
        if self._round_start is not None:
            return self._differs_from(self._round_start)
        with self._exchange.reading("weights.safetensors") as reader:
            return self._differs_from(reader)

    def find_non_finite(self) -> str | None:
        """Names a trained tensor that has gained a NaN or an infinity since the round began."""
        tensors = self._weights.current()
        for name in sorted(self._weights.trained):
            tensor = tensors[name]
            if tensor.spec.dtype not in FLOAT_WIDTHS or tensor.size == 0:
                continue
            now = FloatView(tensor.read(), tensor.spec.dtype)
            chunks = [chunk for chunk in now.chunks() if not is_finite(now[chunk])]
            if not chunks:
                continue
            # An infinity that was there before, as in a mask, is allowed.
            start = FloatView(self._at_round_start(name, tensor).read(), tensor.spec.dtype)
            with ignore_float_errors():
                if not all(is_finite(difference(now[chunk], start[chunk])) for chunk in chunks):
                    return name
        return None

    def _at_round_start(self, name: str, tensor: Tensor) -> MemoryTensor:
        copy = MemoryTensor(name, tensor.spec)
        if self._round_start is not None:
            self._round_start.load(name, copy)
        else:
            with self._exchange.reading("weights.safetensors") as reader:
                reader.load(name, copy)
        return copy

    def _differs_from(self, start: TensorSource) -> bool:
        tensors = self._weights.current()
        # An evaluation can change buffers, so they are compared only if the model has nothing else.
        names = self._weights.trained - set(self._weights.buffers) or self._weights.trained
        for name in names:
            copy = MemoryTensor(name, start.specs[name])
            start.load(name, copy)
            if not copy.equals(tensors[name].read()):
                return True
        return False

    def _send(self, tensors: Mapping[str, Tensor], summary: RoundSummary) -> None:
        self._write(tensors)
        self._exchange.send("trained", **summary)

    def _write(self, tensors: Mapping[str, Tensor]) -> None:
        ties = self._weights.ties(tensors)
        # The host has finished with the last result, or it would not have started this round.
        with self._exchange.writing("result.safetensors", reuse=True) as file:
            if self._compressor and self._global_model:
                with ignore_float_errors():
                    self._compressor.write(file, tensors, self._global_model, ties)
            else:
                write_safetensors(file, tensors, ties)

    def _receive(self, command: LoadCommand) -> WeightsCopy | None:
        """Brings the copy of the global model up to date. Returns None if an update failed."""
        self._global_model = self._global_model or WeightsCopy()
        # A worker that stops at the very start of a round may already hold the final model.
        if command["update"] is not None and command["update"] == self._global_round:
            return self._global_model
        self._global_round = None
        if not self._try_read_into(self._global_model, command):
            return None
        if command["type"] == "train":
            self._global_round = command["round"] - 1
        return self._global_model

    def _try_read_into(self, global_model: WeightsCopy, command: LoadCommand) -> bool:
        if codec := command["compress"]:
            self._compressor = self._compressor or Compressor(CODECS[codec], self._weights.buffers)
            if not command["counted"]:
                self._compressor.clear_residuals()
            if command["update"] is not None:
                with self._exchange.reading("update.safetensors") as update, ignore_float_errors():
                    self._compressor.apply(update, global_model)
                    checksum_matches = global_model.checksum() == update.metadata.get("crc32")
                if not checksum_matches:
                    self._exchange.send("astray", update=command["update"])
                return checksum_matches
        with self._exchange.reading("weights.safetensors") as reader:
            self._weights.check(reader)
            global_model.allocate(reader.specs)
            for name, tensor in global_model.tensors.items():
                reader.load(name, tensor)
        return True
