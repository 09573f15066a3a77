"""The rules of a VM's description that the discovery document does not know."""

from __future__ import annotations

import re
from datetime import datetime

from ..knobs import Knobs
from ..web import Json
from . import errors
from .catalog import ACCELERATORS, ATTACHABLE, PROJECT, SHAPES, gpu_count, last
from .errors import Invalid

LONGEST_RUN = 120 * 86400
NEEDS_HYPERDISK = ("a3-ultragpu", "a4-", "g4-")
RFC_3339 = r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(\.\d+)?(Z|[-+]\d\d:\d\d)"


def require(is_kept: object, rule: str) -> None:
    if not is_kept:
        raise Invalid(rule)


def seconds(duration: Json) -> float:
    return float(int(duration.get("seconds", 0)) + duration.get("nanos", 0) / 1e9)


def moment(text: str) -> float:
    match = re.fullmatch(RFC_3339, text)
    if match is None:
        raise Invalid(f"{text!r} is not an RFC 3339 time")
    whole = datetime.fromisoformat(match[1] + match[3].replace("Z", "+00:00"))
    return whole.timestamp() + float(match[2] or 0)


def check_instance(body: Json, zone: str, knobs: Knobs, now: float) -> None:
    name = _zonal(body.get("machineType", ""), "machineTypes", zone)
    if name not in SHAPES or name in knobs["missing"].get(zone, []):
        raise errors.no_machine_type(name, zone)
    _check_labels(body.get("labels", {}))
    _check_accelerators(body.get("guestAccelerators", []), name, zone, knobs)
    _check_disk(body.get("disks", []), name, zone, knobs)
    _check_network(body.get("networkInterfaces", []), knobs)
    _check_metadata(body.get("metadata", {}).get("items", []))
    check_scheduling(body.get("scheduling", {}), gpu_count(body), knobs, now)
    require(not body.get("serviceAccounts"), "serviceAccounts would give jobs a cloud token")


def check_scheduling(scheduling: Json, gpus: int, knobs: Knobs, now: float) -> None:
    is_spot = scheduling.get("provisioningModel") == "SPOT"
    maintenance = scheduling.get("onHostMaintenance", "TERMINATE" if is_spot else "MIGRATE")
    require(maintenance == "TERMINATE" or not (gpus or is_spot), "this VM cannot MIGRATE")
    require(not (is_spot and scheduling.get("automaticRestart")), "spot VMs cannot auto-restart")
    require(is_spot or not scheduling.get("preemptible"), "preemptible is the older product")
    if "preemptionNoticeDuration" in scheduling:
        notice = seconds(scheduling["preemptionNoticeDuration"])
        require(is_spot and notice in (0, 120), "a notice is for spot VMs, and 0 or 120 s")
    limits = []
    if "maxRunDuration" in scheduling:
        limits.append(seconds(scheduling["maxRunDuration"]))
    if "terminationTime" in scheduling:
        limits.append(moment(scheduling["terminationTime"]) - now)
    require(len(limits) < 2, "maxRunDuration and terminationTime exclude each other")
    has_action = scheduling.get("instanceTerminationAction") in ("STOP", "DELETE")
    require(is_spot or limits or not has_action, "a termination action needs spot or a run limit")
    for limit in limits:
        require(has_action, "a run limit needs instanceTerminationAction")
        shortest = knobs["shortest_run"]
        require(shortest <= limit <= LONGEST_RUN, f"a run limit is from {shortest} s to 120 days")


def image_size(project: str, family: str, knobs: Knobs) -> int:
    if f"{project}/{family}" not in knobs["images"]:
        raise errors.not_found(f"projects/{project}/global/images/family/{family}")
    return int(knobs["images"][f"{project}/{family}"])


def _zonal(link: str, collection: str, zone: str) -> str:
    pattern = rf"((https://.*/)?projects/{PROJECT}/)?zones/{zone}/{collection}/[^/]+"
    require(re.fullmatch(pattern, link), f"{link!r} is not a URL of {collection} in {zone}")
    return last(link)


def _check_labels(labels: Json) -> None:
    require(len(labels) <= 64, "there are more than 64 labels")
    for key, value in labels.items():
        require(re.fullmatch("[a-z][-_a-z0-9]{0,62}", key), f"{key!r} is no label key")
        require(re.fullmatch("[-_a-z0-9]{0,63}", value), f"{value!r} is no label value")


def _check_accelerators(cards: list[Json], machine: str, zone: str, knobs: Knobs) -> None:
    require(len(cards) < 2, "a VM has one type of accelerator")
    for card in cards:
        require(machine.startswith("n1-"), f"{machine} takes no guestAccelerators")
        name = _zonal(card.get("acceleratorType", ""), "acceleratorTypes", zone)
        if name not in ACCELERATORS or name in knobs["missing"].get(zone, []):
            raise errors.not_found(f"projects/{PROJECT}/zones/{zone}/acceleratorTypes/{name}")
        count = card.get("acceleratorCount", 0)
        most_cpus = ATTACHABLE.get(name, {}).get(count, 0)
        require(SHAPES[machine].cpus <= most_cpus, f"{machine} cannot have {count} of {name}")


def _check_disk(disks: list[Json], machine: str, zone: str, knobs: Knobs) -> None:
    require(disks and disks[0].get("boot"), "the first disk must be the boot disk")
    require(all(disk.get("autoDelete") for disk in disks), "a disk without autoDelete bills on")
    wanted = disks[0].get("initializeParams", {})
    _check_labels(wanted.get("labels", {}))
    pattern = r"(?:https://.*/)?projects/([^/]+)/global/images/(?:family/([^/]+)|([^/]+)-v\d+)"
    image = re.fullmatch(pattern, wanted.get("sourceImage", ""))
    if image is None:
        raise Invalid("sourceImage is not the URL of an image")
    smallest = max(10, image_size(image[1], image[2] or image[3], knobs))
    require(int(wanted.get("diskSizeGb", smallest)) >= smallest, f"the disk needs {smallest} GB")
    kind = _zonal(wanted["diskType"], "diskTypes", zone) if "diskType" in wanted else None
    if machine.startswith(NEEDS_HYPERDISK):
        allowed = ["hyperdisk-balanced"]
    else:
        allowed = ["pd-balanced", "pd-ssd"]
        allowed += {"g2": [], "a3": ["hyperdisk-balanced"]}.get(machine[:2], ["pd-standard"])
    require(kind in (None, *allowed), f"{machine} takes the disk types {', '.join(allowed)}")


def _check_network(interfaces: list[Json], knobs: Knobs) -> None:
    require(interfaces, "a VM needs a network interface")
    if "subnetwork" in interfaces[0]:
        return
    name = last(interfaces[0].get("network", "default"))
    if name not in knobs["networks"]:
        raise errors.not_found(f"projects/{PROJECT}/global/networks/{name}")
    if knobs["networks"][name] == "custom":
        raise errors.error(400, "invalid", "Subnetwork should be specified for custom subnetmode.")


def _check_metadata(items: list[Json]) -> None:
    values = {item["key"]: item["value"] for item in items}
    require(len(values) == len(items), "a metadata key is repeated")
    sizes = [len(value.encode()) for value in values.values()]
    require(max(sizes, default=0) <= 256 * 1024 and sum(sizes) < 512_000, "metadata is too large")
    for line in values.get("ssh-keys", "").splitlines():
        require(re.fullmatch(r"[^:\s]+:\S+ \S+.*", line), "ssh-keys has one USER:KEY a line")
