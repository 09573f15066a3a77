"""In-memory copies of weights, kept apart from the model's own."""

from __future__ import annotations

import binascii
from collections.abc import Collection, Hashable, Mapping

from ._floats import FLOAT_WIDTHS, FloatView, difference
from ._safetensors import TensorSource
from ._tensor import Fill, Tensor, TensorSpec


class MemoryTensor(Tensor):
    """A tensor that owns its memory and belongs to no model."""

    def __init__(self, name: str, spec: TensorSpec) -> None:
        super().__init__(name, spec.library_dtype, spec.shape, frozen=False)
        self._data = bytearray(self.size)

    def storage_key(self) -> Hashable:
        return id(self)

    def read(self) -> memoryview:
        return memoryview(self._data)

    def write(self, fill: Fill) -> None:
        fill(self.read())

    def equals(self, other: memoryview) -> bool:
        return self._data == other


class WeightsCopy(TensorSource):
    """A copy of the tensors that are exchanged, from which the model can be loaded."""

    name = "the job's model"

    def __init__(self) -> None:
        self.specs = {}
        self.tensors: dict[str, MemoryTensor] = {}

    def allocate(self, specs: Mapping[str, TensorSpec]) -> None:
        """Allocates exactly these tensors, and keeps the values of those whose spec is the same."""
        if specs != self.specs:
            self.tensors = {
                name: self.tensors[name]
                if self.specs.get(name) == spec
                else MemoryTensor(name, spec)
                for name, spec in sorted(specs.items())
            }
            self.specs = dict(specs)

    def load(self, key: str, tensor: Tensor) -> None:
        def fill(buffer: memoryview) -> None:
            buffer[:] = self.tensors[key].read()

        tensor.write(fill)

    def copy_from(self, tensors: Mapping[str, Tensor]) -> None:
        self.allocate({name: tensor.spec for name, tensor in tensors.items()})
        for name, copy in self.tensors.items():
            copy.read()[:] = tensors[name].read()

    def checksum(self) -> str:
        value = 0
        for copy in self.tensors.values():
            value = binascii.crc32(copy.read(), value)
        return f"{value:08x}"

    def rebase(
        self, local_model: Mapping[str, Tensor], onto: WeightsCopy, buffers: Collection[str]
    ) -> None:
        """Sets this copy to `onto`, plus the change from its old values to `local_model`."""
        old_names = set(self.specs)
        self.allocate(onto.specs)
        for name, tensor in self.tensors.items():
            # `old` is overwritten with the result.
            old = tensor.read()
            local = local_model[name].read()
            base = onto.tensors[name].read()
            dtype = tensor.spec.dtype
            if name not in old_names:
                # The tensor was frozen here, and another worker has changed it.
                old[:] = base
            elif dtype in FLOAT_WIDTHS:
                merge = _average if name in buffers else _add_change
                merge(FloatView(old, dtype), FloatView(local, dtype), FloatView(base, dtype))
            elif tensor.size == tensor.item_size and dtype != "BOOL":
                _add_counter_change(old, local, base)
            else:
                old[:] = local if tensor.equals(base) else base


def _add_change(old: FloatView, local: FloatView, base: FloatView) -> None:
    for chunk in old.chunks():
        old[chunk] = base[chunk] + difference(local[chunk], old[chunk])


def _average(old: FloatView, local: FloatView, base: FloatView) -> None:
    """Averages running statistics, since adding a change could push a variance below zero."""
    for chunk in old.chunks():
        old[chunk] = base[chunk] / 2 + local[chunk] / 2


def _add_counter_change(old: memoryview, local: memoryview, base: memoryview) -> None:
    """Does what `_add_change` does, for one integer. The modulus makes signed ones work too."""
    change = int.from_bytes(local, "little") - int.from_bytes(old, "little")
    value = (int.from_bytes(base, "little") + change) % 256 ** len(old)
    old[:] = value.to_bytes(len(old), "little")
