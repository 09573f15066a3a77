"""Turns a training loop into a schedhost worker.

    for rnd in schedhost.rounds(model):
        for _ in rnd.steps():
            ...  # your own step
        rnd.report(samples=n, loss=loss)
    schedhost.report(accuracy=...)  # the model now holds the final average

Outside schedhost the same script trains alone.
"""

from ._device import device
from ._error import Error
from ._progress import progress
from ._round import Round
from ._stepper import Stepper
from ._worker import is_leader, report, rounds, total_steps

__all__ = [
    "Error",
    "Round",
    "Stepper",
    "device",
    "is_leader",
    "progress",
    "report",
    "rounds",
    "total_steps",
]
