"""The training loop that runs a job module."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from ._device import device as choose_device
from ._error import Error
from ._worker import is_leader, report
from ._worker import rounds as iterate_rounds

_Function = Callable[..., Any]


def train(script: ModuleType, *, lr: float, batch_size: int, rounds: int, local_steps: int) -> None:
    make_model = _script_function(script, "make_model()")
    make_batches = _script_function(script, "make_batches(rank, world_size, batch_size)")
    loss_function = _script_function(
        script, "loss(outputs, targets)", torch.nn.functional.cross_entropy
    )
    make_optimizer = _script_function(script, "make_optimizer(model, lr)", _sgd)
    evaluate = _script_function(script, "evaluate(model)", lambda _: None)

    device = choose_device()
    model = make_model()
    if not isinstance(model, torch.nn.Module):
        raise Error(f"make_model() returned a {type(model).__name__}; return a torch.nn.Module")
    model.to(device).train()
    optimizer = make_optimizer(model, lr)

    batches = None
    for rnd in iterate_rounds(model, rounds=rounds, local_steps=local_steps, optimizer=optimizer):
        # The batches start in the first round, so that they are drawn from the reseeded generators.
        batches = batches or _repeat_batches(
            make_batches, rnd.process_rank, rnd.process_count, batch_size, skipped=rnd.step
        )
        samples = 0
        # The loss is summed on the device, because reading it at every step would stall a GPU.
        total_loss = torch.zeros((), device=device)
        for _ in rnd.steps():
            inputs, targets = _to_device(next(batches), device)
            optimizer.zero_grad()
            loss = loss_function(model(inputs), targets)
            loss.backward()
            optimizer.step()
            size = batch_size_of((targets, inputs)) or batch_size
            samples += size
            total_loss += loss.detach().float().sum() * size
        rnd.report(samples=samples, loss=total_loss / samples)

    if is_leader():
        with torch.no_grad():
            result = evaluate(model.eval())
        if isinstance(result, Mapping):
            report(**{str(name): value for name, value in result.items()})
        elif result is not None:
            report(accuracy=result)


def _script_function(
    script: ModuleType, signature: str, default: _Function | None = None
) -> _Function:
    name = signature.partition("(")[0]
    function: _Function | None = getattr(script, name, default)
    if not callable(function):
        raise Error(f"{script.__file__} has no function {name}; define {signature}")
    return function


def _sgd(model: torch.nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=lr)


def _repeat_batches(
    make_batches: _Function, rank: int, world_size: int, batch_size: int, *, skipped: int
) -> Iterator[Any]:
    """Yields batches for ever, without the first `skipped`, which earlier workers have had."""
    while True:
        count = 0
        random_state = _random_state() if skipped else None
        batches = make_batches(rank, world_size, batch_size)
        for batch in () if batches is None else batches:
            if not isinstance(batch, (tuple, list)) or len(batch) != 2:
                raise Error(
                    f"make_batches() gave a {type(batch).__name__} that is not a pair; "
                    "make each batch (inputs, targets)"
                )
            # A random order has been seeded afresh, so there is nothing to gain by reading on.
            if count == 0 and skipped and _random_state() != random_state:
                skipped = 0
            count += 1
            if count > skipped:
                yield batch
        if count == 0:
            raise Error(
                f"make_batches({rank}, {world_size}, {batch_size}) gave no batches; "
                "give every rank at least one, each time that it is called"
            )
        skipped = skipped % count if skipped >= count else 0


def _random_state() -> object:
    """Returns a value that changes when one of the global generators is drawn from."""
    numpy = sys.modules.get("numpy")
    return (
        random.getstate(),
        torch.get_rng_state().tolist(),
        numpy and pickle.dumps(numpy.random.get_state()),
    )


def _to_device(value: Any, device: torch.device) -> Any:
    """Returns `value` with its tensors on `device`, at any depth of lists, tuples and dicts."""
    if isinstance(value, dict):
        return {key: _to_device(item, device) for key, item in value.items()}
    if isinstance(value, (tuple, list)) and not hasattr(value, "to"):
        rebuild = getattr(value, "_make", type(value))  # A named tuple has `_make`.
        return rebuild(_to_device(item, device) for item in value)
    return value.to(device) if hasattr(value, "to") else value


def batch_size_of(value: Any) -> int:
    """Returns the length of the first tensor in `value` that has one, or 0."""
    if torch.is_tensor(value):
        return len(value) if value.dim() else 0
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return next(filter(None, map(batch_size_of, value)), 0)
    return 0
