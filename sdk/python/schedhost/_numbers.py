"""Validates numbers from the user's code, which may be Python, NumPy or PyTorch scalars."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ._error import Error, warn

_LARGEST_COUNT = 2**53  # Up to here a float holds every whole number.
# These are the host's limits.
METRICS_PER_MESSAGE = 100
_MOST_NAMES = 1000
_LONGEST_NAME = 200

_names: set[str] = set()
_warned_about: set[str] = set()


def metrics(values: Mapping[str, object]) -> dict[str, float]:
    """Returns the valid metrics. A bad one only warns, so a finished training is not lost."""
    converted = {}
    for name, value in values.items():
        number = _scalar(value)
        if number is None:
            _leave_out(name, f"it is {reprlib.repr(value)}; report a single number")
        elif not name.isprintable() or len(name.encode()) > _LONGEST_NAME:
            _leave_out(name, f"give it a printable name of at most {_LONGEST_NAME} bytes")
        elif name not in _names and len(_names) >= _MOST_NAMES:
            _leave_out(name, f"a process may report at most {_MOST_NAMES} different names")
        else:
            _names.add(name)
            converted[name] = number
    return converted


def finite(values: Mapping[str, float]) -> dict[str, float]:
    """Returns the finite values, up to the number that fit in one message to the host."""
    kept: dict[str, float] = {}
    for name, value in values.items():
        if not math.isfinite(value):
            _leave_out(name, f"it is {value}; if training diverged, lower the learning rate")
        elif len(kept) == METRICS_PER_MESSAGE:
            _leave_out(name, f"a round may have at most {METRICS_PER_MESSAGE} metrics")
        else:
            kept[name] = value
    return kept


def count(name: str, value: object, *, least: int) -> int:
    number = None if isinstance(value, bool) else _scalar(value)
    if number is None or not number.is_integer() or not least <= number <= _LARGEST_COUNT:
        raise Error(f"{name} is {reprlib.repr(value)}; give a whole number from {least} to 2**53")
    return int(number)


def _leave_out(name: str, reason: str) -> None:
    if name not in _warned_about:
        _warned_about.add(name)
        warn(f"metric {name!r} is left out: {reason}")


def _scalar(value: Any) -> float | None:
    # Each library raises an error of its own for an array of several numbers.
    with suppress(Exception):
        number = value.item() if hasattr(value, "item") else value
        if hasattr(number, "__float__"):
            return float(number)
    return None
