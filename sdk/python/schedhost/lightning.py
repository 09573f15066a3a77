"""Local SGD for PyTorch Lightning.

from schedhost.lightning import LocalSgdCallback

Trainer(max_steps=schedhost.total_steps(), callbacks=[LocalSgdCallback()]).fit(model, loader)
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from typing import Any

from ._callbacks import (
    is_local_sgd,
    known_loaders,
    known_scheduler,
    refuse_deepspeed,
    refuse_own_resume,
)
from ._data_order import DataOrder
from ._stepper import Stepper
from ._trainer import batch_size_of

__all__ = ["LocalSgdCallback"]

# Lightning is published under two names, and a trainer accepts only its own package's classes.
_PACKAGE = "pytorch_lightning" if "pytorch_lightning" in sys.modules else "lightning.pytorch"
_Callback: Any = importlib.import_module(_PACKAGE).Callback


class LocalSgdCallback(_Callback):  # type: ignore[misc]
    """Averages the workers at the end of each round, and stops the trainer after the last.

    A replaced or resumed worker continues the run's step, epoch, learning rate and data order.
    Outside a local-SGD job, the callback does nothing. `frozen` is as for `schedhost.rounds()`.
    """

    def __init__(self, *, frozen: Iterable[str] = ()) -> None:
        self._frozen = frozen
        self._stepper: Stepper | None = None
        self._data_order: DataOrder | None = None
        self._last_global_step = 0
        self._samples = 0
        # These batches of the first epoch were taken by earlier workers.
        self._skipped_batches = 0

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if not is_local_sgd():
            return
        if type(trainer.strategy).__name__ == "DeepSpeedStrategy":
            refuse_deepspeed()
        if trainer.global_step:
            refuse_own_resume("ckpt_path")
        # With `limit_train_batches`, the trainer's epochs are not the loader's.
        has_epochs = trainer.limit_train_batches == 1 and isinstance(
            trainer.limit_train_batches, float
        )
        self._data_order = DataOrder(
            _loaders(trainer), trainer.accumulate_grad_batches, has_epochs=has_epochs
        )
        self._stepper = Stepper(
            module,
            frozen=self._frozen,
            optimizer=trainer.optimizers,
            scheduler=known_scheduler([it.scheduler for it in trainer.lr_scheduler_configs]),
            loader=self._data_order,
        )
        if self._stepper.round is None:
            _stop(trainer)
            return
        if self._stepper.round.step > 0:
            self._move_to(trainer, module, self._stepper.round.step)
        self._last_global_step = trainer.global_step
        # The trainer has made an iterator with the old order, which it would use in epoch 0.
        if trainer.current_epoch == 0:
            iter(trainer.fit_loop._data_fetcher)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        # With `reload_dataloaders_every_n_epochs`, the trainer may have made new loaders.
        if self._data_order is not None:
            self._data_order.adopt(_loaders(trainer), trainer.current_epoch, self._skipped_batches)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        # The trainer resets these counts when an epoch begins, so they cannot be set any earlier.
        if self._skipped_batches:
            _add(trainer.fit_loop.epoch_loop.batch_progress.current, self._skipped_batches)
            fetcher = trainer.fit_loop._data_fetcher
            fetcher.fetched += self._skipped_batches
            self._skipped_batches = 0

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        self._samples += batch_size_of(batch) or 1
        # With gradient accumulation, most batches end without a step.
        if self._stepper is None or trainer.global_step == self._last_global_step:
            return
        self._last_global_step = trainer.global_step
        metrics = (
            {"loss": outputs["loss"]} if isinstance(outputs, dict) and "loss" in outputs else {}
        )
        samples = self._samples
        self._samples = 0
        if not self._stepper.step(samples=samples, **metrics):
            _stop(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._stepper is not None:
            self._stepper.finish()

    def _move_to(self, trainer: Any, module: Any, step: int) -> None:
        """Sets the trainer's counters as a checkpoint from that step would."""
        loop = trainer.fit_loop.epoch_loop
        if module.automatic_optimization:
            loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        else:
            loop.manual_optimization.optim_step_progress.total.completed = step * len(
                trainer.optimizers
            )
        loop._batches_that_stepped = step
        if trainer.num_training_batches != float("inf"):
            accumulated = trainer.accumulate_grad_batches
            epoch, steps = divmod(step, -(-trainer.num_training_batches // accumulated))
            progress = trainer.fit_loop.epoch_progress
            for tracker in (progress.current, progress.total):
                _add(tracker, epoch - tracker.completed)
            self._skipped_batches = steps * accumulated


def _loaders(trainer: Any) -> list[object]:
    return known_loaders(trainer.fit_loop._combined_loader.flattened)


def _add(tracker: Any, count: int) -> None:
    for name in ("ready", "started", "processed", "completed"):
        setattr(tracker, name, getattr(tracker, name) + count)


def _stop(trainer: Any) -> None:
    # Any further step would spoil the final average, so the trainer's minimum length cannot apply.
    trainer.fit_loop.min_epochs = None
    trainer.fit_loop.epoch_loop.min_steps = None
    trainer.should_stop = True
