"""Moves weights between the model and the exchange folder, in the way that orders say."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from . import _safetensors
from ._codec import CODECS
from ._compression import Compressor
from ._exchange import Exchange, Order
from ._floats import quietly
from ._shadow import Shadow
from ._tensor import Tensor
from ._weights import Weights


class Courier:
    def __init__(self, exchange: Exchange, weights: Weights) -> None:
        self._exchange = exchange
        self._weights = weights
        self._compressor: Compressor | None = None
        # The job's model as it last came, and this worker's own as it last went. Each is kept only
        # if the job needs it.
        self._common: Shadow | None = None
        self._sent: Shadow | None = None

    def share(self, frozen: list[str]) -> None:
        with self._exchange.writing("result.safetensors") as file:
            self._weights.save(file, self._weights.trained)
        if frozen:
            with self._exchange.writing("frozen.safetensors") as file:
                self._weights.save(file, frozen)

    def send(self, summary: Mapping[str, object]) -> None:
        """Writes a round's result, and tells the host."""
        self._write(self._weights.current(), summary)

    def send_copy(self, summary: Mapping[str, object]) -> Future[None]:
        """As `send`, while training goes on. Nothing else may be asked until that is done."""
        self._sent = self._sent or Shadow(self._weights.trained_forms)
        self._sent.copy(self._weights.current())
        thread = ThreadPoolExecutor(1)
        sending = thread.submit(self._write, self._sent.tensors, summary)
        thread.shutdown(wait=False)
        return sending

    def load(self, order: Order) -> bool:
        """Gives the model the order's weights. If it cannot, the host gives the order anew."""
        if order["patch"]:
            with self._exchange.reading("patch.safetensors") as reader:
                self._weights.patch(reader)
        if not order.get("compress"):
            with self._exchange.reading("weights.safetensors") as reader:
                self._weights.load(reader)
            return True
        if common := self._receive(order):
            self._weights.load(common)
        return common is not None

    def merge(self, order: Order) -> bool:
        """As `load`, but keeps what the model has learnt since `send_copy`."""
        assert self._sent
        if common := self._receive(order):
            with quietly():
                self._sent.rebase(self._weights.current(), common, set(self._weights.buffers))
            self._weights.load(self._sent)
        return common is not None

    def _write(self, tensors: Mapping[str, Tensor], summary: Mapping[str, object]) -> None:
        # The host has done with the last result, or it would not have ordered this round.
        with self._exchange.writing("result.safetensors", reuse=True) as file:
            if self._compressor and self._common:
                with quietly():
                    self._compressor.write(file, tensors, self._common)
            else:
                trained = {name: tensors[name] for name in self._weights.trained}
                _safetensors.write(file, trained, self._weights.ties(trained))
        self._exchange.send("trained", **summary)

    def _receive(self, order: Order) -> Shadow | None:
        common = self._common = self._common or Shadow(self._weights.trained_forms)
        if codec := order.get("compress"):
            self._compressor = self._compressor or Compressor(CODECS[codec], self._weights.buffers)
            if not order["counted"]:
                self._compressor.forget()
            if order["update"] is not None:
                with self._exchange.reading("update.safetensors") as update, quietly():
                    if self._compressor.apply(update, common):
                        return common
                self._exchange.send("astray", update=order["update"])
                return None
        with self._exchange.reading("weights.safetensors") as reader:
            self._weights.check(reader)
            for name, held in common.tensors.items():
                reader.load(name, held)
        return common
