"""An instance's first process. It adopts every orphan, so no daemon escapes it.

Each line of input is a JSON order, acknowledged by an empty line. At the end of input, which also
comes if the fake is killed, it kills all its descendants and exits.
"""

from __future__ import annotations

import ctypes
import json
import os
import signal
import sys
from contextlib import suppress

PR_CAPBSET_DROP, PR_SET_CHILD_SUBREAPER, CAP_SYS_BOOT = 24, 36, 22


def descendants() -> dict[int, bytes]:
    """The name of each descendant, by pid, parents first."""
    children: dict[int, list[tuple[int, bytes]]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:
            name, rest = stat.read().partition(b"(")[2].rsplit(b") ", 1)
            children.setdefault(int(rest.split()[1]), []).append((int(pid), name))
    found = children.get(os.getpid(), [])
    for parent, _ in found:
        found.extend(children.get(parent, []))
    return dict(found)


def send(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def reap(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def spawn(argv: list[str], env: dict[str, str], log: str, inherit: bool = False) -> None:
    env = {**os.environ, **env} if inherit else env
    files = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
        (os.POSIX_SPAWN_DUP2, 1, 2),
    ]
    ignored = [signal.SIGPIPE, signal.SIGXFSZ]  # By Python, which children would inherit.
    os.posix_spawnp(argv[0], argv, env, file_actions=files, setsid=True, setsigdef=ignored)


def kill_named(prefix: bytes) -> None:
    while named := [pid for pid, name in descendants().items() if name.startswith(prefix)]:
        send(named, signal.SIGKILL)


def cut_power() -> None:
    # All are frozen first: in a power cut, no process lives to record another's death.
    frozen: set[int] = set()
    while fresh := [pid for pid in descendants() if pid not in frozen]:
        send(fresh, signal.SIGSTOP)
        frozen.update(fresh)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    send(list(descendants())[::-1], signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()


def main() -> None:
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    prctl(PR_CAPBSET_DROP, CAP_SYS_BOOT, 0, 0, 0)  # Fails only for those who never had it.
    signal.signal(signal.SIGCHLD, reap)
    try:
        for order in map(json.loads, sys.stdin):
            if "argv" in order:
                spawn(**order)
            elif "kill" in order:
                kill_named(order["kill"].encode())
            else:
                send(list(descendants()), order["signal"])
            print(flush=True)
    finally:
        cut_power()


if __name__ == "__main__":
    main()
