"""A worker's life: the loop over rounds, and what it tells the host."""

from __future__ import annotations

import os
import random
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import SupportsFloat

from . import _numbers
from ._courier import Courier
from ._error import Error
from ._exchange import Exchange, Order, round_of
from ._overlap import HeadStart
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
    to its end: the model then holds the final average. In a job with `overlap`, a round begins at
    once, and the last one's average is merged in between two of its steps.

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
    courier, last_round = Courier(exchange, weights), 0
    while True:
        order = exchange.next_order()
        if order["type"] == "share":
            courier.share(order["frozen"])
            exchange.send("shared")
        elif round_of(order) > last_round and courier.load(order):
            if order["type"] == "finish":
                _membership.leader = order["leader"]
                return
            if last_round == 0 and _world_size() > 1:
                _reseed(order["seed"])
            last_round = yield from _train(order, exchange, courier)


def _train(order: Order, exchange: Exchange, courier: Courier) -> Generator[Round, None, int]:
    """Runs an order's round, and those that overlap it. Gives the last that it has answered."""
    rnd = _round_for(order, partial(exchange.has_order_after, order["round"]))
    start = time.monotonic()
    yield rnd
    seconds = time.monotonic() - start
    while True:
        is_overtaken = round_of(exchange.current_order()) > rnd.number
        ahead = None if is_overtaken else order.get("ahead")
        summary = {"seconds": seconds, **rnd._summary()}
        if ahead is None:
            courier.send(summary)
            return rnd.number

        head_start = HeadStart(rnd.number + 1, exchange, courier, courier.send_copy(summary))
        rnd = _round_for({**order, **ahead, "round": rnd.number + 1}, head_start.between_steps)
        start = time.monotonic()
        try:
            yield rnd
        except GeneratorExit:
            # Leaving at the top of a round means stopping on the average, as without overlap.
            if rnd._taken == 0:
                head_start.give_up()
            raise
        seconds = time.monotonic() - start - head_start.merging
        if (settled := head_start.settle()) is None:
            return rnd.number - 1
        order = settled


def _round_for(order: Order, between_steps: Callable[[], bool]) -> Round:
    return Round(
        number=order["round"],
        rounds=order["rounds"],
        steps=order["steps"],
        seconds=order["seconds"],
        between_steps=between_steps,
        seed=order["seed"],
        rank=int(os.environ["SCHEDHOST_RANK"]),
        world_size=_world_size(),
    )


def _world_size() -> int:
    return int(os.environ["SCHEDHOST_WORLD_SIZE"])


def _reseed(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
