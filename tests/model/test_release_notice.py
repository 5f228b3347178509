"""The user hears of a dequantized copy before it fills a disk."""

import torch
from support import ranks, releases, small_run


def test_the_plan_announces_the_dequantized_copy(tmp_path):
    make_config, quantize, settings = releases.LAYOUTS["gpt_oss"]
    release = releases.save(tmp_path / "release", make_config(), quantize, settings, torch.float32)
    job = ranks.planned_job(**small_run.settings(release, tmp_path) | {"output_dir": tmp_path / "out"})
    assert any("stored in MXFP4" in reason for reason in job.plan.reasons)
