"""`rayft train` on a hybrid and short rows, packed and with one example per pass, in turn.

python benchmarks/hybrids.py [--family qwen3_5_text|lfm2|bamba]

The model is random, with four layers of a small published model's width. The first step of each run is left out.
"""

import argparse
import random
import tempfile
from pathlib import Path
from statistics import median

from workload import TOKENIZER, compare_steps, sentences, tokens_per_second, train_steps, write_lines

WIDTH = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
FAMILIES = {
    "qwen3_5_text": {"linear_num_value_heads": 16},
    "lfm2": {"layer_types": ["conv", "conv", "conv", "full_attention"]},
    "bamba": {"attn_layer_indices": [3], "mamba_n_heads": 32, "mamba_d_state": 128},
}


def write_hybrid(folder: Path, family: str) -> Path:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    # The model's own template adds a system prompt, which would double a short row.
    tokenizer.chat_template = None
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), num_hidden_layers=4, **WIDTH, **FAMILIES[family])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def short_rows(count: int) -> list[dict[str, str]]:
    """One sentence and a label of one word, as in classification."""
    rng = random.Random(0)
    return [{"question": sentence, "answer": rng.choice(["yes", "no"])} for sentence in sentences(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--family", choices=FAMILIES, default="qwen3_5_text")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        model = write_hybrid(Path(folder, "model"), options.family)
        rows = write_lines(Path(folder, "rows.jsonl"), short_rows(32 * options.steps))
        settings = {"model": model, "dataset": rows, "max_steps": options.steps, "max_length": 64}
        for _ in range(options.rounds):
            alone = train_steps(**settings, micro_batch_tokens=1)
            packed = train_steps(**settings)
            speeds = f"alone {tokens_per_second(alone):.0f} tokens/s, packed {tokens_per_second(packed):.0f}"
            length = packed[0]["tokens"] / packed[0]["examples"]
            print(f"{speeds}, in rows of {length:.0f}; results within {compare_steps(packed, alone):.0e}")
            ratios.append(tokens_per_second(packed) / tokens_per_second(alone))
    print(f"packed / alone: median {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
