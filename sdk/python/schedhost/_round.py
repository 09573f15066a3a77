"""One round, as the user's loop sees it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import SupportsFloat, TypedDict

from ._numbers import finite_metrics, valid_metrics, whole_number


class _OptionalSummaryFields(TypedDict, total=False):
    lacks_samples: bool
    """Whether the round was cut short before the script reported its sample count."""


class RoundSummary(_OptionalSummaryFields):
    """What the host is told about a round, along with the round's weights."""

    seconds: float
    round: int
    samples: int
    steps: int
    metrics: dict[str, float]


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
        self._max_steps = steps
        self._max_seconds = seconds
        # This is called after each step, and returns whether to end the round early.
        self._between_steps = between_steps
        self._began = time.monotonic()
        self._steps_taken = 0
        self._samples: int | None = None
        self._metrics: dict[str, float] = {}
        # A `Stepper` sets this, to hand over what it has counted when training stops early.
        self._on_early_stop: Callable[[], None] = lambda: None

    def steps(self) -> Iterator[int]:
        """Yields the round's step numbers, from 0. A second call resumes where the first stopped.

        It ends on the job's `local_steps` or `round_time`, or when the other workers have gone on
        without this one. There is always at least one step.
        """
        while True:
            done = self._check_progress()
            self.progress = (self.number - 1 + done) / self._rounds
            if done == 1:
                return
            self._steps_taken += 1
            yield self._steps_taken - 1

    def report(self, /, *, samples: SupportsFloat | None = None, **metrics: object) -> None:
        """Records the round's sample count and metrics. A later call updates the values it names.

        `samples` is how many examples or tokens this worker trained on in the round, and is its
        weight in the average. Without it the weight is the number of steps taken. A metric that
        is not one finite number is left out with a warning.
        """
        if samples is not None:
            self._samples = whole_number("samples", samples, least=0)
        self._metrics.update(valid_metrics(metrics))

    def _check_progress(self) -> float:
        """Runs `between_steps`, and returns how much of the round is done. 1 ends the round."""
        if self._steps_taken == 0:
            return 0
        if self._between_steps():
            return 1
        done = self._steps_taken / self._max_steps if self._max_steps else 0
        if self._max_seconds:
            elapsed = time.monotonic() - self._began
            # The round ends now if one more step would leave it further from its time limit.
            is_time_up = elapsed + elapsed / self._steps_taken / 2 >= self._max_seconds
            done = 1 if is_time_up else max(done, elapsed / self._max_seconds)
        return done

    def _summary(self, seconds: float) -> RoundSummary:
        return {
            "seconds": seconds,
            "round": self.number,
            "samples": max(self._steps_taken, 1) if self._samples is None else self._samples,
            "steps": self._steps_taken,
            "metrics": finite_metrics(self._metrics),
        }
