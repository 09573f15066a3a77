"""A worker's session with the host, which follows the host's commands one round at a time."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial

from ._courier import Courier
from ._error import Error, warn
from ._exchange import Exchange, Order, round_of
from ._leaving import StopSignals
from ._overlap import HeadStart
from ._provenance import Provenance
from ._round import Round
from ._seeds import Seeds
from ._weights import Weights

_PROTOCOL = 1


class Session:
    def __init__(self, exchange: Exchange, weights: Weights, seed: int | None) -> None:
        self.is_leader: bool | None = None
        """Whether the host chose this worker as leader, or None until the job is finished."""
        self.is_abandoned = False
        """Whether the loop was dropped in mid-round without a `break`, as by an exception."""

        self._exchange = exchange
        self._weights = weights
        self._courier = Courier(exchange, weights)
        self._stop_signals = StopSignals()
        self._process = os.getpid()
        self._world_size = int(os.environ["SCHEDHOST_WORLD_SIZE"])
        self._given_seed = seed
        self._seeds: Seeds | None = None
        self._provenance = Provenance()
        self._saved_fingerprint: list[int] | None = None
        self._has_begun = False
        self._has_left = False
        self._last_answered = 0

        # These describe the round under way.
        self._round: Round | None = None
        self._order: Order = {}
        self._head_start: HeadStart | None = None
        self._began = 0.0

    def next_round(self) -> Round | None:
        """Ends the round under way and begins the next. Returns None when the job is over."""
        if self._has_left:
            raise Error(
                "the loop over rounds() cannot go on after a `break`, which ends this worker's "
                "training; do all the training in one loop"
            )
        if self.is_leader is not None:
            return None
        self.is_abandoned = False
        if not self._has_begun:
            self._announce()
        if self._round is not None:
            self._end_round(self._round)
        if self._round is None:
            self._follow_orders()
        return self._round

    def leave(self) -> None:
        """Sends the steps made so far, and waits until the model holds the job's final average."""
        if self._round is None or not self._may_leave():
            return
        self._has_left = True
        last_step = (self._round.number, self._round._taken)
        own_fingerprint = self._weights.fingerprint()
        summary = self._end_last_round()
        if summary:
            self._courier.write_result()
        self._exchange.send("left", work=summary)

        tried: Order = {}
        while self.is_leader is None and not self._stop_signals.has_arrived():
            order = self._exchange.current_order()
            if order["type"] == "finish" and order != tried:
                tried = order
                if self._courier.load(order):
                    self._finish(order)
            else:
                self._exchange.doze()
        # The last metrics describe the saved model if averaging has changed nothing.
        if own_fingerprint == self._saved_fingerprint:
            self._provenance.take(last_step)

    def end_at_exit(self) -> None:
        """Offers an unfinished round to the host at exit, and marks metrics of unsaved weights."""
        has_crashed = hasattr(sys, "last_value")
        if has_crashed or not self._may_leave():
            return
        has_stopped_early = self._has_left or self._round is not None
        if self._round is not None:
            self._offer_last_round(self._round)
        # This worker's metrics override the others', so marking theirs would be a false alarm.
        if self.is_leader or os.environ["SCHEDHOST_RANK"] == "0":
            self._provenance.mark(self._exchange, has_stopped_early=has_stopped_early)

    def note_report(self, metrics: Mapping[str, float]) -> None:
        """Remembers which weights these metrics were measured on."""
        if self._round is not None:
            self._provenance.note_in_loop(metrics, (self._round.number, self._round._taken))
        elif self.is_leader is not None and os.getpid() == self._process:
            is_saved_model = self._weights.fingerprint() == self._saved_fingerprint
            self._provenance.note_after_loop(metrics, is_saved_model=is_saved_model)

    def _finish(self, order: Order) -> None:
        self.is_leader = order["leader"]
        self._saved_fingerprint = self._weights.fingerprint()

    def _offer_last_round(self, rnd: Round) -> None:
        """Offers the steps of an unfinished round, which the host takes if the exit code is 0."""
        # Only the host can tell whether these metrics turn out to describe the saved model.
        metrics = self._provenance.take((rnd.number, rnd._taken))
        work, checksum = None, None
        try:
            summary = self._end_last_round()
            checksum = self._weights.crc32()
            if summary:
                self._courier.write_result()
                work = summary
        except Error as error:
            warn(f"the steps of this worker's last round cannot be used: {error}")
        self._exchange.send("exiting", work=work, crc32=checksum, metrics=metrics)

    def _may_leave(self) -> bool:
        return os.getpid() == self._process and not self._stop_signals.has_arrived()

    def _announce(self) -> None:
        self._has_begun = True
        self._exchange.send(
            "ready",
            protocol=_PROTOCOL,
            frozen=self._weights.seal(),
            frozen_bytes=self._weights.frozen_bytes,
            buffers=self._weights.buffers,
        )

    def _follow_orders(self) -> None:
        """Carries out the host's commands until one begins a round or finishes the job."""
        while True:
            order = self._exchange.next_order()
            if order["type"] == "share":
                self._courier.share(order["frozen"])
                self._exchange.send("shared")
            elif round_of(order) > self._last_answered and self._courier.load(order):
                break
        if order["type"] == "finish":
            self._finish(order)
        else:
            self._head_start = None
            self._begin_round(order, partial(self._exchange.has_order_after, order["round"]))

    def _begin_round(self, order: Order, between_steps: Callable[[], bool]) -> None:
        if self._seeds is None:
            self._seeds = Seeds(self._given_seed)
            # A lone worker keeps its generators, unless it would repeat an earlier one's batches.
            if self._world_size > 1 or order["round"] > 1 or self._given_seed is not None:
                self._seeds.reseed(order["seed"])
        self._order = order
        self._began = time.monotonic()
        self._round = Round(
            number=order["round"],
            rounds=order["rounds"],
            steps=order["steps"],
            seconds=order["seconds"],
            between_steps=between_steps,
            seed=self._seeds.for_round(order["seed"]),
            rank=int(os.environ["SCHEDHOST_RANK"]),
            world_size=self._world_size,
        )

    def _end_round(self, rnd: Round) -> None:
        """Sends the round's result. With `overlap`, it also begins the next round."""
        summary = self._summarise(rnd)
        if summary is None:
            return
        ahead = None if self._is_overtaken(rnd) else self._order.get("ahead")
        if ahead is None:
            self._courier.send(summary)
            return
        sending = self._courier.send_copy(summary)
        self._head_start = HeadStart(rnd.number + 1, self._exchange, self._courier, sending)
        order = {**self._order, **ahead, "round": rnd.number + 1}
        self._begin_round(order, self._head_start.between_steps)

    def _end_last_round(self) -> dict[str, object] | None:
        """Ends the round early, and returns its summary if it has steps that can still count."""
        rnd, self._round = self._round, None
        assert rnd is not None
        rnd._before_leaving()
        if self._head_start:
            self._head_start.await_sending()
        if self._is_overtaken(rnd) or not (rnd._taken or self._courier.has_trained()):
            return None
        # The host would fail a round with no usable result, though the script has dealt with it.
        if name := self._courier.find_not_finite():
            warn(
                f"tensor {name!r} is no longer finite, so this worker's steps in round "
                f"{rnd.number} are left out of the saved model"
            )
            return None
        summary = self._summarise(rnd)
        if summary is not None:
            # A `break` often comes before the script's call of `rnd.report`.
            summary["lacks_samples"] = rnd._samples is None
        return summary

    def _summarise(self, rnd: Round) -> dict[str, object] | None:
        """Closes a round. Returns its summary, or None if it built on a discarded result."""
        self._round = None
        seconds = time.monotonic() - self._began
        if self._head_start:
            seconds -= self._head_start.merging
            order = self._head_start.settle()
            if order is None:
                return None
            self._order = order
        self._last_answered = rnd.number
        return {"seconds": seconds, **rnd._summary()}

    def _is_overtaken(self, rnd: Round) -> bool:
        return round_of(self._exchange.current_order()) > rnd.number
