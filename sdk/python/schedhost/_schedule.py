"""Keeps a worker's learning rate where the run's is, even if the worker has just started."""

from __future__ import annotations

import copy
import json
import warnings
from typing import Any

from ._error import Error, warn

# This is what `ReduceLROnPlateau` remembers. It follows the loss, so its steps cannot be replayed.
_PLATEAU_STATE = ("best", "cooldown_counter", "last_epoch", "num_bad_epochs")
_MAX_REPLAYED_STEPS = 20_000_000


class Schedule:
    """The script's optimisers and schedulers. It is false if the script gave none."""

    def __init__(self, optimizer: object, scheduler: object) -> None:
        schedulers = [part for given in as_list(scheduler) for part in _parts(given)]
        self._plateaus = [it for it in schedulers if hasattr(it, "num_bad_epochs")]
        self._replayable = [it for it in schedulers if it not in self._plateaus]
        optimizers = [*as_list(optimizer), *(it.optimizer for it in schedulers)]
        for given in optimizers:
            if not hasattr(given, "param_groups"):
                raise Error(f"optimizer is a {type(given).__name__}; give a torch.optim.Optimizer")
        self._optimizers = optimizers
        self._initial_states = [copy.deepcopy(it.state_dict()) for it in self._replayable]
        self._initial_rates = self._rates()

    def __bool__(self) -> bool:
        return bool(self._optimizers)

    def position(self) -> str:
        """Describes where the schedule is, for `move_to` in another worker."""
        return json.dumps(
            {
                "steps": [it.last_epoch for it in self._replayable],
                "plateaus": [
                    [float(getattr(it, name)) for name in _PLATEAU_STATE] for it in self._plateaus
                ],
                "rates": self._rates(among=self._unscheduled_groups()),
            }
        )

    def move_to(self, position: str | None, *, has_kept_up: bool) -> None:
        """Moves to a position. A worker that took part in the last round only moves forward."""
        if not self or position is None:
            return
        try:
            self._move_to(json.loads(position), has_kept_up)
        # The position comes from another machine, and a scheduler may refuse it in any way.
        except Exception as error:
            warn(f"the learning rate cannot be put where the other workers' is ({error})")

    def _move_to(self, target: dict[str, Any], has_kept_up: bool) -> None:
        if max(target["steps"], default=0) > _MAX_REPLAYED_STEPS:
            raise ValueError("its schedule has too many steps")
        pairs = list(zip(self._replayable, target["steps"]))
        if not has_kept_up and any(it.last_epoch > steps for it, steps in pairs):
            self._rewind()
        with warnings.catch_warnings():
            # PyTorch warns of a scheduler that steps before its optimiser has.
            warnings.simplefilter("ignore")
            # Schedulers that share an optimiser build on each other's rates, so they take turns.
            for _ in range(max((steps - it.last_epoch for it, steps in pairs), default=0)):
                for scheduler, steps in pairs:
                    if scheduler.last_epoch < steps:
                        scheduler.step()
        if not has_kept_up:
            for scheduler, values in zip(self._plateaus, target["plateaus"]):
                for name, value in zip(_PLATEAU_STATE, values):
                    setattr(scheduler, name, value if name == "best" else int(value))
            _set_rates(self._unscheduled_groups(), target["rates"])

    def _rewind(self) -> None:
        for scheduler, state in zip(self._replayable, self._initial_states):
            scheduler.load_state_dict(copy.deepcopy(state))
        _set_rates(_groups(self._optimizers), self._initial_rates)

    def _unscheduled_groups(self) -> list[dict[str, Any]]:
        """Returns the parameter groups whose rates a replay of steps would not bring back."""
        replayed = {id(group) for group in _groups([it.optimizer for it in self._replayable])}
        replayed -= {id(group) for group in _groups([it.optimizer for it in self._plateaus])}
        return [group for group in _groups(self._optimizers) if id(group) not in replayed]

    def _rates(self, among: list[dict[str, Any]] | None = None) -> list[float | None]:
        groups = _groups(self._optimizers) if among is None else among
        return [None if group.get("lr") is None else float(group["lr"]) for group in groups]


def as_list(given: object) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, (list, tuple)) else [given]


def _parts(scheduler: Any) -> list[Any]:
    """Returns the schedulers that count their own steps, without the wrappers around them."""
    if isinstance(getattr(scheduler, "last_epoch", None), int) and hasattr(scheduler, "optimizer"):
        return [scheduler]
    # These are the attributes of `ChainedScheduler`, and of Accelerate's wrapper.
    inner = getattr(scheduler, "_schedulers", None) or getattr(scheduler, "scheduler", None)
    if inner is None:
        raise Error(
            f"scheduler is a {type(scheduler).__name__}, whose position schedhost cannot read; "
            "give one from torch.optim.lr_scheduler, or leave it out and drive it with rnd.step"
        )
    return [part for it in as_list(inner) for part in _parts(it)]


def _groups(optimizers: list[Any]) -> list[dict[str, Any]]:
    return list({id(group): group for it in optimizers for group in it.param_groups}.values())


def _set_rates(groups: list[dict[str, Any]], rates: list[float | None]) -> None:
    for group, rate in zip(groups, rates):
        if hasattr(group.get("lr"), "fill_"):
            group["lr"].fill_(rate)
        elif rate is not None:
            group["lr"] = rate
