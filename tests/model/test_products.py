"""Matrix products through oneDNN give the same result."""

import json

import pytest
import torch
from support import plain, tiny
from support.cases import combinations


def uses_onednn(batches):
    for batch in batches:
        with torch.profiler.profile() as profile:
            yield batch
        assert "aten::mkldnn_linear_backward_input" in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("strategy", "train_type"),
    combinations(["ddp", "zero3", "fsdp"], ["lora", "full"], quick=[("ddp", "lora"), ("zero3", "full")]),
)
def test_products_through_onednn_match_the_plain_loop(train, model_dir, tmp_path, monkeypatch, strategy, train_type):
    monkeypatch.setattr("rayft.model.cpu_products.onednn_is_faster", lambda: True)
    model = model_dir("qwen2", hidden_size=128, intermediate_size=192, head_dim=32, initializer_range=0.05)
    # Steps of six rows, so that each rank has enough tokens for oneDNN.
    metrics = train(
        wrap_batches=uses_onednn,
        model=model,
        strategy=strategy,
        train_type=train_type,
        num_workers=2,
        global_batch_size=6,
    )
    steps, _ = plain.train(model, tiny.UNEQUAL, train_type, batch=6, rates=[1e-3] * 2)
    plain.assert_same_steps(metrics, steps)
    assert json.loads((tmp_path / "plan.json").read_text())["onednn"]
