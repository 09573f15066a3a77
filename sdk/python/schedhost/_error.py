"""The package's one exception."""


class Error(Exception):
    """A model, file or argument that schedhost cannot use. The message gives the remedy."""

    __module__ = "schedhost"  # The name that a traceback shows.
