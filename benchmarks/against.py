"""The working tree beside an earlier commit, in turn, so that a change shows what it costs.

python benchmarks/against.py COMMIT                  everything: about 20 minutes on two cores
python benchmarks/against.py COMMIT --only training  some of: training tokenizing launch
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from workload import TOKENIZER, write_rows, write_small_model

WORKING_TREE = Path(__file__).resolve().parents[1]
TOKENIZED_ROWS = 100_000
LAUNCH_ROWS = (20_000, 2_000_000)


def run_python(tree: Path, folder: str, *words: object) -> None:
    """With the rayft of `tree`, in Ray's processes too."""
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(tree)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def train(tree: Path, model: Path | str, rows: Path, steps: int) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--model", model, "--dataset", rows, "--max_steps", steps, "--global_batch_size", 8]
        run_python(tree, folder, "-m", "rayft", "train", "--address", "local", *flags)
        return [json.loads(line) for line in Path(folder, "output/metrics.jsonl").read_text().splitlines()]


def tokens_per_second(rows: Path, tree: Path) -> float:
    warm_up, *timed = train(tree, TOKENIZER, rows, steps=4)
    return sum(step["tokens"] for step in timed) / (timed[-1]["time"] - warm_up["time"])


def rows_per_second(model: Path, rows: Path, tree: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run_python(tree, folder, tree / "benchmarks/pool.py", model, rows, 2, "speed")
        return float(Path(folder, "speed").read_text())


def seconds_to_first_step(model: Path, rows: Path, tree: Path) -> float:
    launched = time.time()
    [step] = train(tree, model, rows, steps=1)
    return step["time"] - step["step_seconds"] + step["data_wait_seconds"] - launched


def compare(title: str, measure: Callable[[Path], float], earlier_tree: Path, rounds: int) -> None:
    earlier = []
    now = []
    for number in range(rounds):
        turns = [(earlier, earlier_tree), (now, WORKING_TREE)]
        # The machine's speed drifts, so each goes first in turn.
        for results, tree in reversed(turns) if number % 2 else turns:
            results.append(measure(tree))
    ratios = [new / old for new, old in zip(now, earlier, strict=True)]
    ratio = f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
    print(f"| {title} | {median(earlier):,.1f} | {median(now):,.1f} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--only", nargs="+", default=["training", "tokenizing", "launch"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        earlier_tree = folder / "earlier"
        earlier_tree.mkdir()
        archive = subprocess.run(["git", "archive", options.commit], cwd=WORKING_TREE, check=True, capture_output=True)
        subprocess.run(["tar", "-x"], cwd=earlier_tree, input=archive.stdout, check=True)
        for tree in (earlier_tree, WORKING_TREE):
            compileall.compile_dir(tree / "rayft", quiet=1)
        model = write_small_model(folder / "model")

        def rows(count: int) -> Path:
            return write_rows(folder / f"{count}.jsonl", count)

        measures: dict[str, Callable[[Path], float]] = {}
        if "training" in options.only:
            measures["Training, tokens/s"] = partial(tokens_per_second, rows(64))
        if "tokenizing" in options.only:
            measures["Tokenizing with two actors, rows/s"] = partial(rows_per_second, model, rows(TOKENIZED_ROWS))
        if "launch" in options.only:
            for count in LAUNCH_ROWS:
                measures[f"First step, {count:,} rows, s"] = partial(seconds_to_first_step, model, rows(count))

        print(f"| Measure | {options.commit} | Now | Now / then |\n|---|---|---|---|")
        for title, measure in measures.items():
            compare(title, measure, earlier_tree, options.rounds)


if __name__ == "__main__":
    main()
