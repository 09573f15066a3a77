"""What a request to create an instance must look like."""

from __future__ import annotations

from ..web import Json
from .errors import NAMED, error, invalid

NUMBER = (int, float)
TYPES: dict[str, type | tuple[type, ...]] = {
    "image": str,
    "label": str,
    "onstart": str,
    "runtype": str,
    "disk": NUMBER,
    "price": NUMBER,
    "env": dict,
    "args": list,
    "cancel_unavail": bool,
}
RUNTYPES = {"ssh", "ssh_direc", "ssh_direct", "ssh_proxy", "args"}
RUNTYPES |= {"jupyter", "jupyter_direc", "jupyter_direct", "jupyter_proxy"}


def check(order: Json, offer: Json) -> None:
    given = {name: value for name, value in order.items() if value is not None}
    for name, kind in TYPES.items():
        if name in given and not isinstance(given[name], kind):
            raise invalid(f"{name} has the wrong type.")
    if not 0.001 <= given.get("price", 1) <= 128:
        raise NAMED["invalid_price"]
    if given.get("vm"):
        raise error(400, "no_ssh_key_for_vm", "A VM needs an SSH key on the account.")
    env = {name: str(value) for name, value in given.get("env", {}).items()}
    script = given.get("onstart", "") + "".join(map(str, given.get("args", [])))
    rules = {
        "image": 0 < len(given.get("image", "")) <= 1024,
        "label": len(given.get("label", "")) <= 256,
        "disk": 8 <= given.get("disk", 8) <= (offer["disk_space"] or float("inf")),
        "runtype": set(given.get("runtype", "ssh").split()) <= RUNTYPES,
        "onstart": len(script) <= 4096,
        "env": sum(map(len, [*env, *env.values()])) <= 32768
        and all(len(value) <= 256 for value in env.values()),
    }
    for name, is_kept in rules.items():
        if not is_kept:
            raise invalid(f"Invalid {name}.")
