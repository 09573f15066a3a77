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

from ._callbacks import start_stepper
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
        self._final_weights: list[tuple[torch.Tensor, torch.Tensor]] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        model = parts["model"]
        self._stepper = start_stepper(
            model,
            frozen=self._frozen,
            optimizer=parts["optimizer"],
            scheduler=parts["lr_scheduler"],
            loader=parts["train_dataloader"],
            batches_per_step=args.gradient_accumulation_steps,
        )
        if self._stepper is None:
            return
        if self._stepper.round is not None:
            state.global_step = self._stepper.round.step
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
        elif control.should_training_stop:
            # The trainer may now evaluate and save, which it should do with the final average.
            self._stepper.finish()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if logs and "loss" in logs:
            self._metrics["loss"] = float(logs["loss"])

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stepper is not None:
            self._stepper.finish()


def _local_part(tensor: Any) -> torch.Tensor:
    tensor = tensor.detach()
    local: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local
