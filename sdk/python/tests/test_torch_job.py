"""The job-module driver."""

import runpy

import pytest
import torch

from fake_host import python, run_job

MODULE = """
import torch
from torch import nn

def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))

def make_batches(rank, world_size, batch_size):
    for size in (batch_size, batch_size, 2):
        yield torch.randn(size, 4), torch.randint(3, (size,))
"""


def write(folder, text, name="job.py"):
    (folder / name).write_text(text)
    return folder / name


def run_alone(script):
    return python("-m", "schedhost.job", script, "--rounds", "2", "--local-steps", "2")


def test_one_worker_equals_ordinary_training_bit_for_bit(tmp_path):
    script = write(tmp_path, MODULE)
    arguments = ["-m", "schedhost.job", script, "--lr", "0.1", "--batch-size", "5"]
    [host], averaged, _ = run_job(
        tmp_path, arguments, workers=1, rounds=3, steps=4, CUDA_VISIBLE_DEVICES=""
    )

    torch.set_num_threads(1)
    module = runpy.run_path(script)
    model = module["make_model"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(4):
        for inputs, targets in module["make_batches"](0, 1, 5):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            losses += [loss.item()] * len(targets)

    expected = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    assert {name: array.tolist() for name, array in averaged.items()} == expected
    trained = [message for message in host.messages() if message["type"] == "trained"]
    assert [message["samples"] for message in trained] == [17, 17, 14]
    assert trained[0]["metrics"] == {"loss": pytest.approx(sum(losses[:17]) / 17)}


def test_a_script_runs_as_python_would_run_it_but_for_its_main_block(tmp_path):
    write(tmp_path, "SLOPE = 3.0", "neighbour.py")
    text = """
from __future__ import annotations
import argparse, dataclasses, torch
from neighbour import SLOPE

argparse.ArgumentParser().parse_args()

@dataclasses.dataclass
class Line:
    slope: float
    def __len__(self): return 4
    def __getitem__(self, index): return torch.ones(1), {"y": torch.tensor([self.slope])}

def make_model(): return torch.nn.Linear(1, 1, bias=False)
def make_optimizer(model, lr): return torch.optim.SGD(model.parameters(), lr=0.5)
def loss(outputs, targets): return (outputs - targets["y"]).square().mean()

def make_batches(rank, world_size, batch_size):
    return torch.utils.data.DataLoader(Line(SLOPE), num_workers=1, multiprocessing_context="spawn")

def evaluate(model):
    assert not model.training and not torch.is_grad_enabled()
    return model.weight

if __name__ == "__main__":
    raise SystemExit("the main block ran")
"""
    result = run_alone(write(tmp_path, text, "my-job.v2.py"))
    assert (result.returncode, result.stdout) == (0, "accuracy=3\n"), result.stderr


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("del make_batches", "no function make_batches; define make_batches(rank, world_size,"),
        ("def make_model(): pass", "make_model() returned a NoneType"),
        ("def make_batches(*_): return []", "make_batches(0, 1, 64) gave no batches"),
        ("def make_batches(*_): return [torch.ones(2, 4)]", "make each batch (inputs, targets)"),
    ],
)
def test_a_bad_module_gets_one_line(tmp_path, addition, message):
    result = run_alone(write(tmp_path, MODULE + addition))
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert message in line


def test_the_users_exception_keeps_its_traceback(tmp_path):
    script = write(tmp_path, MODULE + "def loss(outputs, targets): return 1 / 0")
    result = run_alone(script)
    assert result.returncode == 1
    assert f'File "{script}", line 12, in loss' in result.stderr
    assert "ZeroDivisionError" in result.stderr


OLD_CARD = """
def ones(*_, **__):
    raise RuntimeError("CUDA error: no kernel image is available\\nSearch for more")
torch.cuda.is_available, torch.ones = lambda: True, ones
"""


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("torch.version.cuda = '13.2'", "it needs an NVIDIA driver for CUDA 13.2"),
        ("torch.version.cuda = None", "it was built without CUDA"),
        (OLD_CARD, "cannot run on this GPU: CUDA error: no kernel image is available."),
    ],
)
def test_a_gpu_that_cannot_be_used_is_an_error(tmp_path, addition, message):
    script = write(
        tmp_path, MODULE + "torch.backends.mps.is_available = lambda: False\n" + addition
    )
    result = python("-m", "schedhost.job", script, SCHEDHOST_GPUS="1", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert message in line
    assert "gpus = 0" in line
