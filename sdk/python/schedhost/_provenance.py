"""Keeps track of which reported metrics do not describe the saved model."""

from __future__ import annotations

from collections.abc import Mapping

from ._error import warn
from ._exchange import Exchange
from ._numbers import finite_metrics

_SUFFIX = "_unsaved_weights"
_NAMES_SHOWN = 5

Step = tuple[int, int]
"""A round's number, and how many of its steps had begun."""


class MetricProvenance:
    """Records which weights each metric was measured on."""

    def __init__(self) -> None:
        self._values: dict[str, float] = {}
        # These metrics were last reported during training, each at the given step.
        self._in_loop: dict[str, Step] = {}
        # These were last reported after the loop, once the script had changed the weights.
        self._after_change: set[str] = set()

    def record_in_loop(self, metrics: Mapping[str, float], step: Step) -> None:
        self._replace(metrics)
        self._in_loop.update(dict.fromkeys(finite_metrics(metrics), step))

    def record_after_loop(self, metrics: Mapping[str, float], *, is_saved_model: bool) -> None:
        self._replace(metrics)
        if not is_saved_model:
            self._after_change.update(finite_metrics(metrics))

    def pop_reported_at(self, step: Step) -> list[str]:
        """Returns the names of the metrics that were last reported at `step`, and forgets them."""
        names = sorted(name for name, at in self._in_loop.items() if at == step)
        for name in names:
            del self._in_loop[name]
        return names

    def report_unsaved(self, exchange: Exchange, *, has_stopped_early: bool) -> None:
        """Reports each metric of unsaved weights a second time, under a name with a suffix."""
        early = sorted(self._in_loop) if has_stopped_early else []
        changed = sorted(self._after_change)
        for name in early + changed:
            exchange.send("report", metrics={name + _SUFFIX: self._values[name]})
        if early:
            _warn(
                early,
                "before the final average, and training then stopped early",
                "evaluate and call report() after the loop",
            )
        if changed:
            _warn(
                changed,
                "with weights that were changed after the loop, as by restoring the best ones",
                "save those weights yourself if you want them",
            )

    def _replace(self, metrics: Mapping[str, float]) -> None:
        """Stores new values, and forgets which weights the old ones were measured on."""
        self._values.update(metrics)
        self._after_change.difference_update(metrics)
        for name in metrics:
            self._in_loop.pop(name, None)


def _warn(names: list[str], cause: str, remedy: str) -> None:
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    if len(names) > _NAMES_SHOWN:
        shown += f" and {len(names) - _NAMES_SHOWN} more"
    warn(
        f"the script last reported {shown} {cause}. Such a metric does not describe the saved "
        f"model, and is repeated as NAME{_SUFFIX}; {remedy}"
    )
