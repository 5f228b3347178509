"""Offload and QLoRA against the plain loop."""

import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from support import plain, ranks, tiny

every_strategy = pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3", "fsdp"])
both_types = pytest.mark.parametrize("train_type", ["lora", "full"])


@pytest.fixture
def settings(model_dir, tmp_path):
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)}
    settings |= {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 5}
    return settings | {"output_dir": tmp_path, "num_workers": 2, "micro_batch_tokens": 150}


@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3", "fsdp"])
@both_types
def test_offload_matches_the_plain_loop(settings, tmp_path, strategy, train_type):
    metrics = ranks.train(**settings, strategy=strategy, train_type=train_type, offload=True, save_steps=2)
    wanted, trained = plain.train(settings["model"], tiny.UNEQUAL, train_type, 5, [1e-3] * 3)
    plain.assert_same_steps(metrics, wanted)
    resumed = ranks.train(**settings, strategy=strategy, train_type=train_type, offload=True)
    plain.assert_same_steps(resumed, wanted)
    plain.assert_same_model(settings["model"], tmp_path / "model", trained)


@every_strategy
def test_qlora_matches_a_plain_loop_on_the_rounded_weights(settings, model_dir, tmp_path, strategy):
    settings |= {"model": model_dir("qwen2", hidden_size=64, intermediate_size=128, head_dim=16)}
    rounded = plain.load(folder := shutil.copytree(settings["model"], tmp_path / "rounded"))
    for layer in rounded.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = quantize_4bit(layer.weight.data, blocksize=64, quant_type="nf4", compress_statistics=True)
            layer.weight.data = dequantize_4bit(*packed).view_as(layer.weight)
    rounded.save_pretrained(folder)
    metrics = ranks.train(**settings, strategy=strategy, quant_bits=4, gradient_checkpointing=strategy == "fsdp")
    wanted, trained = plain.train(folder, tiny.UNEQUAL, "lora", 5, [1e-3] * 3)
    plain.assert_same_steps(metrics, wanted)
    plain.assert_same_model(folder, tmp_path / "model", trained)
