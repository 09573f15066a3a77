"""Trains LoRA adapters on a tiny Llama that bitsandbytes has quantised to 4 and to 8 bits."""

import os
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

import schedhost


def quantised(**options):
    config = BitsAndBytesConfig(**options)
    base = LlamaForCausalLM.from_pretrained("base", quantization_config=config, device_map="cpu")
    return get_peft_model(base, LoraConfig(target_modules=["q_proj", "v_proj"])).train()


def losses():
    return {name: model(TOKENS, labels=TOKENS).loss for name, model in models.items()}


# Each worker has a base of its own, so one of them must be sent the other's, scales included.
slot = os.environ["SCHEDHOST_RANK"]
torch.manual_seed(int(slot))
TOKENS = torch.arange(32).reshape(2, 16)
sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 32}
LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, attention_bias=True, **sizes)).save_pretrained(
    "base"
)
four = quantised(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
)
models = torch.nn.ModuleDict({"four": four, "eight": quantised(load_in_8bit=True)})
optimizer = torch.optim.Adam([p for p in models.parameters() if p.requires_grad], lr=0.01)

for rnd in schedhost.rounds(models):
    if rnd.number == 1:
        schedhost.report(**{f"{name}_before": loss for name, loss in losses().items()})
    for _ in rnd.steps():
        optimizer.zero_grad()
        sum(losses().values()).backward()
        optimizer.step()

final = {f"{name}_after": loss.item() for name, loss in losses().items()}
Path(sys.argv[1], f"loss-{slot}").write_text(str(final))
with safe_open(Path(os.environ["SCHEDHOST_EXCHANGE"], "result.safetensors"), "pt") as result:
    names = result.keys()
schedhost.report(other_than_adapters=sum("lora_" not in name for name in names), **final)
