"""What the zones have: machine types, GPUs and images."""

from __future__ import annotations

from typing import NamedTuple

from ..web import Json

PROJECT = "fake-project"
LINKS = "https://www.googleapis.com/compute/v1"
ZONES = [f"us-central1-{zone}" for zone in "abcf"] + ["us-east1-c", "us-west1-b", "europe-west4-a"]
# Each family's size in GB.
IMAGES = {
    "ubuntu-os-accelerator-images/ubuntu-accelerator-2404-amd64-with-nvidia-580": 10,
    "deeplearning-platform-release/common-cu129-ubuntu-2404-nvidia-580": 50,
    "ubuntu-os-cloud/ubuntu-2404-lts-amd64": 10,
    "ubuntu-os-cloud/ubuntu-2204-lts": 10,
    "debian-cloud/debian-12": 10,
}
# For N1: the most vCPUs that each number of GPUs allows.
ATTACHABLE = {
    "nvidia-tesla-t4": {1: 48, 2: 48, 4: 96},
    "nvidia-tesla-v100": {1: 12, 2: 24, 4: 48, 8: 96},
}


class Shape(NamedTuple):
    cpus: int
    gpu: str | None = None
    gpus: int = 0


SHAPES = {
    **{
        f"{series}-{kind}-{cpus}": Shape(cpus)
        for series in ("n1", "n2", "e2")
        for kind in ("standard", "highmem", "highcpu")
        for cpus in (2, 4, 8, 16, 32, 64, 96)
    },
    "n1-standard-1": Shape(1),
    **{f"e2-{size}": Shape(2) for size in ("micro", "small", "medium")},
    **{f"g2-standard-{cpus}": Shape(cpus, "nvidia-l4", 1) for cpus in (4, 8, 12, 16, 32)},
    **{f"g2-standard-{12 * n}": Shape(12 * n, "nvidia-l4", n) for n in (2, 4, 8)},
    **{f"a2-highgpu-{n}g": Shape(12 * n, "nvidia-tesla-a100", n) for n in (1, 2, 4, 8)},
    **{f"a2-ultragpu-{n}g": Shape(12 * n, "nvidia-a100-80gb", n) for n in (1, 2, 4, 8)},
    **{f"a3-highgpu-{n}g": Shape(26 * n, "nvidia-h100-80gb", n) for n in (1, 2, 4, 8)},
    **{f"g4-standard-{48 * n}": Shape(48 * n, "nvidia-rtx-pro-6000", n) for n in (1, 2, 4, 8)},
    "a2-megagpu-16g": Shape(96, "nvidia-tesla-a100", 16),
    "a3-megagpu-8g": Shape(208, "nvidia-h100-mega-80gb", 8),
    "a3-ultragpu-8g": Shape(224, "nvidia-h200-141gb", 8),
    "a4-highgpu-8g": Shape(224, "nvidia-b200", 8),
}
ACCELERATORS = sorted({*ATTACHABLE, *(shape.gpu for shape in SHAPES.values() if shape.gpu)})


def last(link: str) -> str:
    return link.rpartition("/")[2]


def region(zone: str) -> str:
    return zone.rpartition("-")[0]


def zone_link(zone: str) -> str:
    return f"{LINKS}/projects/{PROJECT}/zones/{zone}"


def gpu_count(body: Json) -> int:
    attached = sum(card["acceleratorCount"] for card in body.get("guestAccelerators", []))
    return SHAPES[last(body["machineType"])].gpus or attached


def machine_type(name: str, zone: str) -> Json:
    shape = SHAPES[name]
    built_in = [{"guestAcceleratorType": shape.gpu, "guestAcceleratorCount": shape.gpus}]
    row = {"name": name, "zone": zone, "guestCpus": shape.cpus, "memoryMb": shape.cpus * 4096}
    return row | ({"accelerators": built_in} if shape.gpu else {})
