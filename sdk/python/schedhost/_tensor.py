"""What the rest of the package knows about a tensor, whichever library owns it."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ._error import Error

# NumPy's and PyTorch's name for each dtype, to its safetensors code and its size in bytes.
_DTYPES = {
    "bool": ("BOOL", 1),
    "int8": ("I8", 1),
    "int16": ("I16", 2),
    "int32": ("I32", 4),
    "int64": ("I64", 8),
    "uint8": ("U8", 1),
    "uint16": ("U16", 2),
    "uint32": ("U32", 4),
    "uint64": ("U64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
}

_LIBRARY_DTYPES = {code: name for name, (code, _) in _DTYPES.items()}

Fill = Callable[[memoryview], None]


class Form(NamedTuple):
    """A safetensors dtype code and a shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def library_dtype(self) -> str:
        return _LIBRARY_DTYPES[self.dtype]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Tensor(ABC):
    """A live tensor of the user's model."""

    is_buffer = False
    """Whether training changes it by other means than gradients, as with a running mean."""

    def __init__(self, name: str, dtype: str, shape: tuple[int, ...], *, frozen: bool) -> None:
        if dtype not in _DTYPES:
            raise Error(
                f"tensor {name!r} has dtype {dtype}, which schedhost cannot exchange; "
                "convert it to a float, integer or bool dtype, or keep it out of the model"
            )
        code, self.item_size = _DTYPES[dtype]
        self.form = Form(code, shape)
        self.size = self.item_size * math.prod(shape)
        self.frozen = frozen

    @abstractmethod
    def place(self) -> Hashable:
        """Where its values live. Tied tensors have the same place."""

    @abstractmethod
    def version(self) -> Hashable | None:
        """A cheap token that changes when its values do, or None if there is no such thing."""

    @abstractmethod
    def read(self) -> memoryview:
        """Its bytes in row-major order, copied only if they do not already lie that way."""

    @abstractmethod
    def write(self, fill: Fill) -> None:
        """Overwrites it with the bytes that `fill` puts in a buffer, in row-major order."""

    def digest(self) -> str:
        """A hash of its dtype, shape and bytes."""
        digest = hashlib.sha256(str(self.form).encode())
        digest.update(self.read())
        return digest.hexdigest()


class Model(ABC):
    """The user's model."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """Its tensors as they are now, since training may rebind them."""

    @abstractmethod
    def commit(self) -> None:
        """Hands it what was written to the tensors from the last call of `tensors`."""
