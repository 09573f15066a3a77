"""Filters and pages."""

from __future__ import annotations

import re
from typing import Any

from ..knobs import Knobs
from ..web import Json, page_token, read_page_token
from .errors import Invalid

TERM = re.compile(r"""([\w.-]+)\s*(!=|=|:|\seq\s|\sne\s)\s*("[^"]*"|'[^']*'|[^\s()"']+)""")


def select(rows: list[Json], expression: str) -> list[Json]:
    """The rows that pass a filter. Of the grammar, comparisons and nested groups are left out."""
    terms = [(field, test.strip(), value) for field, test, value in TERM.findall(expression)]
    joints = TERM.sub("", expression)
    if re.sub(r"AND|OR|[()\s]", "", joints) or joints.count("(") != joints.count(")"):
        raise Invalid(f"the filter {expression!r} is malformed, or beyond this fake")
    if len({test in ("eq", "ne") for _, test, _ in terms}) > 1:
        raise Invalid("a filter cannot mix eq or ne with other operators")
    # OR binds more tightly than AND.
    clauses: list[list[tuple[str, str, str]]] = []
    for joint, term in zip(TERM.split(expression)[::4], terms):
        if "OR" in joint and clauses:
            clauses[-1].append(term)
        else:
            clauses.append([term])
    return [row for row in rows if all(any(_holds(row, *t) for t in c) for c in clauses)]


def _holds(row: Json, field: str, test: str, wanted: str) -> bool:
    value: Any = row
    for name in field.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    wanted = wanted.strip("\"'")
    if test in ("eq", "ne"):
        return bool(re.fullmatch(wanted, str(value or ""))) == (test == "eq")
    if (test, wanted) == (":", "*"):
        return value is not None
    return bool(value == wanted) == (test != "!=")


def page(rows: list[Json], query: dict[str, str], knobs: Knobs) -> tuple[list[Json], Json]:
    """The rows on the page that `query` asks for, and the field that leads to the next."""
    size = int(query.get("maxResults", 500))
    if size > 500:
        raise Invalid("maxResults is at most 500")

    def place(row: Json) -> str:
        return f"{row['zone']}/{row['name']}"

    after = read_page_token(query["pageToken"]) if query.get("pageToken") else ""
    if not isinstance(after, str):
        raise Invalid("pageToken is not one that was given out")
    rest = sorted((r for r in select(rows, query.get("filter", "")) if place(r) > after), key=place)
    if knobs["empty_first_page"] and not query.get("pageToken"):
        return [], {"nextPageToken": page_token("")}
    shown = rest[: min(size or 500, knobs["page_size"])]
    return shown, {"nextPageToken": page_token(place(shown[-1]))} if len(shown) < len(rest) else {}
