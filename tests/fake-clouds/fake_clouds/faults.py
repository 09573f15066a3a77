"""The queue of faults that wait for their calls."""

from __future__ import annotations

from dataclasses import dataclass

from . import hardware
from .web import Json, Reply

FLAWS = {"never_boots", "never_admits", "host_key_changes", *hardware.FLAWS}
FLAWS |= {"failing_pull", "stops_while_loading"}
KINDS = {"error", "error_after", "drop", "drop_before", "twice", "late"}
KINDS |= {"hold_before", "hold_after", *FLAWS}
FIELDS = {"call", "kind", "skip", "times", "error", "delay", "status"}


@dataclass(eq=False)
class Hold:
    call: str
    kind: str
    goes_on: bool = True


class Faults:
    def __init__(self, calls: set[str], errors: set[str], own: dict[str, set[str]]) -> None:
        self.queue: list[Json] = []
        self._calls, self._errors, self._own = calls, errors, own

    def add(self, fault: Json) -> None:
        for name in fault:
            _expect("field", name, FIELDS)
        _expect("call", fault.get("call"), self._calls)
        _expect("kind", fault.get("kind"), KINDS | set(self._own))
        kind, error = fault["kind"], fault.get("error")
        if isinstance(error, dict) and kind in KINDS:
            if not isinstance(error.get("status"), int):
                raise Reply(400, "a literal error needs a status")
        elif error or kind in ("error", "error_after") or self._own.get(kind):
            _expect("error", error, self._own.get(kind, self._errors))
        self.queue.append({"skip": 0, "times": 1} | fault)

    def take(self, call: str) -> Json:
        """The first fault that is due, or an empty one. The call counts towards every `skip`."""
        waiting = [fault for fault in self.queue if fault["call"] == call]
        due = next((fault for fault in waiting if not fault["skip"]), {})
        for fault in waiting:
            fault["skip"] = max(0, fault["skip"] - 1)
        if due.get("times") is not None:
            due["times"] -= 1
            self.queue = [fault for fault in self.queue if fault["times"] != 0]
        return due


def _expect(what: str, name: object, known: set[str]) -> None:
    if name not in sorted(known):
        raise Reply(400, f"a fault's {what} is one of {', '.join(sorted(known))}; not {name!r}")
