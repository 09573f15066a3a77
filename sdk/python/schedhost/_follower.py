"""A process of a worker other than the main one, which follows the main one's instructions."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ._early_stop import StopSignals, has_crashed, loop_has_ended
from ._exchange import Exchange
from ._group import Channel, ProcessEnded, limited_wait_at_exit
from ._round import Round, RoundSummary
from ._round_starter import RoundStarter
from ._weights import Weights


class Follower:
    """Offers the script the same interface as `Session`. `_processes.py` is the other side."""

    def __init__(
        self, exchange: Exchange, weights: Weights, starter: RoundStarter, channel: Channel
    ) -> None:
        self.is_leader: bool | None = None
        self.is_abandoned = False
        self._exchange = exchange
        self._weights = weights
        self._starter = starter
        self._channel = channel
        self._stop_signals = StopSignals()
        self._pid = os.getpid()
        self._round: Round | None = None
        self._has_stopped_early = False
        # This instruction arrived between two steps, and must wait until the round's code has run.
        self._deferred: dict[str, Any] | None = None

    def next_round(self) -> Round | None:
        if self._has_stopped_early:
            raise loop_has_ended()
        self.is_abandoned = False
        while self.is_leader is None:
            instruction = self._next_instruction()
            if instruction["type"] == "exit":
                sys.exit()
            if instruction["type"] == "begin":
                self._round = self._starter.start(
                    instruction["command"],
                    script_seed=instruction["script_seed"],
                    between_steps=lambda: False,
                    agree_on_progress=self._wait_for_progress,
                )
                return self._round
            self._obey(instruction)
        return None

    def stop_early(self) -> None:
        """Serves the main process, without training, until the model holds the final average."""
        if not self._try_stop():
            return
        with suppress(ProcessEnded):
            self._serve_to_the_end()

    def end_at_exit(self) -> None:
        if has_crashed() or not self._try_stop():
            return
        with suppress(ProcessEnded):
            with limited_wait_at_exit():
                while (instruction := self._next_instruction())["type"] == "progress":
                    pass
            # If the main process is still training, this one has failed, and must be seen to exit.
            if instruction["type"] in ("meet", "leave"):
                self._deferred = instruction
                self._serve_to_the_end()

    def record_report(self, metrics: Mapping[str, float]) -> None:
        """Does nothing, because only the main process checks which weights a metric describes."""

    def _try_stop(self) -> bool:
        """Ends this process's training, and returns whether it must now wait for the others."""
        is_forked = os.getpid() != self._pid
        if self._round is None or self._has_stopped_early or is_forked:
            return False
        if self._stop_signals.has_arrived():
            return False
        self._has_stopped_early = True
        self._round._on_early_stop()
        return True

    def _serve_to_the_end(self) -> None:
        while (
            self.is_leader is None and (instruction := self._next_instruction())["type"] != "exit"
        ):
            if instruction["type"] == "begin":
                self._round = None
            self._obey(instruction)

    def _wait_for_progress(self, _own: float) -> float:
        while self._deferred is None:
            instruction = self._channel.receive()
            if instruction["type"] == "progress":
                return float(instruction["done"])
            if instruction["type"] in ("summarize", "begin", "finish", "exit"):
                self._deferred = instruction
            else:
                self._obey(instruction)
        return 1

    def _next_instruction(self) -> dict[str, Any]:
        instruction = self._deferred or self._channel.receive()
        self._deferred = None
        return instruction

    def _obey(self, instruction: dict[str, Any]) -> None:
        kind = instruction["type"]
        if kind == "watch_frozen":
            self._channel.send(kind, checksums=self._weights.watch_frozen())
        elif kind == "checksums":
            tensors = self._weights.result()
            self._channel.send(
                kind, checksums={name: it.checksum() for name, it in tensors.items()}
            )
        elif kind == "read":
            self._send_tensor(instruction["name"])
        elif kind == "load":
            with self._exchange.reading(instruction["name"]) as reader:
                getattr(self._weights, instruction["method"])(reader)
            self._channel.send(kind)
        elif kind == "summarize":
            self._channel.send(kind, summary=self._summary(), has_stopped=self._has_stopped_early)
        elif kind == "meet":
            self._channel.send(kind)
        elif kind == "finish":
            self._round = None
            self.is_leader = False

    def _send_tensor(self, name: str) -> None:
        tensor = self._weights.latest[name]
        tensor, region = tensor.shard or (tensor, None)
        self._channel.send("read", region=region)
        self._channel.send_bytes(tensor.read())

    def _summary(self) -> RoundSummary:
        if self._round is None:
            return {"seconds": 0, "round": 0, "samples": 0, "steps": 0, "metrics": {}}
        return self._round._summary(0)
