"""The functions that a training script calls."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ._data_order import DataOrder
from ._error import Error
from ._exchange import Exchange
from ._follower import Follower
from ._group import Group, is_first_process, reminder_to_join
from ._numbers import METRICS_PER_MESSAGE, finite_metrics, valid_metrics, whole_number
from ._round import Round
from ._round_iterator import RoundIterator
from ._round_starter import RoundStarter
from ._schedule import Schedule
from ._seeds import Seeds
from ._session import Session
from ._weights import Weights

DEFAULT_ROUNDS = 10
DEFAULT_LOCAL_STEPS = 100


@dataclass
class _ProcessState:
    """A process has at most one session, which `rounds()` starts."""

    session: Session | Follower | None = None


_state = _ProcessState()


def rounds(
    model: object,
    *,
    rounds: int = DEFAULT_ROUNDS,
    local_steps: int = DEFAULT_LOCAL_STEPS,
    frozen: Iterable[str] = (),
    seed: int | None = None,
    optimizer: object = None,
    scheduler: object = None,
    loader: object = None,
) -> Iterator[Round]:
    """Yields the job's rounds, and between them replaces the model's weights with the average.

    `model` is a `torch.nn.Module` or a dict of NumPy arrays, and is updated in place. After the
    loop it holds the final average. That is so after a `break` too, which sends the steps made so
    far and waits for the other workers to finish. In a job with `overlap`, a round begins at once,
    and the last one's average is merged in between two of its steps.

    A frozen tensor is not sent unless it changes. It is a parameter with `requires_grad` off,
    an array that is not writeable, or one named in `frozen`.

    With several workers, the global generators of `random`, NumPy and PyTorch are reseeded before
    the first round, from their own state and the worker's slot. So the script's seed decides the
    run, and the workers still draw different batches. If `seed` is given, it takes the place of
    that state, with any number of workers, and `rnd.seed` depends on no other seed.

    A worker that is replaced or resumed puts `optimizer` and `scheduler` at the run's learning
    rate, and continues the order of `loader`, which must give one batch for each step. Each of the
    three may be a list.

    Under torchrun, all the processes of a worker must call this, and they count as one worker.

    `rounds` and `local_steps` apply only to training alone: outside schedhost, or in a job that
    sets no `rounds`.
    """
    rounds = whole_number("rounds", rounds, least=1)
    local_steps = whole_number("local_steps", local_steps, least=1)
    seed = None if seed is None else whole_number("seed", seed, least=0)
    weights = Weights(model, frozen)
    schedule = Schedule(optimizer, scheduler)
    data_order = loader if isinstance(loader, DataOrder) else DataOrder(loader)
    exchange = Exchange.from_environment()
    if exchange is None:
        return _train_alone(rounds, local_steps, seed)
    if "SCHEDHOST_ROUNDS" not in os.environ:
        print(
            "schedhost: `rounds` is missing from the job, so this process trains alone; "
            "set it, or pass --rounds, to average the workers",
            file=sys.stderr,
        )
        return _train_alone(rounds, local_steps, seed)
    if _state.session is not None:
        raise Error(
            "rounds() was called twice in one job; train everything in one loop, "
            "with several models in a torch.nn.ModuleDict, or make a job for each"
        )
    with reminder_to_join():
        group = Group.find()
        channels = group.connect(exchange.path(""))
    starter = RoundStarter(group, seed, schedule, data_order)
    if group.rank == 0:
        _state.session = Session(exchange, weights, starter, channels)
    else:
        _state.session = Follower(exchange, weights, starter, channels[0])
    atexit.register(_state.session.end_at_exit)
    return RoundIterator(_state.session)


def total_steps(default: int = DEFAULT_ROUNDS * DEFAULT_LOCAL_STEPS) -> int:
    """Returns the job's `rounds` times its `local_steps`, as the length of a schedule.

    Returns `default` if that is not known: outside a local-SGD job, or if it has only `round_time`.
    """
    if "SCHEDHOST_ROUNDS" not in os.environ or "SCHEDHOST_LOCAL_STEPS" not in os.environ:
        return default
    return int(os.environ["SCHEDHOST_ROUNDS"]) * int(os.environ["SCHEDHOST_LOCAL_STEPS"])


def report(**metrics: object) -> None:
    """Records the job's results. Outside schedhost, prints them.

    Every worker may call this. The leader's report counts. A value that is not one finite number
    is left out with a warning. One that does not describe the saved model, after an early stop or
    a change to the weights, is repeated as `NAME_unsaved_weights`.
    """
    values = valid_metrics(metrics)
    exchange = Exchange.from_environment()
    if exchange is None:
        print(*(f"{name}={value:.6g}" for name, value in values.items()))
        return
    if _state.session is not None:
        _state.session.record_report(values)
    is_secondary = isinstance(_state.session, Follower)
    names = list(values)
    for start in range(0, len(names), METRICS_PER_MESSAGE):
        part = names[start : start + METRICS_PER_MESSAGE]
        finite = finite_metrics({name: values[name] for name in part})
        # An earlier value must not be mistaken for the result of a metric that has become NaN.
        withdrawn = [name for name in part if name not in finite]
        if withdrawn and not is_secondary:
            exchange.send("withdraw", names=withdrawn)
        exchange.send("report", metrics=finite, **({"is_secondary": True} if is_secondary else {}))


def is_leader() -> bool:
    """Returns whether this is the one process that should evaluate and save.

    After the loop over `rounds()` it is the first process of the worker that the host chose. Before
    that, and in a job without rounds, it is rank 0. Outside schedhost it is always true.
    """
    if Exchange.from_environment() is None:
        return True
    session = _state.session
    if session is not None:
        # The script has caught the exception that ended its loop, and is about to evaluate.
        if session.is_abandoned and sys.exc_info()[0] is None:
            session.stop_early()
        if session.is_leader is not None:
            return session.is_leader
    # In local SGD, torchrun's `RANK` counts only the processes of one worker.
    if "SCHEDHOST_ROUNDS" in os.environ:
        return os.environ["SCHEDHOST_RANK"] == "0" and is_first_process()
    return (os.environ.get("RANK") or os.environ.get("SCHEDHOST_RANK", "0")) == "0"


def _train_alone(rounds: int, steps: int, given_seed: int | None) -> Iterator[Round]:
    seeds = Seeds(given_seed)
    if given_seed is not None:
        seeds.reseed(0, Group())
    step = 0
    for number in range(1, rounds + 1):
        seed = seeds.for_round(number)
        rnd = Round(
            number=number,
            rounds=rounds,
            step=step,
            steps=steps,
            seed=seed,
            rank=0,
            world_size=1,
            group=Group(),
        )
        yield rnd
        step += rnd._steps_taken
