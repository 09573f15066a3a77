"""The interfaces for tensors and models, which hide whether NumPy or PyTorch owns them."""

from __future__ import annotations

import binascii
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

from ._error import Error

# This maps NumPy's and PyTorch's name for a dtype to its safetensors code and size in bytes.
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
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
}

# The host can store these, but cannot average them.
_UNAVERAGED_DTYPES = {
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "float4_e2m1fn_x2": ("U8", 1),
    "complex64": ("C64", 8),
}

# safetensors has no code for these, so they are stored as pairs of real numbers.
_PAIRED_DTYPES = {"complex32": "float16", "complex128": "float64"}

_LIBRARY_DTYPES = {code: name for name, (code, _) in _DTYPES.items()}

# A checksum lays a tensor's bytes out in rows of this many 64-bit words.
_WORDS_PER_ROW = 1024

Fill = Callable[[memoryview], None]
"""A function that puts a tensor's new bytes in the buffer that it is given."""


class TensorSpec(NamedTuple):
    """A safetensors dtype code and a shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def library_dtype(self) -> str:
        return _LIBRARY_DTYPES[self.dtype]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Shard(NamedTuple):
    """A part of a tensor, and its start and length in each dimension of the whole."""

    tensor: Tensor
    region: list[tuple[int, int]]


class Tensor(ABC):
    """A tensor whose bytes can be read and written. `size` and `item_size` count bytes."""

    is_buffer = False
    """Whether training changes the tensor without gradients, as with a running mean."""
    shard: Shard | None = None
    """The part that this process holds, if the tensor is spread over several processes."""

    def __init__(self, name: str, dtype: str, shape: tuple[int, ...], *, frozen: bool) -> None:
        self.dtype = dtype
        self.can_be_averaged = dtype in _DTYPES
        if dtype in _PAIRED_DTYPES:
            dtype = _PAIRED_DTYPES[dtype]
            shape = (*shape, 2)
        stored_as = _DTYPES.get(dtype) or _UNAVERAGED_DTYPES.get(dtype)
        if stored_as is None:
            raise Error(
                f"tensor {name!r} has dtype {dtype}, which schedhost cannot exchange; "
                "convert it to a float, integer or bool dtype, or keep it out of the model"
            )
        code, self.item_size = stored_as
        self.spec = TensorSpec(code, shape)
        self.size = self.item_size * math.prod(shape)
        self.frozen = frozen

    @abstractmethod
    def storage_key(self) -> Hashable:
        """Returns a key for the tensor's memory location. Tied tensors have the same key."""

    @abstractmethod
    def read(self) -> memoryview:
        """Returns the bytes in row-major order, copying only if they are stored differently."""

    @abstractmethod
    def write(self, fill: Fill) -> None:
        """Overwrites the tensor with the bytes that `fill` puts in a buffer, in row-major order."""

    def copy_from(self, source: Tensor) -> None:
        def fill(buffer: memoryview) -> None:
            buffer[:] = source.read()

        self.write(fill)

    def digest(self) -> str:
        """Returns a hash of the tensor's dtype, shape and bytes."""
        digest = hashlib.sha256(str(self.spec).encode())
        digest.update(self.read())
        return digest.hexdigest()

    def checksum(self) -> int:
        """Returns a checksum of the bytes, which is much cheaper to compute than `digest`."""
        return binascii.crc32(self.read())


def reduce_for_checksum(data: Any, int64: Any) -> list[Any]:
    """Reduces a flat NumPy or PyTorch array of bytes to a few small arrays, for a checksum.

    They are the sums of its rows, the sums of its columns, and the bytes that fill no row. Sums
    run at the speed of memory, and a GPU makes them without copying the tensor out. A change to a
    value shows in both sums, and a value that moves shows in at least one.
    """
    end = len(data) - len(data) % (8 * _WORDS_PER_ROW)
    if end == 0:
        return [data]
    words = data[:end].view(int64).reshape(-1, _WORDS_PER_ROW)
    return [words.sum(0), words.sum(1), data[end:]]


class Model(ABC):
    """The user's model."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """Returns the model's current tensors, since training may rebind them."""

    @abstractmethod
    def commit(self, written: Collection[str]) -> None:
        """Stores the named tensors, from the last call of `tensors`, in the model after a write."""
