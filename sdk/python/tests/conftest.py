import atexit
import os

import pytest

pytest.register_assert_rewrite("fake_host")

from fake_host import Host  # noqa: E402
from schedhost import _numbers, _worker  # noqa: E402


@pytest.fixture(autouse=True)
def outside_schedhost(monkeypatch):
    """Starts each test as a new process outside any job."""
    for name in list(os.environ):
        if name.startswith(("SCHEDHOST_", "MNIST_")) or name == "RANK":
            monkeypatch.delenv(name)
    monkeypatch.setattr(_worker, "_state", _worker._ProcessState())
    monkeypatch.setattr(_numbers, "_warned_about", set())
    monkeypatch.setattr(atexit, "register", lambda function, *_: function)
    yield
    if _worker._state.session is not None:
        _worker._state.session._transfer.close()


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Makes this process a worker, and returns its host."""

    def join(**options):
        host = Host(tmp_path / "exchange", **options)
        for name, value in host.environment.items():
            monkeypatch.setenv(name, value)
        return host

    return join


@pytest.fixture
def host(join):
    return join()
