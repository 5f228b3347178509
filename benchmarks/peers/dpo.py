"""One run of TRL's DPOTrainer for preferences.py, inside that tool's own environment. It imports nothing of rayft."""

import time

from train import ORDER
from tuned_trl import run, time_training, training_arguments, without_last_newline


def train() -> dict:
    import torch
    from datasets import load_dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    precompute_ends = []

    class TimedTrainer(DPOTrainer):
        def compute_ref_log_probs(self, *arguments, **options):
            logprobs = super().compute_ref_log_probs(*arguments, **options)
            self.accelerator.wait_for_everyone()  # TRL waits next, and the slower rank's time must count.
            precompute_ends.append(time.perf_counter())
            return logprobs

    tokenizer = AutoTokenizer.from_pretrained(ORDER["model"])
    tokenizer.chat_template = without_last_newline(tokenizer.chat_template)
    arguments = DPOConfig(
        **training_arguments(),
        precompute_ref_log_probs=bool(ORDER["precompute"]),
        pad_to_multiple_of=ORDER["pad"] or None,
    )
    # Loaded here, so that the trainer's seed goes straight to the adapter, which then starts as rayft's does.
    model = AutoModelForCausalLM.from_pretrained(ORDER["model"], dtype=torch.float32)
    trainer = TimedTrainer(
        model,
        args=arguments,
        train_dataset=load_dataset("json", data_files=ORDER["rows"], split="train"),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    result = time_training(trainer)
    if ORDER["precompute"]:
        # The first step warms up, so its part of the precomputed reference is left out too.
        result["seconds"] += precompute_ends[-1] - precompute_ends[arguments.gradient_accumulation_steps - 1]
    return result


if __name__ == "__main__":
    run(train)
