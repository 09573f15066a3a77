"""A worker of 1 MB whose steps only sleep. The arguments are each rank's steps a second."""

import sys
import time

import numpy as np

import schedhost

model = {"w": np.zeros(250_000, dtype=np.float32)}
began, training = None, 0.0
for rnd in schedhost.rounds(model):
    start = time.monotonic()
    began = began or start
    for _ in rnd.steps():
        time.sleep(1 / float(sys.argv[1 + rnd.rank]))
        model["w"] += rnd.rank
    training += time.monotonic() - start
schedhost.report(**{f"share_{rnd.rank}": training / (time.monotonic() - (began or 0))})
