"""vast.ai's endpoints."""

from __future__ import annotations

import json
import math
import re
import secrets
import time
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

from ..cloud import Cloud, Handler
from ..web import Json, Reply, Request, page_token, read_page_token
from . import errors, offers, rules
from .container import Container
from .errors import NAMED, error, invalid

ID = r"(?P<id>\d+)"
ROUTES = {
    "POST /api/v0/bundles/": "search",
    f"PUT /api/v0/asks/{ID}/": "create",
    "GET /api/v1/instances/": "list",
    f"GET /api/v0/instances/{ID}/": "show",
    f"DELETE /api/v0/instances/{ID}/": "destroy",
    f"PUT /api/v0/instances/{ID}/": "label",  # Or start or stop, by the body.
    f"PUT /api/v0/instances/bid_price/{ID}/": "bid",
    f"POST /api/v0/instances/{ID}/ssh/": "attach",
    "GET /api/v0/users/current/?": "account",
    "GET /api/v0/gpu_names/unique/": "gpu_names",
}
DEPRECATED = {"GET /api/v0/instances/", "PUT /api/v0/search/asks/"}
# Calls, in so many seconds.
LIMITS = {"search": (10, 60), "create": (1, 4.5), "list": (1, 1.0), "show": (1, 2.0)}
LIMITS |= {"destroy": (1, 3.0), "bid": (1, 5.5)}
OWN_CALLS = {"show", "stop", "destroy"}  # What an instance's key may do, to that instance.


class Api(Cloud[Container]):
    CALLS: ClassVar = {*ROUTES.values(), "start", "stop", *(f"self_{c}" for c in OWN_CALLS)}
    ERRORS = NAMED
    OWN_FAULTS: ClassVar = {"failed_yet_created": set()}
    KNOBS: ClassVar = {
        "offers": offers.DEFAULT,
        "exclusive_offers": False,
        "busy_offers": [],
        "credit": 1000,
        "search": ("literal", "cautious", "sloppy"),
        "search_cap": 64,
        "search_quota": 20_000,
        "search_sample": 512,
        "cpu_ram": ("share", "machine"),
        "inet_unit": ("megabit", "megabyte"),
        "bad_key_status": (401, 404),
        "rate_body": ("json", "text", "detail"),
        "retry_after": False,
        "low_bid": ("created_200", "created_400", "refused"),
        "page_size": 25,
        "show_lag": 0,
        "outbid_shows": ("exited", "stopped", "loading"),
        "no_ports": ("null", "absent"),
        "show_ports": ("map", "array"),
        "banner": ("stderr", "auth", "off"),
        "attach_twice": ("ok", "error"),
        "already_gone": ("no_such_instance", "not_found"),
        "destroy_lag": 0,
        "destroy_offline": ("works", "fails", "deferred"),
        "download_gb": 0,
        "keys": ("both", "attached", "onstart"),
        "onstart_delay": 0,
        "image_env": {},
        "docker_image": None,
    }

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.key = secrets.token_hex(32)
        self._rows: Counter[int] = Counter()  # The rows that searches returned, by UTC day.

    def facts(self) -> Json:
        return super().facts() | {"key": self.key}

    def ledger(self) -> Json:
        return super().ledger() | {"search_rows": sum(self._rows.values())}

    def credit(self) -> float:
        return float(self.knobs["credit"] - self.bill())

    def plant(self, order: Json) -> Container:
        request = {"label": order.get("label"), "image": "ubuntu:24.04"}
        return Container(self, offers.complete({"id": 1}), request)

    def admit(self, request: Request) -> Handler:
        url = f"{request.path} {request.query}"
        keys = [self.key, *(instance.key for instance in self.instances.values())]
        if "api_key" in request.query or any(key in url for key in keys):
            self.violate(f"a key in the URL of {request.method} {request.path}")
        if self.key.encode() in request.raw:
            self.violate(f"the account's key in the body of {request.method} {request.path}")
        self._route(request)
        handler: Handler = getattr(self, f"on_{request.call}")
        key = request.bearer or request.query.get("api_key")
        own = self.instances.get(int(request.parts.get("id", 0)))
        if key == self.key:
            self._limit(request)
        elif own and key == own.key and own.state != "gone" and request.call in OWN_CALLS:
            request.call = f"self_{request.call}"
        elif key in keys:
            raise NAMED["no_permission"]
        elif request.call != "gpu_names":
            raise error(self.knobs["bad_key_status"], "auth_error", "Invalid user key")
        return handler

    def _route(self, request: Request) -> None:
        line = f"{request.method} {request.path}"
        if line in DEPRECATED:
            self.violate(f"a deprecated endpoint: {line}")
            raise NAMED["deprecated"]
        for pattern, call in ROUTES.items():
            if match := re.fullmatch(pattern, line):
                request.call, request.parts = call, match.groupdict()
                if call == "label":
                    state = str(_body(request).get("state"))
                    request.call = {"running": "start", "stopped": "stop"}.get(state, call)
                return
        self.violate(f"no such endpoint: {line}")
        raise NAMED["bare_404"]

    def _limit(self, request: Request) -> None:
        if request.call not in LIMITS:
            return
        calls, seconds = LIMITS[request.call]
        if wait := self.wait_needed(request.call, calls, seconds, request.at):
            reply = errors.too_frequent(self.knobs["rate_body"], seconds)
            if self.knobs["retry_after"]:
                reply.headers["Retry-After"] = str(math.ceil(wait))
            raise reply

    def _market(self) -> list[Json]:
        held = [i for i in self.live() if i.state != "stopped" and self.knobs["exclusive_offers"]]
        taken = {instance.offer["id"] for instance in held}
        return [offers.complete(o) for o in self.knobs["offers"] if o["id"] not in taken]

    def _visible(self, lag: float) -> list[Container]:
        now = time.time()
        return [
            instance
            for instance in self.instances.values()
            if instance.created + lag <= now
            and (instance.ended is None or now < instance.ended + self.knobs["destroy_lag"])
        ]

    def _target(self, request: Request) -> Container:
        instance = self.instances.get(int(request.parts["id"]))
        if instance is None or instance.state == "gone":
            raise NAMED[self.knobs["already_gone"]]
        return self.touch(instance, request)

    def on_gpu_names(self, _: Request) -> Json:
        return {"gpu_names": sorted({offer["gpu_name"] for offer in self._market()} - {None})}

    def on_account(self, _: Request) -> Json:
        credit = self.credit()
        return {"id": 1, "username": "tester", "credit": max(0, credit), "balance": min(0, credit)}

    def on_search(self, request: Request) -> Json:
        quota, day = self.knobs["search_quota"], int(request.at // 86400)
        if quota is not None and self._rows[day] >= quota:
            raise errors.search_quota(request.at)
        found = offers.search(self._market(), _body(request), self.knobs)
        self._rows[day] += len(found)
        return {"offers": found}

    def on_create(self, request: Request) -> Json:
        order, wanted = _body(request), int(request.parts["id"])
        offer = next((o for o in self._market() if o["id"] == wanted and o["rentable"]), None)
        if offer is None:
            raise errors.offer_gone(wanted)
        rules.check(order, offer)
        if self.credit() <= 0:
            raise NAMED["no_credit"]
        bid = order.get("price")
        is_low = bid is not None and bid < (offer["min_bid"] or 0)
        is_busy = wanted in self.knobs["busy_offers"]
        cancels = order.get("cancel_unavail", bid is None)
        if cancels and (is_busy or (is_low and self.knobs["low_bid"] == "refused")):
            raise NAMED["cannot_start"]
        instance = self.afflict(Container(self, offer, order), request)
        if is_low or request.fault.get("kind") == "failed_yet_created":
            instance.revoke()
            usual = 400 if self.knobs["low_bid"] == "created_400" else 200
            body = {"success": False, "new_contract": instance.id}
            raise Reply(request.fault.get("status", usual), body)
        if is_busy or order.get("target_state") == "stopped":
            instance.stop()
        else:
            instance.start()
        return {"success": True, "new_contract": instance.id}

    def on_list(self, request: Request) -> Json:
        filters = _parameter(request, "select_filters", {})
        if not set(filters) <= {"id", "label", "actual_status"}:
            raise error(400, "invalid_request", "These columns cannot be filtered.")
        rows = [instance.row() for instance in self._visible(self.knobs["listing_lag"])]
        rows = [row for row in rows if offers.matches(row, filters)]
        order = [(by["col"], by.get("dir")) for by in _parameter(request, "order_by", [])]
        rest = list(rows)
        if "after_token" in request.query:
            seen = read_page_token(request.query["after_token"])
            if not isinstance(seen, list):
                raise NAMED["invalid_token"]
            rest = [row for row in rows if row["id"] not in seen]
        else:
            seen = []
        offers.sort(rest, order)
        limit = _parameter(request, "limit", 25)
        page = rest[: min(limit if limit > 0 else 5, self.knobs["page_size"])]
        columns = _parameter(request, "select_cols", ["*"])
        return {
            "success": True,
            "instances": [r if "*" in columns else {c: r.get(c) for c in columns} for r in page],
            "instances_found": len(page),
            "total_instances": len(rows),
            "label_counts": Counter(row["label"] or "" for row in rows),
            "next_token": page_token(seen + [r["id"] for r in page]) if page != rest else None,
        }

    def on_show(self, request: Request) -> Json:
        for instance in self._visible(self.knobs["show_lag"]):
            if instance.id == int(request.parts["id"]):
                row = self.afflict(instance, request).row()
                if row.get("ports") and self.knobs["show_ports"] == "array":
                    row["ports"] = [instance.direct.port]
                return {"instances": row}
        return {"instances": None}

    def on_destroy(self, request: Request) -> Json:
        instance = self._target(request)
        way = self.knobs["destroy_offline"] if instance.offline else "works"
        if way == "fails":
            raise error(200, "host_offline", "The machine cannot be reached.")
        instance.is_doomed = True
        if way == "works":
            instance.destroy()
        return {"success": True}

    def on_stop(self, request: Request) -> Json:
        instance = self._target(request)
        instance.stop()
        instance.revoked = False
        return {"success": True}

    def on_start(self, request: Request) -> Json:
        instance = self._target(request)
        if instance.state == "stopped":
            if self.credit() <= 0:
                raise NAMED["no_credit"]
            is_busy = instance.revoked or instance.offer["id"] in self.knobs["busy_offers"]
            if is_busy or instance.offline or time.time() > instance.end_date:
                raise NAMED["unavailable"]
            instance.start()
        return {"success": True}

    def on_label(self, request: Request) -> Json:
        label = _body(request).get("label")
        if not isinstance(label, str):
            raise invalid("Give a state or a label.")
        self._target(request).label = label
        return {"success": True}

    def on_bid(self, request: Request) -> Json:
        instance, price = self._target(request), _body(request).get("price")
        if not (instance.spot and isinstance(price, rules.NUMBER) and 0.001 <= price <= 128):
            raise NAMED["invalid_price"]
        instance.settle()
        instance.price = price
        if price < (instance.offer["min_bid"] or 0):
            instance.revoke()
        elif instance.revoked:
            instance.start()
        return {"success": True}

    def on_attach(self, request: Request) -> Json:
        instance, key = self._target(request), _public_key(request)
        if key not in instance.attached:
            instance.attached.append(key)
            instance.install_keys()
        elif self.knobs["attach_twice"] == "error":
            return {"success": False, "msg": "SSH key already associated with instance."}
        return {"success": True, "msg": "SSH key added to instance."}


def _parse(text: str | bytes, what: str, default: Any) -> Any:
    try:
        value = json.loads(text) if text else default
    except ValueError:
        raise invalid(f"{what} is not JSON.") from None
    if not isinstance(value, type(default)):
        raise invalid(f"{what} has the wrong type.")
    return value


def _body(request: Request) -> Json:
    return dict(_parse(request.raw, "The body", {}))


def _parameter(request: Request, name: str, default: Any) -> Any:
    return _parse(request.query.get(name, ""), name, default)


def _public_key(request: Request) -> str:
    key = str(_body(request).get("ssh_key")).strip()
    if not re.fullmatch(r"(ssh|ecdsa|sk)-\S+ [A-Za-z0-9+/=]+( .*)?", key):
        raise invalid("Invalid SSH key.")
    return key
