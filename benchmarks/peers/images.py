"""One run of TRL's SFTTrainer for images.py, inside that tool's own environment. It imports nothing of rayft."""

import json
from pathlib import Path

from train import ORDER
from tuned_trl import run, time_training, training_arguments, without_last_newline

LANGUAGE_LAYERS = r"model\.text_model\..*_proj"


def as_prompt_and_completion(row: dict) -> dict:
    """TRL learns only the completion of such a row, and adds the placeholder itself."""
    question, answer = row["messages"]
    question = question | {"content": question["content"].removeprefix("<image>")}
    return {"prompt": [question], "completion": [answer], "image": row["images"][0]}


def train() -> dict:
    import torch
    from datasets import Dataset, Image
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    processor = AutoProcessor.from_pretrained(ORDER["model"], do_image_splitting=False)
    processor.chat_template = without_last_newline(processor.chat_template)
    rows = [as_prompt_and_completion(json.loads(line)) for line in Path(ORDER["rows"]).read_text().splitlines()]
    arguments = SFTConfig(
        **training_arguments(),
        dataloader_num_workers=ORDER["workers"],
        dataloader_pin_memory=False,
        completion_only_loss=True,
    )
    # Loaded here, so that the trainer's seed goes straight to the adapter, which then starts as rayft's does.
    model = AutoModelForImageTextToText.from_pretrained(ORDER["model"], dtype=torch.float32, attn_implementation="sdpa")
    trainer = SFTTrainer(
        model,
        args=arguments,
        train_dataset=Dataset.from_list(rows).cast_column("image", Image()),
        processing_class=processor,
        peft_config=LoraConfig(r=8, lora_alpha=32, target_modules=LANGUAGE_LAYERS, task_type="CAUSAL_LM"),
    )
    # A backward pass through the frozen tower would make TRL slower than it has to be.
    needs_gradients = []
    model.model.connector.register_forward_hook(lambda _, __, output: needs_gradients.append(output.requires_grad))
    result = time_training(trainer)
    assert needs_gradients and not any(needs_gradients), "the tower takes part in the backward pass"
    assert not model.is_gradient_checkpointing
    return result


if __name__ == "__main__":
    run(train)
