"""The package's one exception, and its warnings."""

import sys


class Error(Exception):
    """A model, file or argument that schedhost cannot use. The message gives the remedy."""

    # A traceback then shows the public name, `schedhost.Error`.
    __module__ = "schedhost"


def warn(message: str) -> None:
    print(f"schedhost: warning: {message}", file=sys.stderr, flush=True)
