"""Moves weights between the model and the exchange folder, as the host's commands direct."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from . import _safetensors
from ._codec import CODECS
from ._compression import Compressor
from ._exchange import Exchange, Order
from ._floats import WIDTHS, Floats, difference, is_finite, quietly
from ._shadow import Held, Shadow
from ._tensor import Tensor
from ._weights import Weights


class Courier:
    """Writes this worker's results for the host, and loads the host's weights into the model."""

    def __init__(self, exchange: Exchange, weights: Weights) -> None:
        self._exchange = exchange
        self._weights = weights
        self._compressor: Compressor | None = None
        # These are the job's model as last received, and this worker's as last sent. Each is kept
        # only if the job needs it.
        self._common: Shadow | None = None
        self._sent: Shadow | None = None
        self._common_round: int | None = None
        # The weights from which the round under way began, unless they are only in the file.
        self._start: Shadow | None = None

    def share(self, frozen: list[str]) -> None:
        with self._exchange.writing("result.safetensors") as file:
            self._weights.save(file, self._weights.trained)
        if frozen:
            with self._exchange.writing("frozen.safetensors") as file:
                self._weights.save(file, frozen)

    def send(self, summary: Mapping[str, object]) -> None:
        """Writes a round's result, and tells the host."""
        self._send(self._weights.result(), summary)

    def write_result(self) -> None:
        """Writes a round's result, and does not tell the host."""
        self._write(self._weights.result())

    def send_copy(self, summary: Mapping[str, object]) -> Future[None]:
        """Sends a copy in the background. Call no other method until the future is done."""
        self._start = self._sent = self._sent or Shadow()
        self._sent.copy(self._weights.result())
        thread = ThreadPoolExecutor(1)
        sending = thread.submit(self._send, self._sent.tensors, summary)
        thread.shutdown(wait=False)
        return sending

    def load(self, order: Order) -> bool:
        """Loads the command's weights. On failure, returns False and the host sends it again."""
        if order["patch"]:
            with self._exchange.reading("patch.safetensors") as reader:
                self._weights.patch(reader)
        if not order.get("compress"):
            with self._exchange.reading("weights.safetensors") as reader:
                self._weights.load(reader)
            self._start = None
            return True
        if common := self._receive(order):
            self._start = common
            self._weights.load(common)
        return common is not None

    def merge(self, order: Order) -> bool:
        """Works like `load`, but keeps what the model has learnt since `send_copy`."""
        assert self._sent
        if common := self._receive(order):
            with quietly():
                self._sent.rebase(self._weights.current(), common, set(self._weights.buffers))
            self._weights.load(self._sent)
        return common is not None

    def has_trained(self) -> bool:
        """Returns whether the trained weights have changed since the round began."""
        if self._start is not None:
            return self._differs_from(self._start)
        with self._exchange.reading("weights.safetensors") as reader:
            return self._differs_from(reader)

    def find_not_finite(self) -> str | None:
        """Names a trained tensor that has gained a NaN or an infinity since the round began."""
        tensors = self._weights.current()
        for name in sorted(self._weights.trained):
            tensor = tensors[name]
            if tensor.form.dtype not in WIDTHS or tensor.size == 0:
                continue
            now = Floats(tensor.read(), tensor.form.dtype)
            if pieces := [piece for piece in now.pieces() if not is_finite(now[piece])]:
                # An infinity that was there before, as in a mask, is allowed.
                start = Floats(self._at_start(name, tensor).read(), tensor.form.dtype)
                with quietly():
                    if not all(is_finite(difference(now[it], start[it])) for it in pieces):
                        return name
        return None

    def _at_start(self, name: str, tensor: Tensor) -> Held:
        held = Held(name, tensor.form)
        if self._start is not None:
            self._start.load(name, held)
        else:
            with self._exchange.reading("weights.safetensors") as reader:
                reader.load(name, held)
        return held

    def _differs_from(self, start: _safetensors.Source) -> bool:
        tensors = self._weights.current()
        # An evaluation can change buffers, so they show training only if there is nothing else.
        names = self._weights.trained - set(self._weights.buffers) or self._weights.trained
        for name in names:
            held = Held(name, start.forms[name])
            start.load(name, held)
            if not held.equals(tensors[name].read()):
                return True
        return False

    def _send(self, tensors: Mapping[str, Tensor], summary: Mapping[str, object]) -> None:
        self._write(tensors)
        self._exchange.send("trained", **summary)

    def _write(self, tensors: Mapping[str, Tensor]) -> None:
        ties = self._weights.ties(tensors)
        # The host has finished with the last result, or it would not have started this round.
        with self._exchange.writing("result.safetensors", reuse=True) as file:
            if self._compressor and self._common:
                with quietly():
                    self._compressor.write(file, tensors, self._common, ties)
            else:
                _safetensors.write(file, tensors, ties)

    def _receive(self, order: Order) -> Shadow | None:
        common = self._common = self._common or Shadow()
        # A worker that leaves at the top of a round may already hold the job's final model.
        if order.get("update") is not None and order["update"] == self._common_round:
            return common
        self._common_round = None
        if not self._fill(common, order):
            return None
        if order["type"] == "train":
            self._common_round = order["round"] - 1
        return common

    def _fill(self, common: Shadow, order: Order) -> bool:
        if codec := order.get("compress"):
            self._compressor = self._compressor or Compressor(CODECS[codec], self._weights.buffers)
            if not order["counted"]:
                self._compressor.forget()
            if order["update"] is not None:
                with self._exchange.reading("update.safetensors") as update, quietly():
                    if self._compressor.apply(update, common):
                        return True
                self._exchange.send("astray", update=order["update"])
                return False
        with self._exchange.reading("weights.safetensors") as reader:
            self._weights.check(reader)
            common.reshape(reader.forms)
            for name, held in common.tensors.items():
                reader.load(name, held)
        return True
