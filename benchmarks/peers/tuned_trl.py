"""What the runs of TRL for beside_trl.py have in common. It imports nothing of rayft."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path

from train import ORDER, become_ranks


def without_last_newline(template: str) -> str:
    """TRL would learn the newline after an answer's end token. Without it, both tools have the same labels."""
    return "{% set text %}" + template + "{% endset %}{{ text if add_generation_prompt else text[:-1] }}"


def _score_labels_only() -> None:
    """On a CPU, TRL runs the output layer at prompts and padding too. No setting gives it the path it has on a GPU."""
    from trl.trainer import utils

    assert hasattr(utils, "_use_triton"), "this version of TRL chooses that path in another way"
    utils._use_triton = lambda _: True


def training_arguments() -> dict:
    return ORDER["settings"] | {
        "output_dir": "out",
        "per_device_train_batch_size": ORDER["micro"],
        "gradient_accumulation_steps": ORDER["batch"] // (ORDER["micro"] * ORDER["ranks"]),
        "train_sampling_strategy": "sequential",
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "ddp_find_unused_parameters": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def time_training(trainer) -> dict:
    """The first step warms up."""
    from transformers import TrainerCallback

    step_ends = []

    class StepEnds(TrainerCallback):
        def on_step_end(self, *_, **__):
            step_ends.append(time.perf_counter())

    trainer.add_callback(StepEnds())
    trainer.train()
    mixed = {trainer.accelerator.mixed_precision} - {"no"}
    return {
        "seconds": step_ends[-1] - step_ends[0],
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "trained": trainer.get_num_trainable_parameters(),
        "precision": sorted({str(parameter.dtype) for parameter in trainer.model.parameters()} | mixed),
    }


def run(train: Callable[[], dict]) -> None:
    if ORDER["ranks"] > 1:
        become_ranks()
    import torch

    torch.set_num_threads(ORDER["threads"] // ORDER["ranks"])
    if ORDER["labels_only"]:
        _score_labels_only()
    result = train()
    if os.environ.get("RANK", "0") == "0":
        Path("result.json").write_text(json.dumps(result))
    os._exit(0)  # The ranks may end in any order.
