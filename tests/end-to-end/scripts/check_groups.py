"""Checks what two workers of `group_worker.py` saved: `check_groups.py OUT MODEL [exact]`."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

records = [torch.load(path) for path in sorted(Path(sys.argv[1]).glob("?-?.pt"))]
saved = load_file(sys.argv[2])
assert len(records) == 4
assert [record["is_leader"] for record in records] == [True, False, False, False]
for record in records:
    torch.testing.assert_close(record["final"], saved, rtol=0, atol=0)
batches = [batch for record in records for batch in record["batches"]]
assert len(set(batches)) == len(batches), "two processes drew the same batch"
for first, second in (records[:2], records[2:]):
    assert first["steps"] == second["steps"]

if "exact" in sys.argv:
    # Process N reports N + 1 samples, and each model must be the weighted mean over all four.
    averages = [*records[0]["starts"][1:], saved]
    for number, average in enumerate(averages):
        for key, tensor in average.items():
            ends = [record["ends"][number][key] for record in records]
            mean = sum(end * (index + 1) for index, end in enumerate(ends)) / 10
            torch.testing.assert_close(tensor, mean)
    for record in records:
        torch.testing.assert_close(record["starts"], records[0]["starts"], rtol=0, atol=0)
