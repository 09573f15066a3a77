"""Local SGD for Hugging Face's `Trainer`.

from schedhost.huggingface import LocalSgdCallback

arguments = TrainingArguments(max_steps=schedhost.total_steps(), ...)
Trainer(model=model, args=arguments, callbacks=[LocalSgdCallback()], ...).train()
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from transformers import TrainerCallback

from ._callbacks import (
    is_local_sgd,
    known_loaders,
    known_scheduler,
    refuse_deepspeed,
    refuse_own_resume,
)
from ._data_order import DataOrder
from ._stepper import Stepper

__all__ = ["LocalSgdCallback"]


class LocalSgdCallback(TrainerCallback):
    """Averages the workers at the end of each round, and stops the trainer after the last.

    A replaced or resumed worker continues the run's step count, learning rate and data order.
    Outside a local-SGD job, the callback does nothing. `frozen` is as for `schedhost.rounds()`.
    """

    def __init__(self, *, frozen: Iterable[str] = ()) -> None:
        self._frozen = frozen
        self._stepper: Stepper | None = None
        self._metrics: dict[str, object] = {}
        self._first_step = 0
        self._final_weights: list[tuple[torch.Tensor, torch.Tensor]] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if not is_local_sgd():
            return
        if args.deepspeed:
            refuse_deepspeed()
        if state.global_step:
            refuse_own_resume("resume_from_checkpoint")
        model = parts["model"]
        loaders = known_loaders(parts["train_dataloader"])
        self._stepper = Stepper(
            model,
            frozen=self._frozen,
            optimizer=parts["optimizer"],
            scheduler=known_scheduler(parts["lr_scheduler"]),
            loader=DataOrder(loaders, args.gradient_accumulation_steps, has_epochs=True),
        )
        if self._stepper.round is not None:
            self._first_step = self._stepper.round.step
            state.global_step = self._first_step
            return
        # The job is over, but the trainer cannot be stopped before its first step.
        trained = (it for it in model.parameters() if it.requires_grad)
        tensors = [_local_part(it) for it in chain(trained, model.buffers())]
        self._final_weights = [(it, it.to("cpu", copy=True)) for it in tensors]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stepper is None:
            return
        while self._final_weights:
            tensor, final = self._final_weights.pop()
            tensor.copy_(final)
        samples = args.train_batch_size * args.gradient_accumulation_steps
        if not self._stepper.step(samples=samples, **self._metrics):
            control.should_training_stop = True
        self._finish_if_stopping(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if not logs or "loss" not in logs:
            return
        loss = float(logs["loss"])
        if "loss" not in self._metrics:
            # The trainer divides its first loss by steps that this worker has skipped, too.
            loss *= state.global_step / max(state.global_step - self._first_step, 1)
        self._metrics["loss"] = loss

    def _finish_if_stopping(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Ends this worker's rounds before the trainer saves, or loads its best checkpoint."""
        if self._stepper is not None and control.should_training_stop:
            self._stepper.finish()

    on_epoch_end = on_evaluate = on_save = _finish_if_stopping

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stepper is not None:
            self._stepper.finish()


def _local_part(tensor: Any) -> torch.Tensor:
    tensor = tensor.detach()
    local: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local
