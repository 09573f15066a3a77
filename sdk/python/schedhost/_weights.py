"""Decides which of a model's tensors are exchanged, and checks that workers' models match."""

from __future__ import annotations

import binascii
import sys
from collections.abc import Collection, Hashable, Iterable, MutableMapping
from io import BufferedIOBase

from . import _safetensors
from ._error import Error
from ._tensor import Model, Tensor


class Weights:
    """A model whose tensor names, dtypes, shapes and ties must stay as they began.

    Tied tensors go by the name that sorts first. A frozen tensor is not sent until some worker
    changes it, as happens to an EMA teacher or a layer that is unfrozen.
    """

    def __init__(self, model: object, frozen: Iterable[str]) -> None:
        self._model = _adapt(model)
        tensors = self._model.tensors()
        self._named_frozen = {frozen} if isinstance(frozen, str) else set(frozen)
        _check_names(tensors, self._named_frozen)
        self._forms = {name: tensor.form for name, tensor in tensors.items()}

        places: dict[Hashable, list[str]] = {}
        for name in sorted(tensors):
            places.setdefault(tensors[name].place(), []).append(name)
        self._aliases = {first: others for first, *others in places.values()}

        self._frozen = {name for name in self._aliases if self._is_frozen(name, tensors)}
        self.frozen_bytes = sum(tensors[name].size for name in self._frozen)
        self.trained = self._aliases.keys() - self._frozen
        self.buffers = sorted(name for name in self.trained if tensors[name].is_buffer)
        if not self.trained:
            raise Error("the model has no tensors to train; give it one that is not frozen")
        for name in sorted(self.trained):
            _check_can_be_averaged(name, tensors[name])
        # These are the frozen tensors that have not changed so far.
        self._checksums: dict[str, int] = {}

    def seal(self) -> dict[str, str]:
        """Hashes the frozen tensors, and watches them for changes from now on."""
        tensors = self.current()
        self._checksums = {name: tensors[name].checksum() for name in self._frozen}
        return {name: tensors[name].digest() for name in sorted(self._frozen)}

    def result(self) -> dict[str, Tensor]:
        """Returns the tensors to average: the trained ones, and frozen ones that have changed."""
        tensors = self.current()
        # The bytes are checked, since PyTorch's version counter misses a write through `.data`.
        for name, checksum in sorted(self._checksums.items()):
            if tensors[name].checksum() != checksum:
                _check_can_be_averaged(name, tensors[name])
                del self._checksums[name]
        return {name: tensors[name] for name in self._aliases if name not in self._checksums}

    def crc32(self) -> int:
        """Returns the CRC-32 of the tensors of `result`, in the order of their names."""
        value = 0
        for _, tensor in sorted(self.result().items()):
            value = binascii.crc32(tensor.read(), value)
        return value

    def fingerprint(self) -> list[int] | None:
        """Returns quick checksums of the weights, or None if the model can no longer be read."""
        # An evaluation can change buffers, so they count only if there is nothing else.
        names = self._aliases.keys() - set(self.buffers) or self._aliases.keys()
        try:
            tensors = self.current()
            return [tensors[name].checksum() for name in sorted(names)]
        except (Error, RuntimeError):
            return None

    def save(self, file: BufferedIOBase, names: Collection[str]) -> None:
        tensors = self.current()
        for name in names:
            if name not in self._aliases:
                raise _mismatch(f"the job asks for tensor {name!r}, which this model lacks")
        _safetensors.write(file, {name: tensors[name] for name in names}, self.ties(names))

    def ties(self, names: Collection[str]) -> dict[str, str]:
        """Maps each alias of these tensors to the name under which the tensor is stored."""
        return {alias: name for name in sorted(names) for alias in self._aliases[name]}

    def check(self, reader: _safetensors.Source) -> None:
        """Checks that `reader` holds every trained tensor, and none that the model lacks."""
        if missing := self.trained - reader.forms.keys():
            raise _mismatch(f"{reader.name} lacks tensor {min(missing)!r}")
        self._check_forms(reader, self._aliases.keys())

    def load(self, reader: _safetensors.Source) -> None:
        """Overwrites the trained tensors, and the frozen ones that some worker has changed."""
        self.check(reader)
        self._overwrite(reader)
        for name in reader.forms:
            self._checksums.pop(name, None)

    def patch(self, reader: _safetensors.Source) -> None:
        """Overwrites some of the frozen tensors."""
        self._check_forms(reader, self._frozen)
        self._overwrite(reader)
        tensors = self._model.tensors()
        for name in reader.forms.keys() & self._checksums.keys():
            self._checksums[name] = tensors[name].checksum()

    def _check_forms(self, reader: _safetensors.Source, allowed: Collection[str]) -> None:
        for name, form in reader.forms.items():
            if name not in allowed:
                raise _mismatch(f"{reader.name} holds {name!r}, which does not belong there")
            if form != self._forms[name]:
                raise _mismatch(
                    f"tensor {name!r} is {form} in {reader.name} but {self._forms[name]} here"
                )

    def _overwrite(self, reader: _safetensors.Source) -> None:
        tensors = self.current()
        written = []
        for name in reader.forms:
            written += [name, *self._aliases[name]]
            reader.load(name, tensors[name])
            for alias in self._aliases[name]:
                if tensors[alias].place() != tensors[name].place():
                    reader.load(name, tensors[alias])
        self._model.commit(written)

    def current(self) -> dict[str, Tensor]:
        """Returns the model's tensors, after checking that their names, forms and ties remain."""
        tensors = self._model.tensors()
        if changed := tensors.keys() ^ self._forms.keys():
            raise Error(
                f"tensor {min(changed, key=str)!r} was added or removed during training; "
                "build the whole model before the first round"
            )
        for name, tensor in tensors.items():
            if tensor.form != self._forms[name]:
                raise Error(
                    f"tensor {name!r} changed from {self._forms[name]} to {tensor.form} during "
                    "training; keep its dtype and shape, for instance by updating it in place"
                )
        for name in self._aliases:
            self._check_ties(name, tensors)
        return tensors

    def _check_ties(self, name: str, tensors: dict[str, Tensor]) -> None:
        first = tensors[name]
        for alias in self._aliases[name]:
            other = tensors[alias]
            if other.place() != first.place() and other.digest() != first.digest():
                raise Error(
                    f"tensors {name!r} and {alias!r} were tied and now differ; "
                    "update them in place, or make them separate before the first round"
                )

    def _is_frozen(self, name: str, tensors: dict[str, Tensor]) -> bool:
        tied = [name, *self._aliases[name]]
        return not self._named_frozen.isdisjoint(tied) or all(tensors[n].frozen for n in tied)


def _adapt(model: object) -> Model:
    # Whoever built a model has imported its library, so neither is imported in vain.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module):
        from ._module import Module

        return Module(model)
    if isinstance(model, MutableMapping) and "numpy" in sys.modules:
        from ._arrays import Arrays

        return Arrays(model)
    raise Error(
        f"the model is a {type(model).__name__} that schedhost cannot read; "
        "pass a torch.nn.Module or a dict of NumPy arrays"
    )


def _check_names(names: Collection[str], frozen: set[str]) -> None:
    for name in names:
        if not isinstance(name, str) or name == _safetensors.METADATA:
            raise Error(f"{name!r} cannot name a tensor in a safetensors file; use another string")
    for name in frozen:
        if name not in names:
            raise Error(
                f"frozen names {name!r}, which the model lacks; "
                f"give whole tensor names, such as {min(names, default='weight')!r}"
            )


def _check_can_be_averaged(name: str, tensor: Tensor) -> None:
    if not tensor.can_be_averaged:
        raise Error(
            f"tensor {name!r} has dtype {tensor.dtype}, which cannot be averaged; keep it frozen "
            "and unchanged, or store it as 16-, 32- or 64-bit real numbers"
        )


def _mismatch(cause: str) -> Error:
    return Error(f"{cause}; every worker must build the same model")
