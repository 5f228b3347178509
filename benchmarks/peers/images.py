"""One run of TRL's SFTTrainer for images.py, inside that tool's own environment. It imports nothing of rayft."""

import json
import os
import time
from pathlib import Path

from dpo import score_labels_only, without_last_newline
from train import ORDER, become_ranks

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
    from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    step_ends = []

    class StepEnds(TrainerCallback):
        def on_step_end(self, *_, **__):
            step_ends.append(time.perf_counter())

    torch.set_num_threads(ORDER["threads"] // ORDER["ranks"])
    if ORDER["labels_only"]:
        score_labels_only()
    processor = AutoProcessor.from_pretrained(ORDER["model"], do_image_splitting=False)
    processor.chat_template = without_last_newline(processor.chat_template)
    rows = [as_prompt_and_completion(json.loads(line)) for line in Path(ORDER["rows"]).read_text().splitlines()]
    arguments = SFTConfig(
        "out",
        **ORDER["settings"],
        per_device_train_batch_size=ORDER["micro"],
        gradient_accumulation_steps=ORDER["batch"] // (ORDER["micro"] * ORDER["ranks"]),
        dataloader_num_workers=ORDER["workers"],
        dataloader_pin_memory=False,
        completion_only_loss=True,
        train_sampling_strategy="sequential",
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        ddp_find_unused_parameters=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    # Loaded here, so that the trainer's seed goes straight to the adapter, which then starts as rayft's does.
    model = AutoModelForImageTextToText.from_pretrained(ORDER["model"], dtype=torch.float32, attn_implementation="sdpa")
    trainer = SFTTrainer(
        model,
        args=arguments,
        train_dataset=Dataset.from_list(rows).cast_column("image", Image()),
        processing_class=processor,
        peft_config=LoraConfig(r=8, lora_alpha=32, target_modules=LANGUAGE_LAYERS, task_type="CAUSAL_LM"),
        callbacks=[StepEnds()],
    )
    # A backward pass through the frozen tower would make TRL slower than it has to be.
    needs_gradients = []
    model.model.connector.register_forward_hook(lambda _, __, output: needs_gradients.append(output.requires_grad))
    trainer.train()
    assert needs_gradients and not any(needs_gradients), "the tower takes part in the backward pass"
    assert not model.is_gradient_checkpointing

    mixed = {trainer.accelerator.mixed_precision} - {"no"}
    return {
        "seconds": step_ends[-1] - step_ends[0],
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "trained": trainer.get_num_trainable_parameters(),
        "precision": sorted({str(parameter.dtype) for parameter in model.parameters()} | mixed),
    }


if __name__ == "__main__":
    if ORDER["ranks"] > 1:
        become_ranks()
    result = train()
    if os.environ.get("RANK", "0") == "0":
        Path("result.json").write_text(json.dumps(result))
    os._exit(0)  # The ranks may end in any order.
