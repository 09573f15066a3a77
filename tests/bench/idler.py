"""A worker that does not train: `idler.py MEGABYTES TENSORS SECONDS`, where a step sleeps so long.

Each round changes every weight, by up to rank + 1, as training would. It checks the final average,
unless LOSSY is set.
"""

import os
import statistics
import sys
import time

import numpy as np

import schedhost

megabytes, tensors, step = float(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
dtype = os.environ.get("DTYPE", "float32")
size = int(megabytes * 1e6) // np.dtype(dtype).itemsize // tensors
model = {f"layer{n}": np.zeros(size, dtype) for n in range(tensors)}
rank = int(os.environ["SCHEDHOST_RANK"])
change = (np.random.default_rng(rank).uniform(-1, 1, min(size, 1 << 20)) * (rank + 1)).astype(dtype)
change = np.resize(change, size)
change[[0, -1]] = rank + 1

starts, training = [], 0.0
for rnd in schedhost.rounds(model):
    starts.append(time.monotonic())
    for _ in rnd.steps() if step else ():
        began = time.monotonic()
        time.sleep(step)
        training += time.monotonic() - began
    began = time.monotonic()
    for array in model.values():
        array += change
    training += time.monotonic() - began
    rnd.report(samples=1)
starts.append(time.monotonic())

if "LOSSY" not in os.environ:
    expected = rnd.number * (rnd.world_size + 1) / 2
    np.testing.assert_allclose([it[[0, -1]] for it in model.values()], expected, rtol=1e-2)
periods = np.diff(starts).tolist()
share = {f"share_{rnd.rank}": training / (starts[-1] - starts[0])}
schedhost.report(round_seconds=statistics.median(periods[1:] or periods), **share)
