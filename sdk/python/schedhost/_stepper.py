"""Rounds for a trainer that owns its loop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import SupportsFloat

from . import _numbers, _worker
from ._round import Round


class Stepper:
    """`rounds()` as one call a step. It takes the same arguments.

    Make it before training, since it waits for the first weights, and give the trainer no step
    limit of its own:

        sync = schedhost.Stepper(model)
        ...
        if not sync.step(samples=len(batch), loss=loss):  # after each optimiser step
            stop_training()
    """

    round: Round | None
    """The round under way. None once the job is over, which a late joiner may find at once."""

    def __init__(
        self,
        model: object,
        *,
        rounds: int = _worker.DEFAULT_ROUNDS,
        local_steps: int = _worker.DEFAULT_LOCAL_STEPS,
        frozen: Iterable[str] = (),
    ) -> None:
        self._samples: int | None = None
        self._metrics: dict[str, SupportsFloat] = {}
        self._steps = self._walk(
            _worker.rounds(model, rounds=rounds, local_steps=local_steps, frozen=frozen)
        )
        self.round = next(self._steps, None)

    def step(self, /, *, samples: SupportsFloat | None = None, **metrics: SupportsFloat) -> bool:
        """Counts one step, and averages if it ends a round. Returns whether to go on training.

        `samples` is this step's count. A round reports their sum and each metric's latest value,
        which is read only then, so passing a GPU tensor does not stall every step.
        """
        if samples is not None:
            self._samples = (self._samples or 0) + _numbers.count("samples", samples, least=0)
        self._metrics.update(metrics)
        self.round = next(self._steps, None)
        return self.round is not None

    def _walk(self, rounds: Iterator[Round]) -> Iterator[Round]:
        for rnd in rounds:
            self._samples, self._metrics = None, {}
            for _ in rnd.steps():
                yield rnd
            rnd.report(samples=self._samples, **self._metrics)
