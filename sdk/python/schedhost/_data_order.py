"""Gives a data loader an order that depends only on seeds, so that a new worker can continue it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

from ._error import Error, warn
from ._group import Group
from ._schedule import as_list
from ._seeds import mix


class DataOrder:
    """The script's training loaders.

    A trainer takes `batches_per_step` batches for each step, and has `has_epochs` set, because it
    starts each epoch with a new step and expects a pass over the loader to end with the epoch.
    """

    def __init__(
        self, loader: object, batches_per_step: int = 1, *, has_epochs: bool = False
    ) -> None:
        # Accelerate wraps PyTorch's loader.
        self._loaders = [getattr(it, "base_dataloader", it) for it in as_list(loader)]
        for it in self._loaders:
            if not hasattr(it, "batch_sampler"):
                raise Error(f"loader is a {type(it).__name__}; give a torch.utils.data.DataLoader")
        self._batches_per_step = batches_per_step
        self._has_epochs = has_epochs

    def begin(self, script_seed: int, slot: int, group: Group, number: int, step: int) -> None:
        """Makes each loader go on from where round `number` begins, at the global step `step`."""
        for loader in self._loaders:
            if isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset):
                if number > 1:
                    warn(
                        "an iterable data set has no order that schedhost can continue, so this "
                        "worker reads it from the start; shuffle it with rnd.seed"
                    )
                continue
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            batches = getattr(loader, name)
            if not hasattr(batches, "__len__") or not len(batches):
                continue
            steps_per_epoch = -(-len(batches) // self._batches_per_step)
            # A loop that does not count its steps is taken to make one pass in each round.
            epoch, steps = divmod(step, steps_per_epoch) if step else (number - 1, 0)
            seed = mix(script_seed, *_owner(batches, slot, group))
            ordered = _OrderedBatches(
                batches, seed, epoch, steps * self._batches_per_step, self._has_epochs
            )
            # A `DataLoader` refuses an ordinary assignment once it has been made.
            vars(loader)[name] = ordered
            # Persistent workers would keep their iterator, and with it the old sampler.
            vars(loader)["_iterator"] = None


class _OrderedBatches:
    """Stands in for a batch sampler. Each pass goes on where the last one stopped."""

    def __init__(self, batches: Any, seed: int, epoch: int, skipped: int, has_epochs: bool) -> None:
        self._batches = batches
        self._seed = seed
        self._epochs = count(epoch)
        self._has_epochs = has_epochs
        self._skipped = skipped
        self._stream = chain.from_iterable(self._next_epoch() for _ in count())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        yield from self._next_epoch() if self._has_epochs else islice(self._stream, len(self))

    def _next_epoch(self) -> Iterator[Any]:
        torch = sys.modules["torch"]
        seed = mix(self._seed, next(self._epochs))
        for sampler in _layers(self._batches):
            if isinstance(getattr(sampler, "generator", None), torch.Generator):
                sampler.generator = torch.Generator(sampler.generator.device).manual_seed(seed)
            # These are the names that the samplers of PyTorch and Accelerate use.
            for name, value in (("seed", seed), ("initial_seed", seed), ("epoch", 0)):
                if isinstance(getattr(sampler, "__dict__", {}).get(name), int):
                    setattr(sampler, name, value)
        # A sampler without a generator draws its order from the global one, with its first batch.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            batches = iter(self._batches)
            first = list(islice(batches, 1))
        skipped = self._skipped
        self._skipped = 0
        return islice(chain(first, batches), skipped, None)


def _layers(sampler: Any) -> Iterator[Any]:
    """Yields a sampler and those that it wraps."""
    while sampler is not None:
        yield sampler
        attributes = getattr(sampler, "__dict__", {})
        sampler = attributes.get("batch_sampler", attributes.get("sampler"))


def _owner(batches: Any, slot: int, group: Group) -> tuple[int, ...]:
    """Returns whose order this is. Processes that split one order must all have the same."""
    for sampler in _layers(batches):
        parts = getattr(sampler, "num_replicas", None) or getattr(sampler, "num_processes", None)
        if parts is not None:
            return (slot,) if parts == group.size else ()
    return (slot, group.rank)
