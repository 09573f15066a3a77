"""Compression and overlap on what only PyTorch has: buffers."""

import pytest
import safetensors.torch
import torch

import schedhost


@pytest.fixture
def host(join):
    return join(files=safetensors.torch)


def test_a_buffer_goes_whole_or_not_at_all_and_meets_the_average_halfway(host):
    model = torch.nn.BatchNorm1d(2)
    initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    ahead = {"steps": 2, "seconds": None, "seed": 1}
    host.train(1, initial, compress="int8", ahead=ahead)
    loop = schedhost.rounds(model)
    next(loop)
    model.running_var.fill_(9)
    second = next(loop)
    host.receive("ready")
    host.receive("trained")
    # The order is the counter, the bias, the mean, the variance and the weight.
    assert host.metadata() == {"__encodings__": "upuwp"}
    packed_bytes = 4 + 2
    variance = host.get()["__differences__"][packed_bytes:-packed_bytes]
    assert variance.clone().view(torch.float32).tolist() == [9, 9]

    # Adding this change of -8 to the average would give a variance of -5.
    model.running_var.fill_(1)
    host.train(2, {**initial, "running_var": torch.full([2], 3.0)}, compress="int8", counted=True)
    list(second.steps())
    assert model.running_var.tolist() == [2, 2]
