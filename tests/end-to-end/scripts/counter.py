"""A worker whose arithmetic can be done by hand: each round adds rank + 1, on rank + 1 samples.

It logs "RANK PID ROUND VALUE" to the scratch folder at the start of each round. The second argument
is Python that runs after each round's step, to make something go wrong.
"""

import os
import signal  # noqa: F401
import sys
import time
from pathlib import Path

import numpy as np

import schedhost

out = Path(sys.argv[1])


def first_time():
    try:
        (out / "happened").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def wait_for(condition):
    (out / f"waiting-{rnd.rank}").touch()
    while not condition():
        time.sleep(0.02)


def gate():
    wait_for((out / "gate").exists)


model = {"w": np.zeros(3), "frozen": np.full(2, float(os.environ["SCHEDHOST_RANK"]))}
for rnd in schedhost.rounds(model, frozen=["frozen"]):
    with (out / "rounds").open("a") as log:
        log.write(f"{rnd.rank} {os.getpid()} {rnd.number} {model['w'][0]}\n")
    model["w"] += rnd.rank + 1
    exec(sys.argv[2])
    rnd.report(samples=rnd.rank + 1, loss=rnd.rank)
(out / f"frozen-{os.environ['SCHEDHOST_RANK']}").write_text(str(model["frozen"][0]))
schedhost.report(w=model["w"][0], reporter=int(os.environ["SCHEDHOST_RANK"]))
