"""The training loop that runs a job module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from . import _device, _worker
from ._error import Error

_Function = Callable[..., Any]


def train(script: ModuleType, *, lr: float, batch_size: int, rounds: int, local_steps: int) -> None:
    make_model = _function(script, "make_model()")
    make_batches = _function(script, "make_batches(rank, world_size, batch_size)")
    loss_of = _function(script, "loss(outputs, targets)", torch.nn.functional.cross_entropy)
    make_optimizer = _function(script, "make_optimizer(model, lr)", _sgd)
    evaluate = _function(script, "evaluate(model)", lambda _: None)

    device = _device.device()
    model = make_model()
    if not isinstance(model, torch.nn.Module):
        raise Error(f"make_model() returned a {type(model).__name__}; return a torch.nn.Module")
    model.to(device).train()
    optimizer = make_optimizer(model, lr)

    batches = None
    for rnd in _worker.rounds(model, rounds=rounds, local_steps=local_steps):
        # The batches start in the first round, so that they are drawn from the reseeded generators.
        batches = batches or _cycle(make_batches, rnd.rank, rnd.world_size, batch_size)
        samples = 0
        total_loss = torch.zeros((), device=device)  # Read once a round: reading stalls a GPU.
        for _ in rnd.steps():
            inputs, targets = _move(next(batches), device)
            optimizer.zero_grad()
            loss = loss_of(model(inputs), targets)
            loss.backward()
            optimizer.step()
            size = _size((targets, inputs)) or batch_size
            samples += size
            total_loss += loss.detach().float().sum() * size
        rnd.report(samples=samples, loss=total_loss / samples)

    if _worker.is_leader():
        with torch.no_grad():
            result = evaluate(model.eval())
        if isinstance(result, Mapping):
            _worker.report(**{str(name): value for name, value in result.items()})
        elif result is not None:
            _worker.report(accuracy=result)


def _function(script: ModuleType, signature: str, default: _Function | None = None) -> _Function:
    name = signature.partition("(")[0]
    function: _Function | None = getattr(script, name, default)
    if not callable(function):
        raise Error(f"{script.__file__} has no function {name}; define {signature}")
    return function


def _sgd(model: torch.nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=lr)


def _cycle(make_batches: _Function, rank: int, world_size: int, batch_size: int) -> Iterator[Any]:
    while True:
        batch = None
        batches = make_batches(rank, world_size, batch_size)
        for batch in () if batches is None else batches:
            if not isinstance(batch, (tuple, list)) or len(batch) != 2:
                raise Error(
                    f"make_batches() gave a {type(batch).__name__} that is not a pair; "
                    "make each batch (inputs, targets)"
                )
            yield batch
        if batch is None:
            raise Error(
                f"make_batches({rank}, {world_size}, {batch_size}) gave no batches; "
                "give every rank at least one, each time that it is called"
            )


def _move(value: Any, device: torch.device) -> Any:
    """Returns `value` with its tensors on `device`, at any depth of lists, tuples and dicts."""
    if isinstance(value, dict):
        return {key: _move(item, device) for key, item in value.items()}
    if isinstance(value, (tuple, list)) and not hasattr(value, "to"):
        rebuild = getattr(value, "_make", type(value))  # A named tuple has `_make`.
        return rebuild(_move(item, device) for item in value)
    return value.to(device) if hasattr(value, "to") else value


def _size(value: Any) -> int:
    """Returns the length of the first tensor in `value` that has one, or 0."""
    if torch.is_tensor(value):
        return len(value) if value.dim() else 0
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return next(filter(None, map(_size, value)), 0)
    return 0
