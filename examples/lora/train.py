"""Fine-tunes a small language model with LoRA and Hugging Face's Trainer, by local SGD."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

import schedhost
from schedhost.huggingface import LocalSgdCallback

BLOCK = 64  # Tokens in a sample.
HELD_OUT = 32  # Samples.


def samples_of(text: str, model: str) -> list[dict[str, torch.Tensor]]:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"])
    blocks = tokens[: len(tokens) // BLOCK * BLOCK].view(-1, BLOCK)
    if len(blocks) <= HELD_OUT:
        raise SystemExit(f"the text needs more than {(HELD_OUT + 1) * BLOCK} tokens")
    return [{"input_ids": block, "labels": block} for block in blocks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    set_seed(options.seed)
    # The trainer would fall back on the CPU if the job's GPU could not be used. This fails instead.
    device = schedhost.device()

    text = options.text.read_text("utf-8") if options.text else "".join(topics.values())
    samples = samples_of(text, options.model)
    base = AutoModelForCausalLM.from_pretrained(options.model)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", lora_alpha=32)).to(device)

    arguments = TrainingArguments(
        output_dir="trainer",
        per_device_train_batch_size=4,
        learning_rate=2e-3,
        max_steps=schedhost.total_steps(default=50),
        seed=options.seed,
        logging_steps=2,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(
        model=model,
        args=arguments,
        train_dataset=samples[:-HELD_OUT],
        eval_dataset=samples[-HELD_OUT:],
        callbacks=[LocalSgdCallback()],
    )
    trainer.train()

    # Under torchrun, the trainer evaluates in all of a worker's processes together.
    with model.disable_adapter():
        before = trainer.evaluate()["eval_loss"]
    after = trainer.evaluate()["eval_loss"]
    if schedhost.is_leader():
        model.save_pretrained("adapter")
        schedhost.report(base_perplexity=math.exp(before), perplexity=math.exp(after))


if __name__ == "__main__":
    main()
