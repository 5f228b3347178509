"""`rayft train` on SmolLM2 with and without shared prefixes, in turn. The first step of each is left out.

python benchmarks/sharing.py [ROWS]     without a file, on generated tool calls that are three quarters common
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from workload import TOKENIZER, tool_calls, write_lines


def train(rows: Path, options: argparse.Namespace, share: bool) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--model", TOKENIZER, "--dataset", rows, "--output_dir", folder, "--address", "local"]
        flags += ["--global_batch_size", options.batch, "--max_steps", options.steps, "--share_prefixes", share]
        subprocess.run([sys.executable, "-m", "rayft", "train", *map(str, flags)], check=True, stdout=sys.stderr)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def total(steps: list[dict], name: str) -> float:
    return sum(step[name] for step in steps[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path, nargs="?")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options, ratios = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        rows = options.rows or write_lines(Path(folder, "rows.jsonl"), tool_calls(options.steps * options.batch))
        for _ in range(options.rounds):
            off, on = (train(rows, options, share) for share in (False, True))
            gap = max(abs(a[key] / b[key] - 1) for a, b in zip(on, off, strict=True) for key in ("loss", "grad_norm"))
            slow, fast = (total(steps, "tokens") / total(steps, "step_seconds") for steps in (off, on))
            computed = total(on, "computed_tokens") / total(on, "tokens")
            print(f"off {slow:.0f} tokens/s, on {fast:.0f}, computing {computed:.0%}; results within {gap:.0e}")
            ratios.append(fast / slow)
    print(f"on / off: median {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
