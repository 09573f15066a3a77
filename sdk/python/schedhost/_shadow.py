"""In-memory copies of weights, kept apart from the model's own."""

from __future__ import annotations

import binascii
from collections.abc import Collection, Hashable, Mapping

from ._floats import WIDTHS, Floats, difference
from ._safetensors import Source
from ._tensor import Fill, Form, Tensor


class Held(Tensor):
    """A tensor in a buffer of its own, which belongs to no model."""

    def __init__(self, name: str, form: Form) -> None:
        super().__init__(name, form.library_dtype, form.shape, frozen=False)
        self._data = bytearray(self.size)

    def place(self) -> Hashable:
        return id(self)

    def read(self) -> memoryview:
        return memoryview(self._data)

    def write(self, fill: Fill) -> None:
        fill(self.read())

    def equals(self, other: memoryview) -> bool:
        return self._data == other


class Shadow(Source):
    """A copy of the tensors that are exchanged, from which the model can be loaded."""

    name = "the job's model"

    def __init__(self) -> None:
        self.forms = {}
        self.tensors: dict[str, Held] = {}

    def reshape(self, forms: Mapping[str, Form]) -> None:
        """Allocates exactly these tensors, and keeps the values of those whose form is the same."""
        if forms != self.forms:
            self.tensors = {
                name: self.tensors[name] if self.forms.get(name) == form else Held(name, form)
                for name, form in sorted(forms.items())
            }
            self.forms = dict(forms)

    def load(self, key: str, tensor: Tensor) -> None:
        def fill(buffer: memoryview) -> None:
            buffer[:] = self.tensors[key].read()

        tensor.write(fill)

    def copy(self, tensors: Mapping[str, Tensor]) -> None:
        self.reshape({name: tensor.form for name, tensor in tensors.items()})
        for name, held in self.tensors.items():
            held.read()[:] = tensors[name].read()

    def checksum(self) -> str:
        value = 0
        for held in self.tensors.values():
            value = binascii.crc32(held.read(), value)
        return f"{value:08x}"

    def rebase(self, own: Mapping[str, Tensor], onto: Shadow, buffers: Collection[str]) -> None:
        """Sets this copy to `onto`, plus the change from its old values to `own`."""
        sent = set(self.forms)
        self.reshape(onto.forms)
        for name, held in self.tensors.items():
            then, now, new = held.read(), own[name].read(), onto.tensors[name].read()
            dtype = held.form.dtype
            if name not in sent:  # It was frozen here, and another worker has changed it.
                then[:] = new
            elif dtype in WIDTHS:
                rule = _meet_halfway if name in buffers else _add_change
                rule(Floats(then, dtype), Floats(now, dtype), Floats(new, dtype))
            elif held.size == held.item_size and dtype != "BOOL":
                before, after, base = (int.from_bytes(it, "little") for it in (then, now, new))
                then[:] = ((base + after - before) % 256**held.size).to_bytes(held.size, "little")
            else:
                then[:] = now if held.equals(new) else new


def _add_change(then: Floats, now: Floats, new: Floats) -> None:
    for piece in then.pieces():
        then[piece] = new[piece] + difference(now[piece], then[piece])


def _meet_halfway(then: Floats, now: Floats, new: Floats) -> None:
    """Averages running statistics, since adding a change could push a variance below zero."""
    for piece in then.pieces():
        then[piece] = new[piece] / 2 + now[piece] / 2
