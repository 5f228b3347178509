"""`rayft predict` on SmolLM2 beside transformers' `generate`, in fp32 and greedy. All must give the same answers.

python benchmarks/generation.py gsm8k_train.jsonl     any JSONL file with the column `question`

rayft's time is that of the whole command, with the start of Ray. The others' is that of generating alone.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from workload import TOKENIZER


def with_rayft(questions: list[str], max_new_tokens: int) -> tuple[list[dict], float]:
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.jsonl")
        rows.write_text("".join(json.dumps({"question": question}) + "\n" for question in questions))
        output = Path(folder, "answers.jsonl")
        flags = ["--model", TOKENIZER, "--dataset", rows, "--output", output, "--max_new_tokens", str(max_new_tokens)]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "rayft", "predict", *flags], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - started
        return [json.loads(line) for line in output.read_text().splitlines()], seconds


def with_generate(questions: list[str], max_new_tokens: int, batch_size: int) -> tuple[list[str], float]:
    """Questions of like length share a batch."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, padding_side="left")
    lm = AutoModelForCausalLM.from_pretrained(TOKENIZER, dtype=torch.float32)
    order = sorted(range(len(questions)), key=lambda index: len(tokenizer(questions[index]).input_ids))
    answers = {}
    started = time.perf_counter()
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        chats = [[{"role": "user", "content": questions[index]}] for index in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = lm.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        texts = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        answers.update(zip(batch, texts, strict=True))
    return [answers[index] for index in range(len(questions))], time.perf_counter() - started


def one_round(questions: list[str], options: argparse.Namespace) -> Iterator[tuple[str, float]]:
    lines, seconds = with_rayft(questions, options.max_new_tokens)
    tokens = sum(line["tokens"] for line in lines)
    print(f"The answers have {tokens:,} tokens.", file=sys.stderr)
    yield "rayft", seconds
    for batch_size in options.batch_sizes:
        count = options.alone if batch_size == 1 and options.alone else len(questions)
        answers, seconds = with_generate(questions[:count], options.max_new_tokens, batch_size)
        assert answers == [line["prediction"] for line in lines[:count]], f"other answers in batches of {batch_size}"
        yield f"batches of {batch_size}", seconds * tokens / sum(line["tokens"] for line in lines[:count])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--max_new_tokens", type=int, default=256)
    parser.add_argument("--batch_sizes", type=int, nargs="*", default=[1, 25, 50, 100])
    parser.add_argument("--alone", type=int, help="at batch size 1, only this many questions; the time is scaled up")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each method gets")
    options = parser.parse_args()
    with options.rows.open() as file:
        questions = [json.loads(line)["question"] for line in islice(file, options.questions)]

    times = defaultdict(list)
    for _ in range(options.rounds):
        for method, seconds in one_round(questions, options):
            print(f"{method} | {seconds:.0f}", file=sys.stderr, flush=True)
            times[method].append(seconds)
    print("| Method | Seconds | Range | Beside rayft |\n|---|---|---|---|")
    for method, values in times.items():
        ratio = median(values) / median(times["rayft"])
        print(f"| {method} | {median(values):,.0f} | {min(values):,.0f} to {max(values):,.0f} | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
