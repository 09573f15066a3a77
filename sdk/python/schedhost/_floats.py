"""Arithmetic on the bytes of float tensors, by NumPy or else by PyTorch.

Every step is one IEEE operation, so that both give the same bits as the host.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

Array = Any

_LIBRARY_DTYPES = {
    "U8": "uint8",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
}
FLOAT_WIDTHS = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8}
# A chunk has few enough elements for temporary arrays to stay in the processor's cache.
_CHUNK_ELEMENTS = 1 << 15


def array_library() -> Any:
    """Returns the NumPy module, or else PyTorch. The script has imported one to build its model."""
    return sys.modules.get("numpy") or sys.modules["torch"]


def ignore_float_errors() -> AbstractContextManager[object]:
    """Suppresses NumPy's warnings of overflow and NaN, which the host reports better."""
    numpy = sys.modules.get("numpy")
    return numpy.errstate(all="ignore") if numpy else nullcontext()


def view(buffer: memoryview | bytearray, dtype: str) -> Array:
    """Returns a flat array that shares the memory of `buffer`."""
    return array_library().frombuffer(
        buffer, dtype=getattr(array_library(), _LIBRARY_DTYPES[dtype])
    )


def zeros(count: int, dtype: str) -> Array:
    return view(bytearray(count * int(dtype[1:]) // 8), dtype)


def cast(values: Array, dtype: str) -> Array:
    """Returns a copy of `values` as `dtype`."""
    copy = zeros(len(values), dtype)
    copy[:] = values
    return copy


def is_finite(values: Array) -> bool:
    return bool(array_library().isfinite(values).all())


def difference(new: Array, old: Array) -> Array:
    """Returns `new - old`, counting an unchanged infinity, as in a mask, as no change."""
    change = new - old
    if not is_finite(change):
        change[new == old] = 0
    return change


class FloatView:
    """The bytes of a float tensor, read and written as F32, or as F64 if that is their type."""

    def __init__(self, buffer: memoryview | bytearray, dtype: str) -> None:
        self._buffer = memoryview(buffer)
        self._dtype = dtype
        self._width = FLOAT_WIDTHS[dtype]
        self.count = len(buffer) // self._width

    def chunks(self) -> Iterator[range]:
        return (
            range(start, min(start + _CHUNK_ELEMENTS, self.count))
            for start in range(0, self.count, _CHUNK_ELEMENTS)
        )

    def __getitem__(self, chunk: range) -> Array:
        """Returns the values of a chunk, which may share the tensor's memory."""
        if self._dtype == "BF16":
            # NumPy has no such type, but a BF16 value is the upper half of an F32.
            wide = bytearray(4 * len(chunk))
            view(wide, "I16")[1::2] = view(self._bytes(chunk), "I16")
            return view(wide, "F32")
        values = view(self._bytes(chunk), self._dtype)
        return cast(values, "F32") if self._dtype == "F16" else values

    def __setitem__(self, chunk: range, values: Array) -> None:
        if self._dtype == "BF16":
            bits = values.view(array_library().int32)
            # This rounds to the nearest value, with ties to even.
            view(self._bytes(chunk), "I16")[:] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        else:
            view(self._bytes(chunk), self._dtype)[:] = values

    def _bytes(self, chunk: range) -> memoryview:
        return self._buffer[chunk.start * self._width : chunk.stop * self._width]
