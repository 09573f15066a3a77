"""Overlapped rounds, which begin while the previous round's result is still being sent."""

from __future__ import annotations

import time
from concurrent.futures import Future

from ._courier import Courier
from ._exchange import Exchange, Order, round_of


class HeadStart:
    """Watches for the host's command for a round that the worker has already begun."""

    def __init__(
        self, number: int, exchange: Exchange, courier: Courier, sending: Future[None]
    ) -> None:
        self._sending = sending
        self._number = number
        self._exchange = exchange
        self._courier = courier
        self._tried: Order | None = None
        self._order: Order | None = None
        self._is_void = False
        self.merging = 0.0
        """The seconds spent on merging the average into the model."""

    def between_steps(self) -> bool:
        """Merges the average if it has arrived, and returns whether to end the round early."""
        if self._order:
            return self._exchange.has_order_after(self._number)
        if not self._is_void and (order := self._exchange.peek()) and self._is_news(order):
            self._take(order)
        return self._is_void

    def settle(self) -> Order | None:
        """Waits for the average. Returns its command, or None if the round's steps are void."""
        self._sending.result()
        while not self._order and not self._is_void:
            self._take(self._exchange.wait_for(self._is_news))
        return self._order

    def await_sending(self) -> None:
        """Waits until the last round's result has been written."""
        self._sending.result()

    def _is_news(self, order: Order) -> bool:
        return round_of(order) >= self._number and order != self._tried

    def _take(self, order: Order) -> None:
        began, self._tried = time.monotonic(), order
        self._sending.result()
        # The steps build on the last result, so they are void if the host did not count that
        # result.
        if round_of(order) > self._number or not order["counted"]:
            self._is_void = True
        elif self._courier.merge(order):
            self._order = order
        self.merging += time.monotonic() - began
