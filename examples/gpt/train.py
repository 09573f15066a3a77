"""Trains a small GPT to predict the next character of Python's standard library, by local SGD."""

from __future__ import annotations

import argparse
import math
import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import schedhost

BATCH_SIZE = 8
CONTEXT = 32
HEADS = 3
HELD_OUT_SAMPLES = 1024
# The text is cut down to the printable ASCII characters, of which the space is the first.
FIRST_SYMBOL = ord(" ")
SYMBOLS = 96
WARM_UP_STEPS = 50


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_input = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width, False)
        )
        self.attention_output = nn.Linear(width, width, False)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, False),
            nn.ReLU(),
            nn.Linear(4 * width, width, False),
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attention_input(x).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(*heads.chunk(3, dim=1), is_causal=True)
        x = x + self.attention_output(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Gpt(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, SYMBOLS, False))
        for matrix in (it for it in self.parameters() if it.dim() == 2):
            nn.init.normal_(matrix, std=0.04)

    def forward(self, samples: Tensor) -> Tensor:
        """Returns the mean loss of predicting each symbol from those before it."""
        logits = self.head(self.blocks(self.symbols(samples[:, :-1]) + self.positions.weight))
        return functional.cross_entropy(logits.transpose(1, 2), samples[:, 1:])


def read_samples(files: list[Path]) -> Tensor:
    """Returns a view with a row for every run of symbols that fills the context, plus one."""
    words = (word for file in files for word in file.read_bytes().split())
    text = torch.frombuffer(bytearray(b" ".join(words)), dtype=torch.uint8).long()
    return (text - FIRST_SYMBOL).clamp(0, SYMBOLS - 1).unfold(0, CONTEXT + 1, 1)


def rate_factor(step: int) -> float:
    """Rises to 1, and then falls along a cosine to a tenth at the job's last step."""
    decay = 0.55 + 0.45 * math.cos(math.pi * min(step / schedhost.total_steps(), 1))
    return min((step + 1) / WARM_UP_STEPS, 1) * decay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=96, help=f"a multiple of {HEADS}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", type=float, default=2.4, help="a held-out loss to watch for")
    options = parser.parse_args()

    device = schedhost.device()
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    training = read_samples([file for index, file in enumerate(files) if index % 10])
    held_out = read_samples(files[::10])
    held_out = held_out[:: len(held_out) // HELD_OUT_SAMPLES].to(device)

    torch.manual_seed(options.seed)
    model = Gpt(options.width, options.layers).to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), options.lr, betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    held_out_loss = torch.no_grad()(lambda: model(held_out).item())

    is_watching = schedhost.is_leader() and options.target > 0
    for rnd in schedhost.rounds(model, optimizer=optimizer, scheduler=scheduler):
        # A round starts from the average of the last one.
        if is_watching and held_out_loss() <= options.target:
            schedhost.report(steps_to_target=rnd.step)
            is_watching = False
        generator = torch.Generator().manual_seed(rnd.seed)
        for _ in rnd.steps():
            rows = torch.randint(len(training), (BATCH_SIZE,), generator=generator)
            optimizer.zero_grad()
            loss = model(training[rows].to(device))
            loss.backward()
            optimizer.step()
            scheduler.step()
        rnd.report(loss=loss)

    if schedhost.is_leader():
        schedhost.report(held_out_loss=held_out_loss())


if __name__ == "__main__":
    main()
