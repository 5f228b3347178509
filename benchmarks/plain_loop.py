"""Training speed of rayft beside a plain transformers loop that takes one example at a time.

Both train LoRA in fp32 on the same rows in the same steps, on all cores, in turn. The first step of each is left out.

    python benchmarks/plain_loop.py QUESTIONS_AND_ANSWERS.jsonl
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def plain(options: argparse.Namespace) -> list[dict]:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    torch.manual_seed(42)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, weight_decay=0)
    examples = []
    for line in options.dataset.read_text().splitlines()[: options.steps * options.batch]:
        row = json.loads(line)
        chat = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
        ids = tokenizer.apply_chat_template(chat, return_dict=False)
        examples.append((torch.tensor([ids]), torch.tensor([[-100] * start + ids[start:-1] + [-100]])))
    steps = []
    for first in range(0, len(examples), options.batch):
        started, batch, total = time.perf_counter(), examples[first : first + options.batch], 0.0
        count = sum(int((labels != -100).sum()) for _, labels in batch)
        for ids, labels in batch:
            loss = model(input_ids=ids, labels=labels, use_cache=False, num_items_in_batch=count).loss
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens = sum(ids.numel() for ids, _ in batch)
        steps.append({"loss": total, "tokens": tokens, "step_seconds": time.perf_counter() - started})
    return steps


def with_rayft(options: argparse.Namespace) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--model", options.model, "--dataset", options.dataset, "--output_dir", folder, "--address", "local"]
        flags += ["--global_batch_size", options.batch, "--max_steps", options.steps]
        flags += ["--shuffle", "false", "--lr_scheduler_type", "constant"]
        subprocess.run([sys.executable, "-m", "rayft", "train", *map(str, flags)], check=True, stdout=sys.stderr)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def speed(steps: list[dict]) -> float:
    return sum(step["tokens"] for step in steps[1:]) / sum(step["step_seconds"] for step in steps[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ratios = []
    for _ in range(options.rounds):
        with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
            theirs = fresh_process.apply(plain, [options])
        ours = with_rayft(options)
        assert [step["tokens"] for step in ours] == [step["tokens"] for step in theirs], "the work differs"
        gap = max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(ours, theirs, strict=True))
        ratios.append(speed(ours) / speed(theirs))
        print(f"plain {speed(theirs):.0f} tokens/s, rayft {speed(ours):.0f}, losses within {gap:.0e}", flush=True)
    print(f"rayft / plain: median {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
