"""Adapters as other trainers make them, and ways to look into a result."""

import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from rayft.cli import main

# Laid out as the published multimodal models are. It has a whole class and a text-only one.
QWEN3_5 = Path(__file__).parents[1] / "fixtures/release-0.1-text-only/model"


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([[257, *range(60, 100), 258]])).logits


def save_adapter(model, folder, **lora_settings):
    """Random weights stand for training. Returns the logits with the adapter."""
    untrained = logits(model)
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(**{"target_modules": ["o_proj", "down_proj"]} | lora_settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.3)
    adapted.save_pretrained(folder)
    assert (logits(adapted) - untrained).abs().max() > 0.01
    return logits(adapted)


def export(source, folder, *flags):
    assert main(["export", str(source), "--output_dir", str(folder), *map(str, flags)]) == 0
    return folder


def stored_tensors(folder, files="*"):
    return {name: tensor for path in folder.glob(f"{files}.safetensors") for name, tensor in load_file(path).items()}


def read_json(path):
    return json.loads(path.read_text())


def change_json(path, without=(), **changes):
    content = {key: value for key, value in read_json(path).items() if key not in without}
    path.write_text(json.dumps(content | changes))
