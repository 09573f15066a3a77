"""A small convolutional network for MNIST, as a job module: schedhost supplies the loop."""

import functools
import gzip
import hashlib
import http.client
import math
import os
import struct
import sys
import tempfile
import urllib.request
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

# The mirror and the checksums are those that torchvision uses.
MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
MD5 = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=5, stride=2, padding=2, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 10),
    )


def make_optimizer(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def make_batches(rank: int, world_size: int, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """One shuffled pass over this worker's share of the training set."""
    images, labels = load("train")
    share = torch.arange(rank, len(labels), world_size)
    for batch in share[torch.randperm(len(share))].split(batch_size):
        yield images[batch] / 255, labels[batch]


def evaluate(model: nn.Module) -> dict[str, float]:
    images, labels = load("t10k")
    device = next(model.parameters()).device
    guesses = [model(batch.to(device) / 255).argmax(dim=1) for batch in images.split(500)]
    return {"accuracy": int((torch.cat(guesses).cpu() == labels).sum()) / len(labels)}


@functools.cache
def load(split: str) -> tuple[Tensor, Tensor]:
    """A split's images, as bytes of shape (N, 1, 28, 28), and its labels."""
    images = read_idx(locate(f"{split}-images-idx3-ubyte"))
    labels = read_idx(locate(f"{split}-labels-idx1-ubyte"))
    if images.shape != (*labels.shape, 28, 28):
        sys.exit(f"the {split} files do not hold one 28x28 image a label; use MNIST's format")
    return images.unsqueeze(1), labels.long()


def read_idx(path: Path) -> Tensor:
    """Reads an IDX file of bytes: 0, 0, 8, the number of dimensions, their sizes, the values."""
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        magic, dimensions = struct.unpack_from("3sB", data)
        shape = struct.unpack_from(f">{dimensions}I", data, 4)
        values = bytearray(memoryview(data)[4 + 4 * dimensions :])
        if magic != b"\0\0\x08" or not values or len(values) != math.prod(shape):
            raise ValueError("its header does not describe it")
    except (EOFError, OSError, ValueError, struct.error, zlib.error) as error:
        sys.exit(f"{path} is not a whole IDX file of bytes ({error}); replace it")
    return torch.frombuffer(values, dtype=torch.uint8).reshape(shape)


def locate(name: str) -> Path:
    """The file in MNIST_DIR if that is set, or else in the download cache."""
    if folder := os.environ.get("MNIST_DIR"):
        for candidate in (name, f"{name}.gz"):
            if (path := Path(folder).expanduser() / candidate).is_file():
                return path
        sys.exit(f"MNIST_DIR ({folder}) has no {name} or {name}.gz; unset it to download MNIST")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "schedhost-mnist" / f"{name}.gz"
    if not path.is_file():
        download(path)
    return path


def download(path: Path) -> None:
    url = f"{os.environ.get('MNIST_URL', MIRROR).rstrip('/')}/{path.name}"
    remedy = "set MNIST_DIR to a folder with the files, or MNIST_URL to a mirror"
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            data = response.read()
    except (OSError, ValueError, http.client.HTTPException) as error:
        sys.exit(f"cannot download {url} ({error}); {remedy}")
    if hashlib.md5(data, usedforsecurity=False).hexdigest() != MD5[path.name]:
        sys.exit(f"{url} has the wrong checksum; {remedy}")
    # Workers on one machine may download at once, so each renames a whole file into place.
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        whole = Path(scratch, path.name)
        whole.write_bytes(data)
        whole.replace(path)
