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
from ._tensor import Form, Tensor

METADATA = "__metadata__"


def write(file: BufferedIOBase, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    # With the widest dtypes first and the header padded, every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].item_size, name))
    layout = tuple((name, tensors[name].form, tensors[name].size) for name in names)
    file.write(_header(layout, tuple(metadata.items())))
    for name in names:
        file.write(tensors[name].read())


# Each round's header is the same as the last's, in either direction.
@lru_cache(maxsize=1)
def _header(
    layout: tuple[tuple[str, Form, int], ...], metadata: tuple[tuple[str, str], ...]
) -> bytes:
    header: dict[str, object] = {METADATA: dict(metadata)} if metadata else {}
    end = 0
    for name, form, size in layout:
        start, end = end, end + size
        header[name] = {**form._asdict(), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@lru_cache(maxsize=1)
def _parse(text: bytes) -> tuple[dict[str, str], dict[str, Form], dict[str, range]]:
    """Returns the metadata, each tensor's dtype and shape, and its byte range in the file."""
    entries, data = json.loads(text), 8 + len(text)
    metadata, forms, spans = dict(entries.pop(METADATA, {})), {}, {}
    for key, entry in entries.items():
        start, end = entry["data_offsets"]
        forms[key] = Form(entry["dtype"], tuple(entry["shape"]))
        spans[key] = range(data + start, data + end)
    return metadata, forms, spans


class Source(ABC):
    """A source of tensors to load a model from. `forms` has their dtypes and shapes."""

    name: str
    forms: dict[str, Form]

    @abstractmethod
    def load(self, key: str, tensor: Tensor) -> None:
        """Overwrites `tensor`, which has the form of `key`."""


class Reader(Source):
    """An open safetensors file."""

    def __init__(self, file: BufferedIOBase, name: str) -> None:
        self.name = name
        self._file = file

        size = os.fstat(file.fileno()).st_size
        length = int.from_bytes(file.read(8), "little")
        data = 8 + length
        if data > size:
            raise self._damaged("its header is cut short")
        try:
            self.metadata, self.forms, self._spans = _parse(file.read(length))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise self._damaged("its header is malformed") from None
        for key, span in self._spans.items():
            if span.start < data or span.stop > size:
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
