"""The life and the bill of an instance, as far as the clouds agree on them."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .hardware import Hardware
from .machine import ESCAPES, Machine
from .web import Json

if TYPE_CHECKING:
    from .cloud import Cloud


class Instance(ABC):
    label: str | None = None
    zone: str | None = None
    spot = False
    price = 0.0  # Dollars an hour, as is the next.
    disk_price = 0.0

    def __init__(self, cloud: Cloud[Any], id: int) -> None:
        self.cloud = cloud
        self.knobs = cloud.knobs
        self.id = id
        self.machine = self.make_machine(cloud.root / "instances" / str(id))
        self.state = "starting"
        self.shown: str | None = None  # A status that the API gives in place of the usual one.
        self.created = self.since = self.billed_until = time.time()
        self.ended: float | None = None
        self.cost = self.running_seconds = 0.0
        self.boots = 0
        self.planted = self.foreign = self.revoked = self.offline = False
        self.flaws: dict[str, Json] = {}  # The faults that stay with it, by kind.
        self._admits = False
        self._era = 0
        cloud.instances[id] = self

    @abstractmethod
    def addresses(self) -> list[str]:
        """Where SSH reaches it, as `HOST:PORT`."""

    @abstractmethod
    def keys(self) -> list[str]:
        """The public keys that may log in."""

    @abstractmethod
    def boot_script(self) -> tuple[str, dict[str, str]]:
        """The script, and the variables that only it gets."""

    @abstractmethod
    def hardware(self) -> Hardware:
        """The GPUs and the disk that were rented."""

    @abstractmethod
    def rate(self) -> float:
        """Dollars an hour, just now."""

    @abstractmethod
    def revoke(self) -> None:
        """The provider takes the machine back."""

    def make_machine(self, folder: Path) -> Machine:
        return Machine(folder)

    def sshd_addresses(self) -> list[str]:
        """Where sshd itself listens, if something forwards `addresses` to it."""
        return self.addresses()

    def run_boot_script(self, script: str, variables: dict[str, str]) -> None:
        self.machine.run_script(script, variables, image_path="")

    def variables(self) -> dict[str, str]:
        return dict(self.knobs["env"])

    def settle(self) -> None:
        """Brings the bill up to date. Comes before anything that changes the rate."""
        now = time.time()
        seconds, self.billed_until = now - self.billed_until, now
        self.cost += 0 if self.planted else self.rate() * seconds / 3600
        self.running_seconds += seconds if self.state == "running" else 0

    def enter(self, state: str) -> None:
        self.settle()
        self.state, self.since, self.shown = state, self.billed_until, None
        self._era += 1

    def later(self, delay: float, action: Callable[[], object]) -> None:
        """Does `action` after `delay`, unless the state has changed by then."""
        era = self._era
        self.cloud.later(delay, lambda: era == self._era and action())

    def start(self) -> None:
        self.enter("starting")
        self.revoked = False
        if "never_boots" in self.flaws:
            self.shown = self.flaws["never_boots"].get("status")
        else:
            self.later(self.knobs["boot_delay"], self.boot)

    def boot(self) -> None:
        self.enter("running")
        self.boots += 1
        self._admits = False
        if self.planted:
            return
        hardware = self.hardware()
        for flaw in self.flaws.values():
            hardware = hardware.with_flaw(flaw, time.time())
        self.machine.install_hardware(hardware)
        self.machine.power_on(self.variables(), self.knobs["path_prefix"])
        script, variables = self.boot_script()
        if escape := ESCAPES.search(script):
            self.cloud.violate(f"a boot script was not run, as `{escape[0]}` may leave the fake")
        elif script:
            self.run_boot_script(script, variables)
        self.later(self.knobs["sshd_delay"], self.listen)
        self.later(self.knobs["sshd_delay"] + self.knobs["login_delay"], self._admit)

    def listen(self) -> None:
        if self.state == "running" and not (self.offline or self.planted):
            self.machine.listen(self.sshd_addresses())

    def _admit(self) -> None:
        self._admits = "never_admits" not in self.flaws
        self.install_keys()

    def install_keys(self) -> None:
        if self._admits:
            self.machine.write("authorized_keys", "".join(f"{key}\n" for key in self.keys()))

    def change_host_key(self) -> None:
        self.machine.new_host_key()
        self.machine.disconnect()
        self.listen()

    def set_offline(self, offline: bool) -> None:
        self.settle()
        self.offline = offline
        self.machine.disconnect()
        self.listen()

    def stop(self) -> None:
        self.enter("stopped")
        self.machine.power_off()

    def destroy(self) -> None:
        if self.state != "gone":
            self.enter("gone")
            self.ended = self.since
            self.machine.power_off()
            self.machine.erase()

    def tick(self) -> None:
        if "host_key_changes" in self.flaws and self.machine.take("visited") is not None:
            del self.flaws["host_key_changes"]
            self.change_host_key()

    def record(self) -> Json:
        self.settle()
        names = (
            "id label zone state spot price disk_price cost running_seconds created ended boots "
            "planted revoked offline"
        )
        return {name: getattr(self, name) for name in names.split()} | {
            "home": str(self.machine.home),
            "host_key": self.machine.host_key,
            "addresses": self.addresses(),
        }
