"""Compression and overlap on what only PyTorch has: buffers, bfloat16, and no NumPy."""

import numpy as np
import pytest
import safetensors.torch
import torch

import schedhost
from schedhost import _codec, _floats


@pytest.fixture
def host(join):
    return join(files=safetensors.torch)


@pytest.fixture(params=[np, torch])
def library(request, monkeypatch):
    for module in (_codec, _floats):
        monkeypatch.setattr(module, "array_library", lambda: request.param)


def raw(tensor):
    return bytearray(tensor.view(torch.uint8).numpy().tobytes())


def spread(count):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, generator=generator) * torch.logspace(-8, 4, count)


@pytest.mark.parametrize(("code", "dtype"), [("BF16", torch.bfloat16), ("F16", torch.float16)])
def test_either_library_rounds_as_pytorch_does(library, code, dtype):
    values = torch.cat([spread(3000), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -0.0, -torch.inf])])
    written, chunk = bytearray(2 * len(values)), range(len(values))
    floats = _floats.FloatView(written, code)
    floats[chunk] = _floats.view(raw(values), "F32")
    assert written == raw(values.to(dtype))
    assert floats[chunk].tolist() == values.to(dtype).tolist()


def test_either_library_packs_int8_in_blocks(library):
    values = torch.cat([torch.zeros(1024), spread(1500)])
    expected, restored = b"", []
    for block in values.split(1024):
        scale = block.abs().max().reshape(1) / 127
        levels = (block / scale).nan_to_num().round().to(torch.int8)
        expected += raw(scale) + raw(levels)
        restored += (levels * scale).tolist()
    codec = _codec.CODECS["int8"]
    packed = memoryview(bytearray(codec.size(len(values))))
    codec.pack(_floats.view(raw(values), "F32"), packed)
    assert packed == expected
    assert codec.unpack(packed, len(values)).tolist() == restored


def test_a_buffer_goes_whole_or_not_at_all_and_meets_the_average_halfway(host, library):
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
    result = host.get()
    assert result["running_var"].tolist() == [9, 9]
    assert [len(result[name]) for name in ("running_mean", "weight")] == [0, 4 + 2]

    # Adding this change of -8 to the average would give a variance of -5.
    model.running_var.fill_(1)
    host.train(2, {**initial, "running_var": torch.full([2], 3.0)}, compress="int8", counted=True)
    list(second.steps())
    assert model.running_var.tolist() == [2, 2]
