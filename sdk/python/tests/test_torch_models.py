"""PyTorch modules as models."""

import pytest
import safetensors.torch
import torch
from torch import nn

import schedhost
from fake_host import python

DTYPES = ["float16", "bfloat16", "float32", "float64", "int64", "uint8", "bool"]


@pytest.fixture
def host(join):
    return join(files=safetensors.torch)


def assortment(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4))
    model(torch.randn(2, 3, 4, 4))
    model.to(memory_format=torch.channels_last)
    for name in DTYPES:
        model.register_buffer(f"of_{name}", torch.randint(3, (3, 5)).to(getattr(torch, name)))
    model.transposed = nn.Parameter(torch.randn(2, 3).T)
    model.offset = nn.Parameter(torch.randn(5)[2:])
    model.scalar = nn.Parameter(torch.randn(()))
    model.empty = nn.Parameter(torch.zeros(0, 3))
    model.also_empty = nn.Parameter(torch.zeros(0, 3))
    model.register_buffer("scratch", torch.randn(2), persistent=False)
    return model


def contents(tensors):
    return {name: (t.dtype, t.shape, t.tolist()) for name, t in tensors.items()}


def shared_then_raised(host, model):
    """The model's shared weights, after which it is given those weights plus one."""
    shared = {}

    def script():
        host.receive("ready")
        shared.update(host.share())
        host.finish({name: tensor + 1 for name, tensor in shared.items()})

    with host.running(script):
        list(schedhost.rounds(model))
    return shared


def test_every_dtype_and_layout_travels_both_ways_in_place(host):
    model = assortment(1)
    live = model.state_dict()
    expected, other = contents(live), assortment(2).state_dict()

    def script():
        host.receive("ready")
        assert contents(host.share()) == expected
        host.finish({name: tensor.contiguous() for name, tensor in other.items()})

    with host.running(script):
        list(schedhost.rounds(model))
    assert contents(live) == contents(other)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_wrappers_vanish_from_names_but_a_child_called_module_stays(host, process_group):
    def compiled(module):
        return torch.compile(module, backend="eager")

    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    own = nn.ModuleDict({"module": compiled(second)})
    inner = nn.Sequential(nn.DataParallel(compiled(first)), nn.DataParallel(own))
    shared = shared_then_raised(host, compiled(nn.parallel.DistributedDataParallel(inner)))
    assert sorted(shared) == ["0.weight", "1.module.weight"]
    assert torch.equal(second.weight, shared["1.module.weight"] + 1)


def test_tied_weights_are_stored_as_save_model_stores_them(host, tmp_path):
    model = nn.ModuleDict({"head": nn.Linear(2, 3), "embed": nn.Embedding(3, 2)})
    model["head"].weight = model["embed"].weight
    safetensors.torch.save_model(model, host.folder / "reference.safetensors")
    shared = shared_then_raised(host, model)
    assert contents(shared) == contents(host.get("reference"))
    assert host.metadata() == host.metadata("reference") == {"head.weight": "embed.weight"}
    assert model["head"].weight is model["embed"].weight


class Stateful(nn.Linear):
    def __init__(self, state):
        super().__init__(1, 1, bias=False)
        self.state = state

    def get_extra_state(self):
        return self.state.clone() if torch.is_tensor(self.state) else self.state

    def set_extra_state(self, state):
        self.state = state


def test_extra_state_travels_only_if_it_is_a_tensor(host):
    model = nn.Sequential(Stateful({"note": "text"}), Stateful(torch.zeros(1)))
    assert sorted(shared_then_raised(host, model)) == ["0.weight", "1._extra_state", "1.weight"]
    assert model[0].state == {"note": "text"}
    assert model[1].state.tolist() == [1]


def test_frozen_parameters_stay_home_and_their_buffers_travel(host):
    model = nn.BatchNorm1d(2).requires_grad_(False)

    def script():
        ready = host.receive("ready")
        assert (list(ready["frozen"]), ready["frozen_bytes"]) == (["bias", "weight"], 16)
        weights = host.share()
        assert sorted(weights) == ["num_batches_tracked", "running_mean", "running_var"]
        host.train(1, weights, patch={"bias": torch.ones(2)})
        assert host.receive("trained")["metrics"] == {"loss": 3}
        host.finish(weights)

    with host.running(script):
        for rnd in schedhost.rounds(model):
            loss = torch.tensor(3, dtype=torch.bfloat16, requires_grad=True)
            rnd.report(samples=torch.tensor(4), loss=loss)
    assert model.bias.tolist() == [1, 1]


def test_a_frozen_parameter_does_not_travel_for_being_unfrozen_or_widened(host):
    model = nn.Linear(1, 1).half()
    model.bias.requires_grad_(False)
    with host.alone():
        for _ in schedhost.rounds(model):
            model.bias.requires_grad_(True).data = model.bias.data.float()
    assert list(host.get()) == ["weight"]


def test_a_complex_buffer_that_changes_is_an_error(host):
    model = nn.Linear(1, 1)
    model.register_buffer("phase", torch.ones(2, dtype=torch.complex64))
    message = "'phase' has dtype complex64, which cannot be averaged"
    with pytest.raises(schedhost.Error, match=message), host.alone():
        for _ in schedhost.rounds(model):
            model.phase.mul_(1j)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LazyLinear(1), "'weight' has no values yet"),
        (lambda: nn.Linear(1, 1, device="meta"), "'weight' has no values yet"),
        (lambda: nn.ParameterList([torch.eye(2).to_sparse()]), "'0' is sparse"),
        (lambda: nn.Linear(1, 1).state_dict(), r"model\['weight'\] is a Tensor"),
    ],
)
def test_a_bad_model_is_refused_at_once(make, message):
    with pytest.raises(schedhost.Error, match=message):
        schedhost.rounds(make())


def test_a_parameter_that_is_a_partial_sum_is_refused(process_group):
    from torch.distributed.tensor import DTensor, Partial, init_device_mesh

    tensor = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (1,)), [Partial()])
    model = nn.ParameterList([tensor])
    with pytest.raises(schedhost.Error, match="'0' has the placements"):
        schedhost.rounds(model)


@pytest.mark.parametrize("world_size", [1, 2])
def test_torch_is_reseeded_only_with_several_slots(join, world_size):
    model = nn.Linear(1, 1)
    torch.manual_seed(42)
    with join(world_size=world_size).alone():
        draws = [torch.rand(()).item() for _ in schedhost.rounds(model)]
    torch.manual_seed(42)
    assert (draws == [torch.rand(()).item() for _ in range(2)]) == (world_size == 1)


def test_a_module_needs_neither_numpy_nor_safetensors(host):
    worker = """
import sys
sys.modules["numpy"] = sys.modules["safetensors"] = None
import schedhost, torch
model = torch.nn.Linear(1, 1, bias=False)
for rnd in schedhost.rounds(model):
    model.weight.data += 1
"""

    def script():
        host.receive("ready")
        host.train(1, {"weight": torch.ones(1, 1)})
        host.receive("trained")
        host.finish(host.get())

    with host.running(script):
        result = python("-c", worker, SCHEDHOST_WORLD_SIZE="2")
        assert result.returncode == 0, result.stderr
    assert host.get()["weight"].tolist() == [[2]]
