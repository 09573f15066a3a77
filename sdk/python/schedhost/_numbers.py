"""Numbers from the user's code, as Python, NumPy or PyTorch scalars."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

from ._error import Error

_LARGEST_COUNT = 2**53  # Up to here a float holds every whole number.


def metrics(values: Mapping[str, object]) -> dict[str, float]:
    converted = {}
    for name, value in values.items():
        number = _scalar(value)
        if number is None:
            raise Error(f"metric {name!r} is {reprlib.repr(value)}; report a single number")
        converted[name] = number
    return converted


def finite(values: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if math.isfinite(value)}


def count(name: str, value: object, *, least: int) -> int:
    number = None if isinstance(value, bool) else _scalar(value)
    if number is None or not number.is_integer() or not least <= number <= _LARGEST_COUNT:
        raise Error(f"{name} is {reprlib.repr(value)}; give a whole number from {least} to 2**53")
    return int(number)


def _scalar(value: Any) -> float | None:
    # NumPy and PyTorch raise different errors for an array of several numbers.
    with suppress(OverflowError, RuntimeError, ValueError):
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, Real):
            return float(number)
    return None
