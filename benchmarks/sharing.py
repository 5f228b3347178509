"""`rayft train` on SmolLM2 with and without shared prefixes, in turn. The first step of each is left out.

python benchmarks/sharing.py [ROWS]     without a file, on generated tool calls that are three quarters common
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from workload import TOKENIZER, compare_steps, tokens_per_second, tool_calls, total, train_steps, write_lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path, nargs="?")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        rows = options.rows or write_lines(Path(folder, "rows.jsonl"), tool_calls(options.steps * options.batch))
        settings = {"model": TOKENIZER, "dataset": rows, "global_batch_size": options.batch, "max_steps": options.steps}
        for _ in range(options.rounds):
            off = train_steps(**settings, share_prefixes=False)
            on = train_steps(**settings, share_prefixes=True)
            gap = compare_steps(on, off)
            slow = tokens_per_second(off)
            fast = tokens_per_second(on)
            computed = total(on, "computed_tokens") / total(on, "tokens")
            print(f"off {slow:.0f} tokens/s, on {fast:.0f}, computing {computed:.0%}; results within {gap:.0e}")
            ratios.append(fast / slow)
    print(f"on / off: median {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
