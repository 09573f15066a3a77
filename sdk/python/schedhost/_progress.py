"""Reports a job's progress and throughput to the host."""

from __future__ import annotations

import atexit
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from ._exchange import Exchange
from ._numbers import whole_number

_MESSAGE_INTERVAL_SECONDS = 1.0
# Throughput is the mean over this many intervals.
_THROUGHPUT_WINDOW = 10


class _Sample(NamedTuple):
    time: float
    step: int


class ProgressReporter:
    """Turns step counts into progress messages, at most one in each interval."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=_THROUGHPUT_WINDOW)
        self._unsent: dict[str, float] = {}

    def record(self, now: float, step: int, total: int | None) -> None:
        if self._samples and step < self._samples[-1].step:
            # The script has begun to count again, as for a new epoch.
            self._samples.clear()
        if total is not None:
            self._unsent["progress"] = min(step / total, 1.0)
        if self._samples and now > self._samples[0].time:
            oldest = self._samples[0]
            self._unsent["throughput"] = (step - oldest.step) / (now - oldest.time)
        if not self._samples or now - self._samples[-1].time >= _MESSAGE_INTERVAL_SECONDS:
            self._samples.append(_Sample(now, step))
            self.flush()
        elif step == total:
            self.flush()

    def flush(self) -> None:
        metrics = self._unsent
        self._unsent = {}
        if metrics and (exchange := Exchange.from_environment()):
            # A full disk is no reason to end the training.
            with suppress(OSError):
                exchange.send("report", metrics=metrics)


_reporter = ProgressReporter()
atexit.register(_reporter.flush)


def progress(step: int, total: int | None = None) -> None:
    """Reports that `step` steps are done, out of `total` if that is known.

    This sets the job's metrics `progress` and `throughput`, in steps a second. It is cheap
    enough to call at every step. Outside schedhost it does nothing.
    """
    step = whole_number("step", step, least=0)
    total = None if total is None else whole_number("total", total, least=1)
    _reporter.record(time.monotonic(), step, total)
