"""A worker of several processes: `group_worker.py OUT STYLE [HOOK]`.

STYLE is `ddp`, `fsdp` or `none`. HOOK is Python that runs after each step. Each process saves the
batches that it drew, and the whole model as it was at the start of each round and at the end.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import schedhost

out, style, hook = Path(sys.argv[1]), sys.argv[2], "".join(sys.argv[3:])
name = f"{os.environ['SCHEDHOST_RANK']}-{os.environ['LOCAL_RANK']}"


def whole_model():
    state = model.state_dict().items()
    return {key: (it.full_tensor() if style == "fsdp" else it).clone() for key, it in state}


# Without a wrapper, nothing but schedhost makes the processes' weights the same.
torch.manual_seed(int(os.environ["LOCAL_RANK"]) if style == "none" else 0)
# Neither 5 rows nor 1 row can be split evenly between two processes.
model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 5), nn.Linear(5, 1))
torch.manual_seed(0)
wrapped = model
if style != "none":
    dist.init_process_group("gloo")
if style == "ddp":
    wrapped = nn.parallel.DistributedDataParallel(model)
if style == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[1])
    fully_shard(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

record = {"starts": [], "ends": [], "batches": [], "steps": []}
has_stopped = False
for rnd in schedhost.rounds(wrapped, optimizer=optimizer):
    record["starts"].append(whole_model())
    for _ in rnd.steps():
        x = torch.randn(16, 4)
        loss = (wrapped(x) - x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        record["batches"].append(x[0, 0].item())
        record["steps"].append(rnd.step)
        exec(hook)
    record["ends"].append(whole_model())
    rnd.report(samples=rnd.process_rank + 1, process=rnd.process_rank)
    if has_stopped:
        break
# Only the first process checks the weights at a report, which must not upset FSDP's collectives.
with torch.no_grad():
    for _ in range(2):
        schedhost.report(output=model(torch.ones(1, 4)))
record["final"] = whole_model()
record["is_leader"] = schedhost.is_leader()
schedhost.report(local_rank=int(os.environ["LOCAL_RANK"]))
torch.save(record, out / f"{name}.pt")
if style != "none":
    dist.barrier()
    dist.destroy_process_group()
