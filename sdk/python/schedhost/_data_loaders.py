"""Finds the random state of PyTorch's data loaders, so each worker can shuffle differently."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from ._error import warn
from ._group import Group


def instances_of(objects: list[Any], kinds: type | tuple[type, ...]) -> list[Any]:
    # `isinstance` would ask each object for its class, which runs the code of lazy proxies.
    return [item for item in objects if issubclass(type(item), kinds)]


def sampler_generators(torch: Any, objects: list[Any]) -> list[Any]:
    """Returns the generators given to random samplers, as by `DataLoader(generator=...)`."""
    samplers = instances_of(objects, _random_samplers(torch))
    generators = instances_of(
        [getattr(item, "generator", None) for item in samplers], torch.Generator
    )
    return list(
        {id(item): item for item in generators if item is not torch.default_generator}.values()
    )


def group_samplers(torch: Any, objects: list[Any], group: Group) -> list[Any]:
    """Returns the samplers that split the data among this worker's processes, and no further."""
    samplers = instances_of(objects, torch.utils.data.DistributedSampler)
    return [it for it in samplers if (it.rank, it.num_replicas) == group]


def reshuffle_iterators(torch: Any, objects: list[Any]) -> None:
    """Reshuffles the iterators that chose their order before the generators were reseeded."""
    kinds = (*_random_samplers(torch), torch.utils.data.DistributedSampler)
    # PyTorch has no public way to do this, so another version may lack these names.
    try:
        for iterator in live_iterators(torch, objects):
            sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
            if isinstance(sampler, kinds) and getattr(sampler, "shuffle", True):
                # The epoch keeps its length, since the script may count on it.
                redirect(iterator, islice(iterator._index_sampler, iterator._num_yielded, None))
    except (AttributeError, StopIteration):
        warn(
            "an iterator of a DataLoader was made before the loop over rounds(), so all workers "
            "may draw the same batches from it; make it in the first round"
        )


def live_iterators(torch: Any, objects: list[Any]) -> list[Any]:
    iterators = instances_of(objects, torch.utils.data.dataloader._BaseDataLoaderIter)
    return [iterator for iterator in iterators if not getattr(iterator, "_shutdown", False)]


def redirect(iterator: Any, batches: Iterator[Any]) -> None:
    """Makes a loader's iterator take its further batches from `batches`."""
    yielded = iterator._num_yielded
    iterator._sampler_iter = batches
    # The loader's processes have already fetched some batches in the old order.
    for _ in range(len(getattr(iterator, "_task_info", ()))):
        next(iterator)
    iterator._num_yielded = yielded


def _random_samplers(torch: Any) -> tuple[type, ...]:
    data = torch.utils.data
    return (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
