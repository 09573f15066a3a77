"""A rented container, and the row that describes it."""

from __future__ import annotations

import secrets
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..hardware import GIB, Hardware
from ..instance import Instance
from ..machine import Machine, reserve_port
from ..web import Json
from .docker import DockerMachine
from .offers import disk_price, driver_name, is_amd, public
from .relay import Meter, Relay

if TYPE_CHECKING:
    from .api import Api

# Two addresses, so that one route's host does not work with the other's port.
DIRECT, PROXY = "127.0.0.1", "127.0.0.2"
PADDING = " \n"  # vast.ai's addresses may have trailing whitespace.
BANNER = "Welcome to vast.ai. If authentication fails, try again after a few seconds.\nHave fun!\n"
MESSAGES = {
    "created": "Error response from daemon: OCI runtime create failed: unknown",
    "failing_pull": "failed to register layer: write /usr/lib/libcublas.so: unexpected EOF",
    "stops_while_loading": "Secrets fetch failed. Check that the host is reachable.",
}


class Container(Instance):
    cloud: Api

    def __init__(self, cloud: Api, offer: Json, order: Json) -> None:
        super().__init__(cloud, 7_000_001 + len(cloud.instances))
        self.offer, self.order = offer, order
        self.label = order.get("label")
        self.spot = order.get("price") is not None
        self.price = order["price"] if self.spot else offer["dph_base"] or 0
        self.disk = order.get("disk") or 8
        self.disk_price = disk_price(offer, self.disk)
        self.end_date = self.created + (offer["duration"] or 86400)
        self.runtype: str = order.get("runtype") or "ssh"
        self.key = secrets.token_hex(32)
        self.attached: list[str] = []
        self.is_doomed = False  # To be destroyed when its host is back.
        self.meter = Meter()
        self.pulled_gb = self.traffic_cost = 0.0
        self.sshd_port = reserve_port(DIRECT)
        self.direct, self.proxy = self._forward(DIRECT), self._forward(PROXY)
        self._own_keys = ""  # The text of ~/.ssh/authorized_keys.
        if offer.get("flaw"):
            self.flaws[offer["flaw"]] = {"kind": offer["flaw"]}
        self.machine.write("auto_tmux", "")
        if self.knobs["banner"] != "off":
            self.machine.write("banner" if self.knobs["banner"] == "auth" else "greeting", BANNER)

    def make_machine(self, folder: Path) -> Machine:
        if not self.knobs["docker_image"]:
            return Machine(folder)
        machine = DockerMachine(folder)
        machine.image = self.knobs["docker_image"]
        return machine

    def _forward(self, host: str) -> Relay:
        return Relay(host, (DIRECT, self.sshd_port), self.meter)

    @property
    def is_direct(self) -> bool:
        return "direc" in self.runtype and bool(self.offer["direct_port_count"])

    def addresses(self) -> list[str]:
        direct = [f"{DIRECT}:{self.direct.port}"] if self.is_direct else []
        return direct if self.runtype == "args" else [*direct, f"{PROXY}:{self.proxy.port}"]

    def sshd_addresses(self) -> list[str]:
        return [f"{DIRECT}:{self.sshd_port}"] if self.addresses() else []

    def keys(self) -> list[str]:
        attached = self.attached if self.knobs["keys"] != "onstart" else []
        return attached + (self._own_keys.splitlines() if self.knobs["keys"] != "attached" else [])

    def boot_script(self) -> tuple[str, dict[str, str]]:
        given = {k: str(v) for k, v in (self.order.get("env") or {}).items() if k.isidentifier()}
        own = {
            "CONTAINER_ID": str(self.id),
            "CONTAINER_API_KEY": self.key,
            "JUPYTER_TOKEN": f"jupyter-token-of-{self.id}",
            "GPU_COUNT": str(self.offer["num_gpus"]),
        }
        return self.order.get("onstart") or "", self.knobs["image_env"] | given | own

    def run_boot_script(self, script: str, variables: dict[str, str]) -> None:
        # The Python that runs the fake plays the image's own.
        for name in ("python", "python3"):
            self.machine.write_program(f"image/bin/{name}", [sys.executable])
        image_path = str(self.machine.folder / "image/bin")
        self.later(
            self.knobs["onstart_delay"],
            lambda: self.machine.run_script(script, variables, image_path),
        )

    def hardware(self) -> Hardware:
        offer = self.offer
        return Hardware(
            disk_kib=int(self.disk * GIB),
            used_kib=GIB // 16,
            gpus=int(offer["num_gpus"] or 0),
            name=driver_name(offer),
            memory_mib=int(offer["gpu_ram"] or 0),
            capability=(offer["compute_cap"] or 0) / 100,
            cuda=offer["cuda_max_good"] or 13.0,
            has_driver=not is_amd(offer),
        )

    def start(self) -> None:
        # The image is billed as soon as its pull begins, whether or not that succeeds.
        self.pulled_gb = self.pulled_gb or self.knobs["download_gb"]
        if "failing_pull" in self.flaws:
            self.enter("starting")
        elif "stops_while_loading" in self.flaws:
            self.enter("starting")
            self.later(self.knobs["boot_delay"], self.stop)
        else:
            super().start()

    def boot(self) -> None:
        if self.boots and self.knobs["new_address"]:
            self.direct.close()
            self.direct = self._forward(DIRECT)
        super().boot()

    def traffic(self) -> dict[str, float]:
        """The gigabytes that are billed in each direction."""
        return {
            "inbound_gb": self.pulled_gb + self.meter.bytes["inbound"] / 1e9,
            "outbound_gb": self.meter.bytes["outbound"] / 1e9,
        }

    def settle(self) -> None:
        super().settle()
        traffic = self.traffic()
        cost = traffic["inbound_gb"] * (self.offer["inet_down_cost"] or 0)
        cost += traffic["outbound_gb"] * (self.offer["inet_up_cost"] or 0)
        self.cost += cost - self.traffic_cost
        self.traffic_cost = cost

    def revoke(self) -> None:
        self.stop()
        self.revoked = True

    def tick(self) -> None:
        super().tick()
        with suppress(OSError):
            own_keys = (self.machine.home / ".ssh/authorized_keys").read_text()
            if own_keys != self._own_keys:
                self._own_keys = own_keys
                self.install_keys()
        if self.is_doomed and not self.offline:
            self.destroy()
        elif self.state != "stopped" and (time.time() > self.end_date or self.cloud.credit() <= 0):
            self.stop()

    def rate(self) -> float:
        status = self.shown or self.state
        if self.state == "gone" or self.offline or status == "offline":
            return 0
        if self.state == "starting":
            return self.disk_price
        is_doubtful = status in ("exited", "rebooting", "unknown") and self.state == "running"
        has_gpu = status in ("running", "frozen") or is_doubtful
        return self.disk_price + (self.price if has_gpu else 0)

    def status(self) -> str | None:
        if self.offline:
            return "offline"
        if self.shown or self.state == "running":
            return self.shown or "running"
        if self.state == "starting":
            return None if time.time() - self.since < self.knobs["boot_delay"] / 3 else "loading"
        return str(self.knobs["outbid_shows"]) if self.revoked else "stopped"

    def message(self, status: str | None) -> str | None:
        if status == "running":
            return f"success, running {self.order.get('image')}"
        if status == "created":
            return MESSAGES["created"]
        if "stops_while_loading" in self.flaws and self.state == "stopped":
            return MESSAGES["stops_while_loading"]
        if status != "loading":
            return None
        layers = int(time.time() - self.since)
        if "failing_pull" in self.flaws and time.time() - self.since > self.knobs["boot_delay"]:
            return MESSAGES["failing_pull"]
        return f"{layers:012x}: Verifying Checksum\n{layers:012x}: Download complete\n"

    def row(self) -> Json:
        status = self.status()
        intent = "running" if self.state in ("starting", "running") else "stopped"
        row = public(self.offer) | {
            "id": self.id,
            "label": self.label,
            "actual_status": status,
            "intended_status": intent,
            "cur_state": intent,
            "next_state": intent,
            "status_msg": self.message(status),
            "is_bid": self.spot,
            "dph_base": self.price,
            "dph_total": self.price + self.disk_price,
            "disk_space": self.disk,
            "start_date": self.created,
            "end_date": self.end_date,
            "image_uuid": self.order.get("image"),
            "image_runtype": self.runtype,
            "onstart": self.order.get("onstart"),
            "extra_env": list((self.order.get("env") or {}).items()),
            "jupyter_token": f"jupyter-token-of-{self.id}",
            "public_ipaddr": DIRECT + PADDING,
            "ssh_host": PROXY + PADDING,
            "ssh_port": self.proxy.port - ("jupyter" in self.runtype),
        }
        if status == "running" and self.is_direct:
            row["ports"] = {"22/tcp": [{"HostIp": "0.0.0.0", "HostPort": str(self.direct.port)}]}
        elif self.knobs["no_ports"] == "null":
            row["ports"] = None
        return row

    def record(self) -> Json:
        own = {"offer": self.offer["id"], "request": self.order, "key": self.key}
        return super().record() | own | self.traffic() | {"traffic_cost": self.traffic_cost}
