"""Saving a model, and an adapter's first values."""

import json
import shutil

import pytest
from support import plain, ranks, tiny


@pytest.fixture
def settings(model_dir, tmp_path):
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)}
    settings |= {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 5}
    return settings | {"output_dir": tmp_path, "num_workers": 2, "micro_batch_tokens": 150}


@pytest.mark.parametrize(("family", "strategy"), [("llama", "zero3"), ("mixtral", "fsdp"), ("gemma3", "fsdp")])
def test_a_model_is_exported_in_pieces(settings, model_dir, monkeypatch, tmp_path, family, strategy):
    monkeypatch.setattr("rayft.model.export.SMALLEST_PIECE", 1)
    settings |= {"model": model_dir(family), "train_type": "full"}
    ranks.train(**settings, strategy=strategy)
    index = json.loads((tmp_path / "model/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    trained = plain.train(settings["model"], tiny.UNEQUAL, "full", 5, [1e-3] * 3)[1]
    plain.assert_same_model(settings["model"], tmp_path / "model", trained)


def test_an_adapter_starts_the_same_whatever_the_dtype_of_the_files(settings, tmp_path):
    plain.load(settings["model"]).bfloat16().save_pretrained(
        half := shutil.copytree(settings["model"], tmp_path / "half")
    )
    plain.assert_same_steps(
        ranks.train(**settings | {"model": half}), plain.train(half, tiny.UNEQUAL, "lora", 5, [1e-3] * 3)[0]
    )
