"""Weights scale the loss as in a plain loop, on any layout."""

import pytest
import torch
import torch.nn.functional as F
from support import plain, ranks, tiny
from support.cases import slow
from transformers import AutoTokenizer

WEIGHTS = [0.25, 1, 1, 3, 0.5, 1]
ROWS = [row | {"weight": weight} for row, weight in zip(tiny.UNEQUAL, WEIGHTS, strict=False)]


def plain_step(folder):
    """loss = sum of weight x token loss / labels."""
    model = plain.load(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    total = 0
    labels_in_all = 0
    for row in ROWS:
        ids, labels = plain.encode(tokenizer, row)
        total += row["weight"] * F.cross_entropy(model(input_ids=ids).logits[0, :-1], labels[0, 1:], reduction="sum")
        labels_in_all += int((labels != -100).sum())
    loss = total / labels_in_all
    loss.backward()
    return {"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()}


@pytest.mark.parametrize(
    "layout",
    [
        {"num_workers": 1, "share_prefixes": True},
        {"num_workers": 2, "strategy": "fsdp", "micro_batch_tokens": 1},
        {"num_workers": 2, "sequence_parallel_size": 2},
        slow({"num_workers": 2, "strategy": "zero3", "micro_batch_tokens": 1}),
        slow({"num_workers": 1, "compile": True}),
    ],
    ids=str,
)
def test_weighted_rows_give_the_plain_loops_loss_and_gradient_norm(model_dir, tmp_path, layout):
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), "train_type": "full"}
    metrics = ranks.train(**settings, output_dir=tmp_path / "run", max_steps=1, **layout)
    plain.assert_same_steps(metrics, [plain_step(model_dir())])
