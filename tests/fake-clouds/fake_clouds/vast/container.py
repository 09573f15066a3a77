"""A rented container, and the row that describes it."""

from __future__ import annotations

import secrets
import time
from typing import TYPE_CHECKING

from ..hardware import GIB, Hardware
from ..instance import Instance
from ..machine import reserve_port
from ..web import Json
from .offers import disk_price, driver_name, is_amd, public

if TYPE_CHECKING:
    from .api import Api

# Two addresses, so that one route's host does not work with the other's port.
DIRECT, PROXY = "127.0.0.1", "127.0.0.2"
PADDING = " \n"  # vast.ai's addresses may have trailing whitespace.
BANNER = "Welcome to vast.ai. If authentication fails, try again after a few seconds.\nHave fun!\n"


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
        self.direct_port, self.proxy_port = reserve_port(DIRECT), reserve_port(PROXY)
        if offer.get("flaw"):
            self.flaws[offer["flaw"]] = {"kind": offer["flaw"]}
        self.machine.write("auto_tmux", "")
        if self.knobs["banner"] != "off":
            self.machine.write("banner" if self.knobs["banner"] == "auth" else "greeting", BANNER)

    @property
    def is_direct(self) -> bool:
        return "direc" in self.runtype and bool(self.offer["direct_port_count"])

    def addresses(self) -> list[str]:
        direct = [f"{DIRECT}:{self.direct_port}"] if self.is_direct else []
        return direct if self.runtype == "args" else [*direct, f"{PROXY}:{self.proxy_port}"]

    def keys(self) -> list[str]:
        return self.attached

    def boot_script(self) -> tuple[str, dict[str, str]]:
        given = {k: str(v) for k, v in (self.order.get("env") or {}).items() if k.isidentifier()}
        own = {"CONTAINER_ID": str(self.id), "CONTAINER_API_KEY": self.key}
        return self.order.get("onstart") or "", given | own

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

    def boot(self) -> None:
        if self.boots and self.knobs["new_address"]:
            self.direct_port = reserve_port(DIRECT)
        if not (self.boots or self.planted):
            self.cost += self.knobs["download_gb"] * (self.offer["inet_down_cost"] or 0)
        super().boot()

    def revoke(self) -> None:
        self.stop()
        self.revoked = True

    def tick(self) -> None:
        super().tick()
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

    def row(self) -> Json:
        status = self.status()
        intent = "running" if self.state in ("starting", "running") else "stopped"
        fatal = "Error response from daemon: OCI runtime create failed: unknown"
        row = public(self.offer) | {
            "id": self.id,
            "label": self.label,
            "actual_status": status,
            "intended_status": intent,
            "cur_state": intent,
            "next_state": intent,
            "status_msg": fatal if status == "created" else None,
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
            "ssh_port": self.proxy_port - ("jupyter" in self.runtype),
        }
        if status == "running" and self.is_direct:
            row["ports"] = {"22/tcp": [{"HostIp": "0.0.0.0", "HostPort": str(self.direct_port)}]}
        elif self.knobs["no_ports"] == "null":
            row["ports"] = None
        return row

    def record(self) -> Json:
        return super().record() | {"offer": self.offer["id"], "request": self.order}
