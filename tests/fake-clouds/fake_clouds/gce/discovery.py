"""Checking requests against Google's own description of the API."""

from __future__ import annotations

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..web import Json
from .errors import Invalid

TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
}
SPELLINGS = {"boolean": "true|false", "integer": r"\d+", "int64": r"-?\d+", "uint64": r"\d+"}


def location() -> Path:
    package = find_spec("googleapiclient")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("the fake GCE needs the package google-api-python-client")
    return Path(package.origin).parent / "discovery_cache/documents/compute.v1.json"


@cache
def document() -> Any:
    return json.loads(location().read_bytes())


@cache
def _routes() -> list[tuple[Json, list[str]]]:
    """Each method with its path's segments. The most literal paths come first."""
    resources = document()["resources"].values()
    methods = [method for resource in resources for method in resource["methods"].values()]
    methods.sort(key=lambda method: method["path"].count("{"))
    return [(method, method["path"].split("/")) for method in methods]


def find(verb: str, path: str) -> tuple[Json, dict[str, str]]:
    """The method that a request calls, and the variables in its path."""
    segments = path.removeprefix(document()["basePath"]).split("/")
    for method, template in _routes():
        pairs = list(zip(template, segments))
        if (
            method["httpMethod"] == verb
            and len(template) == len(segments)
            and all(name.startswith("{") or name == value for name, value in pairs)
        ):
            return method, {name[1:-1]: value for name, value in pairs if name.startswith("{")}
    raise Invalid("the API has no such method")


def check(method: Json, parts: dict[str, str], query: dict[str, str], raw: bytes) -> None:
    declared = document()["parameters"] | method["parameters"]
    for place, values in (("path", parts), ("query", query)):
        for name, value in values.items():
            if declared.get(name, {}).get("location") != place:
                raise Invalid(f"there is no {place} parameter {name}")
            _check_text(value, declared[name], name)
    for name, schema in method["parameters"].items():
        if schema.get("required") and name not in parts | query:
            raise Invalid(f"the parameter {name} is required")
    if "request" not in method:
        if raw.strip() not in (b"", b"{}"):
            raise Invalid("this method takes no body")
        return
    try:
        body = json.loads(raw)
    except ValueError:
        raise Invalid("the body is not JSON") from None
    check_value(body, method["request"], "resource", method["id"])


def check_value(value: Any, schema: Json, where: str, method: str | None) -> None:
    """Checks part of a request to `method`, or of a reply if that is None."""
    if schema.get("readOnly") and method:
        raise Invalid(f"{where} is output only")
    schema = document()["schemas"][schema["$ref"]] if "$ref" in schema else schema
    if schema["type"] != "any" and type(value) not in TYPES[schema["type"]]:
        raise Invalid(f"{where} must be of type {schema['type']}")
    if schema["type"] == "string":
        _check_text(value, schema, where)
    elif schema["type"] == "array":
        for index, item in enumerate(value):
            check_value(item, schema["items"], f"{where}[{index}]", method)
    elif schema["type"] == "object":
        properties = schema.get("properties", {})
        for name, item in value.items():
            inner = properties.get(name) or schema.get("additionalProperties")
            if inner is None:
                raise Invalid(f"there is no field {where}.{name}")
            check_value(item, inner, f"{where}.{name}", method)
        for name, inner in properties.items():
            if name not in value and method in inner.get("annotations", {}).get("required", []):
                raise Invalid(f"{where}.{name} is required")


def _check_text(text: str, schema: Json, where: str) -> None:
    spelling = SPELLINGS.get(schema["type"]) or SPELLINGS.get(schema.get("format", ""))
    for pattern in filter(None, [schema.get("pattern"), spelling]):
        if not re.fullmatch(pattern, text):
            raise Invalid(f"{where} must match {pattern}, which {text!r} does not")
    if text not in schema.get("enum", [text]):
        raise Invalid(f"{where} must be one of {', '.join(schema['enum'])}, not {text!r}")
