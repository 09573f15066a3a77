"""Encodes results and updates as differences from the weights that host and worker share."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from io import BufferedIOBase

from . import _safetensors
from ._codec import Codec
from ._floats import WIDTHS, Array, Floats, difference, is_finite, zeros
from ._shadow import Held, Shadow
from ._tensor import Form, Tensor

_UNCHANGED = Form("U8", (0,))


class Compressor:
    """Compresses results, and adds each one's rounding error to the next (error feedback)."""

    def __init__(self, codec: Codec, buffers: Collection[str]) -> None:
        self._codec = codec
        self._buffers = set(buffers)
        self._errors: dict[str, Array] = {}

    def forget(self) -> None:
        self._errors.clear()

    def write(
        self,
        file: BufferedIOBase,
        own: Mapping[str, Tensor],
        common: Shadow,
        ties: dict[str, str],
    ) -> None:
        # A frozen tensor that has just changed is not in the host's model yet, so it is sent whole.
        entries = dict(own)
        for name, held in common.tensors.items():
            entries[name] = self._entry(name, own[name], held)
        _safetensors.write(file, entries, ties)

    def apply(self, update: _safetensors.Reader, common: Shadow) -> bool:
        """Applies an update to `common`, and returns whether it matches the host's checksum."""
        # After a mismatch, `common` is invalid. A tensor that is new in the host's model arrives
        # whole.
        common.reshape({**update.forms, **common.forms})
        for name, held in common.tensors.items():
            form = update.forms.get(name)
            if form == held.form:
                update.load(name, held)
            elif held.form.dtype in WIDTHS and held.size and form == self._packed_form(held):
                packed, values = Held(name, form), Floats(held.read(), held.form.dtype)
                update.load(name, packed)
                for piece in values.pieces():
                    part = self._codec.part(packed.read(), piece)
                    values[piece] = values[piece] + self._codec.unpack(part, len(piece))
        return common.checksum() == update.metadata.get("crc32")

    def _entry(self, name: str, own: Tensor, held: Held) -> Tensor:
        # A buffer is not rounded, since that could push a variance below zero.
        if own.form.dtype in WIDTHS and own.size and name not in self._buffers:
            return self._pack(name, own, held) or own
        return Held(name, _UNCHANGED) if held.equals(own.read()) else own

    def _pack(self, name: str, own: Tensor, held: Held) -> Held | None:
        """Packs the difference, or returns None if it is not finite, so raw values are sent."""
        new, old = Floats(own.read(), own.form.dtype), Floats(held.read(), own.form.dtype)
        errors = self._errors.pop(name) if name in self._errors else zeros(new.count, "F32")
        packed = Held(name, self._packed_form(held))
        for piece in new.pieces():
            error, part = errors[piece.start : piece.stop], self._codec.part(packed.read(), piece)
            error += difference(new[piece], old[piece])
            self._codec.pack(error, part)
            error -= self._codec.unpack(part, len(piece))
            if not is_finite(error):
                return None
        self._errors[name] = errors
        return packed

    def _packed_form(self, held: Held) -> Form:
        return Form("U8", (self._codec.size(held.size // held.item_size),))
