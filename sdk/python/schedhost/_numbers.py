"""Validates numbers from the user's code, which may be Python, NumPy or PyTorch scalars."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ._error import Error, warn

# A float can represent every whole number up to this one.
_MAX_WHOLE_NUMBER = 2**53
# These are the host's limits.
METRICS_PER_MESSAGE = 100
_MAX_NAMES = 1000
_MAX_NAME_BYTES = 200

_reported_names: set[str] = set()
_warned_about: set[str] = set()


def valid_metrics(values: Mapping[str, object]) -> dict[str, float]:
    """Returns the valid metrics. A bad one only warns, so a finished training is not lost."""
    converted = {}
    for name, value in values.items():
        number = _to_float(value)
        if number is None:
            _warn_left_out(name, f"it is {reprlib.repr(value)}; report a single number")
        elif not name.isprintable() or len(name.encode()) > _MAX_NAME_BYTES:
            _warn_left_out(name, f"give it a printable name of at most {_MAX_NAME_BYTES} bytes")
        elif name not in _reported_names and len(_reported_names) >= _MAX_NAMES:
            _warn_left_out(name, f"a process may report at most {_MAX_NAMES} different names")
        else:
            _reported_names.add(name)
            converted[name] = number
    return converted


def finite_metrics(values: Mapping[str, float]) -> dict[str, float]:
    """Returns the finite values, up to the number that fit in one message to the host."""
    kept: dict[str, float] = {}
    for name, value in values.items():
        if not math.isfinite(value):
            _warn_left_out(name, f"it is {value}; if training diverged, lower the learning rate")
        elif len(kept) == METRICS_PER_MESSAGE:
            _warn_left_out(name, f"a round may have at most {METRICS_PER_MESSAGE} metrics")
        else:
            kept[name] = value
    return kept


def whole_number(name: str, value: object, *, least: int) -> int:
    """Returns the argument `name` as an int, or raises an `Error` that says what is allowed."""
    number = None if isinstance(value, bool) else _to_float(value)
    if number is None or not number.is_integer() or not least <= number <= _MAX_WHOLE_NUMBER:
        raise Error(f"{name} is {reprlib.repr(value)}; give a whole number from {least} to 2**53")
    return int(number)


def _warn_left_out(name: str, reason: str) -> None:
    if name not in _warned_about:
        _warned_about.add(name)
        warn(f"metric {name!r} is left out: {reason}")


def _to_float(value: Any) -> float | None:
    # Each library raises an error of its own for an array of several numbers.
    with suppress(Exception):
        number = value.item() if hasattr(value, "item") else value
        if hasattr(number, "__float__"):
            return float(number)
    return None
