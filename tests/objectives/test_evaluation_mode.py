"""Scoring the reference leaves the model in the mode that it was in."""

import math

import pytest
from support import objective_runs, ranks
from support.cases import slow


@pytest.mark.parametrize("strategy", ["zero2", *map(slow, ["ddp", "zero1", "zero3", "fsdp"])])
def test_dropout_is_off_in_an_evaluation_and_on_in_training(settings_for, tmp_path, strategy):
    """Before the first update the policy is the reference, so only dropout can move the loss from ln 2."""
    settings = settings_for("dpo", strategy=strategy, num_workers=2, max_steps=1, lora_dropout=0.5)
    settings["adapter"] = objective_runs.save_adapter(settings["model"], tmp_path / "sft")
    evaluation, step, *_ = ranks.train(**settings, val_dataset=settings["dataset"], eval_on_start=True)
    assert evaluation["eval_loss"] == pytest.approx(math.log(2), rel=1e-6)
    assert step["loss"] != pytest.approx(math.log(2), rel=1e-4)
