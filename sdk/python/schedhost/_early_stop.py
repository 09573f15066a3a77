"""Distinguishes a script that stops training on purpose from one that crashes or is signalled."""

from __future__ import annotations

import dis
import inspect
import os
import signal
import sys
from contextlib import suppress
from types import FrameType

from ._error import Error

_STOP_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}


def is_break(frame: FrameType | None) -> bool:
    """Returns whether `frame`, which has just dropped a `for` loop's iterator, chose to do so.

    Python closes the iterator in the same way for `break`, `return` and an exception. The first
    two pop it with an instruction of their own, while an exception leaves the frame at the
    instruction that raised.
    """
    while frame is not None:
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if instruction in ("POP_TOP", "POP_ITER"):
            return True
        # A generator that wraps the loop, as tqdm's does, is itself being closed by its caller.
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return False
        frame = frame.f_back
    return False


def has_crashed() -> bool:
    """Returns whether the process is exiting because of an uncaught exception."""
    # Python sets this attribute when it prints the exception.
    return hasattr(sys, "last_value")


def loop_has_ended() -> Error:
    return Error(
        "the loop over rounds() cannot go on after a `break`, which ends this worker's "
        "training; do all the training in one loop"
    )


class StopSignals:
    """Detects a stop signal that the script handles itself, without replacing its handlers.

    A script that answers SIGTERM with `break` has only moments to save its state, and no final
    model is coming, so it must not be made to wait for one.
    """

    def __init__(self) -> None:
        self._has_arrived = False
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)
        self._listen()
        # A signal to a forked child, such as a data loader, says nothing about this process.
        os.register_at_fork(after_in_child=self._stop_listening)

    def has_arrived(self) -> bool:
        with suppress(BlockingIOError):
            while signal_numbers := os.read(self._reader, 4096):
                self._has_arrived |= not _STOP_SIGNALS.isdisjoint(signal_numbers)
        return self._has_arrived

    def _listen(self) -> None:
        # Python writes the number of each signal to the wakeup descriptor. Only the main thread may
        # set that descriptor, and one that an event loop has set is put back.
        with suppress(ValueError):
            previous = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
            if previous != -1:
                signal.set_wakeup_fd(previous)

    def _stop_listening(self) -> None:
        with suppress(ValueError, OSError):
            previous = signal.set_wakeup_fd(-1)
            if previous != self._writer:
                signal.set_wakeup_fd(previous)
