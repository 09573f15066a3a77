"""One round, as the user's loop sees it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import SupportsFloat, TypedDict

from ._group import Group
from ._numbers import finite_metrics, valid_metrics, whole_number


class _OptionalSummaryFields(TypedDict, total=False):
    lacks_samples: bool
    """Whether the script has not reported its samples, which matters if the round was cut short."""
    schedule: str
    """The position of the learning-rate schedule."""


class RoundSummary(_OptionalSummaryFields):
    """What the host is told about a round, along with the round's weights."""

    seconds: float
    round: int
    samples: int
    steps: int
    metrics: dict[str, float]


def combine_summaries(summaries: list[RoundSummary]) -> tuple[RoundSummary, list[float]]:
    """Returns the summary of a worker with several processes, and each process's share of it."""
    reported = [it["samples"] for it in summaries if not it.get("lacks_samples")]
    # If only some processes have counted their samples, the others are taken to have as many.
    typical = sum(reported) // len(reported) if any(reported) else None
    samples = [(typical if it.get("lacks_samples") else None) or it["samples"] for it in summaries]
    shares = [count / (sum(samples) or 1) for count in samples]
    metrics = {}
    for name in {name: None for it in summaries for name in it["metrics"]}:
        values = [
            (it["metrics"][name], count or 1)
            for it, count in zip(summaries, samples)
            if name in it["metrics"]
        ]
        total = sum(count for _, count in values)
        metrics[name] = sum(value * (count / total) for value, count in values)
    combined = summaries[0].copy()
    combined["samples"] = sum(samples)
    combined["metrics"] = finite_metrics(metrics)
    combined["lacks_samples"] = typical is None and combined.get("lacks_samples", False)
    return combined, shares


class Round:
    """A stretch of local training between two averages."""

    number: int
    """The round's number, counted from 1."""
    rank: int
    """This worker's slot, from 0."""
    world_size: int
    """The number of slots."""
    process_rank: int
    """This process's number among those of all the workers. Without torchrun, it is `rank`."""
    process_count: int
    """The number of processes in all the slots."""
    step: int
    """The global step: how many steps the run has taken before the current one."""
    seed: int
    """A seed that differs by slot, process and round, and depends on the script's own seed."""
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
        step: int,
        group: Group,
        seconds: float | None = None,
        between_steps: Callable[[], bool] = lambda: False,
        agree_on_progress: Callable[[float], float] = lambda done: done,
    ) -> None:
        self.number = number
        self.rank = rank
        self.world_size = world_size
        self.process_rank = rank * group.size + group.rank
        self.process_count = world_size * group.size
        self.step = step
        self.seed = seed
        self.progress = (number - 1) / rounds
        self._rounds = rounds
        self._max_steps = steps
        self._max_seconds = seconds
        # This is called after each step, and returns whether to end the round early.
        self._between_steps = between_steps
        # This turns this process's view of how much is done into that of the whole worker.
        self._agree_on_progress = agree_on_progress
        self._first_step = step
        self._began = time.monotonic()
        self._steps_taken = 0
        self._has_ended = False
        self._samples: int | None = None
        self._metrics: dict[str, float] = {}
        # A `Stepper` sets this, to hand over what it has counted when training stops early.
        self._on_early_stop: Callable[[], None] = lambda: None

    def steps(self) -> Iterator[int]:
        """Yields the round's step numbers, from 0. A second call resumes where the first stopped.

        It ends on the job's `local_steps` or `round_time`, or when the other workers have gone on
        without this one. There is always at least one step.
        """
        while not self._has_ended:
            self.step = self._first_step + self._steps_taken
            done = self._agree_on_progress(self._check_progress()) if self._steps_taken else 0
            self.progress = (self.number - 1 + done) / self._rounds
            self._has_ended = done == 1
            if not self._has_ended:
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
            "lacks_samples": self._samples is None,
        }
