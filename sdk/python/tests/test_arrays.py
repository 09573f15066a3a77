"""Dicts of NumPy arrays, and the weight files themselves."""

import tracemalloc

import numpy as np
import pytest

import schedhost
from fake_host import WHOLE_WEIGHTS

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


def read_only(array):
    array.setflags(write=False)
    return array


def assortment(seed):
    values = np.random.default_rng(seed).integers(0, 100, (3, 5))
    return {
        **{dtype: (values % 2 if dtype == "?" else values).astype(dtype) for dtype in DTYPES},
        "0-d": np.array(values[0, 0]),
        "empty": np.zeros((0, 3)),
        "also empty": np.zeros((0, 3)),
        "transposed": values.astype("f4").T,
        "strided": values.astype("f4")[0, ::2],
        'naïve "name"': values[0].astype("f2"),
    }


def contents(model):
    return {name: (array.dtype, array.shape, array.tolist()) for name, array in model.items()}


def test_every_dtype_and_layout_travels_both_ways_in_place(host):
    model = assortment(1)
    arrays = dict(model)

    def script():
        host.receive("ready")
        assert contents(host.share()) == contents(assortment(1))
        host.finish({name: array.copy() for name, array in assortment(2).items()})

    with host.running(script):
        list(schedhost.rounds(model))
    assert contents(arrays) == contents(assortment(2))


def test_a_round_makes_no_copy_of_the_model(host):
    model = {name: np.zeros(1 << 20) for name in "ab"}
    host.train(1, model)
    loop = schedhost.rounds(model)
    tracemalloc.start()
    next(loop)
    host.command("finish", leader=True, patch=False, **WHOLE_WEIGHTS)
    list(loop)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < model["a"].nbytes / 4


def test_entries_may_be_rebound(host):
    tied = np.zeros(2)
    model = {"a": tied, "b": tied, "scale": np.array(0.0)}
    with host.alone():
        for _ in schedhost.rounds(model):
            for name in model:
                model[name] = model[name] + 1
    assert contents(host.get()) == contents({"a": np.full(2, 2.0), "scale": np.array(2.0)})
    assert model["b"].tolist() == [2, 2]


def test_tied_entries_are_stored_once_under_the_first_name(host):
    tied = np.zeros(2)
    model = {"out": tied, "embed": tied, "view": tied[:]}

    def script():
        host.receive("ready")
        assert list(host.share()) == ["embed"]
        assert host.metadata() == {"out": "embed", "view": "embed"}
        host.finish({"embed": np.ones(2)})

    with host.running(script):
        list(schedhost.rounds(model))
    assert tied.tolist() == [1, 1]


def test_frozen_arrays_travel_only_on_request(host):
    locked, mapped = read_only(np.zeros(2)), np.frombuffer(bytes(16))
    model = {"w": np.ones(1), "named": np.zeros((1, 2)), "locked": locked, "tie": mapped}
    model["mapped"] = mapped
    frozen = ["locked", "mapped", "named"]

    def script():
        ready = host.receive("ready")
        hashes = ready["frozen"]
        assert (list(hashes), ready["frozen_bytes"]) == (frozen, 48)
        assert hashes["locked"] == hashes["mapped"] != hashes["named"]
        assert list(host.share(frozen)) == ["w"]
        assert host.metadata("frozen") == {"tie": "mapped"}
        patch = {name: array + 5 for name, array in host.get("frozen").items()}
        host.train(1, host.get(), patch=patch)
        host.receive("trained")
        host.finish(host.get())

    with host.running(script):
        list(schedhost.rounds(model, frozen=["named"]))
    assert [model[name].sum() for name in (*frozen, "tie")] == [10] * 4
    assert model["locked"] is locked
    assert not locked.flags.writeable


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(w=np.ones(2, "f4")), "'tie' and 'w' were tied"),
        (lambda m: m.update(w=np.zeros(2, "f8")), r"'w' changed from F32 \[2\] to F64 \[2\]"),
        (lambda m: m.update(new=np.zeros(2)), "'new' was added or removed"),
        (lambda m: m.pop("w"), "'w' was added or removed"),
    ],
)
def test_a_change_that_would_split_the_workers_is_an_error(host, change, message):
    w = np.zeros(2, "f4")
    model = {"w": w, "tie": w, "locked": read_only(np.zeros(2)), "named": np.zeros(2)}
    with pytest.raises(schedhost.Error, match=message), host.alone():
        for _ in schedhost.rounds(model, frozen="named"):
            change(model)


def swap(array, one, other):
    array[[one, other]] = array[[other, one]]


@pytest.mark.parametrize(
    "change",
    [
        lambda array: None,
        lambda array: np.negative(array, out=array),
        lambda array: swap(array, 0, 1),
        lambda array: swap(array, 0, 1024),
        lambda array: swap(array, -1, -2),
    ],
)
def test_a_frozen_array_travels_once_any_of_its_values_has_changed_or_moved(host, change):
    initial = np.arange(5000.0)
    model = {"w": np.zeros(1), "base": initial.copy()}
    with host.alone():
        for rnd in schedhost.rounds(model, frozen="base"):
            if rnd.number == 1:
                change(model["base"])
    assert ("base" in host.get()) == (model["base"] != initial).any()


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({}, "lacks tensor 'b'"),
        ({"b": np.ones(2), "c": np.ones(2)}, "holds 'c'"),
        ({"b": np.ones((1, 2))}, r"'b' is F64 \[1, 2\] in weights.safetensors but F64 \[2\]"),
        ({"b": np.ones(2, "i8")}, r"'b' is I64 \[2\]"),
    ],
)
def test_weights_of_another_model_are_refused_whole(host, others, message):
    model = {"a": np.zeros(2), "b": np.zeros(2)}
    host.finish({"a": np.ones(2), **others})
    with pytest.raises(schedhost.Error, match=message):
        list(schedhost.rounds(model))
    assert not model["a"].any()


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:20], lambda b: b[:-1], lambda b: b.replace(b"shape", b"sh@pe")],
)
def test_a_damaged_file_is_refused(host, damage):
    model = {"w": np.zeros(2)}
    host.finish(model)
    host.put("weights.safetensors", damage(host.files.save(model)))
    with pytest.raises(schedhost.Error, match=r"weights\.safetensors is damaged"):
        list(schedhost.rounds(model))


@pytest.mark.parametrize(
    ("model", "frozen", "message"),
    [
        ([np.zeros(1)], [], "the model is a list"),
        ({"w": np.zeros(1), "b": 0.0}, [], r"model\['b'\] is a float"),
        ({"w": np.zeros(1, complex)}, [], "'w' has dtype complex128"),
        ({"w": np.zeros(1, ">f4")}, [], "'w' has dtype >f4"),
        ({0: np.zeros(1)}, [], "0 cannot name a tensor"),
        ({}, [], "no tensors to train"),
        ({"w": np.zeros(1)}, ["w"], "no tensors to train"),
        ({"w": np.zeros(1)}, ["v"], "frozen names 'v'"),
    ],
)
def test_a_bad_model_is_refused_at_once(model, frozen, message):
    with pytest.raises(schedhost.Error, match=message):
        schedhost.rounds(model, frozen=frozen)
