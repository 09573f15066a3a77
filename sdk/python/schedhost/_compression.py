"""Encodes results and updates as differences from the weights that host and worker share."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from io import BufferedIOBase

from ._codec import Codec
from ._floats import FLOAT_WIDTHS, Array, FloatView, difference, is_finite, zeros
from ._safetensors import Reader, write_safetensors
from ._tensor import Tensor, TensorSpec
from ._weights_copy import MemoryTensor, WeightsCopy

_UNCHANGED = TensorSpec("U8", (0,))


class Compressor:
    """Compresses results, and adds each one's rounding error to the next (error feedback)."""

    def __init__(self, codec: Codec, buffers: Collection[str]) -> None:
        self._codec = codec
        self._buffers = set(buffers)
        # A tensor's residual is the rounding error of its last result.
        self._residuals: dict[str, Array] = {}

    def clear_residuals(self) -> None:
        """Drops the rounding errors, which mean nothing if the host did not use the last result."""
        self._residuals.clear()

    def write(
        self,
        file: BufferedIOBase,
        local_model: Mapping[str, Tensor],
        global_model: WeightsCopy,
        ties: dict[str, str],
    ) -> None:
        """Writes how the local model differs from the global one."""
        # A frozen tensor that has just changed is not in the global model yet, so it is sent whole.
        entries = dict(local_model)
        for name, base in global_model.tensors.items():
            entries[name] = self._encode(name, local_model[name], base)
        write_safetensors(file, entries, ties)

    def apply(self, update: Reader, global_model: WeightsCopy) -> None:
        """Applies an update to the global model. The caller must verify the resulting checksum."""
        # A tensor that is new in the global model arrives whole, so the update has its spec.
        global_model.allocate({**update.specs, **global_model.specs})
        for name, tensor in global_model.tensors.items():
            spec = update.specs.get(name)
            if spec == tensor.spec:
                update.load(name, tensor)
            elif _can_be_packed(tensor) and spec == self._packed_spec(tensor):
                packed = MemoryTensor(name, spec)
                update.load(name, packed)
                values = FloatView(tensor.read(), tensor.spec.dtype)
                for chunk in values.chunks():
                    packed_chunk = self._codec.chunk_of(packed.read(), chunk)
                    values[chunk] = values[chunk] + self._codec.unpack(packed_chunk, len(chunk))

    def _encode(self, name: str, tensor: Tensor, base: MemoryTensor) -> Tensor:
        """Returns a tensor's entry in the result: a packed difference, no bytes, or the tensor."""
        # A buffer is not rounded, since that could push a variance below zero.
        if _can_be_packed(tensor) and name not in self._buffers:
            return self._pack(name, tensor, base) or tensor
        return MemoryTensor(name, _UNCHANGED) if base.equals(tensor.read()) else tensor

    def _pack(self, name: str, tensor: Tensor, base: MemoryTensor) -> MemoryTensor | None:
        """Packs the difference from `base` to `tensor`, or returns None if it is not finite."""
        new = FloatView(tensor.read(), tensor.spec.dtype)
        old = FloatView(base.read(), tensor.spec.dtype)
        residuals = self._residuals.pop(name, None)
        if residuals is None:
            residuals = zeros(new.count, "F32")
        packed = MemoryTensor(name, self._packed_spec(base))
        for chunk in new.chunks():
            residual = residuals[chunk.start : chunk.stop]
            packed_chunk = self._codec.chunk_of(packed.read(), chunk)
            residual += difference(new[chunk], old[chunk])
            self._codec.pack(residual, packed_chunk)
            residual -= self._codec.unpack(packed_chunk, len(chunk))
            if not is_finite(residual):
                return None
        self._residuals[name] = residuals
        return packed

    def _packed_spec(self, tensor: Tensor) -> TensorSpec:
        return TensorSpec("U8", (self._codec.size(tensor.size // tensor.item_size),))


def _can_be_packed(tensor: Tensor) -> bool:
    return tensor.spec.dtype in FLOAT_WIDTHS and tensor.size > 0
