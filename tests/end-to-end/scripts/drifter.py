"""A worker whose every round adds STEP to its floats, give or take some noise of its own.

The second argument is Python that runs after each round's step. It logs "RANK ROUND" at the start
of each round, and leaves its last weights in the scratch folder.
"""

import gc
import os
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import schedhost

out, size = Path(sys.argv[1]), int(os.environ.get("SIZE", "3000"))
# The second value is so small beside the first that int8 compression rounds it to zero.
STEP = np.resize([1, 0.003, -0.5], size)


def wait_for(name):
    (out / f"waiting-{rnd.rank}").touch()
    while not (out / name).exists():
        time.sleep(0.02)


def spoil_copy():
    """Corrupts the worker's copy of the global model, as faulty memory might."""
    if rnd.number == 1:
        [process] = [it for it in gc.get_objects() if type(it).__name__ == "CodecProcess"]
        save_file({**initial, "double": initial["double"] + 1e-9}, out / "spoiled")
        process.read_weights(out / "spoiled")


model = {
    "w": np.zeros(size, "f4"),
    "half": np.zeros(3, "f2"),
    "double": np.zeros(3, "f8"),
    "mask": np.array([-np.inf, 0], "f4"),
    "empty": np.zeros(0, "f4"),
    "count": np.array(0),
    "ids": np.arange(4, dtype="u1"),
}
initial = {name: array.copy() for name, array in model.items()}
for rnd in schedhost.rounds(model):
    with (out / "rounds").open("a") as log:
        log.write(f"{rnd.rank} {rnd.number}\n")
    (out / f"began-{rnd.rank}-{rnd.number}").touch()
    model["w"] += STEP + np.random.uniform(-1e-4, 1e-4, size)
    for name in ("half", "double"):
        model[name] += STEP[:3]
    model["count"] += 1
    exec(sys.argv[2])
save_file(model, out / f"final-{os.environ['SCHEDHOST_RANK']}")
