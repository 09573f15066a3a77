"""Fits y = 3x by DistributedDataParallel, each rank on data of its own."""

import json
import os
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(60):
    x = torch.randn(16, 1)
    optimizer.zero_grad()
    (model(x) - 3 * x).square().mean().backward()
    optimizer.step()

result = {
    "weight": model.module.weight.item(),
    "world_size": dist.get_world_size(),
    "machine": os.environ["SCHEDHOST_MACHINE"],
    "argv": sys.argv[1:],
}
with open(f"rank-{rank}.json", "w") as file:
    json.dump(result, file)
dist.barrier()
dist.destroy_process_group()
# On a busy machine, gloo's threads can abort the process while the interpreter shuts down.
os._exit(0)
