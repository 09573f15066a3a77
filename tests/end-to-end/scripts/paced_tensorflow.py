"""The parameter-server example, with each trainer held after its tenth step until a gate opens."""

import itertools
import os
import sys
import time
from pathlib import Path

import train

out, steps = Path(sys.argv.pop(1)), itertools.count(1)


def pace():
    if next(steps) == 10:
        role, index = os.environ["SCHEDHOST_ROLE"], os.environ["SCHEDHOST_ROLE_INDEX"]
        with (out / "held").open("a") as held:
            held.write(f"{role} {index} {Path.home()}\n")
        while not (out / "gate").exists():
            time.sleep(0.1)


train.pace = pace
train.main()
