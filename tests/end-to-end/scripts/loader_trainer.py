"""A trainer that needs its DataLoader's workers for a while after TERM, and then saves."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

STEPS_AFTER_SIGNAL = 20

name = sys.argv[2]
out = Path(sys.argv[1])
signals = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))


def note_worker(_):
    with open(out / "workers", "a") as workers:
        workers.write(f"{os.getpid()}\n")


data = TensorDataset(torch.ones(100_000, 2))
steps_after_signal = 0
for step, _ in enumerate(DataLoader(data, num_workers=2, worker_init_fn=note_worker)):
    # By now both workers have delivered a batch.
    if step == 2:
        (out / name).touch()
    steps_after_signal += bool(signals)
    if steps_after_signal == STEPS_AFTER_SIGNAL:
        break
    time.sleep(0.02)

torch.save({"step": step}, "saved.pt")
print(f"saved after {len(signals)} signal")
