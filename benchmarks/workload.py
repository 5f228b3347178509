"""Seeded rows, a model too small to matter, and a watch on a process tree."""

import json
import random
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_rows(path: Path, count: int) -> Path:
    """Questions and answers of about 750 bytes a row, made of the tokenizer's own words."""
    from transformers import AutoTokenizer

    rng = random.Random(0)
    vocabulary = AutoTokenizer.from_pretrained(TOKENIZER).get_vocab()
    words = sorted(
        word[1:] for word, number in vocabulary.items() if word[0] == "Ġ" and number < 4000 and word[1:].isalpha()
    )
    sentences = [" ".join(rng.choices(words, k=rng.randint(7, 17))) + "." for _ in range(50_000)]
    with path.open("w") as file:
        for _ in range(count):
            question, answer = (" ".join(rng.choices(sentences, k=rng.randint(1, most))) for most in (7, 11))
            file.write(json.dumps({"question": question, "answer": answer}) + "\n")
    return path


def write_small_model(folder: Path) -> Path:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=131_072, **shape)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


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
