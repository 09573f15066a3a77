"""Codecs that pack weight differences into fewer bits, matching `host/rounds/src/codec.rs`."""

from __future__ import annotations

from abc import ABC, abstractmethod

from ._floats import Array, FloatView, array_library, view, zeros

_BLOCK_ELEMENTS = 1024
_SCALE_BYTES = 4
_MAX_LEVEL = 127


class Codec(ABC):
    @abstractmethod
    def size(self, count: int) -> int:
        """Returns the number of bytes that `count` values are packed into."""

    @abstractmethod
    def pack(self, values: Array, packed: memoryview) -> None: ...

    @abstractmethod
    def unpack(self, packed: memoryview, count: int) -> Array: ...

    def chunk_of(self, packed: memoryview, chunk: range) -> memoryview:
        """Returns the packed bytes of one chunk of a tensor."""
        return packed[self.size(chunk.start) : self.size(chunk.stop)]


class _Bf16(Codec):
    def size(self, count: int) -> int:
        return 2 * count

    def pack(self, values: Array, packed: memoryview) -> None:
        FloatView(packed, "BF16")[range(len(values))] = values

    def unpack(self, packed: memoryview, count: int) -> Array:
        return FloatView(packed, "BF16")[range(count)]


class _Int8(Codec):
    """Packs values in blocks: an F32 scale, then the values as signed multiples of the scale."""

    def size(self, count: int) -> int:
        return count + _block_count(count) * _SCALE_BYTES

    def pack(self, values: Array, packed: memoryview) -> None:
        blocks = zeros(_block_count(len(values)) * _BLOCK_ELEMENTS, "F32").reshape(
            -1, _BLOCK_ELEMENTS
        )
        blocks.reshape(-1)[: len(values)] = values
        padded, scales, levels = _padded_blocks(len(values))
        scales[:, 0] = array_library().amax(abs(blocks), 1) / _MAX_LEVEL
        # A block of zeros has a scale of 0, and is divided by 1 instead.
        blocks /= scales + (scales == 0)
        array_library().round(blocks, out=blocks)
        levels[:] = array_library().clip(blocks, -_MAX_LEVEL, _MAX_LEVEL, out=blocks)
        packed[:] = padded[: len(packed)]

    def unpack(self, packed: memoryview, count: int) -> Array:
        padded, scales, levels = _padded_blocks(count)
        padded[: len(packed)] = packed
        return (levels * scales).reshape(-1)[:count]


def _block_count(count: int) -> int:
    return -(-count // _BLOCK_ELEMENTS)


def _padded_blocks(count: int) -> tuple[memoryview, Array, Array]:
    """Returns a buffer of whole blocks, and views of their scales and values, a row per block."""
    rows = _block_count(count)
    padded = memoryview(bytearray(rows * (_SCALE_BYTES + _BLOCK_ELEMENTS)))
    scales = view(padded, "F32").reshape(rows, -1)[:, :1]
    return padded, scales, view(padded, "I8").reshape(rows, -1)[:, _SCALE_BYTES:]


CODECS: dict[str, Codec] = {"bf16": _Bf16(), "int8": _Int8()}
