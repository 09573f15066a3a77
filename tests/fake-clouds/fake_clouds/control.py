"""The API under /_fake/, through which a test plays the provider and reads the books."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from .instance import Instance
from .web import Json, Reply, Request

if TYPE_CHECKING:
    from .cloud import Cloud


def answer(cloud: Cloud[Any], request: Request) -> Json:
    name = request.path.removeprefix("/_fake/")
    try:
        order = json.loads(request.raw or "null") or {}
    except ValueError as error:
        raise Reply(400, f"the body is not JSON: {error}") from None
    if name == "ledger":
        return cloud.ledger()
    if name == "set":
        cloud.bill()
        cloud.knobs.set(order)
        return cloud.knobs.values
    if name == "plant":
        planted: Instance = cloud.plant(order)
        planted.planted, planted.foreign = True, not order.get("ours")
        planted.boot()
        return planted.record()
    if name == "faults":
        for fault in order if isinstance(order, list) else [order]:
            cloud.faults.add(fault)
    elif name == "clear":
        cloud.faults.queue.clear()
    elif name == "release":
        for hold in cloud.holds:
            hold.goes_on = not order.get("drop")
        cloud.holds.clear()
        cloud.lock.notify_all()
    elif name in ("revoke", "resume", "offline", "status", "rekey", "vanish"):
        return _befall(cloud, name, order)
    else:
        raise Reply(404, f"there is no control called {name}")
    return {}


def _befall(cloud: Cloud[Any], event: str, order: Json) -> Json:
    wanted = str(order.get("id"))
    found: list[Instance] = [i for i in cloud.live() if wanted in (str(i.id), i.label)]
    if not found:
        raise Reply(404, f"no live instance has the id or label {wanted}")
    instance = found[0]
    if event == "revoke":
        instance.revoke()
    elif event == "offline":
        instance.set_offline(order.get("offline", True))
    elif event == "status":
        instance.settle()
        instance.shown = order.get("status")
    elif event == "rekey":
        instance.change_host_key()
    elif event == "vanish":
        instance.destroy()
    elif instance.offline:
        instance.set_offline(False)
    elif instance.state == "stopped":
        instance.start()
    else:
        raise Reply(409, f"{wanted} is {instance.state}, so it cannot resume")
    return instance.record()
