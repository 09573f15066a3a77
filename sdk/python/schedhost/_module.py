"""A PyTorch module as a model. PyTorch runs without NumPy, and so does this."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable
from typing import Any

import torch

from ._error import Error
from ._tensor import Fill, Model, Tensor

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


class Module(Model):
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._state: dict[str, Any] = {}

    def tensors(self) -> dict[str, Tensor]:
        self._state = self._module.state_dict(keep_vars=True)
        named = {self._unwrap(key): value for key, value in self._state.items()}
        return {name: _Tensor(name, t) for name, t in named.items() if torch.is_tensor(t)}

    def commit(self) -> None:
        # Extra state and what state-dict hooks return may be copies, which the module must be
        # given back. Its own parameters and buffers have been written in place.
        own = {id(t) for t in (*self._module.parameters(), *self._module.buffers())}
        if any(torch.is_tensor(t) and id(t) not in own for t in self._state.values()):
            self._module.load_state_dict(self._state)

    def _unwrap(self, key: str) -> str:
        """`key` without the parts that wrappers add."""
        *path, leaf = key.split(".")
        kept = []
        owner: object = self._module
        for part in path:
            if part != "_orig_mod" and not (part == "module" and isinstance(owner, _PARALLEL)):
                kept.append(part)
            owner = getattr(owner, part, None)
        return ".".join([*kept, leaf])


class _Tensor(Tensor):
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise Error(
                f"tensor {name!r} has no values yet; "
                "initialise it first, for a lazy module by running one batch through it"
            )
        # A subclass that dispatches for itself, such as a sharded tensor, has no plain memory.
        plain: object = torch.Tensor.__torch_dispatch__
        if tensor.layout != torch.strided or type(tensor).__torch_dispatch__ is not plain:
            raise Error(
                f"tensor {name!r} is sparse, sharded or otherwise not a plain tensor; "
                "make it dense, or keep it out of the model's state"
            )
        self.is_buffer = not isinstance(tensor, torch.nn.Parameter)
        # A buffer needs no gradient either, but training changes it.
        frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
        dtype = str(tensor.dtype).removeprefix("torch.")
        super().__init__(name, dtype, tuple(tensor.shape), frozen=frozen)
        self._tensor = tensor

    def place(self) -> Hashable:
        tensor = self._tensor
        if not self.size:
            return id(tensor)
        return (tensor.device, tensor.data_ptr(), self.form, tensor.stride())

    def version(self) -> Hashable | None:
        return None if self._tensor.is_inference() else (self.place(), self._tensor._version)

    def read(self) -> memoryview:
        return self._bytes(self._tensor.detach().cpu().contiguous())

    def write(self, fill: Fill) -> None:
        tensor = staged = self._tensor
        if tensor.device.type != "cpu" or not tensor.is_contiguous():
            staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        fill(self._bytes(staged))
        with torch.inference_mode():
            # A copy onto itself moves nothing, but tells autograd that the values changed.
            tensor.copy_(staged)

    def _bytes(self, contiguous: torch.Tensor) -> memoryview:
        if not self.size:
            return memoryview(bytearray())
        memory: Any = (ctypes.c_ubyte * self.size).from_address(contiguous.data_ptr())
        memory.owner = contiguous  # Keeps the tensor alive for as long as the view is.
        return memoryview(memory).cast("B")
