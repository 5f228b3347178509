"""Faster matrix products give the same result."""

import json

import numpy as np
import pytest
import torch
from support import plain, ranks, tiny

from rayft import Config
from rayft.data.examples import MicroBatch, Sequence
from rayft.model.capabilities import ModelCapabilities
from rayft.model.loading import load_model
from rayft.model.lora import fuse_adapters
from rayft.model.packed_model import PackedModel


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp"])
@pytest.mark.parametrize("train_type", ["lora", "full"])
def test_products_through_onednn_match_the_plain_loop(model_dir, tmp_path, monkeypatch, strategy, train_type):
    def through_onednn(shares):
        for share in shares:
            with torch.profiler.profile() as profile:
                yield share
            assert "aten::mkldnn_linear_backward_input" in {event.name for event in profile.events()}

    monkeypatch.setattr("rayft.model.cpu_products.onednn_is_faster", lambda: True)
    model = model_dir("qwen2", hidden_size=128, intermediate_size=192, head_dim=32, initializer_range=0.05)
    settings = {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 6}
    settings |= {"dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL), "num_workers": 2}
    metrics = ranks.train(
        through_onednn, model=model, output_dir=tmp_path, strategy=strategy, train_type=train_type, **settings
    )
    plain.assert_same_steps(metrics, plain.train(model, tiny.UNEQUAL, train_type, 6, [1e-3] * 2)[0])
    assert json.loads((tmp_path / "plan.json").read_text())["onednn"]


def test_adapters_of_one_input_share_a_product(model_dir):
    lm = load_model(Config(model=model_dir()), ModelCapabilities(), [])
    batch = MicroBatch.join([Sequence(np.arange(20), np.arange(20) > 0)])

    def products():
        with torch.profiler.profile(record_shapes=True) as profile:
            PackedModel(lm, ModelCapabilities(), torch.device("cpu"))(batch)
        shapes = [event.input_shapes[1] for event in profile.events() if event.name == "aten::linear"]
        return sorted(rows for rows, columns in shapes if rows in (8, 16, 24) and columns in (32, 46))

    # Among them are the keys' and the values' own products, with 16 rows.
    assert products() == [8] * 14 + [16] * 4
    fuse_adapters(lm)
    assert products() == [8] * 4 + [16] * 6 + [24] * 2
