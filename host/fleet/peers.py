"""Checks that this machine and its peers can reach each other.

Usage: peers.py SECONDS TOKEN OWN_INDEX ADDRESS PORT [ADDRESS PORT ...]
Prints "INDEX why" for each peer that did not answer with the token in time.
"""

import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress


def answer(listener: socket.socket, greeting: bytes, callers: int) -> None:
    while callers:
        with suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(greeting)
            callers -= 1


def call(peer: "tuple[str, int]", greeting: bytes, deadline: float) -> str:
    while True:
        try:
            with socket.create_connection(peer, timeout=3) as connection:
                if connection.makefile("rb").readline(len(greeting)) == greeting:
                    return ""
                why = "something else answers there"
        except OSError as error:
            why = str(error)
        if time.monotonic() > deadline:
            return why
        time.sleep(0.1)


def main() -> None:
    seconds, token, own, *words = sys.argv[1:]
    deadline = time.monotonic() + float(seconds)
    peers = {i: (words[2 * i], int(words[2 * i + 1])) for i in range(len(words) // 2)}
    address, port = peers.pop(int(own))

    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("", port))
    listener.listen(len(peers))
    greeting = f"{token} {own}\n".encode()
    server = threading.Thread(target=answer, args=(listener, greeting, len(peers)), daemon=True)
    server.start()

    with ThreadPoolExecutor(32) as pool:
        calls = {
            index: pool.submit(call, peer, f"{token} {index}\n".encode(), deadline)
            for index, peer in peers.items()
        }
    for index, outcome in calls.items():
        if outcome.result():
            print(index, outcome.result())
    server.join(max(0.0, deadline - time.monotonic()))


main()
