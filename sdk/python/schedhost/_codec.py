"""Codecs that pack weight differences into fewer bits, matching `host/rounds/src/codec.rs`."""

from __future__ import annotations

from abc import ABC, abstractmethod

from ._floats import Array, Floats, library, view, zeros

_BLOCK = 1024
_SCALE_BYTES = 4
_LEVELS = 127


class Codec(ABC):
    @abstractmethod
    def size(self, count: int) -> int:
        """Returns the number of bytes that `count` values are packed into."""

    @abstractmethod
    def pack(self, values: Array, packed: memoryview) -> None: ...

    @abstractmethod
    def unpack(self, packed: memoryview, count: int) -> Array: ...

    def part(self, packed: memoryview, piece: range) -> memoryview:
        """Returns the packed bytes of one piece of a tensor."""
        return packed[self.size(piece.start) : self.size(piece.stop)]


class _Bf16(Codec):
    def size(self, count: int) -> int:
        return 2 * count

    def pack(self, values: Array, packed: memoryview) -> None:
        Floats(packed, "BF16")[range(len(values))] = values

    def unpack(self, packed: memoryview, count: int) -> Array:
        return Floats(packed, "BF16")[range(count)]


class _Int8(Codec):
    """Packs values in blocks: an F32 scale, then the values as signed multiples of the scale."""

    def size(self, count: int) -> int:
        return count + _blocks(count) * _SCALE_BYTES

    def pack(self, values: Array, packed: memoryview) -> None:
        blocks = zeros(_blocks(len(values)) * _BLOCK, "F32").reshape(-1, _BLOCK)
        blocks.reshape(-1)[: len(values)] = values
        padded, scales, levels = _padded(len(values))
        scales[:, 0] = library().amax(abs(blocks), 1) / _LEVELS
        blocks /= scales + (scales == 0)
        library().round(blocks, out=blocks)
        levels[:] = library().clip(blocks, -_LEVELS, _LEVELS, out=blocks)
        packed[:] = padded[: len(packed)]

    def unpack(self, packed: memoryview, count: int) -> Array:
        padded, scales, levels = _padded(count)
        padded[: len(packed)] = packed
        return (levels * scales).reshape(-1)[:count]


def _blocks(count: int) -> int:
    return -(-count // _BLOCK)


def _padded(count: int) -> tuple[memoryview, Array, Array]:
    """Returns a buffer of whole blocks, and views of their scales and values, a row per block."""
    rows = _blocks(count)
    padded = memoryview(bytearray(rows * (_SCALE_BYTES + _BLOCK)))
    scales = view(padded, "F32").reshape(rows, -1)[:, :1]
    return padded, scales, view(padded, "I8").reshape(rows, -1)[:, _SCALE_BYTES:]


CODECS: dict[str, Codec] = {"bf16": _Bf16(), "int8": _Int8()}
