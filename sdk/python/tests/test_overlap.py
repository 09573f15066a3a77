"""What a worker does with an average that comes in the middle of its next round."""

import numpy as np
import pytest

import schedhost
from schedhost import _exchange
from schedhost._seeds import Seeds

SEED = 1
AHEAD = {"steps": 4, "seconds": None, "seed": 77}


@pytest.fixture(autouse=True)
def poll_at_every_step(monkeypatch):
    monkeypatch.setattr(_exchange, "_POLL_INTERVAL_SECONDS", 0)


def weights(w, count, ids=(1, 2)):
    return {"w": np.array([w, -np.inf], "f4"), "count": np.array(count), "ids": np.array(ids)}


def second_round(host, model):
    """Trains round 1 from 0 to 2, and gives the loop and round 2, which has had no command."""
    host.train(1, weights(0, 0), ahead=AHEAD)
    loop = schedhost.rounds(model, seed=SEED)
    for _ in next(loop).steps():
        step(model)
    return loop, next(loop)


def step(model):
    model["w"] += 1
    model["count"] += 1


def test_the_average_is_merged_between_steps_and_keeps_those_made_meanwhile(host):
    model = weights(9, 9)
    loop, rnd = second_round(host, model)
    assert (rnd.number, rnd.seed) == (2, Seeds(SEED).for_round(77))
    seen = []
    for number in rnd.steps():
        seen.append((model["w"][0], model["count"].item()))
        step(model)
        if number == 1:
            host.train(2, weights(10, 5, ids=(3, 4)), counted=True)
    assert seen == [(2, 2), (3, 3), (12, 7), (13, 8)]
    assert (model["w"][1], model["ids"].tolist()) == (-np.inf, [3, 4])

    host.finish(weights(20, 9))
    assert list(loop) == []
    assert (host.get()["w"][0], model["w"][0]) == (14, 20)


def test_a_result_is_not_replaced_before_the_host_has_gone_on(host):
    model = weights(0, 0)
    loop, rnd = second_round(host, model)
    for _ in rnd.steps():
        step(model)

    def script():
        host.receive("ready")
        host.receive("trained")
        assert host.get()["w"][0] == 2
        host.train(2, weights(10, 2), counted=True)
        assert host.receive("trained")["steps"] == 4
        assert host.get()["w"][0] == 14
        host.finish(weights(0, 0))

    with host.running(script):
        assert list(loop) == []


@pytest.mark.parametrize("next_round", [2, 3])
def test_steps_that_build_on_a_result_that_was_left_out_are_dropped(host, next_round):
    model = weights(0, 0)
    loop, rnd = second_round(host, model)
    host.train(next_round, weights(10, 2), counted=False)
    assert list(rnd.steps()) == [0]
    assert (next(loop).number, model["w"][0]) == (next_round, 10)
    assert [it["round"] for it in host.messages() if it["type"] == "trained"] == [1]


def test_a_result_that_cannot_be_written_ends_the_worker_instead_of_stalling_it(host):
    (host.folder / "result.safetensors").mkdir()
    loop, _ = second_round(host, weights(0, 0))
    with pytest.raises(schedhost.Error, match="codec process has ended"):
        next(loop)
