"""Gives a data loader an order that depends only on seeds, so that a new worker can continue it."""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count, islice
from typing import Any, NamedTuple

from ._data_loaders import live_iterators, redirect
from ._error import Error, warn
from ._group import Group
from ._schedule import as_list
from ._seeds import mix


class _Reader(NamedTuple):
    """Who reads the data."""

    script_seed: int
    slot: int
    slots: int
    group: Group


class DataOrder:
    """The script's training loaders.

    A trainer takes `batches_per_step` batches for each step. It has `has_epochs` set, because it
    expects a pass over the loader to end with the epoch.
    """

    def __init__(
        self, loader: object, batches_per_step: int = 1, *, has_epochs: bool = False
    ) -> None:
        self._loaders = _unwrapped(loader)
        self._batches_per_step = batches_per_step
        self._has_epochs = has_epochs
        self._reader: _Reader | None = None

    def begin(
        self, script_seed: int, slot: int, slots: int, group: Group, number: int, step: int
    ) -> None:
        """Makes each loader go on from where round `number` begins, at the global step `step`."""
        self._reader = _Reader(script_seed, slot, slots, group)
        for index, loader in enumerate(self._loaders):
            if length := _length(loader):
                steps_per_epoch = -(-length // self._batches_per_step)
                # A loop that does not count its steps is taken to make one pass in each round.
                epoch, steps = divmod(step, steps_per_epoch) if step else (number - 1, 0)
                self._install(loader, index, epoch * length + steps * self._batches_per_step)
            elif number > 1 or (slot > 0 and group.rank == 0):
                warn(
                    "schedhost cannot order an iterable data set, so every worker, even a new one, "
                    "reads it from its start; shuffle it with a seed that is different each time"
                )

    def adopt(self, loader: object, epoch: int, skipped: int) -> None:
        """Orders the loaders that a trainer has made since, from this place in this epoch."""
        for index, new in enumerate(_unwrapped(loader)):
            if new not in self._loaders and (length := _length(new)):
                self._install(new, index, epoch * length + skipped)
        self._loaders = _unwrapped(loader)

    def _install(self, loader: Any, index: int, position: int) -> None:
        assert self._reader
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        original = getattr(loader, name)
        reader = self._reader._replace(script_seed=mix(self._reader.script_seed, index))
        ordered = _OrderedBatches(original, reader, position, self._has_epochs)
        make_iterator = loader._get_iterator
        # A `DataLoader` refuses an ordinary assignment once it has been made.
        vars(loader)[name] = ordered
        vars(loader)["_get_iterator"] = lambda: _CountingIterator(make_iterator(), ordered)
        # Persistent workers would keep their iterator, and with it the old sampler.
        vars(loader)["_iterator"] = None
        if not self._has_epochs:
            for iterator in live_iterators(sys.modules["torch"], gc.get_objects()):
                if iterator._index_sampler is original:
                    # The script made this one before the loop, so its batches cannot be counted.
                    redirect(iterator, ordered.pass_from(position))
                    ordered.position = position + len(ordered)


def _unwrapped(loader: object) -> list[Any]:
    # Accelerate wraps PyTorch's loader.
    loaders = [getattr(it, "base_dataloader", it) for it in as_list(loader)]
    for it in loaders:
        if not hasattr(it, "batch_sampler"):
            raise Error(f"loader is a {type(it).__name__}; give a torch.utils.data.DataLoader")
    return loaders


def _length(loader: Any) -> int:
    """Returns a loader's batches in an epoch, or 0 if it has no order that can be controlled."""
    if isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset):
        return 0
    try:
        return len(loader)
    except TypeError:
        return 0


class _CountingIterator(Iterator[Any]):
    """Counts the batches that reach the script, since a loader also draws some that it drops."""

    def __init__(self, iterator: Any, order: _OrderedBatches) -> None:
        self._iterator = iterator
        self._order = order

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __len__(self) -> int:
        return len(self._iterator)

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self._order.position += 1
        return batch


class _OrderedBatches:
    """Stands in for a batch sampler. Each pass starts at `position`, counted over all epochs."""

    def __init__(self, batches: Any, reader: _Reader, position: int, has_epochs: bool) -> None:
        self.position = position
        self._batches = batches
        self._has_epochs = has_epochs
        self._script_seed = reader.script_seed
        self._index, self._count = _place_among_orders(batches, reader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        # A loader asks for the iterator some time before it asks for the first batch.
        yield from self.pass_from(self.position)

    def pass_from(self, position: int) -> Iterator[Any]:
        epoch, skipped = divmod(position, len(self))
        batches = chain.from_iterable(map(self._epoch, count(epoch)))
        return islice(batches, skipped, len(self) if self._has_epochs else skipped + len(self))

    def _epoch(self, epoch: int) -> Iterator[Any]:
        torch = sys.modules["torch"]
        innermost = _layers(self._batches)[-1]
        is_sequential = isinstance(innermost, torch.utils.data.SequentialSampler)
        if is_sequential or getattr(innermost, "shuffle", None) is False:
            # The workers would all read the same batches, so each starts at another place.
            start = len(self) * self._index // self._count
            return chain(islice(self._batches, start, None), islice(self._batches, start))

        seed = mix(self._script_seed, self._index, epoch)
        for sampler in _layers(self._batches):
            _reseed(sampler, seed, epoch)
        # A sampler without a generator draws its order from a global one, with its first batch.
        with _global_generators_seeded(seed):
            batches = iter(self._batches)
            first = list(islice(batches, 1))
        return chain(first, batches)


@contextmanager
def _global_generators_seeded(seed: int) -> Iterator[None]:
    torch = sys.modules["torch"]
    numpy = sys.modules.get("numpy")
    python_state = random.getstate()
    numpy_state = numpy.random.get_state(legacy=False) if numpy else None
    random.seed(seed)
    if numpy:
        numpy.random.seed(seed)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)


def _reseed(sampler: Any, seed: int, epoch: int) -> None:
    torch = sys.modules["torch"]
    attributes = getattr(sampler, "__dict__", {})
    if isinstance(attributes.get("generator"), torch.Generator):
        sampler.generator = torch.Generator(sampler.generator.device).manual_seed(seed)
    # Some distributed samplers have no seed but their epoch.
    if "num_replicas" in attributes and "seed" not in attributes:
        epoch = seed
    # These are the names that the samplers of PyTorch and Accelerate use.
    for name, value in (("seed", seed), ("initial_seed", seed), ("epoch", epoch)):
        if isinstance(attributes.get(name), int):
            setattr(sampler, name, value)


def _layers(sampler: Any) -> list[Any]:
    """Returns a sampler and those that it wraps."""
    attributes = getattr(sampler, "__dict__", {})
    inner = attributes.get("batch_sampler", attributes.get("sampler"))
    return [sampler] if inner is None else [sampler, *_layers(inner)]


def _place_among_orders(batches: Any, reader: _Reader) -> tuple[int, int]:
    """Returns which of the job's orders this process follows, and how many there are.

    Processes that split one order among them must all follow the same.
    """
    processes = reader.slots * reader.group.size
    for sampler in _layers(batches):
        parts = getattr(sampler, "num_replicas", None) or getattr(sampler, "num_processes", None)
        if parts is not None:
            return (0, 1) if parts == processes else (reader.slot, reader.slots)
    return reader.slot * reader.group.size + reader.group.rank, processes
