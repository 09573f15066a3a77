"""The commands that the host sends a worker: see docs/contributing/worker-protocol.md."""

from __future__ import annotations

import math
from typing import Literal, TypedDict, Union


class ShareCommand(TypedDict):
    """Asks for the worker's initial weights, from which the job's model starts."""

    type: Literal["share"]
    frozen: list[str]
    """The frozen tensors that the host wants as well."""


class _LoadFields(TypedDict):
    """The fields that say how to load the job's model."""

    patch: bool
    """Whether to load `patch.safetensors` first, which corrects some frozen tensors."""
    counted: bool
    """Whether the worker's last result is part of this model."""
    compress: str | None
    """The codec's name, if results and updates are compressed differences."""
    update: int | None
    """The round whose update leads to this model, if an update was sent."""
    differing: int | None
    """The round of this model, if only the tensors that differ from the worker's were sent."""


class RoundSettings(TypedDict):
    """A round's seed and limits. The round ends at whichever limit it reaches first."""

    steps: int | None
    seconds: float | None
    seed: int


class TrainCommand(_LoadFields, RoundSettings):
    """Tells the worker to load the job's model and train it for one round."""

    type: Literal["train"]
    round: int
    rounds: int
    step: int
    """The global step at which the round begins."""
    schedule: str | None
    """The position of the learning-rate schedule, as some worker last described it."""
    ahead: RoundSettings | None
    """The next round's settings, if the worker is to begin it without waiting for a command."""


class FinishCommand(_LoadFields):
    """Tells the worker to load the final model and end its loop."""

    type: Literal["finish"]
    leader: bool


LoadCommand = Union[TrainCommand, FinishCommand]
Command = Union[ShareCommand, TrainCommand, FinishCommand]


def round_of(command: Command) -> float:
    """Returns a command's round. `share` comes before every round, and `finish` after them all."""
    if command["type"] == "train":
        return command["round"]
    return math.inf if command["type"] == "finish" else 0
