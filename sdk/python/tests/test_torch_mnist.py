"""The MNIST example, on Debian's dataset-fashion-mnist."""

import functools
import gzip
import hashlib
import http.server
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fake_host import EXAMPLES, run_job

SCRIPT = EXAMPLES / "mnist" / "jobs" / "mnist.py"
FASHION = "/usr/share/datasets/fashion-mnist"
LABELS = "t10k-labels-idx1-ubyte"
IDX = b"\0\0\x08\x01\0\0\0\x03\x07\x08\x09"


@pytest.fixture
def mnist():
    return runpy.run_path(SCRIPT)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves a small labels file on loopback, and returns its path."""
    served = tmp_path / f"{LABELS}.gz"
    served.write_bytes(gzip.compress(IDX))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        monkeypatch.setenv("MNIST_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield served
        server.shutdown()
        thread.join()


def test_two_workers_learn_fashion_mnist(tmp_path):
    arguments = ["-m", "schedhost.job", SCRIPT]
    (follower, leader), model, _ = run_job(
        tmp_path, arguments, workers=2, rounds=10, steps=100, MNIST_DIR=FASHION
    )
    assert leader.receive("report")["metrics"]["accuracy"] >= 0.8
    assert follower.messages()[-1]["type"] == "trained"
    assert model["1.num_batches_tracked"] == 1000


def test_concurrent_downloads_leave_one_cached_file(mnist, mirror):
    mnist["MD5"][mirror.name] = hashlib.md5(mirror.read_bytes()).hexdigest()
    with ThreadPoolExecutor(4) as pool:
        [path] = set(pool.map(mnist["locate"], [LABELS] * 4))
    assert list(path.parent.iterdir()) == [path]
    mirror.unlink()
    assert mnist["read_idx"](mnist["locate"](LABELS)).tolist() == [7, 8, 9]


def test_a_failed_download_caches_nothing(mnist, mirror, tmp_path):
    with pytest.raises(SystemExit, match="wrong checksum; set MNIST_DIR"):
        mnist["locate"](LABELS)
    mirror.unlink()
    with pytest.raises(SystemExit, match=r"404.*; set MNIST_DIR"):
        mnist["locate"](LABELS)
    assert not (tmp_path / "cache").exists()


def test_a_folder_may_hold_plain_files(mnist, tmp_path, monkeypatch):
    monkeypatch.setenv("MNIST_DIR", str(tmp_path))
    with pytest.raises(SystemExit, match=f"has no {LABELS}"):
        mnist["locate"](LABELS)
    (tmp_path / LABELS).write_bytes(IDX)
    labels = mnist["read_idx"](mnist["locate"](LABELS))
    assert torch.equal(labels, torch.tensor([7, 8, 9], dtype=torch.uint8))


@pytest.mark.parametrize("data", [b"", IDX[:-1], gzip.compress(IDX, mtime=0)[:-9], b"<html>"])
def test_a_damaged_file_is_named(mnist, tmp_path, data):
    (tmp_path / LABELS).write_bytes(data)
    with pytest.raises(SystemExit, match=f"{LABELS} is not a whole IDX file"):
        mnist["read_idx"](tmp_path / LABELS)
