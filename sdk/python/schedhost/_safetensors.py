"""Reads and writes the safetensors format, one tensor at a time.

A file is the header's length as 8 little-endian bytes, the header as JSON, and then the tensors'
bytes with no gaps. The header gives each tensor's dtype, shape and offsets into those bytes.
"""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from io import BufferedIOBase

from ._error import Error
from ._tensor import Tensor, TensorSpec

METADATA = "__metadata__"
_LENGTH_BYTES = 8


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
def _parse_header(text: bytes) -> tuple[dict[str, str], dict[str, TensorSpec], dict[str, range]]:
    """Returns the metadata, each tensor's dtype and shape, and its byte range in the file."""
    entries = json.loads(text)
    data_start = _LENGTH_BYTES + len(text)
    metadata = dict(entries.pop(METADATA, {}))
    specs = {}
    spans = {}
    for key, entry in entries.items():
        start, end = entry["data_offsets"]
        specs[key] = TensorSpec(entry["dtype"], tuple(entry["shape"]))
        spans[key] = range(data_start + start, data_start + end)
    return metadata, specs, spans


class TensorSource(ABC):
    """A source of tensors to load a model from. `specs` has their dtypes and shapes."""

    name: str
    specs: dict[str, TensorSpec]

    @abstractmethod
    def load(self, key: str, tensor: Tensor) -> None:
        """Overwrites `tensor`, which has the spec of `key`."""


class Reader(TensorSource):
    """An open safetensors file."""

    def __init__(self, file: BufferedIOBase, name: str) -> None:
        self.name = name
        self._file = file

        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        data_start = _LENGTH_BYTES + length
        if data_start > size:
            raise self._damaged("its header is cut short")
        try:
            self.metadata, self.specs, self._spans = _parse_header(file.read(length))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise self._damaged("its header is malformed") from None
        for key, span in self._spans.items():
            if span.start < data_start or span.stop > size:
                raise self._damaged(f"tensor {key!r} is cut short")

    def load(self, key: str, tensor: Tensor) -> None:
        span = self._spans[key]

        def fill(buffer: memoryview) -> None:
            self._file.seek(span.start)
            if len(span) != tensor.size or self._file.readinto(buffer) != tensor.size:
                raise self._damaged(f"tensor {key!r} has the wrong length")

        tensor.write(fill)

    def _damaged(self, how: str) -> Error:
        return Error(f"{self.name} is damaged: {how}; check the machine's disk and run again")
