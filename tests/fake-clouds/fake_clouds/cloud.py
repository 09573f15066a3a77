"""What both fakes share: the way of a request past its faults, the clock and the ledger."""

from __future__ import annotations

import heapq
import itertools
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from . import control
from .faults import FLAWS, Faults, Hold
from .instance import Instance
from .knobs import COMMON, Knobs
from .machine import USER
from .web import Json, Reply, Request, Server

Rented = TypeVar("Rented", bound=Instance)
Handler = Callable[[Request], Any]
TICK = 0.025


class Cloud(ABC, Generic[Rented]):
    """All state is guarded by `lock`."""

    KNOBS: ClassVar[Json]
    CALLS: ClassVar[set[str]]
    ERRORS: ClassVar[dict[str, Reply]]
    OWN_FAULTS: ClassVar[dict[str, set[str]]]  # Each further kind, and the errors that it takes.

    def __init__(self, root: Path) -> None:
        self.root = root
        self.lock = threading.Condition()
        self.knobs = Knobs(COMMON | self.KNOBS)
        self.faults = Faults(self.CALLS, set(self.ERRORS), self.OWN_FAULTS)
        self.instances: dict[int, Rented] = {}
        self.requests: list[Json] = []
        self.violations: list[str] = []
        self.holds: list[Hold] = []
        self.server = Server(self.answer)
        self.endpoint = f"http://{self.server.address}"
        self.late = 0  # Requests that a fault has put off.
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._recent: dict[str, list[float]] = {}

    @abstractmethod
    def admit(self, request: Request) -> Handler:
        """Names the request's call and checks its credential and rate, or raises a reply."""

    @abstractmethod
    def plant(self, order: Json) -> Rented:
        """Makes an instance that no request asked for."""

    def facts(self) -> Json:
        return {"endpoint": self.endpoint, "user": USER}

    def answer(self, request: Request) -> Reply | None:
        if request.path.startswith("/_fake/"):
            with self.lock:
                return self._attempt(lambda request: control.answer(self, request), request)
        entry: Json = {"method": request.method, "path": request.path, "at": request.at}
        with self.lock:
            reply: Reply | None = None
            try:
                handler = self.admit(request)
            except Reply as refusal:
                reply = refusal
            self.requests.append(entry)
            entry.update(call=request.call, query=request.query, status=None)
            entry["headers"] = {name.lower(): value for name, value in request.headers.items()}
            if reply is None:
                request.fault = self.faults.take(request.call)
                entry["fault"] = request.fault.get("kind")
                reply = self._play(handler, request)
            entry["status"] = reply.status if reply else 0
            return reply

    def _play(self, handler: Handler, request: Request) -> Reply | None:
        fault, kind = request.fault, request.fault.get("kind")
        if kind == "error":
            return self._error(fault["error"])
        if kind == "drop_before" or (kind == "hold_before" and not self._hold(request)):
            return None
        if kind == "late":
            self._put_off(handler, request, fault.get("delay", 1))
            return self._error(fault["error"]) if "error" in fault else None
        reply = self._attempt(handler, request)
        if kind == "twice":
            self._put_off(handler, request, fault.get("delay", 0))
        if kind == "drop" or (kind == "hold_after" and not self._hold(request)):
            return None
        return self._error(fault["error"]) if kind == "error_after" else reply

    def _put_off(self, handler: Handler, request: Request, delay: float) -> None:
        def carry_out() -> None:
            self.late -= 1
            self._attempt(handler, request)

        self.late += 1
        self.later(delay, carry_out)

    def _hold(self, request: Request) -> bool:
        """Blocks until released, and tells whether to go on."""
        hold = Hold(request.call, request.fault["kind"])
        self.holds.append(hold)
        self.lock.wait_for(lambda: hold not in self.holds)
        return hold.goes_on

    def _error(self, error: str | Json) -> Reply:
        if isinstance(error, str):
            return self.ERRORS[error]
        return Reply(error["status"], error.get("body", ""), error.get("headers"))

    def _attempt(self, handler: Handler, request: Request) -> Reply:
        try:
            return Reply(200, handler(request))
        except Reply as reply:
            return reply
        except Exception:
            return Reply(500, self._crashed())

    def _crashed(self) -> str:
        traceback.print_exc()
        self.violate(f"the fake itself failed: {traceback.format_exc()}")
        return self.violations[-1]

    def violate(self, what: str) -> None:
        self.violations.append(what)

    def touch(self, instance: Rented, request: Request) -> Rented:
        """Notes that `request` changes `instance`."""
        if instance.foreign:
            self.violate(f"{request.call} touched somebody else's instance {instance.label}")
        return self.afflict(instance, request)

    def afflict(self, instance: Rented, request: Request) -> Rented:
        if request.fault.get("kind") in FLAWS:
            instance.flaws[request.fault["kind"]] = request.fault
        return instance

    def wait_needed(self, group: str, calls: int, seconds: float, now: float) -> float:
        """Counts a call against a limit of `calls` in `seconds`, or tells how early it is."""
        seconds *= float(self.knobs["rate_scale"])
        recent = [at for at in self._recent.get(group, []) if at > now - seconds]
        if seconds and len(recent) >= calls:
            return recent[0] + seconds - now
        self._recent[group] = [*recent, now]
        return 0

    def later(self, delay: float, action: Callable[[], object]) -> None:
        if delay > 0:
            heapq.heappush(self._timers, (time.monotonic() + delay, next(self._order), action))
        else:
            action()

    def keep_time(self) -> None:
        while True:
            time.sleep(TICK)
            with self.lock:
                try:
                    while self._timers and self._timers[0][0] <= time.monotonic():
                        heapq.heappop(self._timers)[2]()
                    for instance in self.live():
                        instance.tick()
                except Exception:
                    self._crashed()

    def live(self) -> list[Rented]:
        return [instance for instance in self.instances.values() if instance.state != "gone"]

    def bill(self) -> float:
        for instance in self.instances.values():
            instance.settle()
        return sum(instance.cost for instance in self.instances.values())

    def ledger(self) -> Json:
        instances = [instance.record() for instance in self.instances.values()]
        return {
            "bill": sum(instance["cost"] for instance in instances),
            "instances": instances,
            "live": len(self.live()),
            "requests": self.requests,
            "violations": self.violations,
            "held": [{"call": hold.call, "kind": hold.kind} for hold in self.holds],
            "faults": self.faults.queue,
            "late": self.late,
        }

    def close(self) -> None:
        self.lock.acquire()  # For good, so that nothing boots from here on.
        for instance in self.live():
            instance.machine.power_off()
