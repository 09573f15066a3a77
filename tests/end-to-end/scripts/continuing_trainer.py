"""Trains with a falling learning rate: `continuing_trainer.py OUT FRAMEWORK [STEP]`.

At each step it logs the step, the rate and the samples. The first process to finish step STEP in
each OUT kills itself. With `end`, it does so once its training is over.
"""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

import schedhost

out, framework, fatal_step = Path(sys.argv[1]), sys.argv[2], "".join(sys.argv[3:])
name = os.environ["SCHEDHOST_RANK"] + os.environ.get("LOCAL_RANK", "")
DATA = [{"x": torch.tensor([float(index)])} for index in range(22)]
drawn = []


def die_once_at(step):
    if str(step) == fatal_step and name == "0" and not (out / "died").exists():
        (out / "died").touch()
        os.kill(os.getpid(), 9)


def log(step, optimizer):
    with (out / f"log-{name}").open("a") as file:
        print(step, f"{optimizer.param_groups[0]['lr']:.9f}", drawn, file=file)
    drawn.clear()
    die_once_at(step)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def forward(self, x):
        drawn.extend(x.flatten().int().tolist())
        return {"loss": self.layer(x / 22).square().mean()}


def plain():
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    loader = DataLoader(DATA, batch_size=2, shuffle=True)
    for rnd in schedhost.rounds(model, optimizer=optimizer, scheduler=scheduler, loader=loader):
        for _, batch in zip(rnd.steps(), loader):
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            log(rnd.step, optimizer)
            scheduler.step()


def huggingface():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from schedhost.huggingface import LocalSgdCallback

    class Logger(TrainerCallback):
        def on_optimizer_step(self, args, state, control, optimizer, **_):
            if state.global_step < state.max_steps and not (out / f"over-{name}").exists():
                log(state.global_step, optimizer)

    arguments = TrainingArguments(
        output_dir="trainer",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.1,
        max_steps=schedhost.total_steps(),
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    Trainer(model, arguments, train_dataset=DATA, callbacks=[Logger(), LocalSgdCallback()]).train()


def lightning():
    import lightning

    from schedhost.lightning import LocalSgdCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = model.layer

        def training_step(self, batch):
            return model(**batch)["loss"]

        def on_before_optimizer_step(self, optimizer):
            log(self.global_step, optimizer)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            # This scheduler steps once an epoch, so it shows whether the epochs are continued too.
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    trainer = lightning.Trainer(
        max_steps=schedhost.total_steps(),
        accumulate_grad_batches=2,
        accelerator="cpu",
        devices=int(os.environ.get("DEVICES", "1")),
        callbacks=[LocalSgdCallback()],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Module(), DataLoader(DATA, batch_size=2, shuffle=True))


torch.manual_seed(0)
model = Model()
globals()[framework]()
(out / f"over-{name}").touch()
die_once_at("end")
save_file(model.state_dict(), out / f"final-{name}")
