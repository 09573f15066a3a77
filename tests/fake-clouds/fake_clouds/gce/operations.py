"""Operations: the receipts for work that ends after the reply."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from ..web import Json, Request
from . import errors
from .catalog import PROJECT, zone_link
from .vm import Vm, timestamp

if TYPE_CHECKING:
    from .api import Api


class Operation:
    def __init__(self, name: str, kind: str, zone: str, target: Json, request_id: str) -> None:
        self.name, self.kind, self.zone, self.request_id = name, kind, zone, request_id
        self.target = target
        self.opened = time.time()
        self.ended: float | None = None
        self._failure: Json = {}

    def finish(self, error: str | None = None) -> None:
        if self.ended is None:
            self.ended = time.time()
            self._failure = errors.operation_error(error, self.zone) if error else {}

    def row(self) -> Json:
        row = {
            "kind": "compute#operation",
            "name": self.name,
            "zone": zone_link(self.zone),
            "selfLink": f"{zone_link(self.zone)}/operations/{self.name}",
            "operationType": self.kind,
            "status": "PENDING" if time.time() < self.opened + 0.02 else "RUNNING",
            "progress": 0,
            "insertTime": timestamp(self.opened),
            **self.target,
            **({"clientOperationId": self.request_id} if self.request_id else {}),
        }
        if self.ended:
            row |= {"status": "DONE", "endTime": timestamp(self.ended), **self._failure}
        return row


class Operations:
    def __init__(self, cloud: Api) -> None:
        self._knobs = cloud.knobs
        self._all: list[Operation] = []

    def open(self, kind: str, vm: Vm, request: Request | None = None) -> Operation:
        target = {"targetLink": vm.link, "targetId": str(vm.id)}
        return self.open_for(kind, vm.zone, target, request)

    def open_for(self, kind: str, zone: str, target: Json, request: Request | None) -> Operation:
        request_id = request.query.get("requestId", "") if request else ""
        self._all.append(Operation(f"operation-{len(self._all)}", kind, zone, target, request_id))
        return self._all[-1]

    def pending(self, vm: Vm) -> list[Operation]:
        return [o for o in self._all if not o.ended and o.target["targetId"] == str(vm.id)]

    def repeated(self, request: Request) -> Operation | None:
        """The operation of an earlier request with the same id, if that is remembered."""
        memory = self._knobs["request_ids"]
        for operation in self._all if memory != "forgotten" else []:
            is_in_scope = memory == "project" or operation.zone == request.parts.get("zone")
            if is_in_scope and operation.request_id == request.query.get("requestId"):
                return operation
        return None

    def kept(self, zone: str) -> list[Operation]:
        oldest = time.time() - self._knobs["operation_lifetime"]
        return [o for o in self._all if o.zone == zone and (not o.ended or o.ended > oldest)]

    def find(self, zone: str, name: str) -> Operation:
        for operation in self.kept(zone):
            if operation.name == name:
                return operation
        raise errors.not_found(f"projects/{PROJECT}/zones/{zone}/operations/{name}")
