"""What a worker does, and says, when its device cannot do as planned."""

import json

import pytest
import torch
import yaml
from support import ranks, small_run

from rayft import TrainingError
from rayft.plan.accelerators import by_name


@pytest.fixture
def settings(model_dir, tmp_path):
    return small_run.settings(model_dir(), tmp_path)


def test_the_records_name_fsdp_when_it_takes_the_place_of_zero(settings, monkeypatch, tmp_path):
    monkeypatch.setattr("rayft.trainer.device_checks.import_deepspeed", lambda device: 1 / 0)
    ranks.train(**settings, strategy="zero1", save_steps=1, job_changes={"may_fall_back": True})
    assert json.loads((tmp_path / "plan.json").read_text())["strategy"] == "fsdp"
    for folder in (tmp_path, tmp_path / "checkpoints/step-000001"):
        assert yaml.safe_load((folder / "config.yaml").read_text())["strategy"] == "fsdp"


def test_a_card_without_bf16_is_not_told_to_use_it(settings, monkeypatch):
    small_run.change_loss(monkeypatch, lambda loss, _: loss * torch.nan)
    with pytest.raises(TrainingError, match=r"overflowed.*--torch_dtype float32\."):
        ranks.train(**settings, torch_dtype="fp16", max_length=256, job_changes={"accelerator": by_name("T4")})
