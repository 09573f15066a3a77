"""A worker with a fixed gradient step; or, with `check`, the same rounds by PyTorch alone."""

import copy
import sys
import time
from pathlib import Path

import torch


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).double()


def train(model, rank):
    data = torch.randn(8, 3, generator=torch.Generator().manual_seed(rank), dtype=torch.float64)
    model.zero_grad()
    (model(data) - rank - 1).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


model = make_model()
if sys.argv[1] == "check":
    from safetensors.torch import load_file

    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    for _ in range(5):
        one, other = copy.deepcopy(model), copy.deepcopy(model)
        train(one, 0)
        train(other, 1)
        for own, a, b in zip(model.parameters(), one.parameters(), other.parameters()):
            own.grad = (own - (a + b) / 2).detach()
        for own, a, b in zip(model.buffers(), one.buffers(), other.buffers()):
            own.copy_((a + b) / 2)
        outer.step()
    torch.testing.assert_close(load_file(sys.argv[2]), dict(model.state_dict()), rtol=0, atol=1e-9)
else:
    import schedhost

    out = Path(sys.argv[1])
    for rnd in schedhost.rounds(model):
        train(model, rnd.rank)
        while rnd.number == 3 and not (out / "gate").exists():
            (out / "waiting").touch()
            time.sleep(0.02)
