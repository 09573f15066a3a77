"""Begins each round in one process, and puts its seeds, schedule and data where the run is."""

from __future__ import annotations

import os
from collections.abc import Callable

from ._commands import TrainCommand
from ._data_order import DataOrder
from ._error import warn
from ._group import Group
from ._round import Round
from ._schedule import Schedule
from ._seeds import Seeds, process_seed


class RoundStarter:
    def __init__(
        self, group: Group, seed: int | None, schedule: Schedule, data_order: DataOrder
    ) -> None:
        self.schedule = schedule
        self._group = group
        self._given_seed = seed
        self._data_order = data_order
        self._slot = int(os.environ["SCHEDHOST_RANK"])
        self._slots = int(os.environ["SCHEDHOST_WORLD_SIZE"])
        self._seeds: Seeds | None = None

    @property
    def script_seed(self) -> int:
        assert self._seeds
        return self._seeds.from_script

    def start(
        self,
        command: TrainCommand,
        *,
        between_steps: Callable[[], bool],
        agree_on_progress: Callable[[float], float],
        script_seed: int | None = None,
    ) -> Round:
        """Returns the command's round. A follower gives the main process's `script_seed`."""
        if self._seeds is None:
            self._seeds = Seeds(self._given_seed)
            self._join(
                command, self._seeds, self.script_seed if script_seed is None else script_seed
            )
        self.schedule.move_to(command["schedule"], has_kept_up=command["counted"])
        return Round(
            number=command["round"],
            rounds=command["rounds"],
            step=command["step"],
            steps=command["steps"],
            seconds=command["seconds"],
            between_steps=between_steps,
            agree_on_progress=agree_on_progress,
            seed=self._seeds.for_round(process_seed(command["seed"], self._group)),
            rank=self._slot,
            world_size=self._slots,
            group=self._group,
        )

    def _join(self, command: TrainCommand, seeds: Seeds, script_seed: int) -> None:
        """Prepares this process for its first round."""
        is_late = command["round"] > 1
        # The only process of a job keeps its generators, unless it was given a seed, or replaces an
        # earlier worker whose batches it would repeat.
        if self._slots * self._group.size > 1 or is_late or self._given_seed is not None:
            seeds.reseed(command["seed"], self._group)
        self._data_order.begin(
            script_seed, self._slot, self._slots, self._group, command["round"], command["step"]
        )
        if is_late and not self.schedule and self._group.rank == 0:
            warn(
                f"this worker starts in round {command['round']}, at step {command['step']}, and "
                "any learning-rate schedule of its own starts again from the beginning; pass "
                "`optimizer` and `scheduler` to rounds(), or compute the rate from rnd.step"
            )
