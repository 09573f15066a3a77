"""A new worker takes up the learning rate and the data order where the run is."""

import pytest
import torch
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, DistributedSampler

import schedhost
from schedhost._data_order import DataOrder
from schedhost._group import Group
from schedhost._schedule import Schedule
from schedhost._trainer import _repeat_batches

SCHEDULERS = {
    "cosine": lambda it: schedulers.CosineAnnealingLR(it, 40),
    "one cycle": lambda it: schedulers.OneCycleLR(it, 1.0, total_steps=40),
    "lambda": lambda it: schedulers.LambdaLR(it, lambda step: 1 / (step + 1)),
    "sequential": lambda it: schedulers.SequentialLR(
        it, [schedulers.LinearLR(it, total_iters=5), schedulers.StepLR(it, 3)], [5]
    ),
    "chained": lambda it: schedulers.ChainedScheduler(
        [schedulers.LinearLR(it, total_iters=15), schedulers.ExponentialLR(it, 0.9)]
    ),
    "plateau": lambda it: schedulers.ReduceLROnPlateau(it, patience=3),
    "by hand": lambda it: None,
}


class Worker:
    def __init__(self, kind):
        self.optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.5, momentum=0.9)
        self.scheduler = SCHEDULERS[kind](self.optimizer)
        self.schedule = Schedule(self.optimizer, self.scheduler)
        self.kind = kind

    def rates(self, steps):
        seen = []
        for _ in range(steps):
            seen.append(self.optimizer.param_groups[0]["lr"])
            self.optimizer.step()
            if self.kind == "by hand":
                self.optimizer.param_groups[0]["lr"] *= 0.9
            else:
                self.scheduler.step(*[1.0] * (self.kind == "plateau"))
        return seen


@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.parametrize("own_steps", [0, 4, 17])
def test_a_worker_that_is_new_behind_or_ahead_gets_the_runs_rates(kind, own_steps):
    run, other = Worker(kind), Worker(kind)
    run.rates(10)
    other.rates(own_steps)
    other.schedule.move_to(run.schedule.position(), has_kept_up=False)
    assert other.rates(20) == run.rates(20)


def test_something_that_is_no_scheduler_or_loader_is_refused():
    model = torch.nn.Linear(1, 1)
    for name in ("optimizer", "scheduler", "loader"):
        with pytest.raises(schedhost.Error, match=f"{name} is a str"):
            schedhost.rounds(model, **{name: "cosine"})


def batches(count, *, step=0, slot=0, group=None, **options):
    loader = DataLoader(range(23), **{"batch_size": 4, **options})
    DataOrder(loader).begin(7, slot, 2, group or Group(), 2 if step else 1, step)
    seen = []
    while len(seen) < count:
        # Other draws, such as dropout's, must not change the order.
        torch.rand(len(seen))
        seen += [torch.as_tensor(batch).tolist() for batch in loader]
    return seen[:count]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"shuffle": True, "generator": torch.Generator()},
        {"shuffle": True, "num_workers": 1, "persistent_workers": True},
        {"shuffle": True, "batch_size": None},
    ],
)
def test_a_new_worker_goes_on_with_the_next_batch(options):
    assert batches(20, step=9, **options) == batches(29, **options)[9:]


def test_a_pass_that_is_cut_short_loses_no_prefetched_batch():
    loader = DataLoader(range(23), 4, shuffle=True, num_workers=1)
    DataOrder(loader).begin(7, 0, 2, Group(), 1, 0)
    seen = [batch.tolist() for _ in range(4) for _, batch in zip(range(2), loader)]
    assert seen == batches(8, shuffle=True)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_iterator_from_before_the_loop_gets_the_order_too(num_workers):
    loader = DataLoader(range(23), 4, shuffle=True, num_workers=num_workers)
    early = iter(loader)
    DataOrder(loader).begin(7, 0, 2, Group(), 2, 3)
    assert [batch.tolist() for batch in (*early, *loader)] == batches(12, step=3, shuffle=True)


def test_two_loaders_have_two_orders():
    loaders = [DataLoader(range(23), 23, shuffle=True) for _ in range(2)]
    DataOrder(loaders).begin(7, 0, 2, Group(), 1, 0)
    assert not torch.equal(*(next(iter(loader)) for loader in loaders))


def test_workers_read_an_unshuffled_loader_from_different_places():
    assert batches(6, slot=1) == batches(6, step=3)


@pytest.mark.parametrize("position", ["x", '{"steps": [1e15]}', '{"steps": [41]}', "{}"])
def test_a_position_that_makes_no_sense_is_only_a_warning(position, capsys):
    Worker("one cycle").schedule.move_to(position, has_kept_up=False)
    assert "cannot be put where" in capsys.readouterr().err


@pytest.mark.parametrize(("is_random", "expected"), [(False, [2, 3, 0]), (True, [0, 1, 2])])
def test_a_job_module_skips_the_batches_of_an_order_that_is_not_random(is_random, expected):
    def make_batches(*_):
        return ((index, is_random and torch.rand(1)) for index in range(4))

    remaining = _repeat_batches(make_batches, 0, 1, 1, skipped=4002)
    assert [next(remaining)[0] for _ in range(3)] == expected


def test_each_epoch_worker_and_process_has_an_order_of_its_own():
    first, second = batches(6, shuffle=True), batches(6, step=6, shuffle=True)
    assert sorted(item for batch in second for item in batch) == list(range(23))
    others = [batches(6, slot=1, shuffle=True), batches(6, group=Group(1, 2), shuffle=True)]
    assert first not in [second, *others]


def test_processes_that_split_the_data_share_one_order():
    def part(slot, rank):
        sampler = DistributedSampler(range(23), 2, rank)
        drawn = batches(3, step=3, slot=slot, group=Group(rank, 2), sampler=sampler)
        return {item for batch in drawn for item in batch}

    assert part(0, 0) | part(0, 1) == set(range(23))
    assert part(0, 0) != part(1, 0)
