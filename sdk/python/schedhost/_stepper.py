"""Runs rounds for a training framework that has its own loop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import SupportsFloat

from ._numbers import whole_number
from ._round import Round
from ._round_iterator import RoundIterator
from ._worker import DEFAULT_LOCAL_STEPS, DEFAULT_ROUNDS
from ._worker import rounds as iterate_rounds


class Stepper:
    """An alternative to `rounds()` that is called once per step. It takes the same arguments.

    Make it before training, since it waits for the first weights:

        sync = schedhost.Stepper(model)
        ...
        if not sync.step(samples=len(batch), loss=loss):  # after each optimiser step
            stop_training()
        ...
        sync.finish()  # in case the trainer stopped by itself
    """

    round: Round | None
    """The round under way. None once the job is over, which a late joiner may find at once."""

    def __init__(
        self,
        model: object,
        *,
        rounds: int = DEFAULT_ROUNDS,
        local_steps: int = DEFAULT_LOCAL_STEPS,
        frozen: Iterable[str] = (),
        seed: int | None = None,
        optimizer: object = None,
        scheduler: object = None,
        loader: object = None,
    ) -> None:
        self._samples: int | None = None
        self._metrics: dict[str, object] = {}
        self._rounds = iterate_rounds(
            model,
            rounds=rounds,
            local_steps=local_steps,
            frozen=frozen,
            seed=seed,
            optimizer=optimizer,
            scheduler=scheduler,
            loader=loader,
        )
        self._steps = self._iterate_steps()
        self.round = next(self._steps, None)

    def step(self, /, *, samples: SupportsFloat | None = None, **metrics: object) -> bool:
        """Counts one step, and averages if it ends a round. Returns whether to go on training.

        `samples` is this step's count. A round reports their sum and each metric's latest value,
        which is read only then, so passing a GPU tensor does not stall every step.
        """
        if samples is not None:
            self._samples = (self._samples or 0) + whole_number("samples", samples, least=0)
        self._metrics.update(metrics)
        self.round = next(self._steps, None)
        return self.round is not None

    def finish(self) -> None:
        """Ends training, as `break` ends the loop over `rounds()`.

        The steps made so far count, and the model then holds the job's final average. If the job
        is over already, this does nothing.
        """
        if isinstance(self._rounds, RoundIterator):
            self._rounds.close()
        self._steps = iter(())
        self.round = None

    def _iterate_steps(self) -> Iterator[Round]:
        """Yields the current round once before each step."""
        while (rnd := next(self._rounds, None)) is not None:
            self._samples = None
            self._metrics = {}
            rnd._on_early_stop = partial(self._report_early_stop, rnd)
            for _ in rnd.steps():
                yield rnd
            rnd.report(samples=self._samples, **self._metrics)

    def _report_early_stop(self, rnd: Round) -> None:
        # The round counts a step when it begins, and the trainer never made the last one.
        rnd._steps_taken -= 1
        rnd.report(samples=self._samples, **self._metrics)
