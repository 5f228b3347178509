"""fp16, offload, QLoRA, sharded loading and the rehearsal. None of them may change the result beyond rounding."""

import json
import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from support import plain, ranks, tiny

from rayft import InputError, TrainingError
from rayft.loop.scaling import LossScale
from rayft.model.loss import LossModel
from rayft.plan.accelerators import by_name

every_strategy = pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3", "fsdp"])
both_types = pytest.mark.parametrize("train_type", ["lora", "full"])
ON_A_DEVICE = {"accelerator": by_name("T4")}


@pytest.fixture
def settings(model_dir, tmp_path):
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)}
    settings |= {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 5}
    return settings | {"output_dir": tmp_path, "num_workers": 2, "micro_batch_tokens": 150}


def on_forward(monkeypatch, change):
    """Stands in for what only a real device does. Forked ranks inherit it."""
    forward = LossModel.forward
    monkeypatch.setattr(LossModel, "forward", lambda model, batch: change(forward(model, batch), batch))


@every_strategy
@both_types
def test_fp16_skips_a_step_that_overflows_on_one_rank(settings, monkeypatch, strategy, train_type):
    def overflow(loss, batch):
        if 120 + 2 + 21 in batch.lengths:  # The third row, in the first step.
            loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss

    on_forward(monkeypatch, overflow)
    notices = []
    first, *rest = ranks.train(
        **settings, strategy=strategy, train_type=train_type, torch_dtype="fp16", notices=notices
    )
    assert (first["grad_norm"], first["loss_scale"], rest[0]["loss_scale"]) == (None, 4096, 2048)
    assert "Step 1 overflowed" in notices[-1]
    wanted, _ = plain.train(settings["model"], tiny.UNEQUAL[5:], train_type, 5, [1e-3] * 2)
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in rest] == pytest.approx([line[name] for line in wanted], rel=5e-3)


@pytest.mark.parametrize(("steps", "message"), [(20, "keeps overflowing, at step 13"), (3, "in every step")])
def test_lasting_overflow_stops_with_advice(settings, monkeypatch, tmp_path, steps, message):
    on_forward(monkeypatch, lambda loss, _: loss * torch.nan)
    with pytest.raises(TrainingError, match=f"{message}.*--torch_dtype bfloat16"):
        ranks.train(**settings, torch_dtype="fp16", max_steps=steps)
    assert tiny.read_jsonl(tmp_path / "metrics.jsonl")[0]["loss"] is None, "never shown as 0"
    assert not (tmp_path / "model").exists()


def test_the_loss_scale_grows_back():
    scale = LossScale().after(1, overflowed=True)
    for step in range(200):
        scale = scale.after(step, overflowed=False)
    assert scale == LossScale()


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


@every_strategy
def test_the_rehearsal_changes_nothing(settings, strategy):
    metrics = ranks.train(**settings, strategy=strategy, train_type="full", max_length=256, job_changes=ON_A_DEVICE)
    plain.assert_same_steps(metrics, plain.train(settings["model"], tiny.UNEQUAL, "full", 5, [1e-3] * 3)[0])


def test_memory_runs_out_before_the_first_step_and_with_advice(settings, monkeypatch, tmp_path):
    def small_device(loss, batch):
        if len(batch.ids) > 900:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss

    on_forward(monkeypatch, small_device)
    with pytest.raises(TrainingError, match="--micro_batch_tokens 500; --gradient_checkpointing true"):
        ranks.train(**settings | {"micro_batch_tokens": 1000}, max_length=256, job_changes=ON_A_DEVICE)
    assert not tiny.read_jsonl(tmp_path / "metrics.jsonl")


def test_fsdp_takes_the_place_of_a_deepspeed_that_fails_on_one_worker(settings, monkeypatch):
    def import_deepspeed(device):
        assert torch.distributed.get_rank() == 0, "CUDA_HOME does not exist"

    monkeypatch.setattr("rayft.loop.device.import_deepspeed", import_deepspeed)
    with pytest.raises(InputError, match=r"CUDA_HOME.*--strategy fsdp"):
        ranks.train(**settings, strategy="zero1")
    metrics = ranks.train(**settings, strategy="zero1", job_changes={"may_fall_back": True}, notices=(notices := []))
    assert "FSDP takes the place of zero1" in notices[-1]
    plain.assert_same_steps(metrics, plain.train(settings["model"], tiny.UNEQUAL, "lora", 5, [1e-3] * 3)[0])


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
