"""Makes one tensor of the copies or the shards that a worker's processes hold."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from ._group import Channel
from ._tensor import Fill, Tensor
from ._torch_model import empty_bytes, region_of, tensor_bytes


class CombinedTensor(Tensor):
    """A tensor that is fetched from the other processes when it is read.

    Shards are put together. Copies are averaged as by the host, weighted by `shares`.
    """

    def __init__(
        self, name: str, own: Tensor, channels: list[Channel], shares: list[float]
    ) -> None:
        self.spec = own.spec
        self.size = own.size
        self.item_size = own.item_size
        self._name = name
        self._own = own
        self._channels = channels
        self._shares = shares

    def read(self) -> memoryview:
        if not self.size:
            return memoryview(b"")
        return tensor_bytes(self._assemble() if self._own.shard else self._average())

    def storage_key(self) -> Hashable:
        return self._own.storage_key()

    def write(self, fill: Fill) -> None:
        self._own.write(fill)

    def _assemble(self) -> torch.Tensor:
        assert self._own.shard
        whole = empty_bytes(self)
        own = region_of(whole, self._own.shard.region)
        own.copy_(_copy_of(self._own.shard.tensor))
        for channel in self._channels:
            channel.send("read", name=self._name)
            part = region_of(whole, channel.receive()["region"])
            received = torch.empty_like(part, memory_format=torch.contiguous_format)
            channel.receive_bytes(tensor_bytes(received))
            part.copy_(received)
        return whole

    def _average(self) -> torch.Tensor:
        dtype = getattr(torch, self.spec.library_dtype)
        own = _copy_of(self._own).view(dtype)
        is_counter = own.numel() == 1 and dtype != torch.bool
        if not dtype.is_floating_point and not is_counter:
            return own
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        combined = own.to(wide, copy=True)
        for channel, share in zip(self._channels, self._shares[1:]):
            other = empty_bytes(self).view(dtype)
            channel.send("read", name=self._name)
            channel.receive()
            channel.receive_bytes(tensor_bytes(other))
            if not dtype.is_floating_point:
                combined = torch.maximum(combined, other)
            elif share:
                # Equal values stay exactly as they are, even if they are infinite.
                combined += torch.where(other == own, 0, other.to(wide) - own.to(wide)) * share
        return combined.to(dtype)


def _copy_of(tensor: Tensor) -> torch.Tensor:
    copy = empty_bytes(tensor)
    tensor_bytes(copy)[:] = tensor.read()
    return copy
