"""A worker that does not train: `idler.py MEGABYTES TENSORS SECONDS`, where a step sleeps so long.

Each round adds rank + 1 to both ends of each tensor, so that it can check the final average.
"""

import statistics
import sys
import time

import numpy as np

import schedhost

megabytes, tensors, step = float(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
size = int(megabytes * 1e6) // 4 // tensors
generator = np.random.default_rng(0)
model = {f"layer{n}": generator.random(size, dtype=np.float32) for n in range(tensors)}
for array in model.values():
    array[0] = array[-1] = 0

starts, training = [], 0.0
for rnd in schedhost.rounds(model):
    starts.append(time.monotonic())
    for _ in rnd.steps() if step else ():
        began = time.monotonic()
        time.sleep(step)
        training += time.monotonic() - began
    for array in model.values():
        array[0] += rnd.rank + 1
        array[-1] += rnd.rank + 1
    rnd.report(samples=1)
starts.append(time.monotonic())

expected = rnd.number * (rnd.world_size + 1) / 2
np.testing.assert_allclose([array[[0, -1]] for array in model.values()], expected, rtol=1e-3)
periods = np.diff(starts).tolist()
share = {f"share_{rnd.rank}": training / (starts[-1] - starts[0])}
schedhost.report(round_seconds=statistics.median(periods[1:] or periods), **share)
