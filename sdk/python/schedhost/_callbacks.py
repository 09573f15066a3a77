"""What the callbacks for training frameworks have in common."""

from __future__ import annotations

import os
from typing import NoReturn

from ._error import Error, warn
from ._schedule import Schedule, as_list


def is_local_sgd() -> bool:
    return "SCHEDHOST_EXCHANGE" in os.environ and "SCHEDHOST_ROUNDS" in os.environ


def refuse_deepspeed() -> NoReturn:
    raise Error(
        "DeepSpeed keeps its own copy of the weights, which would undo each average; "
        "train with DDP or FSDP2 instead"
    )


def refuse_own_resume(argument: str) -> NoReturn:
    raise Error(
        f"the trainer was given `{argument}`, but in local SGD the callback continues the run; "
        "load only the checkpoint's weights into the model"
    )


# The script did not choose to pass its scheduler and its loaders to schedhost, so one of an unknown
# kind must not fail the job.


def known_loaders(loader: object) -> list[object]:
    return [it for it in as_list(loader) if hasattr(it, "batch_sampler")]


def known_scheduler(scheduler: object) -> object:
    try:
        Schedule(None, scheduler)
    except Error:
        warn("this kind of scheduler cannot be continued, so it starts afresh in a replaced worker")
        return None
    return scheduler
