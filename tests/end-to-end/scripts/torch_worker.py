"""A PyTorch model with every awkward kind of tensor. `check` compares what schedhost made of it."""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

ROUNDS, STEPS = 3, 5


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.first, self.norm, self.tied = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        for name in ("float16", "bfloat16", "float64"):
            self.register_parameter(
                f"p_{name}", nn.Parameter(torch.rand(4).to(getattr(torch, name)))
            )

    def forward(self, x):
        x = self.tied(self.norm(self.first(self.frozen(x))))
        return x * self.p_float16.float() + self.p_bfloat16.float() + self.p_float64.float()


def start():
    torch.manual_seed(0)
    model = Awkward()
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()


def work(out):
    import schedhost

    model, optimizer = start()
    # Only wrapped, never called, so that its names have the prefix and nothing is compiled.
    for rnd in schedhost.rounds(torch.compile(model, backend="eager")):
        for _ in rnd.steps():
            step(model, optimizer)
        for _ in range(rnd.rank):
            step(model, optimizer)
        torch.save(model.state_dict(), out / f"{rnd.rank}.pt")
        rnd.report(samples=rnd.rank + 1)


def check_ordinary(saved):
    model, optimizer = start()
    for _ in range(ROUNDS * STEPS):
        step(model, optimizer)
    for name, tensor in saved.items():
        assert torch.equal(tensor, model.state_dict()[name]), name


def check_mean(saved, out):
    results = [torch.load(out / f"{rank}.pt") for rank in range(3)]
    assert not torch.equal(results[0]["tied.bias"], results[1]["tied.bias"])
    assert saved["norm.num_batches_tracked"].shape == ()
    assert saved.pop("norm.num_batches_tracked") == STEPS + 2
    for name, tensor in saved.items():
        mean = sum(result[name].double() * (rank + 1) for rank, result in enumerate(results)) / 6
        assert tensor.dtype == results[0][name].dtype, name
        ulp = torch.finfo(tensor.dtype).eps
        torch.testing.assert_close(
            tensor.double(), mean, rtol=ulp * 4 if ulp < 1e-6 else ulp, atol=ulp / 8
        )


if "SCHEDHOST_EXCHANGE" in os.environ:
    work(Path(sys.argv[1]))
else:
    saved = load_file(sys.argv[3])
    assert set(saved) == set(Awkward().state_dict()) - {"tied.weight"}, sorted(saved)
    check_ordinary(saved) if sys.argv[2] == "ordinary" else check_mean(saved, Path(sys.argv[1]))
