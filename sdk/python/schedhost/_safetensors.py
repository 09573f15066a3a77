"""Reads and writes the safetensors format, one tensor at a time.

A file is the header's length as 8 little-endian bytes, the header as JSON, and then the tensors'
bytes with no gaps. The header gives each tensor's dtype, shape and offsets into those bytes.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from io import BufferedIOBase

from ._error import Error
from ._tensor import Tensor, TensorSpec

METADATA = "__metadata__"
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000
_COPY_BYTES = 1 << 20


def write_safetensors(
    file: BufferedIOBase, tensors: Mapping[str, Tensor], metadata: dict[str, str]
) -> None:
    # With the widest dtypes first and the header padded, every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].item_size, name))
    layout = tuple((name, tensors[name].spec, tensors[name].size) for name in names)
    file.write(_encode_header(layout, tuple(metadata.items())))
    for name in names:
        file.write(tensors[name].read())


# Headers rarely change between rounds, so the last one written and the last one read are cached.
@lru_cache(maxsize=1)
def _encode_header(
    layout: tuple[tuple[str, TensorSpec, int], ...], metadata: tuple[tuple[str, str], ...]
) -> bytes:
    header: dict[str, object] = {METADATA: dict(metadata)} if metadata else {}
    end = 0
    for name, spec, size in layout:
        start = end
        end += size
        header[name] = {**spec._asdict(), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


@lru_cache(maxsize=1)
def _parse_header(text: bytes) -> tuple[dict[str, TensorSpec], dict[str, int]]:
    """Returns each tensor's dtype and shape, and its size, in the order of the tensors' bytes."""
    entries = json.loads(text)
    entries.pop(METADATA, None)
    specs = {}
    sizes = {}
    position = 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        start, end = entry["data_offsets"]
        if start != position:
            raise ValueError("the tensors are not contiguous")
        position = end
        specs[key] = TensorSpec(entry["dtype"], tuple(entry["shape"]))
        sizes[key] = end - start
    return specs, sizes


class Reader:
    """Reads a file or a stream from start to end. `specs` lists the tensors in that order."""

    def __init__(self, file: BufferedIOBase, name: str) -> None:
        self.name = name
        self._file = file
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        self._header = file.read(min(length, _MAX_HEADER_BYTES))
        if not length or len(self._header) < length:
            raise self._damaged("its header is cut short")
        try:
            self.specs, self._sizes = _parse_header(self._header)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise self._damaged("its header is malformed") from None

    def load(self, key: str, tensor: Tensor) -> None:
        """Overwrites `tensor` with the next tensor, which is `key`."""

        def fill(buffer: memoryview) -> None:
            if self._sizes[key] != tensor.size:
                raise self._damaged(f"tensor {key!r} has the wrong length")
            if self._file.readinto(buffer) != tensor.size:
                raise self._damaged(f"tensor {key!r} is cut short")

        tensor.write(fill)

    def copy_to(self, file: BufferedIOBase) -> None:
        """Copies the header and all the tensors, of which none may have been loaded."""
        file.write(len(self._header).to_bytes(_LENGTH_BYTES, "little") + self._header)
        remaining = sum(self._sizes.values())
        while remaining:
            copied = file.write(self._file.read(min(remaining, _COPY_BYTES)))
            if not copied:
                raise self._damaged("it is cut short")
            remaining -= copied

    def _damaged(self, how: str) -> Error:
        return Error(f"{self.name} is damaged: {how}; check the machine's disk and run again")
