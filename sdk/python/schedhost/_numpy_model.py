"""Adapts a dict of NumPy arrays to the `Model` interface."""

from __future__ import annotations

import binascii
from collections.abc import Collection, Hashable, MutableMapping
from functools import lru_cache
from typing import Any

import numpy as np

from ._error import Error
from ._tensor import Fill, Model, Tensor, reduce_for_checksum


class NumpyModel(Model):
    def __init__(self, model: MutableMapping[str, Any]) -> None:
        self._model = model
        self._tensors: dict[str, _NumpyTensor] = {}

    def tensors(self) -> dict[str, Tensor]:
        for name, value in list(self._model.items()):
            if isinstance(value, np.generic):
                # Arithmetic on a 0-d array gives a scalar, which cannot be written to.
                self._model[name] = value = np.array(value)
            # Describing a small array anew would take longer than copying it.
            if name not in self._tensors or not self._tensors[name].describes(value):
                self._tensors[name] = _NumpyTensor(self._model, name)
        return {name: self._tensors[name] for name in self._model}

    def commit(self, written: Collection[str]) -> None:
        """Does nothing, because writes have already reached the dict."""


class _NumpyTensor(Tensor):
    def __init__(self, model: MutableMapping[str, Any], name: str) -> None:
        if not isinstance(model[name], np.ndarray):
            raise Error(
                f"model[{name!r}] is a {type(model[name]).__name__}, not a NumPy array; "
                "convert it with numpy.array(), or keep it out of the model"
            )
        self._model = model
        self._name = name
        array = self._array
        super().__init__(
            name, _dtype_name(array.dtype), array.shape, frozen=not array.flags.writeable
        )
        self._layout = (array.dtype, array.shape)

    def describes(self, value: object) -> bool:
        return isinstance(value, np.ndarray) and (value.dtype, value.shape) == self._layout

    @property
    def _array(self) -> np.ndarray[Any, Any]:
        array: np.ndarray[Any, Any] = self._model[self._name]
        return array

    def storage_key(self) -> Hashable:
        array = self._array
        return (array.ctypes.data, self.spec, array.strides) if self.size else id(array)

    def checksum(self) -> int:
        value = 0
        for part in reduce_for_checksum(np.frombuffer(self.read(), np.uint8), np.int64):
            value = binascii.crc32(part.data, value)
        return value

    def read(self) -> memoryview:
        return _bytes(np.ascontiguousarray(self._array))

    def write(self, fill: Fill) -> None:
        array = self._array
        was_writeable = array.flags.writeable
        if was_writeable and array.flags.c_contiguous:
            fill(_bytes(array))
            return
        try:
            array.setflags(write=True)
        except ValueError:
            # The memory itself is read-only, as a mapped file's is, so the entry is replaced.
            array = np.empty(array.shape, array.dtype)
            self._model[self._name] = array
        if array.flags.c_contiguous:
            fill(_bytes(array))
        else:
            staged = np.empty(array.shape, array.dtype)
            fill(_bytes(staged))
            array[...] = staged
        array.setflags(write=was_writeable)


@lru_cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    """Returns the dtype's name, cached because NumPy is slower at this than at a small copy."""
    return str(dtype)


def _bytes(contiguous: np.ndarray[Any, Any]) -> memoryview:
    # `cast` is quicker than NumPy's own views, but refuses an empty array.
    return contiguous.data.cast("B") if contiguous.size else memoryview(bytearray())
