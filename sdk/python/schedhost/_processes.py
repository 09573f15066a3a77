"""The main process's view of all the processes of its worker. Usually it is the only one."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, Literal

from ._exchange import Exchange
from ._group import Channel, ProcessEnded, limited_wait_at_exit
from ._round import RoundSummary, combine_summaries
from ._safetensors import Reader, write_safetensors
from ._tensor import Tensor
from ._weights import Weights

LoadMethod = Literal["load", "load_some", "patch"]
"""The method of `Weights` with which a file is loaded."""

_GROUP_FILE = "group.safetensors"


class Processes:
    """Reads and writes the model as if one process held it. `_follower.py` is the other side."""

    def __init__(self, exchange: Exchange, weights: Weights, channels: list[Channel]) -> None:
        self.has_any_stopped = False
        """Whether another process had left the loop when the last round ended."""

        self._exchange = exchange
        self._weights = weights
        self._channels = channels
        # Each process's weight in the mean of their copies. It is equal until a round has ended.
        self._shares: list[float] = []
        self._reset_shares()

    def tell(self, kind: str, **fields: object) -> None:
        for channel in self._channels:
            channel.send(kind, **fields)

    def begin_round(self, command: Mapping[str, object], script_seed: int) -> None:
        self._reset_shares()
        self.tell("begin", command=command, script_seed=script_seed)

    def share_progress(self, done: float) -> float:
        """Tells the others how much of the round is done, so that all take the same steps."""
        self.tell("progress", done=done)
        return done

    def summarize(self, own: RoundSummary) -> RoundSummary:
        """Ends the round in the other processes, and adds their samples and metrics to `own`."""
        if not self._channels:
            return own
        replies = self._ask("summarize")
        self.has_any_stopped = any(reply["has_stopped"] for reply in replies)
        summaries = [own, *(reply["summary"] for reply in replies)]
        summary, self._shares = combine_summaries(summaries)
        return summary

    def meet_at_exit(self) -> None:
        """Waits for a limited time until the other processes are all taking instructions."""
        if self._channels:
            with limited_wait_at_exit():
                self._ask("meet")

    def release(self) -> None:
        """Tells the others that the main process is about to exit."""
        for channel in self._channels:
            with suppress(ProcessEnded):
                channel.send("exit")

    def watch_frozen(self) -> None:
        """Gives all the processes the same frozen tensors, and watches those for changes."""
        own = self._weights.watch_frozen()
        theirs = [reply["checksums"] for reply in self._ask("watch_frozen")]
        differing = [name for name in own if any(it.get(name) != own[name] for it in theirs)]
        copies = self._weights.select(differing).items() if differing else ()
        if copied := {name: tensor for name, tensor in copies if not tensor.shard}:
            with self._exchange.writing(_GROUP_FILE) as file:
                write_safetensors(file, copied, {})
            self.load_file(_GROUP_FILE, "patch")

    def select(self, names: Collection[str]) -> dict[str, Tensor]:
        """Returns whole tensors. Unless one is sharded, it is the main process's own copy."""
        return self._combine(self._weights.select(names), differing=())

    def result(self) -> dict[str, Tensor]:
        """Returns the tensors to average. Without DDP, the processes' copies are averaged first."""
        theirs = [reply["checksums"] for reply in self._ask("checksums")]
        tensors = self._weights.result(changed_elsewhere={name for it in theirs for name in it})
        own = {name: tensor.checksum() for name, tensor in tensors.items()} if theirs else {}
        differing = {name for name in own if any(it.get(name) != own[name] for it in theirs)}
        return self._combine(tensors, differing)

    def load_file(self, name: str, method: LoadMethod) -> None:
        """Loads a file of the exchange folder in all the processes."""
        self.tell("load", name=name, method=method)
        with self._exchange.reading(name) as reader:
            getattr(self._weights, method)(reader)
        for channel in self._channels:
            channel.receive()

    def load_stream(self, reader: Reader) -> None:
        if not self._channels:
            self._weights.load(reader)
            return
        with self._exchange.writing(_GROUP_FILE) as file:
            reader.copy_to(file)
        self.load_file(_GROUP_FILE, "load")

    def _combine(self, tensors: dict[str, Tensor], differing: Collection[str]) -> dict[str, Tensor]:
        for name, tensor in tensors.items():
            if tensor.shard or name in differing:
                # This needs PyTorch, which a script with one process may lack.
                from ._combined import CombinedTensor

                tensors[name] = CombinedTensor(name, tensor, self._channels, self._shares)
        return tensors

    def _ask(self, kind: str) -> list[dict[str, Any]]:
        self.tell(kind)
        return [channel.receive() for channel in self._channels]

    def _reset_shares(self) -> None:
        count = len(self._channels) + 1
        self._shares = [1 / count] * count
