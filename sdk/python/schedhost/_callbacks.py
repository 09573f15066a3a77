"""What the callbacks for training frameworks have in common."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ._data_order import DataOrder
from ._error import Error, warn
from ._schedule import Schedule, as_list
from ._stepper import Stepper


def start_stepper(
    model: object,
    *,
    frozen: Iterable[str],
    optimizer: object,
    scheduler: object,
    loader: object,
    batches_per_step: int,
) -> Stepper | None:
    """Joins the job's rounds. Outside local SGD it returns None, and the trainer runs as it is."""
    if "SCHEDHOST_EXCHANGE" not in os.environ or "SCHEDHOST_ROUNDS" not in os.environ:
        return None
    # The script did not choose to pass these, so one of an unknown kind must not fail the job.
    try:
        Schedule(optimizer, scheduler)
    except Error:
        warn("this kind of scheduler cannot be continued, so it starts afresh in a replaced worker")
        scheduler = None
    loaders = [it for it in as_list(loader) if hasattr(it, "batch_sampler")]
    data_order = DataOrder(loaders, batches_per_step, has_epochs=True)
    return Stepper(
        model, frozen=frozen, optimizer=optimizer, scheduler=scheduler, loader=data_order
    )
