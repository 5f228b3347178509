"""Offload and QLoRA against the plain loop."""

import shutil

import pytest
from support import plain, ranks, small_run, tiny
from support.cases import STRATEGIES, TRAIN_TYPES, every
from support.rounding import save_rounded


@pytest.fixture
def settings(model_dir, tmp_path):
    return small_run.settings(model_dir(), tmp_path)


@every(strategy=["zero1", "zero2", "zero3", "fsdp"], train_type=TRAIN_TYPES, quick=["zero2", "zero3", "fsdp"])
def test_offload_matches_the_plain_loop(settings, tmp_path, strategy, train_type):
    metrics = ranks.train(**settings, strategy=strategy, train_type=train_type, offload=True, save_steps=2)
    wanted, trained = small_run.reference(settings["model"], train_type)
    plain.assert_same_steps(metrics, wanted)
    shutil.rmtree(tmp_path / "model")  # Without it, the run is not finished.
    resumed = ranks.train(**settings, strategy=strategy, train_type=train_type, offload=True)
    plain.assert_same_steps(resumed, wanted)
    plain.assert_same_model(settings["model"], tmp_path / "model", trained)


@every(strategy=STRATEGIES, quick=["zero3", "fsdp"])
def test_qlora_matches_a_plain_loop_on_the_rounded_weights(settings, model_dir, tmp_path, strategy):
    settings |= {"model": model_dir("qwen2", hidden_size=64, intermediate_size=128, head_dim=16)}
    folder = save_rounded(settings["model"], tmp_path / "rounded", bits=4)
    metrics = ranks.train(**settings, strategy=strategy, quant_bits=4, gradient_checkpointing=strategy == "fsdp")
    wanted, trained = plain.train(folder, tiny.UNEQUAL, "lora", 5, [1e-3] * 3)
    plain.assert_same_steps(metrics, wanted)
    plain.assert_same_model(folder, tmp_path / "model", trained)
