"""The iterator that `rounds()` returns in a job."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

from ._early_stop import is_break
from ._follower import Follower
from ._round import Round
from ._session import Session


class RoundIterator(Iterator[Round]):
    """Yields a session's rounds, and finishes the session when a `for` loop is left early."""

    def __init__(self, session: Session | Follower) -> None:
        self._session = session

    def __next__(self) -> Round:
        rnd = self._session.next_round()
        if rnd is None:
            raise StopIteration
        return rnd

    def __iter__(self) -> Iterator[Round]:
        # Only the `for` statement holds this generator, so Python closes it at a `break` even if
        # the script keeps the loop in a variable.
        while (rnd := self._session.next_round()) is not None:
            try:
                yield rnd
            except GeneratorExit:
                if is_break(sys._getframe().f_back):
                    self._stop_early_or_exit()
                else:
                    self._session.is_abandoned = True
                raise

    def close(self) -> None:
        """Leaves the loop early, as a `break` does."""
        self._session.stop_early()

    def _stop_early_or_exit(self) -> None:
        # Python ignores an exception from a generator that it is closing, and the script would go
        # on with the wrong weights.
        try:
            self._session.stop_early()
        except SystemExit as request:
            if request.code is None or isinstance(request.code, int):
                _exit_now(request.code or 0)
            print(request.code, file=sys.stderr)
            _exit_now(1)
        except BaseException:
            traceback.print_exc()
            _exit_now(1)


def _exit_now(code: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
