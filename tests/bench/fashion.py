"""Trains a network of 207,000 weights on Fashion-MNIST, and reports its loss on the test set."""

import argparse
import math

import torch
from mnist import load
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import schedhost

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
torch.manual_seed(parser.parse_known_args()[0].seed)

model = nn.Sequential(
    nn.Conv2d(1, 16, kernel_size=5, stride=2, padding=2),
    nn.ReLU(),
    nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(32 * 7 * 7, 128),
    nn.ReLU(),
    nn.Linear(128, 10),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scheduler = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: 0.55 + 0.45 * math.cos(math.pi * step / schedhost.total_steps())
)
loader = DataLoader(TensorDataset(*load("train")), batch_size=32, shuffle=True)

for rnd in schedhost.rounds(model, optimizer=optimizer, scheduler=scheduler, loader=loader):
    for _, (images, labels) in zip(rnd.steps(), loader):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images / 255), labels).backward()
        optimizer.step()
        scheduler.step()

if schedhost.is_leader():
    images, labels = load("t10k")
    with torch.no_grad():
        schedhost.report(held_out_loss=nn.functional.cross_entropy(model(images / 255), labels))
