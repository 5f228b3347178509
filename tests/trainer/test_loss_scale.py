"""fp16's loss scale."""

import pytest
import torch
from support import plain, ranks, small_run, tiny
from support.cases import STRATEGIES, TRAIN_TYPES, every

from rayft import TrainingError
from rayft.engine.loss_scale import LossScale


@pytest.fixture
def settings(model_dir, tmp_path):
    return small_run.settings(model_dir(), tmp_path)


@every(strategy=STRATEGIES, train_type=TRAIN_TYPES, quick=["ddp", "zero2", "fsdp"])
def test_fp16_skips_a_step_that_overflows_on_one_rank(settings, monkeypatch, strategy, train_type):
    def overflow(loss, batch):
        if 120 + 2 + 21 in batch.lengths:  # The third row, in the first step.
            loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss

    small_run.change_loss(monkeypatch, overflow)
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
    small_run.change_loss(monkeypatch, lambda loss, _: loss * torch.nan)
    with pytest.raises(TrainingError, match=f"{message}.*--torch_dtype bfloat16"):
        ranks.train(**settings, torch_dtype="fp16", max_steps=steps)
    assert tiny.read_jsonl(tmp_path / "metrics.jsonl")[0]["loss"] is None, "never shown as 0"
    assert not (tmp_path / "model").exists()


def test_the_loss_scale_grows_back():
    scale = LossScale().after(1, overflowed=True)
    for step in range(200):
        scale = scale.after(step, overflowed=False)
    assert scale == LossScale()
