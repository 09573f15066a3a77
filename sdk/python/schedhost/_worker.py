"""A worker's life: the loop over rounds, and what it tells the host."""

from __future__ import annotations

import os
import random
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, SupportsFloat

from . import _numbers
from ._error import Error
from ._exchange import Exchange
from ._round import Round
from ._weights import Weights

_PROTOCOL = 1
DEFAULT_ROUNDS = 10
DEFAULT_LOCAL_STEPS = 100


@dataclass
class _Membership:
    joined: bool = False
    leader: bool | None = None  # Known once the host has finished the job.


_membership = _Membership()


def rounds(
    model: object,
    *,
    rounds: int = DEFAULT_ROUNDS,
    local_steps: int = DEFAULT_LOCAL_STEPS,
    frozen: Iterable[str] = (),
) -> Iterator[Round]:
    """Yields the job's rounds, and between them replaces the model's weights with the average.

    `model` is a `torch.nn.Module` or a dict of NumPy arrays, and is updated in place. Run the loop
    to its end: the model then holds the final average.

    A frozen tensor is not averaged and must not change. It is a parameter with `requires_grad`
    off, an array that is not writeable, or one named in `frozen`.

    With several workers, the global generators of `random`, NumPy and PyTorch are reseeded before
    the first round, so that a script with a fixed seed does not draw the same batches everywhere.

    `rounds` and `local_steps` apply only to training alone: outside schedhost, or in a job that
    sets no `rounds`.
    """
    rounds = _numbers.count("rounds", rounds, least=1)
    local_steps = _numbers.count("local_steps", local_steps, least=1)
    weights = Weights(model, frozen)
    exchange = Exchange.from_environment()
    if exchange is None:
        return _train_alone(rounds, local_steps)
    if "SCHEDHOST_ROUNDS" not in os.environ:
        print(
            "schedhost: `rounds` is missing from the job, so this process trains alone; "
            "set it, or pass --rounds, to average the workers",
            file=sys.stderr,
        )
        return _train_alone(rounds, local_steps)
    if _membership.joined:
        raise Error(
            "rounds() was called twice in one job; train everything in one loop, "
            "with several models in a torch.nn.ModuleDict, or make a job for each"
        )
    _membership.joined = True
    return _follow_orders(exchange, weights)


def report(**metrics: SupportsFloat) -> None:
    """Records the job's results, dropping any that is not finite. Outside schedhost, prints them.

    Every worker may call this. The leader's report counts.
    """
    values = _numbers.metrics(metrics)
    exchange = Exchange.from_environment()
    if exchange is None:
        print(*(f"{name}={value:.6g}" for name, value in values.items()))
    else:
        exchange.send("report", metrics=_numbers.finite(values))


def is_leader() -> bool:
    """Whether this is the one process that should evaluate and save.

    After the loop over `rounds()` it is the survivor that the host chose. Before that, and in a job
    without rounds, it is rank 0. Outside schedhost it is always true.
    """
    if Exchange.from_environment() is None:
        return True
    if _membership.leader is not None:
        return _membership.leader
    return (os.environ.get("RANK") or os.environ.get("SCHEDHOST_RANK", "0")) == "0"


def _train_alone(rounds: int, steps: int) -> Iterator[Round]:
    for number in range(1, rounds + 1):
        yield Round(number=number, rounds=rounds, steps=steps, seed=number, rank=0, world_size=1)


def _follow_orders(exchange: Exchange, weights: Weights) -> Iterator[Round]:
    exchange.send(
        "ready",
        protocol=_PROTOCOL,
        frozen=weights.seal(),
        frozen_bytes=weights.frozen_bytes,
        buffers=weights.buffers,
    )
    last_round = 0
    while (order := exchange.next_order())["type"] != "finish":
        if order["type"] == "share":
            _save(exchange, weights, frozen=order["frozen"])
            exchange.send("shared")
        elif order["round"] > last_round:
            _load(exchange, weights, patch=order["patch"])
            rnd = _round_for(order, exchange)
            if last_round == 0 and rnd.world_size > 1:
                _reseed(rnd.seed)
            last_round = order["round"]
            start = time.monotonic()
            yield rnd
            seconds = time.monotonic() - start
            _save(exchange, weights, frozen=[])
            exchange.send("trained", seconds=seconds, **rnd._summary())
    _load(exchange, weights, patch=order["patch"])
    _membership.leader = order["leader"]


def _round_for(order: dict[str, Any], exchange: Exchange) -> Round:
    return Round(
        number=order["round"],
        rounds=order["rounds"],
        steps=order["steps"],
        seconds=order["seconds"],
        is_overtaken=lambda: exchange.has_order_after(order["round"]),
        seed=order["seed"],
        rank=int(os.environ["SCHEDHOST_RANK"]),
        world_size=int(os.environ["SCHEDHOST_WORLD_SIZE"]),
    )


def _save(exchange: Exchange, weights: Weights, *, frozen: list[str]) -> None:
    with exchange.writing("result.safetensors") as file:
        weights.save(file, weights.trained)
    if frozen:
        with exchange.writing("frozen.safetensors") as file:
            weights.save(file, frozen)


def _load(exchange: Exchange, weights: Weights, *, patch: bool) -> None:
    if patch:
        with exchange.reading("patch.safetensors") as reader:
            weights.patch(reader)
    with exchange.reading("weights.safetensors") as reader:
        weights.load(reader)


def _reseed(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
