"""A workload with the arguments and the throughput log of TGS's, and a made-up clock.

Each iteration takes 1 / batch size seconds by that clock. Half-way it waits for the gate.
"""

import argparse
import os
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for name in ("--iterations", "--batch-size", "--trainer_port", "--job_id"):
    parser.add_argument(name, type=int, required=True)
for name in ("--model", "--train-dir", "--scheduler_ip"):
    parser.add_argument(name, required=True)
args = parser.parse_args()
out = Path(os.environ["OUT"])

with open(os.environ["TGS_LOG_FILE_PATH"], "w", buffering=1) as log:
    for step in range(args.iterations):
        if step == args.iterations // 2:
            (out / f"half-{args.job_id}").write_text(f"{args.model} {os.nice(0)}")
            while not (out / "gate").exists():
                time.sleep(0.05)
        print(1.7e9 + step / args.batch_size, args.batch_size**2, file=log)
