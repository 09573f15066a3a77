"""Compute Engine's front door, and the methods that change something."""

from __future__ import annotations

import itertools
import json
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import ClassVar

from ..cloud import Cloud, Handler
from ..machine import reserve_port
from ..web import Json, Reply, Request
from . import catalog, discovery, errors, reading, rules
from .auth import IMPERSONATION_PATH, Auth
from .catalog import PROJECT
from .errors import NAMED, Invalid
from .operations import Operation, Operations
from .vm import Vm

UUID = re.compile(r"(?!0{8}(-0{4}){3}-0{12})[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
PREEMPTED_FLAG = re.compile(r"/guest/(\d+)/computeMetadata/v1/instance/preempted")
READING = {
    "instances.get": ("get", reading.get),
    "instances.list": ("list", reading.instances),
    "instances.aggregatedList": ("list", reading.instances),
    "instances.getGuestAttributes": ("hostkeys", reading.host_keys),
    "zoneOperations.get": ("operation", reading.operation),
    "zoneOperations.wait": ("operation", reading.operation),
    "zoneOperations.list": ("operations", reading.operations),
    "machineTypes.list": ("machine_types", reading.machine_types),
    "machineTypes.aggregatedList": ("machine_types", reading.machine_types),
    "acceleratorTypes.list": ("accelerator_types", reading.accelerator_types),
    "acceleratorTypes.aggregatedList": ("accelerator_types", reading.accelerator_types),
    "images.getFromFamily": ("image", reading.image),
    "advice.capacityHistory": ("prices", reading.prices),
}
WRITING = {
    "instances.insert": "insert",
    "instances.delete": "delete",
    "instances.start": "start",
    "instances.stop": "stop",
    "instances.setScheduling": "set_scheduling",
}


class Api(Cloud[Vm]):
    CALLS: ClassVar = {
        "token",
        "impersonate",
        *WRITING.values(),
        *(call for call, _ in READING.values()),
    }
    ERRORS = NAMED
    OWN_FAULTS: ClassVar = {"operation_error": set(errors.IN_OPERATIONS)}
    KNOBS: ClassVar = {
        "zones": catalog.ZONES,
        "stock": {},
        "quota": {},
        "missing": {},
        "images": catalog.IMAGES,
        "networks": {"default": "auto"},
        "firewall": ("open", "closed"),
        "os_login": ("off", "project", "enforced"),
        "host_keys": ("published", "untidy", "never"),
        "host_key_delay": 0.1,
        "operation_delay": 0.1,
        "operation_lifetime": 3600,
        "failed_insert": ("appears", "hidden"),
        "early_delete": ("aborts", "not_ready"),
        "request_ids": ("zone", "project", "forgotten"),
        "notice": 0.2,
        "shortest_run": 30,
        "termination_delay": 1.5,
        "run_clock": ("resets", "continues"),
        "page_size": 500,
        "empty_first_page": False,
        "unreachable": [],
        "warned": [],
        "rate_limit": 1500,
        "rate_body": ("rate_limit", "user_rate_limit", "rate_limit_429"),
        "token_lifetime": 3599,
        "clock_skew": 0,
        "may_impersonate": True,
        "prices": {},
        "default_price": 0.1,
        "minute_minimum": (False, True, "unless_preempted"),
    }

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        discovery.location()  # Better to miss it now than in the middle of a test.
        self.auth = Auth(root, self.endpoint, self.knobs)
        self.operations = Operations(self)
        self.ssh_port = reserve_port("127.0.0.1")
        self._addresses = itertools.count()

    def facts(self) -> Json:
        return super().facts() | self.auth.files | {"project": PROJECT, "ssh_port": self.ssh_port}

    def ledger(self) -> Json:
        return super().ledger() | {"tokens": self.auth.tokens}

    def new_address(self) -> str:
        """The port keeps one fake's sshd from another's. This does the same for jobs' ports."""
        block, host = divmod(next(self._addresses), 250)
        second, third = divmod(self.ssh_port + block, 256)
        return f"127.{second}.{third}.{host + 2}"

    def plant(self, order: Json) -> Vm:
        zone = order.get("zone", catalog.ZONES[0])
        body = {
            "name": order.get("label", "planted"),
            "machineType": "n1-standard-4",
            "disks": [{}],
            "networkInterfaces": [{}],
        }
        return Vm(self, zone, body | ({"labels": order["labels"]} if "labels" in order else {}))

    def admit(self, request: Request) -> Handler:
        is_token = (request.method, request.path) == ("POST", "/token")
        sent = f"{request.path} {request.query} {'' if is_token else request.raw!r}"
        if any(secret in sent for secret in self.auth.secrets()):
            self.violate(f"a credential in the URL or body of {request.method} {request.path}")
        if is_token:
            request.call = "token"
            return self.auth.grant
        if (request.method, request.path) == ("POST", IMPERSONATION_PATH):
            request.call = "impersonate"
            return self.auth.impersonate
        if flag := PREEMPTED_FLAG.fullmatch(request.path):
            request.call = "guest"
            if request.headers.get("Metadata-Flavor") != "Google":
                raise Reply(403, "Missing Metadata-Flavor:Google header.")
            raise Reply(200, "TRUE" if self.instances[int(flag[1])].revoked else "FALSE")
        try:
            handler = self._admit_to_api(request)
        except Invalid as invalid:
            raise self._refusal(request, invalid) from None

        def checked(request: Request) -> Json:
            try:
                return handler(request)
            except Invalid as invalid:
                raise self._refusal(request, invalid) from None

        return checked

    def _refusal(self, request: Request, invalid: Invalid) -> Reply:
        self.violate(f"{request.method} {request.path}: {invalid}")
        return errors.error(400, "invalid", f"Invalid request: {invalid}")

    def _admit_to_api(self, request: Request) -> Callable[[Request], Json]:
        method, request.parts = discovery.find(request.method, request.path)
        name = method["id"].removeprefix("compute.")
        rules.require(name in READING or name in WRITING, f"the fake does not play {name}")
        request.call = WRITING.get(name) or READING[name][0]
        if not self.auth.accepts(request.bearer):
            raise NAMED["unauthenticated"]
        if not self.auth.allows(request.bearer, "compute"):
            raise errors.error(
                403, "insufficientPermissions", "Insufficient authentication scopes."
            )
        discovery.check(method, request.parts, request.query, request.raw)
        if "request" in method:
            is_json = request.headers.get_content_type() == "application/json"
            rules.require(is_json, "the Content-Type must be application/json")
        if request.method == "POST":
            rules.require("Content-Length" in request.headers, "a POST needs a Content-Length")
        if "requestId" in request.query:
            rules.require(UUID.fullmatch(request.query["requestId"]), "requestId is not a UUID")
        if request.parts["project"] != PROJECT and request.call != "image":
            raise errors.not_found(f"projects/{request.parts['project']}")
        if not re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z]", request.parts.get("zone", "a-b1-c")):
            raise errors.error(400, "invalid", "Invalid value for field 'zone'. Unknown zone.")
        if self.wait_needed(request.call, self.knobs["rate_limit"], 60, request.at):
            raise NAMED[self.knobs["rate_body"]]
        return self._write if name in WRITING else partial(READING[name][1], self)

    def _write(self, request: Request) -> Json:
        act: Callable[[Request], Operation] = getattr(self, f"_{request.call}")
        return (self.operations.repeated(request) or act(request)).row()

    def find(self, request: Request) -> Vm:
        zone, name = request.parts["zone"], request.parts["instance"]
        if zone in self.knobs["unreachable"]:
            raise NAMED["unavailable"]
        for vm in self.live():
            if vm.zone == zone and name in (vm.label, str(vm.id)):
                return self.afflict(vm, request)
        raise errors.not_found(f"projects/{PROJECT}/zones/{zone}/instances/{name}")

    def _obstacle(self, request: Request, gpus: int) -> str | None:
        """The error with which starting one more VM in the request's zone ends."""
        zone, quota = request.parts["zone"], self.knobs["quota"]
        region = catalog.region(zone)
        active = [vm for vm in self.live() if vm.state != "stopped" and not vm.is_doomed]
        nearby = [vm for vm in active if catalog.region(vm.zone) == region]
        for scope, name, vms in (("global", "global", active), (region, "region", nearby)):
            if scope in quota and gpus + sum(vm.gpus for vm in vms) > quota[scope]:
                return f"quota_{name}"
        stock = self.knobs["stock"].get(zone, self.knobs["stock"].get("*"))
        if stock is not None and sum(vm.zone == zone for vm in active) >= stock:
            return "stockout_details"
        return _planned_error(request)

    def _fail_later(self, operation: Operation, error: str) -> Operation:
        self.later(self.knobs["operation_delay"], lambda: operation.finish(error))
        return operation

    def _insert(self, request: Request) -> Operation:
        zone, body = request.parts["zone"], json.loads(request.raw)
        rules.check_instance(body, zone, self.knobs, time.time())
        for vm in self.live():
            if (vm.zone, vm.label) == (zone, body["name"]):
                raise errors.already_exists(vm.path)
        error = self._obstacle(request, catalog.gpu_count(body))
        if error and self.knobs["failed_insert"] == "hidden":
            link = f"{catalog.zone_link(zone)}/instances/{body['name']}"
            target = {"targetLink": link, "targetId": "1"}
            return self._fail_later(
                self.operations.open_for("insert", zone, target, request), error
            )
        vm = self.afflict(Vm(self, zone, body), request)
        operation = self.operations.open("insert", vm, request)
        if error is None:
            return self._boot(vm, operation)
        vm.is_doomed, vm.disk_price = True, 0
        self.later(self.knobs["operation_delay"], vm.destroy)
        return self._fail_later(operation, error)

    def _boot(self, vm: Vm, operation: Operation) -> Operation:
        boots = vm.boots
        vm.start()

        def follow() -> None:
            if vm.state == "starting":
                self.later(0.01, follow)
            else:
                error = "preempted" if vm.revoked else "vanished"
                operation.finish(None if vm.boots > boots else error)

        follow()
        return operation

    def _start(self, request: Request) -> Operation:
        vm = self.touch(self.find(request), request)
        if vm.is_going_down or self.operations.pending(vm):
            raise errors.not_ready(vm.path)
        deadline = vm.scheduling.get("terminationTime")
        if deadline and rules.moment(deadline) < time.time():
            raise errors.error(400, "invalid", "The termination time is in the past.")
        operation = self.operations.open("start", vm, request)
        if vm.state != "stopped":
            operation.finish()
            return operation
        error = self._obstacle(request, vm.gpus)
        return self._fail_later(operation, error) if error else self._boot(vm, operation)

    def _stop(self, request: Request) -> Operation:
        vm = self.touch(self.find(request), request)
        return self._shut_down(vm, request, vm.stop)

    def _delete(self, request: Request) -> Operation:
        vm = self.touch(self.find(request), request)
        for operation in self.operations.pending(vm):
            if operation.kind == "insert" and vm.state == "starting":
                if self.knobs["early_delete"] == "not_ready":
                    raise errors.not_ready(vm.path)
                operation.finish("conflict")
        return self._shut_down(vm, request, vm.destroy)

    def _shut_down(self, vm: Vm, request: Request, end: Callable[[], None]) -> Operation:
        operation = self.operations.open(request.call, vm, request)
        if error := _planned_error(request):
            return self._fail_later(operation, error)

        def finish() -> None:
            end()
            operation.finish()

        vm.shut_down(finish)
        return operation

    def _set_scheduling(self, request: Request) -> Operation:
        vm, scheduling = self.touch(self.find(request), request), json.loads(request.raw)
        rules.check_scheduling(scheduling, vm.gpus, self.knobs, time.time())
        if vm.state != "stopped":
            raise errors.error(400, "badRequest", "The instance must be stopped first.")
        operation = self.operations.open("setScheduling", vm, request)
        error = _planned_error(request)

        def finish() -> None:
            if error is None:
                vm.schedule(scheduling)
            operation.finish(error)

        self.later(self.knobs["operation_delay"], finish)
        return operation


def _planned_error(request: Request) -> str | None:
    return request.fault["error"] if request.fault.get("kind") == "operation_error" else None
