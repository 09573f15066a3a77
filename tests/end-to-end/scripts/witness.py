"""A job that tells the scratch folder when it starts, what runs beside it, and when it is done.

Its second argument is "plain", "checkpoint" or "rounds". It holds a lock for as long as it lives.
"""

import fcntl
import json
import os
import sys
import time
from pathlib import Path

import schedhost

out, kind = Path(sys.argv[1]), sys.argv[2]
token = int.from_bytes(os.urandom(6), "big")


def testify(**facts):
    with (out / "ledger").open("a") as ledger:
        ledger.write(json.dumps({"token": token, **facts}) + "\n")


def is_alive(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    path.unlink()
    return False


with (out / "turn").open("a") as turn:
    fcntl.flock(turn, fcntl.LOCK_EX)
    beside = [int(path.suffix[1:]) for path in out.glob("alive.*") if is_alive(path)]
    life = (out / f"alive.{token}").open("w")
    fcntl.flock(life, fcntl.LOCK_EX)
    # The members of a slot use one path in turn, so a folder is known by who first started in it.
    first_start = Path("first-start")
    if not first_start.exists():
        first_start.write_text(str(token))
    testify(
        event="start",
        job=int(os.environ["SCHEDHOST_JOB_ID"]),
        attempt=int(os.environ["SCHEDHOST_ATTEMPT"]),
        rank=int(os.environ["SCHEDHOST_RANK"]),
        kind=kind,
        folder=f"{os.getcwd()} of {first_start.read_text()}",
        machine=os.environ["SCHEDHOST_MACHINE"],
        device=os.environ.get("CUDA_VISIBLE_DEVICES") or None,
        time=time.time(),
        beside=beside,
    )

# At once, so that an attempt which is replaced has a result to offer too.
Path("result").write_text(str(token))
schedhost.report(token=token)
print(token, flush=True)

if kind == "rounds":
    import numpy as np

    model = {"w": np.zeros(1)}
    for rnd in schedhost.rounds(model):
        testify(event="round", number=rnd.number, weight=model["w"][0])
        model["w"] += 1
        time.sleep(0.3)
        rnd.report(samples=1)
elif kind == "checkpoint":
    saved = Path("saved/steps")
    saved.parent.mkdir(exist_ok=True)
    steps = json.loads(saved.read_text()) if saved.exists() else []
    while len(steps) < 4:
        steps.append(len(steps))
        Path("next").write_text(json.dumps(steps))
        Path("next").replace(saved)
        time.sleep(1.5)
else:
    time.sleep(1 + token % 3)
testify(event="done")
