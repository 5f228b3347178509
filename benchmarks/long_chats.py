"""The time to tokenize one row of many turns, for each token that is kept.

python benchmarks/long_chats.py

Qwen3's template makes an example of each turn, and SmolLM2's makes one of the whole row.
"""

import time
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer
from workload import TOKENIZER

from rayft.data.row_rules import RowRules
from rayft.data.rows import Origin
from rayft.data.sources.base import Record
from rayft.data.tokenization import Encoder
from rayft.data.tokenizer_loading import make_tokenizer_spec

QWEN3 = Path(find_spec("trl").origin).parent / "chat_templates/qwen3.jinja"
TURNS = (250, 2000)
CASES = [
    ("SmolLM2", RowRules(max_length=10**6)),
    ("SmolLM2", RowRules(max_length=2048, truncation="delete")),
    ("Qwen3", RowRules(max_length=2048, truncation="delete")),
    ("Qwen3", RowRules(max_length=2048, truncation="right")),
    ("Qwen3", RowRules(max_length=512, truncation="left")),
]


def make_encoder(template: str, rules: RowRules) -> Encoder:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    if template == "Qwen3":
        tokenizer.chat_template = QWEN3.read_text()
    return Encoder(make_tokenizer_spec(tokenizer, AutoConfig.from_pretrained(TOKENIZER), datetime.now()), rules)


def measure(encoder: Encoder, turns: int) -> str:
    messages = []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"What follows {turn}?"})
        messages.append({"role": "assistant", "content": f"It is {turn + 1}."})
    start = time.perf_counter()
    [row] = encoder.encode([Record(Origin("benchmark", 1), {"messages": messages})])
    seconds = time.perf_counter() - start
    tokens = sum(len(sequence.input_ids) for example in row.examples for sequence in example.sequences)
    return f"{turns} turns {seconds:.3f} s, {tokens:,} tokens kept"


if __name__ == "__main__":
    for template, rules in CASES:
        encoder = make_encoder(template, rules)
        results = "; ".join(measure(encoder, turns) for turns in TURNS)
        print(f"{template}, max_length {rules.max_length}, {rules.truncation}: {results}")
