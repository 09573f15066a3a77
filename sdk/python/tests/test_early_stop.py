"""Which ways out of the loop over rounds send the round's steps."""

from contextlib import suppress

import numpy as np
import pytest

import schedhost


def wrapped(rounds):
    """As a progress bar wraps an iterable."""
    try:
        for rnd in rounds:  # noqa: UP028
            yield rnd
    finally:
        pass


def by_break(model):
    for _ in schedhost.rounds(model):
        model["w"] += 1
        break


def by_return(model):
    for number, _ in enumerate(schedhost.rounds(model)):
        model["w"] += 1
        return number
    return None


def by_break_from_a_wrapper(model):
    rounds = schedhost.rounds(model)
    for _ in wrapped(rounds):
        model["w"] += 1
        with suppress(KeyError):
            break


def by_exception(model, wrap=iter):
    for _ in wrap(schedhost.rounds(model)):
        model["w"] += 1
        raise KeyError


def by_caught_exception(model):
    with suppress(KeyError):
        by_exception(model)
    schedhost.is_leader()


@pytest.mark.parametrize(
    "leave", [by_break, by_return, by_break_from_a_wrapper, by_caught_exception]
)
def test_a_worker_that_leaves_sends_its_steps_and_gets_the_final_model(host, leave):
    model = {"w": np.zeros(1)}

    def script():
        host.receive("ready")
        host.train(1, {"w": np.zeros(1)})
        assert host.receive("left")["work"]["round"] == 1
        assert host.get()["w"].tolist() == [1]
        host.finish({"w": np.full(1, 7.0)}, leader=False)

    with host.running(script):
        leave(model)
    assert (model["w"].tolist(), schedhost.is_leader()) == ([7], False)


@pytest.mark.parametrize("wrap", [iter, wrapped])
def test_an_exception_sends_nothing_and_waits_for_nothing(host, wrap):
    host.train(1, {"w": np.zeros(1)})
    with pytest.raises(KeyError):
        by_exception({"w": np.zeros(1)}, wrap)
    assert [message["type"] for message in host.messages()] == ["ready"]


def test_a_loop_cannot_go_on_after_a_break(host):
    def script():
        host.receive("ready")
        host.train(1, {"w": np.zeros(1)})
        assert host.receive("left")["work"] is None
        host.finish({"w": np.zeros(1)})

    rounds = schedhost.rounds({"w": np.zeros(1)})
    with host.running(script):
        for _ in rounds:
            break
    with pytest.raises(schedhost.Error, match="cannot go on after a `break`"):
        next(rounds)
