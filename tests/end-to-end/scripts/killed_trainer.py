"""A `Trainer` that is killed while it saves step 15, and that resumes when given `--resume`."""

import os
import signal
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

resumes = "--resume" in sys.argv


class KilledTrainer(Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        if self.state.global_step == 15 and not resumes:
            os.kill(os.getpid(), signal.SIGKILL)
        super()._save_optimizer_and_scheduler(output_dir)


class Announce(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        print(f"resumed at step {state.global_step}", flush=True)


def train(folder, resume):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (160, 8))]
    arguments = TrainingArguments(
        folder,
        max_steps=20,
        save_steps=5,
        save_total_limit=2,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = KilledTrainer(model, arguments, train_dataset=data, callbacks=[Announce()])
    trainer.train(resume_from_checkpoint=resume)
    return torch.nn.utils.parameters_to_vector(model.parameters())


weights = train("ckpt", resumes)
print("same weights:", torch.equal(weights, train("unbroken", False)))
