"""A virtual machine, and the resource that describes it."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING

from ..hardware import ACCELERATORS, GIB, Hardware
from ..instance import Instance
from ..machine import USER
from ..web import Json
from . import rules
from .catalog import PROJECT, SHAPES, gpu_count, last, zone_link

if TYPE_CHECKING:
    from .api import Api

FIRST_ID = 9_100_000_000_000_000_001  # A float cannot hold it.
DISK_PRICE = 0.1 / 730  # Dollars an hour for a GB.
WARNING_SCALE = 0.02  # Multiplies preemptionNoticeDuration.
PACIFIC = timezone(timedelta(hours=-8))


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, PACIFIC).isoformat(timespec="milliseconds")


class Vm(Instance):
    cloud: Api
    zone: str

    def __init__(self, cloud: Api, zone: str, body: Json) -> None:
        super().__init__(cloud, FIRST_ID + len(cloud.instances))
        self.zone, self.body, self.label = zone, body, body["name"]
        self.path = f"projects/{PROJECT}/zones/{zone}/instances/{self.label}"
        self.link = f"{zone_link(zone)}/instances/{self.label}"
        self.machine_type = last(body["machineType"])
        self.gpus = gpu_count(body)
        self.metadata = {i["key"]: i["value"] for i in body.get("metadata", {}).get("items", [])}
        disk = int(body["disks"][0].get("initializeParams", {}).get("diskSizeGb", 10))
        self.disk = disk
        self.disk_price = disk * DISK_PRICE
        self.schedule(body.get("scheduling", {}))
        self.inside = cloud.new_address()
        self.outside: str | None = None
        self.published_key = self.machine.host_key
        self.started: float | None = None
        self.stopped: float | None = None
        self.deadline: float | None = None
        self.is_going_down = False
        self.is_doomed = False  # Its insert is going to fail.
        self._after_shutdown: list[Callable[[], object]] = []

    def schedule(self, scheduling: Json) -> None:
        self.scheduling = scheduling
        self.spot = scheduling.get("provisioningModel") == "SPOT"
        self.deadline = None
        self.price = self.knobs["prices"].get(self.machine_type, self.knobs["default_price"])

    def is_set(self, key: str) -> bool | None:
        return self.metadata[key].upper() == "TRUE" if key in self.metadata else None

    def addresses(self) -> list[str]:
        outside = [self.outside] if self.outside and self.knobs["firewall"] == "open" else []
        return [f"{address}:{self.cloud.ssh_port}" for address in [*outside, self.inside]]

    def keys(self) -> list[str]:
        own, policy = self.is_set("enable-oslogin"), self.knobs["os_login"]
        if own or policy == "enforced" or (policy == "project" and own is None):
            return []
        lines = (line.partition(":") for line in self.metadata.get("ssh-keys", "").splitlines())
        return [key for user, _, key in lines if user == USER]

    def variables(self) -> dict[str, str]:
        metadata_host = f"{self.cloud.server.address}/guest/{self.id}"
        return {"GCE_METADATA_HOST": metadata_host} | super().variables()

    def boot_script(self) -> tuple[str, dict[str, str]]:
        return self.metadata.get("startup-script", ""), {}

    def hardware(self) -> Hardware:
        # The boot partitions and the file system's own tables take part of the disk.
        size, used = int((self.disk - 1) * GIB * 0.968), 4 * GIB
        if not self.gpus:
            return Hardware(size, used, has_driver=False)
        kind = SHAPES[self.machine_type].gpu
        kind = kind or last(self.body["guestAccelerators"][0]["acceleratorType"])
        return Hardware(size, used, self.gpus, *ACCELERATORS[kind])

    def rate(self) -> float:
        return {"running": self.price + self.disk_price, "gone": 0}.get(self.state, self.disk_price)

    def enter(self, state: str) -> None:
        if self.state == "running" and self.knobs["minute_minimum"] and not self.planted:
            is_waived = self.revoked and self.knobs["minute_minimum"] == "unless_preempted"
            self.cost += (
                0 if is_waived else max(0, self.since + 60 - time.time()) * self.price / 3600
            )
        super().enter(state)

    def start(self) -> None:
        is_public = self.body["networkInterfaces"][0].get("accessConfigs")
        if is_public and (self.knobs["new_address"] or not self.outside):
            self.outside = self.cloud.new_address()
        super().start()

    def boot(self) -> None:
        self.started = time.time()
        if "terminationTime" in self.scheduling:
            self.deadline = rules.moment(self.scheduling["terminationTime"])
        elif "maxRunDuration" in self.scheduling and (
            self.deadline is None or self.knobs["run_clock"] == "resets"
        ):
            self.deadline = self.started + rules.seconds(self.scheduling["maxRunDuration"])
        super().boot()

    def shut_down(self, then: Callable[[], object]) -> None:
        """Asks the guest to end, gives it its notice, and then cuts the power with `then`."""
        if self.state != "running":
            then()
            return
        if then not in self._after_shutdown:
            self._after_shutdown.append(then)
        if not self.is_going_down:
            self.is_going_down = True
            self.machine.ask_to_end()
            self.cloud.later(self.knobs["notice"], self._finish_shutdown)

    def _finish_shutdown(self) -> None:
        self.is_going_down = False
        while self._after_shutdown:
            self._after_shutdown.pop(0)()

    def stop(self) -> None:
        if self.state in ("starting", "running"):
            super().stop()
            self.stopped = self.since

    def _terminate(self) -> None:
        deletes = self.scheduling.get("instanceTerminationAction") == "DELETE"
        self.shut_down(self.destroy if deletes else self.stop)

    def _reboot(self) -> None:
        if self.state == "running":
            self.machine.power_off()
            super().boot()

    def revoke(self) -> None:
        self.revoked = True
        self.cloud.operations.open("compute.instances.preempted", self).finish()
        warning = rules.seconds(self.scheduling.get("preemptionNoticeDuration", {}))
        self.later(warning * WARNING_SCALE, self._terminate)

    def tick(self) -> None:
        super().tick()
        # Only a VM that has halted loses its run limit. One that is still shutting down has it.
        if self.state != "running":
            return
        if self.deadline and time.time() > self.deadline + self.knobs["termination_delay"]:
            self._terminate()
        elif not self.is_going_down and (wish := self.machine.take("power")):
            self.shut_down(self._reboot if wish == "reboot" else self.stop)

    def status(self) -> str:
        if self.is_going_down:
            return "STOPPING"
        if self.shown or self.offline:
            return self.shown or "REPAIRING"
        if self.state == "starting":
            is_early = time.time() - self.since < self.knobs["boot_delay"] / 2
            return "PROVISIONING" if is_early else "STAGING"
        return "RUNNING" if self.state == "running" else "TERMINATED"

    def row(self) -> Json:
        interface = self.body["networkInterfaces"][0] | {"name": "nic0", "networkIP": self.inside}
        if self.outside and self.state == "running":
            interface["accessConfigs"] = [interface["accessConfigs"][0] | {"natIP": self.outside}]
        row = self.body | {
            "kind": "compute#instance",
            "id": str(self.id),
            "selfLink": self.link,
            "zone": zone_link(self.zone),
            "machineType": f"{zone_link(self.zone)}/machineTypes/{self.machine_type}",
            "status": self.status(),
            "scheduling": self.scheduling | {"preemptible": self.spot},
            "networkInterfaces": [interface],
            "disks": [
                {"boot": True, "autoDelete": True}
                | {k: v for k, v in disk.get("initializeParams", {}).items() if k == "diskSizeGb"}
                for disk in self.body["disks"]
            ],
        }
        times = {"creation": self.created, "lastStart": self.started, "lastStop": self.stopped}
        row |= {f"{name}Timestamp": timestamp(at) for name, at in times.items() if at}
        if self.deadline and self.state == "running":
            deadline = {"terminationTimestamp": timestamp(self.deadline)}
            row["resourceStatus"] = {"scheduling": deadline}
        return row

    def record(self) -> Json:
        labels = self.body.get("labels", {})
        return super().record() | {"labels": labels, "request": self.body, "expires": self.deadline}
