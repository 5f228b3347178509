"""What a worker tries before the first step."""

import pytest
import torch
from support import plain, ranks, tiny

from rayft import InputError, TrainingError
from rayft.model.packed_model import PackedModel
from rayft.plan.accelerators import by_name

every_strategy = pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3", "fsdp"])
ON_A_DEVICE = {"accelerator": by_name("T4")}


@pytest.fixture
def settings(model_dir, tmp_path):
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)}
    settings |= {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 5}
    return settings | {"output_dir": tmp_path, "num_workers": 2, "micro_batch_tokens": 150}


def on_forward(monkeypatch, change):
    """Stands in for what only a real device does. Forked ranks inherit it."""
    forward = PackedModel.forward
    monkeypatch.setattr(PackedModel, "forward", lambda model, batch: change(forward(model, batch), batch))


@every_strategy
def test_the_rehearsal_changes_nothing(settings, strategy):
    metrics = ranks.train(**settings, strategy=strategy, train_type="full", max_length=256, job_changes=ON_A_DEVICE)
    plain.assert_same_steps(metrics, plain.train(settings["model"], tiny.UNEQUAL, "full", 5, [1e-3] * 3)[0])


def test_memory_runs_out_before_the_first_step_and_with_advice(settings, monkeypatch, tmp_path):
    def small_device(loss, batch):
        if len(batch.input_ids) > 900:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss

    on_forward(monkeypatch, small_device)
    with pytest.raises(TrainingError, match="--micro_batch_tokens 500; --gradient_checkpointing true"):
        ranks.train(**settings | {"micro_batch_tokens": 1000}, max_length=256, job_changes=ON_A_DEVICE)
    assert not tiny.read_jsonl(tmp_path / "metrics.jsonl")


def test_fsdp_takes_the_place_of_a_deepspeed_that_fails_on_one_worker(settings, monkeypatch):
    def import_deepspeed(device):
        assert torch.distributed.get_rank() == 0, "CUDA_HOME does not exist"

    monkeypatch.setattr("rayft.trainer.device_checks.import_deepspeed", import_deepspeed)
    with pytest.raises(InputError, match=r"CUDA_HOME.*--strategy fsdp"):
        ranks.train(**settings, strategy="zero1")
    metrics = ranks.train(**settings, strategy="zero1", job_changes={"may_fall_back": True}, notices=(notices := []))
    assert "FSDP takes the place of zero1" in notices[-1]
    plain.assert_same_steps(metrics, plain.train(settings["model"], tiny.UNEQUAL, "lora", 5, [1e-3] * 3)[0])
