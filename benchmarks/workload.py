"""Seeded rows, a model too small to matter, and a watch on a process tree."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sentences(count: int) -> list[str]:
    """Made of the tokenizer's own words."""
    from transformers import AutoTokenizer

    rng = random.Random(0)
    vocabulary = AutoTokenizer.from_pretrained(TOKENIZER).get_vocab()
    words = sorted(
        word[1:] for word, number in vocabulary.items() if word[0] == "Ġ" and number < 4000 and word[1:].isalpha()
    )
    return [" ".join(rng.choices(words, k=rng.randint(7, 17))) + "." for _ in range(count)]


def questions(count: int) -> Iterator[dict[str, str]]:
    """Questions and answers of about 750 bytes a row."""
    rng, stock = random.Random(0), sentences(50_000)
    for _ in range(count):
        question, answer = (" ".join(rng.choices(stock, k=rng.randint(1, most))) for most in (7, 11))
        yield {"question": question, "answer": answer}


def tool_calls(count: int) -> Iterator[dict[str, str]]:
    """Three quarters of each row's tokens are the tools. They are text, since SmolLM2's template has none."""
    rng, stock = random.Random(0), sentences(1000)
    parameters = {"type": "object", "properties": {"query": {"type": "string"}, "limit": {"type": "integer"}}}
    names = ["search_orders", "search_stock", "search_help"]
    tools = [{"name": name, "description": stock.pop(), "parameters": parameters} for name in names]
    system = f"You are a shop's assistant. Answer with a call of one of these tools.\n{json.dumps(tools)}"
    for _ in range(count):
        question = " ".join(rng.choices(stock, k=2))
        arguments = {"query": " ".join(question.split()[:4]), "limit": rng.randint(1, 9)}
        answer = json.dumps({"name": rng.choice(names), "arguments": arguments})
        yield {"system": system, "question": question, "answer": answer}


def write_lines(path: Path, rows: Iterable[dict]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def write_rows(path: Path, count: int) -> Path:
    return write_lines(path, questions(count))


def write_small_model(folder: Path) -> Path:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=131_072, **shape)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def train_steps(**settings: object) -> list[dict]:
    """The lines of metrics.jsonl after `rayft train` with these settings."""
    with tempfile.TemporaryDirectory() as folder:
        settings |= {"output_dir": folder, "address": "local"}
        flags = [f"--{name}={value}" for name, value in settings.items()]
        subprocess.run([sys.executable, "-m", "rayft", "train", *flags], check=True, stdout=sys.stderr)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def total(steps: list[dict], name: str) -> float:
    """Without the first step, which warms up."""
    return sum(step[name] for step in steps[1:])


def tokens_per_second(steps: list[dict]) -> float:
    return total(steps, "tokens") / total(steps, "step_seconds")


def compare_steps(steps: list[dict], expected: list[dict]) -> float:
    """The largest relative difference in loss or gradient norm."""
    pairs = zip(steps, expected, strict=True)
    return max(abs(step[name] / other[name] - 1) for step, other in pairs for name in ("loss", "grad_norm"))


def tree_memory(process: subprocess.Popen) -> Iterator[int]:
    """The summed proportional set size of a process and its descendants, every second until it ends."""
    while process.poll() is None:
        total = 0
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            for member in [root, *root.children(recursive=True)]:
                with suppress(psutil.Error):
                    total += member.memory_full_info().pss
        yield total
        time.sleep(1)
    assert process.returncode == 0, f"{process.args} failed"
