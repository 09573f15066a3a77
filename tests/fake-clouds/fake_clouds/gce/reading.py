"""The methods that change nothing."""

from __future__ import annotations

import json
import time
from typing import TYPE_CHECKING

from ..web import Json, Request
from . import catalog, errors, listing, rules
from .catalog import last
from .vm import timestamp

if TYPE_CHECKING:
    from .api import Api

LONGEST_WAIT = 2  # Seconds.


def get(cloud: Api, request: Request) -> Json:
    return cloud.find(request).row()


def instances(cloud: Api, request: Request) -> Json:
    listed = [vm for vm in cloud.live() if vm.created + cloud.knobs["listing_lag"] <= time.time()]
    return _listing(cloud, request, "instances", [vm.row() for vm in listed])


def operations(cloud: Api, request: Request) -> Json:
    rows = [operation.row() for operation in cloud.operations.kept(request.parts["zone"])]
    return _listing(cloud, request, "operations", rows)


def machine_types(cloud: Api, request: Request) -> Json:
    rows = [catalog.machine_type(*pair) for pair in _present(cloud, list(catalog.SHAPES))]
    return _listing(cloud, request, "machineTypes", rows)


def accelerator_types(cloud: Api, request: Request) -> Json:
    rows = [{"name": name, "zone": zone} for name, zone in _present(cloud, catalog.ACCELERATORS)]
    return _listing(cloud, request, "acceleratorTypes", rows)


def _present(cloud: Api, names: list[str]) -> list[tuple[str, str]]:
    missing = cloud.knobs["missing"]
    return [(n, z) for z in cloud.knobs["zones"] for n in names if n not in missing.get(z, [])]


def _listing(cloud: Api, request: Request, collection: str, rows: list[Json]) -> Json:
    unreachable, warned = cloud.knobs["unreachable"], cloud.knobs["warned"]
    if zone := request.parts.get("zone"):
        is_both = request.query.get("filter") and request.query.get("orderBy")
        rules.require(not is_both, "a zonal list cannot have both filter and orderBy")
        if zone in unreachable + warned:
            raise errors.NAMED["unavailable"]
        rows = [row for row in rows if last(row["zone"]) == zone]
        shown, onward = listing.page(rows, request.query, cloud.knobs)
        return ({"items": shown} if shown else {}) | onward
    rows = [row for row in rows if last(row["zone"]) not in unreachable + warned]
    shown, onward = listing.page(rows, request.query, cloud.knobs)
    items: Json = {}
    for row in shown:
        items.setdefault(f"zones/{last(row['zone'])}", {collection: []})[collection].append(row)
    for zone in sorted({*cloud.knobs["zones"], *warned} - {*unreachable}):
        code = "UNREACHABLE" if zone in warned else "NO_RESULTS_ON_PAGE"
        items.setdefault(f"zones/{zone}", {"warning": {"code": code, "message": f"{code}: {zone}"}})
    lost = {"unreachables": [f"zones/{zone}" for zone in unreachable]} if unreachable else {}
    return {"items": items} | onward | lost


def operation(cloud: Api, request: Request) -> Json:
    found = cloud.operations.find(request.parts["zone"], request.parts["operation"])
    patience = LONGEST_WAIT if request.method == "POST" else 0
    while not found.ended and time.time() < request.at + patience:
        cloud.lock.wait(0.02)
    return found.row()


def host_keys(cloud: Api, request: Request) -> Json:
    vm, path = cloud.find(request), request.query.get("queryPath", "")
    if not vm.is_set("enable-guest-attributes"):
        raise errors.error(400, "invalid", "Guest attributes are disabled for this instance.")
    delay, style = cloud.knobs["host_key_delay"], cloud.knobs["host_keys"]
    is_due = vm.started and (vm.boots > 1 or time.time() >= vm.started + delay)
    if style == "never" or not is_due or path not in ("", "hostkeys/"):
        text = f"The resource '{path}' of type 'Guest Attribute' was not found."
        raise errors.error(404, "notFound", text)
    algorithm, value = vm.published_key.split()
    keys = {algorithm: value}
    if style == "untidy":
        keys = {"ssh-unheard-of": "AAAA", algorithm: f"{value} root@guest\n* ssh-rsa AAAA"}
    items = [{"namespace": "hostkeys", "key": key, "value": value} for key, value in keys.items()]
    return {"kind": "compute#guestAttributes", "queryPath": path, "queryValue": {"items": items}}


def image(cloud: Api, request: Request) -> Json:
    project, family = request.parts["project"], request.parts["family"]
    size, name = rules.image_size(project, family, cloud.knobs), f"{family}-v20260101"
    link = f"{catalog.LINKS}/projects/{project}/global/images/{name}"
    return {"name": name, "family": family, "diskSizeGb": str(size), "selfLink": link}


def prices(cloud: Api, request: Request) -> Json:
    wanted = json.loads(request.raw).get("instanceProperties", {})
    is_spot = wanted.get("scheduling", {}).get("provisioningModel") == "SPOT"
    rules.require(is_spot, "there is a price history only for spot VMs")
    name = wanted.get("machineType")
    if name not in catalog.SHAPES or name.startswith("n1-"):
        raise errors.error(400, "invalid", f"There is no history for {name}.")
    price = cloud.knobs["prices"].get(name, cloud.knobs["default_price"])
    history = []
    for days_ago, amount in ((2, price * 3), (1, price)):
        start = request.at - days_ago * 86400
        units, nanos = divmod(round(amount * 1e9), 10**9)
        money = {"currencyCode": "USD", "units": units and str(units), "nanos": nanos}
        interval = {"startTime": timestamp(start), "endTime": timestamp(start + 86400)}
        history.append({"interval": interval, "listPrice": {k: v for k, v in money.items() if v}})
    return {"priceHistory": history}
