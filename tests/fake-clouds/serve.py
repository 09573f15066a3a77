"""Serves a fake cloud on loopback until standard input closes. See README.md."""

import argparse
import json
import signal
import sys
import threading
from importlib import import_module
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloud", choices=["vast", "gce"])
    parser.add_argument("--root", type=Path, required=True, help="holds disks and credentials")
    arguments = parser.parse_args()
    arguments.root.mkdir(parents=True, exist_ok=True)

    # Imported by name, since only GCE needs more than the standard library.
    cloud = import_module(f"fake_clouds.{arguments.cloud}.api").Api(arguments.root.resolve())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for loop in (cloud.server.serve_forever, cloud.keep_time):
        threading.Thread(target=loop, daemon=True).start()
    print(json.dumps(cloud.facts()), flush=True)
    try:
        sys.stdin.read()
    finally:
        cloud.close()


if __name__ == "__main__":
    main()
