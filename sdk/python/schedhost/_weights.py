"""Decides which of a model's tensors are exchanged, and checks that workers' models match."""

from __future__ import annotations

import sys
from collections.abc import Collection, Hashable, Iterable, MutableMapping

from ._error import Error
from ._safetensors import METADATA, Reader
from ._tensor import Model, Tensor

# The worker protocol gives these names a meaning of their own.
_RESERVED_NAMES = (METADATA, "__differences__", "__encodings__")


class Weights:
    """A model whose tensor names, dtypes, shapes and ties must stay as they began.

    Tied tensors are stored once, under the name that sorts first. A frozen tensor is not sent until
    some worker changes it, as happens to an EMA teacher or a layer that is unfrozen.
    """

    def __init__(self, model: object, frozen: Iterable[str]) -> None:
        self._model = _adapt(model)
        tensors = self._model.tensors()
        self._named_frozen = {frozen} if isinstance(frozen, str) else set(frozen)
        _check_names(tensors, self._named_frozen)
        self.latest = tensors
        """The tensors as `current` last found them, which is far quicker to look up."""
        self._specs = {name: tensor.spec for name, tensor in tensors.items()}

        names_by_storage: dict[Hashable, list[str]] = {}
        for name in sorted(tensors):
            names_by_storage.setdefault(tensors[name].storage_key(), []).append(name)
        # This maps each stored name to the other names of the same tensor.
        self._aliases = {first: others for first, *others in names_by_storage.values()}

        self.frozen = {name for name in self._aliases if self._is_frozen(name, tensors)}
        self.frozen_bytes = sum(tensors[name].size for name in self.frozen)
        self.trained = self._aliases.keys() - self.frozen
        self.buffers = sorted(name for name in self.trained if tensors[name].is_buffer)
        if not self.trained:
            raise Error("the model has no tensors to train; give it one that is not frozen")
        for name in sorted(self.trained):
            _check_can_be_averaged(name, tensors[name])
        # This has a checksum for each frozen tensor that has not changed so far.
        self._checksums: dict[str, int] = {}

    def watch_frozen(self) -> dict[str, int]:
        """Watches the frozen tensors for changes from now on, and returns their checksums."""
        tensors = self.current()
        self._checksums = {name: tensors[name].checksum() for name in self.frozen}
        return dict(self._checksums)

    def result(self, changed_elsewhere: Collection[str] = ()) -> dict[str, Tensor]:
        """Returns the tensors to average: the trained ones, and frozen ones that have changed."""
        tensors = self.current()
        # The bytes are checked, since PyTorch's version counter misses a write through `.data`.
        for name, checksum in sorted(self._checksums.items()):
            if name in changed_elsewhere or tensors[name].checksum() != checksum:
                _check_can_be_averaged(name, tensors[name])
                del self._checksums[name]
        return {name: tensors[name] for name in self._aliases if name not in self._checksums}

    def fingerprint(self) -> list[int] | None:
        """Returns quick checksums of the weights, or None if the model can no longer be read."""
        # An evaluation can change buffers, so they count only if there is nothing else.
        names = self._aliases.keys() - set(self.buffers) or self._aliases.keys()
        try:
            # Reading FSDP's state frees its gathered weights, which one process must not do alone.
            is_sharded = any(tensor.shard for tensor in self.latest.values())
            tensors = self.latest if is_sharded else self.current()
            return [tensors[name].checksum() for name in sorted(names)]
        except (Error, RuntimeError):
            return None

    def select(self, names: Collection[str]) -> dict[str, Tensor]:
        tensors = self.current()
        for name in names:
            if name not in self._aliases:
                raise _mismatch(f"the job asks for tensor {name!r}, which this model lacks")
        return {name: tensors[name] for name in names}

    def ties(self, names: Collection[str]) -> dict[str, str]:
        """Maps each alias of these tensors to the name under which the tensor is stored."""
        return {alias: name for name in sorted(names) for alias in self._aliases[name]}

    def check(self, source: Reader) -> None:
        """Checks that `source` holds every trained tensor, and none that the model lacks."""
        self._check_is_complete(source)
        self._check_specs(source, self._aliases.keys())

    def load(self, source: Reader) -> None:
        """Overwrites the trained tensors, and the frozen ones that some worker has changed."""
        self._check_is_complete(source)
        self.load_some(source)

    def load_some(self, source: Reader) -> None:
        """Works like `load`, for a source that leaves out the tensors that are right already."""
        self._check_specs(source, self._aliases.keys())
        self._overwrite(source)
        for name in source.specs:
            self._checksums.pop(name, None)

    def patch(self, source: Reader) -> None:
        """Overwrites some of the frozen tensors."""
        self._check_specs(source, self.frozen)
        self._overwrite(source)
        tensors = self._model.tensors()
        for name in source.specs.keys() & self._checksums.keys():
            self._checksums[name] = tensors[name].checksum()

    def _check_is_complete(self, source: Reader) -> None:
        if missing := self.trained - source.specs.keys():
            raise _mismatch(f"{source.name} lacks tensor {min(missing)!r}")

    def _check_specs(self, source: Reader, allowed: Collection[str]) -> None:
        for name, spec in source.specs.items():
            if name not in allowed:
                raise _mismatch(f"{source.name} holds {name!r}, which does not belong there")
            if spec != self._specs[name]:
                raise _mismatch(
                    f"tensor {name!r} is {spec} in {source.name} but {self._specs[name]} here"
                )

    def _overwrite(self, source: Reader) -> None:
        tensors = self.current()
        written = []
        for name in source.specs:
            written += [name, *self._aliases[name]]
            source.load(name, tensors[name])
            for alias in self._aliases[name]:
                if tensors[alias].storage_key() != tensors[name].storage_key():
                    tensors[alias].copy_from(tensors[name])
        self._model.commit(written)

    def current(self) -> dict[str, Tensor]:
        """Returns the model's tensors, after checking that their names, specs and ties remain."""
        tensors = self._model.tensors()
        if changed := tensors.keys() ^ self._specs.keys():
            raise Error(
                f"tensor {min(changed, key=str)!r} was added or removed during training; "
                "build the whole model before the first round"
            )
        for name, tensor in tensors.items():
            if tensor.spec != self._specs[name]:
                raise Error(
                    f"tensor {name!r} changed from {self._specs[name]} to {tensor.spec} during "
                    "training; keep its dtype and shape, for instance by updating it in place"
                )
        for name in self._aliases:
            self._check_ties(name, tensors)
        self.latest = tensors
        return tensors

    def _check_ties(self, name: str, tensors: dict[str, Tensor]) -> None:
        first = tensors[name]
        for alias in self._aliases[name]:
            other = tensors[alias]
            if other.storage_key() != first.storage_key() and other.digest() != first.digest():
                raise Error(
                    f"tensors {name!r} and {alias!r} were tied and now differ; "
                    "update them in place, or make them separate before the first round"
                )

    def _is_frozen(self, name: str, tensors: dict[str, Tensor]) -> bool:
        tied = [name, *self._aliases[name]]
        return not self._named_frozen.isdisjoint(tied) or all(tensors[n].frozen for n in tied)


def _adapt(model: object) -> Model:
    # The script has imported its model's library already, so the other library is never imported.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module):
        from ._torch_model import TorchModel

        return TorchModel(model)
    if isinstance(model, MutableMapping) and "numpy" in sys.modules:
        from ._numpy_model import NumpyModel

        return NumpyModel(model)
    raise Error(
        f"the model is a {type(model).__name__} that schedhost cannot read; "
        "pass a torch.nn.Module or a dict of NumPy arrays"
    )


def _check_names(names: Collection[str], frozen: set[str]) -> None:
    for name in names:
        if not isinstance(name, str) or name in _RESERVED_NAMES:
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
