"""Overlapped rounds, which begin while the previous round's result is still being sent."""

from __future__ import annotations

import time
from concurrent.futures import Future
from functools import partial

from ._commands import Command, TrainCommand, round_of
from ._exchange import Exchange
from ._transfer import WeightTransfer, in_background


class OverlappedRound:
    """A round that the worker has begun before the host's command for it has arrived.

    That command brings the previous round's average, which is merged into the model between two
    steps. If the host left this worker's result out of that average, the round is discarded.
    """

    def __init__(
        self, number: int, exchange: Exchange, transfer: WeightTransfer, sending: Future[None]
    ) -> None:
        self.merge_seconds = 0.0
        """The time spent on merging the average into the model."""

        self._number = number
        self._exchange = exchange
        self._transfer = transfer
        self._sending = sending
        # This is the command whose update is being applied in the background, and the outcome.
        self._receiving: tuple[TrainCommand, Future[bool]] | None = None
        self._last_tried: Command | None = None
        self._merged_command: TrainCommand | None = None
        self._is_discarded = False

    def between_steps(self) -> bool:
        """Merges the average if it has arrived, and returns whether to end the round early."""
        if self._merged_command:
            return self._exchange.poll_for_round_after(self._number)
        if self._receiving:
            if self._receiving[1].done():
                self._finish_receiving()
        elif not self._is_discarded:
            command = self._exchange.poll()
            if command and self._is_new(command):
                self._handle(command, can_train_meanwhile=True)
        return self._is_discarded

    def wait_for_average(self) -> TrainCommand | None:
        """Returns the round's command once it is merged, or None if the round is discarded."""
        self.wait_until_idle()
        self._finish_receiving()
        while not self._merged_command and not self._is_discarded:
            self._handle(self._exchange.wait_for(self._is_new), can_train_meanwhile=False)
        return self._merged_command

    def wait_until_idle(self) -> None:
        """Waits until the previous round's result is written, and any update is applied."""
        self._sending.result()
        if self._receiving:
            self._receiving[1].result()

    def _is_new(self, command: Command) -> bool:
        return round_of(command) >= self._number and command != self._last_tried

    def _handle(self, command: Command, *, can_train_meanwhile: bool) -> None:
        self._last_tried = command
        self.wait_until_idle()
        # The steps build on the last result, so they are of no use if the host has left that result
        # out, or has gone on to a later round.
        if command["type"] != "train" or command["round"] > self._number or not command["counted"]:
            self._is_discarded = True
        elif can_train_meanwhile and command["update"] is not None:
            self._receiving = (command, in_background(partial(self._transfer.try_receive, command)))
        elif self._transfer.try_receive(command):
            self._merge(command)

    def _finish_receiving(self) -> None:
        if self._receiving:
            command, has_arrived = self._receiving
            self._receiving = None
            if has_arrived.result():
                self._merge(command)

    def _merge(self, command: TrainCommand) -> None:
        began = time.monotonic()
        self._transfer.merge()
        self._merged_command = command
        self.merge_seconds += time.monotonic() - began
