"""DPO in rayft and in a tuned TRL, in turn, on the same model, adapter, pairs, steps, precision and cores.

python benchmarks/preferences.py                           made-up pairs whose prompt is three quarters of a side
python benchmarks/preferences.py --data pairs/*.json*      real pairs too, as many from each file
python benchmarks/preferences.py --candidates micro=1 micro=2,pad=64 ranks=2,precompute=1

Beside the names in beside_trl.py, a candidate has:
  pad=0          pad to a multiple of this
  precompute=0   1 computes the reference before training; that time counts

TRL 1.20's DPOTrainer has no setting for the logits to keep, and it ignores padding_free.
"""

import argparse
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import mean

import beside_trl
from beside_trl import Comparison
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer
from workload import TOKENIZER, sentences

REAL = "real pairs"
LONG_PROMPTS = "long prompts"
TARGETS = {REAL: 1.7, LONG_PROMPTS: 2.5}
CANDIDATES = ["micro=1", "micro=2", "precompute=1", "ranks=2", "ranks=2,labels_only=1"]
SETTINGS = {"beta": 0.1, "learning_rate": 1e-4, "lr_scheduler_type": "constant", "seed": 42}
SHAREGPT_ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Candidate(beside_trl.Candidate):
    pad: int = 0
    precompute: int = 0


def turn(role: str, content: str) -> list[dict]:
    return [{"role": role, "content": content}]


def as_pair(row: dict) -> dict:
    """From the shapes of OpenAI, ShareGPT and Alpaca, or from two whole conversations."""
    if "preferred_output" in row:
        prompt = row["input"]["messages"]
        answers = [row[side][0]["content"] for side in ("preferred_output", "non_preferred_output")]
    elif "conversations" in row:
        prompt = [{"role": SHAREGPT_ROLES[said["from"]], "content": said["value"]} for said in row["conversations"]]
        answers = [row[side]["value"] for side in ("chosen", "rejected")]
    elif "instruction" in row:
        prompt = turn("user", "\n".join(filter(None, [row["instruction"], row.get("input")])))
        answers = [row["chosen"], row["rejected"]]
    elif isinstance(row.get("chosen"), list):
        prompt = row["chosen"][:-1] or row["prompt"]
        answers = [row[side][-1]["content"] for side in ("chosen", "rejected")]
    else:
        raise SystemExit(f"A row with {', '.join(row)} is no pair that this script knows. Leave its file out.")
    return {"prompt": prompt, "chosen": turn("assistant", answers[0]), "rejected": turn("assistant", answers[1])}


def token_ids(tokenizer, pair: dict) -> tuple[list[int], list[int], list[int]]:
    """Of the prompt, and of each whole side."""
    prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True, return_dict=False)
    chosen = tokenizer.apply_chat_template(pair["prompt"] + pair["chosen"], return_dict=False)
    rejected = tokenizer.apply_chat_template(pair["prompt"] + pair["rejected"], return_dict=False)
    return prompt, chosen, rejected


def token_counts(tokenizer, pair: dict) -> list[int]:
    return [len(ids) for ids in token_ids(tokenizer, pair)]


def usable_pairs(path: Path, tokenizer, options: argparse.Namespace) -> Iterator[dict]:
    """In a seeded order, and only those that both tools tokenize alike, and neither would cut or drop."""
    with path.open() as file:
        rows = json.load(file) if path.suffix == ".json" else [json.loads(line) for line in file if line.strip()]
    random.Random(options.seed).shuffle(rows)
    for pair in map(as_pair, rows):
        answers = {pair[side][0]["content"].strip() for side in ("chosen", "rejected")}
        prompt, *sides = token_ids(tokenizer, pair)
        fits = all(len(side) <= options.max_length for side in sides)
        # An answer that opens with a line break may merge with the prompt's last token in TRL. rayft keeps them apart.
        keeps_prompt = all(side[: len(prompt)] == prompt for side in sides)
        if len(answers - {""}) == 2 and fits and keeps_prompt:
            yield pair


def real_pairs(tokenizer, count: int, options: argparse.Namespace) -> list[dict]:
    """The files take turns, so that the steps are alike."""
    files = [usable_pairs(path, tokenizer, options) for path in options.data]
    pairs = [next(file, None) for file in islice(cycle(files), count)]
    if None in pairs:
        raise SystemExit("A file has too few pairs that fit. Lower --steps or --batch, or raise --max_length.")
    return pairs


def long_prompts(tokenizer, count: int, options: argparse.Namespace) -> list[dict]:
    rng = random.Random(options.seed)
    stock = sentences(5000)

    def text(tokens: int) -> str:
        ids = tokenizer.encode(" ".join(rng.choices(stock, k=tokens)))
        return tokenizer.decode(ids[:tokens])

    def pair(prompt_tokens: int, answer_tokens: int) -> dict:
        # Each has its own system turn. The template's default would be a prefix for rayft to share among pairs.
        system_tokens = prompt_tokens // 4
        return {
            "prompt": turn("system", text(system_tokens)) + turn("user", text(prompt_tokens - system_tokens)),
            "chosen": turn("assistant", text(answer_tokens)),
            "rejected": turn("assistant", text(answer_tokens)),
        }

    # What the template adds counts toward the lengths.
    empty_prompt, empty_side, _ = token_counts(tokenizer, pair(0, 0))
    answer_tokens = options.side_tokens // 4
    prompt_tokens = options.side_tokens - answer_tokens
    return [pair(prompt_tokens - empty_prompt, answer_tokens - (empty_side - empty_prompt)) for _ in range(count)]


def describe(tokenizer, pairs: list[dict]) -> str:
    counts = [token_counts(tokenizer, pair) for pair in pairs]
    prompt = mean(prompt for prompt, _, _ in counts)
    side = mean((chosen + rejected) / 2 for _, chosen, rejected in counts)
    return f"{len(pairs)} timed pairs; a side has {side:.0f} tokens on average, {prompt / side:.0%} in the prompt"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, nargs="+", default=[], metavar="FILE", help="real pairs, JSON or JSONL")
    parser.add_argument("--data_only", action="store_true", help="leave out the made-up pairs")
    parser.add_argument("--max_length", type=int, default=1024)
    parser.add_argument("--side_tokens", type=int, default=512, help="of a made-up prompt with one answer")
    beside_trl.add_options(parser, Candidate, CANDIDATES, batch=4)
    options = parser.parse_args()
    beside_trl.check_options(parser, options)
    if options.data_only and not options.data:
        parser.error("--data_only needs --data")
    if not options.data_only and not 32 <= options.side_tokens <= options.max_length:
        parser.error("--side_tokens must be from 32 to --max_length")
    return options


def main() -> None:
    options = parse_options()
    model = snapshot_download(TOKENIZER, allow_patterns=["*.json", "model.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(model)
    count = (1 + options.steps) * options.batch
    workloads = {}
    if options.data:
        workloads[REAL] = real_pairs(tokenizer, count, options)
    if not options.data_only:
        workloads[LONG_PROMPTS] = long_prompts(tokenizer, count, options)

    comparison = Comparison(
        model=model,
        peer_script="dpo.py",
        settings=SETTINGS | {"max_steps": 1 + options.steps, "max_length": options.max_length},
        rayft_settings={"objective": "dpo"},
        options=options,
    )
    for title, pairs in workloads.items():
        comparison.measure(title, pairs, TARGETS[title], describe(tokenizer, pairs[options.batch :]))
    comparison.report()


if __name__ == "__main__":
    main()
