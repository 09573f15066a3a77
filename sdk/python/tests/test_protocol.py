"""Commands, messages and the loop that the user sees."""

import os
import random
import shutil
import threading

import numpy as np
import pytest

import schedhost
from fake_host import TIMEOUT, python
from schedhost._exchange import Exchange


def small(value=0):
    return {"w": np.full(2, value, "f8")}


def trained(host):
    return [message for message in host.messages() if message["type"] == "trained"]


def test_a_job_from_ready_to_report(join):
    host = join(rank=1, world_size=3)
    model = small(1)

    def script():
        ready = host.receive("ready")
        assert list(ready.pop("trained")) == ["w"]
        assert ready == {
            "type": "ready",
            "protocol": 1,
            "differences": 2,
            "frozen": {},
            "frozen_bytes": 0,
            "buffers": [],
        }
        assert host.share()["w"].tolist() == [1, 1]
        assert not (host.folder / "frozen.safetensors").exists()
        for number in (1, 2):
            host.train(number, small(10 * number))
            message = host.receive("trained")
            assert isinstance(message.pop("seconds"), float)
            assert message == {
                "type": "trained",
                "round": number,
                "samples": 64,
                "steps": 2,
                "metrics": {"loss": 0.5},
                "lacks_samples": False,
            }
            assert host.get()["w"].tolist() == [10 * number + 2] * 2
        host.finish(small(7), leader=True)
        assert host.receive("withdraw")["names"] == ["broken"]
        assert host.receive("report") == {"type": "report", "metrics": {"total": 14}}

    seen = []
    assert not schedhost.is_leader()
    with host.running(script):
        for rnd in schedhost.rounds(model, rounds=99, local_steps=99):
            progress = []
            if rnd.number == 1:
                first_seed = rnd.seed
            for _ in rnd.steps():
                model["w"] += 1
                progress.append(rnd.progress)
            seen.append(
                (
                    rnd.number,
                    rnd.rank,
                    rnd.world_size,
                    rnd.seed - first_seed,
                    *progress,
                    rnd.progress,
                )
            )
            rnd.report(samples=64, loss=0.5)
        schedhost.report(total=model["w"].sum(), broken=float("nan"))
    assert seen == [(1, 1, 3, 0, 0, 0.25, 0.5), (2, 1, 3, 1, 0.5, 0.75, 1)]
    assert schedhost.is_leader()


def test_only_the_tensors_that_differ_need_to_be_sent_and_only_at_the_start(host):
    model = {"same": np.ones(2), "other": np.ones(2)}

    def script():
        host.receive("ready")
        host.put("differing.safetensors", host.files.save({"other": np.zeros(2)}))
        host.train(1, {}, differing=0)
        host.receive("trained")
        assert {name: it.tolist() for name, it in host.get().items()} == {
            "same": [2, 2],
            "other": [0, 0],
        }
        host.train(2, {}, differing=1)
        assert host.receive("astray")["update"] == 1
        host.finish(model)

    with host.running(script):
        for _ in schedhost.rounds(model):
            model["same"] += 1


def test_the_global_step_goes_on_in_a_late_worker_which_is_warned(host, capsys):
    host.train(2, small(), step=40)
    rnd = next(schedhost.rounds(small()))
    assert [rnd.step for _ in rnd.steps()] == [40, 41]
    assert rnd.step == 42
    assert "pass `optimizer` and `scheduler`" in capsys.readouterr().err


def test_a_late_joiner_only_loads_the_final_model(host):
    model = small()
    host.finish(small(3), leader=False)
    assert schedhost.is_leader()
    assert list(schedhost.rounds(model)) == []
    assert model["w"].tolist() == [3, 3]
    assert not schedhost.is_leader()


def test_a_command_for_an_earlier_round_is_ignored(host, monkeypatch):
    noticed = threading.Event()
    next_command = Exchange.next_command

    def watch(exchange):
        command = next_command(exchange)
        if command.get("round") == 1:
            noticed.set()
        return command

    def script():
        host.receive("ready")
        host.train(2, small())
        host.receive("trained")
        host.train(1, small())
        assert noticed.wait(TIMEOUT)
        host.finish(small())

    monkeypatch.setattr(Exchange, "next_command", watch)
    with host.running(script):
        assert [rnd.number for rnd in schedhost.rounds(small())] == [2]


def test_a_share_command_is_carried_out_once_until_it_changes(host):
    def script():
        host.receive("ready")
        host.share()
        host.command("share", frozen=[])
        host.share(frozen=["base"])
        assert list(host.get("frozen")) == ["base"]
        host.finish(small())

    with host.running(script):
        list(schedhost.rounds({**small(), "base": np.ones(1)}, frozen=["base"]))
    assert [message["type"] for message in host.messages()] == ["ready", "shared", "shared"]


def test_each_message_notifies_the_host(host):
    fifo = os.open(host.folder / "bell", os.O_RDONLY | os.O_NONBLOCK)
    schedhost.report(a=1)
    schedhost.report(a=2)
    notifications = os.read(fifo, 10)
    os.close(fifo)
    assert notifications == b"\n\n"


def test_the_worker_exits_when_its_folder_vanishes(host):
    def script():
        host.receive("ready")
        shutil.rmtree(host.folder)

    with pytest.raises(SystemExit, match=r"exchange folder .* is gone"), host.running(script):
        list(schedhost.rounds(small()))


def test_a_second_loop_in_one_job_is_refused(host):
    schedhost.rounds(small())
    with pytest.raises(schedhost.Error, match="called twice"):
        schedhost.rounds(small())


def test_later_reports_update_earlier_ones(join):
    host = join(rounds=1)
    with host.alone():
        for rnd in schedhost.rounds(small()):
            rnd.report(samples=1, loss=1, kept=np.float16(2), zero_d=np.array(3), broken=4)
            rnd.report(samples=np.int64(9), loss=np.float32(0.5), broken=float("inf"))
            rnd.report(self=True)
    [message] = trained(host)
    assert message["samples"] == 9
    assert message["metrics"] == {"loss": 0.5, "kept": 2, "zero_d": 3, "self": 1}


def test_the_default_weight_is_the_steps_taken_and_at_least_one(join):
    host = join(rounds=3)
    with host.alone(steps=5):
        for rnd in schedhost.rounds(small()):
            if rnd.number == 2:
                assert [next(rnd.steps()), next(rnd.steps())] == [0, 1]
            if rnd.number == 3:
                rnd.report(samples=0)
    assert [(m["samples"], m["steps"]) for m in trained(host)] == [(1, 0), (2, 2), (0, 0)]


@pytest.mark.parametrize("samples", [-1, 1.5, "3", True, float("nan"), 10**400, np.ones(2)])
def test_bad_samples_are_refused(samples):
    with pytest.raises(schedhost.Error, match=r"samples is .*whole number"):
        next(schedhost.rounds(small())).report(samples=samples)


@pytest.mark.parametrize("value", ["0.5", None, [1], np.ones(2), 1j])
def test_a_metric_that_is_not_one_number_is_left_out_with_one_warning(value, capsys):
    for _ in range(2):
        schedhost.report(loss=value, accuracy=1)
    printed = capsys.readouterr()
    assert printed.out == "accuracy=1\n" * 2
    assert printed.err.count("metric 'loss' is left out") == 1


@pytest.mark.parametrize("world_size", [1, 2])
def test_generators_are_reseeded_only_with_several_slots(join, world_size):
    random.seed(42)
    np.random.seed(42)
    with join(world_size=world_size).alone():
        first, second = [(random.random(), np.random.rand()) for _ in schedhost.rounds(small())]
    plain = (random.Random(42).random(), np.random.RandomState(42).rand())
    assert [a == b for a, b in zip(first, plain)] == [world_size == 1] * 2
    assert first != second


def test_outside_schedhost_it_trains_alone(capsys):
    loop = schedhost.rounds(small(), rounds=2, local_steps=3)
    seen = [(rnd.number, rnd.rank, rnd.world_size, list(rnd.steps())) for rnd in loop]
    assert seen == [(1, 0, 1, [0, 1, 2]), (2, 0, 1, [0, 1, 2])]
    assert schedhost.is_leader()
    schedhost.report(accuracy=0.5, loss=2)
    assert capsys.readouterr() == ("accuracy=0.5 loss=2\n", "")


@pytest.mark.parametrize("name", ["rounds", "local_steps"])
def test_counts_must_be_positive(name):
    with pytest.raises(schedhost.Error, match=f"{name} is 0"):
        schedhost.rounds(small(), **{name: 0})


def test_a_job_without_rounds_trains_alone_and_says_so(host, monkeypatch, capsys):
    monkeypatch.delenv("SCHEDHOST_ROUNDS")
    assert len(list(schedhost.rounds(small(), rounds=3))) == 3
    schedhost.report(accuracy=1)
    [line] = capsys.readouterr().err.splitlines()
    assert "`rounds` is missing from the job" in line
    assert host.messages() == [{"type": "report", "metrics": {"accuracy": 1}}]
    assert schedhost.is_leader()
    monkeypatch.setenv("RANK", "1")
    assert not schedhost.is_leader()


def test_a_stepper_sums_samples_and_stops_with_the_job(host):
    model = small()
    with host.alone(steps=3):
        sync = schedhost.Stepper(model)
        answers = []
        for step in range(7):
            model["w"] += 1
            answers.append(sync.step(samples=step, loss=step))
    assert answers == [True] * 5 + [False] * 2
    assert sync.round is None
    summaries = [(m["samples"], m["steps"], m["metrics"]) for m in trained(host)]
    assert summaries == [(3, 3, {"loss": 2}), (12, 3, {"loss": 5})]
    assert host.get()["w"].tolist() == [6, 6]


def test_a_stepper_loads_the_weights_before_the_first_step(host):
    model = small()
    host.train(2, small(4))
    assert schedhost.Stepper(model).round.number == 2
    assert model["w"].tolist() == [4, 4]


def test_the_package_needs_only_the_standard_library(host):
    assert python("-S", "-c", "import schedhost; schedhost.report(a=1)").stderr == ""
    assert host.receive("report")["metrics"] == {"a": 1}


def test_a_job_module_without_torch_says_how_to_get_it(tmp_path):
    (tmp_path / "job.py").write_text("import torch")
    result = python("-S", "-m", "schedhost.job", tmp_path / "job.py")
    assert result.returncode == 1
    assert "add torch to the project's requirements.txt" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "there is no file absent.py"),
        ([__file__, "--lr", "nan"], "--lr is nan"),
        ([__file__, "--batch-size", "0"], "--batch-size is 0"),
    ],
)
def test_bad_driver_arguments_are_usage_errors(arguments, message):
    result = python("-m", "schedhost.job", *arguments)
    assert result.returncode == 2
    assert message in result.stderr


def test_a_command_that_a_full_disk_tore_is_passed_over(tmp_path):
    exchange = Exchange(tmp_path, None)
    share, finish = {"type": "share"}, {"type": "finish"}
    parts = [
        ('\n{"type": "share"}\n', share),
        ('\n{"type": "fin', share),
        ('\n{"type": ', share),
        ('"finish"}\n', finish),
    ]
    for part, expected in parts:
        with (tmp_path / "orders").open("a") as commands:
            commands.write(part)
        assert exchange.latest_command() == expected
