"""What a worker tries before the first step."""

import pytest
import torch
from support import plain, ranks, small_run, tiny
from support.cases import STRATEGIES, every

from rayft import InputError, TrainingError
from rayft.plan.accelerators import by_name

ON_A_DEVICE = {"accelerator": by_name("T4")}


@pytest.fixture
def settings(model_dir, tmp_path):
    return small_run.settings(model_dir(), tmp_path)


@every(strategy=STRATEGIES, quick=["ddp", "zero3", "fsdp"])
def test_the_dry_run_changes_nothing(settings, strategy):
    metrics = ranks.train(**settings, strategy=strategy, train_type="full", max_length=256, job_changes=ON_A_DEVICE)
    plain.assert_same_steps(metrics, small_run.reference(settings["model"], "full")[0])


def test_memory_runs_out_before_the_first_step_and_with_advice(settings, monkeypatch, tmp_path):
    def small_device(loss, batch):
        if len(batch.input_ids) > 900:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss

    small_run.change_loss(monkeypatch, small_device)
    with pytest.raises(TrainingError, match="--micro_batch_tokens 500; --gradient_checkpointing true"):
        ranks.train(**settings | {"micro_batch_tokens": 1000}, max_length=256, job_changes=ON_A_DEVICE)
    assert not tiny.read_jsonl(tmp_path / "metrics.jsonl")


def test_fsdp_takes_the_place_of_a_deepspeed_that_fails_on_one_worker(settings, monkeypatch):
    def import_deepspeed(device):
        assert torch.distributed.get_rank() == 0, "CUDA_HOME does not exist"

    monkeypatch.setattr("rayft.trainer.device_checks.import_deepspeed", import_deepspeed)
    with pytest.raises(InputError, match=r"CUDA_HOME.*--strategy fsdp"):
        ranks.train(**settings, strategy="zero1")
    notices = []
    metrics = ranks.train(**settings, strategy="zero1", job_changes={"may_fall_back": True}, notices=notices)
    assert "FSDP takes the place of zero1" in notices[-1]
    plain.assert_same_steps(metrics, small_run.reference(settings["model"], "lora")[0])
