"""Reports a job's progress and throughput to the host."""

from __future__ import annotations

import atexit
import time
from collections import deque
from contextlib import suppress

from . import _numbers
from ._exchange import Exchange

_PERIOD = 1.0  # Seconds between messages.
_WINDOW = 10  # Throughput is the mean over so many periods.


class Pace:
    """Turns step counts into progress messages, at most one in each period."""

    def __init__(self) -> None:
        self._marks: deque[tuple[float, int]] = deque(maxlen=_WINDOW)
        self._unsent: dict[str, float] = {}

    def note(self, now: float, step: int, total: int | None) -> None:
        if self._marks and step < self._marks[-1][1]:
            self._marks.clear()
        if total is not None:
            self._unsent["progress"] = min(step / total, 1.0)
        if self._marks and now > self._marks[0][0]:
            began, first = self._marks[0]
            self._unsent["throughput"] = (step - first) / (now - began)
        if not self._marks or now - self._marks[-1][0] >= _PERIOD:
            self._marks.append((now, step))
            self.flush()
        elif step == total:
            self.flush()

    def flush(self) -> None:
        metrics, self._unsent = self._unsent, {}
        if metrics and (exchange := Exchange.from_environment()):
            # A full disk is no reason to end the training.
            with suppress(OSError):
                exchange.send("report", metrics=metrics)


_pace = Pace()
atexit.register(_pace.flush)


def progress(step: int, total: int | None = None) -> None:
    """Reports that `step` steps are done, out of `total` if that is known.

    This sets the job's metrics `progress` and `throughput`, in steps a second. It is cheap
    enough to call at every step. Outside schedhost it does nothing.
    """
    step = _numbers.count("step", step, least=0)
    total = None if total is None else _numbers.count("total", total, least=1)
    _pace.note(time.monotonic(), step, total)
