"""The GPUs and the disk that an instance shows, which the stand-ins in `guest` report."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .web import Json

# Each makes an instance differ from what was rented.
FLAWS = {
    "broken_driver",
    "no_driver",
    "slow_driver",
    "old_driver",
    "missing_gpu",
    "wrong_gpu",
    "small_disk",
}
GIB = 1 << 20  # In KiB, as `df` counts.
# The name, the memory in MiB and the compute capability of each of Compute Engine's GPUs.
ACCELERATORS = {
    "nvidia-tesla-t4": ("Tesla T4", 15360, 7.5),
    "nvidia-tesla-v100": ("Tesla V100-SXM2-16GB", 16384, 7.0),
    "nvidia-l4": ("NVIDIA L4", 23034, 8.9),
    "nvidia-tesla-a100": ("NVIDIA A100-SXM4-40GB", 40960, 8.0),
    "nvidia-a100-80gb": ("NVIDIA A100-SXM4-80GB", 81920, 8.0),
    "nvidia-h100-80gb": ("NVIDIA H100 80GB HBM3", 81559, 9.0),
    "nvidia-h100-mega-80gb": ("NVIDIA H100 80GB HBM3", 81559, 9.0),
    "nvidia-h200-141gb": ("NVIDIA H200", 143771, 9.0),
    "nvidia-b200": ("NVIDIA B200", 183359, 10.0),
    "nvidia-rtx-pro-6000": ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887, 12.0),
}
# The newest CUDA version that each driver runs.
DRIVERS = {
    11.4: "470.256.02",
    12.0: "525.147.05",
    12.2: "535.230.02",
    12.4: "550.144.03",
    12.6: "560.35.05",
    12.8: "570.133.20",
    12.9: "575.64.05",
    13.0: "580.95.05",
    13.1: "590.48.01",
}


@dataclass(frozen=True)
class Hardware:
    disk_kib: int
    used_kib: int
    gpus: int = 0
    name: str = ""
    memory_mib: int = 0
    capability: float = 0.0
    cuda: float = 13.0
    has_driver: bool = True
    fails_until: float = 0  # nvidia-smi fails before this time.

    @property
    def driver(self) -> str:
        return DRIVERS[max((cuda for cuda in DRIVERS if cuda <= self.cuda), default=min(DRIVERS))]

    def with_flaw(self, flaw: Json, now: float) -> Hardware:
        changes: dict[str, Json] = {
            "broken_driver": {"fails_until": float("inf")},
            "no_driver": {"has_driver": False},
            "slow_driver": {"fails_until": now + flaw.get("delay", 2)},
            "old_driver": {"cuda": 11.4},
            "missing_gpu": {"gpus": max(0, self.gpus - 1)},
            "wrong_gpu": {"name": "NVIDIA GeForce GTX 1060", "memory_mib": 6144, "capability": 6.1},
            "small_disk": {"disk_kib": self.disk_kib // 4, "used_kib": self.used_kib // 4},
        }
        return replace(self, **changes.get(flaw["kind"], {}))
