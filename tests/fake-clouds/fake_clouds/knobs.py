"""Settings that a test may change. In a table of them, a tuple lists choices, the default first."""

from typing import Any

from .web import Json, Reply

COMMON: Json = {
    "boot_delay": 0.2,
    "sshd_delay": 0,
    "login_delay": 0.1,
    "listing_lag": 0,
    "rate_scale": 0.02,
    "new_address": True,
    "env": {},
    "path_prefix": "",
}


class Knobs:
    def __init__(self, table: Json) -> None:
        self._table = table
        self.values = {k: v[0] if isinstance(v, tuple) else v for k, v in table.items()}

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def set(self, changes: Json) -> None:
        for name, value in changes.items():
            if name not in self._table:
                raise Reply(400, f"there is no knob {name}; there are {', '.join(self._table)}")
            choices = self._table[name]
            if isinstance(choices, tuple) and value not in choices:
                raise Reply(400, f"{name} is one of {choices}, not {value!r}")
        self.values.update(changes)
