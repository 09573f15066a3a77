"""Adapts a PyTorch module to the `Model` interface, without NumPy, which may not be installed."""

from __future__ import annotations

import binascii
import ctypes
import sys
from collections import OrderedDict
from collections.abc import Collection, Hashable
from typing import Any

import torch

from ._error import Error
from ._tensor import Fill, Model, Shard, Tensor, reduce_for_checksum

_PARALLEL_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


class TorchModel(Model):
    def __init__(self, module: torch.nn.Module) -> None:
        # The state of such a model can only be read by all its processes together.
        if any(type(layer).__name__ == "FullyShardedDataParallel" for layer in module.modules()):
            raise Error(
                "the model uses the first version of FSDP; shard it with FSDP2, which is "
                "torch.distributed.fsdp.fully_shard"
            )
        self._module = module
        self._state: dict[str, Any] = {}
        # This maps tensor names to state keys, for tensors that are neither parameters nor buffers.
        self._extra_keys: dict[str, str] = {}
        self._frozen_dtypes: dict[str, torch.dtype] = {}

    def tensors(self) -> dict[str, Tensor]:
        self._state = self._module.state_dict(keep_vars=True)
        self._extra_keys = {}
        registered = {id(t) for t in (*self._module.parameters(), *self._module.buffers())}
        tensors: dict[str, Tensor] = {}
        for key, value in self._state.items():
            if not torch.is_tensor(value):
                continue
            name, layer = self._locate(key)
            if id(value) not in registered:
                self._extra_keys[name] = key
            if isinstance(value, torch.nn.Parameter):
                frozen = not value.requires_grad
            else:
                # A buffer needs no gradient either, but training changes it. The rest of a frozen
                # layer's state, such as the scales of quantised weights, belongs with its weights.
                frozen = id(value) not in registered and _is_frozen(layer)
            if frozen and value.is_floating_point():
                # bitsandbytes casts a frozen bias to the dtype of each input that it gets.
                self._frozen_dtypes.setdefault(name, value.dtype)
            dtype = self._frozen_dtypes.get(name, value.dtype)
            kind = _ShardedTensor if _is_sharded(value) else _TorchTensor
            tensors[name] = kind(name, value, dtype, frozen=frozen)
        return tensors

    def commit(self, written: Collection[str]) -> None:
        # Extra state and the results of state-dict hooks may be copies, so they must be loaded back
        # into the module. Other tensors are not loaded, because a quantised layer cannot load its
        # own state.
        keys = [self._extra_keys[name] for name in written if name in self._extra_keys]
        if keys:
            state: Any = OrderedDict((key, self._state[key]) for key in keys)
            # Without its version numbers, layers would take the state for an old format.
            state._metadata = getattr(self._state, "_metadata", None)
            self._module.load_state_dict(state, strict=False)

    def _locate(self, key: str) -> tuple[str, torch.nn.Module]:
        """Returns `key` without the parts that wrappers add, and the innermost layer it names."""
        *path, leaf = key.split(".")
        kept = []
        layer = self._module
        owner: object = self._module
        for part in path:
            if part != "_orig_mod" and not (
                part == "module" and isinstance(owner, _PARALLEL_WRAPPERS)
            ):
                kept.append(part)
            owner = getattr(owner, part, None)
            if isinstance(owner, torch.nn.Module):
                layer = owner
        return ".".join([*kept, leaf]), layer


def _is_frozen(layer: torch.nn.Module) -> bool:
    parameters = list(layer.parameters(recurse=False))
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)


class _TorchTensor(Tensor):
    """A tensor that is read and written as `dtype`."""

    def __init__(
        self, name: str, tensor: torch.Tensor, dtype: torch.dtype, *, frozen: bool
    ) -> None:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise Error(
                f"tensor {name!r} has no values yet; "
                "initialise it first, for a lazy module by running one batch through it"
            )
        # A subclass that dispatches for itself, such as a quantised tensor, has no plain memory.
        default_dispatch: object = torch.Tensor.__torch_dispatch__
        if (
            tensor.layout != torch.strided
            or type(tensor).__torch_dispatch__ is not default_dispatch
        ):
            raise Error(
                f"tensor {name!r} is sparse or otherwise not a plain tensor; "
                "make it dense, or keep it out of the model's state"
            )
        self.is_buffer = not isinstance(tensor, torch.nn.Parameter)
        dtype_name = str(dtype).removeprefix("torch.")
        super().__init__(name, dtype_name, tuple(tensor.shape), frozen=frozen)
        # Complex and 8-bit float buffers are nearly always constants: rotary tables, or scales.
        self.frozen |= self.is_buffer and not self.can_be_averaged
        self._tensor = tensor
        self._dtype = dtype

    def storage_key(self) -> Hashable:
        tensor = self._tensor
        if not self.size:
            return id(tensor)
        return (tensor.device, tensor.data_ptr(), self.spec, tensor.stride())

    def checksum(self) -> int:
        if not self.size:
            return 0
        data = (
            self._row_major()
            .reshape(-1)
            .as_strided((self._tensor.numel(),), (1,))
            .view(torch.uint8)
        )
        if data.storage_offset() % 8:
            # Only aligned bytes can be viewed as 64-bit words.
            data = data.clone()
        value = 0
        for part in reduce_for_checksum(data, torch.int64):
            value = binascii.crc32(tensor_bytes(part.cpu()), value)
        return value

    def read(self) -> memoryview:
        return tensor_bytes(self._row_major().cpu())

    def write(self, fill: Fill) -> None:
        tensor = self._tensor.detach()
        staged = tensor
        if tensor.device.type != "cpu" or not self._is_row_major():
            staged = torch.empty(tensor.shape, dtype=self._dtype, device="cpu")
        fill(tensor_bytes(staged))
        for dimension, stride in enumerate(tensor.stride()):
            # The rows of an expanded tensor share their memory, so only one can be written.
            if stride == 0 and tensor.size(dimension) > 1:
                tensor = tensor.narrow(dimension, 0, 1)
                staged = staged.narrow(dimension, 0, 1)
        with torch.inference_mode():
            # A copy onto itself moves nothing, but tells autograd that the values changed.
            tensor.copy_(staged)

    def _is_row_major(self) -> bool:
        """Returns whether the tensor's memory holds exactly the bytes that are exchanged."""
        tensor = self._tensor
        is_lazy_view = tensor.is_conj() or tensor.is_neg()
        return tensor.dtype == self._dtype and tensor.is_contiguous() and not is_lazy_view

    def _row_major(self) -> torch.Tensor:
        """Returns the values in row-major order on the same device, copying only if needed."""
        tensor = self._tensor.detach()
        if self._is_row_major():
            return tensor
        return tensor.resolve_conj().resolve_neg().to(self._dtype).contiguous()


def _is_sharded(tensor: torch.Tensor) -> bool:
    # The module is slow to import, and a script that shards its model has imported it already.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


class _ShardedTensor(Tensor):
    """A `DTensor`, as FSDP2 makes. It is written whole, and each process keeps its own part."""

    def __init__(self, name: str, tensor: Any, dtype: torch.dtype, *, frozen: bool) -> None:
        local = tensor.detach().to_local()
        self._local = _TorchTensor(name, local, dtype, frozen=frozen)
        self._region = _region(tensor)
        if [length for _, length in self._region] != list(local.shape):
            raise Error(
                f"tensor {name!r} has the placements {tensor.placements}, which schedhost cannot "
                "put together; shard the model with FSDP2 alone"
            )
        self.is_buffer = not isinstance(tensor, torch.nn.Parameter)
        self.shard = Shard(self._local, self._region)
        super().__init__(name, self._local.dtype, tuple(tensor.shape), frozen=frozen)
        self._name = name
        self._tensor = tensor

    def storage_key(self) -> Hashable:
        # Some processes may hold no part at all, so ties cannot be found by their memory.
        return id(self._tensor)

    def checksum(self) -> int:
        return self._local.checksum()

    def read(self) -> memoryview:
        raise Error(f"tensor {self._name!r} was tied to another, and no longer is; keep them tied")

    def write(self, fill: Fill) -> None:
        whole = empty_bytes(self)
        fill(tensor_bytes(whole))
        part = region_of(whole, self._region).contiguous()

        def fill_part(buffer: memoryview) -> None:
            buffer[:] = tensor_bytes(part)

        self._local.write(fill_part)


def _region(tensor: Any) -> list[tuple[int, int]]:
    """Returns the start and length of this process's part, or nothing if it is no simple box."""
    mesh = tensor.device_mesh
    region = [(0, length) for length in tensor.shape]
    for axis, (placement, index) in enumerate(zip(tensor.placements, mesh.get_coordinate())):
        if type(placement).__name__ == "Shard":
            # Shards are cut as by `torch.chunk`, so the last ones may be short or empty.
            start, length = region[placement.dim]
            size = -(-length // mesh.size(axis))
            offset = min(index * size, length)
            region[placement.dim] = (start + offset, min(size, length - offset))
        elif not placement.is_replicate():
            return []
    return region


def empty_bytes(like: Tensor) -> torch.Tensor:
    """Returns room for a tensor's bytes, with a last dimension for the bytes of one element."""
    return torch.empty((*like.spec.shape, like.item_size), dtype=torch.uint8, device="cpu")


def region_of(whole: torch.Tensor, region: list[tuple[int, int]]) -> torch.Tensor:
    return whole[tuple(slice(start, start + length) for start, length in region)]


def tensor_bytes(contiguous: torch.Tensor) -> memoryview:
    size = contiguous.numel() * contiguous.element_size()
    if not size:
        return memoryview(bytearray())
    memory: Any = (ctypes.c_ubyte * size).from_address(contiguous.data_ptr())
    # This reference keeps the tensor alive for as long as the view exists.
    memory.owner = contiguous
    return memoryview(memory).cast("B")
