"""The market: what is on offer, and searching it."""

from __future__ import annotations

import operator
import random
import re
from typing import Any

from ..knobs import Knobs
from ..web import Json
from .errors import invalid

HOURS_A_MONTH = 720
USUAL: Json = {
    "gpu_name": "RTX 4090",
    "gpu_arch": "nvidia",
    "num_gpus": 1,
    "gpu_ram": 24564,
    "compute_cap": 890,
    "cuda_max_good": 13.0,
    "cpu_cores": 64,
    "cpu_cores_effective": 16.0,
    "cpu_ram": 64000,
    "disk_space": 500.0,
    "duration": 2592000.0,
    "dph_base": 0.35,
    "storage_cost": 0.15,
    "inet_up": 800.0,
    "inet_down": 900.0,
    "inet_up_cost": 0.004,
    "inet_down_cost": 0.004,
    "reliability2": 0.995,
    "direct_port_count": 32,
    "geolocation": "Washington, US",
    "verification": "verified",
    "external": False,
    "rentable": True,
    "rented": False,
    "vms_enabled": False,
}


def _offer(id: int, name: str, megabytes: int, capability: int, price: float, **odd: Any) -> Json:
    card = {"gpu_name": name, "gpu_ram": megabytes, "compute_cap": capability}
    return {"id": id, "dph_base": price, **card, **odd}


DEFAULT = [
    _offer(101, "RTX 3090", 24576, 860, 0.20),
    _offer(102, "RTX 3090 Ti", 24564, 860, 0.18, geolocation="Quebec, CA"),
    _offer(103, "RTX 3090", 24576, 860, 0.09, reliability2=0.71),
    _offer(104, "RTX 3090", 24576, 860, 0.11, inet_up=4.2, inet_down=9.5),
    _offer(105, "RTX 4090", 24564, 890, 0.35, geolocation=", US"),
    _offer(106, "RTX 4090", 24564, 890, 0.30, inet_up_cost=0.9, inet_down_cost=0.9),
    _offer(107, "RTX 4090", 24564, 890, 0.72, num_gpus=2, direct_port_count=0),
    _offer(108, "RTX 4090", 24564, 890, 1.48, num_gpus=4, cpu_cores_effective=42.6667),
    _offer(109, "Tesla T4", 15360, 750, 0.15, cuda_max_good=11.4, disk_space=24),
    _offer(110, "RTX A5000", 24564, 860, 0.24, cpu_cores=None, geolocation=None, min_bid=None),
    _offer(111, "A100 SXM4", 40960, 800, 0.80, storage_cost=2),
    _offer(112, "A100 SXM4", 81920, 800, 1, geolocation="Sweden, SE"),
    _offer(113, "H100 SXM", 81559, 900, 4.2, num_gpus=2),
    _offer(114, "RTX 4090", 24564, 890, 0.12, verification="deverified"),
    _offer(115, "RTX 4090", 24564, 890, 0.13, rentable=False, rented=True),
    # The cheapest offers are those that a job cannot use.
    _offer(116, "GTX 1080 Ti", 11264, 610, 0.04),
    _offer(117, "Radeon Pro VII", 16368, 0, 0.045, gpu_arch="amd", cuda_max_good=None),
    _offer(118, "RTX 3060", 12288, 860, 0.05, cuda_max_good=12.4),
    _offer(119, "RTX 3060", 12288, 860, 0.055, flaw="failing_pull"),
    _offer(120, "RTX 3060", 12288, 860, 0.06, flaw="broken_driver"),
    _offer(121, "RTX 3060", 12288, 860, 0.065, num_gpus=2, flaw="missing_gpu"),
    _offer(122, "RTX 3060", 12288, 860, 0.07, flaw="small_disk"),
]
CONTROLS = {"type", "order", "limit", "allocated_storage"}
CAUTIOUS = {"verified": True, "external": False, "rentable": True, "rented": False}
COMPARISONS = {
    "eq": operator.eq,
    "neq": operator.ne,
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
}


def complete(given: Json) -> Json:
    """The offer, with usual values for the fields that it leaves out."""
    offer = USUAL | given
    derived = {
        "ask_contract_id": offer["id"],
        "bundle_id": offer["id"] + 500_000,
        "machine_id": offer["id"] + 9_000,
        "gpu_total_ram": (offer["gpu_ram"] or 0) * (offer["num_gpus"] or 0),
        "min_bid": round((offer["dph_base"] or 0) / 2, 4),
        "reliability": offer["reliability2"],
        "score": 1000 - offer["id"],
    }
    return derived | offer


def public(offer: Json) -> Json:
    """The offer without its flaw, which a renter finds out only by renting it."""
    return {field: value for field, value in offer.items() if field != "flaw"}


def is_amd(offer: Json) -> bool:
    return bool(offer["gpu_arch"] == "amd")


def driver_name(offer: Json) -> str:
    """What nvidia-smi calls the offer's GPU, which is seldom what vast.ai calls it."""
    name = offer["gpu_name"] or "Graphics Device"
    size = f"{round((offer['gpu_ram'] or 0) / 1024)}GB"
    rewrites = [
        (r"^Q RTX", "Quadro RTX"),
        (r"^(RTX \d+)S Ti$", r"\1 Ti SUPER"),
        (r"^([RG]TX \d+) ?S$", r"\1 SUPER"),
        (r"^(RTX \d+)D$", r"\1 D"),
        (r"^[RG]TX \d+\b", r"GeForce \g<0>"),
        (r"Ada$", " Ada Generation"),
        (r"^A100 (\w+)$", rf"A100-\1-{size}"),
        (r"^H100 SXM$", f"H100 {size} HBM3"),
        (r"^Tesla V100$", f"Tesla V100-SXM2-{size}"),
        (r"^(?!Tesla|Quadro)", "NVIDIA "),
    ]
    for pattern, replacement in rewrites:
        name = re.sub(pattern, replacement, name)
    return str(name)


def disk_price(offer: Json, gigabytes: float) -> float:
    return float((offer["storage_cost"] or 0) * gigabytes / HOURS_A_MONTH)


def matches(row: Json, filters: Json) -> bool:
    for field, tests in filters.items():
        if not isinstance(tests, dict):
            raise invalid(f"The filter on {field} must be an object.")
        if not all(_holds(row.get(field), name, wanted) for name, wanted in tests.items()):
            return False
    return True


def _holds(value: Any, name: str, wanted: Any) -> bool:
    if name in ("in", "notin") and isinstance(wanted, list):
        return any(_holds(value, "eq", one) for one in wanted) == (name == "in")
    if name not in COMPARISONS:
        raise invalid(f"Invalid operator or operand: {name}.")
    if value is None or wanted is None:
        return name in ("eq", "neq") and COMPARISONS[name](value, wanted)
    try:  # The CLI sends numbers as strings.
        return bool(COMPARISONS[name](value, wanted if isinstance(value, str) else float(wanted)))
    except (TypeError, ValueError):
        raise invalid(f"Invalid operand: {wanted!r}.") from None


def sort(rows: list[Json], order: list[Any]) -> None:
    for field, direction in reversed(order):
        key = operator.itemgetter(field)
        known = [row for row in rows if row.get(field) is not None]
        unknown = [row for row in rows if row.get(field) is None]
        rows[:] = sorted(known, key=key, reverse=direction == "desc") + unknown


def search(offers: list[Json], query: Json, knobs: Knobs) -> list[Json]:
    kind = query.get("type", "on-demand")
    if kind not in ("on-demand", "bid", "reserved"):
        raise invalid(f"Invalid type: {kind}.")
    filters = {field: tests for field, tests in query.items() if field not in CONTROLS}
    if knobs["search"] == "cautious":
        filters = {field: {"eq": value} for field, value in CAUTIOUS.items()} | filters
    found = []
    for offer in offers:
        row = _priced(offer, kind == "bid", query.get("allocated_storage", 8), knobs)
        as_filtered = row | {
            "verified": row["verification"] == "verified",
            "geolocation": row["geolocation"] and row["geolocation"][-2:],
        }
        if matches(as_filtered, filters) or knobs["search"] == "sloppy":
            found.append(row)
    if len(found) > knobs["search_sample"]:
        found = random.sample(found, knobs["search_sample"])
    sort(found, query.get("order", []))
    return found[: min(int(query.get("limit") or knobs["search_cap"]), knobs["search_cap"])]


def _priced(offer: Json, is_bid: bool, disk: float, knobs: Knobs) -> Json:
    base = (is_bid and offer["min_bid"]) or offer["dph_base"]
    total = None if base is None else base + disk_price(offer, disk)
    row: Json = public(offer) | {"dph_base": base, "dph_total": total, "is_bid": is_bid}
    if knobs["cpu_ram"] == "machine" and row["cpu_cores"] and row["cpu_ram"]:
        row["cpu_ram"] = round(row["cpu_ram"] * row["cpu_cores"] / row["cpu_cores_effective"])
    if knobs["inet_unit"] == "megabyte":
        row |= {link: row[link] and row[link] / 8 for link in ("inet_up", "inet_down")}
    return row
