"""One round, as the user's loop sees it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import SupportsFloat

from . import _numbers


class Round:
    """A stretch of local training between two averages."""

    number: int
    """The round's number, counted from 1."""
    rank: int
    """This worker's slot, from 0."""
    world_size: int
    """The number of slots."""
    seed: int
    """A seed that differs by slot and round, and depends on the seed that the script set."""
    progress: float
    """How much of the whole job is done, from 0 to 1. It advances with `steps()`."""

    def __init__(
        self,
        *,
        number: int,
        rounds: int,
        steps: int | None,
        seed: int,
        rank: int,
        world_size: int,
        seconds: float | None = None,
        between_steps: Callable[[], bool] = lambda: False,
    ) -> None:
        self.number = number
        self.rank = rank
        self.world_size = world_size
        self.seed = seed
        self.progress = (number - 1) / rounds
        self._rounds = rounds
        self._steps = steps
        self._seconds = seconds
        self._between_steps = between_steps  # This returns whether to stop.
        self._began = time.monotonic()
        self._taken = 0
        self._samples: int | None = None
        self._metrics: dict[str, float] = {}
        # A `Stepper` sets this, to hand over what it has counted when training stops early.
        self._before_leaving: Callable[[], None] = lambda: None

    def steps(self) -> Iterator[int]:
        """Yields the round's step numbers, from 0. A second call resumes where the first stopped.

        It ends on the job's `local_steps` or `round_time`, or when the other workers have gone on
        without this one. There is always at least one step.
        """
        while True:
            done = self._share_done()
            self.progress = (self.number - 1 + done) / self._rounds
            if done == 1:
                return
            self._taken += 1
            yield self._taken - 1

    def report(self, /, *, samples: SupportsFloat | None = None, **metrics: object) -> None:
        """Records the round's sample count and metrics. A later call updates the values it names.

        `samples` is how many examples or tokens this worker trained on in the round, and is its
        weight in the average. Without it the weight is the number of steps taken. A metric that
        is not one finite number is left out with a warning.
        """
        if samples is not None:
            self._samples = _numbers.count("samples", samples, least=0)
        self._metrics.update(_numbers.metrics(metrics))

    def _share_done(self) -> float:
        if self._taken == 0:
            return 0
        if self._between_steps():
            return 1
        done = self._taken / self._steps if self._steps else 0
        if self._seconds:
            elapsed = time.monotonic() - self._began
            # Stop at whichever end of a step is nearer to the time.
            is_up = elapsed + elapsed / self._taken / 2 >= self._seconds
            done = 1 if is_up else max(done, elapsed / self._seconds)
        return done

    def _summary(self) -> dict[str, object]:
        return {
            "round": self.number,
            "samples": max(self._taken, 1) if self._samples is None else self._samples,
            "steps": self._taken,
            "metrics": _numbers.finite(self._metrics),
        }
