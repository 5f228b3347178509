"""The Python API."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import plain, ranks, tiny
from support.resuming import IN_ORDER

import rayft


def test_every_public_name_loads():
    assert all(callable(getattr(rayft, name)) for name in rayft.__all__)


def test_a_callback_gets_each_line_and_ends_the_run_at_its_step(model_dir, tmp_path):
    seen = []

    def callback(metrics):
        seen.append(metrics)
        return "eval_loss" in metrics

    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)
    settings = {"model": model_dir(), "dataset": dataset, "val_dataset": dataset, "eval_steps": 2, "max_steps": 9}
    metrics = ranks.train(**IN_ORDER, **settings, output_dir=tmp_path, num_workers=2, callback=callback)
    assert [line["step"] for line in seen] == [1, 2, 2]
    assert json.loads(json.dumps(seen)) == metrics
    plain.assert_same_model(
        model_dir(), tmp_path / "model", plain.train(model_dir(), tiny.UNEQUAL, "lora", 5, [1e-3] * 2)[1]
    )


@pytest.mark.ray
@pytest.mark.chaos
def test_the_example_script(head, model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.numbered(6))
    script = Path(__file__).parents[2] / "jobs/python_api.py"
    command = [sys.executable, script, model_dir(), dataset, tmp_path]
    done = subprocess.run(command, env=os.environ | head, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    wanted = ["inspect: 6 of 6 rows", "plan: lora under ddp", "callback: step 3", "train: 3 steps", "on 6 examples"]
    wanted += [f"report: {tmp_path}/run/report.html", "export: the merged model of step 3", "chat: "]
    wanted += ["predict: 6 answers", "sweep: the best is lora_rank-4"]
    assert [text for text in wanted if text not in done.stdout] == []
    assert "callback: step 4" not in done.stdout
